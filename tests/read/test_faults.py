"""Faults injected into real torchrun jobs. Run with -s, this prints the table in docs/why.rst."""

import re
import shutil
from pathlib import Path

import pytest

import jobs

pytestmark = pytest.mark.torch

FAULTY = jobs.ROOT / "tests/programs/faulty.py"
CASES = {
    "exception": [("error", [2])],
    "slow clean-up": [("error", [2])],
    "SIGKILL": [("vanished", [2])],
    "segfault": [("vanished", [2])],
    "exit 3": [("error", [2])],
    "asleep": [("stalled", [2])],
    "same on all": [("all_failed", [])],
    "before init": [("error", [2])],
    "restart": [("error", [2]), ("ok", [])],
    "healthy": [("ok", [])],
}


def verdicts(*paths):
    result = jobs.run(*jobs.RANKFILTER, "why", "--json", *paths, status=None)
    found = [(launch["verdict"], launch["culprits"]) for launch in jobs.strict(result.stdout)["launches"]]
    assert result.returncode == (found[-1][0] != "ok")
    return found


@pytest.mark.parametrize(("fault", "expected"), CASES.items(), ids=CASES)
def test_why_names_the_culprit(fault, expected):
    job = jobs.torchrun(4, f"--max-restarts={int(fault == 'restart')}", FAULTY, fault)
    result = jobs.run(*jobs.RANKFILTER, "run", "--", *job, status=int(expected[-1][0] != "ok"))
    Path("console").write_text(result.stderr)
    print(f"\n{fault}: torchrun blames", re.findall(r"Root Cause.*?rank +: (\d+)", result.stderr)[:1], expected)
    assert verdicts("logs") == verdicts("logs", "console") == expected
    # And without what the launcher logged, as when the program calls `configure` itself.
    shutil.copytree("logs", "ranks", ignore=shutil.ignore_patterns("*unknown*"))
    assert verdicts("ranks") == expected


@pytest.mark.parametrize("fault", ["exception", "SIGKILL"])
def test_why_reads_a_job_that_never_used_rankfilter(fault):
    result = jobs.run(*jobs.torchrun(4, "--tee=3", "--log-dir=consoles", FAULTY, fault), status=1)
    Path("once").write_text(result.stdout + result.stderr)
    Path("twice").write_text(Path("once").read_text() * 2)
    assert (verdicts("once"), verdicts("twice")) == (CASES[fault], CASES[fault] * 2)
    if fault == "exception":
        assert verdicts("consoles") == CASES[fault]


def recipe(title):
    page = (jobs.ROOT / "docs/aggregators.rst").read_text()
    return re.search(rf"{title}\n-+\n.*?code:: sql\n\n((?: +[^\n]*\n)+)", page, re.DOTALL)[1]


def test_duckdb_recipe_gives_what_merge_exact_gives_and_keeps_launches_apart():
    import duckdb

    code = """
        for _ in range(3):
            log.info("again")
        log.info("on node %d", int(os.environ["RANK"]) // 2)
        log.error("failed", exc_info=ValueError(os.environ["RANK"] == "1"))
    """
    for _ in range(2):
        jobs.run(
            *jobs.torchrun(3, jobs.script(jobs.SET_UP, code)), env={"RANKFILTER_RANKS": "all", "RANKFILTER_RUN_ID": "j"}
        )
    events = jobs.records(jobs.run(*jobs.RANKFILTER, "merge", "--exact", "--json", "logs").stdout)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        rows = database.sql(f"SELECT launch, message, ranks FROM ({recipe('DuckDB')})").fetchall()
    assert len(rows) == 2 * 9
    assert sorted(rows) == sorted((event["launch"], event["message"], event["ranks"]) for event in events)
