"""Rank 1 fails in the way that the argument names. The others only wait, and need no torch for that."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

fault, rank = sys.argv[-1], int(os.environ["RANK"])
attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def on_sigterm(number, frame):
    raise RuntimeError("preempted")


if fault.startswith("SIG"):
    signal.signal(signal.SIGTERM, on_sigterm)
for step in range(200):
    logging.getLogger("train").info("step %d done", step)
Path(f"ready-{attempt}-{rank}").touch()
if fault == "healthy":
    sys.exit()
while rank == 1 and not Path(f"ready-{attempt}-0").exists():
    time.sleep(0.05)
if rank == 1 and fault == "SIGKILL":
    os.kill(os.getpid(), signal.SIGKILL)
if rank == 1 and fault == "SIGTERM to the launcher":
    os.kill(os.getppid(), signal.SIGTERM)
elif rank == 1:
    raise ValueError(f"bad batch in attempt {attempt}")
time.sleep(600)
