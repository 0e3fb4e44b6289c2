"""Programs that don't mention rankfilter, on two ranks under `rankfilter run`."""

import collections
import itertools
import re
import sys
from pathlib import Path

import pytest

import jobs
from logs import launches

pytestmark = pytest.mark.torch

PROGRAMS = jobs.ROOT / "tests" / "programs"
RUN = [*jobs.RANKFILTER, "run", "--"]
FROM_CPP = re.compile(r"\[Gloo\]|(\[rank\d\]:)?\[[IWE]\d+ ")


def split(text):
    """The records, which may follow a progress bar on its line, and the other lines that aren't from C++."""
    record = r'\{"timestamp".*'
    other = [line for line in re.sub(record, "", text).split("\n") if line.strip() and not FROM_CPP.match(line)]
    return list(map(jobs.strict, re.findall(record, text))), other


def check(text, loggers):
    console, other = split(text)
    [error] = [line for line in console if line["local_rank"] == 1]
    assert "an error on rank 1" in error["message"]
    assert set(collections.Counter((line["pid"], line["seq"]) for line in console).values()) == {1}
    before_torchruns_table = itertools.takewhile(lambda line: "ChildFailedError" not in line, other)
    assert not [line for line in before_torchruns_table if "a warning from" in line or "an error on" in line]
    console = [line for line in console if line["logger"] != "rankfilter.why"]  # The launcher's answer quotes it.
    files = [jobs.read(f"logs/default-{rank}.jsonl") for rank in range(2)]
    assert [{line["rank"] for line in file} for file in files] == [{0}, {1}]
    for found, errors in zip([console, *files], [[0, 1], [0], [1]], strict=True):
        assert sorted(line["rank"] for line in found if "an error on rank" in line["message"]) == errors
        for name in (*loggers, "warnings"):
            assert sum(f"a warning from {name}" in message for message in jobs.messages(found)) == 1
    return console, other


@pytest.mark.framework
@jobs.needs("transformers", "datasets", "accelerate")
def test_hugging_face_trainer():
    # torchrun keeps each rank's console in files too, where all of rank 1's can be seen.
    command = jobs.torchrun(2, "--log-dir=consoles", "--redirects=3", PROGRAMS / "hugging_face.py")
    jobs.run(*RUN, *command, env={"HF_HOME": "cache"})
    first, second = ("".join(map(Path.read_text, Path("consoles").glob(f"*/*/{n}/std*.log"))) for n in range(2))
    check(first + second, ["job", "transformers.trainer", "datasets.builder", "huggingface_hub", "torch.distributed"])
    records, other = split(second)
    assert (jobs.messages(records), other) == (["an error on rank 1"], [])
    assert first.count("Running training") == 1
    assert "Running training" in Path("logs/default-1.jsonl").read_text()


@pytest.mark.framework
@jobs.needs("lightning")
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning(strategy):
    result = jobs.run(*RUN, sys.executable, PROGRAMS / "lightning_fit.py", strategy)
    loggers = ["job", "lightning.pytorch.trainer", "torchmetrics", "torch.distributed"]
    console, other = check(result.stdout + result.stderr, loggers)
    assert sum("Total params" in line for line in other) == 1  # Rank 0 prints a table and a bar.
    for text, count in {"GPU available": 1, "processes registered": 1, "MEMBER: 1/2": 1, "MEMBER: 2/2": 0}.items():
        assert sum(text in message for message in jobs.messages(console)) == count


def test_hydra():
    result = jobs.run(*RUN, *jobs.torchrun(2, PROGRAMS / "hydra_app.py", "hydra.run.dir=out"), status=1)
    other = check(result.stdout + result.stderr, ["job"])[1]
    assert other[:2] == ["[rank1]:Error executing job with overrides: []", "Traceback (most recent call last):"]
    assert "Root Cause (first observed failure):" in other  # torchrun's table is as torchrun prints it.
    [crash] = [line for line in jobs.records(result.stderr) if line["rank"] == 1]
    assert (crash["level"], crash["exc_type"]) == ("CRITICAL", "RuntimeError")
    assert jobs.messages(result.stdout).count("in a DataLoader worker") == 1  # Hydra's console is stdout.
    assert "in a DataLoader worker" in jobs.messages(jobs.read("logs/default-1.jsonl"))
    assert Path("out/hydra_app.log").read_text().count("a warning from job") == 1


@pytest.mark.exhaustive
def test_spawned_rank_has_a_file_though_it_logs_nothing_and_its_crash_is_a_record():
    code = """
        import os, torch, torch.distributed as dist

        def main(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            dist.barrier()
            dist.destroy_process_group()
            assert rank == 0, "broken"

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """
    console = jobs.under_run(code, status=1).stderr
    crashes = [(line["rank"], line["exc_type"]) for line in jobs.records(console) if line["level"] == "CRITICAL"]
    assert crashes == [(1, "AssertionError")]
    assert "\n-- Process 1 terminated with the following error:\n" in console
    assert jobs.read("logs/default-0.jsonl") == []
    assert jobs.read("logs/default-1.jsonl", notes=True)[-1]["cause"] == "AssertionError: broken"


@pytest.mark.exhaustive
def test_log_errors_beats_the_secondary_errors_of_a_slow_clean_up():
    code = """
        import time, rankfilter, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        try:
            with rankfilter.log_errors():
                assert dist.get_rank() == 0, "the cause"
                dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            time.sleep(60 * int(os.environ["RANK"]))
    """
    result = jobs.run(*RUN, *jobs.torchrun(2, jobs.script("import os", code)), status=1)
    errors = [(line["rank"], line["exc_type"]) for line in jobs.records(result.stderr) if "exc_type" in line]
    assert errors == [(1, "AssertionError"), (0, "RuntimeError")]


@pytest.mark.framework
@jobs.needs("deepspeed")
def test_deepspeeds_launcher_and_zero_3():
    address = ["--master_addr=127.0.0.1", f"--master_port={jobs.free_port()}"]
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_accelerators=2", *address]
    result = jobs.run(
        *RUN, *launcher, PROGRAMS / "zero.py", env={"DS_ACCELERATOR": "cpu", "HOME": Path.cwd()}, timeout=400
    )
    console = [line for line in split(result.stdout + result.stderr)[0] if line["logger"] == "job"]
    assert sorted(jobs.messages(console)) == [*(f"an error on rank {n}; the primary is 0" for n in range(2)), "trained"]
    lines = [line for n in range(2) for line in jobs.read(f"logs/default-{n}.jsonl") if line["message"] == "trained"]
    assert len({line[when]["weight"] for line in lines for when in ("before", "after")}) == 4
    assert "pass the module" in lines[0]["refusal"]
    assert [launch["verdict"] for launch in launches()] == ["ok"]


@pytest.mark.framework
@jobs.needs("accelerate")
def test_accelerates_launcher_and_its_loggers():
    code = """
        import logging, accelerate
        accelerate.PartialState(cpu=True)
        log = accelerate.logging.get_logger("job")
        log.logger.addFilter(lambda record: setattr(record, "caller", record.filename) or True)
        log.info("info"), log.error("error"), log.info("everyone", main_process_only=False)
        log.info("turn", in_order=True)
    """
    options = [
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={jobs.free_port()}",
    ]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *options]
    result = jobs.run(*RUN, *launcher, jobs.script(code), env={"HF_HOME": "cache"})
    console = [line for line in jobs.records(result.stderr) if line["logger"] == "job"]
    assert sorted((line["rank"], line["message"].split()[-1]) for line in console) == sorted(
        [(0, "info"), *((rank, text) for rank in range(2) for text in ("error", "everyone", "turn"))]
    )
    own = [line for line in jobs.read("logs/default-1.jsonl") if line["logger"] == "job"]
    assert [line["caller"] for line in own] == ["script.py"] * 4
