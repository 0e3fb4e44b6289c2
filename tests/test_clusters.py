"""`rankfilter run` under real Open MPI, MPICH and Slurm. `.ci/with-slurm` starts a Slurm of two nodes."""

import os
import re
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest

import jobs
from logs import launches, status, verdicts

pytestmark = pytest.mark.cluster

RUN = [*jobs.RANKFILTER, "run", "--"]
SAY = "import logging; log = logging.getLogger('job'); log.info('info'), log.error('error')"
# Never the machine's own Slurm, whose jobs cost money.
SLURM = {"SLURM_CONF": os.environ.get("TEST_SLURM_CONF")}
SRUN = ["srun", "--nodes=2", "--cpus-per-task=1"]
OPEN_MPI = ["mpirun.openmpi", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "4"]
MPICH = ["mpirun.mpich", "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "4"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}

needs_slurm = pytest.mark.skipif(not SLURM["SLURM_CONF"], reason="needs the Slurm that .ci/with-slurm starts")
inside_and_outside = pytest.mark.parametrize("order", [1, -1], ids=["run inside", "run outside"])


def needs(launcher):
    return pytest.param(
        launcher, id=launcher[0], marks=pytest.mark.skipif(not shutil.which(launcher[0]), reason=f"needs {launcher[0]}")
    )


def check(result, local_ranks):
    console = [line for line in jobs.records(result.stderr) if line["logger"] == "job"]
    assert sorted((line["rank"], line["message"]) for line in console) == sorted(
        [(0, "info"), *((rank, "error") for rank in range(4))]
    )
    assert [name for name in jobs.rank_files() if "unknown" not in name] == [f"default-{n}.jsonl" for n in range(4)]
    for rank, local_rank in enumerate(local_ranks):
        found = jobs.read(f"logs/default-{rank}.jsonl", notes=True)
        assert jobs.messages(found) == ["rank started", "info", "error", "rank ended"]
        assert {(line["local_rank"], line["world_size"]) for line in found} == {(local_rank, 4)}


@inside_and_outside
@pytest.mark.parametrize("launcher", [needs(OPEN_MPI), needs(MPICH)])
def test_mpirun(launcher, order):
    first, second = [launcher, RUN][::order]
    check(jobs.run(*first, *second, sys.executable, "-c", SAY, env=AS_ROOT), range(4))


@needs_slurm
@inside_and_outside
def test_srun_on_two_nodes(order):
    first, second = [[*SRUN, "--ntasks-per-node=2"], RUN][::order]
    check(jobs.run(*first, *second, sys.executable, "-c", SAY, env=SLURM), [0, 1, 0, 1])


@needs_slurm
@pytest.mark.torch
def test_torchruns_agents_under_srun_do_not_pass_for_ranks():
    agent = " ".join(map(str, jobs.torchrun(2, "--nnodes=2", "--node-rank=$SLURM_NODEID", jobs.script(SAY))))
    # Without OMP_NUM_THREADS, each agent logs a warning.
    result = jobs.run(*SRUN, *RUN, "env", "-u", "OMP_NUM_THREADS", "sh", "-c", f"exec {agent}", env=SLURM)
    check(result, [0, 1, 0, 1])
    assert [line["rank"] for line in jobs.records(result.stderr) if "OMP_NUM_THREADS" in line["message"]] == [None] * 2


def wait_for(condition):
    deadline = time.time() + 90
    while not condition():
        assert time.time() < deadline, [path.read_text() for path in Path().glob("slurm-*.out")]
        time.sleep(0.3)


@needs_slurm
@pytest.mark.parametrize(
    ("error", "actions"),
    [
        ("no such key", ["fix"]),
        ("The server socket has failed to listen", ["retry", "fix"]),
        ("CUDA error: uncorrectable ECC error encountered", ["replace_node"]),
        ("CUDA error: unspecified launch failure", ["retry", "replace_node"]),
    ],
)
def test_sbatch_recipe_gives_up_requeues_or_excludes_a_node(error, actions):
    Path("job.sbatch").write_text((jobs.ROOT / "examples/retry.sbatch").read_text().replace("--nodes=4", "--nodes=1"))
    program = jobs.script(f"""
        import os
        if os.environ["SLURMD_NODENAME"] == "n1":
            raise RuntimeError({error!r})
        open("done on n2", "w")
    """)
    env = {**SLURM, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # Both nodes are this machine, so each task gives itself its node's host name.
    command = ["unshare", "--uts", "sh", "-c", f"hostname $SLURMD_NODENAME; exec python {program}"]
    number = jobs.run("sbatch", "--parsable", "--nodelist=n1", "job.sbatch", *command, env=env).stdout.strip()

    def has_failed():
        job = jobs.run("scontrol", "show", "job", number, env=SLURM).stdout
        if "Reason=BeginTime" in job:  # Slurm lets a requeued job wait for two minutes.
            jobs.run("scontrol", "update", f"job={number}", "StartTime=now", env=SLURM, status=None)
        return "JobState=FAILED" in job

    try:
        wait_for(has_failed)
        output = Path(f"slurm-{number}.out").read_text()
        assert re.findall(r"\(action: (\w+)\)", output) == actions and ("Giving up" in output) == ("fix" in actions)
        if "replace_node" in actions:
            wait_for(lambda: [launch["verdict"] for launch in launches()] == ["error"] * len(actions) + ["ok"])
            assert Path("done on n2").exists()
    finally:
        jobs.run("scancel", number, env=SLURM, status=None)


@needs_slurm
def test_job_that_is_cancelled_was_stopped():
    command = shlex.join([*SRUN, *RUN, sys.executable, "-c", f"{SAY}; import time; time.sleep(100)"])
    number = jobs.run("sbatch", "--parsable", "--nodes=2", "--wrap", command, env=SLURM).stdout.strip()
    output = Path(f"slurm-{number}.out")
    wait_for(lambda: output.exists() and output.read_text().count('"error"') == 2)
    jobs.run("scancel", number, env=SLURM)
    wait_for(lambda: "CANCELLED" in jobs.run("scontrol", "show", "job", number, env=SLURM).stdout)
    for paths in ([output], ["logs", output]):
        assert [(launch["verdict"], launch["cause"]) for launch in launches(*paths)] == [("stopped", "cancelled")]


@pytest.mark.parametrize("launcher", [needs(OPEN_MPI), needs(MPICH)])
def test_why_reads_what_mpirun_says_of_a_crash(launcher):
    crash = "import ctypes, rankfilter, time; ctypes.string_at(0) if rankfilter.whoami().rank == 2 else time.sleep(60)"
    result = jobs.run(*launcher, sys.executable, "-c", crash, env=AS_ROOT, status=None)
    Path("out").write_text(result.stdout + result.stderr)
    [launch] = launches("out")
    culprits = [2] if launcher is OPEN_MPI else []  # MPICH names no rank.
    assert (launch["verdict"], launch["cause"], launch["culprits"]) == ("vanished", "crash", culprits)


@needs_slurm
def test_stacks_of_both_nodes_are_shown_anywhere():
    program = jobs.script("""
        import logging, os, time
        def load():
            while not os.path.exists("go"): time.sleep(0.3)
        def train():
            while not os.path.exists("go"): time.sleep(0.3)
        logging.info("step 1"), print("printed")
        load() if os.environ["SLURM_PROCID"] == "3" else train()
    """)
    # Both nodes are this machine, so each task gives itself its node's host name.
    on_its_node = ["unshare", "--uts", "sh", "-c", 'hostname $SLURMD_NODENAME; exec "$@"', "sh", *jobs.RANKFILTER]
    command = shlex.join([*SRUN, "--ntasks-per-node=2", *on_its_node, "run", "--stdio", "--", sys.executable, program])
    submit = ["sbatch", "--parsable", "--nodes=2", "--ntasks-per-node=2"]
    number = jobs.run(*submit, "--wrap", command, env=SLURM).stdout.strip()
    try:
        wait_for(lambda: sum("printed" in path.read_text() for path in Path().glob("logs/*.jsonl")) == 4)
        expected = ["train", "train", "train", "load"]
        wait_for(lambda: [str(row["place"]).split()[-1] for row in status()["ranks"]] == expected)
        [answer] = jobs.records(jobs.run(*jobs.RANKFILTER, "stacks", "--json", "logs").stdout)
        assert ([group["ranks"] for group in answer["groups"]], answer["unreached"]) == ([[3], [0, 1, 2]], [])
        Path("go").touch()
        wait_for(lambda: "JobState=COMPLETED" in jobs.run("scontrol", "show", "job", number, env=SLURM).stdout)
        assert Path(f"slurm-{number}.out").read_text().count("printed") == 1
    finally:
        jobs.run("scancel", number, env=SLURM, status=None)


@needs_slurm
@pytest.mark.torch
def test_hang_on_two_nodes_is_the_verdict_also_after_scancel():
    agent = jobs.torchrun(2, "--nnodes=2", "--node-rank=$SLURM_NODEID", jobs.ROOT / "tests/programs/hanging.py", "ddp")
    run = [*jobs.RANKFILTER, "run", "--stall-after=3", "--", "sh", "-c", "exec " + " ".join(map(str, agent))]
    number = jobs.run(
        "sbatch", "--parsable", "--nodes=2", "--wrap", shlex.join([*SRUN, *run]), env=SLURM
    ).stdout.strip()
    output = Path(f"slurm-{number}.out")
    try:
        wait_for(lambda: output.exists() and output.read_text().count("no progress for") == 4)
        assert verdicts() == [("stalled", [2])]
    finally:
        jobs.run("scancel", number, env=SLURM)
    wait_for(lambda: "CANCELLED" in jobs.run("scontrol", "show", "job", number, env=SLURM).stdout)
    assert verdicts(output) == verdicts("logs", output) == [("stalled", [2])]
