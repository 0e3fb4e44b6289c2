"""What `rankfilter run` adds to the start of each Python process, in wall-clock time.

python benchmarks/run_startup.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 20
CONFIG = Path(__file__).resolve().parent.parent / "examples" / "logging.yaml"


def environment_under(*command, env):
    dump = subprocess.check_output([*command, "env", "-0"], env=env, text=True)
    return dict(item.split("=", 1) for item in dump.split("\0") if item)


def best_start(env):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def main(folder):
    os.chdir(folder)
    env = {**os.environ, "RANK": "1", "WORLD_SIZE": "2", "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
    bare = best_start(env)
    print(f"{'python -c pass':<28}{bare:6.1f} ms")
    for title, flags in {"under run": [], "under run --config": ["--config", CONFIG]}.items():
        ours = best_start(environment_under(sys.executable, "-m", "rankfilter", "run", *flags, "--", env=env))
        print(f"{title:<28}{ours:6.1f} ms  {ours / bare:4.1f} times, {ours - bare:.0f} ms more")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
