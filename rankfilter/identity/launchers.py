"""What launchers' environment variables say about a process. A new launcher is a new row."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from rankfilter.identity import programs


class Launcher(NamedTuple):
    """The names of one launcher's variables; empty where it has none."""

    rank: str
    local_rank: str = ""
    world_size: str = ""
    local_size: str = ""


TORCH = Launcher("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
SLURM = Launcher("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS")

# The first that gives a rank wins. MPI stands before Slurm: under sbatch, Slurm numbers MPI's daemons.
LAUNCHERS = (
    Launcher("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    Launcher("PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE"),
    Launcher(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"))),
    Launcher(*(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"))),
    Launcher("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"),
    Launcher("PMI_ID", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"),
    Launcher("PALS_RANKID", "PALS_LOCAL_RANKID", local_size="PALS_LOCAL_SIZE"),
    Launcher(*(f"JSM_NAMESPACE_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"))),
    Launcher("FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID", "FLUX_JOB_SIZE"),
    Launcher("PMIX_RANK"),
    SLURM,
    Launcher("JAX_PROCESS_ID", world_size="JAX_NUM_PROCESSES"),
)

NODE_RANKS = ("GROUP_RANK", "NODE_RANK", "CROSS_RANK", "HOROVOD_CROSS_RANK", "PALS_NODEID", "SLURM_NODEID")
# Grid Engine's JOB_ID is left out, because other programs use that name too.
RUN_IDS = (
    *("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "FLUX_JOB_ID", "LSB_JOBID", "SKYPILOT_TASK_ID"),
    *("PBS_JOBID", "COBALT_JOBID", "OAR_JOB_ID", "PJM_JOBID"),
)
SIGNS_OF_A_SHARED_TPU_HOST = ("LOCAL_RANK", "PJRT_LOCAL_PROCESS_RANK", "TPU_VISIBLE_CHIPS")
# What torchrun and torchelastic write when the user named nothing.
PLACEHOLDERS = {"TORCHELASTIC_RUN_ID": ("none",), "ROLE_NAME": ("default", "default_role")}
# Step ids from here up are Slurm's own: the batch script, the interactive shell and so on.
FIRST_RESERVED_SLURM_STEP = 0xFFFFFFF1


@dataclass(frozen=True)
class Reading:
    """What one source says."""

    source: str | None = None
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    local_size: int | None = None
    role_rank: int | None = None
    role_size: int | None = None
    not_first: bool = False  # The rank may be unknown, but it isn't 0.
    place_on_node: int | None = None  # Where the local rank is only the number of the process's one GPU.


class Variables:
    """An environment that remembers which variables were read, and why some weren't believed."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.read: dict[str, str] = {}
        self.doubts: dict[str, str] = {}

    def text(self, *names: str) -> str | None:
        """The first of these variables that has a value."""
        for name in names:
            if name and (value := self._environ.get(name)) is not None:
                self.read[name] = value
                if value.strip() not in ("", *PLACEHOLDERS.get(name, ())):
                    return value.strip()
        return None

    def number(self, *names: str) -> int | None:
        """The first of these variables that is plain digits; int() would also take `1_0` and `-1`."""
        for name in names:
            if (value := self.text(name)) is not None:
                if value.isascii() and value.isdigit() and len(value) < 19:
                    return int(value)
                self.doubts[name] = "it is not a plain number"
        return None


def resolve(env: Variables, *stated: Reading) -> Reading:
    """Take the first reading that has a rank, and fill its gaps from those that don't contradict it."""
    readings = [*stated, *_readings(env)]
    best = next((reading for reading in readings if reading.rank is not None), Reading())
    for other in readings:
        if _agree(best, other):
            gaps = {name: value for name, value in vars(other).items() if getattr(best, name) is None}
            best = replace(best, **gaps, not_first=best.not_first or other.not_first)
        elif other.source in env.read:
            for name in _variables_of(other.source):
                if name in env.read:
                    env.doubts.setdefault(name, f"its launcher disagrees with {best.source}, which comes first")
    return replace(best, source=None) if best.rank is None else best


def _variables_of(source: str) -> tuple[str, ...]:
    """All those of the launcher whose rank is in the variable `source`."""
    return next((row for row in (TORCH, *LAUNCHERS) if row.rank == source), (source,))


def _agree(one: Reading, other: Reading) -> bool:
    ranks = {rank for rank in (one.rank, other.rank) if rank is not None}
    sizes = {size for size in (one.world_size, other.world_size) if size is not None}
    if len(ranks) > 1 or len(sizes) > 1:
        return False
    if 0 in ranks and other.not_first and other.source == "NODE_RANK":
        return False
    return all(rank < size for rank in ranks for size in sizes)


def _readings(env: Variables) -> Iterator[Reading]:
    """Every believable reading of the environment, best first."""
    torch = _read(env, TORCH)
    torch = replace(torch, local_size=torch.local_size or env.number("LOCAL_SIZE") or None)  # DeepSpeed's name for it.
    is_on_ray = is_ray_actor(env)
    if is_on_ray:
        torch = _on_ray(env, torch)
    is_started_by_ray = is_on_ray or bool(env.text("RAY_JOB_CONFIG_JSON_ENV_VAR"))
    others = _of_other_launchers(env, is_started_by_ray)
    local, node = torch.local_rank, env.number("NODE_RANK")
    may_be_several = env.number("WORLD_SIZE") != 1
    # Lightning sets LOCAL_RANK and NODE_RANK but never RANK, so it can leave a pod's RANK standing.
    may_be_lightning = may_be_several and local is not None and node is not None
    if may_be_lightning and torch.rank is not None and torch.rank < (local or 0):
        env.doubts["RANK"] = "it is below LOCAL_RANK, so it was inherited and numbers a pod"
        torch = replace(torch, rank=None)

    if torch.rank and local == 0 and not is_on_ray:
        torch = replace(torch, place_on_node=_place_on_node(env, torch, others))

    if torch.rank is not None:
        yield replace(torch, role_rank=env.number("ROLE_RANK"), role_size=env.number("ROLE_WORLD_SIZE"))
        yield from others
    elif may_be_lightning:
        yield from _under_lightning(env, torch, others, is_first_node=node == 0)
    else:
        yield from others
        if not others and not is_started_by_ray:
            yield _tpu_host(env)
        yield replace(torch, source=None, not_first=may_be_several and bool(local or node))
    yield Reading(local_rank=env.number("PJRT_LOCAL_PROCESS_RANK"))


def _of_other_launchers(env: Variables, is_started_by_ray: bool) -> list[Reading]:
    """Slurm or MPI may have started Ray's nodes, and what Ray starts there inherits the number of that task."""
    rows = [row for row in LAUNCHERS if not is_started_by_ray or row.rank.startswith(("HOROVOD", "JAX"))]
    return [reading for row in rows if (reading := _read(env, row)).rank is not None]


def _under_lightning(env: Variables, torch: Reading, others: list[Reading], is_first_node: bool) -> Iterator[Reading]:
    """Unless another launcher tells it, the rank is known only on the first node."""
    for other in others:
        if other.local_rank == torch.local_rank and _agree(torch, other):
            yield other
        else:
            env.doubts[str(other.source)] = "it disagrees with LOCAL_RANK or WORLD_SIZE"
    if is_first_node and _agree(torch, Reading(rank=torch.local_rank)):
        yield replace(torch, source="LOCAL_RANK", rank=torch.local_rank)
    else:
        yield replace(torch, source="NODE_RANK", not_first=True)


def _place_on_node(env: Variables, torch: Reading, others: list[Reading]) -> int | None:
    """What else tells the place on the node. A launcher that shows each rank one GPU gives them all LOCAL_RANK=0."""
    if folder := re.search(r"attempt_\d+[/\\](\d{1,9})[/\\]error\.json$", env.text("TORCHELASTIC_ERROR_FILE") or ""):
        return int(folder[1]) if int(folder[1]) < (torch.local_size or 0) else None
    if torch.local_size == 1:
        return None
    for other in others:
        if other.local_rank is not None and _agree(torch, other):
            return other.local_rank
    if not (torch.rank and torch.world_size and torch.local_size):
        return None
    # The remainder is right only if the nodes are equally large, and the ranks fill one after the other.
    nodes = env.number("GROUP_WORLD_SIZE") or torch.world_size // torch.local_size
    node, place = divmod(torch.rank, torch.local_size)
    is_on_that_node = nodes == 1 or node == env.number("GROUP_RANK", "NODE_RANK")
    return place if is_on_that_node and nodes * torch.local_size == torch.world_size else None


def _tpu_host(env: Variables) -> Reading:
    """A process that has a TPU host to itself has that host's number, counted through all slices as JAX counts it."""
    worker = env.number("TPU_WORKER_ID")
    if worker is None:
        return Reading()
    if env.text(*SIGNS_OF_A_SHARED_TPU_HOST):
        env.doubts["TPU_WORKER_ID"] = "it numbers a host, on which there may be several ranks"
        return Reading()
    slice_id, slices = env.number("MEGASCALE_SLICE_ID"), env.number("MEGASCALE_NUM_SLICES") or 1
    hosts = env.text("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")
    if hosts is None or (slice_id is None and slices > 1) or (slice_id or 0) >= slices:
        return Reading("TPU_WORKER_ID", not_first=bool(worker or slice_id))
    per_slice = len(hosts.split(","))
    if worker >= per_slice or per_slice * slices == 1:
        env.doubts["TPU_WORKER_ID"] = "it is not the number of one among several hosts"
        return Reading()
    rank = (slice_id or 0) * per_slice + worker
    return Reading("TPU_WORKER_ID", rank, local_rank=0, world_size=per_slice * slices, local_size=1)


def is_ray_actor(env: Variables) -> bool:
    return programs.is_ray_worker() or env.text("WG_BACKEND") == "ray"


def _on_ray(env: Variables, torch: Reading) -> Reading:
    """Ray shows each actor only its own GPU. So verl and OpenRLHF set LOCAL_RANK to 0 on every rank."""
    if torch.rank is not None and (size := env.number("RAY_LOCAL_WORLD_SIZE")):
        return replace(torch, local_rank=torch.rank % size, local_size=size)
    if torch.rank and torch.local_rank == 0 and not torch.local_size:
        env.doubts["LOCAL_RANK"] = "on Ray, it is the number of the actor's GPU"
        return replace(torch, local_rank=None)
    return torch


def _read(env: Variables, row: Launcher) -> Reading:
    rank, local_rank, size, local_size = (env.number(name) for name in row)
    if rank is not None and size is not None and rank >= size:
        env.doubts[row.rank] = env.doubts[row.world_size] = f"{row.rank} is not below {row.world_size}"
        rank = size = None
    if row is SLURM and rank is not None:
        step = env.number("SLURM_STEP_ID")
        if size is None or step is None or step >= FIRST_RESERVED_SLURM_STEP:
            env.doubts[row.rank] = "this is a batch script or a shell, not a task that srun started"
            rank = None
    return Reading(row.rank, rank, local_rank, size or None, local_size or None)
