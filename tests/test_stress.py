"""The whole under strain: a small run of the stress benchmark, and seeded fuzzing of what reads users' files."""

import copy
import json
import logging
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import rankfilter

import jobs
from logs import command

SAMPLES = jobs.ROOT / "tests/samples"
ODD = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        3,
        2**62,
        10**30,
        1.5,
        1e308,
        "",
        "x",
        "0-9999999",
        "\0",
        "{",
        "%(",
        "ext://x",
        [],
        [[]],
        [1],
        {},
        {"a": 1},
    ]
)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_record_is_in_a_file_or_counted_and_nothing_hangs():
    assert "counted as lost" in jobs.run(sys.executable, jobs.ROOT / "benchmarks/stress.py", 64_000).stdout


def places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(item, (*path, key))


def damaged(original):
    """`original`, with a few of its values, however deep, replaced or taken out."""

    def apply(changes):
        result = copy.deepcopy(original)
        for (*parents, key), value in sorted(dict(changes).items(), key=lambda change: -len(change[0])):
            holder = result
            for parent in parents:
                holder = holder[parent]
            if value is not ...:
                holder[key] = copy.deepcopy(value)
            elif isinstance(holder, dict):
                del holder[key]
        return result

    changes = st.tuples(st.sampled_from(list(places(original))), ODD | st.just(...))
    return st.lists(changes, min_size=1, max_size=3).map(apply)


RECORDS = [record for path in sorted(SAMPLES.glob("*.jsonl")) for record in jobs.read(path, notes=True)]


@settings(max_examples=30)
@given(damaged(RECORDS))
@pytest.mark.slow
def test_no_damage_to_a_jobs_files_crashes_a_command(records):
    Path("job.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    for arguments in (["merge"], ["merge", "--json"], ["report", "-o", "job.html"]):
        command(*arguments, "job.jsonl")
    for name in ("why", "check", "comms"):
        out, err = command(name, "--json", "job.jsonl", status=None)
        assert "no timings" in err or "rule_failed" not in str(jobs.strict(out))


CONFIG = yaml.safe_load(jobs.EXAMPLE_CONFIG.read_text()) | {"capture": False, "loggers": {"test": {"level": "INFO"}}}
CONFIG["filters"]["rank"] |= {"ranks": "0-1", "roles": {"a": 0}, "loggers": {"a": "INFO"}, "backlog": 1, "per": "job"}
CONFIG["formatters"]["json"] |= {
    "preset": "ecs",
    "max_line_bytes": 900,
    "rename_fields": {"a": "b"},
    "format": "%(name)s",
}
TEXT = yaml.safe_dump(CONFIG).encode()
CUT = st.tuples(
    st.integers(0, len(TEXT)), st.integers(0, 9), st.binary(max_size=3) | st.sampled_from([b"\t", b"*a", b"!x "])
)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=120)
@given(
    damaged(CONFIG).map(lambda c: json.dumps(c).encode()) | CUT.map(lambda c: TEXT[: c[0]] + c[2] + TEXT[c[0] + c[1] :])
)
def test_damaged_config_works_or_is_refused_by_its_name(data):
    Path("config.yaml").write_bytes(data)
    command("doctor", "config.yaml", status=None)
    try:
        rankfilter.configure("config.yaml")
    except ValueError as error:
        assert str(error).startswith("config.yaml")
    else:
        logging.getLogger("test").error("still works")
    finally:
        logging.root.filters.clear(), logging.root.handlers.clear()
