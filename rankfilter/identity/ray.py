"""What Ray knows about this process. Ray has no ranks or roles, but it has jobs, and actors have classes."""

import sys
from contextlib import suppress
from typing import Any

from rankfilter.identity import programs
from rankfilter.schema import RAY_RUN_PREFIX

_ONE_FOR_ALL = ("RayTrainWorker",)  # These classes say nothing of what a group does.

_job: str | None = None  # It outlives the connection: a driver is still of its job while it exits.


def _worker() -> Any:
    """This is private API of Ray's. Its public API would start a cluster if there is none."""
    return getattr(sys.modules.get("ray._private.worker"), "global_worker", None)


def job() -> str | None:
    """A name for the Ray job that this process is a driver or a worker of. A job's own id repeats in each cluster."""
    global _job
    with suppress(Exception):
        if (worker := _worker()).connected and not worker.current_job_id.is_nil():
            session = worker.node.session_name.removeprefix("session_")
            _job = f"{RAY_RUN_PREFIX}{session}-{worker.current_job_id.hex()}"
    return _job


def actor_class() -> str | None:
    with suppress(Exception):
        [actor] = _worker().actors.values()
        name = type(actor).__name__
        return None if name in _ONE_FOR_ALL else name
    return None


def is_starting() -> bool:
    """Whether this is a worker that has no task yet, and so may not know its role."""
    return programs.is_ray_worker() and job() is None
