"""`ship`, against a receiver of our own that fails, and against a real collector."""

import gzip
import http.server
import importlib.util
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse

import jobs
from logs import START, Rank, ago, command


class Receiver(http.server.BaseHTTPRequestHandler):
    """The server's `answers` are statuses, or functions that give a status, headers and a body. Then it accepts."""

    def do_POST(self):
        data = self.data = self.rfile.read(int(self.headers["Content-Length"]))
        answer = self.server.answers.pop(0) if self.server.answers else 200
        status, headers, body = answer(self) if callable(answer) else (answer, {}, b"")
        self.server.requests.append((self.path, self.headers, status, len(data)))
        if status == 200:
            self.server.entries += entries_in(gzip.decompress(data) if self.headers["Content-Encoding"] else data)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def values(attributes):
    return {own.key: getattr(own.value, own.value.WhichOneof("value")) for own in attributes}


def entries_in(data):
    return [
        {"resource": values(stream.resource.attributes), "logger": scope.scope.name, "record": record}
        | {"body": record.body.string_value, **values(record.attributes)}
        for stream in ExportLogsServiceRequest.FromString(data).resource_logs
        for scope in stream.scope_logs
        for record in scope.log_records
        if scope.scope.name != "rankfilter"
    ]


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.answers, server.requests, server.entries = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *arguments: None  # A killed client takes no answer.
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def ship(server, *arguments, status=0):
    return command("ship", "--endpoint", server.url, *arguments or ["logs"], status=status)


def bodies(server):
    return [entry["body"] for entry in server.entries]


def test_one_launch_is_sent_once_and_the_others_are_still_owed(server):
    for number in range(3):
        Rank(0, 1, at=100 * number, pid=number + 1).say(f"try {'x' * number}")
    ship(server, "--launch", 2, "logs"), ship(server, "--launch", 2, "logs"), ship(server, "--launch", "last", "logs")
    assert [(entry["body"], entry["rankfilter.launch"]) for entry in server.entries] == [("try x", 2), ("try xx", 3)]
    ship(server)
    assert [entry["rankfilter.launch"] for entry in server.entries[2:]] == [1, 2, 3]


def test_each_event_is_sent_once_with_its_ranks_and_every_value(server):
    for rank in range(12):
        writer = (
            Rank(rank, 12, run_id="77").say("ready", lr=0.1).say(f"step 1 loss 2.{rank + 10}", tokens=100 + rank % 2)
        )
    writer.crash("KeyError: 3")
    assert ship(server)[0].startswith("Sent 38 records to http://127.0.0.1")
    ready, step, crash = server.entries
    assert (ready["body"], ready["rankfilter.ranks"], ready["rankfilter.count"], ready["lr"]) == (
        "ready",
        "0-11",
        12,
        0.1,
    )
    assert ready["resource"] == {
        "service.name": "rankfilter",
        "service.instance.id": "77/2026-01-05T09:30:01.000000Z/default",
    }
    assert (ready["logger"], ready["record"].time_unix_nano) == ("train", (START + 2) * 10**9)
    assert (step["body"], json.loads(step["rankfilter.variants"])) == (
        "step 1 loss <2.10..2.21>",
        {
            "tokens": {"100": "0,2,4,6,8,10", "101": "1,3,5,7,9,11"},
            "message numbers": {f"2.{n + 10}": str(n) for n in range(12)},
        },
    )
    assert (crash["rankfilter.rank"], crash["host.name"], crash["exception.type"]) == (11, "gpu-1", "KeyError")
    assert [(own["record"].severity_number, own["record"].severity_text) for own in (ready, crash)] == [
        *((9, "INFO"), (21, "CRITICAL"))
    ]
    assert server.requests[0][0] == "/v1/logs"


def test_all_sends_every_record(server):
    for rank in range(3):
        Rank(rank).say("ready")
    ship(server, "--all", "logs")
    assert sorted(entry["rankfilter.rank"] for entry in server.entries) == [0, 1, 2]


def test_entries_keep_within_lokis_limits(server):
    fields = {f"field {number}": "é" * 900 for number in range(300)}
    Rank(0, 1, path="logs/big.jsonl", role="big").say("x" * 300_000, "ERROR", **fields, exc_info="y" * 200_000 + "end")
    for rank in range(40):
        Rank(rank, 40).say("sample", text=f"{rank:x}" * 2000)
    ship(server)
    for entry in server.entries:
        attributes = entry["record"].attributes
        assert len(entry["body"].encode()) < 256_000 and len(attributes) < 128
        assert sum(own.ByteSize() for own in attributes) < 64_000
    assert server.entries[0]["exception.stacktrace"].endswith("yend")
    assert all(f"{rank:x}" * 2000 in str(server.entries) for rank in range(40))


def test_second_run_sends_only_what_is_new_also_after_a_rotation_and_half_a_line(server):
    writer = Rank(0, 1).say("one")
    ship(server), ship(server)
    writer.say("two")
    Path("logs/default-0.jsonl.1.gz").write_bytes(gzip.compress(writer.path.read_bytes())), writer.path.unlink()
    writer.say("three").say("four")
    whole = writer.path.read_bytes()
    writer.path.write_bytes(whole[:-20]), ship(server), writer.path.write_bytes(whole)
    shutil.move("logs", "moved")
    ship(server, "moved")
    assert bodies(server) == ["one", "two", "three", "four"]


def test_plain_text_is_resumed_too(server):
    Path("logs").mkdir()
    for text in ("[rank0]: hello\n[rank1]: hello\n", "[rank1]: no end", " yet\n"):
        with open("logs/job.out", "a") as file:
            file.write(text)
        ship(server), ship(server)
    assert [(entry["body"], entry["rankfilter.ranks"]) for entry in server.entries] == [
        ("hello", "0-1"),
        ("no end", "1"),
        ("no end yet", "1"),
    ]


def test_console_that_is_written_anew_is_sent_anew_though_it_begins_alike(server):
    banner = "=" * 300
    for text in ("first try", "second try"):
        Path("job.out").write_text(f"{banner}\n{text}\n")
        ship(server, "job.out"), ship(server, "job.out")
    assert bodies(server) == [banner, "first try", banner, "second try"]


@pytest.mark.parametrize("trouble", ["kill", "refusal"])
def test_only_the_batch_in_flight_is_repeated(server, trouble):
    for rank in range(2):  # The second one's clock is off, so events are not in the order of its file.
        writer = Rank(rank, 2, at=rank * 100)
        for step in range(4000):
            writer.say(f"step {step}" if step % 2 else f"{'ab'[rank]} {step}", after=0.1)
    with jobs.started(*jobs.RANKFILTER, "ship", "--endpoint", server.url, "logs") as process:
        server.answers += [200, 403 if trouble == "refusal" else lambda _: (process.kill(), (200, {}, b""))[1]]
        jobs.finish(process, status=2 if trouble == "refusal" else -9)
    ship(server)
    assert len(set(bodies(server))) == 6000
    assert len(bodies(server)) == 6000 + 2000 * (trouble == "kill")
    assert {entry["rankfilter.ranks"] for entry in server.entries if "step" in entry["body"]} == {"0-1"}


def test_it_waits_as_long_as_it_is_told_and_tries_again(server, monkeypatch):
    pauses = []
    monkeypatch.setattr("rankfilter.read.ship.sender.time.sleep", pauses.append)
    Rank(0).say("one")
    server.answers += [503, lambda _: (429, {"Retry-After": 7}, b""), 502, 504, 500]
    assert "HTTP 503" in ship(server)[1]
    assert bodies(server) == ["one"] and len(pauses) == 5 and pauses[1] == 7 and pauses[0] < pauses[2] < pauses[3]


@pytest.mark.parametrize(
    ("value", "least", "most"), [("Fri, 01 Jan 2100 00:00:00 GMT", 3600, 3600), ("soon", 0.1, 1), ("-5", 0.1, 1)]
)
def test_retry_after_may_be_a_date_or_nonsense(server, monkeypatch, value, least, most):
    pauses = []
    monkeypatch.setattr("rankfilter.read.ship.sender.time.sleep", pauses.append)
    Rank(0).say("one")
    server.answers.append(lambda _: (429, {"Retry-After": value}, b""))
    ship(server, "--patience=9999", "logs")
    assert bodies(server) == ["one"] and least <= pauses[0] <= most


def test_outage_ends_it_with_status_2_and_the_next_run_makes_up_for_it(server):
    Rank(0).say("one")
    server.answers += [503]
    assert "Run this again later" in ship(server, "--patience=0", "logs", status=2)[1]
    nobody = f"http://127.0.0.1:{jobs.free_port()}"
    assert "no connection" in command("ship", "--endpoint", nobody, "--patience=0", "logs", status=2)[1]
    ship(server)
    assert bodies(server) == ["one"]


def test_slow_server_makes_it_forget_nothing(server, monkeypatch):
    monkeypatch.setattr("rankfilter.read.input.follow._MEMORY", 0.2)
    Rank(0).say("one")
    server.answers += [503]
    ship(server), ship(server)
    assert bodies(server) == ["one"]


def test_web_page_is_no_collector(server):
    Rank(0).say("one")
    server.answers.append(lambda _: (200, {"Content-Type": "text/html"}, b"<html>Please log in</html>"))
    assert "answered with a web page" in ship(server, status=2)[1]


def test_partial_success_is_told_of_and_not_sent_again(server):
    Rank(0).say("one")
    answer = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1, "error_message": "too old"})
    server.answers.append(lambda _: (200, {}, answer.SerializeToString()))
    out, err = ship(server, status=1)
    assert "refused 1 of 2 entries: too old" in err and "it refused 1 of those" in out
    ship(server)
    assert len(server.requests) == 1


@pytest.mark.parametrize("status", [400, 401, 307])
def test_refusal_is_a_clear_error_that_holds_no_header(server, status):
    Rank(0).say("one")
    os.environ["OTEL_EXPORTER_OTLP_HEADERS"] = "Authorization=Bearer%20s3cret,X-Scope-OrgID=team"
    server.answers += [
        lambda request: (status, {"Location": "/x"}, f"bad {request.headers['Authorization']}".encode())
    ] * 2
    out, err = command("ship", "--endpoint", server.url, "logs", status=2)
    assert f"refused the logs: HTTP {status}" in err and "s3cret" not in out + err
    assert server.requests[0][1]["Authorization"] == "Bearer s3cret"
    assert len(server.requests) == (2 if status == 400 else 1)  # The second asks whether the entries were at fault.
    server.answers.clear(), ship(server)
    assert bodies(server) == ["one"]


@pytest.mark.parametrize("status", [400, 413])
def test_bad_entry_in_a_batch_that_is_refused_whole_holds_no_other_back(server, status):
    writer, texts = Rank(0, 1), [f"step {step}" for step in range(9)]
    for text in [*texts[:4], "poison", *texts[4:]]:
        writer.say(text)
    server.answers += [lambda request: (status if b"poison" in request.data else 200, {}, b"no")] * 99
    assert "refused 1 of 11 entries: HTTP" in ship(server, status=1)[1]
    ship(server)
    assert bodies(server) == texts


def test_opentelemetrys_variables_count(server):
    Rank(0).say("one")
    os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=f"{server.url}/otlp/", OTEL_EXPORTER_OTLP_COMPRESSION="gzip")
    os.environ.update(OTEL_SERVICE_NAME="llama", OTEL_RESOURCE_ATTRIBUTES="team=rl")
    command("ship", "logs")
    os.environ["OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"] = f"{server.url}/own"
    command("ship", "logs")
    assert [path for path, *_ in server.requests] == ["/otlp/v1/logs", "/own"]
    assert server.entries[0]["resource"].items() >= {"service.name": "llama", "team": "rl"}.items()


@pytest.mark.parametrize(
    ("name", "value"), [("HEADERS", "s3cret"), ("PROTOCOL", "grpc"), ("TIMEOUT", "soon"), ("COMPRESSION", "zip")]
)
def test_bad_variable_is_refused(server, name, value):
    Rank(0)
    env = {f"OTEL_EXPORTER_OTLP_{name}": value}
    error = jobs.run(*jobs.RANKFILTER, "ship", "--endpoint", server.url, "logs", env=env, status=2).stderr
    assert f"OTEL_EXPORTER_OTLP_{name}: " in error and "s3cret" not in error


def test_follow_sends_as_the_job_goes_and_only_one_may_run(server):
    writers = [Rank(rank, 2, at=ago(10)).say("one") for rank in range(2)]
    with jobs.started(*jobs.RANKFILTER, "ship", "--follow", "--endpoint", server.url, "logs"):
        jobs.wait_for(lambda: server.entries)
        assert "another `rankfilter ship`" in ship(server, status=2)[1]
        server.answers += [503]
        for writer in writers:
            os.rename(writer.path, f"{writer.path}.1"), writer.say("two")
        jobs.wait_for(lambda: len(server.entries) > 1)
    assert [(entry["body"], entry["rankfilter.ranks"]) for entry in server.entries] == [("one", "0-1"), ("two", "0-1")]


def test_ledger_of_an_earlier_release_is_read(server):
    Path("logs").mkdir()
    shutil.copy(jobs.ROOT / "tests/samples/ship/ledger-1.json", "logs/.ledger")
    Rank(0, 1).say("sent before").say("new")
    ship(server, "--state", "logs/.ledger", "logs")
    assert bodies(server) == ["new"]


@pytest.mark.framework
@jobs.needs("rotel")
def test_real_collector_takes_it():
    for rank in range(4):
        Rank(rank, at=ago(10)).say("hello from all")
    port, agent = jobs.free_port(), Path(importlib.util.find_spec("rotel").origin).parent / "rotel-agent"
    options = ["--exporter=blackhole", "--debug-log=logs", "--debug-log-verbosity=detailed"]
    options += [f"--otlp-http-endpoint=127.0.0.1:{port}", f"--otlp-grpc-endpoint=127.0.0.1:{jobs.free_port()}"]
    with open("collector", "wb") as output, jobs.started(agent, "start", *options, stdout=output, stderr=output):
        command("ship", "--endpoint", f"http://127.0.0.1:{port}", "logs")
        text = jobs.wait_for(lambda: "hello from all" in (now := Path("collector").read_text()) and now)
    assert text.count("hello from all") == 1 and "rankfilter.ranks: Str(0-3)" in text
