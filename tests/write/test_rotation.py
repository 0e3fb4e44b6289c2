"""A rank's file turns over, nothing is lost or doubled, and every command reads the parts as one file."""

import gzip
import os
import signal
import sys
from pathlib import Path

import pytest

import rankfilter
from rankfilter.read.input.files import opened
from rankfilter.read.parse.reader import Reader

import jobs
from logs import command, launches, merged, said, status


def parts(rank=0):
    found = Path("logs").glob(f"default-{rank}.jsonl*")
    return sorted(found, key=lambda path: int(path.name.partition("jsonl.")[2].removesuffix(".gz") or 1 << 30))


def written(rank=0):
    return [line["message"] for path in parts(rank) for line in jobs.read(path)]


def job(code, *flags, status=0):
    for rank in range(2):
        env = {"RANK": rank, "WORLD_SIZE": 2}
        jobs.under_run("import logging, os", code, flags=["--max-bytes=4k", *flags], env=env, status=status * rank)


STEPS = "for step in range(100): logging.info('step %d', step)"


def test_parts_stay_small_and_none_is_deleted_without_a_count():
    job(STEPS)
    assert written() == [f"step {step}" for step in range(100)]
    assert len(parts()) > 5 and max(path.stat().st_size for path in parts()) <= 4096


@pytest.mark.parametrize("count", [0, 2])
def test_count_keeps_the_newest_and_why_needs_no_first_part(count):
    job(f"{STEPS}\nif os.environ['RANK'] == '1': os.abort()", f"--backup-count={count}", status=-signal.SIGABRT)
    assert len(parts()) == count + 1 and written()[-1:] in (["step 99"], [])
    assert written() == [f"step {step}" for step in range(100 - len(written()), 100)]
    [launch] = launches()
    assert (launch["verdict"], launch["culprits"], launch["cause"]) == ("vanished", [1], "crash")


@pytest.mark.parametrize("paths", [["logs"], ["logs/default-0.jsonl", "logs/default-1.jsonl"], None])
def test_commands_read_the_parts_as_one_file_compressed_ones_too(paths):
    job(STEPS), job(STEPS)
    for path in parts(1)[:-1:2]:
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes())), path.unlink()
    paths = paths or sorted(Path("logs").iterdir())
    assert said(*paths) == [(f"step {step}", [0, 1]) for step in range(100)] * 2
    assert [launch["verdict"] for launch in launches(*paths)] == ["ok", "ok"]
    assert command("merge", *paths)[0].count("rankfilter: rank") == 4
    assert [(row["state"], row["step"]) for row in status(*paths)["ranks"]] == [("ended", 99)] * 2
    assert merged("--tail", "30", *paths) == merged(*paths)[-29:]


def test_file_that_is_rotated_and_compressed_while_it_is_read_is_read_to_its_end():
    job(STEPS)
    with opened(["logs/default-0.jsonl"], pytest.fail) as [source]:
        for number, path in enumerate(parts(), 1):
            Path(f"logs/default-0.jsonl.{number}.gz").write_bytes(gzip.compress(path.read_bytes())), path.unlink()
        Path("logs/default-0.jsonl").write_text("newer\n" * 1000)
        texts = [record.message for records in Reader(source, pytest.fail).batches(4096) for record in records]
    assert [text for text in texts if "rank" not in text] == [f"step {step}" for step in range(100)]


def test_logrotates_numbers_count_the_other_way():
    job(STEPS)
    old = parts()[:-1]
    for number, data in enumerate([path.read_bytes() for path in reversed(old)], 1):
        Path(f"logs/default-0.jsonl.{number}").write_bytes(data)
    assert [text for text, _ in said("logs/default-0.jsonl")] == [f"step {step}" for step in range(100)]


def test_events_are_read_across_parts():
    job("from rankfilter import events\nfor step in range(40): events.emit(events.StepEnd(step, {0: 'ok'}))")
    assert len(list(rankfilter.events.read("logs"))) == 80


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_share_the_file_and_sigkill_loses_and_doubles_nothing(method):
    code = f"""
        import itertools, logging, multiprocessing, os, threading, rankfilter
        from rankfilter import RankFileHandler
        rankfilter.configure({{
            "handlers": {{"f": dict(filename="logs/default-0.jsonl", max_bytes=3000, **{{"()": RankFileHandler}})}},
            "root": {{"level": "INFO", "handlers": ["f"]}},
        }})
        def work(name):
            done = os.open(f"done-{{name}}", os.O_WRONLY | os.O_CREAT)
            for number in itertools.count():
                logging.info("%s %d", name, number), os.write(done, b".")
        if __name__ == "__main__":
            for name in "ab": multiprocessing.get_context({method!r}).Process(target=work, args=name).start()
            threading.Thread(target=work, args="c").start()
            work("d")
    """
    with jobs.started(sys.executable, jobs.script(code), env={"RANK": 0}) as process:
        jobs.wait_for(lambda: sum(path.stat().st_size > 500 for path in Path().glob("done-*")) == 4)
        os.killpg(process.pid, signal.SIGKILL)
        assert jobs.finish(process, status=-signal.SIGKILL).stderr == ""
    texts = written()
    for name in "abcd":
        numbers, done = sorted(int(text[2:]) for text in texts if text[0] == name), Path(f"done-{name}").stat().st_size
        assert numbers in (list(range(done)), list(range(done + 1)))
    assert len(launches()) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_bytes": "lots"}, "max_bytes: cannot read 'lots'; use a size"),
        ({"max_bytes": 5}, "1000 bytes or more"),
        ({"max_bytes": True}, "max_bytes: cannot read True"),
        ({"max_bytes": "1M", "backup_count": -1}, "backup_count: expected the number"),
        ({"backup_count": 3}, "it needs max_bytes"),
    ],
)
def test_bad_option_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        rankfilter.RankFileHandler("a.jsonl", **options)


@pytest.mark.parametrize("size", ["500M", "500MB", "500 MiB", "0.48828125g", 500 << 20])
def test_sizes_as_people_write_them(size):
    assert rankfilter.RankFileHandler("a.jsonl", max_bytes=size)._rotation.max_bytes == 500 << 20
