import dataclasses
import gc
import shutil
import tracemalloc
from pathlib import Path

import pytest

from rankfilter.events import RULES, Analyzer, CheckFailed, Finding, StepEnd, WeightChecksum
from rankfilter.events.analyzer import WINDOW

import jobs
from logs import Rank, command

OK = dict.fromkeys(range(3), "ok")


class Emitter(Rank):
    def emit(self, event):
        return self.say("event", event=type(event).__name__, event_data=dataclasses.asdict(event))

    def weights(self, step, version="a", **options):
        return self.emit(WeightChecksum(step, {"same": "0", "w": f"{version}{step}"}, **options))


def job(size=3, **options):
    return [Emitter(rank, size, **options) for rank in range(size)]


def do(ranks, step, versions="aaa", outcomes=OK, attempt=0):
    for rank, version in zip(ranks, versions, strict=False):
        if version != "-":
            rank.weights(step, version, attempt=attempt, source="trainer" if rank.stamps["rank"] < 3 else "engine")
    ranks[0].emit(StepEnd(step, outcomes, attempt))


def brief(findings):
    return [(finding.rule, finding.step, finding.ranks) for finding in findings]


def offline(path="logs"):
    found = [Finding(**one) for one in jobs.strict(command("check", "--json", path, status=None)[0])["findings"]]
    command("check", path, status=int(bool(found)))
    return brief(found)


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ("aaaaa", []),
        ("baaaa", [("replicas_disagree", [0])]),
        ("abcaa", [("replicas_disagree", [0, 1, 2])]),
        ("aaaab", [("engines_disagree", [4]), ("engines_differ_from_trainer", [4])]),
        ("aaabb", [("engines_differ_from_trainer", [3, 4])]),
        ("---ab", [("engines_disagree", [3, 4]), *(("replica_missing", [rank]) for rank in range(3))]),
        ("a-aaa", [("replica_missing", [1])]),
        ("aaa-a", [("replica_missing", [3])]),
        ("aaa--", []),
    ],
)
def test_each_fault_is_found_once_at_its_step_with_its_ranks(versions, expected):
    ranks, analyzer, found = job(5), Analyzer("logs"), []
    for step in range(4):
        do(ranks, step, versions if step == 2 else "aaaaa")
        found += analyzer.check()
    assert brief(found) == offline() == [(rule, 2, who) for rule, who in expected]
    assert all("in w" in finding.message for finding in found if "missing" not in finding.rule)


@pytest.mark.parametrize("step", [0, 1])
def test_replica_that_has_not_written_yet_is_awaited_and_so_is_half_a_line(step):
    ranks, analyzer = job(), Analyzer([Path("logs")])
    if step:
        do(ranks, 0)
    do(ranks, step, "ba-")
    path = ranks[2].weights(step).path
    whole = path.read_bytes()
    path.write_bytes(whole[:-30])
    assert analyzer.check(strict=True) == []
    path.write_bytes(whole)
    with pytest.raises(CheckFailed, match="replica 0: differs from the others in w") as caught:
        analyzer.check(strict=True)
    assert (brief(caught.value.findings), analyzer.check()) == ([("replicas_disagree", step, [0])], [])


def test_discarded_attempts_and_failed_cells_raise_no_alarm():
    ranks, analyzer = job(), Analyzer("logs")
    do(ranks, 0)
    ranks[0].weights(1, "x"), ranks[1].weights(1, "y"), ranks[2].weights(1, "y")
    assert analyzer.check() == []
    ranks[0].emit(StepEnd(1, {0: "retry", 1: ["ok", "retry"], 2: "error"}))
    for step, versions, outcomes, attempt in [
        (1, "aaa", OK, 1),
        (2, "aax", {**OK, 2: "error"}, 0),
        (3, "aa-", {0: "ok", 1: "ok"}, 0),
        (4, "xy-", {**OK, 2: "error"}, 0),
        (4, "aaa", OK, 1),
    ]:
        assert analyzer.check() == []
        do(ranks, step, versions, outcomes, attempt)
    assert (analyzer.check(), offline()) == ([], [])


def test_step_that_never_succeeded_or_was_accepted_twice_is_found():
    ranks, analyzer = job(), Analyzer("logs")
    do(ranks, 0, outcomes={0: "retry"})
    assert analyzer.check() == []
    do(ranks, 1), do(ranks, 1, attempt=1), do(ranks, 2), do(ranks, 2), do(ranks, 3)
    ranks[1].emit(StepEnd(3, OK))
    do(ranks, 4, outcomes={0: "error"})
    expected = [("step_never_succeeded", 0, []), ("step_accepted_twice", 1, []), ("step_accepted_twice", 2, [])]
    assert brief(analyzer.check()) == expected
    for rank in ranks:
        rank.end()
    assert offline() == expected + brief(analyzer.check()) == [*expected, ("step_never_succeeded", 4, [])]


@pytest.mark.parametrize("skew", [0, 200, -200])
@pytest.mark.parametrize("resume", [1, 3, 4])
def test_steps_done_again_after_a_restart_raise_no_alarm_and_are_still_checked(skew, resume):
    ranks = [Emitter(rank, 3, at=skew * (rank == 1)) for rank in range(3)]
    do(ranks, 0), do(ranks, 1), do(ranks, 2), do(ranks, 3, "a--", {**OK, 1: "error", 0: "retry"})
    ranks = [Emitter(rank, 3, at=30 + skew * (rank == 1)) for rank in range(3)]
    for step in range(resume, 6):
        do(ranks, step, "bbc" if step == 4 else "bbb")
    assert offline() == [("step_never_succeeded", 3, [])] * (resume == 4) + [("replicas_disagree", 4, [2])]


def test_replica_that_restarts_alone_is_compared_with_those_that_lived_on():
    ranks = job()
    do(ranks, 0), do(ranks, 1, "aa-", {**OK, 2: "error"})
    ranks[2] = Emitter(2, 3, at=10, pid=7)
    for rank in ranks:
        rank.time += 20
    do(ranks, 2), do(ranks, 3, "aab")
    assert offline() == [("replicas_disagree", 3, [2])]


@pytest.mark.parametrize("is_live", [False, True])
def test_jobs_that_run_at_once_are_each_checked_by_themselves(is_live):
    points = [
        [Emitter(rank, 3, at=n, path=f"logs/{n}-{rank}.jsonl", pid=10 * n + rank, run_id=str(n)) for rank in range(3)]
        for n in (1, 2)
    ]
    analyzer, found = Analyzer("logs"), []
    for step in range(WINDOW + 20):
        do(points[0], step, "aab" if step == WINDOW + 9 else "aaa"), do(points[1], step, "c-c" if step == 7 else "ccc")
        found += analyzer.check() if is_live else []
    expected = [("replica_missing", 7, [1]), ("replicas_disagree", WINDOW + 9, [2])]
    assert (brief(found) if is_live else offline()) == expected
    assert "replica_missing" not in command("check", "--launch", 1, "logs", status=1)[0]
    assert "replicas_disagree" not in command("check", "--launch", "last", "logs", status=1)[0]


def test_engine_that_restarts_is_compared_with_the_trainer_that_lived_on():
    ranks = job(4)
    do(ranks, 0, "aaaa"), do(ranks, 1, "aaa-")
    Emitter(3, 4, at=20, pid=7).weights(1, "old", source="engine")
    assert offline() == [("engines_differ_from_trainer", 1, [3])]


def test_attempt_that_a_kill_cut_short_is_no_finding_but_a_replica_that_never_comes_back_is():
    ranks = job()
    do(ranks, 0), ranks[0].weights(1, "x"), ranks[1].weights(1, "y")
    ranks = job(at=50)
    do(ranks, 1, "aa-"), do(ranks, 2, "aa-")
    assert offline() == [("replica_missing", 1, [2])]


def test_trainers_that_all_fall_silent_are_missing_unless_they_report_now_and_then():
    for folder, pattern in (("every", "aa--"), ("sparse", "a-a-")):
        ranks = [Emitter(0, 1, path=f"{folder}/0.jsonl")]
        for step, version in enumerate(pattern):
            do(ranks, step, version, {0: "ok"})
    assert (offline("every"), offline("sparse")) == ([("replica_missing", 2, [0])], [])


def test_reports_in_parts_and_subclasses_count_and_users_own_steps_do_not_get_in_the_way():
    ranks, analyzer, found = job(), Analyzer("logs"), []
    for step in range(3):
        for number, rank in enumerate(ranks):
            for tick in range(WINDOW):
                rank.say("", event="Tick", event_data={"step": (step + 1) * WINDOW + tick})
            data = {"step": step, "checksums": {"model": str((step, number) == (1, 2))}}
            rank.say("", event="NotImported", event_base="WeightChecksum", event_data=data)
        do(ranks, step)
        found += analyzer.check()
    assert brief(found) == offline() == [("replicas_disagree", 1, [2])]


def test_tensor_that_is_split_is_not_compared_with_a_whole_one():
    ranks = job()
    for shard in range(2):
        ranks[shard].emit(WeightChecksum(0, {"ones": "half", f"own{shard}": "0"}, replica=0, shard=shard))
    ranks[2].emit(WeightChecksum(0, {"ones": "whole", "own0": "0", "own1": "0"}, "engine"))
    assert offline() == []


def test_only_equal_shards_are_compared_and_a_controller_names_its_engines():
    ranks = job(4)
    for number, rank in enumerate(ranks):
        rank.emit(WeightChecksum(0, {f"w{number % 2}": str(number % 2)}, replica=number // 2, shard=number % 2))
    for engine in (7, 8, 9):
        ranks[0].emit(WeightChecksum(0, {"w0": "0", "w1": "old" if engine == 8 else "1"}, "engine", engine))
    shutil.copy("logs/default-0.jsonl", "logs/copy.jsonl")
    assert offline() == [("engines_disagree", 0, [8]), ("engines_differ_from_trainer", 0, [8])]


def test_nothing_to_check_is_never_a_pass():
    analyzer = Analyzer("logs")
    assert brief(analyzer.check()) == [("no_events", None, [])]
    assert "logs: cannot read it" in command("check", "logs", status=2)[1]
    ranks = job(4)
    assert brief(analyzer.check()) == offline() == [("no_events", None, [])]
    ranks[0].weights(0).say("", event="StepEnd", event_data={"step": 0})
    ranks[3].emit(WeightChecksum(0, {"other": "0"}, "engine"))
    assert brief(analyzer.check()) == [("unchecked", 0, [3]), ("unchecked", 0, [0])]
    for step in range(1, WINDOW + 9):
        ranks[0].weights(step)
    analyzer.check(), ranks[1].weights(0).weights(1)
    assert brief(analyzer.check()) == [("unchecked", 0, [1])]


def test_users_rule_sees_users_events_and_cannot_crash_the_job():
    def mine(step):
        for entry in step.entries:
            yield Finding("mine", step.number, [entry.rank], entry.event.data["text"])

    Rank(2).say("", event="A", event_data={"step": 5, "text": "x"}).say("", event="B", event_data={})
    assert sorted(brief(Analyzer("logs", [*RULES, mine]).check())) == [("mine", 5, [2]), ("rule_failed", None, [])]


@pytest.mark.slow
def test_work_and_memory_do_not_grow_with_the_steps_behind():
    seen, ranks, sizes = [0], job(), []
    analyzer = Analyzer("logs", [*RULES, lambda step: seen.append(seen.pop() + 1)])
    tracemalloc.start()
    for stop in (300, 900):
        for step in range(stop - 300 if stop == 300 else 300, stop):
            do(ranks, step, "aaa" if step < 5 else "aa-", OK if step < 5 else {0: "ok", 1: "ok"})
        analyzer.check(), gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    seen[0] = 0
    do(ranks, 900, "ab-", {0: "ok", 1: "ok"})
    ranks[2].end()
    assert (brief(analyzer.check()), seen[0] <= 3) == ([("replicas_disagree", 900, [0, 1])], True)
    assert sizes[1] < sizes[0] * 1.2


@pytest.mark.torch
@pytest.mark.parametrize(
    ("launcher", "flags", "expected"),
    [
        jobs.exhaustive(jobs.torchrun, [], []),
        (jobs.forked, [], []),
        (jobs.forked, ["--flip", 0], [("replicas_disagree", [0])]),
        jobs.exhaustive(jobs.forked, ["--stale", 4], [("engines_disagree", [4]), ("engines_differ_from_trainer", [4])]),
        jobs.exhaustive(jobs.forked, ["--stale", 3, 4], [("engines_differ_from_trainer", [3, 4])]),
    ],
    ids=["under torchrun", "clean", "flipped bit", "one stale engine", "both stale"],
)
def test_example_on_real_ranks(launcher, flags, expected):
    result = jobs.run(*launcher(5, jobs.ROOT / "examples/replicas.py", *flags))
    assert [(rule, ranks) for rule, step, ranks in offline() if step <= 3] == expected
    assert {step for _, step, _ in offline()} - {4} == ({3} if expected else set())
    assert "--flip" not in flags or command("check", "logs", status=1)[0] in (jobs.ROOT / "docs/events.rst").read_text()
    assert "StepEnd step=1 attempt=1" in result.stderr
    assert expected or "WARNING" not in result.stderr
