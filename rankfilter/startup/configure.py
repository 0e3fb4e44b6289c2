"""`configure` and `reset`. Nothing changes until all the arguments and the config are checked."""

import logging
import logging.config
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, TypeAlias

from rankfilter.process.patches import Patches
from rankfilter.startup import capture, set_up
from rankfilter.write.filter.rank_filter import RankFilter
from rankfilter.write.filter.rule import parse_level, parse_quiet_level
from rankfilter.write.format.json_formatter import JsonFormatter
from rankfilter.write.format.text_formatter import TextFormatter
from rankfilter.write.handlers.console import ConsoleHandler
from rankfilter.write.handlers.file_name import literal
from rankfilter.write.handlers.rank_file import RankFileHandler, after_check

Source: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any]"

FILE_NAME = "{role}-{rank}.jsonl"
DEFAULT_FOLDER = "logs"  # Of `rankfilter run`.
FORMATS = ("auto", "json", "text")


@dataclass
class RunOptions:
    """What `rankfilter run` asked for. It still counts if the program calls `configure` as well."""

    cwd: str | None = None
    format: str = "auto"
    quiet_level: int | str | None = None
    rotation: dict[str, Any] = field(default_factory=dict)  # The arguments of the rank files for that.
    is_booting: bool = False  # The call is `run`'s own.
    patches: Patches = field(default_factory=Patches)  # What it changed besides logging.


run_options = RunOptions()


def configure(
    source: "Source | None" = None,
    *,
    level: int | str | None = None,
    log_dir: "str | os.PathLike[str] | None" = None,
    format: str = "auto",
    role: str | None = None,
    quiet_level: int | str | None = None,
) -> None:
    """Set logging up, in place of all that an earlier call set up.

    :param source: a YAML or JSON file, or a dict, in dictConfig's schema. Without one you get the default:
        a root filter with ``backlog=20``, a console at INFO, `capture()`, and per-rank files if there is a
        `log_dir`.
    :param level: the root logger's level, in place of the config's.
    :param log_dir: the folder of the per-rank files. ``RANKFILTER_LOG_DIR`` replaces it.
    :param format: of the default console: ``"json"``, ``"text"``, or ``"auto"`` for text on a terminal.
    :param role: this process's role, unless ``RANKFILTER_ROLE`` or `set_identity` names one.
    :param quiet_level: what the quiet ranks still say, in place of the config's; ERROR at most.
    :raises ValueError: it names the file and the key, and says how to fix it. Logging is then as it was.
    """
    root_level = None if level is None else parse_level("level", level)
    quiet_level = run_options.quiet_level if quiet_level is None else parse_quiet_level("quiet_level", quiet_level)
    folder = _folder(os.environ.get("RANKFILTER_LOG_DIR", "").strip() or log_dir)
    if format not in FORMATS:
        raise ValueError(f"format: cannot read {format!r}; use 'auto', 'json' or 'text'")
    if format != "auto" and source is not None:
        raise ValueError("format: it is for the default console only; name a formatter in the config instead")
    if role is not None and not (isinstance(role, str) and role.strip()):
        raise ValueError(f"role: expected some text, got {role!r}")

    switches: dict[str, Any] | None = {}
    if source is None:
        format = run_options.format if format == "auto" else format
        build = partial(build_default, root_level, folder or _folder_of_run(), format, quiet_level)
    else:
        name, config = checked_config(source)
        _override(config, root_level, quiet_level)
        _place_files(config, folder)
        build, switches = partial(_build_from_config, name, config), config.get("capture")
    under_run = run_options.is_booting
    set_up.replace(build, role, hide_handlers=under_run or source is None, under_run=under_run)
    capture.apply(switches, outlasts_configure=under_run)
    for action in after_check:
        action()


def reset() -> None:
    """Undo all that `configure`, `capture` and ``rankfilter run`` did to this process.

    What the program has changed since then stays. A rank's file still gets the note on how the process ended.
    """
    run_options.patches.undo()
    capture.undo()
    set_up.undo()
    vars(run_options).update(vars(RunOptions()))


def checked_config(source: Source) -> tuple[str, dict[str, Any]]:
    """The config's name and contents, ready for dictConfig; or ValueError with its first fault."""
    # Imported here, as the default set-up is part of every process's start-up and needs no YAML.
    from rankfilter.startup.config.check import check
    from rankfilter.startup.config.load import ConfigError, load

    name, config = load(source)
    if faults := check(config):
        raise ConfigError(f"{name}: {faults[0]}")
    return name, config


def _folder(log_dir: object) -> str | None:
    if log_dir is None:
        return None
    if not isinstance(log_dir, str | os.PathLike) or not os.fspath(log_dir) or "\0" in os.fspath(log_dir):
        raise ValueError(f"log_dir: expected a folder's path, got {log_dir!r}")
    return literal(os.fspath(log_dir))


def _folder_of_run() -> str | None:
    return run_options.cwd and literal(os.path.join(run_options.cwd, DEFAULT_FOLDER))


def build_default(level: int | None, folder: str | None, format: str, quiet_level: int | str | None) -> list[Any]:
    logging.root.addFilter(made := RankFilter(quiet_level="ERROR" if quiet_level is None else quiet_level, backlog=20))
    logging.root.setLevel(logging.INFO if level is None else level)
    with suppress(AttributeError, ValueError):
        format = "text" if format == "auto" and sys.stderr.isatty() else format
    handlers: list[logging.Handler] = [ConsoleHandler()]
    handlers[0].setFormatter(TextFormatter() if format == "text" else JsonFormatter())
    if folder is not None:
        handlers.append(file := RankFileHandler(os.path.join(folder, FILE_NAME), **run_options.rotation))
        file._begin()
    logging.root.handlers.extend(handlers)
    return [made, *handlers]


def _override(config: dict[str, Any], level: int | None, quiet_level: int | str | None) -> None:
    from rankfilter.startup.config.check import builds

    if level is not None:
        config["root"]["level"] = level
    for entry in config["filters"].values():
        if quiet_level is not None and builds(entry, RankFilter):
            entry["quiet_level"] = quiet_level


def _place_files(config: dict[str, Any], folder: str | None) -> None:
    """Move the config's rank files into `folder`. If it has none, add them there or in the folder of `run`."""
    from rankfilter.startup.config.check import builds

    files = [entry for entry in config["handlers"].values() if builds(entry, RankFileHandler)]
    for entry in files:
        if folder and "filename" in entry:  # It replaces all that stands before the first placeholder.
            parts = PurePath(entry["filename"]).parts
            first = next((n for n, part in enumerate(parts) if "{" in part), -1)
            entry["filename"] = os.path.join(folder, *parts[first:])
        elif run_options.is_booting and run_options.cwd and "://" not in str(entry.get("filename", "://")):
            entry["filename"] = os.path.join(literal(run_options.cwd), os.path.expanduser(entry["filename"]))
    if not files and (folder := folder or _folder_of_run()):
        config["handlers"]["rankfilter.file"] = {"()": RankFileHandler, "filename": os.path.join(folder, FILE_NAME)}
        files = [config["handlers"]["rankfilter.file"]]
        config["root"]["handlers"] = [*(config["root"].get("handlers") or ()), "rankfilter.file"]
    for entry in files:
        entry.update(run_options.rotation)


def _build_from_config(name: str, config: dict[str, Any]) -> list[Any]:
    configurator: Any = logging.config.DictConfigurator(config)
    # dictConfig starts by closing every handler in the process, even if it then fails.
    patches = Patches()
    patches.set(logging.config, "_clearExistingHandlers", lambda: None)
    try:
        configurator.configure()
    except ValueError as error:  # Someone else's constructor failed; dictConfig's own words say little.
        raise ValueError(f"{name}: {error}: {error.__cause__}" if error.__cause__ else f"{name}: {error}") from error
    finally:
        patches.undo()
    return [configurator.config[section][key] for section in ("filters", "handlers") for key in config[section]]
