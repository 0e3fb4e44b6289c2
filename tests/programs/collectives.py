"""Runs every communication function on 4 ranks, with the profiler and without, and checks what it counted."""

import inspect
import json
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed import all_reduce as imported_early

from rankfilter import comms

warnings.simplefilter("ignore")
if sys.argv[1:] == ["fallback"]:
    del torch._C._dispatch_keyset_full_after
dist.init_process_group("gloo")
rank, peer = dist.get_rank(), dist.get_rank() ^ 1
FIRST, SECOND = ("send", "recv") if rank < peer else ("recv", "send")


def floats(count):
    return torch.arange(count, dtype=torch.float32) + rank


def chunks(count=10):
    return [floats(count) for _ in range(4)]


def exchange(send, recv):
    def run(own, other):
        steps = {"send": lambda: send(own, peer), "recv": lambda: recv(other, peer)}
        results = [steps[FIRST](), steps[SECOND]()]
        return [(r.wait(), r.is_completed()) if isinstance(r, dist.Work) else r for r in results]

    return run


def batch(own, other):
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, other, peer)]):
        work.wait()


def root(value):
    return value if rank == 0 else None


BOTH = {("send", 40), ("recv", 40)}
# The arguments; the rows that a call makes, as (op, bytes worked out by hand); and how to call it, if not by its name.
CASES = {
    "all_reduce": (lambda: [floats(10)], {("all_reduce", 40)}),
    "all_reduce_coalesced": (lambda: [[floats(10), floats(5)]], {("all_reduce", 60)}),
    "all_gather": (lambda: [chunks(), floats(10)], {("all_gather", 160)}),
    "all_gather_single": (lambda: [floats(40), floats(10)], {("all_gather", 160)}),
    "all_gather_into_tensor": (lambda: [floats(40), floats(10)], {("all_gather", 160)}),
    "all_gather_coalesced": (lambda: [[[one] for one in chunks()], [floats(10)]], {("all_gather", 160)}),
    "reduce_scatter": (lambda: [floats(10), chunks()], {("reduce_scatter", 160)}),
    "reduce_scatter_single": (lambda: [floats(10), floats(40)], {("reduce_scatter", 160)}),
    "reduce_scatter_tensor": (lambda: [floats(10), floats(40)], {("reduce_scatter", 160)}),
    "all_to_all": (lambda: [chunks(), chunks()], {("all_to_all", 160)}),
    "all_to_all_single": (lambda: [floats(40), floats(40)], {("all_to_all", 160)}),
    "gather": (lambda: [floats(10), root(chunks()), 0], {("gather", 160)}),
    "scatter": (lambda: [floats(10), root(chunks()), 0], {("scatter", 160)}),
    "broadcast": (lambda: [floats(10), 1], {("broadcast", 40)}),
    "reduce": (lambda: [floats(10), 1], {("reduce", 40)}),
    "barrier": (list, {("barrier", 0)}),
    "monitored_barrier": (list, {("monitored_barrier", 0)}),
    "all_gather_object": (lambda: [[None] * 4, rank], {("all_gather_object", None)}),
    "gather_object": (lambda: [rank, root([None] * 4), 0], {("gather_object", None)}),
    "broadcast_object_list": (lambda: [[rank], 1], {("broadcast_object_list", None)}),
    "scatter_object_list": (lambda: [[None], [4, 5, 6, 7], 0], {("scatter_object_list", None)}),
    **dict.fromkeys(
        ("send", "recv"),
        (lambda: [floats(10), floats(10)], BOTH, exchange(lambda *a: dist.send(*a), lambda *a: dist.recv(*a))),
    ),
    **dict.fromkeys(("isend", "irecv"), (lambda: [floats(10), floats(10)], BOTH, exchange(dist.isend, dist.irecv))),
    "batch_isend_irecv": (lambda: [floats(10), floats(10)], BOTH, batch),
    **dict.fromkeys(
        ("send_object_list", "recv_object_list"),
        (
            lambda: [[rank], [None]],
            {("send_object_list", None), ("recv_object_list", None)},
            exchange(lambda *a: dist.send_object_list(*a), lambda *a: dist.recv_object_list(*a)),
        ),
    ),
}
for name in ("gather_single", "gather_into_tensor"):  # From torch 2.14 on.
    if hasattr(dist, name):
        CASES[name] = (lambda: [floats(10), root(floats(40)), 0], {("gather", 160)})
UNSEEN_BY_THE_FALLBACK = ("isend", "irecv", "batch_isend_irecv")


def communicates(name):
    """All that torch.distributed offers, less what only asks about groups, or makes or ends them."""
    other = ("get_", "set_", "is_", "init_", "new_", "destroy_", "register_", "split_", "shrink_", "supports_", "_")
    return not name.startswith(other) and name not in ("breakpoint", "record_comm", "rendezvous")


def run(name, **options):
    make, _, *function = CASES[name]
    arguments = make()
    result = (function[0] if function else getattr(dist, name))(*arguments, **options)
    if isinstance(result, dist.Work):
        result = result.wait(), "reduce_scatter" in name and result.is_completed()  # gloo's own Work never says so.
    return repr([result.wait() if hasattr(result, "wait") else result, arguments])


assert {name for name, value in vars(dist).items() if inspect.isfunction(value) and communicates(name)} == set(CASES)
before = dict(vars(dist)), dict(vars(dist.Work)), torch._C._dispatch_dump("c10d::allreduce_")
for name, (_, expected, *_) in CASES.items():
    if sys.argv[1:] and name in UNSEEN_BY_THE_FALLBACK:
        continue
    for options in [{}, {"async_op": True}][: 1 + ("async_op" in inspect.signature(getattr(dist, name)).parameters)]:
        plain = run(name, **options)
        with comms.profile() as profiler:
            assert run(name, **options) == plain, name
        rows = profiler.summary()
        assert {(row.op, None if "object" in name else row.bytes) for row in rows} == expected, (name, options, rows)
        assert all(row.count == 1 and row.mean_ms > 0 and row.group_size == 4 for row in rows), (name, options, rows)
        if rank == 0:
            print(json.dumps({row.op: row.algbw and row.busbw / row.algbw for row in rows}), flush=True)
assert (dict(vars(dist)), dict(vars(dist.Work)), torch._C._dispatch_dump("c10d::allreduce_")) == before

if not sys.argv[1:]:
    with comms.profile() as profiler:
        imported_early(floats(1))
        source = dist.recv(floats(1)) if rank > peer else dist.send(floats(1), peer)  # From any rank.
    assert (source, len(profiler.summary())) == (peer if rank > peer else None, 2)
dist.destroy_process_group()
