"""Python stacks beside the rank's file, if the rank crashes in native code.

A JVM, among others, handles SIGSEGV for its own ends, and dies if someone takes that over. So faulthandler is enabled
only if nothing handles the signals of a crash, and disabled only if nothing has come to handle them since.
"""

import faulthandler
import os
import signal
from contextlib import suppress

from rankfilter.process import lifetime
from rankfilter.process.patches import Patches
from rankfilter.write.handlers.log_file import LogFile

_CRASHES = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")

_patches = Patches()
_file: LogFile | None = None
_owner: object = None
_handlers: list[int | None] = []  # Those that faulthandler has set.


def _crash_handlers() -> list[int | None]:
    """None stands for the default. `signal.getsignal` knows nothing of a handler that a C library has set."""
    import ctypes

    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return [address_of(getattr(signal, name)) for name in _CRASHES if hasattr(signal, name)]


def keep_in(path: str, owner: object) -> None:
    """From now on, stacks go to that file."""
    global _file, _handlers, _owner
    _owner = owner
    with suppress(AttributeError, ImportError, OSError):
        if _file is None and not (faulthandler.is_enabled() or any(_crash_handlers())):
            _file = LogFile(path)
            faulthandler.enable(_file.fd)
            _handlers = _crash_handlers()
            _patches.add("faulthandler, for the stacks of a crash", _disable)
        elif _file and _file.status() and not (_file.path == path and _file.is_in_place()):
            _remove_if_empty()
            _file.move_to(path)


def stop(owner: object = None) -> None:
    """With an `owner`, only if the file is that one's."""
    if owner in (None, _owner):
        _remove_if_empty()
        _patches.undo()


def _remove_if_empty() -> None:
    with suppress(OSError):
        if _file and _file.is_in_place() and os.path.getsize(_file.path) == 0:
            os.unlink(_file.path)


def _disable() -> None:
    global _file
    file, _file = _file, None
    if file and _crash_handlers() == _handlers:
        faulthandler.disable()
        file.close()
    elif file and file.status():  # The handler that came later may still pass a crash on to faulthandler.
        with suppress(OSError):
            file.move_to(os.devnull)


lifetime.after_fork_in_child.append(_patches.undo)  # A child's crash is not the rank's.
