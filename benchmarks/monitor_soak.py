"""Sends SIGTERM to many busy processes that have a monitor, and counts how they end.

    python benchmarks/monitor_soak.py [COUNT]

Each has four busy threads and forks again and again, while its monitor looks ten times a second. Half of them have a
handler that lets them end their step and exit with 7, and the others must die of the signal. Any output is a fault too.
"""

import collections
import os
import platform
import random
import shutil
import signal
import sys
import tempfile
import time

import rankfilter

BUSY = """
import copy, logging, os, signal, sys, threading, warnings, rankfilter
rankfilter.configure(log_dir="logs", stall_after=0.1)
warnings.filterwarnings("ignore", ".*multi-threaded")  # This program has threads of its own.
def busy():
    while True:
        copy.deepcopy([[[[[{1: [2]}]]]]] * 5)
for _ in range(4):
    threading.Thread(target=busy, daemon=True).start()
asked_to_stop = []
if has_handler:
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.append(True))
os.write(ready, b"x")
while not asked_to_stop:
    os._exit(0) if not (child := os.fork()) else os.waitpid(child, 0)
logging.debug("saving a checkpoint"), sys.exit(7)
"""


def one_ending(has_handler, wait):
    reader, ready = os.pipe()
    if not (pid := os.fork()):
        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        os.environ["RANK"] = "0"
        exec(BUSY, {"has_handler": has_handler, "ready": ready})
    os.close(ready), os.read(reader, 1), os.close(reader)
    time.sleep(wait)
    os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + 10
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(ended[1])


def main(count):
    assert rankfilter.configure  # Imported once, before the forks.
    waits = random.Random(0)
    endings = collections.Counter((n % 2, one_ending(n % 2, waits.uniform(0.05, 0.35))) for n in range(count))
    wrong = {case: number for case, number in endings.items() if case not in ((1, 7), (0, -signal.SIGTERM))}
    with open("output") as file:
        output = file.read()
    print(f"Python {platform.python_version()}: {count} signals, wrong endings: {wrong or 'none'}")
    print(output[:2000], end="")
    return int(bool(wrong or output))


if __name__ == "__main__":
    folder = tempfile.mkdtemp()  # The forks pass through here too, so no `with` may remove it.
    os.chdir(folder)
    status = main(int(sys.argv[1]) if sys.argv[1:] else 500)
    shutil.rmtree(folder)
    sys.exit(status)
