"""The variable by which a rank's own process tells its children, and itself later on, which rank they belong to."""

import os

from rankfilter.identity import programs
from rankfilter.identity.launchers import Reading, Variables

OWNER = "RANKFILTER_OWNER"


def host_name() -> str:
    """The name of this machine, without the import of `socket`."""
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "localhost")


def describe(me: Reading, env: Variables) -> str:
    """The variable's value for this process."""
    numbers = (os.getpid(), me.rank, me.local_rank, me.world_size, me.local_size, me.role_rank, me.role_size)
    return f"{','.join('' if number is None else str(number) for number in numbers)}@{_job(env)}"


def read(env: Variables) -> tuple[int | None, Reading]:
    """The pid of the rank's own process and what it said, if it is alive and of the same job."""
    numbers, _, job = (env.text(OWNER) or "").partition("@")
    if job != _job(env):
        return None, Reading()
    try:
        pid, *values = (int(number) if number else None for number in numbers.split(","))
        if programs.is_ray_worker() and pid != os.getpid():  # It has only inherited the variable from a driver.
            return None, Reading()
        claimed = Reading(OWNER, *values)  # type: ignore[arg-type]
        # A job that resubmits itself hands its environment on to ranks that are nobody's children.
        if os.name == "posix":  # Elsewhere, signal 0 is not harmless.
            os.kill(pid or 0, 0)
    except (OSError, OverflowError, TypeError, ValueError):
        return None, Reading()
    return pid, claimed


def _job(env: Variables) -> str:
    # torchrun's run id, even its placeholder, tells its worker 0 from the task 0 of srun that started torchrun.
    env.text("TORCHELASTIC_RUN_ID")  # This returns no placeholder, but leaves it in `env.read`.
    return f"{host_name()},{env.read.get('TORCHELASTIC_RUN_ID', '')}"
