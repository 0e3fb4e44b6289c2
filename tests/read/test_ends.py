"""How the commands read a rank's last records: its exit status, its exception, and texts that were withheld.

Most cases change a few records in the logs of a real job.
"""

import json
import shutil
from pathlib import Path

import pytest

import jobs
from logs import Rank, command, launches, said, status, verdicts


def recorded(fault):
    shutil.copytree(jobs.ROOT / "tests/samples/faults" / fault / "logs", "logs")


def records_of(rank):
    return jobs.read(f"logs/default-{rank}.jsonl", notes=True)


def write(rank, records):
    Path(f"logs/default-{rank}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def change_end(rank, **fields):
    *earlier, end = records_of(rank)
    write(rank, [*earlier, end | fields])


def end(writer, code, after=1.0):
    writer.say("rank ended", logger="rankfilter", after=after, lifecycle="end", outcome="exit", status=code)


def test_status_0_is_a_normal_end():
    recorded("healthy")
    for rank in range(4):
        change_end(rank, status=0)
    assert verdicts() == [("ok", [])]


def test_hidden_status_is_neither_success_nor_failure():
    recorded("healthy")
    for rank in range(4):
        change_end(rank, status=None if rank == 2 else 0)
    [launch] = launches()
    assert [launch[key] for key in ("verdict", "blamed", "victims", "action")] == ["unknown", [], [], None]
    assert "Python hid the exit status" in launch["summary"] and "sys.exit(...)" in launch["advice"]
    assert launch["evidence"][0].startswith("rank 2 ended")
    command("why", "logs", status=0)
    assert command("status", "logs", status=0)[0].startswith("The job has ended")
    assert "Python hid the exit status" in command("report", "logs", "-o", "-")[0]


@pytest.mark.parametrize(
    ("launcher", "lasts", "code", "verdict"),
    [
        ({}, 60, 0, "ok"),
        ({}, 60, None, "unknown"),
        ({"start": {"launcher": None}}, 60, 0, "unknown"),
        ({"node": "gpu-1"}, 60, 0, "unknown"),
        ({}, 5.5, 0, "unknown"),
        ({"at": 0.5}, 60, 0, "unknown"),
    ],
)
def test_only_a_launcher_that_ended_well_around_a_rank_vouches_for_it(launcher, lasts, code, verdict):
    for rank in range(2):
        end(Rank(rank, 2).say("step 1"), None)
    stamps = {"at": -5, "pid": 7, "path": "logs/default-unknown.jsonl", "start": {"launcher": True}, **launcher}
    end(Rank(None, None, **stamps), code, after=lasts)
    assert verdicts() == [(verdict, [])]


def test_deepspeed_vouches_for_the_processes_that_it_names():
    for rank in range(2):
        end(Rank(rank, 2).say("step 1"), None)
    lines = [f"[INFO] [launch.py:351:main] Process {pid} exits successfully.\n" for pid in (1000, 1001)]
    for count, verdict in ((1, "unknown"), (2, "ok")):
        Path("console").write_text("".join(lines[:count]))
        assert verdicts("logs", "console") == [(verdict, [])]


def test_launchers_report_shows_the_failure_that_python_hid():
    recorded("exit-3")
    change_end(2, status=None, message="rank ended")
    [launch] = launches()
    assert (launch["verdict"], launch["culprits"], "status 3" in launch["summary"]) == ("error", [2], True)


def test_error_just_before_a_hidden_status_is_shown():
    end(Rank(0, 2).say("step 1"), 0)
    end(Rank(1, 2).say("step 1").say("it broke", "ERROR", exc_type="OSError", exc_message="x"), None)
    [launch] = launches()
    assert [launch[key] for key in ("verdict", "culprits", "error")] == ["unknown", [], "OSError: x"]


@pytest.mark.parametrize(("code", "verdict"), [(0, "ok"), (None, "unknown")])
def test_on_ray_only_the_drivers_status_counts(code, verdict):
    driver = Rank(None, None, pid=7, path="logs/driver.jsonl", start={"ray_job": "j", "ray_driver": True})
    for rank in range(2):
        worker = Rank(rank, 2, at=5, start={"ray_job": "j"}).say("step 1")
    end(worker, None)
    end(driver, code, after=60)
    assert verdicts() == [(verdict, [])]
    assert {row["state"] for row in status()["ranks"]} == {"ended"}


def exception_of(record):
    return {name: record[name] for name in ("exc_type", "exc_message", "exc_info")}


@pytest.mark.parametrize("code", [1, 3, 130, 143])
@pytest.mark.parametrize("was_logged", [False, True])
def test_exception_that_was_turned_into_an_exit_is_the_cause(code, was_logged):
    recorded("slow-clean-up")
    *earlier, error = records_of(2)
    fields = {"lifecycle": "end", "outcome": "exception", "cause": "ValueError: bad batch on rank 2", "status": code}
    note = earlier[-1] | {"logger": "rankfilter", "timestamp": error["timestamp"], "seq": 9, **fields}
    write(2, [*earlier, error | {"logger": "train"}, note] if was_logged else [*earlier, note | exception_of(error)])
    [launch] = launches()
    assert [launch[key] for key in ("verdict", "culprits", "cause")] == ["error", [2], "program"]
    assert (launch["error"], launch["traceback"]) == (fields["cause"], error["exc_info"])
    assert status()["ranks"][2]["state"] == "failed"


@pytest.mark.parametrize("fault", ["Ctrl-C", "same-on-all", "own-timeout", "asleep", "other-size"])
def test_status_beside_an_exception_changes_no_verdict(fault):
    recorded(fault)
    before = launches()
    for rank in range(4):
        if cause := records_of(rank)[-1].get("cause"):
            change_end(rank, status=130 if cause.startswith("KeyboardInterrupt") else 1)
    assert launches() == before


def test_ctrl_c_that_was_turned_into_an_exit_is_a_stop():
    exception = {"exc_type": "KeyboardInterrupt", "exc_message": "", "exc_info": "Traceback ...\nKeyboardInterrupt"}
    fields = {"lifecycle": "end", "outcome": "exception", "cause": "KeyboardInterrupt: ", "status": 130, **exception}
    for rank in range(2):
        Rank(rank, 2).say("step 1").say("rank ended with KeyboardInterrupt", logger="rankfilter", **fields)
    assert verdicts() == [("stopped", [])]


FRAMES = 'Traceback (most recent call last):\n  File "x.py", line 3, in {}\nKeyError'


def crash_note(function="<module>"):
    fields = {
        "lifecycle": "crash",
        "level": "INFO",
        "logger": "rankfilter",
        "message": "rank is crashing with KeyError",
    }
    exception = {"exc_type": "KeyError", "exc_message": "", "exc_info": FRAMES.format(function)}
    return {**fields, **exception, "withheld": ["exc_message"]}


@pytest.mark.parametrize("function", ["<module>", "_bootstrap_inner"])
@pytest.mark.parametrize("fault", ["logged-then-killed", "segfault"])
def test_crash_note_is_the_exception_of_a_rank_whose_hook_never_returned(fault, function):
    recorded(fault)
    *earlier, last = records_of(2)
    write(2, [*earlier, last | crash_note(function)])
    [launch] = launches()
    assert [launch[key] for key in ("verdict", "culprits", "error")] == ["error", [2], "KeyError"]
    assert launch["traceback"] == FRAMES.format(function) and launch["summary"].endswith(": KeyError")
    assert status()["ranks"][2]["state"] == "failed"
    assert command("merge", "logs")[0].count("rank is crashing") == 1


@pytest.mark.parametrize("fault", ["same-on-all", "own-timeout", "Ctrl-C"])
def test_crash_note_counts_for_nothing_if_the_full_record_follows(fault):
    def outputs():
        [launch] = launches()
        return launch | {"proof": [proof["text"] for proof in launch["proof"]]}, command("merge", "logs")[0]

    recorded(fault)
    before = outputs()
    *earlier, uncaught, last = records_of(2)
    assert uncaught["level"] == "CRITICAL"
    write(2, [*earlier, earlier[-1] | crash_note(), uncaught, last])
    assert outputs() == before
    assert "is crashing" not in command("report", "logs", "-o", "-")[0] + command("status", "logs", status=1)[0]


def test_crash_note_is_not_replaced_by_another_process_or_an_earlier_exception():
    Rank(0, 2).say(**crash_note()).crash("KeyError: 'x'", after=9)
    of_a_thread = {"exc_type": "OSError", "exc_message": "", "exc_info": FRAMES.format("_bootstrap_inner")}
    Rank(1, 2).say("uncaught OSError", "CRITICAL", "py.exceptions", **of_a_thread).say(**crash_note())
    [launch] = launches()
    assert (launch["culprits"], launch["error"]) == ([1], "KeyError")
    assert "[1] INFO rankfilter: rank is crashing" in command("merge", "logs")[0]


@pytest.mark.parametrize("prefix", ["", "[rank]: "])
def test_withheld_message_says_so(prefix):
    for rank in range(2):
        writer = Rank(rank, 2).say("", step=1, withheld=["message", "user"])
        writer.path.write_text("".join(prefix * bool(rank) + line for line in writer.path.open()))
    for arguments in (["merge"], ["status"], ["why"], ["report", "-o", "-"]):
        assert "(message withheld)" in command(*arguments, "logs", status=None)[0], arguments


@pytest.mark.parametrize("cause", ["KeyError", "KeyError: "])
@pytest.mark.parametrize("has_record", [False, True])
def test_exception_with_a_withheld_text_is_named_by_its_type(cause, has_record):
    exception = {"exc_type": "KeyError", "exc_message": "", "exc_info": FRAMES.format("<module>")}
    end(Rank(0, 2), 0)
    writer = Rank(1, 2).say("2026-01-05 09:30:02 | INFO | step 7", as_shown=True)
    if has_record:
        writer.say("", "CRITICAL", "py.exceptions", **exception, withheld=["message", "exc_message"])
    fields = {"lifecycle": "end", "outcome": "exception", "cause": cause, "status": 1}
    writer.say("rank ended with KeyError", logger="rankfilter", **fields, **{} if has_record else exception)
    [launch] = launches()
    assert launch["summary"] == "Rank 1 on gpu-0 failed after step 7: KeyError"
    assert launch["traceback"] == exception["exc_info"]
    assert "KeyError:" not in command("why", "logs", status=1)[0]


@pytest.mark.parametrize("mark", [{"as_shown": True}, {"withheld": ["user"]}])
def test_marked_records_with_different_exceptions_stay_apart(mark):
    for rank, kind in enumerate(["KeyError", "OSError"]):
        Rank(rank, 2).say("failed", "ERROR", exc_type=kind, exc_message="", exc_info=kind, **mark)
    assert said() == [("failed", [0]), ("failed", [1])]
