"""`configure` and `reset`. Nothing changes until all the arguments and the config are checked."""

import logging
import logging.config
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, TypeAlias

from rankfilter.process.patches import Patches
from rankfilter.signs.secrets import parse_patterns
from rankfilter.startup import capture, node_lines, set_up
from rankfilter.write.filter.rank_filter import RankFilter
from rankfilter.write.filter.rule import parse_level, parse_quiet_level
from rankfilter.write.format.json_formatter import JsonFormatter
from rankfilter.write.format.text_formatter import TextFormatter
from rankfilter.write.handlers.console import ConsoleHandler
from rankfilter.write.handlers.file_name import literal
from rankfilter.write.handlers.rank_file import RankFileHandler, after_check, parse_seconds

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
    file_options: dict[str, Any] = field(default_factory=dict)  # The rank files' rotation, and the monitor's limits.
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
    mask: str | Collection[str] | None = None,
    stall_after: float | None = None,
    abort_after: float | None = None,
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
    :param mask: regular expressions. What they match is scrubbed from all that rankfilter writes.
    :param stall_after: seconds without progress after which a rank says so, in place of the rank file's 300.
    :param abort_after: seconds without progress after which a rank ends its process with status 124.
    :raises ValueError: it names the file and the key, and says how to fix it. Logging is then as it was.
    """
    root_level = None if level is None else parse_level("level", level)
    quiet_level = run_options.quiet_level if quiet_level is None else parse_quiet_level("quiet_level", quiet_level)
    folder = _folder(folder_from_environment() or log_dir)
    if format not in FORMATS:
        raise ValueError(f"format: cannot read {format!r}; use 'auto', 'json' or 'text'")
    if format != "auto" and source is not None:
        raise ValueError("format: it is for the default console only; name a formatter in the config instead")
    if role is not None and not (isinstance(role, str) and role.strip()):
        raise ValueError(f"role: expected some text, got {role!r}")
    patterns = parse_patterns(mask)
    limits = {"stall_after": stall_after, "abort_after": abort_after}
    limits = {name: parse_seconds(name, seconds) for name, seconds in limits.items() if seconds is not None}
    file_options = limits | run_options.file_options

    switches: dict[str, Any] | None = {}
    if source is None:
        format = run_options.format if format == "auto" else format
        folder = folder or _folder_of_run()
        has_files = bool(folder)
        build = partial(build_default, root_level, folder, format, quiet_level, file_options)
    else:
        name, config = checked_config(source)
        _override(config, root_level, quiet_level)
        has_files = _place_files(config, folder, file_options)
        build, switches = partial(_build_from_config, name, config), config.get("capture")
    if limits and not has_files:
        raise ValueError(f"{next(iter(limits))}: the monitor needs a rank file; pass log_dir too")
    is_booting = run_options.is_booting
    is_implicit = is_booting or source is None  # The program has named no config, and so expects no handlers.
    level_is_asked = level is not None or source is not None
    set_up.replace(build, role, hide_handlers=is_implicit, level_is_asked=level_is_asked, mask=patterns)
    capture.apply(switches, outlasts_configure=is_booting)
    if is_implicit:
        node_lines.begin(run_options.patches)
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


def folder_from_environment() -> str:
    """Empty if the variable isn't set."""
    return os.environ.get("RANKFILTER_LOG_DIR", "").strip()


def _folder(log_dir: object) -> str | None:
    if log_dir is None:
        return None
    if not isinstance(log_dir, str | os.PathLike) or not os.fspath(log_dir) or "\0" in os.fspath(log_dir):
        raise ValueError(f"log_dir: expected a folder's path, got {log_dir!r}")
    return literal(os.fspath(log_dir))


def _folder_of_run() -> str | None:
    return run_options.cwd and literal(os.path.join(run_options.cwd, DEFAULT_FOLDER))


def build_default(
    level: int | None, folder: str | None, format: str, quiet_level: int | str | None, file_options: dict[str, Any]
) -> list[Any]:
    """Put the default filter and handlers on the root logger, and return them."""
    rank_filter = RankFilter(quiet_level="ERROR" if quiet_level is None else quiet_level, backlog=20)
    logging.root.addFilter(rank_filter)
    logging.root.setLevel(logging.INFO if level is None else level)
    with suppress(AttributeError, ValueError):  # There is no stderr, or it is closed.
        if format == "auto" and sys.stderr.isatty():
            format = "text"
    handlers: list[logging.Handler] = [ConsoleHandler()]
    handlers[0].setFormatter(TextFormatter() if format == "text" else JsonFormatter())
    if folder is not None:
        handlers.append(file := RankFileHandler(os.path.join(folder, FILE_NAME), **file_options))
        file._begin()
    logging.root.handlers.extend(handlers)
    return [rank_filter, *handlers]


def _override(config: dict[str, Any], level: int | None, quiet_level: int | str | None) -> None:
    from rankfilter.startup.config.check import builds

    if level is not None:
        config["root"]["level"] = level
    for entry in config["filters"].values():
        if quiet_level is not None and builds(entry, RankFilter):
            entry["quiet_level"] = quiet_level


def _place_files(config: dict[str, Any], folder: str | None, file_options: dict[str, Any]) -> bool:
    """Move the config's rank files into `folder`, or add some there or in the folder of `run`. False if it has none."""
    from rankfilter.startup.config.check import builds

    files = [entry for entry in config["handlers"].values() if builds(entry, RankFileHandler)]
    for entry in files:
        if "filename" not in entry:  # A subclass may choose its own.
            continue
        if folder:  # It replaces all that stands before the first placeholder.
            parts = PurePath(entry["filename"]).parts
            first = next((n for n, part in enumerate(parts) if "{" in part), -1)
            entry["filename"] = os.path.join(folder, *parts[first:])
        elif run_options.is_booting and run_options.cwd:
            entry["filename"] = os.path.join(literal(run_options.cwd), os.path.expanduser(entry["filename"]))
    if not files and (folder := folder or _folder_of_run()):
        config["handlers"]["rankfilter.file"] = {"()": RankFileHandler, "filename": os.path.join(folder, FILE_NAME)}
        files = [config["handlers"]["rankfilter.file"]]
        config["root"]["handlers"] = [*(config["root"].get("handlers") or ()), "rankfilter.file"]
    for entry in files:
        entry.update(file_options)
    return bool(files)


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
