import re
import textwrap
from pathlib import Path

import docutils.core
import pytest

import rankfilter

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
        assert not {"torch", "numpy", "yaml", "rich", "orjson"} & set(sys.modules)
    """)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_is_valid_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    docutils.core.publish_doctree(text, settings_overrides={"halt_level": 2, "syntax_highlight": "none"})
    for target in re.findall(r"<([\w./-]+\.(?:rst|py|yaml))>`_", text):
        assert (page.parent / target).exists()
    assert page.name == "README.rst" or f"docs/{page.name}" in README
