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
# Each is timed once in a new process, as it runs in a job.
PARTS = """
import os, time
import rankfilter.identity.current, rankfilter.write.format.values, rankfilter.write.monitor.watch
import rankfilter.write.handlers.log_file
from rankfilter.write.handlers.file_name import FileName
from rankfilter.write.stamps import own_origin
name, origin = FileName("logs/{rank}.jsonl"), own_origin()
times = [time.perf_counter()]
from rankfilter.identity import launch
from rankfilter.write.handlers import claims, setup
times.append(time.perf_counter())
launch.describe(), setup.describe()
times.append(time.perf_counter())
claims.settle(name, origin)
times.append(time.perf_counter())
print(*(after - before for before, after in zip(times, times[1:])))
"""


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


def print_parts(env):
    """With this checkout's commit to read, and a training script's arguments and variables."""
    env = {**env, **{f"NCCL_SETTING_{number}": "1" for number in range(20)}}
    arguments = [word for number in range(20) for word in (f"--option-{number}", "text" if number % 2 else "0.1")]
    Path(".git").symlink_to(CONFIG.parent.parent / ".git")
    command = [sys.executable, "-c", PARTS, *arguments]
    rounds = [map(float, subprocess.check_output(command, env=env).split()) for _ in range(ROUNDS)]
    titles = ("  importing the next two", "  `launch` and `setup`", "  the claim to the file")
    for title, times in zip(titles, zip(*rounds, strict=True), strict=True):
        print(f"{title:<28}{min(times) * 1e3:6.1f} ms")


def main(folder):
    os.chdir(folder)
    env = {**os.environ, "RANK": "1", "WORLD_SIZE": "2", "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
    bare = best_start(env)
    print(f"{'python -c pass':<28}{bare:6.1f} ms")
    for title, flags in {"under run": [], "under run --config": ["--config", CONFIG]}.items():
        ours = best_start(environment_under(sys.executable, "-m", "rankfilter", "run", *flags, "--", env=env))
        print(f"{title:<28}{ours:6.1f} ms  {ours / bare:4.1f} times, {ours - bare:.0f} ms more")
    print_parts(env)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
