"""`why` on dumps of torch's flight recorder."""

import os
import pickle
from pathlib import Path

import pytest

import jobs
from logs import Rank, command, launches, verdicts

PROGRAM = """
    import contextlib, datetime, json, os, torch, torch.distributed as dist
    from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    def dump(folder):
        for kind, data in (("pickle", _dump_fr_trace()), ("json", _dump_fr_trace_json())):
            os.makedirs(f"{folder}/{kind}", exist_ok=True)
            with open(f"{folder}/{kind}/trace_rank_{rank}", "wb") as file:
                file.write(data)
    def times_out(call):
        with contextlib.suppress(RuntimeError):
            call()
    first, second = (dist.new_group() for _ in range(2))
    dist.all_reduce(torch.ones(1), group=first), dist.all_reduce(torch.ones(1), group=second)
    for group in (first, second):
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), group)
    while not all(entry["retired"] for entry in json.loads(_dump_fr_trace_json())["entries"]):
        pass  # gloo marks a call as ended only after its caller has gone on.
    dump("healthy")
    if rank != 1:
        times_out(lambda: dist.all_reduce(torch.ones(1), group=first))
    dump("absent")
    dist.barrier()
    times_out(lambda: dist.barrier(group=second) if rank == 2 else dist.all_reduce(torch.ones(1), group=second))
    dump("different")
    dist.barrier()
    os._exit(0)
"""


@pytest.mark.torch
def test_real_dumps_from_gloo_name_the_rank_that_was_absent_or_different():
    jobs.run(*jobs.forked(3, jobs.script(PROGRAM)))
    for kind in ("pickle", "json"):
        found = [launches(f"{folder}/{kind}")[0] for folder in ("healthy", "absent", "different")]
        assert [(launch["verdict"], launch["culprits"], launch["cause"]) for launch in found] == [
            *(("unknown", [], None), ("stalled", [1], "timeout"), ("stalled", [2], "mismatch"))
        ]
        assert (found[1]["victims"], found[1]["proof"][0]["file"]) == ([0, 2], f"absent/{kind}/trace_rank_1")
        assert command("merge", f"absent/{kind}") == ("", "")


def write_dump(rank, calls, time=0, retired=True):
    entries = [
        {"process_group": ("0", ""), "collective_seq_id": number, "retired": retired, "time_created_ns": time * 10**9}
        for number in range(1, calls + 1)
    ]
    Path(f"logs/trace_{rank}").write_bytes(pickle.dumps({"pg_config": {}, "entries": entries}))


def test_rank_that_has_finished_the_call_is_not_blamed_for_missing_it():
    Path("logs").mkdir()
    for rank in range(3):
        write_dump(rank, 1, retired=rank == 2)
    assert verdicts() == [("stalled", [])]


def test_dumps_of_an_older_job_are_passed_over():
    for rank in range(2):
        Rank(rank, 2).crash("KeyError: 1" if rank else "RuntimeError: Connection closed by peer")
        write_dump(rank, 3 + rank, time=10**9)
    assert (verdicts(), command("why", "logs", status=1)[1].count("older than the others or the launch")) == (
        [("error", [1])],
        2,
    )


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (pickle.dumps({"pg_config": Trap()}), "holds only plain values"),
        (pickle.dumps({"pg_config": {}, "entries": [1, 2, 3]})[:-5], "passed over this flight recorder dump"),
        (b'{"entries": [{"collective_seq_id": "x"}]}', "passed over this flight recorder dump"),
    ],
    ids=["a class", "cut short", "other values"],
)
def test_bad_dump_runs_no_code_and_costs_a_note(data, complaint):
    Rank(0, 1).end()
    Path("logs/trace_0").write_bytes(data)
    assert complaint in command("why", "logs")[1] and not Path("sprung").exists()
