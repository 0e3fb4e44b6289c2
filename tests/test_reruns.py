"""Real jobs that are rerun, or run at once, in one folder."""

import shutil
from pathlib import Path

import pytest

import rankfilter

import jobs
from logs import command, compared, following, launches, listed, merged, status, verdicts

pytestmark = pytest.mark.torch

PROGRAM = jobs.ROOT / "tests/programs/sweep_point.py"


def point(*arguments, flags=(), options=()):
    return [*jobs.RANKFILTER, "run", *flags, "--", *jobs.torchrun(2, *options, PROGRAM, *arguments)]


def count(text):
    return sum(path.read_text().count(text) for path in Path("logs").glob("*.jsonl"))


@pytest.mark.exhaustive
def test_two_points_of_a_sweep_at_once_mix_nothing_and_can_be_compared():
    with jobs.started(*point("--crash-at", 33, "--wait-for", "go")) as first:
        jobs.wait_for(lambda: count("step 1 ") == 2)
        with jobs.started(*point("--lr", 0.2, "--wait-for", "go")) as second:
            jobs.wait_for(lambda: count("step 1 ") == 4)
            assert {(row["launch"], row["state"]) for row in status()["ranks"]} == {(1, "running"), (2, "running")}
            Path("go").touch()
            Path("logs/first.out").write_text(jobs.finish(first, status=1).stderr)
            Path("logs/second.out").write_text(jobs.finish(second).stderr)
    crashed, finished = rankfilter.load("logs")
    assert crashed.verdict["summary"].endswith("failed after step 33: KeyError: 'no such sample'")
    assert finished.verdict["summary"] == "The job finished normally after step 60."
    assert (len(crashed.numbers()), len(finished.numbers())) == (2 * 33, 2 * 60)
    found = compared()
    assert [(own["name"], own["a"], own["b"]) for own in found["setup"]] == [
        ("--crash-at", "33", None),
        ("--lr", None, "0.2"),
    ]
    assert [(own["field"], own["step"]) for own in found["numbers"]] == [("loss", 10)]


@pytest.mark.exhaustive
def test_job_that_hangs_is_shown_though_a_later_one_has_finished():
    with jobs.started(*point("--hang-at", 5, flags=["--stall-after", 3])):
        jobs.wait_for(lambda: count("no progress for") == 2)
        jobs.run(*point())
        text = command("status", "logs", status=1)[0]
        assert "Launch 1: All ranks stopped" in text and "Launch 2: The job has ended" in text
        assert verdicts() == [("stalled", [1]), ("ok", [])]
        command("why", "logs", status=1), command("why", "--launch", "last", "logs")
        assert {group["launch"] for group in jobs.strict(command("stacks", "--json", "logs")[0])["groups"]} == {1}


def test_restart_that_times_out_at_the_same_step_is_to_be_fixed_and_the_follower_counts_alike():
    with following("logs") as shown:
        jobs.run(*point("--hang-at", 5, "--timeout", 3, options=["--max-restarts=1"]), status=1)
        followed = shown("ChildFailedError")
    assert [(launch["cause"], launch["action"]) for launch in launches()] == [("timeout", "retry"), ("timeout", "fix")]
    numbers = [sorted({(own["timestamp"], own["launch"]) for own in events}) for events in (followed, merged())]
    assert dict(numbers[0]).items() >= dict(numbers[1]).items()
    assert listed()["totals"]["steps_redone"] == 5


@pytest.mark.exhaustive
def test_node_with_a_setting_of_its_own_is_noted():
    port, program = jobs.free_port(), shutil.copy(PROGRAM, ".")
    nodes = [
        [*jobs.RANKFILTER, "run", "--", *jobs.torchrun(1, "--nnodes=2", f"--node-rank={node}", program, port=port)]
        for node in range(2)
    ]
    with jobs.started(*nodes[0]) as one, jobs.started(*nodes[1], env={"TORCH_CPP_LOG_LEVEL": "ERROR"}) as other:
        jobs.finish(one), jobs.finish(other)
    [launch] = launches()
    assert [(own["kind"], own["ranks"], own["field"]) for own in launch["notes"]] == [
        ("differs", [1], "TORCH_CPP_LOG_LEVEL")
    ]
