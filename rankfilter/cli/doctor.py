"""Show this process's rank and where that came from, what is wrong with a config, and what rankfilter patches.

Start it as you start your program, to see what each rank would see. The exit status is 1 if the config has a problem.

examples:
  rankfilter doctor logging.yaml
  srun -n 2 rankfilter doctor --json
"""

import argparse
import json
import logging
import os
import tempfile
from typing import Any

from rankfilter.identity.current import detect
from rankfilter.identity.launchers import Variables
from rankfilter.process import patches
from rankfilter.startup import capture, set_up
from rankfilter.startup.config import check, load, traps
from rankfilter.startup.configure import build_default, checked_config, reset
from rankfilter.write import gate
from rankfilter.write.filter.rank_filter import RankFilter, is_shown
from rankfilter.write.handlers.file_name import literal
from rankfilter.write.own_records import own_record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", nargs="?", help="a YAML or JSON logging config")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    env = Variables(os.environ)
    identity = vars(detect(env).identity)
    env.text("RANKFILTER_RANKS", "RANKFILTER_LOG_DIR")  # `env` remembers what was read, and the report lists that.
    problems, shown = _default() if args.config is None else _examine(args.config)
    report = {
        "identity": identity,
        "variables": {name: value for name, value in env.read.items() if name not in env.doubts},
        "disbelieved": [{"variable": k, "value": env.read[k], "why": why} for k, why in env.doubts.items()],
        "shown": shown,
        "config": args.config,
        "traps": problems,
        "patches": [] if shown is None else _patches(args.config),
    }
    # One write, since several ranks may be answering at once.
    print((json.dumps(report) if args.json else _render(report)) + "\n", end="")
    return 1 if problems else 0


def _default() -> tuple[list[str], bool | None]:
    try:
        return [], is_shown(RankFilter())
    except ValueError as error:
        return [str(error)], None


def _examine(path: str) -> tuple[list[str], bool | None]:
    """The config's problems, and whether it shows this process; None if it is too broken to tell."""
    try:
        _, config = load.load(path)
    except load.UnreadableConfig:
        raise
    except load.ConfigError as error:
        return [str(error).removeprefix(f"{path}: ")], None
    forgiven = list(traps.as_written(config))
    faults = check.check(config)
    found = [*faults, *forgiven, *traps.in_effect(config)]
    if any(fault.startswith(("filters", "root", "handlers:")) for fault in faults):
        return found, None
    return found, all(map(is_shown, traps.console_filters(config)))


def _patches(path: str | None) -> list[str]:
    """What `configure` changes in a process with a rank file. The config's own handlers aren't built for this."""
    try:
        switches = {} if path is None else checked_config(path)[1].get("capture")
    except ValueError:
        return []
    with tempfile.TemporaryDirectory() as folder:
        try:
            set_up.replace(lambda: build_default(None, literal(folder), "json", None, {}), hide_handlers=path is None)
            capture.apply(switches, outlasts_configure=False)
            gate.submit(own_record(logging.INFO, "this opens the file"), to_others=False)
            return sorted(patches.in_effect())
        finally:
            reset()


def _render(report: dict[str, Any]) -> str:
    shown = {
        True: "shown: all its records reach the console",
        False: "quiet: only its errors, and what the filter's levels allow, reach the console",
        None: "unknown",
    }
    problems = [_text(problem) for problem in report["traps"]]
    if report["config"] and not problems:
        problems = ["none"]
    sections = {
        "identity": [f"{name:<11}{_text(value)}" for name, value in report["identity"].items()],
        "from these variables": [f"{name}={_text(value)}" for name, value in report["variables"].items()],
        "ignored variables": [f"{d['variable']}={_text(d['value'])}: {d['why']}" for d in report["disbelieved"]],
        "this process is": [shown[report["shown"]]],
        "configure and run patch": report["patches"],
        "problems in the config": problems,
    }
    return "\n".join(f"{title}\n  " + "\n  ".join(lines) for title, lines in sections.items() if lines)


def _text(value: object) -> str:
    text = "unknown" if value is None else str(value)
    return text if text.isprintable() and text.isascii() else ascii(text)
