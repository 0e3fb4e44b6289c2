import datetime
import enum
import logging
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple, NewType

import pytest

import rankfilter
from rankfilter import events
from rankfilter.events import Event, StepEnd, UnknownEvent, WeightChecksum

import jobs
from logs import Rank


class Phase(enum.Enum):
    WARM_UP = 1


class Point(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True)
class Inner:
    losses: dict[int, float]


@dataclass(frozen=True, slots=True)
class Everything(Event):
    inner: list[Inner]
    phase: Phase
    pair: tuple[str, float]
    seen: frozenset[int]
    path: Path | None
    raw: bytes
    when: datetime.datetime
    point: Point
    counts: dict[tuple[int, int], int] = field(default_factory=lambda: {(1, 2): 2**70 + 1})
    took: datetime.timedelta = datetime.timedelta(seconds=3)
    limit: Final[NewType("Limit", float)] = math.inf


@pytest.fixture
def rank_file():
    handler = rankfilter.RankFileHandler("logs/rank.jsonl")
    handler.setFormatter(rankfilter.JsonFormatter(max_line_bytes=500))
    handler.setLevel(logging.CRITICAL)
    logging.root.addHandler(handler)
    yield
    handler.close()


def test_events_read_back_typed_and_whole_whatever_the_levels(rank_file):
    when, point = datetime.datetime(2026, 1, 5, 9, 30), Point(1.5, math.inf)
    emitted = [
        Everything(
            [Inner({7: -math.inf})], Phase.WARM_UP, ("NaN", 2.0), frozenset({1}), Path("a"), b"\xff", when, point
        ),
        StepEnd(1, {0: "ok", "b": ["ok", "retry"]}),
        WeightChecksum(1, {f"layer.{n}": "NaN" for n in range(50_000)}, "engine", "a"),
        WeightChecksum(1, {"watermark.secret": "0a1b2c3d", "attention.private_key": 7}),
    ]
    for event in emitted:
        events.emit(event)
    assert [entry.event for entry in events.read("logs")] == emitted
    record = jobs.read("logs/rank.jsonl")[1]
    assert list(record) == [*jobs.STAMPS, "event", "event_data"]
    assert (record["event"], record["event_data"]["outcomes"]["0"]) == ("StepEnd", "ok")


def test_unknown_type_and_newer_field_are_kept_and_nan_is_a_number():
    @dataclass(frozen=True)
    class Loss(Event):
        value: "float"
        other: "Undefined" = None  # noqa: F821

    Rank(3).say("", event="Loss", event_data={"value": "NaN", "newer": 1}).say("", event="Odd", event_data={"a": 1})
    loss, odd = events.read(Path("logs"))
    assert (math.isnan(loss.event.value), loss.extra, loss.rank) == (True, {"newer": 1}, 3)
    assert odd.event == UnknownEvent("Odd", {"a": 1})


@pytest.mark.parametrize("set_up", [jobs.SET_UP, "import rankfilter; rankfilter.configure(log_dir='logs')"])
@pytest.mark.parametrize("rank", [0, 1])
def test_console_gets_one_short_line_at_most_and_the_file_one_record(set_up, rank):
    code = """
        from rankfilter import events
        events.emit(events.WeightChecksum(7, {str(n): "x" for n in range(999)}))
    """
    err = jobs.python(set_up, code, env={"RANK": rank}).stderr
    assert (jobs.messages(err), len(err) < 400) == (
        ["WeightChecksum step=7 source=trainer shard=0 attempt=0"][rank:],
        True,
    )
    assert [len(record["event_data"]["checksums"]) for record in jobs.read(f"logs/default-{rank}.jsonl")] == [999]


def test_without_a_file_short_data_goes_to_the_console_and_losing_long_data_is_said():
    code = """
        import rankfilter
        rankfilter.configure()
        for size in (1, 999, 999):
            rankfilter.events.emit(rankfilter.events.StepEnd(1, dict.fromkeys(range(size), "ok")))
    """
    err = jobs.python(code).stderr
    assert (["event_data" in record for record in jobs.records(err)], err.count("has no file")) == (
        [True, False, False],
        1,
    )


@pytest.mark.parametrize(
    ("make", "start"),
    [
        (lambda: StepEnd(1, {0: "fine"}), "outcomes"),
        (lambda: StepEnd(1, {0: []}), "outcomes"),
        (lambda: StepEnd(1.5, {0: "ok"}), "step"),
        (lambda: WeightChecksum(1, {}, source="actor"), "source"),
        (lambda: WeightChecksum(1, {"w": [1.0]}), "checksums"),
        (lambda: events.emit({"step": 1}), "emit"),
        (lambda: events.emit(type("Plain", (Event,), {"__annotations__": {"a": int}})()), "emit"),
        (lambda: events.checksum("model.pt"), "checksum"),
    ],
)
def test_bad_input_is_refused_by_name(make, start):
    with pytest.raises((ValueError, TypeError), match=f"^{start}: "):
        make()


@pytest.mark.torch
def test_checksum_is_over_bytes_shape_and_dtype_and_nothing_else(monkeypatch):
    import torch

    def of(tensor):
        return events.checksum({"t": tensor})["t"]

    x = torch.arange(24.0).reshape(4, 6)
    flipped = x.clone()
    flipped.view(torch.int32)[3, 5] ^= 1
    different = [x, flipped, x.reshape(6, 4), x.view(torch.int32), x.bfloat16(), x.T, x[:0], x[:, :0], x[0, 0], x > 3]
    different += [x.to_sparse(), x[0, 1::9], torch.complex(x, x), torch.complex(x, x).conj(), x.to("meta")[:1]]
    hashes = list(map(of, different))
    assert len(set(hashes)) == len(different)
    assert of(x.T.contiguous().T) == of(x.clone().requires_grad_()) == of(x.numpy()) == hashes[0] == "a5012f6e"
    monkeypatch.setattr(events.hashing, "_PIECE_BYTES", 16)
    assert list(map(of, different)) == hashes


@pytest.mark.torch
def test_checksum_of_wrapped_sharded_and_optimizer_state_needs_no_collective():
    code = """
        import copy, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from rankfilter import comms
        from rankfilter.events import checksum
        dist.init_process_group("gloo")
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
        sharded, optimizer = fully_shard(copy.deepcopy(model)), torch.optim.Adam(model.parameters())
        half = model[0].weight.chunk(2)[dist.get_rank()].clone()
        with comms.profile() as profiler:
            assert checksum(model) == checksum(wrapped) == checksum(wrapped.state_dict())
            assert list(checksum(model)) == list(model.state_dict())
            assert checksum(sharded)["0.weight"] == checksum({"w": half})["w"]
        assert profiler.summary() == []
        model(torch.randn(2, 4)).sum().backward(), optimizer.step()
        assert "state.0.exp_avg" in checksum(optimizer) == checksum(optimizer.state_dict())
        dist.destroy_process_group()
    """
    jobs.run(*jobs.forked(2, jobs.script(code)))


@pytest.mark.torch
def test_checksum_takes_ordinary_empty_tensors_though_deepspeed_is_imported(monkeypatch):
    import torch

    monkeypatch.setitem(sys.modules, "deepspeed", sys)
    model = torch.nn.Linear(2, 2)
    model.device_marker = torch.nn.Parameter(torch.empty(0))
    assert events.checksum(model.state_dict()) == events.checksum(model)
    model.weight = torch.nn.Parameter(torch.empty(0))  # As outside this rank's shard under FSDP.
    assert events.checksum(dict(model.named_parameters())) == events.checksum(model)
