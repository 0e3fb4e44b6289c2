"""What was run: where ranks differ, what changed between two launches, and `load`."""

import gc
import gzip
import math
from pathlib import Path

import pytest

import rankfilter
from rankfilter.schema import digest

import jobs
from logs import Rank, command, compared, job, launches, merged, status

SETUP = {
    "command": ["/bin/python3", "-u", "/work/train.py", "--lr", "0.1", "model.depth=4"],
    "torch": "2.13.0",
    "NCCL_DEBUG": "WARN",
}


def differing(size, own_setup):
    for number in range(size):
        setup = {name: value for name, value in (SETUP | own_setup(number)).items() if value is not None}
        Rank(number, size, start={"setup": setup}).say("step 1")
    notes = launches()[0]["notes"]
    assert notes == status()["notes"] and all(note["kind"] == "differs" for note in notes)
    return [note["summary"] for note in notes]


@pytest.mark.parametrize(("size", "first"), [(32, 8), (16, 8), (16, 0)])
def test_node_with_another_setting_is_noted(size, first):
    odd = range(first, first + 8)
    assert differing(size, lambda rank: {"TORCH_DISTRIBUTED_DEBUG": "DETAIL" if rank in odd else None}) == [
        f"Only ranks {first}-{first + 7} on gpu-{first // 8} started with TORCH_DISTRIBUTED_DEBUG=DETAIL, "
        "and the others no TORCH_DISTRIBUTED_DEBUG."
    ]


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"torch": "2.12.0"}, "torch=2.12.0, and the others torch=2.13.0"),
        ({"NCCL_DEBUG": None}, "no NCCL_DEBUG, and the others NCCL_DEBUG=WARN"),
        ({"command": ["train.py", "--lr=0.2", "model.depth=4"]}, "--lr=0.2, and the others --lr=0.1"),
    ],
)
def test_rank_with_another_version_or_argument_is_noted(odd, text):
    assert differing(4, lambda rank: odd if rank == 2 else {}) == [f"Only rank 2 on gpu-0 started with {text}."]


@pytest.mark.parametrize("size", [2, 4, 16, 24])
def test_what_always_differs_is_not_noted(size):
    def own(rank):
        command = [*SETUP["command"], f"--local-rank={rank % 8}", "--node_rank", str(rank // 8), "--seed", str(rank)]
        return {
            "command": command,
            "CUDA_VISIBLE_DEVICES": f"GPU-{rank % 8}a",
            "NCCL_DEBUG_FILE": f"/a/gpu-{rank // 8}.log",
        }

    assert differing(size, own) == []


@pytest.mark.parametrize("size", [2, 4])
def test_arguments_that_lightning_adds_and_each_ranks_own_device_and_cache_are_not_noted(size):
    def own(rank):
        command = [*SETUP["command"], "--device", digest(f"cuda:{rank}"), *["hydra.run.dir=#1234"] * bool(rank)]
        return {"command": command, "TRITON_CACHE_DIR": f"/tmp/triton_{rank}"}

    assert differing(size, own) == []


def test_switch_that_happens_to_equal_each_ranks_number_is_noted():
    assert len(differing(2, lambda rank: {"NCCL_P2P_DISABLE": str(rank)})) == 1


def test_rank_that_died_makes_no_number_depart():
    for at, steps in ((0, 3), (100, 9)):
        for number, count in enumerate((9, steps)):
            rank = Rank(number, 2, at=at, pid=at + number + 1)
            for step in range(count):
                rank.say(f"step {step} loss {number}.5")
    assert compared()["numbers"] == compared("logs", "logs")["numbers"] == []


def train(at, setup=SETUP, departs=math.inf, warning=None, folder="logs", size=2):
    for number in range(size):
        rank = Rank(
            number, size, at=at, pid=int(at) + number + 1, path=f"{folder}/{number}.jsonl", start={"setup": setup}
        )
        rank.say(f"only {at} workers", "WARNING")
        if warning and number:
            rank.say(warning, "WARNING")
        for step in range(9):
            loss = 2.5 + (step >= departs and number == 1)
            rank.say(f"step {step} lr 0.1 step_time {at + 1}.5", loss=loss * (1 + at * 1e-10))
        rank.end()


def test_diff_gives_the_setup_the_warnings_and_the_first_step_that_departs():
    changed = {"command": ["train.py", "--lr", "0.2", "model.depth=4", "--compile"], "torch": "2.14.0", "gpu": "H100"}
    train(0, departs=1), train(100, warning="old"), train(200, changed, departs=5, warning="TF32 is off")
    assert compared() == {
        "setup": [
            {"name": "torch", "a": "2.13.0", "b": "2.14.0"},
            {"name": "NCCL_DEBUG", "a": "WARN", "b": None},
            {"name": "--lr", "a": "0.1", "b": "0.2"},
            {"name": "gpu", "a": None, "b": "H100"},
            {"name": "--compile", "a": None, "b": ""},
        ],
        "warnings": {"a": ["old"], "b": ["TF32 is off"]},
        "numbers": [{"field": "loss", "step": 5, "a": pytest.approx(2.5), "b": pytest.approx(3.0)}],
    }
    text = command("diff", "logs")[0]
    assert text.startswith("a: launch 2 in logs.") and "--lr: 0.1 in a, 0.2 in b" in text and "loss at step 5" in text
    assert compared("--launch", 1, "logs") == compared("--launch", 1, "--launch", 3, "logs")
    assert compared("--launch", 1, "--launch", 2, "logs")["numbers"][0]["step"] == 1


def test_two_paths_give_the_last_launch_of_each_whatever_their_sizes():
    train(0, departs=0, folder="old"), train(100, folder="old"), train(50, folder="new", size=4)
    assert compared("old", "new") == {
        "setup": [{"name": "world_size", "a": 2, "b": 4}],
        "warnings": {"a": [], "b": []},
        "numbers": [],
    }


def test_nan_departs_and_a_launch_without_a_setup_lacks_nothing():
    for at, setup, loss in ((0, {}, "2.5"), (100, SETUP, "nan")):
        Rank(0, 1, at=at, pid=at + 1, start={"setup": setup}).say("step 1 loss 2.5").say(f"step 2 loss {loss}")
    assert compared()["numbers"] == [{"field": "loss", "step": 2, "a": 2.5, "b": "NaN"}] and compared()["setup"] == []
    assert "don't say what was run" in command("diff", "logs")[0]


def test_folder_that_the_first_launch_made_is_no_change():
    for at, folder in ((0, digest("out/a")), (100, "out/a")):
        train(at, {"command": ["python", "train.py", "--to", folder, f"dir={folder}"]})
    assert compared()["setup"] == []


def test_diff_needs_two_launches():
    train(0)
    assert "only one launch" in command("diff", "logs", status=2)[1]
    assert "one or two paths" in command("diff", "logs", "logs", "logs", status=2)[1]
    train(100), train(200)
    assert "that is 3 launches" in command("diff", "--launch", "all", "logs", status=2)[1]


def test_load_gives_what_the_commands_give():
    job(range(3), ending="KeyError: 3"), train(100, departs=8)
    found = rankfilter.load(Path("logs"))
    assert [launch.verdict for launch in rankfilter.load(["logs"])] == launches(Path("logs").resolve())
    assert [own for launch in found for own in launch.events() if own["logger"] != "rankfilter"] == merged()
    assert [launch.number for launch in rankfilter.load("logs", launch="last")] == [2]
    assert len(found[1].numbers()) == 2 * 9
    assert found[1].numbers()[-1] == {"rank": 1, "step": 8, "lr": 0.1, "step_time": 101.5, "loss": pytest.approx(3.5)}
    written = [line for rank in range(2) for line in jobs.read(f"logs/{rank}.jsonl", notes=True)]
    assert found[1].records() == [
        {name: value for name, value in line.items() if name != "dedup_key"}
        for line in sorted(written, key=lambda line: line["timestamp"])
    ]


def test_loaded_launch_outlasts_a_change_of_folder_and_keeps_an_unpacked_copy(monkeypatch):
    Path("out.gz").write_bytes(gzip.compress(b"[rank0]: step 1 loss 2.5\n[rank1]: rank 7 step 1 loss nan\n"))
    [launch] = rankfilter.load("out.gz")
    monkeypatch.chdir("/"), gc.collect()
    assert [(row["rank"], str(row["loss"])) for row in launch.numbers()] == [(0, "2.5"), (1, "nan")]


@pytest.mark.parametrize(("launch", "text"), [(2, "no launch 2"), (0, "cannot read 0"), (None, "cannot read None")])
def test_load_refuses_a_launch_that_does_not_exist(launch, text):
    job(range(3))
    with pytest.raises(ValueError, match=text):
        rankfilter.load("logs", launch=launch)
