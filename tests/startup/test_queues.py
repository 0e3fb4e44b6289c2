"""From Python 3.12 on, a config can put its handlers behind a QueueHandler."""

import sys
from pathlib import Path

import pytest

import jobs

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="dictConfig makes a listener from Python 3.12 on")

CONFIG = jobs.EXAMPLE_CONFIG.read_text().replace("handlers: [console, file]", "handlers: [queue]")
CONFIG = CONFIG.replace(
    "handlers:\n", "handlers:\n  queue: {class: logging.handlers.QueueHandler, handlers: [console, file]}\n"
)
SAY = "import logging; logging.getLogger('job').info('hello'), logging.error('failed')"
STARTS_IT = """
    import atexit, logging
    listener = logging.getHandlerByName("queue").listener
    listener.start(), atexit.register(listener.stop)
"""


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("start", ["", STARTS_IT], ids=["nobody starts the listener", "the program does"])
def test_run_loses_no_record(rank, start):
    Path("logging.yaml").write_text(CONFIG)
    result = jobs.under_run(start, SAY, flags=["--config", "logging.yaml"], env={"RANK": rank})
    assert jobs.messages(result.stderr) == ["hello", "failed"][rank:] and "Traceback" not in result.stderr
    assert jobs.messages(jobs.read(f"logs/default-{rank}.jsonl")) == ["hello", "failed"]


@pytest.mark.parametrize("mark", ["", ", .: {all_ranks: true}"], ids=["plain", "marked"])
def test_console_behind_a_queue_stays_filtered_under_plain_dict_config(mark):
    Path("logging.yaml").write_text(CONFIG.replace("[console, file]}", f"[console, file]{mark}}}"))
    load = "import logging.config, yaml; logging.config.dictConfig(yaml.safe_load(open('logging.yaml')))"
    assert jobs.messages(jobs.python(load, STARTS_IT, SAY, env={"RANK": 1}).stderr) == ["failed"]
    assert jobs.messages(jobs.read("logs/default-1.jsonl")) == ["hello", "failed"]


def test_doctor_finds_no_fault_with_it():
    Path("logging.yaml").write_text(CONFIG)
    assert jobs.run(*jobs.RANKFILTER, "doctor", "logging.yaml", status=None).returncode == 0
