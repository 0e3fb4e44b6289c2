import json
import logging
import os
import pty
from pathlib import Path

import pytest
import yaml

from rankfilter import configure

import jobs

GOOD = jobs.EXAMPLE_CONFIG.read_text()
START = "import logging, rankfilter, sys\nlog = logging.getLogger('job')"
SAY = "log.debug('debug'), log.info('info'), log.error('error')"
FILTER = "{(): rankfilter.RankFilter}"


def with_filter(options):
    return GOOD.replace(FILTER, f"\n    (): rankfilter.RankFilter\n    {options}")


@pytest.mark.parametrize(("rank", "shown"), [(0, ["info", "error"]), (1, ["error"])])
def test_default_is_a_filtered_json_console_with_a_backlog(rank, shown):
    result = jobs.python(START, "rankfilter.configure()", SAY, env={"RANK": rank})
    found = jobs.records(result.stderr)
    assert jobs.messages(found) == shown
    assert len(found[-1].get("backlog", [])) == rank
    assert os.listdir() == ["script.py"]


def test_default_is_text_on_a_terminal():
    reader, terminal = pty.openpty()
    jobs.python(START, "rankfilter.configure()", "log.info('hello')", stderr=terminal, env={"RANK": 0})
    assert os.read(reader, 1000).endswith(b" [default 0] INFO job: hello\r\n")
    os.close(reader), os.close(terminal)


def test_arguments_apply_and_variables_beat_them():
    call = "rankfilter.configure(level='debug', log_dir='a{b}', format='text', role='actor')"
    result = jobs.python(START, call, SAY, env={"RANK": 0})
    assert "[actor 0] DEBUG job: debug" in result.stderr
    assert jobs.messages(jobs.read("a{b}/actor-0.jsonl")) == ["debug", "info", "error"]
    variables = {"RANKFILTER_LOG_DIR": "c", "RANKFILTER_ROLE": "critic", "RANKFILTER_RANKS": "all", "RANK": 1}
    result = jobs.python(START, call, SAY, env=variables)
    assert "[critic 1] DEBUG" in result.stderr
    assert (jobs.rank_files("a{b}"), jobs.rank_files("c")) == (["actor-0.jsonl"], ["critic-1.jsonl"])


@pytest.mark.parametrize("handlers", ["[console, file]", "[console]"])
def test_level_and_log_dir_apply_to_a_config_too(handlers):
    lines = GOOD.replace("[console, file]", handlers).splitlines()
    Path("c.yaml").write_text("\n".join(line for line in lines if "file" in handlers or "file:" not in line))
    jobs.python(START, "rankfilter.configure('c.yaml', level=10, log_dir='moved')", SAY, env={"RANK": 1})
    assert jobs.messages(jobs.read("moved/default-1.jsonl")) == ["debug", "info", "error"]
    assert not Path("logs").exists()


@pytest.mark.parametrize("reference", ["cfg://_file", "ext://__main__.FILE"])
def test_log_dir_moves_a_file_whose_name_is_a_reference(reference):
    name = '"logs/{role}-{rank}.jsonl"'
    Path("c.yaml").write_text(GOOD.replace(name, repr(reference)) + f"_file: {name}")
    jobs.python(START, f"FILE = {name}", "rankfilter.configure('c.yaml', log_dir='moved')", SAY, env={"RANK": 1})
    assert [file for file in os.listdir("moved") if not file.endswith(".stacks")] == ["default-1.jsonl"]


@pytest.mark.parametrize("second", ["log_dir='logs'", "'c.yaml'"])
@pytest.mark.parametrize("first", ["log_dir='logs'", "'c.yaml'"])
def test_calling_it_twice_doubles_nothing(first, second):
    Path("c.yaml").write_text(GOOD)
    calls = f"rankfilter.configure({first}), rankfilter.configure({second})"
    result = jobs.python(START, calls, SAY, "assert len(logging.root.filters) == 1", env={"RANK": 0})
    assert jobs.messages(result.stderr) == ["info", "error"]
    in_file = jobs.messages(jobs.read("logs/default-0.jsonl", notes=True))
    assert in_file == ["rank started", "info", "error", "rank ended"]


def test_root_written_as_the_empty_name_keeps_its_console():
    Path("c.yaml").write_text(GOOD.replace("root: ", 'loggers:\n  "": '))
    result = jobs.python(START, "rankfilter.configure('c.yaml', level='debug', log_dir='out')", SAY, env={"RANK": 0})
    assert jobs.messages(result.stderr) == jobs.messages(jobs.read("out/default-0.jsonl")) == ["debug", "info", "error"]


def test_configs_own_handlers_get_what_they_get_under_dict_config():
    handlers = "  out: {class: logging.StreamHandler, stream: 'ext://sys.stdout'}\n"
    handlers += "  own: {class: logging.FileHandler, filename: own}"
    text = GOOD.replace("formatter: json}", f"formatter: json, level: ERROR}}\n{handlers}")
    Path("c.yaml").write_text(text.replace("file]", "file, out, own]") + "loggers: {job: {level: DEBUG}}")
    result = jobs.python(START, "rankfilter.configure('c.yaml')", SAY, env={"RANK": 0})
    assert (jobs.messages(result.stderr), result.stdout) == (["error"], "debug\ninfo\nerror\n")


def test_console_handler_on_another_stream_does_not_displace_the_default():
    add = "logging.root.addHandler(rankfilter.ConsoleHandler(open('own', 'w')))"
    assert jobs.messages(jobs.python(START, "rankfilter.configure()", add, SAY).stderr) == ["info", "error"]
    assert Path("own").read_text() == "info\nerror\n"


def test_removing_the_filter_takes_the_default_handlers_with_it():
    result = jobs.python(START, "rankfilter.configure(log_dir='logs'), logging.root.filters.clear()", SAY)
    assert (result.stderr, jobs.rank_files()) == ("error\n", [])


CASUAL = with_filter('ranks: "0, 3"').replace("INFO", "info").split("\n", 2)[2]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.yaml", CASUAL.encode()),
        ("comment.yaml", ("# note:\xa0text\n" + CASUAL).encode()),
        ("bom.yaml", CASUAL.encode("utf-8-sig")),
        ("utf16.yaml", CASUAL.replace("\n", "\r\n").encode("utf-16")),
        ("utf16be.yaml", CASUAL.encode("utf-16-be")),
        ("octal.yaml", CASUAL.replace('"0, 3"', "003").encode()),
        ("bare.yaml", CASUAL.replace("[rank]", "rank").encode()),
        ("alias.yaml", ("x-level: &level info\n" + CASUAL.replace("level: info", "level: *level")).encode()),
        ("format.yaml", CASUAL.replace("JsonFormatter", "JsonFormatter, format: '%(lineno)s'").encode()),
        ("tabs.json", json.dumps(yaml.safe_load(CASUAL), indent="\t").encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_config_as_people_write_it_works(name, data):
    Path(name).write_bytes(data)
    result = jobs.python(START, f"rankfilter.configure({name!r})", SAY, env={"RANK": 3})
    assert jobs.messages(result.stderr) == ["info", "error"]


def test_dict_is_not_changed_and_others_handlers_stay_open():
    jobs.python(
        START,
        f"""
        import copy
        log.addHandler(logging.FileHandler("own.log", "w"))
        config = {yaml.safe_load(CASUAL)!r}
        before = copy.deepcopy(config)
        rankfilter.configure(config)
        assert config == before
        log.info("still open")
        """,
    )
    assert Path("own.log").read_text() == "still open\n"


BOMB = "x-0: &a0 [1, 1]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MERGES = "x-0: &a0 {a: 1}\n" + "".join(f"x-{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))
FAULTS = [
    (GOOD.replace("  rank:", "\trank:"), "line 4: YAML allows no tabs here; indent with spaces"),
    (GOOD.replace("  rank:", "\xa0 rank:"), "line 4 has a special space"),
    (GOOD + "version: 1\n", "version: duplicate key, on lines 1 and 11"),
    (with_filter("ranks: 0\n    ranks: 1"), "filters.rank.ranks: duplicate key"),
    (
        GOOD.replace(FILTER, "{class: rankfilter.RankFilter}"),
        "filters.rank.class: .*write `\\(\\): rankfilter",
    ),
    (GOOD.replace(FILTER, "{ranks: 0}"), "filters.rank.\\(\\): it is missing"),
    (with_filter("backlogs: 5"), "filters.rank.backlogs: unknown option; did you mean 'backlog'"),
    (with_filter("ranks: no"), "filters.rank.ranks: cannot read False \\(YAML reads no.*'none'"),
    (with_filter("ranks: 8:16"), "filters.rank.ranks: cannot read '8:16'; .*a range like '0-3,8'"),
    (with_filter("quiet_level: critical"), "filters.rank.quiet_level: 'critical' would hide errors"),
    (GOOD.replace("RankFilter", "Rankfilter"), "filters.rank.\\(\\): .*did you mean 'rankfilter.RankFilter'"),
    (
        GOOD.replace("JsonFormatter", "JsonFormatter, static_field: {}"),
        "json.static_field: .*'static_fields'",
    ),
    (
        GOOD.replace("(): rankfilter.JsonFormatter", "class: rankfilter.JsonFormatter, preset: ecs"),
        "preset: .*drops",
    ),
    (GOOD.replace("formatter: json", "formatter: jsno"), "handlers.console.formatter: .*did you mean 'json'"),
    (GOOD.replace("formatter: json", "stream: stdout"), "handlers.console.stream: .*ext://sys.stdout"),
    (GOOD.replace("formatter: json", "all_ranks: true"), "console.all_ranks: .*write `.: {all_ranks: true}`"),
    (GOOD.replace("{rank}", "{rnak}"), "handlers.file.filename: .*the placeholders are {rank}"),
    (GOOD.replace("filename", "max_bytes: lots, filename"), "handlers.file.max_bytes: cannot read 'lots'"),
    (GOOD.replace("filename", "stall_after: 0, filename"), "handlers.file.stall_after: expected a number"),
    (GOOD.replace("filename", "file_name"), "handlers.file.file_name: .*did you mean 'filename'"),
    (
        GOOD.replace("rankfilter.RankFileHandler", "logging.FileHandler"),
        "filename: there is no folder 'logs'",
    ),
    (GOOD.replace('"', ""), "line 9: put a value that has {braces} in quotes"),
    (GOOD.replace("INFO", "LOUD"), "root.level: cannot read 'LOUD'"),
    (GOOD.replace("[console, file]", "[console, files]"), "root.handlers: .*did you mean 'file'"),
    (GOOD.replace("formatters:", "formaters:"), "formaters: unknown option; did you mean 'formatters'"),
    (GOOD.replace("false", "'false'"), "disable_existing_loggers: cannot read 'false'"),
    (GOOD + "loggers: {a: INFO}", "loggers.a: expected `name: value` lines"),
    (GOOD + "x-a: !!python/object/apply:os.getpid []", "line 11: not valid YAML"),
    (
        "handlers:\n a: {class: logging.handlers.TimedRotatingFileHandler, filename: a, when: x, delay: 1}",
        "'a'.*X",
    ),
    ("handlers: {a: {class: logging.handlers.RotatingFileHandler, filename: a, maxBytes: 1MB}}", "maxBytes: .*number"),
    ("root: {level: 'ext://logging.NOPE'}", "root.level: cannot read"),
    ("defaults: &d {level: INFO}", "defaults: unknown option.*must start with x-"),
    (GOOD.replace("RankFilter}", "RankFilter, ranks: 0,3}"), "filters.rank.3: .*'0,3' in quotes"),
    (f"```yaml\n{GOOD}```", "line 1: remove the ``` lines"),
    ("", "it is empty"),
    ("- a", "found a list"),
    ("# caf\xe9".encode("latin-1"), "line 1 is not valid UTF-8; save the file as UTF-8"),
    (GOOD + "#" * 1_000_000, "over 1 MB"),
    *((bomb, "unfolds to over") for bomb in (BOMB, MERGES, "a: &a [*a]", "[" * 100_000)),
]


@pytest.mark.parametrize(("text", "complaint"), FAULTS, ids=[complaint for _, complaint in FAULTS])
def test_fault_gets_one_message_with_file_key_and_fix_and_changes_nothing(text, complaint, log):
    log.addHandler(own := logging.FileHandler("own.log", "w"))
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    os.environ["RANK"] = "0"
    before = logging.root.handlers[:], logging.root.filters[:], logging.root.level
    with pytest.raises(ValueError, match=f"^c.yaml: .*{complaint}") as caught:
        configure("c.yaml", role="actor")
    assert "\n" not in str(caught.value)
    assert (logging.root.handlers, logging.root.filters, logging.root.level) == before
    log.error("still open")
    own.close()
    assert (sorted(os.listdir()), Path("own.log").read_text()) == (["c.yaml", "own.log"], "still open\n")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"source": "absent.yaml"}, "absent.yaml: cannot read it: No such file"),
        ({"source": 5}, "source: expected the path"),
        ({"level": "loud"}, "level: cannot read 'loud'"),
        ({"format": "xml"}, "format: cannot read 'xml'"),
        ({"source": {"version": 1}, "format": "text"}, "format: it is for the default console only"),
        ({"log_dir": ""}, "log_dir: expected a folder"),
        ({"role": 3}, "role: expected some text"),
    ],
)
def test_bad_argument_is_refused_by_name(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        configure(**arguments)
    assert logging.root.filters == []
