"""Reads where a rank was from a traceback or a stack."""

import re
from typing import NamedTuple

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}),? in (\S+)')
_FUNCTIONS = "distributed_c10d.py"  # torch's collectives are defined there.
_WAITS_FOR_OTHERS = re.compile(r"distributed_c10d\.py|nn/parallel/distributed\.py|rendezvous\.py|rankfilter/primary")
_PLUMBING = re.compile(r"c10d_logger\.py|distributed_c10d\.py|/rankfilter/(?:comms|process)/")
_LIBRARY = re.compile(
    r"^<(?!string|stdin)|/(?:site|dist)-packages/|/lib(?:64)?/python3[\d.t]*/|"
    r"/rankfilter/(?:comms|events|identity|primary|process|startup|write)/"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        """Whether it is in the program itself, and not in Python or in an installed library."""
        return not _LIBRARY.search(self.file)

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}, in {self.function}'


class Collective(NamedTuple):
    """A place in the program that waits for other ranks."""

    op: str
    caller: Frame | None


def frames_in(text: str) -> list[Frame]:
    return [Frame(file, int(line), function) for file, line, function in _FRAME.findall(text)]


def is_reporting(frame: Frame) -> bool:
    """Whether it is that of a hook for uncaught exceptions."""
    return frame.file.endswith("capture/exceptions.py") or "excepthook" in frame.function


def collective_in(frames: list[Frame]) -> Collective | None:
    """The one that the innermost frames are in. `frames` begin with the outermost."""
    for place, frame in enumerate(frames):
        if frame.file.endswith(_FUNCTIONS) and not is_reporting(frame):
            callers = [outer for outer in frames[:place] if not _PLUMBING.search(outer.file)]
            return Collective(frame.function, callers[-1] if callers else None)
    if frames and frames[-1].function == "_engine_run_backward":
        return Collective("backward", None)
    # DDP's forward calls the model, so it waits only if it is innermost. So does `run_once` with its function.
    if frames and _WAITS_FOR_OTHERS.search(frames[-1].file):
        return Collective(frames[-1].function, None)
    return None
