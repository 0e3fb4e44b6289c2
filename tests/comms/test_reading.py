import random
import re
import time
from pathlib import Path

import pytest

from rankfilter.read.comms.bandwidth import Table

import jobs
from logs import START, Rank, command, launches, merged


def timings(*arguments):
    return jobs.strict(command("comms", "--json", *arguments)[0])


@pytest.mark.torch
@pytest.mark.exhaustive
def test_late_rank_is_named_alone_and_a_balanced_job_names_no_one():
    jobs.run(*jobs.forked(4, jobs.ROOT / "tests/programs/straggling.py", 0, 3, "none"))
    for job in ("plain", "buckets", "buffers", "overlap", "subgroups"):
        assert timings(f"{job}-none")["stragglers"] == []
        for slow in (0, 3):
            assert [(one["rank"], one["delay_s"]) for one in timings(f"{job}-{slow}")["stragglers"]] == [
                (slow, pytest.approx(15 * 0.05, rel=0.2))
            ], job
    [row] = timings("plain-0")["ops"]
    assert [row[key] for key in ("op", "bytes", "group_size", "count")] == ["all_reduce", 4000, 4, 15]
    assert re.search(r"all_reduce +4,000 +0-3 +15 .*\n\nrank 0 made the others wait", command("comms", "plain-0")[0])
    assert merged("plain-0") == [] and "left out" in command("merge", "plain-0")[1]


def simulate(delays, steps=200, size=8, at=0):
    """Rank files with far-apart clocks. `delays` gives a rank's seconds of work at a step."""
    arrivals = [[delays(rank, step) for rank in range(size)] for step in range(steps)]
    for rank in range(size):
        rows, now = [], 1000.0 * rank
        for step, work in enumerate(arrivals, 1):
            rows.append([0, step, int((now + work[rank]) * 1e6), int((max(work) - work[rank] + 1e-3) * 1e6), None, 0])
            now += max(work) + 1e-3
        batch = {"kinds": [["all_reduce", 8, "0", f"0-{size - 1}"]], "calls": rows, "entered": []}
        Rank(rank, size, at=at + 30 * rank).say("timings", logger="rankfilter.comms", comms=batch)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (lambda rank, step: 0, set()),
        (lambda rank, step: 20 * (rank == 1 and step == 0), set()),
        (lambda rank, step: 0.05 * (rank >= 4), {4, 5, 6, 7}),
        (lambda rank, step: 2 * (rank == 5 and step % 20 == 0), {5}),
    ],
    ids=["jitter", "slow start", "slow node", "now and then"],
)
def test_stragglers_are_told_from_chance(seed, extra, expected):
    chance = random.Random(seed)
    simulate(lambda rank, step: chance.gauss(0.3, 0.01) + extra(rank, step))
    assert {one["rank"] for one in timings("logs")["stragglers"]} == expected


def test_latest_launch_counts_and_bad_input_is_named():
    Rank(0, path="empty")
    assert "run --comms" in command("comms", "empty", status=2)[1]
    simulate(lambda rank, step: 0.05 * rank, size=2)
    simulate(lambda rank, step: 0, size=2, at=1000)
    assert [len(timings(*flags, "logs")["stragglers"]) for flags in ([], ["--launch", 1])] == [0, 1]
    assert "use one of 1, 2" in command("comms", "--launch", 3, "logs", status=2)[1]
    Rank(0, path="bad").say("timings", logger="rankfilter.comms", comms={"kinds": [], "calls": [[0, 1, 2, 3, 4, 5]]})
    assert "damaged batch" in command("comms", "bad")[1]


@pytest.mark.parametrize(("size", "group"), [(10**30, "0"), (1e308, "0"), ([], "0"), ("", "0"), (8, 3), (8, [1])])
def test_batch_with_an_impossible_size_or_group_is_passed_over(size, group):
    batch = {"kinds": [["barrier", size, "0", group]], "calls": [[0, 1, 2, 3, None, 0]]}
    Rank(0).say("timings", logger="rankfilter.comms", comms=batch)
    assert "damaged batch" in command("comms", "--json", "logs")[1]


def test_table_has_the_figures_worked_out_by_hand_and_stays_small():
    table = Table()
    for milliseconds in range(1, 101):
        table.add("all_reduce", 101_000_000, "0-7", 8, milliseconds / 1e3)
    [row] = table.rows()
    assert (row.total_ms, row.mean_ms, row.algbw, row.busbw) == pytest.approx((5050, 50.5, 2, 3.5))
    assert (row.median_ms, row.p99_ms) == pytest.approx((50, 99), rel=0.01)
    for size in range(1, 50_000):
        table.add("all_to_all", size, "0-7", 8, size / 1e9)
    rows = [row for row in table.rows() if row.op == "all_to_all"]
    assert (len(rows), sum(row.count for row in rows), rows[0].algbw) == (110, 49_999, pytest.approx(1))


STUCK = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, fault, x = dist.get_rank(), sys.argv[1], torch.ones(4)
pair = dist.new_group([1, 2])
for _ in range(3):
    dist.all_reduce(x)
if rank == 2 and fault != "other op":
    time.sleep(3 if fault == "recovers" else 600)
if rank == 1 and fault == "elsewhere":
    dist.recv(x, 2, pair)
dist.all_gather([x] * 3, x) if rank == 2 and fault == "other op" else dist.all_reduce(x)
dist.destroy_process_group()
"""


def stuck(fault):
    return [*jobs.RANKFILTER, "run", "--comms", "--stall-after=1.5", "--", *jobs.torchrun(3, jobs.script(STUCK), fault)]


def stalls():
    return [r for path in sorted(Path("logs").glob("default-?.jsonl")) for r in jobs.read(path) if "stall" in r]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("fault", "reports", "evidence"),
    [
        jobs.exhaustive("asleep", 2, "rank 2 never entered call 4 of ranks 0-2, in which ranks 0-1 waited"),
        jobs.exhaustive("other op", 3, "rank 2 entered all_gather as call 4 of ranks 0-2, and the others all_reduce"),
        ("elsewhere", 2, "rank 2 never answered the recv of rank 1"),
    ],
    ids=["asleep", "other op", "elsewhere"],
)
def test_why_names_the_rank_behind_a_stall_while_the_job_hangs_and_after_it_is_killed(fault, reports, evidence):
    with jobs.started(*stuck(fault)):
        deadline = time.time() + 120
        while len(stalls()) < reports and time.time() < deadline:
            time.sleep(0.2)
        [during] = launches()
    for launch in (during, *launches()):
        assert (launch["verdict"], launch["culprits"], launch["victims"]) == ("stalled", [2], [0, 1])
        assert evidence in "\n".join(launch["evidence"])
    first = stalls()[0]
    assert [first[key] for key in ("level", "op", "group", "call")] == ["ERROR", "all_reduce", "0-2", 4]
    assert "script.py" in first["stack_info"]
    assert [(row["op"], row["count"]) for row in timings("logs")["ops"]] == [("all_reduce", 3)]


def stalled(rank, call=4):
    fields = {"op": "barrier", "bytes": 0, "group": "0-1", "group_name": "0", "call": call, "stall": "open"}
    return rank.say("open", "ERROR", "rankfilter.comms", **fields)


def test_rank_whose_later_calls_end_is_not_stuck():
    ranks = stalled(Rank(0, 2, at=time.time() - START)), Rank(1, 2, at=time.time() - START)
    assert "if the profiler was off there" in command("why", "logs", status=1)[0]
    ranks[0].say("", logger="rankfilter.comms", comms={"kinds": [["barrier", 0, "0", "0-1"]], "calls": []})
    assert launches()[0]["verdict"] == "unknown"


@pytest.mark.parametrize(("killed", "verdict"), [("tasks 0-1", "stalled"), ("task 1", "vanished")])
def test_hang_that_someone_killed_is_still_a_stall(killed, verdict):
    stalled(Rank(0, 2)), Rank(1, 2)
    Path("logs/slurm.out").write_text(f"srun: error: gpu-0: {killed}: Killed\n")
    assert [(launch["verdict"], launch["culprits"]) for launch in launches()] == [(verdict, [1])]


def test_of_a_crash_the_thread_that_it_hit_is_shown():
    Rank(0, 1)
    Path("logs/default-0.stacks").write_text(
        "Fatal Python error: Aborted\n\nThread 0x1\n  a\n\nCurrent thread 0x2\n  b\n"
    )
    assert launches()[0]["traceback"] == "Fatal Python error: Aborted\nCurrent thread 0x2\n  b\n"


@pytest.mark.torch
@pytest.mark.exhaustive
def test_stall_that_ends_is_no_failure():
    jobs.run(*stuck("recovers"))
    assert ([record["stall"] for record in stalls()], launches()[0]["verdict"]) == (["open", "over"] * 2, "ok")


@pytest.mark.torch
@pytest.mark.parametrize("calls", [10, 1500], ids=["over before the first batch", "many"])
@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.exhaustive
def test_timings_reach_the_file_whatever_its_limits_and_however_ranks_start(method, calls):
    code = f"""
        import logging, rankfilter, torch, torch.distributed as dist
        def main(rank):
            dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
            handler = rankfilter.RankFileHandler("logs/{{rank}}.jsonl")
            handler.setFormatter(rankfilter.JsonFormatter(max_line_bytes=500))
            logging.basicConfig(handlers=[handler], level="ERROR")
            for _ in range({calls}):
                dist.barrier()
        rankfilter.comms.profile().start()
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method={method!r})
    """
    jobs.python(code)
    assert [(row["op"], row["count"]) for row in timings("logs")["ops"]] == [("barrier", calls)]
