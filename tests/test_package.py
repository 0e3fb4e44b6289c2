import ast
import re
import textwrap
from pathlib import Path

import docutils.core
import pytest

import rankfilter
from rankfilter.cli.main import COMMANDS

import jobs

README = (jobs.ROOT / "README.rst").read_text(encoding="utf-8")
PAGES = [jobs.ROOT / "README.rst", *sorted((jobs.ROOT / "docs").glob("*.rst"))]


def test_import_has_no_effects_and_the_filter_loads_nothing_heavy():
    jobs.python("""
        import logging, os, sys
        before = dict(vars(logging.Logger)), type(os.environ), dict(os.environ)
        import rankfilter
        assert [name for name in sys.modules if name.startswith("rankfilter")] == ["rankfilter"]
        from rankfilter import RankFilter
        assert not {"torch", "numpy", "yaml", "rich", "orjson", "pythonjsonlogger"} & set(sys.modules)
        from rankfilter import *
        assert (dict(vars(logging.Logger)), type(os.environ), dict(os.environ)) == before
        configure(log_dir="logs")
        logging.error("hello")
        assert not {"torch", "numpy", "yaml", "rich"} & set(sys.modules)
    """)


def test_public_names_are_those_that_were_promised():
    """Add to these; never take one away. docs/compatibility.rst has the promise."""
    assert set(rankfilter.__all__) == {
        *("whoami", "set_identity", "Identity", "RankFilter", "JsonFormatter", "TextFormatter", "ConsoleHandler"),
        *("RankFileHandler", "context", "configure", "capture", "log_errors", "is_primary", "primary_only"),
        *("tracker", "run_once", "PrimaryFailed", "comms", "events", "reset", "load", "Launch"),
    }
    assert set(rankfilter.comms.__all__) == {"profile", "Profiler"}
    assert set(rankfilter.events.__all__) == {
        *("emit", "read", "checksum", "Event", "StepEnd", "WeightChecksum", "UnknownEvent", "Entry", "Analyzer"),
        *("RULES", "Finding", "CheckFailed"),
    }
    assert (
        *("run", "doctor", "merge", "why", "launches", "diff", "status", "stacks", "ship", "comms", "check", "report"),
        "skill",
    ) == COMMANDS
    assert all(
        getattr(part, name) for part in (rankfilter, rankfilter.comms, rankfilter.events) for name in part.__all__
    )


def check_layers(package, rows):
    """Each row of parts of the package may import only from the rows below it."""
    layers = {name: -place for place, row in enumerate(rows) for name in row.split()}
    folder, seen = jobs.ROOT / package.replace(".", "/"), set()
    for path in folder.rglob("*.py"):
        if (own := path.relative_to(folder).parts[0].removesuffix(".py")) in ("__init__", "__main__"):
            continue
        seen.add(own)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = prefix + alias.name
                assert name.split(".")[0] != "torch", path
                part = name.removeprefix(f"{package}.").split(".")[0]
                if name.startswith(f"{package}.") and part != own:  # A config names classes by their public names.
                    assert layers.get(part, 1) < layers[own], f"{path} imports {name}"
    assert seen == layers.keys()


def test_imports_point_down_and_none_is_of_torch():
    rows = ["cli", "startup", "primary comms events", "write read", "process", "identity signs", "frames schema"]
    check_layers("rankfilter", rows)


def test_imports_point_down_within_the_reading_side():
    rows = ["ship status diff", "why merge comms", "launches", "evidence", "parse", "input values", "progress"]
    check_layers("rankfilter.read", [*rows, "record align bars"])


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    assert re.search(rf"examples?:\n.*rankfilter {name} ", jobs.run(*jobs.RANKFILTER, name, "--help").stdout)


def test_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Rankfilter'"):
        _ = rankfilter.Rankfilter


@pytest.mark.parametrize(("rank", "shown"), [(0, ["info", "error"]), (1, ["error"])])
def test_yaml_in_the_readme_works(rank, shown):
    text = textwrap.dedent(re.search(r"code:: yaml\n\n((?: +.*\n)+)", README)[1])
    assert text == jobs.EXAMPLE_CONFIG.read_text()
    Path("logging.yaml").write_text(text)
    set_up = textwrap.dedent(re.search(r"code:: python\n\n((?: +.*\n)+)", README)[1])
    say = "logging.getLogger('job').info('info'), logging.getLogger('job').error('error')"
    result = jobs.python(set_up, say, env={"RANK": rank})
    assert jobs.messages(result.stderr) == shown
    assert jobs.messages(jobs.read(f"logs/default-{rank}.jsonl")) == ["info", "error"]


@pytest.mark.parametrize(
    "page", [*PAGES, jobs.ROOT / "CONTRIBUTING.rst", jobs.ROOT / "CHANGELOG.rst"], ids=lambda page: page.name
)
def test_page_is_valid_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    plain = re.sub(r"(?m)^\.\. (auto\w+|toctree|py:data)::", "..", text)  # Only Sphinx knows these directives.
    docutils.core.publish_doctree(plain, settings_overrides={"halt_level": 2, "syntax_highlight": "none"})
    for target in re.findall(r"<([\w./-]+\.(?:rst|py|yaml|png|sbatch))>`_", text):
        assert (page.parent / target).exists()
    if page.parent.name == "docs":
        assert f"docs/{page.name}" in README
        assert page.name == "index.rst" or f"<{page.name}>" in page.with_name("index.rst").read_text(encoding="utf-8")
    if page.name == "api.rst":
        parts = (rankfilter, rankfilter.comms, rankfilter.events)
        public = {f"{part.__name__}.{name}" for part in parts for name in part.__all__}
        assert set(re.findall(r":: (rankfilter[\w.]+)", text)) == public - {"rankfilter.comms", "rankfilter.events"}
