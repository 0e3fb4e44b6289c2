"""`merge` on consoles where several processes write without saying who they are."""

import collections
import itertools
import random
import subprocess
from pathlib import Path

import pytest

from rankfilter import load
from rankfilter.read.merge import fold

from logs import command, following, merged

WARNING = ["/app/data.py:7: UserWarning: this loader is slow", "  warnings.warn("]
TRACEBACK = [
    "Traceback (most recent call last):",
    *('  File "train.py", line 9, in main', "    model(batch)"),
    *('  File "module.py", line 5, in call', "    return forward(batch)") * 2,
]


def dump(rank=0, parts=3):
    lines = ["Config {", f'  "local_rank": {rank},', f'  "seed": {40 + rank},']
    for part in range(parts):
        lines += [f'  "part{part}": {{', f'    "name": "{"x" * (part + 1)}",', '    "enabled": true', "  },"]
    return [*lines, '  "last": null', "}"]


def whole(copies):
    return list(itertools.chain(*copies))


def in_step(copies):
    return whole(zip(*copies, strict=True))


def in_pieces(copies):
    return [line for start in range(0, len(copies[0]), 7) for copy in copies for line in copy[start : start + 7]]


def shuffled(copies, seed=0):
    turns, lines = [number for number, copy in enumerate(copies) for _ in copy], list(map(iter, copies))
    random.Random(seed).shuffle(turns)
    return [next(lines[number]) for number in turns]


def counted(lines, *flags):
    Path("console").write_text("\n".join(lines) + "\n")
    return [(event["message"], event["count"]) for event in merged(*flags, "console")]


def each(lines, count):
    return [(line, count) for line in lines]


@pytest.mark.parametrize("mix", [whole, in_step, in_pieces])
@pytest.mark.parametrize("size", [2, 3, 64])
def test_copies_of_a_block_are_shown_once_with_the_lines_that_repeat_in_it(mix, size):
    lines = ["starting", *mix([WARNING + dump(rank) for rank in range(size)]), "done"]
    assert counted(lines) == [("starting", 1), *each(WARNING + dump(), size), ("done", 1)]


@pytest.mark.parametrize("seed", range(5))
def test_copies_in_any_order_are_shown_once(seed):
    block = [*WARNING, *(f"option_{name}=True," for name in "abcdefghijklmnop"), ")"]
    assert counted(shuffled([block] * 4, seed)) == each(block, 4)


@pytest.mark.parametrize("flags", [[], ["--exact"]])
@pytest.mark.parametrize("window", [40, 50_000])
def test_no_line_is_lost_or_doubled(monkeypatch, flags, window):
    monkeypatch.setattr(fold, "WINDOW", window)
    steps = [f"step {step} loss {step}.5" for step in range(30)]
    lines = shuffled([dump(rank, 30) + WARNING * rank + steps + dump(rank) for rank in range(5)])
    counted(lines)
    found = collections.Counter()
    for event in merged(*flags, "console"):
        variants = event.get("variants", [event])
        assert sum(own["count"] for own in variants) == event["count"]
        found.update({own["message"]: own["count"] for own in variants})
    assert found == collections.Counter(lines)


def test_values_that_differ_are_shown_and_a_console_without_ranks_has_no_column_for_them():
    copies = [[f"[12:00:0{n}] using port {8 if n == 2 else 7} on cuda:{n}", f"took {n * n}.5 s"] for n in range(4)]
    counted(["hello", *in_step(copies)])
    assert command("merge", "console")[0].splitlines() == [
        "hello",
        "[×4] [12:00:00] using port <7 ×3, 8> on cuda:<0..3>",
        "[×4] took <0.5, 1.5, 4.5, 9.5> s",
    ]
    counted(["hello", "[rank0]: hi"])
    assert command("merge", "console")[0] == "[?] hello\n[0] hi\n"


def test_exact_folds_only_identical_lines():
    assert counted(["a", "a", "rank 0 up", "rank 1 up"], "--exact") == [("a", 2), ("rank 0 up", 1), ("rank 1 up", 1)]


def test_srun_errors_fold():
    errors = [f"srun: error: gpu-0{task // 2}: task {task}: Exited with exit code 1" for task in range(4)]
    assert counted([*errors, "srun: Terminating StepId=5.0"]) == [(errors[0], 4), ("srun: Terminating StepId=5.0", 1)]


def test_log_of_one_process_is_unchanged():
    layer = ["    (linear): Linear(8, 8)", "    (act): ReLU()", "  )"]
    lines = ["=====", "Model(", *whole([f"  ({number}): Block(", *layer] for number in range(4)), ")", "=====", *dump()]
    lines += [f"loading shard {number}" for number in range(4)]
    lines += whole([f"question {word}", "correct: yes", "-----"] for word in ("one", "two", "three"))
    lines += [f"step {step} loss {epoch}.{step}" for epoch in range(2) for step in range(4)]
    assert counted(lines) == each(lines, 1)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "progress", ["Epoch {}", "[rank0]: step {}", "{{'loss': 2.{}}}", "train: 1%|#| {}/9 [00:01<00:09]"]
)
def test_warning_of_each_epoch_is_shown_each_time(size, progress):
    lines = whole([progress.format(epoch), *WARNING * size] for epoch in range(1, 5))
    assert [pair for pair in counted(lines) if pair[0] in WARNING] == each(WARNING, size) * 4


def test_lines_that_an_option_leaves_out_still_part_the_copies():
    lines = whole([f"Epoch {epoch}", *["WARNING:app:slow"] * 2] for epoch in range(3))
    assert counted(lines, "--level", "warning") == [("slow", 2)] * 3


@pytest.mark.parametrize("mix", [whole, in_step])
def test_steps_that_each_process_prints_fold_step_by_step(mix):
    own = whole([f"Epoch {epoch}", "step 1", "saving", "step 2", "saving"] for epoch in range(2))
    assert counted(in_step([own] * 3)) == each(own, 3)
    steps = [f"step {step} loss 0.{step}" for step in range(9)]
    assert counted(mix([steps] * 3)) == each(steps, 3)


def test_own_losses_of_one_step_fold():
    lines = in_step([[f"step {step} loss {rank}.5" for step in range(5)] for rank in range(3)])
    assert counted(lines) == [(f"step {step} loss 0.5", 3) for step in range(5)]


@pytest.mark.parametrize("head", ["2026-01-05 09:3{}:0{},000 - app - INFO - ", "[09:3{}:0{}] "])
def test_line_that_comes_again_a_minute_later_is_no_copy(head):
    lines = [head.format(minute, rank) + "waiting" for minute in range(3) for rank in range(2)]
    assert [count for _, count in counted(lines)] == [2, 2, 2]


def test_copies_between_the_lines_of_one_process_fold_once_the_size_of_the_job_shows():
    lines = [*whole([word] * 4 for word in "abc"), *whole(["slow", f"only {word}"] for word in "wxyz")]
    assert counted(lines) == [*each("abc", 4), ("slow", 4), *each([f"only {word}" for word in "wxyz"], 1)]


@pytest.mark.parametrize("mix", [whole, in_step, shuffled])
def test_copies_of_a_traceback_are_one_event(mix):
    copies = [[*TRACEBACK, f"MemoryError: GPU {rank} is full"] for rank in range(3)]
    assert [count for _, count in counted(mix(copies))] == [3]
    found = merged("console")[0]["field_variants"]["exc_info"]
    assert sorted(variant["value"].split("\n") for variant in found) == copies


def test_layers_of_a_model_that_one_of_several_processes_prints_stay():
    model = ["Model(", *whole([f"  ({name}): Block(", "    (a): Linear()", "    (b): ReLU()"] for name in "xy"), ")"]
    assert counted([*in_step([list("abc")] * 2), *model]) == [*each("abc", 2), *each(model, 1)]


def test_measurement_that_comes_again_by_chance_stays():
    times = [f"took {number} ms" for number in (3, 1, 4, 5, 9, 1, 2, 6)]
    assert counted([*in_step([list("abc")] * 2), "go", *times]) == [*each("abc", 2), *each(["go", *times], 1)]


def test_nodes_copies_add_up():
    lines = in_step([[f"gpu-0{node}: {line}" for line in whole([dump()] * 4)] for node in range(2)])
    assert counted(lines) == each(dump(), 8)


def test_long_copies_fold_beyond_the_window_but_not_without_end(monkeypatch):
    monkeypatch.setattr(fold, "WINDOW", 200)
    block = dump(parts=12)
    assert counted(block * 24) == each(block, 24)
    assert 1 < len(counted(["again"] * 4000)) < 5


def test_follow_folds_copies_and_load_keeps_the_order_of_the_records():
    lines = whole([WARNING] * 3)
    with following("-", stdin=subprocess.PIPE) as shown:
        shown.process.stdin.write("\n".join([*lines, "done", ""]).encode())
        shown.process.stdin.close()
        assert [(event["message"], event["count"]) for event in shown("done")] == [*each(WARNING, 3), ("done", 1)]
    counted(lines)
    assert [record["message"] for record in load("console")[0].records()] == lines
