"""Two roles of two ranks on Ray. The argument says what goes wrong, or how the job is set up."""

import logging
import os
import signal
import sys
import time

import ray

case = sys.argv[1]
log = logging.getLogger("job")


class Worker:
    def __init__(self, rank):
        self.rank = rank
        if case != "verl":  # As OpenRLHF does it.
            logging.basicConfig(level=logging.INFO)
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0")

    def work(self, step):
        role = type(self).__name__
        if step == 1 and case in ("healthy", "hook"):
            log.error(f"disk {('full', 'slow', 'gone', 'busy')[self.rank + 2 * (role == 'Critic')]}")
        if (step, role, self.rank) == (1, "Critic", 1):
            if case in ("raises", "caught"):
                raise ValueError("bad batch")
            if case == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
        log.info("step %d done", step)
        return os.environ.get("OWN"), os.environ.get("HOOKED")


@ray.remote(num_cpus=0)
class Policy(Worker):
    pass


@ray.remote(num_cpus=0)
class Critic(Worker):
    pass


def start(kind, rank):
    variables = {"RANK": str(rank), "WORLD_SIZE": "2", "RAY_LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    variables |= {"WG_BACKEND": "ray", "WG_PREFIX": "actor_rollout" if kind is Policy else "critic"}
    return (kind.options(runtime_env={"env_vars": variables}) if case == "verl" else kind).remote(rank)


def train():
    import torch
    import torch.distributed as dist

    for step in range(3):
        if (step, dist.get_rank()) == (2, 1):
            raise ValueError("bad batch")
        dist.all_reduce(torch.ones(1))
        log.info("step %d done", step)


if case == "hook":
    variables = {"RANKFILTER_LOG_DIR": os.path.abspath("logs")}
    ray.init(runtime_env={"worker_process_setup_hook": "rankfilter.configure", "env_vars": variables})
elif case == "healthy":
    ray.init(
        runtime_env={"env_vars": {"OWN": "kept"}, "worker_process_setup_hook": lambda: os.environ.update(HOOKED="yes")}
    )
else:
    ray.init()
if case == "train":
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    run_config = RunConfig(storage_path=os.path.abspath("results"))
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=run_config).fit()
workers = [start(kind, rank) for kind in (Policy, Critic) for rank in range(2)]
for step in range(3):
    try:
        answers = ray.get([worker.work.remote(step) for worker in workers])
    except ValueError:
        if case != "caught":
            raise
print(*set(answers))
time.sleep(1)  # Ray forwards its workers' lines a little late.
if case == "driver raises":
    raise KeyError("no such run")
