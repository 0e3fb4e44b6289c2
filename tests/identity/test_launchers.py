import importlib
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankfilter
from rankfilter import RankFilter, whoami
from rankfilter.identity import launchers

import jobs

STEP = "SLURM_STEP_ID=0 "
OMPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=8 "
TPU = "TPU_WORKER_HOSTNAMES=a,b,c,d "
SLICES = TPU + "MEGASCALE_NUM_SLICES=2 "
ZERO = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=4 "
ERROR_FILE = "TORCHELASTIC_ERROR_FILE=/logs/job_x/attempt_3/{}/error.json "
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
        # TPU hosts
        (TPU + "TPU_WORKER_ID=0", (0, 0, 4), False),
        (TPU + "TPU_WORKER_ID=3", (3, 0, 4), True),
        (TPU + "TPU_WORKER_ID=4", (None, None, None), False),
        (TPU + "TPU_WORKER_ID=1 TPU_PROCESS_ADDRESSES=a:8471,b:8471", (1, 0, 2), True),
        (SLICES + "TPU_WORKER_ID=0 MEGASCALE_SLICE_ID=0", (0, 0, 8), False),
        (SLICES + "TPU_WORKER_ID=0 MEGASCALE_SLICE_ID=1", (4, 0, 8), True),
        ("TPU_WORKER_HOSTNAMES=a TPU_WORKER_ID=0 MEGASCALE_SLICE_ID=1 MEGASCALE_NUM_SLICES=2", (1, 0, 2), True),
        ("TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0", (None, None, None), False),
        # TPU hosts of which too little is known
        ("TPU_WORKER_ID=1", (None, None, None), True),
        ("TPU_WORKER_ID=0 MEGASCALE_SLICE_ID=1 MEGASCALE_NUM_SLICES=2", (None, None, None), True),
        (TPU + "TPU_WORKER_ID=0 MEGASCALE_SLICE_ID=1", (None, None, None), True),
        (SLICES + "TPU_WORKER_ID=0", (None, None, None), False),
        # TPU hosts with several processes
        (TPU + "TPU_WORKER_ID=1 PJRT_LOCAL_PROCESS_RANK=0 CLOUD_TPU_TASK_ID=4", (None, 0, None), False),
        (TPU + "TPU_WORKER_ID=1 TPU_VISIBLE_CHIPS=0", (None, None, None), False),
        (TPU + "TPU_WORKER_ID=0 LOCAL_RANK=1", (None, 1, None), True),
        (TPU + "TPU_WORKER_ID=1 RAY_JOB_CONFIG_JSON_ENV_VAR={}", (None, None, None), False),
        (TPU + "TPU_WORKER_ID=1 RANK=1", (1, None, None), True),
        (TPU + "TPU_WORKER_ID=1 PMIX_RANK=1", (1, None, None), True),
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
        *((f"{name}=j", "run_id", "j") for name in ("COBALT_JOBID", "OAR_JOB_ID", "PJM_JOBID")),
        ("PBS_JOBID=81[2].server", "run_id", "81[2].server"),
        ("PBS_JOBID=81 SLURM_JOB_ID=77", "run_id", "77"),
        ("JOB_ID=81", "run_id", None),
        ("LOCAL_RANK=1", "source", None),
    ],
)
def test_other_fields(variables, field, expected):
    export(variables)
    assert getattr(whoami(), field) == expected


@pytest.mark.parametrize(
    ("command", "rank"),
    [
        ("tune run --nproc_per_node 2 recipe --config c", None),
        ("-u -m torchtune._cli.tune run --nnodes=2 recipe --config c", None),
        ("tune run recipe --config c", 1),
        ("-m torchtune._cli.tune run recipe --config c --nproc_per_node 2", 1),
        ("tune download --help", 1),
        ("tune run", 1),
        ("tune.py run --fast", 1),
        ("composer -n 2 train.py", None),
        ("-uW ignore composer -n 2 train.py", None),
        ("-BX utf8 -m torchtune._cli.tune run --nnodes=2 recipe", None),
        ("colossalai run --nproc_per_node 2 train.py", None),
    ],
)
def test_program_under_srun_has_the_tasks_rank_unless_it_only_launches(command, rank):
    Path("torchtune/_cli").mkdir(parents=True)
    for name in ("tune", "tune.py", "torchtune/_cli/tune.py", "composer", "colossalai"):
        jobs.script("import rankfilter; print(rankfilter.whoami().rank)", name=name)
    task = {"SLURM_PROCID": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}
    assert jobs.run(sys.executable, *command.split(), env=task).stdout == f"{rank}\n"


def test_argument_of_a_program_on_stdin_is_not_taken_for_a_launcher():
    program = jobs.script("import rankfilter; print(rankfilter.whoami().rank)")
    assert jobs.run("sh", "-c", '"$0" - deepspeed < "$1"', sys.executable, program, env={"RANK": 1}).stdout == "1\n"


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        # LOCAL_RANK=0 on every rank
        (ZERO + ERROR_FILE.format(2) + "RANK=3 WORLD_SIZE=5", 2),
        (ZERO + "RANK=3 WORLD_SIZE=4", 3),
        (ZERO + "RANK=6 WORLD_SIZE=8 GROUP_RANK=1 GROUP_WORLD_SIZE=2 TORCHELASTIC_ERROR_FILE=", 2),
        (ZERO + "RANK=6 WORLD_SIZE=8 NODE_RANK=1", 2),
        (ZERO + "RANK=5 WORLD_SIZE=8 " + OMPI, 1),
        (STEP + "RANK=3 LOCAL_RANK=0 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=4", 1),
        # LOCAL_RANK=0 on the first rank of a node, where nodes are unequal or take ranks in turn
        (ZERO + ERROR_FILE.format(0) + "RANK=6 WORLD_SIZE=12 GROUP_RANK=1 GROUP_WORLD_SIZE=3", 0),
        (ZERO + "RANK=6 WORLD_SIZE=16 GROUP_RANK=1 GROUP_WORLD_SIZE=3", 0),
        (ZERO + "RANK=6 WORLD_SIZE=10 NODE_RANK=1", 0),
        (ZERO + "RANK=1 WORLD_SIZE=8 NODE_RANK=1", 0),
        (ZERO + "RANK=1 WORLD_SIZE=8", 0),
        (ZERO + "RANK=6 WORLD_SIZE=12 NODE_RANK=1 WG_BACKEND=ray", 0),
        ("RANK=5 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 WORLD_SIZE=8 " + OMPI, 0),
    ],
)
def test_place_on_the_node_is_found_though_the_local_rank_is_0(variables, place):
    os.environ.update(pair.split("=") for pair in variables.split())
    assert rankfilter.whoami().local_rank == 0
    assert [n for n in range(4) if rankfilter.RankFilter(n, per="node").filter(logging.makeLogRecord({}))] == [place]


@pytest.mark.torch
@pytest.mark.parametrize(("sizes", "options"), [((1, 2), []), ((2, 2), [f"--log-dir={os.devnull}"])])
@pytest.mark.exhaustive
def test_each_node_has_one_first_rank_under_torchruns_virtual_local_rank(sizes, options):
    if "--virtual-local-rank" not in importlib.import_module("torch.distributed.run").get_args_parser().format_help():
        pytest.skip("this version of torchrun has no --virtual-local-rank")
    program = jobs.script("""
        import logging, os, rankfilter, torch.distributed as dist
        dist.init_process_group("gloo")
        me, record = rankfilter.whoami(), logging.makeLogRecord({"name": "job", "levelno": logging.INFO})
        shown = bool(rankfilter.RankFilter(per="node").filter(record))
        primaries = rankfilter.is_primary(per="node"), rankfilter.is_primary("last", per="node")
        worker = rankfilter.run_once(lambda: me.rank, per="node")
        os.write(1, f"{me.rank} {os.environ['LOCAL_RANK']} {me.local_rank} {shown} {primaries} {worker}\\n".encode())
        dist.destroy_process_group()
    """)
    port, options = jobs.free_port(), ["--nnodes=2", "--virtual-local-rank", *options]
    commands = [jobs.torchrun(sizes[node], f"--node-rank={node}", *options, program, port=port) for node in (0, 1)]
    with jobs.started(*commands[0]) as one, jobs.started(*commands[1]) as other:
        nodes = [sorted(jobs.finish(agent).stdout.splitlines()) for agent in (one, other)]
    for lines, first, size in zip(nodes, (0, sizes[0]), sizes, strict=True):
        assert lines == [f"{first + n} 0 0 {n == 0} {n == 0, n == size - 1} {first}" for n in range(size)]


NAMES = sorted({name for row in ROWS for name in row.split()} - {"-"} | {"NODE_RANK", "SLURM_STEP_ID"})
NAMES += ["TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "MEGASCALE_SLICE_ID", "MEGASCALE_NUM_SLICES"]


@given(st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["0", "1", "2", "4", "", "x", "-1"])))
def test_no_environment_gives_a_rank_outside_its_world(variables):
    found = launchers.resolve(launchers.Variables(variables))
    assert found.rank is None or found.world_size is None or found.rank < found.world_size
    assert (found.source is None) == (found.rank is None)
