"""Whom `why` blames for a timeout on a plain console, and for a stall that ranks have reported."""

from pathlib import Path

import pytest

from logs import Rank, command, launches

TWO_WORKERS = "dist_world_size=2\n"
TIMED_OUT, CLOSED = "Timed out waiting 3000ms for recv operation", "Connection closed by peer"


def timeout(rank, number=9, op="ALLREDUCE", group=None, enqueued=None):
    head = f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1]"
    text = (
        f"{head} [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={op})\n"
    )
    if group is None:
        return text
    return (
        f"{text}{head} [PG ID 1 PG GUID {group}(pg) Rank {rank}]  failure detected by watchdog at work sequence id: "
        f"{number} PG status: last enqueued work: {enqueued or number}, last completed work: {number - 1}\n"
    )


def signalled(rank, enqueued):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: 1.\n"
    )


def raised(rank, text, op="all_reduce"):
    frames = ['  File "a.py", line 1, in <module>', f'  File "distributed_c10d.py", line 1, in {op}']
    lines = ["Traceback (most recent call last):", *frames, f"RuntimeError: {text}"]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


def judged(text):
    Path("out").write_text(text)
    [launch] = launches("out")
    return launch


CASES = {
    "only rank 0 is shown": (TWO_WORKERS + timeout(0), []),
    "the other rank's lines are shown": (TWO_WORKERS + "[rank1]: reading the data\n" + timeout(0), [1]),
    "rank 0 is the silent one": (TWO_WORKERS + timeout(1), [0]),
    "it was aborted without a line": (
        TWO_WORKERS + timeout(1) + "failed (exitcode: -6) local_rank: 0 (pid: 70) of binary\n",
        [],
    ),
    "the other node lost its peers": (raised(0, TIMED_OUT) + raised(1, CLOSED) + raised(3, CLOSED), [2]),
    "the others were in different calls": (
        raised(0, TIMED_OUT) + raised(2, TIMED_OUT, "barrier") + raised(3, TIMED_OUT),
        [],
    ),
    "the others had begun the call": (timeout(0, group=0) + signalled(1, 9) + signalled(3, 9), [2]),
    "the one that is behind waits in another group": (
        timeout(0, group=0) + timeout(1, 5, group=7) + signalled(1, 8),
        [],
    ),
    "the ranks that are behind are in a stage that waits": (
        timeout(0, 5, group=7) + signalled(0, 8) + signalled(1, 8) + signalled(2, 8) + signalled(3, 9),
        [],
    ),
    "sends have numbers of their own": (timeout(0, 90, "SEND", group=0) + signalled(1, 40) + signalled(2, 50), []),
    "a batch of sends is no other collective": (timeout(0) + timeout(1) + timeout(2, op="COALESCED"), []),
}


@pytest.mark.parametrize("name", CASES)
def test_culprit_of_a_timeout(name):
    text, culprits = CASES[name]
    launch = judged(text)
    assert (launch["verdict"], launch["cause"], launch["culprits"]) == ("stalled", "timeout", culprits)


def test_silence_is_not_told_as_a_fact():
    launch = judged(timeout(1) + timeout(2) + timeout(3))
    assert launch["summary"] == "Rank 0 probably never reached a collective."
    assert launch["evidence"][0] == "the other ranks' errors are here, and no line shows a timeout of rank 0"


def test_proof_on_the_screen_shows_the_count_at_the_end_of_a_long_line():
    why_it_dumps = " due to a collective timeout from rank 0 and we will try our best to dump the debug info."
    judged(timeout(0, group=0) + signalled(1, 8).replace("signal.", f"signal{why_it_dumps}"))
    assert "Last enqueued NCCL work: 8" in command("why", "out", status=1)[0].partition("  proof ")[2]


@pytest.mark.parametrize(
    ("ranks", "culprits"), [("0-3", [3]), ("0,1,3,...", [3]), ("0-" + "9" * 5000, [])], ids=["whole", "cut", "damaged"]
)
def test_rank_that_only_the_groups_of_a_stall_report_name_is_the_culprit(ranks, culprits):
    stall = "no progress for 300 s at a.py:6 in train, waiting in barrier; collectives begun: 2 in group 0"
    launch = judged("".join(f"[rank{rank}]: {stall} (gloo, ranks {ranks})\n" for rank in range(3)))
    assert (launch["verdict"], launch["culprits"]) == ("stalled", culprits)


def test_none_of_many_late_ranks_is_said_to_have_waited():
    for number in range(8):
        place, count = ("<module>, waiting in barrier", 9) if number == 0 else ("load", 8)
        report = f"no progress for 300 s at train.py:7 in {place}; collectives begun: {count} in group 0"
        rank = Rank(number, 8).say("step 2")
        rank.say(f"{report} (gloo, ranks 0-7)", "WARNING", "rankfilter.monitor", after=300, pause="open")
    [launch] = launches()
    assert (launch["verdict"], launch["culprits"], launch["victims"]) == ("stalled", [1, 2, 3, 4, 5, 6, 7], [0])
    assert launch["evidence"][-1] == "rank 0 only waited"
