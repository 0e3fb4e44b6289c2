"""What a trivial `run_once` costs in wall-clock time, beside torch's own way to share a result.

torchrun --nproc-per-node 4 benchmarks/run_once.py
"""

import time

import torch.distributed as dist

import rankfilter

CALLS = 2_000


def mean_ms(call):
    call()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    dist.barrier()
    return (time.perf_counter() - start) / CALLS * 1e3


if __name__ == "__main__":
    dist.init_process_group("gloo")
    ours = mean_ms(lambda: rankfilter.run_once(lambda: 1))
    peer = mean_ms(lambda: dist.broadcast_object_list([1]))
    if rankfilter.is_primary():
        print(f"{dist.get_world_size()} ranks: run_once {ours:.2f} ms, ", end="")
        print(f"broadcast_object_list {peer:.2f} ms, ratio {ours / peer:.1f}")
    dist.destroy_process_group()
