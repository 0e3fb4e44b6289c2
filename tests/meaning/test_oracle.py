"""Generated logging set-ups mean the same with rankfilter as without it, on a shown rank and on a quiet one."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import jobs

LEVELS = [logging.INFO, logging.WARNING, logging.ERROR]
FILTERS = ["mask", "copy", "shorten", "mask the field", "hide the traceback", "count", "once", "odd"]
FORMATTERS = ["standard", "nothing", "mask", "shorten", "round", "colour", "mask the traceback", "json", "count"]
FORMATTERS += ["one line"]
HANDLERS = st.fixed_dictionaries(
    {
        "to": st.sampled_from(["stderr", "stdout", "shared file", "own file"]),
        "writer": st.sampled_from(["standard", "standard", "standard", "own emit", "wrapped stream"]),
        "level": st.sampled_from(LEVELS),
        "filters": st.lists(st.sampled_from(FILTERS), max_size=2),
        "formatter": st.sampled_from(FORMATTERS),
        "behind a queue": st.booleans(),
        "on root": st.booleans(),
    }
)


@st.composite
def plans(draw):
    calls = []
    for number in range(draw(st.integers(1, 4))):
        message, field, error = (draw(st.sampled_from(["nothing", f"zq{number}{part}x9f3a"])) for part in "mft")
        fields = {"call": number, "topic": draw(st.integers(0, 1)), "lr": 0.00031, "place": f"/data/{field}"}
        calls.append(
            {
                "level": draw(st.sampled_from(LEVELS)),
                "message": f"call-{number} with {message} at lr 0.00031",
                "error": draw(st.sampled_from(["", f"no access for {error}"])),
                "fields": fields,
            }
        )
    return {
        "way": draw(st.sampled_from(["dictConfig", "configure first", "configure last"])),
        "handlers": draw(st.lists(HANDLERS, min_size=1, max_size=3)),
        "propagates": draw(st.booleans()),
        "calls": calls,
    }


@dataclass
class Outcome:
    filters: dict
    masked: set
    consoles: dict
    own_files: dict
    our_file: str


@pytest.fixture(scope="module")
def run():
    with jobs.started(sys.executable, Path(__file__).with_name("generated.py"), stdin=subprocess.PIPE) as server:

        def run(plan, **changes):
            with tempfile.TemporaryDirectory(prefix="oracle") as folder:
                server.stdin.write(json.dumps({**plan, **changes, "folder": folder}).encode() + b"\n")
                server.stdin.flush()
                status = server.stdout.readline()
                files = {path.name: path.read_text() for path in Path(folder).rglob("*") if path.is_file()}
            note(json.dumps({**changes, **files}, indent=1))
            assert status == b"0\n"
            seen = json.loads(files["seen.json"])
            return Outcome(
                filters=seen["filters"],
                masked=set(seen["masked"]),
                consoles={name: files[name] for name in ("stdout", "stderr")},
                own_files={name: text for name, text in files.items() if name.startswith("side")},
                our_file=files.get(f"default-{changes['rank']}.jsonl", ""),
            )

        yield run


def only_errors(text):
    """Of a file's records, which may have several lines each."""
    records = re.split(r'(?m)^(?=(?:\x1b\[31m)?(?:INFO|WARNING|ERROR)\||\{"levelname)', text)
    return "".join(record for record in records if "ERROR" in record[:25])


def without_counts(text):
    """A formatter that counts its lines doesn't count those that a quiet rank drops."""
    return re.sub(r" \(\d+\)", "", text)


def check_own_files(plain, ours, rank):
    assert ours.own_files.keys() == plain.own_files.keys()
    for name, text in plain.own_files.items():
        if rank == 0 or "rank" in name:
            assert ours.own_files[name] == text
        else:
            assert without_counts(ours.own_files[name]) in (without_counts(only_errors(text)), without_counts(text))


def check_consoles(plan, plain, ours, rank):
    for number, call in enumerate(plan["calls"]):
        for stream, text in plain.consoles.items():
            shown = re.sub(r'"backlog":\[.*?\]', "", ours.consoles[stream]).count(f"call-{number}")
            if rank == 1 and call["level"] < logging.ERROR:
                assert shown == 0
            elif f"call-{number}" in text:
                assert 1 <= shown <= text.count(f"call-{number}")


def masks_messages(handler):
    return handler["writer"] != "standard" or bool({"mask", "copy"} & {handler["formatter"], *handler["filters"]})


def check_secrets(plan, plain, ours):
    """What it has masked is hidden. So is a record that it showed nowhere, unless the config asks for its level."""
    reached = [handler for handler in plan["handlers"] if plan["propagates"] or not handler["on root"]]
    if plan["way"] != "dictConfig" and any(map(masks_messages, reached)):
        everything = "".join([*plain.consoles.values(), *plain.own_files.values()])
        for number in range(len(plan["calls"])):
            assert f"call-{number}" in everything or f"zq{number}m" not in f"{ours.our_file}{ours.consoles}"
    for secret in plain.masked:
        for stream, text in ours.consoles.items():
            assert secret not in text or secret in plain.consoles[stream]
        assert secret not in ours.our_file


def check_our_file(plan, ours):
    """It has each error once. Numbers stay, and a text is whole or marked."""
    records = [record for record in jobs.records(ours.our_file) if "lifecycle" not in record]
    for number, call in enumerate(plan["calls"]):
        found = [record for record in records if record["call"] == number]
        is_asked_for = call["level"] == logging.ERROR or plan["way"] == "dictConfig"
        assert len(found) == 1 or not (found or is_asked_for)
        for record in found:
            withheld, as_shown = record.get("withheld", ()), record.get("as_shown")
            assert record["lr"] == 0.00031
            assert record["message"] == call["message"] or as_shown or "message" in withheld
            assert record.get("place") == call["fields"]["place"] or as_shown or "place" in withheld
            assert record.get("exc_message", "") == call["error"] or as_shown or "exc_message" in withheld


@settings(max_examples=int(os.environ.get("ORACLE_EXAMPLES", 60)))
@given(plan=plans())
@pytest.mark.parametrize("rank", [0, 1], ids=["shown", "quiet"])
def test_set_up_means_the_same_with_rankfilter(run, rank, plan):
    plain, ours = run(plan, rank=rank, way=None), run(plan, rank=rank)
    assert ours.filters == plain.filters
    assert "Logging error" not in ours.consoles["stderr"]
    check_own_files(plain, ours, rank)
    check_consoles(plan, plain, ours, rank)
    check_secrets(plan, plain, ours)
    check_our_file(plan, ours)
