"""`ship`, against a stand-in that has Loki's rules."""

import http.server
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
from loki import Loki, failure
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import jobs
from logs import START, Rank, ago, command

HOUR, DAY = 3600, 86400


class Receiver(http.server.BaseHTTPRequestHandler):
    """The stand-in's `troubles` take the place of its next answers, after it has stored the entries. None is none."""

    def do_POST(self):
        loki = self.server.loki
        status, body = loki.push(self.rfile.read(int(self.headers["Content-Length"])))
        if loki.troubles and (trouble := loki.troubles.pop(0)):
            status, body = failure(trouble, "trouble")
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def loki():
    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.loki = loki = Loki()
        loki.url, loki.troubles = f"http://127.0.0.1:{server.server_port}/otlp", []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield loki
        server.shutdown()


def ship(loki, *arguments, status=0):
    return command("ship", "--endpoint", loki.url, "--patience=0", *arguments or ["logs"], status=status)


def long_job(hours, *, began=DAY, folder="logs", ranks=(0, 1), **stamps):
    """Each ten minutes, one of two loggers speaks. Returns what they say."""
    texts = [f"step {step}" for step in range(hours * 6)]
    for rank in ranks:
        path = f"{folder}/{stamps.get('role', 'default')}-{rank}.jsonl"
        writer = Rank(rank, 2, at=ago(began), path=path, pid=began + rank, **stamps)
        for step, text in enumerate(texts):
            writer.say(text, logger=["train", "eval"][step % 2], after=600)
    return texts


def long_console(hours):
    """Plain text in which only every other line has a time. Returns the number of lines."""
    Path("logs").mkdir()
    lines = []
    for step in range(hours * 200):
        stamp = time_as_text(ago(DAY) + step * 18)
        lines += [f"[rank0]: {stamp} INFO step {step} loss 2.5", "[rank0]: saved"]
    Path("logs/job.out").write_text("\n".join(["[rank0]: hello", *lines, ""]))
    return 1 + len(lines)


def time_as_text(at):
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(START + at))


def request(*times, name="step"):
    message = ExportLogsServiceRequest()
    records = message.resource_logs.add().scope_logs.add().log_records
    for when in times:
        records.add(time_unix_nano=int((time.time() + when) * 1e9)).attributes.add(key=name).value.int_value = 1
    return message.SerializeToString()


@pytest.mark.parametrize(
    ("times", "name", "stored"),
    [((0, -2 * HOUR), "step", 1), ((-8 * DAY, 0), "step", 1), ((0, HOUR), "step", 1), ((0, 1), "λ", 0)],
)
def test_stand_in_refuses_what_loki_refuses(times, name, stored):
    loki = Loki()
    assert (loki.push(request(*times, name=name))[0], len(loki.lines)) == (400, stored)


@pytest.mark.parametrize(("hours", "flags"), [(3, []), (12, []), (12, ["--all"])])
def test_long_job_arrives_whole_and_in_order(loki, hours, flags):
    texts = long_job(hours)
    ship(loki, *flags, "logs"), ship(loki, *flags, "logs")
    assert loki.texts == [text for text in texts for _ in range(2 if flags else 1)]
    assert (len(loki.streams), loki.repeats) == (1, 0)


def test_each_launch_and_role_has_a_stream_so_an_old_job_can_follow_a_new_one(loki):
    for began in (2 * DAY, DAY):
        long_job(2, began=began, run_id="7", role="actor"), long_job(2, began=began, run_id="7", role="critic")
    long_job(2, folder="new"), long_job(2, began=3 * DAY, folder="old")
    os.environ["OTEL_RESOURCE_ATTRIBUTES"] = "service.instance.id=mine"
    ship(loki), ship(loki, "new"), ship(loki, "old"), ship(loki, "--all", "old")
    assert [len(lines) for lines in loki.streams.values()] == [13] * 6 + [26]


def test_rank_whose_file_comes_hours_late_loses_nothing(loki):
    texts = long_job(3, ranks=[0])
    ship(loki)
    long_job(3, ranks=[1])
    ship(loki)
    for rank in "01":
        assert sorted(line.text for line in loki.lines if line.get("rankfilter_rank") == rank) == sorted(texts)


def test_follow_delivers_a_backlog_and_a_rank_whose_clock_is_hours_behind(loki):
    texts = long_job(12, began=13 * HOUR)
    now, behind = Rank(0, 2, at=ago(60)), Rank(1, 2, at=ago(2 * HOUR))
    now.say("on time")
    with jobs.started(*jobs.RANKFILTER, "ship", "--follow", "--endpoint", loki.url, "logs") as process:
        jobs.wait_for(lambda: len(loki.texts) > len(texts))
        behind.say("failed", "ERROR")
        jobs.wait_for(lambda: "failed" in loki.texts or loki.refused)
        process.send_signal(signal.SIGINT)
        assert jobs.finish(process, status=130).stdout.startswith("Sent ")
    assert (sorted(loki.texts), loki.refused) == (sorted([*texts, "on time", "failed"]), 0)


@pytest.mark.parametrize("kind", ["rank files", "console"])
def test_batch_that_was_stored_but_not_noted_is_stored_once(loki, kind, monkeypatch):
    monkeypatch.setattr("rankfilter.read.merge.live._TURN_BYTES", 4096)  # So that a file is read in many blocks.
    count = len(long_job(4)) if kind == "rank files" else long_console(4)
    loki.troubles += [None] * 6 + [503]
    ship(loki, status=2), ship(loki)
    assert (len(loki.lines), len(loki.streams), loki.refused) == (count, 1, 0) and loki.repeats


@pytest.mark.parametrize(("flags", "retries"), [([], [("retrying", 2)]), (["--all"], [("retrying", 1)] * 2)])
def test_equal_lines_without_times_are_all_kept_and_a_repeat_adds_none(loki, flags, retries):
    Path("job.out").write_text("retrying\nretrying\ngave up\n")
    Path("older.out").write_text("hello\n"), os.utime("older.out", (time.time() - DAY,) * 2)
    loki.troubles += [503]
    ship(loki, "job.out", *flags, status=2), ship(loki, "job.out", *flags), ship(loki, "older.out", *flags)
    counts = [(line.text, int(dict(line.metadata)["rankfilter_count"])) for line in loki.lines]
    assert counts == [*retries, ("gave up", 1), ("hello", 1)]


def test_rate_limit_after_a_part_was_stored_makes_no_copies(loki, monkeypatch):
    monkeypatch.setattr("rankfilter.read.ship.sender.time.sleep", lambda _: None)
    texts = long_job(3)
    loki.troubles += [429, None, 429, 429]
    ship(loki, "--patience=20", "logs")
    assert loki.texts == texts and loki.repeats


@pytest.mark.parametrize("bad", [1, 2, 70])
def test_entries_that_are_too_old_or_too_new_are_counted_and_hold_nothing_back(loki, bad):
    writer = Rank(0, 1, at=ago(7 * DAY + 600), noted=False)
    for _ in range(bad):
        writer.say("too old")
    writer.say("old", after=1200).say("recent", after=6 * DAY).say("too new", after=2 * DAY)
    writer.say("recent again", after=-2 * DAY + 60)
    out, err = ship(loki, status=1)
    assert f"it refused {bad + 1} of those entries" in out and "too old" in err and "too new" in err
    writer.say("later")
    ship(loki)
    assert (loki.texts, loki.refused, loki.repeats) == (["old", "recent", "recent again", "later"], bad + 1, 0)


def test_entries_that_are_too_far_behind_are_counted(loki):
    long_job(3)
    ship(loki)
    out, _ = ship(loki, "--state", "another", "logs", status=1)
    assert f"it refused {loki.refused} of those" in out and len(loki.lines) == 18


def test_nothing_is_lost_to_a_server_that_is_set_up_wrongly(loki):
    texts, loki.allows_metadata = long_job(1), False
    assert "refused every entry" in ship(loki, status=2)[1]
    loki.allows_metadata = True
    ship(loki)
    assert loki.texts == texts


def test_every_field_arrives_under_a_name_of_its_own(loki):
    names = ["λ", "_", "", "loss/α", "loss/β", "a.b", "a_b", "1st", "key_1st", "host_name", "severity_text", "λ" * 200]  # noqa: RUF001
    Rank(0, 1, at=ago(60)).say("odd", **{name: f"value {number}" for number, name in enumerate(names)})
    os.environ["OTEL_RESOURCE_ATTRIBUTES"] = "π=1"
    ship(loki)
    (line,) = loki.lines
    assert {f"value {number}" for number in range(len(names))} <= set(dict(line.metadata).values())
    assert (line.get("u03bb"), line.get("host_name"), line.get("extra_host_name")) == ("value 0", "gpu-0", "value 9")


def test_entries_that_are_too_large_or_odd_in_every_way_are_cut_to_fit(loki):
    huge, fields = "😀" * 3000, {f"{'😀' * 30}f{number}": "é" * 400 for number in range(200)}
    for rank in range(2):
        writer = Rank(rank, 2, at=ago(60), role=huge, run_id=huge, node=huge, pid=10**19 + rank)
        writer.say("x" * 300_000, "E" * 999, huge, **fields, text=str(rank) * 7900, exc_info="y" * 99_000)
        writer.say(f"half \ud800 a letter {rank}", logger="\ud800", **{"\ud800": f"\ud800{rank}"})
    ship(loki)
    assert {text[:4] for text in loki.texts} == {"xxxx", "half"}


def test_state_of_an_earlier_release_that_stopped_in_the_middle_goes_on_from_there(loki, monkeypatch):
    """That release wrote the sample when it had sent steps 0 to 1998, in an order that is not the file's."""
    monkeypatch.setattr("loki.time.time_ns", lambda: (START + DAY) * 10**9)
    writer = Rank(0, 1)
    for step in [*range(1000), *range(2000, 2100), *range(1000, 2000)]:
        writer.time = START + 10 + 5 * step
        writer.say(f"step {step}")
    shutil.copy(jobs.ROOT / "tests/samples/ship/ledger-1-owing.json", "logs/.ledger")
    ship(loki, "--state", "logs/.ledger", "logs"), ship(loki, "--state", "logs/.ledger", "logs")
    assert (loki.texts, loki.repeats) == ([f"step {step}" for step in range(1999, 2100)], 0)


@pytest.mark.parametrize("options", [[], ["--all"]])
def test_known_secrets_of_a_console_and_of_an_old_file_are_not_sent(loki, options, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "key-of-this-machine")
    token, line_of_a_key = "hf_" + "a1" * 17, "MIIEv0" * 10 + "QIBA"
    Path("logs").mkdir()
    lines = [f"logging in with {token}", "using key-of-this-machine", "password=hunter{}", line_of_a_key]
    lines += ["Traceback (most recent call last):", '  File "a.py", line 1, in f', f"OSError: {token} was refused"]
    Path("logs/job.out").write_text("".join(f"[rank{n}]: {line.format(n)}\n" for n in (0, 1) for line in lines))
    for rank in (0, 1):
        Rank(rank, 2, at=ago(60)).say("connected", password=f"hunter{rank}", settings={"api_key": "hunter9", "lr": 3})
    ship(loki, "logs", *options)
    sent = repr(loki.lines)
    assert [text for text in (token, "key-of-this-machine", "hunter", line_of_a_key) if text in sent] == []
    assert "logging in with ***" in sent and "*** was refused" in sent and '"lr":3' in sent
