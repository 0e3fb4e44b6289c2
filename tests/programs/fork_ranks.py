"""A launcher that imports torch once for all its ranks, which takes most of a small job's time.

fork_ranks.py RANKS PORT SCRIPT [ARGUMENT...]
"""

import gc
import os
import runpy
import signal
import sys

import torch._dynamo  # noqa: F401 (DDP and the optimizers import it)

size, port, *sys.argv = sys.argv[1:]
gc.freeze()
ranks = set()
for rank in range(int(size)):
    if not (pid := os.fork()):
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port
        )
        sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    ranks.add(pid)
while ranks:
    pid, status = os.wait()
    ranks.remove(pid)
    if status:
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
        os._exit(1)
os._exit(0)
