import json

import pytest

from rankfilter import comms

import jobs

START = """
import datetime, logging, os, sys, threading, time, torch, torch.distributed as dist
from torch import nn
from rankfilter import comms
rank = int(os.environ["RANK"])
def join(seconds=60):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=seconds))
def counts(profiler):
    return {(row.op, row.bytes, row.group): row.count for row in profiler.summary()}
"""


def on_ranks(code, ranks=2, launcher=jobs.forked, **options):
    return jobs.run(*launcher(ranks, jobs.script(START, code)), **options)


@pytest.mark.torch
@pytest.mark.parametrize("mode", ["hooks", "fallback"])
def test_every_communication_function_is_seen_and_unchanged(mode):
    result = jobs.run(*jobs.forked(4, jobs.ROOT / "tests/programs/collectives.py", *[mode] * (mode == "fallback")))
    factors = {op: factor for line in result.stdout.splitlines() for op, factor in json.loads(line).items()}
    assert {op: round(factor, 6) for op, factor in factors.items() if factor} == {
        "all_reduce": 1.5,
        **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"), 0.75),
        **dict.fromkeys(("broadcast", "reduce", "send", "recv"), 1),
    }
    assert factors["all_gather_object"] is factors["monitored_barrier"] is None
    assert result.stderr.count("rankfilter: this torch lacks") == 4 * (mode == "fallback")


@pytest.mark.torch
def test_it_sees_ddp_fsdp2_dtensor_subgroups_and_threads():
    code = """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
        profiler = comms.profile().start().start()
        join()
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(10, 10, bias=False))
        mesh, pair = dist.init_device_mesh("cpu", (3,)), dist.new_group([0, 2])
        sharded = fully_shard(nn.Linear(10, 30, bias=False), mesh=mesh)
        def seen(action):
            with comms.profile(stall_after=None) as inner:
                action()
            assert all(row.mean_ms for row in inner.summary())
            return counts(inner)
        assert seen(lambda: ddp(torch.ones(10)).sum().backward()) == {("all_reduce", 400, "0-2"): 1}
        found = seen(lambda: sharded(torch.ones(10)).sum().backward())
        assert found == {("all_gather", 1200, "0-2"): 1, ("reduce_scatter", 1200, "0-2"): 1}, found
        partial, results = DTensor.from_local(torch.ones(6), mesh, [Partial()]), []
        for placement, op in ((Replicate(), "all_reduce"), (Shard(0), "reduce_scatter")):
            found = seen(lambda: results.append(partial.redistribute(mesh, [placement]).to_local().tolist()))
            assert found == {(op, 24, "0-2"): 1}, found
        assert results == [[3] * 6, [3] * 2]
        if rank != 1:
            thread = threading.Thread(target=lambda: dist.all_reduce(torch.ones(2), group=pair))
            assert seen(lambda: (thread.start(), thread.join())) == {("all_reduce", 8, "0,2"): 1}
            [row] = [row for row in profiler.summary() if row.group_size == 2]
            assert row.busbw == row.algbw and abs(row.algbw * row.mean_ms * 1e6 - 8) < 1e-6
        profiler.stop(), profiler.stop()
        before = counts(profiler)
        dist.barrier()
        assert counts(profiler) == before and before["all_reduce", 400, "0-2"] == 1
        dist.destroy_process_group()
    """
    assert "rankfilter:" not in on_ranks(code, 3).stderr


@pytest.mark.torch
def test_gather_into_one_tensor_has_the_same_size_on_every_rank():
    """The operator is new in torch 2.14. An older torch is given one with that schema."""
    code = """
        join()
        world, prefix = dist.group.WORLD, "__torch__.torch.classes.c10d"
        def gather(output, own, group, root, async_op=True, timeout=-1):
            backend = world._get_backend(own.device)  # This goes past the dispatcher, so it isn't counted again.
            return output, backend.gather([] if rank else [list(output.chunk(2))], [own], dist.GatherOptions()).boxed()
        if not hasattr(torch.ops.c10d, "gather_into_tensor_"):
            library = torch.library.Library("c10d", "FRAGMENT")
            library.define(
                f"gather_into_tensor_(Tensor output_tensor, Tensor input_tensor, {prefix}.ProcessGroup process_group, "
                f"int root_rank, bool async_op=True, int timeout=-1) -> (Tensor, {prefix}.Work)"
            )
            library.impl("gather_into_tensor_", gather, "CPU")
        output = torch.zeros(0 if rank else 20)
        with comms.profile() as profiler:
            _, work = torch.ops.c10d.gather_into_tensor_(output, torch.ones(10), world.boxed(), 0)
            dist.Work.unbox(work).wait()
        assert counts(profiler) == {("gather", 80, "0-1"): 1} and output.all(), counts(profiler)
        dist.destroy_process_group()
    """
    assert "rankfilter:" not in on_ranks(code).stderr


@pytest.mark.torch
@pytest.mark.exhaustive
def test_compiled_graphs_and_exceptions_are_the_same():
    code = """
        import contextlib, re
        join()
        def step(x):
            dist.all_reduce(x := x * 2)
            dist.barrier()  # A graph break.
            return x + 1
        def observe(profiler):
            from torch._dynamo.backends.debugging import aot_eager
            graphs, errors = [], []
            torch._dynamo.reset()
            group = dist.new_group(timeout=datetime.timedelta(seconds=1))
            with profiler:
                compiled = torch.compile(step, backend=lambda g, x: graphs.append(g.code) or aot_eager(g, x))
                result = compiled(torch.ones(4)).tolist()
                for action in (lambda: dist.all_gather([torch.ones(1)], torch.ones(1)),
                               lambda: rank or dist.all_reduce(torch.ones(1), group=group)):
                    try: action()
                    except Exception as error: errors.append((type(error), str(error)))
            dist.barrier()
            return graphs, result, errors
        plain, profiled = observe(contextlib.nullcontext()), observe(profiler := comms.profile())
        assert plain == profiled and len(plain[2]) == 2 - rank and "all_reduce" in plain[0][0], (plain, profiled)
        assert counts(profiler)["all_reduce", 16, "0-1"] == 1 and len(counts(profiler)) == 2, counts(profiler)
        dist.destroy_process_group()
    """
    assert "rankfilter:" not in on_ranks(code).stderr


@pytest.mark.torch
def test_ops_verbose_and_a_fault_in_the_profiler():
    code = """
        join()
        logging.basicConfig(level="INFO", format="%(message)s")
        with comms.profile(["all_gather_into_tensor", "barrier"], verbose=rank == 0) as profiler:
            dist.barrier(), dist.all_reduce(torch.ones(1)), dist.barrier()
            assert counts(profiler) == {("barrier", 0, "0-1"): 2}
            sys.modules["rankfilter.comms.endings"].by_future = None
            for _ in range(3):
                dist.all_reduce(x := torch.ones(1))
                assert x == 2
    """
    err = on_ranks(code).stderr
    assert (err.count("barrier of 0 bytes took"), err.count("all_reduce"), err.count("profiler failed")) == (2, 0, 2)


@pytest.mark.torch
@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.exhaustive
def test_rank_that_exits_with_a_call_under_way_keeps_its_status(status):
    code = f"""
        join()
        comms.profile().start()
        time.sleep(2 * rank)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait() if rank else 1 / {1 - status}
    """
    assert "terminate called" not in on_ranks(code, launcher=jobs.torchrun, status=status).stderr


@pytest.mark.torch
def test_forked_rank_leaves_at_once_with_a_call_under_way():
    jobs.python("""
        import multiprocessing, rankfilter, sys, time, torch, torch.distributed as dist
        def main(rank):
            dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
            rankfilter.configure(log_dir="logs"), rankfilter.comms.profile().start()
            time.sleep(600 * rank), dist.all_reduce(torch.ones(1), async_op=True), sys.exit(3)
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(2)]
        ranks[0].start(), ranks[1].start(), ranks[0].join(60), ranks[1].kill()
        assert ranks[0].exitcode == 3
    """)


def test_starting_imports_no_torch_and_no_thread():
    jobs.python("""
        import rankfilter, sys, threading
        with rankfilter.comms.profile() as profiler:
            assert "torch" not in sys.modules and threading.active_count() == 1
        assert profiler.summary() == []
    """)


@pytest.mark.parametrize("options", [{"ops": ["allreduce"]}, {"stall_after": 0}, {"stall_after": "5"}])
def test_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}: "):
        comms.profile(**options)
