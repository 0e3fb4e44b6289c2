import gzip
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankfilter.read.input import long_lines
from rankfilter.read.parse import prefixes

import jobs
from logs import Rank, command, launches, merged, said, verdicts

TIME = "2026-01-05T09:30:00.123456789Z"
BOTH = [("hello", [0, 1]), ("bye", [0, 1])]


def write(text, name="job.log"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def lines(prefix, ranks=(0, 1)):
    return "".join(f"{prefix.format(rank)}{text}\n" for text in ("hello", "bye") for rank in ranks)


WRAPPERS = {
    "bare": lambda line: line + "\n",
    "colours": lambda line: f"\x1b[32m{line}\x1b[0m\r\n",
    "kubectl --timestamps": lambda line: f"[pod/job-0/main] {TIME} {line}\n",
    "kubectl": lambda line: f"[pod/job-0/main] {line}\n",
    "ray": lambda line: f"\x1b[36m(Worker pid=1609, ip=127.0.0.1)\x1b[0m {line}\n",
    "cri": lambda line: f"{TIME} stdout P {line[:5]}\n{TIME} stdout F {line[5:]}\n",
    "docker": lambda line: "".join(
        json.dumps({"log": piece, "stream": "stderr", "time": TIME}) + "\n" for piece in (line[:5], line[5:] + "\n")
    ),
    "logcli": lambda line: json.dumps({"labels": {"app": "job"}, "line": line, "timestamp": TIME}) + "\n",
}
PREFIXES = [
    *("[rank{0}]: ", "[default{0}]:", "  {0}: ", "[1,{0}]<stdout>:", "[1,{0}]<stdout>: ", "[{0}] ", "[{0}]<stderr>:"),
    *(
        "[1,mpirank:{0},algo-2]<stdout>:",
        "0: [default{0}]:[rank{0}]: ",
        "gpu-07.example:{0}: ",
        "[rank{0}]:[W318 14:38:18.835915381 U.hpp:112] ",
    ),
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("prefix", PREFIXES)
def test_every_prefix_gives_the_rank_inside_every_wrapper(prefix, wrapper):
    assert said(write("".join(map(WRAPPERS[wrapper], lines(prefix).splitlines())))) == BOTH


@pytest.mark.parametrize("name", prefixes.PREFIXES)
def test_example_of_each_prefix_is_taken_off(name):
    assert {text for text, _ in said(write(lines(prefixes.PREFIXES[name].example)))} == {"hello", "bye"}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_our_json_reads_inside_every_wrapper(wrapper):
    for rank in range(2):
        Rank(rank, 2, noted=False, path="raw").say("hello").say("bye")
    assert (
        said(write("".join(WRAPPERS[wrapper](f"[default0]:{line}") for line in Path("raw").read_text().splitlines())))
        == BOTH
    )


def test_local_ranks_become_global_where_the_log_tells_how():
    assert said(write(lines("0: [default{0}]:") + lines("1: [default{0}]:") + "1: the agent\n")) == [
        *(("hello", [0, 1, 2, 3]), ("bye", [0, 1, 2, 3]), ("the agent", []))
    ]
    assert said(write(lines("[default{0}]:") + "[default1]:[rank9]: hint\n"))[0] == ("hello", [8, 9])
    [event, *_] = merged(write(lines("[pod/a/c] [default{0}]:") + lines("[pod/b/c] [default{0}]:")))
    assert (event["ranks"], event["unknown_ranks"][0]) == ([], "pod/a/c local rank 0")


def test_torchruns_folders_are_launches_of_local_ranks():
    for attempt in range(2):
        for rank in range(2):
            write("hello\n", f"logs/run/attempt_{attempt}/{rank}/stdout.log")
            write("bye\n", f"logs/run/attempt_{attempt}/{rank}/stderr.log")
    assert sorted((e["launch"], e["message"], e["ranks"]) for e in merged()) == [
        (launch, text, [0, 1]) for launch in (1, 2) for text in ("bye", "hello")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "[epoch1]: a\n[epoch2]: a\n",
        "1: first\n2: second\n",
        "loss: high\nacc: high\ntop1: 5\ntop5: 5\n",
        "kernel.cu:12: warning\nkernel.cu:13: warning\n",
        "[1] first\n[2] second\n",
        'a\nc\n0: b\n{not json\n{"a": 1}\n',
    ],
)
def test_ordinary_output_is_shown_whole_and_without_a_rank(text):
    assert said(write(text)) == [(line, []) for line in text.splitlines()]


def test_one_file_of_a_log_dir_tells_the_ranks_of_the_others():
    for node in range(2):
        write("hello\n", f"logs/{node}/attempt_0/0/stderr.log")
        write(f"hello\n[rank{2 * node + 1}]: bye\n", f"logs/{node}/attempt_0/1/stderr.log")
    assert said() == [("hello", [0, 1, 2, 3]), ("bye", [1, 3])]


@pytest.mark.parametrize(
    "text",
    [
        "module loaded\n" * 9 + lines("{0}: "),
        "[1,0]<stdout>:hel[1,1]<stdout>:hello[1,0]<stdout>:lo[1,0]<stdout>:\n[1,0]<stdout>:bye\n[1,1]<stdout>:bye\n",
        "[0] hello[0] \n[1] hello\n[0] bye\n[1] bye[1] \n",
    ],
)
def test_labels_count_after_a_banner_and_inside_a_line(text):
    assert said(write(text))[-2:] == BOTH


def test_other_loggers_json_keeps_its_values():
    [event] = merged(write('{"msg": "\\ud83d\\ude00\\ud83d", "ts": 1767605400.5, "pid": 7, "loss": NaN}'))
    assert (event["message"], event["timestamp"]) == ("\U0001f600\ufffd", "2026-01-05T09:30:00.500000Z")
    assert event["fields"] == {"pid": 7, "loss": "NaN"}


@pytest.mark.parametrize("rank", ['"1"', "1.0"])
def test_rank_that_an_export_turned_into_text_or_a_float_counts(rank):
    text = Rank(1, noted=False).say("hello").path.read_text()
    assert said(write(text.replace('"rank": 1', f'"rank": {rank}'))) == [("hello", [1])]


def test_interleaved_tracebacks_are_put_back_together():
    def traceback(rank, error):
        chain = ["Traceback (most recent call last):", '  File "a.py", line 1', "KeyError: 1", ""]
        chain += ["During handling of the above exception, another exception occurred:", ""]
        chain += ["Traceback (most recent call last):", '  File "b.py", line 2', error, "second line"]
        return [f"[rank{rank}]: {line}" if line else "" for line in chain]

    pairs = zip(traceback(0, "RuntimeError: Connection closed by peer"), traceback(1, "a.b.Bad: x"), strict=True)
    name = write("".join(f"{one}\n{other}\n" for one, other in pairs))
    _, second = merged(name)
    assert (second["ranks"], second["message"], second["fields"]["exc_message"]) == ([1], "Bad: x", "x\nsecond line")
    assert second["fields"]["exc_info"].count("File") == 2
    assert verdicts(name) == [("error", [1])]


@pytest.mark.parametrize("formatter", ["JsonFormatter(preset='ecs')", "JsonFormatter(preset='gcp')", "TextFormatter()"])
def test_every_format_of_ours_reads(formatter):
    code = f"""
        import logging, rankfilter
        handler = rankfilter.RankFileHandler("logs/{{rank}}.log")
        handler.setFormatter(rankfilter.{formatter})
        logging.basicConfig(handlers=[handler])
        try: 1 / 0
        except Exception: logging.getLogger("job").exception("failed")
    """
    for rank in range(2):
        jobs.python(code, env={"RANK": rank, "WORLD_SIZE": 2})
    [event] = merged()
    assert [event[name] for name in ("level", "logger", "message", "ranks")] == ["ERROR", "job", "failed", [0, 1]]
    assert (sorted(event["fields"]), event["fields"]["exc_type"]) == (
        ["exc_info", "exc_message", "exc_type"],
        "ZeroDivisionError",
    )


def test_sample_of_format_1_opens_whole():
    sample = jobs.ROOT / "tests/samples/format-1.jsonl"
    assert jobs.messages(command("merge", "--json", sample)[0]) == jobs.messages(jobs.read(sample, notes=True))
    assert verdicts(sample) == [("error", [1])]


BAR = b"\r  0%|          | 0/2 [00:00<?, ?it/s]\r100%|##########| 2/2 [00:01<00:00,  1.50it/s]"
AS_PEOPLE_HAVE_IT = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16": lambda data: data.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda data: data.decode().encode("utf-16-le"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last newline": lambda data: data.rstrip(),
    "gzip": gzip.compress,
    "bar drawn over": lambda data: BAR + b"\r" + data,
    "bar left open": lambda data: BAR + data,
    "zeros after a crash": lambda data: data + bytes(100),
}


@pytest.mark.parametrize("change", AS_PEOPLE_HAVE_IT)
@pytest.mark.parametrize("kind", ["json", "text"])
def test_file_as_people_have_it_reads_as_the_clean_one(kind, change):
    for rank in range(2):
        Rank(rank, 2, noted=False, path="raw").say("hello").say("bye")
    clean = Path("raw").read_bytes() if kind == "json" else lines("[rank{0}]: ").encode()
    assert merged(write(AS_PEOPLE_HAVE_IT[change](clean))) == merged(write(clean, "clean"))


def test_what_is_passed_over_is_reported_and_the_rest_is_read():
    good = Rank(0, noted=False, path="raw").say("caf?").path.read_bytes()
    deep = good.replace(b"}", b', "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}")
    write(deep + good.replace(b"?", b"\xe9") + good[:70], "logs/a.jsonl")
    write(gzip.compress(b"whole\n")[:-6], "logs/b.gz"), write(bytes(range(256)) * 9, "logs/c.tar"), write("", "logs/d")
    out, err = command("merge", "--json", "logs")
    assert sorted(jobs.messages(out)) == ["caf\ufffd", "whole"]
    for text in (
        "nested over 200",
        "record that is cut short",
        "b.gz: the gzip",
        "c.tar: passed over",
    ):
        assert err.count(text) == 1


@pytest.mark.parametrize("end", ["\n", "\r\n", ""])
def test_huge_line_keeps_its_ends_and_says_so(end):
    huge = "[rank1]: begin" + "\N{EURO SIGN}" * 500_000 + "end" + end
    out, err = command("merge", "--json", write("[rank1]: before\n" + huge + ("[rank1]: after\n" if end else "")))
    before, line, *after = jobs.messages(out)
    first, left_out, last = re.fullmatch(r"begin(\u20ac+) \[([\d,]+) bytes left out\] (\u20ac+)end", line).groups()
    assert (before, after) == ("before", ["after"] if end else [])
    assert len(line) < 40_000 and len(first + last) + int(left_out.replace(",", "")) / 3 == 500_000
    assert err.count("job.log: left out the middle of a line of 1,500,0") == 1


def test_lines_after_a_huge_one_keep_their_numbers():
    [launch] = launches(write("x" * 1_500_000 + "\ntorch.OutOfMemoryError: CUDA out of memory.\n"))
    assert (launch["cause"], launch["proof"][0]["line"]) == ("gpu_memory", 2)


def test_error_in_the_middle_of_a_bars_huge_line_is_kept():
    states = f"\r 50%|{'#' * 1000}| 1/2 [00:01<00:01,  1.50it/s]" * 1100
    [launch] = launches(write(states + "torch.OutOfMemoryError: CUDA out of memory." + states + "\n"))
    assert launch["cause"] == "gpu_memory"


def test_huge_record_of_our_own_reads_whole():
    Rank(0, noted=False).say("x" * 1_500_000)
    assert said() == [("x" * 1_500_000, [0])]


@pytest.mark.parametrize("shift", range(11))
def test_record_that_loses_its_middle_is_still_a_record(shift, monkeypatch):
    monkeypatch.setattr(long_lines, "MAX_RECORD_BYTES", 0)
    Rank(3, noted=False).say("x" * shift + '\x01\\"y' * 100_000 + "x" * shift)
    [(message, ranks)] = said()
    assert ranks == [3] and " bytes left out] " in message


def test_standard_input_and_unreadable_paths():
    with open(write(gzip.compress(lines("[rank{0}]: ").encode())), "rb") as file:
        assert jobs.run(*jobs.RANKFILTER, "merge", "-", stdin=file).stdout == "[0-1] hello\n[0-1] bye\n"
    Path("empty").mkdir()
    assert "absent: cannot read it" in command("merge", "absent", status=2)[1]
    assert "no log files in this folder" in command("why", "empty", status=2)[1]
    assert (said(write("")), verdicts("job.log")) == ([], [("unknown", [])])


VALUES = st.sampled_from([None, True, -1, 2, 10**30, 1.5, "", "x", "start", "end", "ERROR", "rankfilter", TIME, [], {}])
OBJECTS = st.dictionaries(
    st.sampled_from([*jobs.STAMPS, "lifecycle", "step", "exc_type", "exc_info", "backlog", "log"]), VALUES
)
PIECES = [
    *(prefix.format(1) for prefix in PREFIXES),
    "Traceback (most recent call last):",
    "  x",
    "E: 1",
    "\r",
    "{",
    TIME,
]


@settings(max_examples=150)
@given(
    st.lists(
        OBJECTS.map(lambda data: json.dumps({"message": "m", **data}))
        | st.lists(st.sampled_from(PIECES) | st.text()).map("".join)
    )
)
@pytest.mark.slow
def test_no_input_crashes_a_command(found):
    name = write("\n".join(found))
    command("merge", name), merged(name), command("why", name, status=None)


def test_sample_of_timings_and_events_opens_whole():
    sample = jobs.ROOT / "tests/samples/format-1-comms-and-events.jsonl"
    ops = jobs.strict(command("comms", "--json", sample)[0])["ops"]
    assert [(row["op"], row["bytes"], row["count"]) for row in ops] == [("barrier", 0, 1), ("all_reduce", 16, 3)]
    assert "step 0, ranks 0-1, replicas_disagree" in command("check", sample, status=1)[0]
    assert verdicts(sample) == [("ok", [])]
