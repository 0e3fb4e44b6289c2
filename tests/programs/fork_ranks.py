"""A launcher that imports torch once for all its ranks, which takes most of a small job's time.

fork_ranks.py RANKS PORT SCRIPT [ARGUMENT...]
"""

import os
import re
import runpy
import signal
import sys
from pathlib import Path

import torch  # noqa: F401


def import_what_is_needed(script):
    """DDP, FSDP, the optimizers and the compiler import dynamo, which takes as long as torch itself."""
    if re.search("DistributedDataParallel|fsdp|optim|compile", Path(script).read_text(encoding="utf-8")):
        import torch._dynamo  # noqa: F401


def launch(size, port, *command):
    """Never returns. The first rank that fails ends the job."""
    sys.argv, ranks = list(command), set()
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


if __name__ == "__main__":
    import_what_is_needed(sys.argv[3])
    launch(*sys.argv[1:])
