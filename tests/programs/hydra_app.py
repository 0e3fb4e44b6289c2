"""A Hydra program with a DataLoader, whose rank 1 crashes at the end."""

import logging
import warnings

import hydra
import torch
import torch.distributed as dist

log = logging.getLogger("job")


def in_worker(number):
    log.info("in a DataLoader worker")


@hydra.main(version_base=None)
def main(config):
    dist.init_process_group("gloo")
    list(torch.utils.data.DataLoader(range(2), num_workers=1, worker_init_fn=in_worker))
    log.warning("a warning from job")
    warnings.warn("a warning from warnings", stacklevel=1)
    if dist.get_rank() == 0:
        log.error("an error on rank 0")
    dist.barrier()
    if dist.get_rank() == 1:
        raise RuntimeError("an error on rank 1")


if __name__ == "__main__":
    main()
