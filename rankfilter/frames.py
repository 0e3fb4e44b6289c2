"""Tells from a stack where a rank is. The monitor and the commands that read logs share it."""

import functools
import ntpath
import re
from collections.abc import Sequence
from typing import NamedTuple

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}),? in (\S+)')
_FILE_OF_COLLECTIVES = "distributed_c10d.py"  # It is torch's.
_WAITS_FOR_OTHERS = re.compile(r"distributed_c10d\.py|nn/parallel/distributed\.py|rendezvous\.py|rankfilter/primary")
_PLUMBING = re.compile(r"c10d_logger\.py|distributed_c10d\.py|/rankfilter/(?:comms|process)/")
_LIBRARY = re.compile(
    r"""
    ^<(?!string|stdin|ipython)
    | \b(?:site|dist)-packages[/\\] | /lib(?:64)?/python3[\d.t]*/ | \\Lib\\
    | /bin/[^/.]+$  # A package's command, such as torchrun.
    | \.(?:pyx|pxi)$  # Cython's frames have no whole path that would tell.
    | (?:^|/)torch/(?:_\w+|autograd|cuda|distributed|multiprocessing|nn|optim|utils)[/.]  # Built from its source.
    | /torchinductor_[^/]*/ | /transformers_modules/  # Generated and downloaded code.
    | /rankfilter/(?:comms|events|identity|primary|process|startup|write)/
    """,
    re.VERBOSE,
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        """Whether it is in the program itself, and not in Python or in an installed library."""
        return _is_users(self.file)

    @property
    def place(self) -> str:
        """As in `train.py:41 in step`."""
        return f"{ntpath.basename(self.file)}:{self.line} in {self.function}"

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}, in {self.function}'


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    return not _LIBRARY.search(file)


class Collective(NamedTuple):
    """A place in the program that waits for other ranks."""

    op: str
    caller: Frame | None


def frames_in(text: str) -> list[Frame]:
    return [Frame(file, int(line), function) for file, line, function in _FRAME.findall(text)]


def is_reporting(frame: Frame) -> bool:
    """Whether it is that of a hook for uncaught exceptions."""
    return frame.file.endswith(("capture/exceptions.py", "write/crashes.py")) or "excepthook" in frame.function


def collective_in(frames: Sequence[Frame]) -> Collective | None:
    """The one that the innermost frames are in. `frames` begin with the outermost."""
    for depth, frame in enumerate(frames):
        if frame.file.endswith(_FILE_OF_COLLECTIVES) and not is_reporting(frame):
            callers = [outer for outer in frames[:depth] if not _PLUMBING.search(outer.file)]
            return Collective(frame.function, callers[-1] if callers else None)
    if frames and _runs_autograd(frames[-1]):
        return Collective("backward", None)
    # DDP's forward calls the model, so it waits only if it is innermost. So does `run_once` with its function.
    if frames and _WAITS_FOR_OTHERS.search(frames[-1].file):
        return Collective(frames[-1].function, None)
    return None


def _runs_autograd(frame: Frame) -> bool:
    """torch 2.1 calls the engine straight from `backward`."""
    is_old_backward = frame.function == "backward" and frame.file.endswith("torch/autograd/__init__.py")
    return is_old_backward or frame.function == "_engine_run_backward"


def place_in(frames: Sequence[Frame]) -> str:
    """The innermost line of the program's own. A program that is installed as a library has only its other lines."""
    for frame in reversed(frames):
        if frame.is_users:
            return frame.place
    if (collective := collective_in(frames)) and collective.caller:
        return collective.caller.place
    return frames[-1].place if frames else ""
