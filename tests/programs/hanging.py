"""A job of four ranks that hangs at step 3, or only seems to, in the way that its argument names.

It goes on when the file `go` exists. With a second argument, `plain`, it does without DDP, and so starts sooner.
"""

import asyncio
import concurrent.futures
import copy
import ctypes
import http.server
import logging
import multiprocessing.pool
import os
import pdb
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

import rankfilter

way, log = sys.argv[1], logging.getLogger("train")
if "RANKFILTER_RUN" not in os.environ:
    rankfilter.configure(log_dir="logs", stall_after=3)
dist.init_process_group("gloo")
rank = dist.get_rank()
pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
has_ddp = sys.argv[2:] != ["plain"]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)) if has_ddp else None


def wait_for_go():
    while not os.path.exists("go"):
        time.sleep(0.2)


def spin():
    nested = [[[[[[1]]]]]]
    while True:
        copy.deepcopy([nested, {1: nested}] * 9)


def report_memory():
    while True:
        log.info("memory in use"), print("memory in use"), time.sleep(0.2)


class SlowDisk:
    def write(self, data):
        with open(os.devnull, "wb") as file:
            time.sleep(len(data) / 8e6)
            return file.write(data)

    def flush(self):
        pass


def read_sample(batch):
    if way == "loader" and rank == 2 and batch == [3]:
        wait_for_go()


def be_late():
    if way in ("ddp", "subgroup", "pipeline", "async pipeline", "async", "two late", "timer", "level", "handler"):
        wait_for_go()
    elif way == "asyncio":
        asyncio.run(asyncio.sleep(600))
    elif way == "future and timer":
        concurrent.futures.ThreadPoolExecutor().submit(wait_for_go).result()
    elif way == "thread pool":
        multiprocessing.pool.ThreadPool(2).map(lambda _: (print("a batch is done"), time.sleep(0.5)), range(9999))
    elif way == "saving":
        while not os.path.exists("go"):
            torch.save([torch.ones(1 << 19) for _ in range(80)], SlowDisk())
    elif way == "busy":
        spin()
    elif way == "gil":
        ctypes.PyDLL(None).sleep(600)
    elif way == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif way == "debugger":
        pdb.Pdb(stdin=os.fdopen(os.pipe()[0]), stdout=sys.stdout).set_trace()
    elif way == "server":
        http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler).serve_forever()
    while way in ("evaluating", "printing") and not os.path.exists("go"):
        print("a batch is done"), time.sleep(0.3)


def pass_on():
    send, receive = (dist.isend, dist.irecv) if way == "async pipeline" else (dist.send, dist.recv)
    for call, peer in [(receive, rank - 1), (send, rank + 1)]:
        work = call(torch.ones(1), peer) if 0 <= peer < 4 else None
        if isinstance(work, dist.Work):
            work.wait()


if way.endswith("timer"):
    threading.Thread(target=report_memory, daemon=True).start()
if way == "handler":
    signal.signal(signal.SIGTERM, lambda *_: (log.info("asked to stop"), sys.exit(0)))
late = {"two late": (1, 3), "level": range(4), "printing": range(4), "server": range(4)}.get(way, (2,))
loader = torch.utils.data.DataLoader(range(5), num_workers=int(way == "loader"), collate_fn=read_sample)
for step, _ in enumerate(loader):
    if step == 3 and rank in late:
        be_late()
    if step == 3 and way == "run_once":
        rankfilter.run_once(wait_for_go, rank=2)
    if step == 3 and way == "deadlock":
        dist.recv(torch.ones(1), (rank + 1) % 4)
    if way == "subgroup":
        dist.all_reduce(torch.ones(1), group=pairs[rank // 2])
    if way.endswith("pipeline"):
        pass_on()
    if way == "async":  # As with NCCL, the rank waits at some later line.
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        while not future.done():
            time.sleep(0.2)
    elif has_ddp:
        model(torch.ones(2)).sum().backward()
    else:
        dist.all_reduce(torch.ones(1))
    log.info("step %d done", step)
dist.destroy_process_group()
