"""`rankfilter run` under real Open MPI, MPICH and Slurm. `.ci/with-slurm` starts a Slurm of two nodes."""

import os
import shutil
import sys

import pytest

import jobs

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
