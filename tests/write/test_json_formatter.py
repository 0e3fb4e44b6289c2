import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import json
import logging
import os
import pickle
import socket
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy
import pytest
import pythonjsonlogger.json
from hypothesis import given, settings
from hypothesis import strategies as st

from rankfilter import JsonFormatter, context

import jobs
from logs import merged


def record(msg="hello", *args, exc_info=None, **fields):
    made = logging.LogRecord("test", logging.INFO, __file__, 1, msg, args, exc_info)
    vars(made).update(fields)
    return made


def formatted(*args, options=None, **fields):
    return jobs.strict(JsonFormatter(**options or {}).format(record(*args, **fields)))


def raised(error):
    try:
        raise error
    except Exception:
        return sys.exc_info()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def cycle():
    value = {}
    value["self"] = value
    return value


def test_stamps_come_first_and_fields_follow(quiet):
    os.environ.update(ROLE_NAME="trainer", SLURM_JOB_ID="91842")
    line = formatted("step %d", 40, loss=0.5, created=1767605400.123456)
    assert list(line) == [*jobs.STAMPS, "loss"]
    assert list(line.values())[:11] == [
        *("2026-01-05T09:30:00.123456Z", "INFO", "test", "step 40", 1, 1, 2),
        *("trainer", socket.gethostname(), os.getpid(), "91842"),
    ]


@given(st.floats(0, 4e9))
def test_timestamp_is_utc_and_of_fixed_width(created):
    for moment in (created, created + 0.25):
        text = formatted(created=moment)["timestamp"]
        parsed = datetime.datetime.strptime(text, "%Y-%m-%dT%H:%M:%S.%f%z")
        assert (len(text), parsed.timestamp()) == (27, pytest.approx(moment, rel=0, abs=1.5e-6))


def test_timestamp_is_the_same_whatever_was_formatted_before():
    for created in (1767605400 + step * 2**-22 for step in range(1000, 1050)):
        formatted(created=5.0)
        assert formatted(created=created)["timestamp"] == formatted(created=created)["timestamp"]


def test_clashing_field_is_kept_under_another_name(quiet):
    options = {"static_fields": {"team": "ours"}}
    line = formatted(rank=16, extra_rank=8, exc_type="mine", team="theirs", options=options)
    assert (line["rank"], line["extra_rank"], line["extra_extra_rank"]) == (1, 8, 16)
    assert (line["team"], line["extra_team"], line["extra_exc_type"]) == ("ours", "theirs", "mine")


def test_exception_adds_type_message_and_traceback():
    line = formatted(exc_info=raised(ValueError("bad")))
    assert (line["exc_type"], line["exc_message"]) == ("ValueError", "bad")
    assert line["exc_info"].startswith("Traceback") and line["exc_info"].endswith("ValueError: bad")
    assert formatted(exc_info=raised(Unprintable()))["exc_type"] == "Unprintable"
    assert list(formatted(exc_info=(None, None, None))) == jobs.STAMPS


@dataclasses.dataclass
class Point:
    x: float


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([float("nan"), float("inf"), -float("inf")], ["NaN", "Infinity", "-Infinity"]),
        ({(1, 2): 1, numpy.int64(3): 2, "3": 4, None: 5}, {"(1, 2)": 1, "3": 2, "_3": 4, "None": 5}),
        (cycle(), {"self": "<cycle: dict>"}),
        ([10**30, 10**400], [10**30, str(10**400)]),
        (Unprintable(), "<unprintable Unprintable: RuntimeError>"),
        ("a\udc80", "a\\udc80"),
        ([numpy.float32(0.5), numpy.int8(3), numpy.bool_(True), numpy.array(2.0)], [0.5, 3, True, 2.0]),
        ([numpy.float16("nan"), numpy.longdouble(1.5)], ["NaN", 1.5]),
        (numpy.zeros((2, 3)), "<ndarray shape=(2, 3) dtype=float64>"),
        ([Point(float("nan")), {1}, collections.deque([2])], [{"x": "NaN"}, [1], [2]]),
        ([enum.Enum("Color", "RED").RED, decimal.Decimal("1.5"), 1j], [1, "1.5", "1j"]),
        ([datetime.date(2026, 1, 5), ValueError("x"), int], ["2026-01-05", "ValueError: x", "int"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_value_becomes_strict_json(value, expected):
    assert formatted(value=value)["value"] == expected


@pytest.mark.slow
def test_enormous_values_cost_no_other_field():
    bomb = []
    for _ in range(30):
        bomb = [bomb] * 10
    line = formatted("%d", 10**5000, number=10**5000, deep=nested(100_000), bomb=bomb, last=[1, 2])
    assert "too deep" in str(line["deep"]) and "items cut" in str(line["bomb"])
    assert line["last"] == [1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("%d items", "many"), "many items"),
        (("%s and %s", 1), "1 and %s"),
        (("done", 1, "x"), "done [unused arguments: 1, 'x']"),
        (("%(a)s %(b)s", {"a": 1}), "1 %(b)s [unused arguments: {'a': 1}]"),
        (("%s!", Unprintable()), "<unprintable Unprintable: RuntimeError>!"),
        (("100%",), "100%"),
        ((17,), "17"),
    ],
)
def test_wrong_arguments_lose_nothing(call, message):
    assert formatted(*call)["message"] == message


TEXT = st.text(st.characters() | st.characters(categories=["Cs"]) | st.sampled_from('\n\r"\\\x1b\x85\u2028%sd'))
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), TEXT, st.binary(), st.complex_numbers()),
    st.builds(lambda make: make(), st.sampled_from([Unprintable, object, cycle, lambda: 10**5000])),
    st.builds(lambda text, count: text * count, TEXT, st.integers(0, 300)),
)
KEYS = TEXT | st.integers() | st.floats() | st.tuples(st.integers())
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=12)
NAMES = (TEXT | st.sampled_from([*jobs.STAMPS, "truncated", "extra_rank", "exc_type", "severity", "time"])).filter(
    lambda name: name not in vars(record())
)
OPTIONS = st.fixed_dictionaries(
    {"max_line_bytes": st.sampled_from([500, 700, 2000, 250_000])},
    optional={"json_ensure_ascii": st.booleans(), "preset": st.sampled_from(["gcp"])},
)


@settings(max_examples=300)
@given(TEXT | VALUES, st.lists(VALUES, max_size=3), st.dictionaries(NAMES, VALUES), st.booleans(), OPTIONS)
def test_any_record_becomes_one_short_line_of_strict_json(msg, args, fields, failed, options):
    made = record(msg, *args, exc_info=raised(ValueError(*args)) if failed else None)
    vars(made).update(fields)
    line = JsonFormatter(**options).format(made)
    assert len(line.encode()) < options["max_line_bytes"]
    assert len(line.splitlines()) == 1 and "\x1b" not in line and "\x9b" not in line
    parsed = jobs.strict(line)
    assert "format_error" not in parsed
    assert [name.replace("severity", "level") for name in parsed][:13] == jobs.STAMPS
    assert (parsed["pid"], parsed["logger"]) == (os.getpid(), "test")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text('ab"\n') | TEXT


@settings(max_examples=300)
@given(
    TEXT | st.just("%s"),
    st.lists(SCALARS, max_size=1),
    st.dictionaries(st.sampled_from(["a", "b", "_c", "team", "level"]) | NAMES, SCALARS, max_size=2),
    st.sampled_from([{}, {"preset": "ecs"}, {"preset": "gcp"}, {"static_fields": {"team": 1.5}}]),
)
def test_subclass_writes_what_the_class_itself_writes(msg, args, fields, options):
    class General(JsonFormatter):
        def process_log_record(self, log_data):
            return log_data

    one, other = record(msg, *args), record(msg, *args)
    vars(one).update(fields), vars(other).update(fields)
    line = JsonFormatter(**options).format(one)
    assert line == General(**options).format(one)
    keys = [jobs.strict(text)["dedup_key"].split("-") for text in (line, General().format(other))]
    assert keys[0][0] == keys[1][0] and keys[0][1] != keys[1][1]


@pytest.mark.parametrize("filler", ["x", "\u00e9", "\U0001f600", "\n"])
@pytest.mark.parametrize("options", [{}, {"json_ensure_ascii": False}, {"json_indent": 2}])
@pytest.mark.slow
def test_long_line_loses_the_middle_of_its_longest_values(filler, options):
    made = record(f"head{filler * 400_000}tail", many=list(range(200_000)), short="y" * 500, truncated="mine")
    line = JsonFormatter(**options).format(made)
    assert 200_000 < len(line.encode()) < 250_000
    parsed = jobs.strict(line)
    head, note, tail = parsed["message"].replace("[...", "...]").split("...]")
    assert head.startswith("head") and tail.endswith("tail")
    assert note == f" {400_008 - len(head) - len(tail)} characters cut "
    assert (parsed["many"][0], parsed["many"][-1], parsed["short"]) == (0, 199_999, "y" * 500)
    assert f"[... {200_001 - len(parsed['many'])} items cut ...]" in parsed["many"]
    assert (parsed["truncated"], parsed["extra_truncated"]) == (True, "mine")


def test_many_long_items_keep_some_text_and_a_hundred_megabytes_are_never_encoded():
    tracemalloc.start()
    line = formatted(medium=["x" * 200] * 5_000, huge=["y" * 100_000] * 1_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (line["medium"][0], line["huge"][-1][:100]) == ("x" * 200, "y" * 100)
    assert peak < 20_000_000


def test_no_limit_cuts_nothing():
    assert len(formatted("x" * 300_000, options={"max_line_bytes": None})["message"]) == 300_000


def test_presets_use_their_field_names():
    ecs = formatted(exc_info=raised(ValueError("bad")), level=3, options={"preset": "ecs"})
    assert list(ecs)[:5] == ["@timestamp", "log.level", "log.logger", "message", "rank"]
    assert (ecs["log.level"], ecs["extra_level"], ecs["error.type"]) == ("INFO", 3, "ValueError")
    assert {"ecs.version", "error.message", "error.stack_trace"} < set(ecs)
    gcp = formatted(options={"preset": "gcp"})
    assert (gcp["severity"], gcp["time"]) == ("INFO", gcp["timestamp"])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"preset": "loki"}, "preset: cannot read 'loki'; use 'ecs' or 'gcp'"),
        ({"max_line_bytes": 100}, "max_line_bytes: expected 500 or more"),
        ({"rename_fields": {"level": "rank"}}, "rename_fields: each field needs a name of its own"),
    ],
)
def test_bad_option_is_refused_by_name(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        JsonFormatter(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"fmt": "%(lineno)d %(asctime)s %(absent)s", "datefmt": "%Y"},
        {"fmt": "{funcName} {step}", "style": "{"},
        {"fmt": ["levelname", "name"], "rename_fields": {"levelname": "level", "step": "iteration"}},
        {"static_fields": {"team": ["a"]}, "defaults": {"step": 0, "epoch": 0}},
        {"rename_fields": {"message": "msg", "absent": "gone"}, "rename_fields_keep_missing": True},
        {"reserved_attrs": [*pythonjsonlogger.core.RESERVED_ATTRS, "step"]},
        {"exc_info_as_array": True, "stack_info_as_array": True},
        {"json_default": lambda value: "converted"},
        {"json_serializer": lambda data, **options: json.dumps({**data, "mine": 1}, **options)},
    ],
    ids=",".join,
)
@pytest.mark.parametrize("msg", ["hello", {"message": "hello", "a": 1}])
def test_python_json_loggers_options_give_its_fields(options, msg):
    made = record(msg, exc_info=raised(ValueError()), step=4, when=datetime.date.min, stack_info="a\nb")
    theirs = json.loads(pythonjsonlogger.json.JsonFormatter(**options).format(made))
    ours = jobs.strict(JsonFormatter(**options).format(made))
    assert {name: ours[name] for name in theirs} == theirs
    assert set(ours) - set(theirs) <= {*jobs.STAMPS, "exc_type", "exc_message"}


def test_json_default_adds_to_the_built_in_conversions():
    def only_points(value):
        return {"real": value.real}

    line = formatted(a=1j, b=datetime.date(2026, 1, 5), options={"json_default": only_points})
    assert (line["a"], line["b"]) == ({"real": 0.0}, "2026-01-05")


def test_options_can_change_later_and_a_used_formatter_pickles():
    formatter = JsonFormatter()
    formatter.format(record())
    formatter.static_fields["team"] = "a"
    assert jobs.strict(formatter.format(record()))["team"] == "a"
    formatter.prefix = "@cee: "
    assert pickle.loads(pickle.dumps(formatter)).format(record()).startswith('@cee: {"timestamp"')


def test_subclass_hooks_run_and_their_failure_loses_no_record():
    class Custom(JsonFormatter):
        def add_fields(self, log_data, record, message_dict):
            super().add_fields(log_data, record, message_dict)
            log_data["ratio"] = 1 / record.count

        def process_log_record(self, log_data):
            return {**log_data, "nan": float("nan")}

    good, bad = (jobs.strict(Custom().format(record(count=count))) for count in (2, 0))
    assert (good["ratio"], good["nan"]) == (0.5, "NaN")
    assert (bad["message"], bad["format_error"]) == ("hello", "ZeroDivisionError('division by zero')")


def test_seq_rises_and_is_the_same_in_every_handler(console, make_console, log):
    logging.root.addHandler(other := make_console(preset="gcp"))
    for _ in range(3):
        log.info("same")
    marks = [[(line["seq"], line["dedup_key"]) for line in handler.records] for handler in (console, other)]
    assert marks[0] == marks[1]
    assert marks[0][0][0] < marks[0][1][0] < marks[0][2][0]


def test_context_nests_and_yields_to_extra(console, log):
    with context(step=1, name="outer", rank=16):
        with context(step=2):
            log.info("inner")
        log.info("extra", extra={"step": 3})
        log.info("outer")
    log.info("outside")
    assert [line.get("step") for line in console.records] == [2, 3, 1, None]
    assert (console.records[0]["extra_name"], console.records[0]["extra_rank"]) == ("outer", 16)


def test_context_stays_in_its_thread_and_task(console, log):
    def in_thread(number):
        with context(worker=number):
            time.sleep(0.01)
            log.info("%d", number)

    async def in_task(number):
        with context(worker=number):
            await asyncio.sleep(0)
            log.info("%d", number)

    async def tasks():
        await asyncio.gather(in_task(3), in_task(4))

    threads = [threading.Thread(target=in_thread, args=(number,)) for number in (1, 2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    asyncio.run(tasks())
    seen = {line["message"]: line["worker"] for line in console.records if line["logger"] == log.name}
    assert seen == {"1": 1, "2": 2, "3": 3, "4": 4}


@pytest.mark.torch
def test_tensors_become_numbers_or_descriptions():
    import torch

    scalars = [
        torch.tensor(0.5, requires_grad=True),
        torch.tensor([3]),
        torch.tensor(float("nan")).bfloat16(),
    ]
    line = formatted(scalars=scalars, big=torch.zeros(2, 3), meta=torch.empty((), device="meta"))
    assert line["scalars"] == [0.5, 3, "NaN"]
    assert line["big"] == "<Tensor shape=(2, 3) dtype=torch.float32>"
    assert line["meta"] == "<Tensor shape=() dtype=torch.float32 on meta>"


def test_ecs_has_no_text_where_elasticsearch_wants_an_object_and_the_commands_undo_that(make_console, log):
    log.addHandler(console := make_console(preset="ecs"))
    log.error("stuck", extra={"event": "StepEnd", "group": "0-3", "host": {"name": "a"}})
    [line] = console.records
    assert (line["extra_event"], line["extra_group"], line["host"]) == ("StepEnd", "0-3", {"name": "a"})
    assert not {"event", "group"} & set(line)
    Path("out.jsonl").write_text(console.stream.getvalue())
    assert merged("out.jsonl")[0]["fields"] == {"event": "StepEnd", "group": "0-3", "host": {"name": "a"}}


def test_asctime_under_the_name_timestamp_adds_no_second_field(make_console, log):
    log.addHandler(console := make_console(fmt=["asctime", "message"], rename_fields={"asctime": "timestamp"}))
    log.error("hello")
    assert list(console.records[0]) == jobs.STAMPS


def test_field_with_the_name_of_our_private_attribute_does_no_harm():
    made = logging.makeLogRecord({"msg": "hello", "_rankfilter": {}})
    assert jobs.strict(JsonFormatter().format(made))["message"] == "hello"
