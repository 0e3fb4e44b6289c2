"""Programs that know nothing of rankfilter mean the same under `rankfilter run`, on a shown rank and a quiet one.

To cover another logging set-up, put a program in programs/ and give it a row in TABLE.
"""

import json
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import jobs

PROGRAMS = Path(__file__).parent / "programs"
RUN = [*jobs.RANKFILTER, "run", "--"]
# Programs read it from a variable, so that no traceback quotes it. Its name doesn't say that it is a secret.
TOKEN = "hunter2x9f3a"


@dataclass(frozen=True)
class Line:
    """A piece of a log line. The rest of the line may be in the program's format or in ours."""

    text: str
    error: bool = False  # ERROR or above, so a quiet rank says it too.
    stream: str | None = None  # Where it differs from the program's.
    shown: int = 1  # How often the console has it.
    logged: int = 1  # How often the rank's file has it.


LOADING, DISK_FULL = Line("loading the data"), Line("the disk is full", error=True)
MASKED = Line("signed in with ***"), Line("the server refused ***", error=True)
MASKED_TRACEBACK = Line("the upload failed", error=True), Line("ConnectionError: no access for ***", error=True)


@dataclass(frozen=True)
class Program:
    """What a program does by itself."""

    name: str
    lines: tuple[Line, ...] = (LOADING, DISK_FULL)
    stream: str = "stderr"
    has_console: bool = True  # If it has none, ours shows the lines on stderr.
    printed: tuple[str, ...] = ("done",)  # The rest of stdout.
    status: int = 0
    shared_files: tuple[str, ...] = ()
    file_per_rank: str | None = None
    arguments: tuple[str, ...] = ()  # For Python, in place of the file in programs/.
    marks: tuple[pytest.MarkDecorator, ...] = ()


PIP_FIELDS = "Name: Version: Summary: Home-page: Author: Author-email: License Location: Requires: Required-by:"
ODD_BATCH = Line("the batch size 3 is odd")
TABLE = [
    # What is masked stays masked.
    Program("mask_filter", MASKED),
    Program("mask_formatter", MASKED + MASKED_TRACEBACK),
    Program("mask_format_exception", MASKED_TRACEBACK),
    Program("mask_exc_text", MASKED_TRACEBACK),
    Program("mask_record_factory", MASKED + MASKED_TRACEBACK),
    Program("mask_record_class", MASKED),
    Program("mask_str_subclass", MASKED),
    Program("mask_handler_format", MASKED + MASKED_TRACEBACK),
    Program("mask_handler_emit", MASKED + MASKED_TRACEBACK),
    Program("mask_stream", MASKED + MASKED_TRACEBACK),
    Program("mask_file_handler", MASKED, has_console=False, shared_files=("train.log",)),
    Program("mask_behind_queue", MASKED),
    Program("mask_excepthook", (Line("crashed: no access for ***", error=True),), printed=(), status=1),
    Program("mask_json_field"),
    Program("mask_structlog", MASKED),
    Program("mask_loguru_patcher", MASKED),
    Program("mask_loguru_format", MASKED),
    Program("mask_uvicorn", (Line("GET /status?code=***", stream="stdout"), DISK_FULL)),
    # What ends the program still does, on any rank.
    Program("absl_fatal", printed=(), status=-signal.SIGABRT),
    Program("exit_handler", printed=(), status=3),
    Program("extra_name", (Line("Attempt to overwrite 'name'", error=True),), printed=(), status=1),
    Program(
        "warning_and_crash",
        (LOADING, DISK_FULL, ODD_BATCH, Line("RuntimeError: cannot halve 3", error=True)),
        printed=(),
        status=1,
        shared_files=("train.log",),
    ),
    # A line stays on its stream, and comes as often as it did.
    Program("to_stdout", stream="stdout", printed=("started", "halfway", "done")),
    Program("split_streams", (Line("loading the data", stream="stdout"), DISK_FULL)),
    Program(
        "pip_show",
        tuple(map(Line, PIP_FIELDS.split())),
        stream="stdout",
        printed=(),
        arguments=("-m", "pip", "--disable-pip-version-check", "show", "pip"),
    ),
    Program("queue_listener"),
    Program("memory_handler", stream="stdout"),
    Program(
        "repeat_filter",
        (Line("loading the data", shown=2, logged=5), Line("the disk is full", error=True, shown=2, logged=5)),
        printed=("errors seen: 5",),
    ),
    Program("captured_warnings", (ODD_BATCH, DISK_FULL), stream="stdout", shared_files=("train.log",)),
    Program(
        "file_config",
        (
            Line("reading the config", stream="stderr"),
            Line("this logger is disabled", error=True, shown=0, logged=0),
            LOADING,
            DISK_FULL,
        ),
        stream="stdout",
        shared_files=("train.log",),
    ),
    # The program's own files.
    Program("file_per_rank", has_console=False, file_per_rank="log.rank{rank}.txt"),
    Program("shared_file", has_console=False, shared_files=("resnet18-v1.log",)),
    Program("json_file", shared_files=("train.json",)),
    Program(
        "closed_descriptors",
        (Line("reading the config"), LOADING, DISK_FULL),
        shared_files=tuple(f"shard-{letter}.txt" for letter in "abcdefgh"),
    ),
    # The program's own tests see a quiet rank's records.
    Program("assert_logs", (), printed=("INFO:train:loading the data, ERROR:train:the disk is full",)),
    Program("pytest_caplog", (), printed=("loading the data, the disk is full",)),
    # Other libraries' loggers, handlers and formatters.
    Program(
        "structlog_formatter",
        (LOADING, DISK_FULL, Line("the step failed", error=True), Line("ValueError: invalid literal", error=True)),
    ),
    Program("mmengine_logger", stream="stdout", shared_files=("train.log",), marks=(pytest.mark.torch,)),
    Program("otel_handler", shared_files=("exported.txt",)),
    Program("tqdm_redirect", (Line("loading the data", shown=2, logged=2), DISK_FULL), stream="stdout"),
    Program("rich_handler", stream="stdout"),
    Program("click_handler"),
    Program("colorlog_formatter", shared_files=("train.log",)),
    Program(
        "coloredlogs_install", (Line("reading the config", shown=0), LOADING, DISK_FULL), shared_files=("train.log",)
    ),
    Program("loguru_stdout", stream="stdout"),
    Program("werkzeug_server", (Line("GET /status"), DISK_FULL), printed=("fine",)),
]
# The default run tries every program on a quiet rank, and these on a shown one too.
ONE_OF_EACH_KIND = [
    *("mask_filter", "mask_formatter", "mask_stream", "warning_and_crash", "split_streams", "queue_listener"),
    *("json_file", "assert_logs", "structlog_formatter", "loguru_stdout"),
]


@dataclass(frozen=True)
class Outcome:
    status: int
    consoles: dict[str, str]
    own_files: dict[str, str]
    our_files: dict[str, str]

    def shown(self, text):
        """How many lines of each stream have the text."""
        return {stream: count(text, output) for stream, output in self.consoles.items()}

    def printed(self, program):
        return tuple(without(program.lines, self.consoles["stdout"]).splitlines())

    def places_with(self, text):
        everything = self.consoles | self.own_files | self.our_files
        return {place: content for place, content in everything.items() if text in content}


def outcome(program, rank, *, under_run):
    folder = Path("with" if under_run else "without")
    folder.mkdir()
    command = [*(RUN if under_run else []), sys.executable, *(program.arguments or [PROGRAMS / f"{program.name}.py"])]
    result = jobs.run(*command, cwd=folder, status=None, env={"RANK": rank, "WORLD_SIZE": 2, "ACCESS_CODE": TOKEN})
    files = {str(path.relative_to(folder)): path.read_bytes().decode() for path in folder.rglob("*") if path.is_file()}
    return Outcome(
        status=result.returncode,
        consoles={"stdout": result.stdout, "stderr": result.stderr},
        own_files={name: text for name, text in files.items() if not name.startswith("logs/")},
        our_files={name: text for name, text in files.items() if name.startswith("logs/")},
    )


def count(text, output):
    """How many lines have the text. In our records, it must be in the message or the traceback."""
    found = 0
    for line in output.splitlines():
        if line.startswith('{"timestamp"'):
            record = jobs.strict(line)
            # The note on how a rank ended only quotes its crash.
            line = "" if "lifecycle" in record else f"{record['message']} {record.get('exc_info')}"
        found += text in line
    return found


def without(lines, output):
    return "".join(row for row in output.splitlines(keepends=True) if not any(line.text in row for line in lines))


def on(stream, times):
    return {"stdout": 0, "stderr": 0, stream: times}


def check_row(program, rank, plain):
    """The program alone does what its row says, so that no comparison is between two empty things."""
    assert plain.status == program.status, plain.consoles["stderr"]
    assert plain.printed(program) == program.printed
    assert not plain.places_with(TOKEN)
    own_file = [program.file_per_rank.format(rank=rank)] if program.file_per_rank else []
    assert plain.own_files.keys() == {*program.shared_files, *own_file}
    assert all(plain.own_files.values())
    if program.name.startswith("mask_"):
        assert plain.places_with("***")
    for line in program.lines:
        shown = line.shown if program.has_console else 0
        assert plain.shown(line.text) == on(line.stream or program.stream, shown), line.text
        assert bool(plain.places_with(line.text)) == bool(line.logged), line.text


def cases():
    for program in TABLE:
        marks = program.marks if program.name in ONE_OF_EACH_KIND else (*program.marks, pytest.mark.exhaustive)
        yield pytest.param(program, 0, id=f"{program.name}-shown", marks=marks)
        yield pytest.param(program, 1, id=f"{program.name}-quiet", marks=program.marks)


@pytest.mark.parametrize(("program", "rank"), list(cases()))
@pytest.mark.slow
def test_program_keeps_its_meaning(program, rank):
    plain = outcome(program, rank, under_run=False)
    check_row(program, rank, plain)
    ours = outcome(program, rank, under_run=True)
    print(*ours.consoles.values(), sep="\n")  # For the report of a failure.
    dropped = [line for line in program.lines if rank == 1 and not line.error]

    assert ours.status == plain.status
    assert not ours.places_with(TOKEN)
    assert not ours.places_with("--- Logging error ---")
    for line in program.lines:
        shown = 0 if line in dropped else line.shown
        assert ours.shown(line.text) == on(line.stream or program.stream, shown), line.text
        assert count(line.text, ours.our_files[f"logs/default-{rank}.jsonl"]) == line.logged, line.text
    assert ours.printed(program) == plain.printed(program)
    filtered = {name: without(dropped, plain.own_files[name]) for name in program.shared_files}
    assert ours.own_files == plain.own_files | filtered


@pytest.mark.parametrize("name", ["mask_filter", "mask_formatter"])
def test_backlog_has_the_masked_line(name):
    ours = outcome(Program(name), 1, under_run=True)
    [remembered] = next(r["backlog"] for r in jobs.records(ours.our_files["logs/default-1.jsonl"]) if "backlog" in r)
    assert "signed in with ***" in remembered["message"]


def test_log_lines_keep_their_place_among_printed_lines():
    lines = outcome(Program("to_stdout"), 0, under_run=True).consoles["stdout"].splitlines()
    assert lines[::2] == ["started", "halfway", "done"]


@pytest.mark.parametrize("rank", [0, 1], ids=["shown", "quiet"])
def test_another_librarys_handler_gets_the_rank_and_only_plain_values(rank):
    program = Program("otel_handler", arguments=(PROGRAMS / "otel_handler.py", "--attributes"))
    exported = json.loads(outcome(program, rank, under_run=True).consoles["stdout"])
    assert exported[-1]["step"] == 7
    for attributes in exported:
        assert attributes.get("rank") == rank
        assert not [name for name in attributes if name.startswith("_")]
        assert not [value for value in attributes.values() if isinstance(value, list | dict)]


def test_every_program_has_a_row_and_none_mentions_rankfilter():
    sources = {path.stem: path.read_text(encoding="utf-8") for path in PROGRAMS.glob("*.py")}
    assert sources.keys() == {program.name for program in TABLE if not program.arguments}
    assert not [name for name, source in sources.items() if "rankfilter" in source.lower()]
