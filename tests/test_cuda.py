"""Real jobs on CUDA and NCCL. One GPU is enough: the ranks share it, and talk over loopback."""

import shutil
import subprocess
from pathlib import Path

import pytest

import jobs
from logs import command, launches

HAS_GPU = bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi"], capture_output=True).returncode == 0
pytestmark = [pytest.mark.torch, pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")]

START = """
import datetime, logging, os, time, torch, torch.distributed as dist
from torch import nn
import rankfilter
from rankfilter import comms, events
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
log = logging.getLogger("train")
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
def join(seconds=60):
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=seconds), device_id=torch.device("cuda:0"))
    dist.all_reduce(ones(1))
    torch.cuda.synchronize()
def ones(*shape):
    return torch.ones(*shape, device="cuda")
def seen(action):
    with comms.profile(stall_after=None) as profiler:
        action()
        torch.cuda.synchronize()
    return {row.op: row for row in profiler.summary()}
def keep_the_gpu_busy(seconds):
    torch.cuda._sleep(int(seconds * 1.5e9))
"""


def on_ranks(code, ranks=2, flags=(), env=None, **options):
    job = jobs.torchrun(ranks, jobs.script(START, code))
    result = jobs.run(*jobs.RANKFILTER, "run", *flags, "--", *job, env=env, timeout=120, **options)
    Path("console").write_text(result.stdout + result.stderr)
    assert "the collectives profiler failed" not in result.stderr
    assert "this torch lacks" not in result.stderr
    return result


def verdict(*paths):
    launch = launches(*paths)[-1]
    return launch["verdict"], launch["culprits"], launch["cause"]


def test_collectives_are_timed_and_their_results_unchanged():
    code = """
        join()
        for is_async in (False, True):
            whole, part, mine = ones(2000), ones(1000), ones(1000) * (rank + 1)
            calls = {
                "all_gather": lambda: dist.all_gather_into_tensor(whole, mine, async_op=is_async),
                "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole, async_op=is_async),
                "all_to_all": lambda: dist.all_to_all_single(ones(2000), whole, async_op=is_async),
                "all_reduce": lambda: dist.all_reduce(mine, async_op=is_async),
                "broadcast": lambda: dist.broadcast(part, 1, async_op=is_async),
                "barrier": lambda: dist.barrier(async_op=is_async),
            }
            for op, call in calls.items():
                rows = seen(lambda: call().wait() if is_async else call())
                assert list(rows) == [op] and rows[op].count == 1 and rows[op].mean_ms, (is_async, rows)
            assert (whole[0], whole[-1], part[0], mine[0]) == (1, 2, 4, 3)
        rows = seen(lambda: dist.recv(mine, 0) if rank else dist.send(mine, 1))
        assert [(op, row.count) for op, row in rows.items()] == [("recv" if rank else "send", 1)], rows
        both = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, part, 1 - rank)]
        rows = seen(lambda: [work.wait() for work in dist.batch_isend_irecv(both)])
        assert set(rows) == {"send", "recv"} and part[0] == 3, rows
        rows = seen(lambda: dist.all_gather_object([None, None], rank))
        assert [(op, row.count) for op, row in rows.items()] == [("all_gather_object", 1)], rows
        dist.destroy_process_group()
    """
    on_ranks(code)


def test_ddp_and_fsdp2_are_timed_and_train_to_the_same_weights():
    code = """
        from torch.distributed.fsdp import fully_shard
        join()
        wrappers = {"all_reduce": nn.parallel.DistributedDataParallel, "reduce_scatter": fully_shard}
        for op, wrap in wrappers.items():
            def train():
                torch.manual_seed(0)
                model = wrap(nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).cuda())
                optimizer = torch.optim.SGD(model.parameters(), 0.01)
                for step in range(5):
                    model(ones(4, 256) * rank).square().mean().backward()
                    optimizer.step()
                hashes.append(events.checksum(model))
            hashes = []
            train()
            rows = seen(train)
            assert hashes[0] == hashes[1] and rows[op].count >= 4 and rows[op].mean_ms, rows
        dist.destroy_process_group()
    """
    on_ranks(code)


def test_profiler_never_waits_for_the_gpu():
    code = """
        join()
        tensor = ones(1000)
        with comms.profile() as profiler:
            keep_the_gpu_busy(3)
            for is_async in (False, True) * 20:
                dist.all_reduce(tensor, async_op=is_async)
            profiler.summary()
            assert not torch.cuda.current_stream().query()
            torch.cuda.synchronize()
        assert sum(row.count for row in profiler.summary()) == 40
        dist.destroy_process_group()
    """
    on_ranks(code, ranks=1)


def test_cuda_graph_is_captured_while_the_stall_thread_reads_events():
    code = """
        join()
        tensor, graph, side = ones(1000), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        tensor.add_(0)
        with comms.profile(stall_after=0.05) as profiler:
            keep_the_gpu_busy(2)
            dist.all_reduce(ones(10))
            with torch.cuda.stream(side):
                graph.capture_begin()
                tensor.add_(1)
                dist.all_reduce(tensor)
                time.sleep(1)
                graph.capture_end()
            graph.replay()
            torch.cuda.synchronize()
        assert tensor[0] == 2 and [row.bytes for row in profiler.summary()] == [40]
        del graph
        dist.destroy_process_group()
    """
    assert '"stall":"open"' in on_ranks(code, ranks=1).stderr


@pytest.mark.parametrize("step", ["dist.all_reduce(ones(1000))", "model(ones(4, 64)).sum().backward()"])
def test_comms_names_the_slow_rank(step):
    code = f"""
        join()
        model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64).cuda())
        for step in range(25):
            time.sleep(0.2 * (rank == 1))
            {step}
            torch.cuda.synchronize()
        dist.destroy_process_group()
    """
    on_ranks(code, ranks=3, flags=["--comms"])
    assert "rank 1 made the others wait" in jobs.run(*jobs.RANKFILTER, "comms", "logs").stdout


@pytest.mark.parametrize("flags", [[], ["--stdio"], ["--comms", "--stall-after=2"]], ids=" ".join)
def test_why_names_the_rank_that_made_nccls_watchdog_abort_the_others(flags):
    code = """
        join()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=6))
        for step in range(4):
            if (step, rank) == (2, 1):
                time.sleep(600)
            loss = ones(1)
            dist.all_reduce(loss)
            log.info("step %d loss %f", step, loss.item())
    """
    dumps = {"TORCH_FR_DUMP_TEMP_FILE": "dump_", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 1000}
    on_ranks(code, ranks=3, flags=flags, env=dumps, status=1)
    for paths in (["logs"], ["logs", "console"], ["console"], ["dump_0", "dump_1", "dump_2"]):
        assert verdict(*paths) == ("stalled", [1], "timeout"), paths
    assert "has ended after all" not in Path("console").read_text()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("ones(1 << 42)", "gpu_memory"), ("ones(3)[torch.tensor([7], device='cuda')].item()", "program")],
    ids=["out of memory", "device-side assert"],
)
def test_why_names_the_rank_with_a_cuda_error(fault, cause):
    code = f"""
        join()
        for step in range(4):
            if (step, rank) == (2, 1):
                {fault}
            loss = ones(1)
            dist.all_reduce(loss)
            log.info("step %d loss %f", step, loss.item())
    """
    on_ranks(code, flags=["--comms", "--stdio"], status=1)
    assert verdict("logs") == ("error", [1], cause)


def test_run_once_outlasts_nccls_timeout():
    code = """
        join()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
        assert rankfilter.run_once(lambda: time.sleep(8) or 7) == 7
        dist.barrier()
        dist.destroy_process_group()
    """
    on_ranks(code)
    command("why", "logs")


def test_checksum_is_the_same_on_cuda_and_copies_little():
    code = """
        state = {"bf16": torch.randn(4096, 4096).bfloat16(), "transposed": torch.randn(3000, 2000).T}
        on_gpu = {name: tensor.cuda() for name, tensor in state.items()}
        before = torch.cuda.max_memory_allocated()
        assert events.checksum(on_gpu) == events.checksum(state)
        assert torch.cuda.max_memory_allocated() - before < 8 << 20
        on_gpu["bf16"][7, 7] += 1
        assert events.checksum(on_gpu)["bf16"] != events.checksum(state)["bf16"]
    """
    on_ranks(code, ranks=1)


def test_dropped_record_with_a_cuda_tensor_does_not_wait_for_the_gpu():
    code = """
        loss = ones(1).sum()
        keep_the_gpu_busy(3)
        log.debug("loss %s", loss, extra={"loss": loss})
        assert not torch.cuda.current_stream().query()
        log.info("done", extra={"loss": loss})
    """
    on_ranks(code, ranks=1)
    assert [record["loss"] for record in jobs.read("logs/default-0.jsonl") if "loss" in record] == [1]
