"""Runs real processes for the tests, and reads what they wrote."""

import importlib.util
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import orjson
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE_CONFIG = ROOT / "examples" / "logging.yaml"
STAMPS = [
    *("timestamp", "level", "logger", "message", "rank", "local_rank", "world_size"),
    *("role", "node", "pid", "run_id", "seq", "dedup_key"),
]
# Whatever else the machine has, a launcher's variables above all, stays out of the tests.
# So does PYTHONDONTWRITEBYTECODE, with which each of a thousand Pythons would compile rankfilter anew.
KEPT_VARIABLES = ("PATH", "HOME", "LANG", "LC_", "TMP", "PYTHONPATH", "PYTEST_", "LD_", "SYSTEMROOT")
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
TRACKERS_OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",  # They would ask cloud metadata servers about the machine.
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
RANKFILTER = [sys.executable, "-m", "rankfilter"]
# The first lines of a script that sets logging up as the README does.
SET_UP = f"""
import logging, logging.config, os, sys, yaml
logging.config.dictConfig(yaml.safe_load(open({str(EXAMPLE_CONFIG)!r})))
log = logging.getLogger("job")
"""
# Each pytest worker has ports of its own. Their order is random, so that two runs of pytest seldom meet.
_PORTS_PER_WORKER = 500
_FIRST_PORT = 20_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 18 * _PORTS_PER_WORKER
_OWN_PORTS = itertools.cycle(random.sample(range(_FIRST_PORT, _FIRST_PORT + _PORTS_PER_WORKER), _PORTS_PER_WORKER))


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if name.startswith(KEPT_VARIABLES)}
    return {**kept, **OFFLINE, **{name: str(value) for name, value in variables.items()}}


def quick_torch():
    """The variables with which a Python imports torch sooner."""
    folders = [str(ROOT / "tests/site"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def script(*parts, name="script.py"):
    """Write a script into the working directory, which is the test's own."""
    Path(name).write_text("\n".join(map(textwrap.dedent, parts)), encoding="utf-8")
    return name


@contextmanager
def started(*command, env=None, **options):
    """A process in a group of its own, all of which is gone when the block ends."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    command = list(map(str, command))
    with subprocess.Popen(command, env=environment(**env or {}), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:  # A launcher gets the chance to end its workers.
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, status=0, timeout=180):
    out, err = (data.decode(errors="replace") if data else "" for data in process.communicate(timeout=timeout))
    assert status is None or process.returncode == status, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*command, status=0, timeout=180, **options):
    with started(*command, **options) as process:
        return finish(process, status, timeout)


def python(*parts, **options):
    return run(sys.executable, script(*parts), **options)


def under_run(*parts, flags=(), **options):
    """Run a script under `rankfilter run`."""
    return run(*RANKFILTER, "run", *flags, "--", sys.executable, script(*parts), **options)


def wait_for(condition, seconds=90, every=0.05):
    """What `condition` gives, once that is true."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not come to pass in time"
        time.sleep(every)
    return found


def free_port():
    """A port that stays free while a job starts.

    The system may give a port from `bind(0)` to another test's connection at any moment, so these lie below that range.
    """
    for port in itertools.islice(_OWN_PORTS, _PORTS_PER_WORKER):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("all ports of this pytest worker are in use")


def torchrun(ranks, *arguments, port=None):
    """The command line of a torchrun on loopback."""
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *arguments]


def forked(ranks, *arguments):
    """As `torchrun`, but quicker, for a test that isn't about the launcher."""
    return [sys.executable, ROOT / "tests/programs/fork_ranks.py", ranks, free_port(), *arguments]


def two_agents(first, second, program, ranks=2):
    """Run one job as two nodes on loopback, each agent with options of its own. Returns their stderr."""
    port = free_port()
    commands = [
        torchrun(ranks, "--nnodes=2", f"--node-rank={node}", *options, program, port=port)
        for node, options in enumerate([first, second])
    ]
    with started(*commands[0]) as one, started(*commands[1]) as other:
        return finish(one).stderr + finish(other).stderr


def each_rank():
    """Become each rank in turn, of two nodes with four ranks each: six trainers, then two producers."""
    for rank in range(8):
        role, role_rank, role_size = ("trainer", rank, 6) if rank < 6 else ("producer", rank - 6, 2)
        os.environ.update(RANK=str(rank), WORLD_SIZE="8", LOCAL_RANK=str(rank % 4), LOCAL_WORLD_SIZE="4")
        os.environ.update(ROLE_NAME=role, ROLE_RANK=str(role_rank), ROLE_WORLD_SIZE=str(role_size))
        yield rank


def exhaustive(*values, **options):
    """A costly case of a parametrized test, which the default run leaves out. Another case must stand for it there."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}; install the extra `frameworks`")


def strict(line):
    """Parse one line as the strictest reader would: no NaN, lone surrogate or repeated key."""

    def unique(pairs):
        assert len({key for key, _ in pairs}) == len(pairs), f"a key is repeated in {line[:500]}"
        return dict(pairs)

    orjson.loads(line)
    return json.loads(line, object_pairs_hook=unique)


def records(text):
    """The JSON lines in a console's output."""
    return [strict(line) for line in text.split("\n") if line.startswith('{"')]


def read(path, notes=False):
    """A rank file's records. Every line must be JSON."""
    found = [strict(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]
    return [record for record in found if notes or "lifecycle" not in record]


def messages(found):
    return [record["message"] for record in (records(found) if isinstance(found, str) else found)]


def rank_files(folder="logs"):
    return sorted(path.name for path in Path(folder).glob("*.jsonl"))
