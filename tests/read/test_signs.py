"""Each row of the table of signs, sent through `why` in the middle of a log that is too long to be parsed whole."""

from pathlib import Path

import pytest

from rankfilter.cli.wording import advice, evidence
from rankfilter.read.why.verdict import Reason
from rankfilter.signs.anchors import anchor_of
from rankfilter.signs.sign import Cause, Hint, Meaning
from rankfilter.signs.table import SIGNS

from logs import launches

STEPS = "".join(f"step {step}\n" for step in range(200))
BLANKS = "\n" * 500  # They push the sign out of the file's end, which is always read.
TIMED_OUT = "[Rank {}] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)\n"
FAILED = "srun: error: n1: task 0: Exited with exit code 1\n"


def why(text):
    Path("out").write_text(STEPS + text + BLANKS)
    return launches("out")


def raised(sign, prefix="[rank1]: "):
    """The example as an exception."""
    text = sign.example
    if not text.split(":")[0].endswith(("Error", "Exception", "Interrupt", "Failed", "Lost", "TimedOut")):
        text = f"RuntimeError: {text}"
    file = "multiprocessing/spawn.py" if sign.meaning is Meaning.LOST_PEER else "accelerate/commands/launch.py"
    lines = ["Traceback (most recent call last):", f'  File "{file}", line 1, in <module>', text]
    return "".join(f"{prefix}{line}\n" for line in lines)


def as_it_comes(sign):
    return raised(sign, "") if sign.frame or sign.exception else sign.example + "\n"


def those(*meanings):
    signs = [sign for sign in SIGNS if sign.meaning in meanings]
    return pytest.mark.parametrize("sign", signs, ids=[sign.anchor for sign in signs])


@those(*Meaning)
def test_example_matches_its_row_and_has_its_anchor(sign):
    assert sign.regex.search(sign.example) and sign.anchor in sign.example


@those(Meaning.CAUSE)
def test_cause(sign):
    [launch] = why(f"[rank1]: {sign.example}\n" if sign.is_fatal else raised(sign))
    blamed = [] if sign.cause is Cause.MISMATCH else [1]
    assert (launch["verdict"], launch["culprits"], launch["cause"]) == ("error", blamed, sign.cause.value)
    assert launch["advice"].startswith((advice.BY_HINT.get(sign.hint) or advice.BY_CAUSE[sign.cause]).text[:14])


@those(Meaning.TIMED_OUT, Meaning.LOST_PEER, Meaning.SIGNALLED)
def test_secondary_error_makes_a_victim_though_it_comes_first(sign):
    cause = '[rank0]: Traceback (most recent call last):\n[rank0]:   File "a.py", line 1\n[rank0]: KeyError: 1\n'
    [launch] = why(raised(sign) + cause)
    assert (launch["culprits"], launch["victims"]) == ([0], [1])


@those(Meaning.STOP, Meaning.STOP_OR_CLEAN_UP)
def test_stop(sign):
    [launch] = why(raised(sign) if sign.example == "KeyboardInterrupt" else sign.example + "\n")
    assert (launch["verdict"], launch["cause"], launch["culprits"]) == ("stopped", sign.cause.value, [])
    assert sign.anchor in launch["proof"][0]["text"]


@those(Meaning.OUT_OF_MEMORY)
def test_out_of_memory(sign):
    [launch] = why(sign.example + "\n")
    assert (launch["verdict"], launch["cause"], launch["action"]) == ("vanished", "host_memory", "fix")


@those(Meaning.EXIT)
def test_exit(sign):
    [launch] = why(as_it_comes(sign))
    names_a_rank = any(
        name in sign.pattern for name in ("rank>", "tasks>", "exitcode", "Exit code", "^signal", "BY SIG")
    )
    assert launch["verdict"] in ("error", "vanished") and launch["culprits"] == ([1] if names_a_rank else [])


@those(Meaning.FAILED, Meaning.TOLD_TO_END)
def test_failure_without_a_cause(sign):
    [launch] = why(as_it_comes(sign))
    assert "no line shows a failure" not in launch["evidence"][0] and launch["culprits"] == []
    assert sign.anchor in launch["proof"][0]["text"]


@those(Meaning.START, Meaning.JOINED)
def test_start_of_another_launch(sign):
    assert [launch["verdict"] for launch in why(FAILED + BLANKS + sign.example + "\n")] == ["error", "unknown"]


@those(Meaning.SIZE)
def test_size(sign):
    assert why(sign.example + "\n")[0]["world_size"] == 4


@those(Meaning.SUCCESS)
def test_success(sign):
    assert why(sign.example + "\n")[0]["verdict"] == "ok"


@those(Meaning.FINISHED)
def test_finished(sign):
    assert why(f"{sign.example}\nKilled\n")[0]["verdict"] == "unknown"


@those(Meaning.HARMLESS)
def test_harmless(sign):
    under_it = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nOSError: x\n'
    if sign.frame:
        under_it = under_it.replace("in f", "in _exit_function").replace("OSError: x", sign.example)
    text = under_it if sign.frame else raised(sign) if sign.exception else f"{sign.example}\n{under_it}"
    [launch] = why(text + FAILED)
    assert launch["error"] is None


@those(Meaning.ABSENT)
def test_absent(sign):
    assert why(raised(sign, "[rank0]: "))[0]["culprits"] == [1]


@those(Meaning.ENQUEUED)
def test_enqueued(sign):
    ahead = sign.example.replace("work: 8, last", "work: 9, last")
    behind = "[PG ID 0 PG GUID 0(default_pg) Rank 1] Received a dump signal. Last enqueued NCCL work: 8"
    [launch] = why(f"[rank0]:{ahead}\n[rank1]:{behind}\n")
    assert (launch["verdict"], launch["culprits"]) == ("stalled", [1])


@those(Meaning.WORKER)
def test_worker_counts_towards_the_size(sign):
    """With it, the job has a rank beside the one that timed out, or the end that follows has a rank."""
    if "pid>" in sign.pattern:
        other = sign.example.replace("71", "72")
        assert why(f"{sign.example}\n{other}\n{TIMED_OUT.format(1)}")[0]["culprits"] == [0]
    else:
        rest = "" if "rank>" in sign.pattern else "  rank : 1 (local_rank: 1)\n"
        [launch] = why(f"{sign.example}\n{rest}  exitcode : -9 (pid: 71)\n")
        assert launch["culprits"] == [1] and launch["blamed"][0]["node"] == ("n1" if "n1" in sign.example else None)


def test_every_reason_and_cause_has_its_wording():
    assert (set(evidence.LINES), set(advice.BY_CAUSE), set(advice.BY_HINT)) == (set(Reason), set(Cause), set(Hint))


@pytest.mark.parametrize(
    ("pattern", "anchor"),
    [
        (r"^tasks? \d+ failed\.$", " failed."),
        (r"(?:a very long branch|b) short", " short"),
        (r"colou?r of the [a-z]{1,9} sky", "r of the "),
        (r"error: \[\]\(x\)+", "error: [](x)"),
    ],
)
def test_anchor_is_text_that_every_match_has(pattern, anchor):
    assert anchor_of(pattern) == anchor


@pytest.mark.parametrize("pattern", [r"this text|that text", r"(all in a group)", r"\d+ of"])
def test_row_that_could_never_be_found_is_refused(pattern):
    with pytest.raises(ValueError, match="text"):
        anchor_of(pattern)
