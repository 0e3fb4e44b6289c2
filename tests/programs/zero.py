"""Trains under DeepSpeed ZeRO-3 on CPU, and logs what `checksum` makes of the sharded model."""

import logging

import deepspeed
import torch

from rankfilter import events, run_once

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Compiling it would take minutes.
log = logging.getLogger("job")
model = torch.nn.Linear(8, 8)
zero = {"stage": 3, "stage3_param_persistence_threshold": 10}  # The bias stays whole, and the weight does not.
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
before = events.checksum(engine)
engine.backward(engine(torch.ones(1, 8)).sum())
engine.step()
try:
    events.checksum(engine.state_dict())
except ValueError as error:
    refusal = str(error)
log.info("trained", extra={"before": before, "after": events.checksum(engine), "refusal": refusal})
log.error("an error on rank %d; the primary is %d", engine.global_rank, run_once(lambda: engine.global_rank))
