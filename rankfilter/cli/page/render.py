"""Fills the template."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from rankfilter.cli import output
from rankfilter.signs.secrets import scrub

_PARTS = Path(__file__).parent


def render(values: dict[str, Any]) -> str:
    import jinja2  # It is slow to import, and `rankfilter --help` imports this module.

    def as_text(value: object) -> object:
        """Whatever a log put into a value, it is short, and has no control characters and no known secret."""
        if type(value) is not str:
            return value
        return output.as_text(output.shortened(scrub(value), 3000)).replace("\n    ", "\n")

    options: dict[str, Any] = {"autoescape": True, "trim_blocks": True, "lstrip_blocks": True, "finalize": as_text}
    template = jinja2.Environment(loader=jinja2.FileSystemLoader(_PARTS), **options).get_template("page.html")
    script = (_PARTS / "page.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return template.render(values, script=script, script_hash=script_hash)
