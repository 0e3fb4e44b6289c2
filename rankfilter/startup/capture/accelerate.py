"""Lets other ranks' records through Accelerate's loggers, which would drop them, errors included."""

from contextvars import ContextVar
from typing import Any

from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.write import destinations
from rankfilter.write.filter.rank_filter import RankFilter

_ITS_FRAMES, _OUR_FRAMES = 2, 2  # Between logging and the caller.

_is_for_all_ranks = ContextVar("rankfilter.accelerate", default=False)


def start(patches: Patches) -> None:
    def adapt(module: Any) -> None:
        patches.wrap(module.MultiProcessAdapter, "log", _log)
        patches.wrap(module.MultiProcessAdapter, "process", _process)

    after_import(patches, "accelerate.logging", adapt)


def _log(log: Any, *args: Any, **kwargs: Any) -> None:
    kwargs["stacklevel"] = kwargs.get("stacklevel", _ITS_FRAMES) + _OUR_FRAMES
    if not isinstance(destinations.governing_filter(), RankFilter):  # Then nothing would keep the other ranks quiet.
        log(*args, **kwargs)
        return
    token = _is_for_all_ranks.set(not kwargs.get("main_process_only", True) or bool(kwargs.get("in_order")))
    try:
        log(*args, **{**kwargs, "main_process_only": False})
    finally:
        _is_for_all_ranks.reset(token)


def _process(process: Any, *args: Any) -> Any:
    """An adapter replaces the call's `extra`, so ours is added after that."""
    message, kwargs = process(*args)
    if _is_for_all_ranks.get():
        kwargs["extra"] = {**(kwargs.get("extra") or {}), "all_ranks": True}
    return message, kwargs
