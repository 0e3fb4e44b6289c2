"""What a print costs under `rankfilter run`, beside the same program without it; and how fast `--stdio` relays.

Each figure is the best of several runs, in CPU time. No two lines are equal.
"""

import os
import subprocess
import sys
import tempfile
import time

PRINTS = """
import sys, time
lines = [{line} for n in range(20_000)]
best = 1e9
for _ in range(5):
    start = time.process_time()
    for line in lines:
        print(line)
    best = min(best, time.process_time() - start)
    lines = [line + "." for line in lines]
open("seconds", "w").write(str(best / len(lines)))
"""
LINES = {
    "a step": 'f"iter {n}: loss {n / 7e3:.4f}, time {n % 97}.25ms, mfu 31.20%"',
    "a dict": 'str({"loss": n / 7e3, "grad_norm": n / 3e3, "learning_rate": 5e-05, "epoch": n / 1e4})',
    "an error rate": 'f"epoch {n}: train error: {n / 7e5:.4f}"',
}
FLOOD_LINES = 500_000
FLOOD = f"""
import os
for n in range({FLOOD_LINES} // 100):
    line = b"gpu-07:41:%d [0] net_ib.cc:1696 NCCL {{level}} NET/IB : retry " % n
    os.write(2, b"".join(line + b"%d\\n" % k for k in range(100)))
"""
RUN = [sys.executable, "-m", "rankfilter", "run"]


def run(prefix: list[str], code: str, rank: int) -> tuple[float, str]:
    """The seconds until the console was closed, and what the program has measured."""
    with tempfile.TemporaryDirectory() as folder:
        start, variables = time.perf_counter(), os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"}
        command = [*prefix, sys.executable, "-c", code]
        with subprocess.Popen(
            command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as job:
            while job.stdout.read(1 << 16):
                pass
        seconds, path = time.perf_counter() - start, os.path.join(folder, "seconds")
        return seconds, open(path).read() if os.path.exists(path) else ""


def main() -> None:
    for name, line in LINES.items():
        code = PRINTS.format(line=line)
        plain, shown, quiet = (
            1e6 * min(float(run(prefix, code, rank)[1]) for _ in range(3))
            for prefix, rank in (([], 0), ([*RUN, "--"], 0), ([*RUN, "--"], 1))
        )
        print(f"{name}: {plain:.1f} µs alone; {shown - plain:.1f} µs more if shown, {quiet - plain:.1f} µs if quiet")
    for level in ("INFO", "WARN"):
        for rank in (0, 1):
            seconds = min(run([*RUN, "--stdio", "--"], FLOOD.format(level=level), rank)[0] for _ in range(2))
            print(f"--stdio, NCCL {level} on rank {rank}: {FLOOD_LINES / seconds:,.0f} lines a second")


if __name__ == "__main__":
    main()
