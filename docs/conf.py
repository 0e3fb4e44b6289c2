"""Builds the manual: `sphinx-build -W -q docs OUT`. The package must be installed."""

from importlib import metadata
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

project = "rankfilter"
release = metadata.version(project)

extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
default_role = "code"  # Docstrings put names in single backquotes.
html_theme_options = {"page_width": "1200px"}
suppress_warnings = ["misc.highlighting_failure"]  # The SQL lexer does not know the braces of DuckDB.


def convert_links(app, doctree):
    """Pages link to files, as a code host needs. In HTML, a page is its .html and any other file is a download."""
    for link in list(doctree.findall(nodes.reference)):
        target = link.get("refuri", "")
        if not target or ":" in target:
            continue
        if Path(target).suffix == ".rst" and "/" not in target:
            link["refuri"] = target.removesuffix(".rst") + ".html"
        else:
            link.replace_self(addnodes.download_reference("", "", *link.children, reftarget=target))


def setup(app):
    app.connect("doctree-read", convert_links, priority=400)  # Before Sphinx collects the downloads.
