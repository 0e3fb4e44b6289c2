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
@pytest.mark.exhaustive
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


# Made-up dumps of NCCL, for eight ranks in two stages of a pipeline. Each stage has two tensor groups.
GROUPS = {"0": list(range(8))}
GROUPS |= {str(10 + first): [first, first + 1] for first in range(0, 8, 2)}
GROUPS |= {str(20 + first): [first, first + 4] for first in range(4)}
GROUPS |= {str(30 + first): list(range(first, first + 4)) for first in (0, 4)}


class Recorder:
    """One rank's calls, entered as ProcessGroupNCCL enters them. All end until `block` is called."""

    def __init__(self, rank):
        self.rank, self.entries, self.state = rank, [], "completed"
        self.groups = [name for name, members in GROUPS.items() if rank in members]
        _, self.tensor, self.pipeline, self.experts = self.groups
        self.collectives, self.status, self.completed = (dict.fromkeys(self.groups, 0) for _ in range(3))
        self.transfers = dict.fromkeys(self.groups, 100 + rank)
        for group in self.groups:
            self.call(group)

    def block(self, state="scheduled"):
        self.state = state
        return self

    def call(self, group, op="all_reduce", parts=()):
        self.collectives[group] += 1
        for part in parts:
            self._enter(group, part, "scheduled")
        return self._work(group, op, self.collectives[group])

    def transfer(self, op, in_a_batch=False, is_counted=False):
        self.transfers[self.pipeline] += 1
        self.collectives[self.pipeline] += is_counted
        me = self.rank // 4
        name = f"send {me}->{1 - me}" if op == "send" else f"recv {me}<-{1 - me}"
        if in_a_batch:
            self._enter(self.pipeline, name, "scheduled")
        return self._work(self.pipeline, "coalesced" if in_a_batch else name, self.transfers[self.pipeline])

    def _work(self, group, op, number):
        self._enter(group, op, self.state)
        self.status[group] = number
        if self.state == "completed":
            self.completed[group] = number
        return self

    def _enter(self, group, op, state):
        entry = {"record_id": len(self.entries), "pg_id": self.groups.index(group), "process_group": (group, "")}
        entry |= {"collective_seq_id": self.collectives[group], "p2p_seq_id": self.transfers[group]}
        entry |= {"profiling_name": f"nccl:{op}", "is_p2p": op.startswith(("send", "recv"))}
        self.entries.append(entry | {"state": state, "retired": state == "completed"})

    def dump(self, only_active):
        status = {
            str(own_id): {"last_enqueued_collective": self.status[name], "last_completed_collective": completed}
            for own_id, (name, completed) in enumerate(self.completed.items())
        }
        entries = [entry for entry in self.entries if not (only_active and entry["retired"])]
        config = {name: {"ranks": str(GROUPS[name])} for name in self.groups}
        return pickle.dumps({"pg_config": config, "pg_status": status, "entries": entries})


@pytest.fixture(params=[False, True], ids=["all entries", "only the active ones"])
def judged(request):
    def judge(program, ranks=range(8)):
        Path("logs").mkdir()
        for rank in map(Recorder, ranks):
            program(rank)
            Path(f"logs/trace_{rank.rank}").write_bytes(rank.dump(only_active=request.param))
        return launches()[0]

    return judge


@pytest.mark.parametrize("op", ["_all_gather_base", "broadcast"])
def test_rank_whose_gpu_is_stuck_is_named_though_it_goes_on_enqueuing(judged, op):
    def program(own):
        if own.rank == 5:
            own.block()
        own.call(own.tensor, op).block()
        own.call(own.experts, "all_to_all") if own.rank >= 4 else own.transfer("recv")

    launch = judged(program)
    assert (launch["summary"], launch["victims"]) == ("Rank 5 got stuck on the GPU.", [0, 1, 2, 3, 4, 6, 7])
    assert launch["evidence"] == [f"rank 5 never finished collective 2 of group 14 ({op}), which rank 4 did"]


def test_rank_whose_gpu_never_started_the_call_is_named(judged):
    launch = judged(lambda own: own.block("scheduled" if own.rank == 6 else "started").call("0"))
    assert (launch["culprits"], launch["action"]) == ([6], "retry")


def test_rank_that_waits_for_a_transfer_is_not_stuck_in_the_broadcast_behind_it(judged):
    def program(own):
        if own.rank == 5:
            own.block().transfer("recv")
        if own.rank != 1:
            own.call(own.tensor, "broadcast").block().call("0")

    assert judged(program)["culprits"] == [1]


@pytest.mark.parametrize("in_a_batch", [False, True])
def test_rank_that_waits_for_a_transfer_is_a_victim_of_its_peer(judged, in_a_batch):
    def program(own):
        own.transfer("send" if own.rank < 4 else "recv", in_a_batch)
        if own.rank == 6:
            own.block().transfer("recv", in_a_batch)
        elif own.rank > 3:
            own.block().call(own.experts)

    launch = judged(program)
    assert (launch["culprits"], launch["evidence"]) == ([2], ["rank 2 never answered the recv of rank 6"])


@pytest.mark.parametrize(
    "earlier",
    [
        lambda own: own.rank < 4 and own.transfer("send", in_a_batch=True),
        lambda own: [own.transfer("send", in_a_batch=True, is_counted=True) for _ in range(2 + own.rank // 4)],
        lambda own: own.call("0", "coalesced", parts=["_broadcast_oop"] * 8),
        lambda own: own.call(own.experts, "ALLGATHER_coalesced", parts=["_broadcast_oop"] * 4),
    ],
    ids=["a batch", "batches that count as collectives", "an uneven all_gather", "the same with a name"],
)
@pytest.mark.parametrize("late", [3, None])
def test_coalesced_call_that_has_ended_changes_nothing(judged, earlier, late):
    def program(own):
        earlier(own)
        if late and own.rank != late:
            own.block().call("0")

    launch = judged(program)
    assert (launch["verdict"], launch["culprits"]) == (("stalled", [3]) if late else ("unknown", []))


def test_ranks_that_wait_for_each_other_are_not_blamed(judged):
    launch = judged(lambda own: own.block().call(own.tensor if own.rank == 0 else own.experts))
    assert (launch["verdict"], launch["culprits"]) == ("stalled", [])


@pytest.mark.parametrize(("given", "advice"), [(8, "The dumps single out no rank"), (4, "Some ranks have no dump")])
def test_advice_does_not_ask_for_the_dumps_that_were_given(judged, given, advice):
    launch = judged(lambda own: own.block().call("0"), ranks=range(given))
    assert advice in launch["advice"] and launch["proof"] and not launch["culprits"]


def test_stuck_gpu_is_named_where_the_monitors_count_alike(judged):
    judged(lambda own: own.block("scheduled" if own.rank == 6 else "started").call("0"))
    stall = "no progress for 300 s at a.py:6 in train; collectives begun: 2 in group 0 (nccl, ranks 0-7)"
    for rank in range(8):
        Rank(rank, 8).say(stall, "WARNING", "rankfilter")
    assert verdicts() == [("stalled", [6])]
