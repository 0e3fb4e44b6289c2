"""A rank file's name, with placeholders such as `{rank}`."""

import os
import re
import string
from hashlib import blake2b
from typing import Any

from rankfilter.schema import STACKS_SUFFIX

_EXAMPLE = {"rank": 0, "role": "role", "run_id": "run", "node": "node", "local_rank": 0, "pid": 0}
_UNSAFE = re.compile(r"[^\w.@+=,-]|^\.|\.$")
_LONGEST = 60  # Bytes. A name has at most 255, and may hold several values.


class FileName:
    def __init__(self, template: "str | os.PathLike[str]") -> None:
        if not isinstance(template, str | os.PathLike) or not os.path.basename(template) or "\0" in str(template):
            raise ValueError(f"filename: expected a file name like 'logs/{{role}}-{{rank}}.jsonl', got {template!r}")
        text = os.path.expanduser(template)
        try:
            names = [name for _, name, _, _ in string.Formatter().parse(text) if name is not None]
            if not set(names) <= set(_EXAMPLE):
                raise ValueError
            text.format(**_EXAMPLE)
        except (ValueError, KeyError, IndexError):
            known = ", ".join(f"{{{name}}}" for name in _EXAMPLE)
            raise ValueError(f"filename: cannot read {text!r}; the placeholders are {known}") from None
        # Fixed now, since Hydra and others change the working directory later.
        self.template = os.path.normpath(text if os.path.isabs(text) else os.path.join(literal(os.getcwd()), text))
        suffix = os.path.splitext(self.template)[1]
        # Only a fixed suffix counts as one, or the stacks of `train.log.{rank}` would lose their rank.
        self._suffix = "" if "{" in suffix or "}" in suffix else suffix

    def fill(self, stamps: dict[str, Any]) -> str:
        """The path for a process with these stamps. No value can add a folder to it, or leave one."""
        unknown = _UnknownNumber(f"unknown-{_safe(stamps['node'] or 'unknown')}-{stamps['pid']}")
        values = {name: unknown if stamps[name] is None else stamps[name] for name in ("rank", "local_rank", "pid")}
        values |= {name: _safe(stamps[name] or "unknown") for name in ("role", "run_id", "node")}
        return self.template.format(**values)

    def stacks_beside(self, path: str) -> str:
        return path.removesuffix(self._suffix) + STACKS_SUFFIX

    def aside(self, path: str, node: str, pid: int) -> str:
        """What a rank writes to in place of a file that another job has."""
        return f"{path.removesuffix(self._suffix)}.{_safe(node)}-{pid}{self._suffix}"


def lock_beside(path: str, role: str, rank: int) -> str:
    """Each rank has a lock of its own, so that ranks which share one file on purpose don't take it from each other."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{_safe(role)}-{rank}.lock")


def literal(path: str) -> str:
    """`path` as part of a template, with its braces meaning nothing."""
    return path.replace("{", "{{").replace("}", "}}")


class _UnknownNumber(str):
    """Stands where a number should, so it ignores a format such as `{rank:03d}`."""

    def __format__(self, spec: str) -> str:
        return str(self)


def _safe(value: str) -> str:
    """`value` if it is harmless; else what is harmless of it, and a digest that keeps it distinct."""
    safe = _UNSAFE.sub("_", value).encode()[:_LONGEST].decode(errors="ignore")
    if safe == value:
        return value
    return f"{safe}-{blake2b(value.encode(errors='surrogatepass'), digest_size=4).hexdigest()}"
