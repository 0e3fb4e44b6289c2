"""Folders as people have them, and things that go wrong while reading."""

import bz2
import json
import lzma
import os
import random
from pathlib import Path

import pytest

from rankfilter.read.input.files import ignore, opened
from rankfilter.read.parse import skim
from rankfilter.read.parse.reader import Reader

import jobs
from logs import START, Rank, command, launches, said, verdicts

TRACEBACK = 'Traceback (most recent call last):\n  File "prep.py", line 1, in <module>\nKeyError: stale\n'
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT {} DUE TO TIME LIMIT ***\n"


@pytest.mark.parametrize("age", [7 * 86_400, 0], ids=["a week old", "copied just now"])
def test_other_programs_traceback_neither_fails_a_job_nor_explains_its_failure(age):
    ranks = [Rank(rank, 2).say("step 1") for rank in range(2)]
    Path("logs/preprocess.log").write_text(TRACEBACK)
    if age:
        os.utime("logs/preprocess.log", (START - age, START - age))
    ranks[0].end()
    assert [(launch["verdict"], launch["error"]) for launch in launches()] == [("vanished", None)]
    ranks[1].end()
    assert verdicts() == [("ok", [])]


def test_old_traceback_beside_a_console_is_an_earlier_launch():
    Path("logs").mkdir()
    Path("logs/preprocess.log").write_text(TRACEBACK)
    os.utime("logs/preprocess.log", (START, START))
    Path("logs/train.log").write_text("step 1\n")
    assert command("why", "logs") and [launch["error"] for launch in launches()] == ["KeyError: stale", None]


@pytest.mark.parametrize(("day", "expected"), [("2026-01-07", "stopped"), ("2025-12-29", "ok")])
def test_time_limit_counts_though_the_ranks_ended_in_order_unless_it_was_an_earlier_jobs(day, expected):
    Rank(0, 1).end()
    Path("logs/slurm-7.out").write_text(TIME_LIMIT.format(f"{day}T10:00:00"))
    assert launches()[-1]["verdict"] == expected


@pytest.mark.parametrize(
    "text", ["Killed\n", "KeyboardInterrupt\n", TRACEBACK + "srun: error: n1: task 0: Exited with exit code 1\n"]
)
def test_end_of_an_earlier_program_on_the_same_day_is_not_the_jobs(text):
    Rank(0, 1).end()
    Path("logs/earlier.log").write_text(text)
    os.utime("logs/earlier.log", (START - 3600, START - 3600))
    assert launches()[-1]["verdict"] == "ok"


def test_launchers_report_in_both_its_file_and_the_console_is_that_of_one_node():
    report = "ProcessExitedException: process 1 terminated with signal SIGKILL"
    for rank in range(2):
        Rank(rank, 2).say("step 1")
    parent = Rank(0, path="logs/parent.jsonl", pid=9, noted=False)
    parent.stamps |= {"rank": None, "local_rank": None, "world_size": None}
    parent.crash(report)
    Path("console").write_text(TRACEBACK.replace("KeyError: stale", report))
    assert verdicts("logs", "console") == [("vanished", [1])]


@pytest.mark.parametrize("by_name", [False, True])
def test_checkpoint_beside_the_logs_is_not_read(by_name):
    Rank(0, 1).say("hello").end()
    header = json.dumps({f"layer.{n}": {"dtype": "F32"} for n in range(99)}).encode()
    Path("logs/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(999))
    Path("logs/tokenizer.json").write_text(json.dumps({"vocab": {"message": 1, "Killed": 2}}, indent=1))
    Path("logs/vocab.json").write_text(json.dumps({"message": 1, "log": 2}))
    Path("logs/train.jsonl").write_text(json.dumps({"text": "CUDA out of memory"}) + "\n")
    assert said(*sorted(Path("logs").iterdir()) if by_name else ["logs"]) == [("hello", [0])]


@pytest.mark.parametrize(("suffix", "compress"), [("xz", lzma.compress), ("bz2", bz2.compress)])
def test_compressed_rank_file_reads_with_its_stacks(suffix, compress):
    path = Rank(0, 1).say("hello").path
    Path(f"{path}.{suffix}").write_bytes(compress(path.read_bytes()))
    path.unlink()
    Path("logs/default-0.stacks").write_text("Fatal Python error: Bus error\n\nCurrent thread 0x1\n")
    assert (said(), launches()[0]["cause"]) == ([("hello", [0])], "crash")


def test_zstandard_is_refused_with_the_way_out():
    Path("out.zst").write_bytes(b"\x28\xb5\x2f\xfd" + b"mostly plain text\n" * 9)
    assert "zstd -d out.zst" in command("why", "out.zst", status=2)[1]


@pytest.mark.parametrize("zeros", [5, 70_000_000])
def test_log_that_starts_with_zeros_is_read(zeros):
    Path("logs").mkdir()
    with open("logs/out", "wb") as file:
        file.seek(zeros)
        file.write(TRACEBACK.encode())
    assert (launches()[0]["error"], command("merge", "logs")[1]) == ("KeyError: stale", "")


def test_file_that_is_removed_while_it_is_read_costs_a_note():
    path, notes = Rank(0).say("hello").path, []
    with opened(["logs"], ignore) as [source]:
        path.unlink()
        assert list(Reader(source, notes.append).batches(4096)) == []
    assert notes == [f"{path}: could not read it to its end: it has been removed or written anew"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "arguments", [["why"], ["why", "--json"], ["merge"], ["merge", "--json"], ["report", "-o", "-"]]
)
def test_full_disk_under_the_output_is_one_line_and_status_2(arguments):
    Rank(0).crash("KeyError: 1")
    with open("/dev/full", "w") as full:
        result = jobs.run(*jobs.RANKFILTER, *arguments, "logs", stdout=full, status=2)
    assert result.stderr == f"rankfilter {arguments[0]}: cannot write the output: No space left on device\n"


def test_escapes_in_any_stamp_stay_text():
    escape = "\x1b]0;x\x07\x1b[2J"
    Rank(0, 2, node=escape, role=escape).crash(f"KeyError: {escape}")
    Rank(1, 2, noted=False).say("a", timestamp=escape.ljust(27, "0"))
    assert "\x1b" not in command("merge", "logs")[0] + command("why", "logs", status=1)[0]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_skimming_gives_the_verdict_that_reading_every_line_does(seed, monkeypatch):
    chance, samples = random.Random(seed), sorted((jobs.ROOT / "tests/samples/why").glob("*.log"))
    with open("out", "wb") as file:
        for sample in chance.sample(samples, 4):
            file.write(b"Setting OMP_NUM_THREADS environment variable\n")
            file.writelines(b"[rank%d]: step %d\n" % (chance.randrange(4), n) for n in range(chance.randrange(3000)))
            file.write(sample.read_bytes())
    skimmed = launches("out")
    monkeypatch.setattr(skim, "in_text", lambda lines, *args, **flags: set(range(len(lines))))
    keys = ("verdict", "cause", "culprits", "victims", "error", "summary", "proof")
    assert [[launch[key] for key in keys] for launch in skimmed] == [
        [launch[key] for key in keys] for launch in launches("out")
    ]
