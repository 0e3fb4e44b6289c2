"""A job that only prints, and knows nothing of rankfilter. Rank 2 misses a shard, and goes on.

rankfilter run --format text -- torchrun --nproc-per-node 3 examples/prints.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
for step in (1, 2):
    if step == 2 and dist.get_rank() == 2:
        print("ERROR: shard 2 is missing; using the last batch again")
    loss = model(torch.ones(4, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss:.3f}")
    dist.barrier()
dist.destroy_process_group()
