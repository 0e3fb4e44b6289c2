"""What tells this process's launch from others in the same folder, for the start record's field `launch`."""

import os
import re
import sys
from contextlib import suppress
from hashlib import blake2b

from rankfilter.identity import programs
from rankfilter.identity.current import C10D, whoami
from rankfilter.identity.launchers import FIRST_RESERVED_SLURM_STEP, Variables

STARTED_BY = "RANKFILTER_STARTED_BY"  # The node and pid of the `rankfilter run` above this process.


def describe() -> dict[str, str | int]:
    """What is unknown is left out."""
    env, me = Variables(os.environ), whoami()
    slurm_job = env.text("SLURM_JOB_ID")
    values = {
        # These are equal on all ranks of a launch.
        "rendezvous": _address(env) or _place_of_the_store(),
        "slurm_step": _slurm_step(env, me.world_size),
        "slurm_job": slurm_job,
        "slurm_restart": (env.number("SLURM_RESTART_COUNT") or 0) if slurm_job else None,
        "mpi_job": _mpi_job(env, me.world_size),
        # These are equal only on the ranks of one launcher.
        "attempt": env.number("TORCHELASTIC_RESTART_COUNT"),
        "node_rank": me.node_rank,
        "agent": _agent(env),
        "parent_pid": parent_pid(),
        "started_by": env.text(STARTED_BY),
    }
    return {name: value for name, value in values.items() if value is not None}


def parent_pid() -> int:
    """A forkserver only does the forking, so its children name the process that asked for them."""
    if programs.is_multiprocessing_child() and (parent := programs.multiprocessing_parent()):
        return int(parent.pid)
    return os.getppid()


def _address(env: Variables) -> str | None:
    host, port = env.text("MASTER_ADDR"), env.text("MASTER_PORT")
    return f"{host}:{port}" if host and port else None


def _place_of_the_store() -> str | None:
    """Where the default process group met. These attributes are in memory, so the store's server isn't asked."""
    with suppress(Exception):  # No torch, no group, another kind of store, or torch's private names have changed.
        world = sys.modules[C10D]._world
        store = world.pg_map[world.default_pg][1]
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return str(store.path) if hasattr(store, "path") else f"{store.host}:{store.port}"
    return None


def _slurm_step(env: Variables, world_size: int | None) -> str | None:
    """Only a step that holds the whole launch. People also start one srun on each node for a single launch."""
    job, step = env.text("SLURM_JOB_ID"), env.number("SLURM_STEP_ID")
    if job is None or step is None or step >= FIRST_RESERVED_SLURM_STEP:
        return None
    tasks, nodes = env.number("SLURM_STEP_NUM_TASKS"), env.number("SLURM_STEP_NUM_NODES")
    has_all_ranks = tasks is not None and tasks == world_size
    has_all_agents = nodes is not None and nodes == env.number("GROUP_WORLD_SIZE")
    return f"{job}.{step}" if has_all_ranks or has_all_agents else None


def _mpi_job(env: Variables, world_size: int | None) -> str | None:
    if world_size is None or env.number("OMPI_COMM_WORLD_SIZE") != world_size:
        return None
    return env.text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


def _agent(env: Variables) -> str | None:
    """Each torchrun makes a folder with a random name, in which each attempt has one of its own."""
    folder = re.match(r"(.+)[/\\]attempt_\d+[/\\]", env.text("TORCHELASTIC_ERROR_FILE") or "")
    return blake2b(os.fsencode(folder[1]), digest_size=4).hexdigest() if folder else None
