"""Knows when a person is talking to this process, at `input` or in a debugger. A quiet rank then hides nothing."""

import builtins
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rankfilter.process import marks
from rankfilter.process.imports import after_import
from rankfilter.process.lifetime import Action
from rankfilter.process.patches import Patches

_INPUT, _DEBUGGER = "input", "debugger"
_reasons: set[str] = set()
_system = vars(sys)  # Each printed line asks, and this is quicker than `hasattr`.


def is_under_way() -> bool:
    return bool(_reasons) or "ps1" in _system  # Python's prompt, or IPython's.


def start(patches: Patches, before_a_question: Callable[[bool], None], after_an_answer: Action) -> None:
    """A question may have been printed beforehand. `before_a_question` is told whether the call has one itself."""

    def ask(read: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        before_a_question(bool(args))
        _reasons.add(_INPUT)
        try:
            with marks.logging_to_the_console():  # On a terminal, `input` writes straight to the descriptor.
                return read(*args, **kwargs)
        finally:
            _reasons.discard(_INPUT)
            after_an_answer()

    patches.wrap(builtins, "input", ask)
    with suppress(AttributeError, TypeError):  # There is no stdin.
        patches.wrap(sys.__stdin__, "readline", ask)
    after_import(patches, "pdb", partial(_adapt_pdb, patches, before_a_question))
    patches.add("the watch for a debugger", _reasons.clear)


def _adapt_pdb(patches: Patches, before_a_question: Callable[[bool], None], pdb: Any) -> None:
    """From its first word until `continue`. ipdb and torch's `breakpoint` derive from this class."""

    def speak(method: Any, *args: Any, **kwargs: Any) -> Any:
        before_a_question(True)  # pdb has a prompt of its own.
        _reasons.add(_DEBUGGER)
        return method(*args, **kwargs)

    def let_go(method: Any, *args: Any, **kwargs: Any) -> Any:
        _reasons.discard(_DEBUGGER)
        return method(*args, **kwargs)

    for name in ("message", "setup"):
        patches.wrap(pdb.Pdb, name, speak)
    for name in ("set_continue", "set_quit"):
        patches.wrap(pdb.Pdb, name, let_go)
