"""The start record says which launch a process belongs to."""

import os
import sys

import pytest

from rankfilter.identity import launch

import jobs

STEP = {"SLURM_JOB_ID": 91, "SLURM_STEP_ID": 3}
IN_SLURM = {"slurm_job": "91", "slurm_restart": 0}
TORCHRUN = {"RANK": 0, "WORLD_SIZE": 16, "GROUP_WORLD_SIZE": 2}
MPI = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": "77"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {}),
        ({"MASTER_ADDR": "head"}, {}),
        ({"MASTER_ADDR": "head", "MASTER_PORT": 29500}, {"rendezvous": "head:29500"}),
        ({"TORCHELASTIC_RESTART_COUNT": 2, "GROUP_RANK": 0}, {"attempt": 2, "node_rank": 0}),
        ({"SLURM_JOB_ID": 91, "SLURM_RESTART_COUNT": 2}, {**IN_SLURM, "slurm_restart": 2}),
        ({**STEP, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 4}, {**IN_SLURM, "slurm_step": "91.3"}),
        ({**STEP, **TORCHRUN, "SLURM_STEP_NUM_NODES": 2}, {**IN_SLURM, "slurm_step": "91.3"}),
        ({**STEP, **TORCHRUN, "SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_NUM_TASKS": 1}, IN_SLURM),
        ({**STEP, **TORCHRUN, "SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_ID": 0xFFFFFFFA}, IN_SLURM),
        (MPI, {"mpi_job": "77"}),
        ({**MPI, **TORCHRUN}, {}),
    ],
)
def test_launch_has_only_what_is_known_to_hold(variables, expected):
    os.environ.update({name: str(value) for name, value in variables.items()})
    assert launch.describe() == {**expected, "parent_pid": os.getppid()}


def test_agent_is_the_same_in_every_attempt_of_one_torchrun():
    agents = []
    for folder in ("none_ab/attempt_0/0", "none_ab/attempt_1/3", "none_cd/attempt_0/0"):
        os.environ["TORCHELASTIC_ERROR_FILE"] = f"/tmp/torchelastic_x/{folder}/error.json"
        agents.append(launch.describe()["agent"])
    assert agents[0] == agents[1] != agents[2]


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(("method", "store"), [("spawn", "tcp"), ("forkserver", "file")])
@pytest.mark.exhaustive
def test_workers_name_their_store_their_parent_and_its_command(method, store):
    place = f"127.0.0.1:{jobs.free_port()}" if store == "tcp" else os.path.abspath("store")
    code = f"""
        import os, torch.distributed as dist, torch.multiprocessing
        def work(rank):
            dist.init_process_group("gloo", "{store}://{place}", rank=rank, world_size=2)
            dist.barrier(), dist.destroy_process_group()
        if __name__ == "__main__":
            print(os.getpid())
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="{method}")
    """
    pid = int(jobs.run(*jobs.RANKFILTER, "run", "--", sys.executable, jobs.script(code), "--lr", "0.1").stdout)
    for rank in range(2):
        start = jobs.read(f"logs/default-{rank}.jsonl", notes=True)[0]
        assert (start["launch"]["rendezvous"], start["launch"]["parent_pid"]) == (place, pid)
        assert [os.path.basename(word) for word in start["setup"]["command"][1:]] == ["script.py", "--lr", "0.1"]
