"""Resident memory while a quiet rank logs a million distinct messages, beside python-json-logger.

    python benchmarks/write_memory.py

The exit status is 1 if rankfilter's grows by over 1 MB in the last three quarters.
"""

import logging
import os
import resource
import subprocess
import sys

MESSAGES = 1_000_000


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(side):
    if side == "rankfilter":
        import rankfilter

        logging.root.addFilter(rankfilter.RankFilter(backlog=20))
        handler = rankfilter.RankFileHandler(os.devnull)
    else:
        from pythonjsonlogger.json import JsonFormatter

        handler = logging.FileHandler(os.devnull)
        handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    log, sizes = logging.getLogger("train"), [peak_mb()]
    for i in range(1, MESSAGES + 1):
        log.info(f"step {i}")
        if i % (MESSAGES // 4) == 0:
            sizes.append(peak_mb())
    print(*sizes)


def main():
    print(f"{'peak MB after':<20}", *(f"{MESSAGES * quarter // 4:>9}" for quarter in range(5)))
    env, rows = {**os.environ, "RANK": "1", "WORLD_SIZE": "2"}, {}
    for side in ("rankfilter", "python-json-logger"):
        rows[side] = [float(mb) for mb in subprocess.check_output([sys.executable, __file__, side], env=env).split()]
        print(f"{side:<20}", *(f"{mb:9.1f}" for mb in rows[side]))
    ours, peer = rows.values()
    print(f"ratio at the end: {ours[-1] / peer[-1]:.2f}")
    return 0 if ours[-1] - ours[1] <= 1 else 1


if __name__ == "__main__":
    sys.exit(measure(sys.argv[1]) if sys.argv[1:] else main())
