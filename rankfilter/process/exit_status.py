"""Changes the status of a process that is already exiting.

Python has no way to do that. `os._exit` would skip the rest of its shutdown, in which open files are flushed. So the
change is left to the C library's `exit`, which runs after all of that.
"""

import sys


def change_to(status: int) -> None:
    """Call it from an exit handler. Raises if this Python has no ctypes."""
    import ctypes

    libc = ctypes.CDLL(None)
    register = libc["__cxa_atexit"]
    register.argtypes = [ctypes.c_void_p] * 3
    # There a handler may call `exit` again. The remaining handlers then run, and the new status counts.
    if sys.platform == "darwin" or hasattr(libc, "gnu_get_libc_version"):
        register(libc.exit, status, None)
    else:
        register(libc._exit, status, None)
        register(libc.fflush, None, None)  # The last to be registered runs first.
