"""A small job in the shape of reinforcement learning on Ray: rollout workers make samples, and trainers learn.

    rankfilter run --format text -- python examples/ray_roles.py
    rankfilter why logs/

Each group counts its ranks from 0, and sets them as verl and OpenRLHF do. The roles come from the actors' classes.
With `--fail`, rank 1 of the rollout workers raises at step 2.
"""

import logging
import os
import random
import sys

import ray

log = logging.getLogger("rl")


class Worker:
    def __init__(self, rank: int, size: int) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        self.rank = rank


@ray.remote(num_cpus=0)
class Rollout(Worker):
    def sample(self, step: int, fails: bool) -> list[float]:
        if fails and (self.rank, step) == (1, 2):
            raise ValueError("the prompt is too long")
        rewards = [random.random() for _ in range(8)]
        log.info("step %d: made %d samples", step, len(rewards))
        return rewards


@ray.remote(num_cpus=0)
class Trainer(Worker):
    def learn(self, step: int, rewards: list[float]) -> None:
        log.info("step %d: mean reward %.2f", step, sum(rewards) / len(rewards))


def main() -> None:
    ray.init()
    rollouts = [Rollout.remote(rank, 2) for rank in range(2)]
    trainers = [Trainer.remote(rank, 2) for rank in range(2)]
    for step in range(4):
        samples = ray.get([rollout.sample.remote(step, "--fail" in sys.argv) for rollout in rollouts])
        ray.get([trainer.learn.remote(step, own) for trainer, own in zip(trainers, samples, strict=True)])
    log.info("done")


if __name__ == "__main__":
    main()
