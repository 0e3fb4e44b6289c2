import logging
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankfilter import RankFilter, whoami
from rankfilter.identity import launchers

STEP = "SLURM_STEP_ID=0 "
OMPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=8 "
# In order of precedence.
ROWS = [
    "RANK LOCAL_RANK WORLD_SIZE",
    "HOROVOD_RANK HOROVOD_LOCAL_RANK HOROVOD_SIZE",
    "PADDLE_TRAINER_ID PADDLE_RANK_IN_NODE PADDLE_TRAINERS_NUM",
    "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_LOCAL_RANK MV2_COMM_WORLD_SIZE",
    "PMI_RANK MPI_LOCALRANKID PMI_SIZE",
    "PALS_RANKID PALS_LOCAL_RANKID -",
    "JSM_NAMESPACE_RANK JSM_NAMESPACE_LOCAL_RANK JSM_NAMESPACE_SIZE",
    "FLUX_TASK_RANK FLUX_TASK_LOCAL_ID FLUX_JOB_SIZE",
    "PMIX_RANK - -",
    "SLURM_PROCID SLURM_LOCALID SLURM_STEP_NUM_TASKS",
    "JAX_PROCESS_ID - JAX_NUM_PROCESSES",
]


def export(text):
    os.environ.update(item.split("=") for item in text.split())


def numbers():
    me = whoami()
    return me.rank, me.local_rank, me.world_size


def is_quiet():
    return not RankFilter().filter(logging.makeLogRecord({"name": "test", "levelno": logging.INFO}))


@pytest.mark.parametrize("first", range(len(ROWS)), ids=[row.split()[0] for row in ROWS])
def test_each_launcher_gives_all_its_numbers_and_beats_those_after_it(first):
    export(STEP)
    for number, row in enumerate(ROWS[first:]):
        values = zip(row.split(), (20 + number, 1 + number, 50 + number), strict=True)
        os.environ.update({name: str(value) for name, value in values if name != "-"})
    rank, local_rank, size = ROWS[first].split()
    assert numbers() == (20, None if local_rank == "-" else 1, None if size == "-" else 50)
    assert whoami().source == rank


@pytest.mark.parametrize(
    ("variables", "expected", "quiet"),
    [
        ("", (None, None, None), False),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2", (0, 0, 2), False),
        ("RANK=6 LOCAL_RANK=0 ROLE_RANK=0 WORLD_SIZE=8", (6, 0, 8), True),
        ("RANK=2 WORLD_SIZE=3 PET_NODE_RANK=2", (2, None, 3), True),
        ("PMI_ID=3 MPI_LOCALRANKID=1", (3, 1, None), True),
        # Contradictions
        ("RANK=4 WORLD_SIZE=4", (None, None, None), False),
        ("RANK=4 WORLD_SIZE=1 " + OMPI, (5, 1, 8), True),
        ("RANK=0 LOCAL_RANK=3 WORLD_SIZE=1", (0, 3, 1), False),
        ("RANK=0 LOCAL_RANK=3 NODE_RANK=0 WORLD_SIZE=1", (0, 3, 1), False),
        ("RANK=0 LOCAL_RANK=3 WORLD_SIZE=2", (0, 3, 2), False),
        # Lightning
        ("LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=4", (0, 0, 4), False),
        ("LOCAL_RANK=3 NODE_RANK=0 WORLD_SIZE=4", (3, 3, 4), True),
        ("LOCAL_RANK=3 NODE_RANK=0", (3, 3, None), True),
        ("LOCAL_RANK=0 NODE_RANK=2 WORLD_SIZE=8", (None, 0, 8), True),
        ("RANK=0 LOCAL_RANK=2 NODE_RANK=0 WORLD_SIZE=8", (2, 2, 8), True),
        ("RANK=1 LOCAL_RANK=2 NODE_RANK=1 WORLD_SIZE=8", (None, 2, 8), True),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=8 " + OMPI, (5, 1, 8), True),
        ("LOCAL_RANK=2 NODE_RANK=1 WORLD_SIZE=8 " + OMPI, (None, 2, 8), True),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2 " + OMPI, (1, 1, 2), True),
        (
            STEP + "LOCAL_RANK=1 NODE_RANK=0 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=1",
            (1, 1, None),
            True,
        ),
        # Not rank 0, but no more is known
        ("NODE_RANK=1", (None, None, None), True),
        ("LOCAL_RANK=1", (None, 1, None), True),
        ("LOCAL_RANK=0", (None, 0, None), False),
        ("LOCAL_RANK=1 WORLD_SIZE=1", (None, 1, 1), False),
        # Slurm
        (STEP + "SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=2", (1, 1, 2), True),
        ("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4", (None, None, None), False),
        ("SLURM_PROCID=0 SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1", (None, None, None), False),
        ("SLURM_PROCID=1 SLURM_STEP_ID=-5 SLURM_STEP_NUM_TASKS=2", (None, None, None), False),
        (STEP + "LOCAL_RANK=0 SLURM_PROCID=4 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=8", (4, 0, 8), True),
        (STEP + "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 " + OMPI, (5, 1, 8), True),
        # Gaps are filled from launchers that agree, and from no other
        ("PMI_RANK=5 PMI_SIZE=8 FLUX_TASK_RANK=5 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_SIZE=8", (5, 1, 8), True),
        ("RANK=5 WORLD_SIZE=16 " + OMPI, (5, None, 16), True),
        ("RANK=4 WORLD_SIZE=8 " + OMPI, (4, None, 8), True),
        ("PMIX_RANK=5 WORLD_SIZE=2", (5, None, None), True),
        # Not ranks
        ("JOB_COMPLETION_INDEX=1 SLURM_ARRAY_TASK_ID=1 LWS_WORKER_INDEX=1", (None, None, None), False),
        ("SKYPILOT_NODE_RANK=1 OMPI_COMM_WORLD_NODE_RANK=1", (None, None, None), False),
        ("PJRT_LOCAL_PROCESS_RANK=1", (None, 1, None), False),
    ],
)
def test_environment_gives_these_numbers(variables, expected, quiet):
    export(variables)
    assert (numbers(), is_quiet()) == (expected, quiet)


@pytest.mark.parametrize("text", ["", " ", "-1", "+1", "1_0", "2.0", "\u00b2", "\u0663", "$(INDEX)", "9" * 5000])
def test_only_ascii_digits_are_a_number(text):
    os.environ.update(RANK=text, LOCAL_RANK=text, WORLD_SIZE=" 4\n")
    assert (numbers(), is_quiet()) == ((None, None, 4), False)


@pytest.mark.parametrize(
    ("variables", "field", "expected"),
    [
        ("", "role", "default"),
        ("ROLE_NAME=default_role", "role", "default"),
        ("ROLE_NAME=reader", "role", "reader"),
        ("ROLE_NAME=reader RANKFILTER_ROLE=critic", "role", "critic"),
        ("RANK=5 ROLE_RANK=1", "role_rank", 1),
        ("GROUP_RANK=1 SLURM_NODEID=2", "node_rank", 1),
        *((f"{name}=3", "node_rank", 3) for name in ("NODE_RANK", "CROSS_RANK", "HOROVOD_CROSS_RANK")),
        *((f"{name}=3", "node_rank", 3) for name in ("PALS_NODEID", "SLURM_NODEID")),
        ("OMPI_COMM_WORLD_NODE_RANK=1", "node_rank", None),
        ("TORCHELASTIC_RUN_ID=none", "run_id", None),
        ("TORCHELASTIC_RUN_ID=none SLURM_JOB_ID=77", "run_id", "77"),
        ("TORCHELASTIC_RUN_ID=a SLURM_JOB_ID=77", "run_id", "a"),
        ("TORCHELASTIC_RUN_ID=a RANKFILTER_RUN_ID=b", "run_id", "b"),
        *((f"{name}=j", "run_id", "j") for name in ("FLUX_JOB_ID", "LSB_JOBID", "SKYPILOT_TASK_ID")),
        ("LOCAL_RANK=1", "source", None),
    ],
)
def test_other_fields(variables, field, expected):
    export(variables)
    assert getattr(whoami(), field) == expected


NAMES = sorted({name for row in ROWS for name in row.split()} - {"-"} | {"NODE_RANK", "SLURM_STEP_ID"})


@given(st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["0", "1", "2", "4", "", "x", "-1"])))
def test_no_environment_gives_a_rank_outside_its_world(variables):
    found = launchers.resolve(launchers.Variables(variables))
    assert found.rank is None or found.world_size is None or found.rank < found.world_size
    assert (found.source is None) == (found.rank is None)
