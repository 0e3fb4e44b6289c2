"""`merge --follow`, and the options that show only the end of a log."""

import gzip
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from rankfilter.read.input.follow import Follower

import jobs
from logs import START, Rank, ago, command, following, merged, said


def brief(events):
    return [(event["message"], event["ranks"], *(["late"] if event.get("late") else [])) for event in events]


def test_events_fold_as_they_come_and_a_late_rank_is_told_of():
    writers = [Rank(rank, at=ago(100)).say("ready") for rank in range(3)]
    with following("logs") as shown:
        shown("ready")
        for writer in writers[:2]:
            writer.say("step 1 loss 2.5")
        shown("step 1")
        for writer in writers[:2]:
            writer.say("step 2 loss 2.4")
        writers[2].say("step 1 loss 9.5")
        Rank(3, at=ago(50)).say("alone", "WARNING")
        events = shown("alone")
    assert sorted(brief(events)) == [
        *(("alone", [3]), ("ready", [0, 1, 2])),
        *(("step 1 loss 2.5", [0, 1]), ("step 1 loss 9.5", [2], "late"), ("step 2 loss 2.4", [0, 1])),
    ]


def test_follower_waits_for_a_folder_and_counts_new_launches():
    with following("logs") as shown:
        assert b"no logs yet" in shown.process.stderr.readline()
        for launch in (1, 2, 3):
            for rank in range(2):
                Rank(rank, 2, at=ago(100 - 10 * launch), pid=10 * launch + rank).say("hello").say("try " + "x" * launch)
            events = shown("try xxx") if launch == 3 else shown("try x") if launch == 1 else None
    assert [(event["launch"], event["ranks"]) for event in events if event["message"] == "hello"] == [
        (launch, [0, 1]) for launch in (1, 2, 3)
    ]


def test_plain_text_on_stdin_is_shown_while_the_pipe_is_open_and_ends_with_it():
    with following("-", stdin=subprocess.PIPE) as shown:
        pipe = shown.process.stdin
        pipe.write(b'0: hello\n1: hello\n1: Traceback (most recent call last):\n1:   File "a.py", line 1, in f\n')
        pipe.write(b"1: KeyError: 3\n0: half a li")
        pipe.flush()
        shown("KeyError")
        pipe.write(b"ne\n1: no end")
        pipe.close()
        assert shown.process.wait(30) == 0
        assert brief(shown("no end")) == [
            ("hello", [0, 1]),
            ("KeyError: 3", [1]),
            ("half a line", [0]),
            ("no end", [1]),
        ]


def test_follow_with_tail_and_a_filter_and_a_reader_that_leaves():
    writer = Rank(0, 1, at=ago(100)).say("old", "ERROR").say("recent", "ERROR").say("chatter")
    with following("--tail", "1", "--level", "error", "logs") as shown:
        shown("recent")
        writer.say("chatter").say("new", "ERROR")
        assert brief(shown("new")) == [("recent", [0]), ("new", [0])]
    with jobs.started(*jobs.RANKFILTER, "merge", "-f", "logs") as process:
        process.stdout.readline(), process.stdout.close()
        assert process.wait(30) == 0


def rename(path):
    os.rename(path, f"{path}.1")


def copy_and_empty(path):
    shutil.copy(path, f"{path}.1"), os.truncate(path, 0)


def compress(path):
    Path(f"{path}-20260105.gz").write_bytes(gzip.compress(Path(path).read_bytes())), os.unlink(path)


def news_of(follower):
    with follower.news() as news:
        return b"".join(block.data for source in news.values() for block in source.blocks(1000, print)).split()


def append(text):
    with open("logs/a.log", "a") as file:
        file.write(text)


@pytest.mark.parametrize("path", ["logs", "logs/a.log"])
@pytest.mark.parametrize("rotate", [rename, copy_and_empty, compress])
def test_rotation_loses_and_repeats_nothing(rotate, path):
    Path("logs").mkdir()
    append("one\ntw")
    follower = Follower([path], print)
    assert news_of(follower) == [b"one"]
    append("o\n"), rotate("logs/a.log"), append("three\nfour\nfive\n")
    assert news_of(follower) == [b"two", b"three", b"four", b"five"]
    append("six\n")
    assert (news_of(follower), news_of(follower)) == ([b"six"], [])


@pytest.mark.parametrize("then", ["", "new\n", "one\nnew\nand more than before\n"])
def test_file_that_is_written_anew_is_read_from_its_start(then):
    Path("logs").mkdir()
    append("one\ntwo\n")
    follower = Follower(["logs"], print)
    news_of(follower)
    Path("logs/a.log").write_text(then)
    assert news_of(follower) == then.encode().split()
    append("last\n")
    assert news_of(follower) == [b"last"]


def test_rerun_that_begins_with_the_same_lines_is_shown():
    Path("logs").mkdir()
    follower = Follower(["logs"], print)
    for text in ("one\n", "", "one\ntwo\n"):
        Path("logs/a.log").write_text(text)
        assert news_of(follower) == text.encode().split()


def test_copy_that_is_seen_before_the_file_is_emptied_is_not_read_again():
    Path("logs").mkdir()
    append("one\ntwo\n")
    follower = Follower(["logs"], print)
    news_of(follower)
    for copied in ("on", "one\ntwo\n"):
        Path("logs/a.log.1").write_text(copied)
        assert news_of(follower) == []


def test_files_that_begin_alike_are_each_read():
    Path("logs").mkdir()
    for rank in range(3):
        Path(f"logs/train.log.{rank}").write_text("hello\n")
    assert news_of(Follower(["logs"], print)) == [b"hello"] * 3


@pytest.fixture
def long_job(monkeypatch):
    """Two launches of two ranks. The second has steps 0 to 1999, one each second, and warns after step 1990."""
    monkeypatch.setattr("rankfilter.read.merge.ends._ALL_FILES_BYTES", 1)
    for rank in range(2):
        first = Rank(rank, 2, at=-1000, pid=rank + 1)
        for _ in range(300):
            first.say("loading")
        second = Rank(rank, 2, at=-2)
        for step in range(2000):
            second.say(f"step {step}")
            if step == 1990 and rank:
                second.say("disk is slow", "WARNING", after=0.1)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("window", [["--tail", "12"], ["--since", "2026-01-05T10:03:09"], ["--since", "10:03:09"]])
def test_window_at_the_end_is_right_and_leaves_the_rest_unread(long_job, window):
    before = bytes_read()
    everything = merged("logs")
    whole = bytes_read() - before
    assert merged(*window, "logs") == everything[-12:] and everything[-1]["launch"] == 2
    assert bytes_read() - before - whole < whole / 3


def test_tail_counts_what_the_filters_leave(long_job):
    assert said("--tail", "2", "--grep", "step 1$|step 7$|step 9$", "logs") == [("step 7", [0, 1]), ("step 9", [0, 1])]
    assert said("--tail", "0", "logs") == []


def test_steps_bring_the_lines_between_them(long_job):
    assert [text for text, _ in said("--step", "1990-1991", "logs")] == ["step 1990", "disk is slow", "step 1991"]
    assert said("--step", "1990-", "--level", "warning", "logs") == [("disk is slow", [1])]
    assert said("--step", "3", "--rank", "1", "logs") == [("step 3", [1])]


def test_files_that_were_joined_into_one_lose_nothing_to_a_window(long_job):
    Path("all.log").write_bytes(b"".join(path.read_bytes() for path in sorted(Path("logs").iterdir())))
    assert said("--since", "10:03:19", "all.log") == [("step 1999", [0, 1])]


@pytest.mark.parametrize("text", ["10m", "10 min ago", "600s", "0.2h", "9m30s", "10 Minutes"])
def test_since_takes_a_time_ago(text):
    Rank(0, 1, at=ago(1000)).say("old").say("new", after=700)
    assert said("--since", text, "logs") == [("new", [0])]


@pytest.mark.parametrize(("since", "count"), [("23:30", 2), ("0:30", 1), ("01:30+01:00", 1), ("2:00", 0), ("22:00", 3)])
def test_time_without_a_day_is_near_the_logs_end(since, count):
    assert time.gmtime(START)[3:5] == (9, 30)
    Rank(0, 1, at=13.5 * 3600).say("at 23").say("at 0", after=3600).say("at 1", after=3600)
    assert len(said("--since", since, "logs")) == count


@pytest.mark.parametrize(
    "option", ["--since=10", "--since=25:00", "--until=soon", "--step=9-3", "--step=x", "--step=-", "--tail=-1"]
)
def test_bad_window_is_refused(option):
    Rank(0)
    flag, value = option.split("=")
    assert f"{flag}: cannot read {value!r}; use" in command("merge", option, "logs", status=2)[1]
