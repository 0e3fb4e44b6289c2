"""Gives torchrun a rank's own error, for its table, in the file that TORCHELASTIC_ERROR_FILE names.

The file is written as soon as the exception is logged, since SIGTERM may cut the rank's clean-up short. It is removed
if the program then gets over that exception.
"""

import json
import os
import signal
import threading
import time
import traceback
import weakref
from contextlib import suppress
from functools import partial

from rankfilter.frames import collective_in, frames_in
from rankfilter.identity import programs
from rankfilter.identity.current import whoami
from rankfilter.process import lifetime, lineage
from rankfilter.process.patches import Patches
from rankfilter.signs.secrets import scrub
from rankfilter.write import crashes
from rankfilter.write.format.values import text_of, valid_text
from rankfilter.write.handlers import ending

_WRITER = "rankfilter"  # The key that tells our file from one of `@record`'s.
_WITNESS = "_rankfilter_error_file"  # On the exception that the file is about.
_LONGEST = 20_000  # Characters at each end of a text.


def start(patches: Patches) -> None:
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        file = _ErrorFile(os.path.abspath(path))
        crashes.after_filing.append(file.take)
        lifetime.at_exit[lifetime.Stage.END_NOTE].append(file.settle)
        patches.add("torchrun's error file", partial(crashes.after_filing.remove, file.take))
        patches.add("torchrun's error file", partial(lifetime.at_exit[lifetime.Stage.END_NOTE].remove, file.settle))
        ending.watch()


class _ErrorFile:
    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        # Removes the file when the program lets go of the exception, and so has got over it.
        self._removal: weakref.finalize[[], set[None]] | None = None

    def take(self, error: BaseException) -> None:
        """An exception that may end the process."""
        if threading.current_thread() is threading.main_thread() and self._is_this_the_rank():
            self._consider(error, ending.Ending(1, error))

    def settle(self) -> None:
        """At exit it is known which exception has ended the process, if any."""
        with suppress(Exception):
            if not self._is_this_the_rank():
                return
            how = ending.how()
            if self._removal and (how.error is None or _WITNESS not in vars(how.error)):
                self._removal()  # The file is about an exception that didn't end the process.
            is_written = self._call_off_the_removal()
            if how.error is not None and not is_written:
                self._consider(how.error, how)
                self._call_off_the_removal()

    def _call_off_the_removal(self) -> bool:
        """Returns whether one was still to come."""
        return self._removal is not None and self._removal.detach() is not None

    def _is_this_the_rank(self) -> bool:
        """Its children inherit the variable."""
        me = whoami()
        is_a_child = self._pid != os.getpid() or lineage.is_child(me) or programs.multiprocessing_parent()
        return me.rank is not None and not is_a_child

    def _consider(self, error: BaseException, how: ending.Ending) -> None:
        if isinstance(error, KeyboardInterrupt) or ending.follows_a_signal(how):
            return
        may_answer_sigterm = callable(signal.getsignal(signal.SIGTERM))
        with crashes.signal_handlers_postponed(), suppress(Exception):
            second = _second_of(error, may_answer_sigterm)
            if second is not None and not self._is_anothers():
                self._write(error, second, how.was_caught)

    def _write(self, error: BaseException, second: int, was_caught: bool) -> None:
        message, trace = map(_tidied, _masked(error, was_caught))
        details = {"py_callstack": trace, "timestamp": str(second), _WRITER: self._pid}
        draft = f"{self._path}.{self._pid}"  # torchrun raises if it finds half a file.
        try:
            with open(draft, "w", encoding="ascii") as file:
                json.dump({"message": {"message": message, "extraInfo": details}}, file)
            os.replace(draft, self._path)
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            return
        self._call_off_the_removal()
        # An exception takes no weak reference. A set does, and can be pickled with it.
        self._removal = weakref.finalize(vars(error).setdefault(_WITNESS, set()), self._remove)
        self._removal.atexit = False

    def _is_anothers(self) -> bool:
        try:
            with open(self._path, "rb") as file:
                return _WRITER not in json.load(file)["message"]["extraInfo"]
        except FileNotFoundError:
            return False
        except (OSError, ValueError, LookupError, TypeError):
            return True

    def _remove(self) -> None:
        with suppress(OSError):
            if self._pid == os.getpid() and not self._is_anothers():
                os.unlink(self._path)


def _second_of(error: BaseException, may_answer_sigterm: bool) -> int | None:
    """The time to give torchrun, or None for a secondary error.

    torchrun blames the lowest time, in whole seconds, and a victim often exits in the culprit's second. So an error
    that is surely the rank's own is dated a second early.
    """
    # Imported only now, as the known messages would add to every process's start-up.
    from rankfilter.read.evidence.errors import error_quoted, may_follow_a_death
    from rankfilter.read.record import Origin, Record

    now, trace = int(time.time()), "".join(traceback.format_exception(error))
    judged = error_quoted(Record("", "", "", "", Origin(), 0, (), "", 0), trace)
    if judged.is_secondary:
        return None
    raised_in = collective_in(frames_in("".join(traceback.format_tb(error.__traceback__))))
    return now if may_answer_sigterm or may_follow_a_death(judged, raised_in) else now - 1


def _masked(error: BaseException, was_caught: bool) -> tuple[str, str]:
    """The exception's line and its traceback, as in the rank's file."""
    fields = crashes.fields_for_a_note(error, was_caught)
    line = ": ".join(filter(None, [type(error).__name__, text_of(fields.get("exc_message", ""))]))
    return line, text_of(fields.get("exc_info") or line)


def _tidied(text: str) -> str:
    text = scrub(valid_text(text))
    return text if len(text) <= 2 * _LONGEST else f"{text[:_LONGEST]}\n  ...\n{text[-_LONGEST:]}"
