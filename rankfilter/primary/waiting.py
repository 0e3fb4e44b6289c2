"""Waiting by polling, with a deadline and a line in the log now and then.

A blocking `wait` on the Store would stall every other thread that uses the same client.
"""

import logging
import time
from collections.abc import Callable

from rankfilter.schema import RUN_ONCE_LOGGER
from rankfilter.write import gate
from rankfilter.write.own_records import log_info, own_record

FIRST_LINE = 30.0  # Seconds. Each later line comes after twice as long, up to LONGEST_SILENCE.
LONGEST_SILENCE = 600.0
_CHECK_EVERY = 0.5
_NOTED_AFTER = 2.0  # Seconds. The rank's file then tells `rankfilter status` that its silence is no hang.


class PrimaryFailed(RuntimeError):
    """`run_once` has no result for this rank: the primary raised or died, or the timeout passed."""


class TimedOut(PrimaryFailed, TimeoutError):
    """The timeout passed."""


def wait(
    done: Callable[[], object],
    what: str,
    deadline: float,
    *,
    check: Callable[[], object] | None = None,
    aloud: bool = False,
) -> bool:
    """Poll until `done()`; False if `deadline` (monotonic) comes first. In a longer wait, `check` runs now and then.

    With `aloud`, the console shows the lines about a long wait even if this rank is quiet.
    """
    start = time.monotonic()
    next_check, next_line, is_noted = _CHECK_EVERY, FIRST_LINE, False
    try:
        while not done():
            now = time.monotonic()
            if now >= deadline:
                return False
            waited = now - start
            if check and waited >= next_check:
                next_check = waited + _CHECK_EVERY
                check()
            if waited >= _NOTED_AFTER and not is_noted:
                is_noted = True
                _note(f"waiting for {what}")
            if waited >= next_line:
                next_line = waited + min(waited, LONGEST_SILENCE)
                log_info(RUN_ONCE_LOGGER, "still waiting for %s, after %.0f s", what, waited, all_ranks=aloud)
            time.sleep(min(0.2, 0.0001 + waited / 10))  # A wait grows by a tenth at most, and a long one is cheap.
        return True
    finally:
        if is_noted:
            _note(f"the wait ended after {time.monotonic() - start:.0f} s")


def _note(text: str) -> None:
    gate.submit(own_record(logging.INFO, text, RUN_ONCE_LOGGER), to_others=False)
