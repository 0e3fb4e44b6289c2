"""What `configure` or `run` set up outlasts the program's own set-up, which still gets what it asked for."""

from pathlib import Path

import pytest

import jobs

SAY = "log = logging.getLogger('job'); log.debug('debug'), log.info('info'), log.error('error')"
DICT_CONFIG = """logging.config.dictConfig({
    "version": 1,
    "formatters": {"short": {"format": "%(name)s: %(message)s"}},
    "handlers": {
        "console": {"class": "logging.StreamHandler", "level": "INFO", "formatter": "short", "stream": "ext://sys.stdout"},
        "file": {"class": "logging.FileHandler", "filename": "own.log"},
    },
    "root": {"level": "DEBUG", "handlers": ["console", "file"]},
})"""
ALL = ["debug", "info", "error"]


def job(way, code, rank):
    parts = ["import logging, logging.config, sys", code, SAY]
    if way.startswith("run"):
        flags = ["--config", jobs.EXAMPLE_CONFIG] if way == "run --config" else []
        return jobs.under_run(*parts, flags=flags, env={"RANK": rank})
    source = repr(str(jobs.EXAMPLE_CONFIG)) if way == "configure(file)" else "log_dir='logs'"
    return jobs.python(f"import rankfilter; rankfilter.configure({source})", *parts, env={"RANK": rank})


@pytest.mark.parametrize(
    "way", [jobs.exhaustive("configure()"), "configure(file)", "run", jobs.exhaustive("run --config")]
)
@pytest.mark.parametrize(
    ("code", "shown", "enabled", "own_file"),
    [
        ("logging.basicConfig(level='DEBUG')", ALL, ALL, None),
        ("logging.basicConfig(level='DEBUG', stream=sys.stdout, force=True)", ALL, ALL, None),
        ("logging.basicConfig(level='DEBUG', filename='own.log', format='%(message)s')", ALL[1:], ALL, ALL),
        ("logging.root.addHandler(logging.StreamHandler())", ALL[1:], ALL[1:], None),
        (DICT_CONFIG, ALL[1:], ALL, ALL),
        (jobs.SET_UP, ALL[1:], ALL[1:], None),
    ],
    ids=["basicConfig", "forced", "filename", "addHandler", "dictConfig", "ours again"],
)
@pytest.mark.slow
def test_rule_files_and_console_go_on(way, code, shown, enabled, own_file):
    for rank in (0, 1):
        Path("own.log").unlink(missing_ok=True)
        result = job(way, code, rank)
        console, other = (result.stdout, result.stderr) if "sys.stdout" in code else (result.stderr, result.stdout)
        assert other == ""
        assert jobs.messages(map(jobs.strict, console.splitlines())) == (["error"] if rank else shown)
        assert jobs.messages(jobs.read(f"logs/default-{rank}.jsonl", True)) == ["rank started", *enabled, "rank ended"]
        if own_file:
            assert Path("own.log").read_text().split() == (["error"] if rank else own_file)


def test_config_with_its_filter_on_a_handler_goes_on_too():
    text = jobs.EXAMPLE_CONFIG.read_text().replace("filters: [rank], ", "")
    Path("c.yaml").write_text(text.replace("formatter: json", "formatter: json, filters: [rank]"))
    code = "import logging; logging.basicConfig(force=True)"
    result = jobs.under_run(code, SAY, flags=["--config=c.yaml"], env={"RANK": 1})
    assert jobs.messages(map(jobs.strict, result.stderr.splitlines())) == ["error"]
    assert jobs.messages(jobs.read("logs/default-1.jsonl")) == ["info", "error"]


def test_configure_under_run_keeps_the_files_and_the_prints():
    code = "import logging, rankfilter; rankfilter.configure(); print('printed')"
    assert jobs.under_run(code, SAY, flags=["--prints"], env={"RANK": 1}).stdout == ""
    assert jobs.messages(jobs.read("logs/default-1.jsonl")) == ["printed", "info", "error"]


def test_stream_handler_with_its_own_emit_shows_its_own_line():
    code = """
        class Alert(logging.StreamHandler):
            def emit(self, record):
                print("sent", record.msg)
        logging.basicConfig(handlers=[Alert()])
    """
    result = job("run", code, 0)
    assert (result.stdout, result.stderr) == ("sent info\nsent error\n", "")
    assert jobs.messages(jobs.read("logs/default-0.jsonl")) == ["info", "error"]


def test_filter_adds_a_field_but_what_a_formatter_adds_for_its_layout_is_none():
    code = """
        class Layout(logging.Formatter):
            def format(self, record):
                record.colour = "red"
                return super().format(record)
        logging.basicConfig()
        logging.root.handlers[0].setFormatter(Layout("%(colour)s %(message)s"))
        logging.root.handlers[0].addFilter(lambda record: vars(record).setdefault("request", 7))
    """
    for record in [*jobs.records(job("run", code, 0).stderr), *jobs.read("logs/default-0.jsonl")]:
        assert list(record)[13:] == ["request"]


def test_rich_handler_counts_as_a_console():
    result = job("run", "import rich.logging; logging.basicConfig(handlers=[rich.logging.RichHandler()])", 0)
    assert (result.stderr, jobs.messages(result.stdout)) == ("", ["info", "error"])


HYDRA = """
    import logging, hydra

    @hydra.main(version_base=None)
    def main(config):
        logging.getLogger("job").info("info")
        raise KeyError("gone")

    main()
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_packaged_hydra_config_filters_and_logs_the_crash(rank):
    flags = ["hydra.searchpath=[pkg://rankfilter]", "hydra/job_logging=rankfilter", "hydra.run.dir=out"]
    result = jobs.run(jobs.RANKFILTER[0], jobs.script(HYDRA), *flags, status=1, env={"RANK": rank})
    expected = ["info", "uncaught KeyError: 'gone'"]
    assert (result.stdout, jobs.messages(result.stderr)) == ("", expected[rank:])
    assert result.stderr.count("Traceback") == 1
    printed = "Error executing job with overrides: []"
    assert jobs.messages(jobs.read(f"out/default-{rank}.jsonl")) == [expected[0], printed, expected[1]]
