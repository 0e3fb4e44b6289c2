"""Fits a set-up to Ray: it reaches the workers, and sees the exceptions that Ray catches. All of it is private API."""

import logging
import os
import sys
from contextlib import suppress
from typing import Any

from rankfilter.identity import programs, ray
from rankfilter.identity.current import look_again, whoami
from rankfilter.process.imports import after_import
from rankfilter.process.notices import warn
from rankfilter.process.patches import Patches
from rankfilter.startup.run import SETTINGS, SITE
from rankfilter.write import crashes, gate
from rankfilter.write.handlers import rank_file
from rankfilter.write.own_records import own_record

_FOR_WORKERS = (SETTINGS, "RANKFILTER_LOG_DIR", "RANKFILTER_RANKS", "RANKFILTER_ROLE", "RANKFILTER_RUN_ID")


def adapt(patches: Patches) -> None:
    if not programs.is_ray_worker():
        after_import(patches, "ray._private.worker", lambda worker: patches.wrap(worker, "connect", _connect))
        _note_the_driver()
        return
    for module, owner, method, replacement in (
        ("ray._private.function_manager", "FunctionActorManager", "get_execution_info", _before_a_task),
        ("ray.exceptions", "RayTaskError", "__init__", _task_failed),
        ("ray.train.v2._internal.exceptions", "UserExceptionWithTraceback", "__init__", _training_failed),
    ):
        _wrap_method(patches, module, owner, method, replacement)


def _wrap_method(patches: Patches, module: str, owner: str, method: str, replacement: Any) -> None:
    after_import(patches, module, lambda found: patches.wrap(getattr(found, owner), method, replacement))


def _connect(connect: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
    """The workers of a cluster that this driver has started inherit its variables. Those of any other need them."""
    if SETTINGS in os.environ and (config := kwargs.get("job_config")) and not getattr(node, "head", False):
        try:
            runtime_env = dict(config.runtime_env or {})
            config.set_runtime_env({**runtime_env, "env_vars": _with_ours(runtime_env.get("env_vars") or {})})
        except Exception as error:
            warn(f"cannot reach the workers with this version of Ray, so only the driver is set up: {error!r}")
    result = connect(node, *args, **kwargs)
    _note_the_driver()
    return result


def _with_ours(theirs: dict[str, str]) -> dict[str, str]:
    """Ray fills `${PYTHONPATH}` in on the worker's node."""
    ours = {name: os.environ[name] for name in _FOR_WORKERS if name in os.environ}
    return {**ours, **theirs, "PYTHONPATH": os.pathsep.join([SITE, theirs.get("PYTHONPATH", "${PYTHONPATH}")])}


def _note_the_driver() -> None:
    """Ray ends its workers without a word, so only the driver's end says how the job ended."""
    if job := ray.job():
        look_again()
        note = own_record(logging.INFO, "driver connected to Ray", lifecycle="driver", ray_job=job, ray_driver=True)
        gate.submit(note, to_others=False)


def _before_a_task(get_execution_info: Any, *args: Any, **kwargs: Any) -> Any:
    """By now the worker has its job, and its actor if it has one. A constructor may yet name the role."""
    look_again()
    if not any(getattr(value, "function_name", "") == "__init__" for value in args):
        rank_file.begin_all()
    for action in rank_file.after_check:
        action()
    return get_execution_info(*args, **kwargs)


def _task_failed(init: Any, *args: Any, **kwargs: Any) -> None:
    init(*args, **kwargs)
    # A program may use its tasks' exceptions as answers. Those of a rank hold its peers up, and so are shown.
    _log_if_among([*args, *kwargs.values()], files_only=whoami().rank is None)


def _training_failed(init: Any, *args: Any, **kwargs: Any) -> None:
    init(*args, **kwargs)
    _log_if_among([*args, *kwargs.values()], files_only=True)  # Ray Train has shown it.


def _log_if_among(values: list[object], *, files_only: bool) -> None:
    """Log the exception that is being handled, if Ray wraps that one and it isn't another task's."""
    error = sys.exc_info()[1]
    is_own = isinstance(error, Exception) and not isinstance(error, sys.modules["ray.exceptions"].RayError)
    if error and is_own and any(value is error for value in values):
        with suppress(Exception):
            crashes.log(error, logging.ERROR, files_only=files_only)
        crashes.forget()
