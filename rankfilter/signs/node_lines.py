"""Knows the lines in which a node says which ranks it holds. `startup/node_lines.py` writes them."""

import re

NODE_ANCHORS = (" holds rank", " held rank")

_RANKS = r"\d{1,7}(?:[-,]\d{1,7})*"
_LINE = re.compile(
    rf"\bnode (?P<node>\S{{1,253}}) (?:holds|held) ranks? (?P<ranks>{_RANKS})(?P<more> and \w+ more)? "
    rf"of (?P<size>\d{{1,7}})(?: and shows (?:none|ranks? (?P<shown>{_RANKS}))|: (?P<how>(?:all|its|rank) .*))",
    re.ASCII,
)


def node_line_in(text: str) -> re.Match[str] | None:
    """The group `how` is in the line at the node's end only."""
    # Each line of a console comes here, so a plain search goes before the pattern.
    return _LINE.search(text) if NODE_ANCHORS[0] in text or NODE_ANCHORS[1] in text else None
