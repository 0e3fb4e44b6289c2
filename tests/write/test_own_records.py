"""Rankfilter's own lines fit a format that names an attribute of the program's record factory."""

from pathlib import Path

import pytest

import jobs

FACTORY = """
    import logging, os, sys, time, rankfilter
    def factory(*args, **kwargs):
        record = logging.LogRecord(*args, **kwargs)
        record.sweep, record.group, record.all_ranks = "sweep-7", "theirs", False
        record.msg = f"changed: {record.msg}"
        in_the_factory()
        return record
    def in_the_factory():
        pass
    logging.setLogRecordFactory(factory)
"""
BASIC_CONFIG = 'logging.basicConfig(level="INFO", format="%(sweep)s %(message)s")'
CONFIG = """
version: 1
formatters: {theirs: {format: "%(sweep)s %(message)s"}}
handlers:
  console: {class: logging.StreamHandler, formatter: theirs}
  file: {class: rankfilter.RankFileHandler, filename: "logs/{rank}.jsonl"}
root: {level: INFO, handlers: [console, file]}
"""
EMIT = """
    from rankfilter import events
    events.emit(events.StepEnd(3, {0: "ok"}))
"""


def test_event_is_shown():
    assert jobs.python(FACTORY, BASIC_CONFIG, EMIT).stderr == "sweep-7 StepEnd step=3 attempt=0\n"


def test_factory_that_raises_does_not_raise_into_the_caller():
    code = """
        logging.basicConfig(level="INFO", format="%(message)s")
        in_the_factory = lambda: 1 / 0
    """
    assert jobs.python(FACTORY, code, EMIT).stderr == "StepEnd step=3 attempt=0\n"


def test_long_wait_is_shown_though_the_factory_sets_the_same_field():
    code = """
        from rankfilter.primary import waiting
        waiting.FIRST_LINE = 0
        answers = iter([False, True])
        assert waiting.wait(lambda: next(answers), "the primary", time.monotonic() + 60)
    """
    assert jobs.python(FACTORY, BASIC_CONFIG, code).stderr.startswith("sweep-7 still waiting for the primary, after")


def test_print_is_shown_once_even_if_the_factory_prints_too():
    Path("logging.yaml").write_text(CONFIG)
    code = """
        in_the_factory = lambda: print("from the factory")
        print("step 1")
    """
    err = jobs.under_run(FACTORY, code, flags=["--config=logging.yaml", "--prints"]).stderr
    assert err.count("sweep-7 step 1\n") == 1
    assert err.count("Message: 'from the factory'") <= 1


def test_answer_at_the_end_is_shown():
    Path("logging.yaml").write_text(CONFIG)
    launcher = """
        import subprocess
        rank = [sys.executable, "-c", "raise ValueError('bad batch')"]
        sys.exit(subprocess.call(rank, env={**os.environ, "RANK": "0", "WORLD_SIZE": "1"}))
    """
    err = jobs.under_run(FACTORY, launcher, flags=["--config=logging.yaml"], status=1).stderr
    assert "Logging error" not in err
    assert err.splitlines()[-1].startswith("sweep-7 What to do: ")


@pytest.mark.torch
def test_calls_and_stalls_are_shown():
    code = """
        import torch.distributed as dist
        from rankfilter import comms
        rankfilter.configure("logging.yaml")
        dist.init_process_group("gloo")
        with comms.profile(verbose=True, stall_after=1):
            while dist.get_rank() == 1 and "no progress" not in open("logs/0.jsonl").read():
                time.sleep(0.1)
            dist.barrier()
    """
    Path("logging.yaml").write_text(CONFIG.replace('.jsonl"', '.jsonl", stall_after: 2'))
    err = jobs.run(*jobs.forked(2, jobs.script(FACTORY, code))).stderr
    assert "Logging error" not in err
    for words in ("barrier of 0 bytes took", "barrier (call 1 of ranks 0-1) is still open", "no progress for"):
        assert f"sweep-7 {words}" in err
