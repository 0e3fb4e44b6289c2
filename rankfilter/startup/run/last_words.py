"""At a failure's exit: asks for the answer, shows it, and changes the exit status if that is wanted.

`cli/ending.py` works the answer out in a process of its own, which is killed if it is late. So neither a large log nor
a file system that blocks can hold up the exit.
"""

import json
import logging
import os
import sys
import time
from contextlib import suppress
from typing import Any

from rankfilter.identity import programs
from rankfilter.identity.current import whoami
from rankfilter.process import exit_status, lifetime, lineage
from rankfilter.process.notices import warn
from rankfilter.process.patches import Patches
from rankfilter.schema import ANSWER_LOGGER
from rankfilter.startup.run.roster import Roster
from rankfilter.write import gate
from rankfilter.write.handlers import ending
from rankfilter.write.own_records import for_any_format, own_record

_PATIENCE, _PATIENCE_AFTER_A_SIGNAL = 4.5, 2.0  # Seconds.
_STOPPED_STATUSES = (129, 130, 131, 143)  # After SIGHUP, SIGINT, SIGQUIT and SIGTERM.


def start(patches: Patches, termination_log: str | None, fix_status: int | None) -> None:
    """Call it before the first rank file is begun."""
    if os.name != "posix" or programs.is_ray_worker():
        return
    roster, pid, started = Roster(patches), os.getpid(), time.time()
    # The program may yet put folders on the path whose modules hide the standard library's.
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))

    def answer() -> None:
        entries, how = roster.close(), ending.how()
        if not (how.status and entries and _has_to_answer(roster)):
            return
        if isinstance(how.error, KeyboardInterrupt):  # After an import, Python would no longer end with SIGINT.
            return
        is_a_launcher = _is_a_launcher(entries, how)
        if not (is_a_launcher or termination_log or fix_status):
            return
        # DeepSpeed calls its handler for SIGTERM to end the job after any failure.
        was_signalled = ending.follows_a_signal(how) and not programs.is_launcher()
        is_stopping = was_signalled or how.status in _STOPPED_STATUSES or type(how.error).__name__ == "SignalException"
        question = {
            "files": entries,
            "pid": pid,
            "started": started,
            "was_signalled": was_signalled,
            "termination_log": termination_log,
        }
        reply = _ask(question, search_path, _PATIENCE_AFTER_A_SIGNAL if is_stopping else _PATIENCE)
        if fix_status and reply["needs_a_fix"]:
            exit_status.change_to(fix_status)
        if is_a_launcher:
            for line in reply["lines"]:
                _show(line)

    def at_exit() -> None:
        if pid == os.getpid():
            with suppress(BaseException):  # A further signal only ends the wait.
                answer()

    lifetime.at_exit[lifetime.Stage.ANSWER].append(at_exit)
    patches.add("the answer at a failure's exit", lambda: lifetime.at_exit[lifetime.Stage.ANSWER].remove(at_exit))


def _has_to_answer(roster: Roster) -> bool:
    """Of nested launchers the outermost answers. A program that another has started does so only if it is a rank."""
    me = whoami()
    if roster.is_under_a_launcher or programs.is_multiprocessing_child() or lineage.is_child(me):
        return False
    return roster.is_outermost or programs.is_launcher() or me.rank is not None


def _is_a_launcher(entries: list[dict[str, Any]], how: ending.Ending) -> bool:
    """Any program is one if it has started ranks. Those of torch's `spawn` may fail before they have a rank."""
    has_started_ranks = any(entry["rank"] is not None and entry["pid"] != os.getpid() for entry in entries)
    return programs.is_launcher() or has_started_ranks or type(how.error).__module__ == "torch.multiprocessing.spawn"


def _ask(question: dict[str, Any], search_path: str, seconds: float) -> Any:
    """Raises if there is no reply. One that came in time counts, even if the termination log then blocks."""
    import subprocess  # Only now, as it would add to every process's start-up.

    process = subprocess.Popen(
        [sys.executable, "-m", "rankfilter.cli.ending"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={**os.environ, "PYTHONPATH": search_path, "PYTHONINSPECT": ""},
    )
    try:
        return json.loads(process.communicate(json.dumps(question).encode(), seconds)[0])
    except subprocess.TimeoutExpired as late:
        return json.loads(late.output)
    finally:
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # A process that waits for a file system may not even die.
            process.wait(0.2)


def _show(line: str) -> None:
    """In the console's format. What the program has printed comes out first."""
    with suppress(Exception):
        sys.stdout.flush()
    record = own_record(logging.ERROR, line, ANSWER_LOGGER, all_ranks=True)
    if not gate.submit(for_any_format(record), to_files=False, captured=True):
        warn(line)
