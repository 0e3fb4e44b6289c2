"""Runs torchrun agents on loopback that stand for the pods of a Job, and gives their logs as kubectl does."""

import datetime
import itertools
import os
import signal
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import psutil

import jobs

PROGRAM = """
import datetime, logging, os, sys, time, torch, torch.distributed as dist
if "CONFIGURE" in os.environ:
    import rankfilter
    rankfilter.configure(log_dir="logs", format=os.environ["CONFIGURE"])
fault, _, at_fault = os.environ.get("FAULT", "").partition(" ")
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=600))
def load_batch():
    time.sleep(600)
for step in range(1, 9 if fault in ("", "raise", "hang") else 10**6):
    if step == 8 and str(dist.get_rank()) == at_fault:
        if fault == "raise":
            raise KeyError("shard 7")
        load_batch()
    dist.all_reduce(torch.ones(1), group=group)
    if step <= 7 or not fault:
        logging.getLogger("train").info("loss 0.5", extra={"step": step})
    time.sleep(0.02)
dist.destroy_process_group()
"""


class Pod:
    """`lines` are the times and texts of what its stdout and stderr have shown."""

    def __init__(self, name, process):
        self.name, self.process, self.lines = name, process, []
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.lines.append((datetime.datetime.now(datetime.timezone.utc), line.decode().rstrip("\n")))

    def has(self, text):
        return any(text in line for _, line in self.lines)

    def kill(self):
        """All its processes are stopped first, so that none sees another die."""
        with suppress(psutil.NoSuchProcess):
            agent = psutil.Process(self.process.pid)
            everyone = [agent, *agent.children(recursive=True)]
            for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), everyone):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def wait(self):
        self.process.wait(180)
        self._reader.join()


@contextmanager
def job(*flags, **env):
    """Two pods of two ranks, each in a folder of its own.

    With CONFIGURE, the program sets logging up in that format, without `run`.
    """
    program, port, pods = os.path.abspath(jobs.script(PROGRAM, name="train.py")), jobs.free_port(), []
    run = [] if "CONFIGURE" in env else [*jobs.RANKFILTER, "run", *flags, "--"]
    with ExitStack() as stack:
        for index in range(2):
            os.mkdir(name := f"train-{index}-abcde")
            torchrun = jobs.torchrun(2, "--nnodes=2", f"--node-rank={index}", program, port=port)
            process = stack.enter_context(jobs.started(*run, *torchrun, env=env, cwd=name, stderr=subprocess.STDOUT))
            pods.append(Pod(name, process))
            stack.callback(pods[-1].wait)
            stack.callback(lambda pod=pods[-1]: pod.process.poll() is None and pod.kill())
        yield pods


def kubectl_logs(pods, *, timestamps=False, follow=False, tail=None):
    """As `kubectl logs --prefix -l ...`: one pod after another, or interleaved if it follows them."""
    lines = [(time, pod.name, text) for pod in pods for time, text in pod.lines[-(tail or 0) :]]
    lines = sorted(lines, key=lambda line: line[0]) if follow else lines
    stamp = "%Y-%m-%dT%H:%M:%S.%f000Z " if timestamps else ""
    return "".join(f"[pod/{name}/train] {time.strftime(stamp)}{text}\n" for time, name, text in lines)
