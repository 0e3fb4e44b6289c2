"""The main job, under the real launchers."""

import subprocess
import sys

import pytest

import jobs

pytestmark = pytest.mark.torch

STEPS = ["training on 4 ranks", *(f"step {step} done" for step in range(1, 6)), "finished"]
ERROR = "cannot read a batch; using the last one again"
TRAIN = jobs.ROOT / "examples" / "train.py"


def check_example(console, roles):
    assert [(line["rank"], line["message"]) for line in console if line["level"] == "INFO"] == [
        (0, message) for message in STEPS
    ]
    [error] = [line for line in console if line["level"] != "INFO"]
    assert (error["rank"], error["message"], error["exc_type"]) == (2, ERROR, "OSError")
    assert "in read_batch" in error["exc_info"]
    assert jobs.rank_files() == sorted(f"{role}-{rank}.jsonl" for rank, role in enumerate(roles))
    files = [jobs.read(f"logs/{role}-{rank}.jsonl") for rank, role in enumerate(roles)]
    assert [jobs.messages(file) for file in files] == [STEPS, STEPS, [*STEPS[:3], ERROR, *STEPS[3:]], STEPS]
    assert len({line["dedup_key"] for file in files for line in file}) == len(STEPS) + 1
    assert all(type(file[1]["loss"]) is float for file in files)
    return files


def test_example_says_each_line_once_and_loses_no_error():
    result = jobs.run(*jobs.torchrun(4, TRAIN))
    check_example(jobs.records(result.stderr), ["default"] * 4)


@pytest.mark.exhaustive
def test_two_agents_with_a_role_each_make_one_job():
    options = [[f"--role={role}", "--rdzv-id=j7"] for role in ("trainer", "reader")]
    console = jobs.records(jobs.two_agents(*options, program=TRAIN))
    files = check_example(console, ["trainer", "trainer", "reader", "reader"])
    assert [(file[0]["local_rank"], file[0]["run_id"]) for file in files] == [(0, "j7"), (1, "j7")] * 2


@pytest.mark.exhaustive
def test_workers_that_sruns_only_task_spawns_are_ranks_and_not_its_children():
    code = """
        import torch, torch.distributed as dist

        def main(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            log.info("hello")
            dist.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """
    jobs.python(jobs.SET_UP, code, env={"SLURM_PROCID": 0, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1})
    files = [[line for line in jobs.read(f"logs/default-{n}.jsonl", True) if line["world_size"] == 2] for n in (0, 1)]
    assert [jobs.messages(file) for file in files] == [["rank started", "hello", "rank ended"]] * 2
    assert files[0][1]["dedup_key"] == files[1][1]["dedup_key"]


@pytest.mark.exhaustive
def test_spawned_ranks_are_known_from_their_group_and_compute_no_distributed_tensor():
    name = jobs.script(
        jobs.SET_UP,
        """
        import torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Partial, init_device_mesh

        def main(rank):
            log.info("before")
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            log.info("during")
            loss = DTensor.from_local(torch.tensor(1.0), init_device_mesh("cpu", (2,)), [Partial()])
            if rank == 1:  # A collective here would be met by the other rank's all_reduce.
                log.info("loss %.2f", loss, extra={"loss": [loss]})
            dist.all_reduce(total := torch.tensor(5.0))
            assert total == 10
            dist.destroy_process_group()
            log.info("after")

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
        """,
    )
    console = jobs.records(jobs.run(sys.executable, name).stderr)
    assert [(line["rank"], line["message"]) for line in console] == [
        *[(None, "before")] * 2,
        *[(0, "during"), (0, "after")],
    ]
    described = "<DTensor shape=() dtype=torch.float32>"
    second = jobs.read("logs/default-1.jsonl")
    assert (jobs.messages(second), second[1]["loss"]) == (
        ["during", f"loss {described}", "after"],
        [described],
    )
    unknown = [name for name in jobs.rank_files() if "unknown" in name]
    assert [jobs.messages(jobs.read(f"logs/{name}")) for name in unknown] == [["before"]] * 2


def test_example_that_prints_gives_what_the_readme_shows():
    readme = (jobs.ROOT / "README.rst").read_text(encoding="utf-8")
    shown = readme.partition("$ rankfilter run -- torchrun")[2].partition("\n\n")[0].splitlines()[1:]
    command = [*jobs.RANKFILTER, "run", "--", *jobs.torchrun(3, jobs.ROOT / "examples/prints.py")]
    console = jobs.run(*command, stderr=subprocess.STDOUT).stdout
    assert [line for line in console.splitlines() if not line.startswith("[Gloo]")] == [line.strip() for line in shown]
