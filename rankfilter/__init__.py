"""Logging for distributed training: say each line once, and lose no error.

The names in ``__all__`` are the public interface; the modules behind them are not. Importing this package
has no effects, and each name loads its module when it is first used.
"""

from importlib import import_module

TYPE_CHECKING = False  # Type checkers know this name, and importing `typing` for it takes milliseconds.
if TYPE_CHECKING:
    from rankfilter import comms, events
    from rankfilter.cli.loading import Launch, load
    from rankfilter.identity.current import Identity, set_identity, whoami
    from rankfilter.primary.choice import is_primary, primary_only
    from rankfilter.primary.run_once import run_once
    from rankfilter.primary.tracker import tracker
    from rankfilter.primary.waiting import PrimaryFailed
    from rankfilter.startup.capture import capture
    from rankfilter.startup.capture.exceptions import log_errors
    from rankfilter.startup.configure import configure, reset
    from rankfilter.write.filter.rank_filter import RankFilter
    from rankfilter.write.format.json_formatter import JsonFormatter
    from rankfilter.write.format.text_formatter import TextFormatter
    from rankfilter.write.handlers.console import ConsoleHandler
    from rankfilter.write.handlers.rank_file import RankFileHandler
    from rankfilter.write.stamps import context

__all__ = [
    "ConsoleHandler",
    "Identity",
    "JsonFormatter",
    "Launch",
    "PrimaryFailed",
    "RankFileHandler",
    "RankFilter",
    "TextFormatter",
    "capture",
    "comms",
    "configure",
    "context",
    "events",
    "is_primary",
    "load",
    "log_errors",
    "primary_only",
    "reset",
    "run_once",
    "set_identity",
    "tracker",
    "whoami",
]

_MODULES = {
    "ConsoleHandler": "write.handlers.console",
    "Identity": "identity.current",
    "JsonFormatter": "write.format.json_formatter",
    "Launch": "cli.loading",
    "PrimaryFailed": "primary.waiting",
    "RankFileHandler": "write.handlers.rank_file",
    "RankFilter": "write.filter.rank_filter",
    "TextFormatter": "write.format.text_formatter",
    "capture": "startup.capture",
    "configure": "startup.configure",
    "context": "write.stamps",
    "is_primary": "primary.choice",
    "load": "cli.loading",
    "log_errors": "startup.capture.exceptions",
    "primary_only": "primary.choice",
    "reset": "startup.configure",
    "run_once": "primary.run_once",
    "set_identity": "identity.current",
    "tracker": "primary.tracker",
    "whoami": "identity.current",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name in ("comms", "events"):
            return import_module(f"rankfilter.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'rankfilter' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"rankfilter.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
