"""Steps and losses from printed lines, bars and dicts, in rank files and on consoles."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import rankfilter

import jobs
from logs import Rank, ago, command, compared, launches, merged, status


def bar(done, total, name="", postfix="", seconds=1, unit="it"):
    share = 100 * done // total
    clock = f"{seconds // 60:02}:{seconds % 60:02}"
    return f"{name}{share:3}%|{'█' * (share // 10):10}| {done}/{total} [{clock}<00:01, 2.00{unit}/s{postfix}]"


def rich_bar(done, name="Epoch 1/3", metrics="v_num: 0.000 train_loss: 0.300"):
    return f"{name}  {'━' * done}╸{'━' * (10 - done)} {done}/10 0:00:01 • 0:00:01 23.05it/s {metrics}"


def prints(writer, *lines, **options):
    for line in lines:
        writer.say(line, logger="stdio.stdout", **options)
    return writer


@pytest.fixture(params=["rank file", "console"])
def printed(request):
    """Gives a function that writes the lines of a program that prints them."""

    def write(*lines):
        if request.param == "rank file":
            prints(Rank(0, 1, at=ago(60)), *lines, after=0.001)
        else:
            Path("logs").mkdir()
            Path("logs/job.out").write_text("".join(f"{line}\n" for line in lines))

    return write


def numbers(path="logs"):
    return [
        {name: value for name, value in row.items() if name != "rank"} for row in rankfilter.load(path)[0].numbers()
    ]


def last_step(path="logs"):
    return status(path)["ranks"][0]["step"]


def steps_of_launches(path="logs"):
    listed = jobs.strict(command("launches", "--json", path, status=None)[0])["launches"]
    return [(launch["first_step"], launch["last_step"]) for launch in listed]


def charts(path="logs"):
    """By title, the label at each end of the axis."""
    command("report", path, "-o", "job.html")
    pattern = r'aria-label="([^"]+) by \w+".*?y="122">([^<]+)<.*?y="122"[^>]*>([^<]+)<'
    return {title: (first, last) for title, first, last in re.findall(pattern, Path("job.html").read_text(), re.S)}


def console_of(program):
    """Its stdout and stderr in one file, as `2>&1` gives them."""
    with open("job.out", "wb") as file:
        jobs.run(sys.executable, "-u", jobs.script(program), status=None, stdout=file, stderr=subprocess.STDOUT)
    return "job.out"


@pytest.mark.parametrize(
    ("line", "row"),
    [
        ("iter 10: loss 2.31, time 80ms, mfu 1.2%", {"step": 10, "loss": 2.31, "mfu": 1.2}),
        ("step 250: train loss 1.9, val loss 2.0", {"step": 250, "train loss": 1.9, "val loss": 2.0}),
        ("step 3/100 | loss 2.3 | lr 1e-4", {"step": 3, "loss": 2.3, "lr": 1e-4}),
        ("step:12/1750 train_loss:3.2", {"step": 12, "train_loss": 3.2}),
        ("Epoch 1, Batch 20, Loss: 0.3", {"step": 20, "Epoch": 1, "Batch": 20, "Loss": 0.3}),
        ("Epoch [1/5], Step [100/600], Loss: 0.3", {"step": 100, "Loss": 0.3}),
        ("Epoch: [3][ 20/500] Loss 0.3 (0.4)", {"step": 20, "Loss": 0.3}),
        ("Epoch [2/5], Loss: 0.3", {"step": None, "Loss": 0.3}),
        ("step 4 loss=tensor(0.31, grad_fn=<Mean>)", {"step": 4, "loss": 0.31}),
        ("loss=tensor(0.31)", {"step": None, "loss": 0.31}),
        (" iteration       10/     100 | lm loss: 7.1E+00 |", {"step": 10, "lm loss": 7.1}),
        ("Validation: step 8 loss 2.5", {"step": 8, "Validation loss": 2.5}),
        ("{'loss': '2.3', 'step': '7'}", {"step": 7, "loss": 2.3}),
        (bar(4, 10, "Epoch 1: ", ", loss=0.3, v_num=0"), {"step": 4, "epoch": 1, "loss": 0.3}),
        (bar(4, 10, "Step: ", ", loss=0.3"), {"step": 4, "loss": 0.3}),
        (bar(4, 10, "GPU0 | loss 0.3 : "), {"step": 4, "loss": 0.3}),
        (bar(4, 10, "Steps: ", ", global_step=904, loss=0.3"), {"step": 904, "loss": 0.3}),
        ("Epoch 0: |          | 7/? [00:01<00:00, 7.0it/s, loss=0.3]", {"step": 7, "epoch": 0, "loss": 0.3}),
        ("7it [00:01, 7.00it/s, loss=0.3]", {"step": 7, "loss": 0.3}),
        (rich_bar(4), {"step": 4, "epoch": 1, "train_loss": 0.3}),
    ],
)
def test_line_gives_its_step_and_numbers(printed, line, row):
    printed(line)
    assert (numbers(), last_step()) == ([row], row["step"])


@pytest.mark.parametrize(
    "line",
    [
        "max_iters = 5000",
        "step = 500 # how often to save",
        "eval_steps: 500",
        "{'loss_scale': 0, 'eval_steps': 500}",
        '    "step": 500,',
        "  loss: 0.5",
        "Namespace(batch=32, step=30, loss=1)",
        "config: {'lr': 0.1, 'step': 30}",
        bar(2, 5, "Loading checkpoint shards: "),
        bar(2, 5, "Tokenizing train dataset: ", unit=" examples"),
        bar(2, 5, "Validation DataLoader 0: ", ", loss=0.3"),
        bar(2, 5, "Epoch 3 [val]: ", ", loss=0.3"),
        bar(2, 5, "Eval at step 500: "),
        bar(2, 5, "Epoch: "),
        bar(2, 5, unit="B"),
        "model.safetensors:  40%|████      | 1.5G/3.0G [00:10<00:10, 150MB/s]",
        rich_bar(4, "Validation", ""),
    ],
)
def test_settings_and_bars_of_other_work_give_no_step_or_number(printed, line):
    printed("hello", line)
    assert (numbers(), last_step()) == ([], None)


@pytest.mark.parametrize("name", ["Fold 1, epoch 3: ", "Pretraining: "])
def test_bar_that_names_an_epoch_or_training_counts_steps_without_a_loss(printed, name):
    printed("hello", bar(2, 5, name))
    assert last_step() == 2


def trainers_lines(losses, evaluates_at=10):
    """As a rank file has them. The bar is a step late before each dict."""
    yield from (bar(3, 3, "Loading weights: "), bar(0, 20))
    for step, loss in losses.items():
        yield from (bar(step - 1, 20), str({"loss": str(loss), "epoch": str(step / 8)}), bar(step, 20))
        if step == evaluates_at:
            yield from (bar(0, 50), bar(50, 50), str({"eval_loss": "9", "epoch": str(step / 8)}), bar(step, 20))


def test_trainers_dicts_get_the_step_of_its_bar_and_not_of_its_evaluation(printed):
    final = ["{'train_runtime': '4', 'train_loss': '2.5'}", bar(20, 20), bar(0, 50), bar(50, 50)]
    printed(*trainers_lines({5: 4, 10: 3, 15: 2, 20: 1}), *final)
    assert [(row["step"], row["loss"], row.get("eval_loss")) for row in numbers()] == [
        (5, 4, None),
        (10, 3, 9),
        (15, 2, None),
        (20, 1, None),
    ]
    assert (last_step(), steps_of_launches(), charts()["loss"]) == (20, [(5, 20)], ("step 5", "20"))


def test_nan_in_a_dict_far_from_the_files_ends_has_its_step(printed):
    chatter = [f"sample {number} is long" for number in range(400)]
    lines = [*trainers_lines({5: 4, 10: 3, 12: "nan", 13: "nan"})]
    printed(*chatter, *lines, *(line for n in range(200) for line in ("{'loss': 'nan'}", bar(14, 20))), *chatter)
    assert [(note["field"], note["step"]) for note in launches()[0]["notes"]] == [("loss", 12)]


def test_long_evaluation_leaves_the_step_alone(printed):
    printed(*trainers_lines({5: 4, 15: 3}), *(bar(done, 900) for done in range(800)))
    assert last_step() == 15
    assert "after step 15" in launches()[0]["summary"]


def test_bar_without_a_name_is_no_step_beside_lines_that_have_one(printed):
    printed(bar(900, 900), "step 1 loss 3.0", "step 2 loss 2.0", *(bar(done, 50) for done in range(51)))
    assert (last_step(), steps_of_launches()) == (2, [(1, 2)])


@pytest.mark.parametrize(("name", "words"), [("", "failed with a progress bar at 37:"), ("Train: ", "after step 37:")])
def test_count_of_a_bar_is_called_a_step_only_if_the_bar_shows_that_it_is_one(printed, name, words):
    printed(bar(36, 90, name), bar(37, 90, name))
    if Path("logs/job.out").exists():
        with open("logs/job.out", "a") as console:
            console.write('Traceback (most recent call last):\n  File "a.py", line 1, in f\nKeyError: 3\n')
    else:
        Rank(0, 1, at=ago(50), noted=False).crash("KeyError: 3")
    assert words in launches()[0]["summary"]


def test_losses_without_any_step_are_charted_by_line(printed):
    printed(*(str({"loss": 3.0 - number / 10, "epoch": number / 10}) for number in range(5)))
    assert charts() == {"loss": ("line 1", "5")}


@pytest.mark.parametrize("name", ["Epoch {}: ", ""])
def test_bar_that_begins_again_is_counted_on(printed, name):
    lines = []
    for epoch in range(3):
        lines += [bar(done, 10, name.format(epoch), f", loss={9 - epoch}.5") for done in (0, 4, 10)]
        lines += [bar(done, 3, postfix=", val_loss=1.5") for done in (0, 3)]
    printed(*lines)
    assert [(row["step"], row["loss"]) for row in numbers()] == [(s, 9.5 - e) for e in range(3) for s in (4, 10)]
    assert (charts()["loss"], steps_of_launches()) == (("step 4", "30"), [(4, 10)])


def test_console_of_lightning_counts_each_epoch_once():
    text = "\rTraining: |          | 0/? [00:00<?, ?it/s]" * 2
    for epoch in range(2):
        states = [f"\r{bar(done, 10, f'Epoch {epoch}: ', ', loss=0.3')}" for done in range(11)]
        text += "".join(states) + f"\n\r{bar(5, 5, 'Validation: ')}\x1b[A\n{states[-1]}"
    Path("job.out").write_text(text)
    assert (charts("job.out")["loss"], steps_of_launches("job.out")) == (("step 1", "20"), [(1, 10)])


def test_diff_finds_the_step_at_which_two_bars_part():
    for folder, last in (("a", 2.0), ("b", 2.5)):
        stale = [bar(2, 9, postfix=", loss=4.0")] if folder == "a" else []
        states = [bar(done, 9, postfix=f", loss={loss}") for done, loss in ((1, 4.0), (2, 3.0), (3, last))]
        prints(Rank(0, 1, path=f"{folder}/default-0.jsonl"), states[0], *stale, *states[1:]).end()
    found = compared("a", "b")["numbers"]
    assert found == [{"field": "loss", "step": 3, "a": 2.0, "b": 2.5}]


def test_merge_folds_prints_and_shows_a_state_of_a_bar_for_each_minute():
    for rank in range(2):
        writer = Rank(rank, 2)
        for done in range(90):
            prints(writer, bar(done, 90, "Training: ", f", loss=2.{rank}", seconds=2 * done), after=2)
        prints(writer, f"final loss 1.{rank}")
    assert [(event["ranks"], event["message"].split("| ")[-1][:5]) for event in merged()] == [
        ([0, 1], "29/90"),
        ([0, 1], "59/90"),
        ([0, 1], "89/90"),
        ([0, 1], "final"),
    ]
    assert "final loss <1.0 on rank 0; 1.1 on rank 1>" in command("merge", "logs")[0]
    assert len(merged("--exact", "--rank", "0", "logs")) == 91


@pytest.mark.parametrize(
    "start",
    [
        [bar(done, 90, "Loading checkpoint shards: ") for done in (1, 2, 3, 4)],
        [bar(done, 900) for done in (10, 20)],
        [f"loading shard {number}" for number in range(4)],
    ],
)
def test_ranks_that_print_no_steps_are_neither_behind_nor_silent(start):
    prints(Rank(1, 2, at=ago(102 + len(start))), *start)
    prints(Rank(0, 2, at=ago(102 + len(start))), *start, *(bar(n, 200, postfix=", loss=2.5") for n in range(100)))
    found = status()
    assert (found["behind"], found["silent"]) == ([], [])


def test_status_of_a_console_has_the_step_though_only_warnings_name_ranks():
    warnings = [f"[rank{rank}]:[W105 09:30:00.900 reducer.cpp:1529] Warning: unused parameters" for rank in (0, 1)]
    Path("job.out").write_text("\n".join([*warnings, *(f"iter {step}: loss 2.5" for step in range(9))]))
    assert [(rank["rank"], rank["step"]) for rank in status("job.out")["ranks"]] == [(0, None), (1, None), (None, 8)]


def test_rank_whose_training_bar_trails_is_behind():
    for rank in range(4):
        steps = 20 if rank == 2 else 100
        states = (bar(done + 1, 200, "Epoch 0: ") for done in range(steps))
        prints(Rank(rank, at=ago(101)), *states, after=100 / steps)
    assert status()["behind"] == [2]


@pytest.mark.parametrize(
    ("later", "is_outlived"),
    [
        ([bar(7, 20, "Epoch 0: ", seconds=seconds) for seconds in range(2, 9)], False),
        ([bar(done, 9, "Uploading: ") for done in range(9)], False),
        ([bar(done, 20, "Epoch 0: ") for done in (8, 9)], True),
    ],
)
def test_only_a_further_step_of_a_bar_shows_that_work_went_on(later, is_outlived):
    writer = prints(Rank(0, 1), bar(7, 20, "Epoch 0: ")).say("the disk is gone", "ERROR")
    prints(writer, *later).say("rank ended", logger="rankfilter", lifecycle="end", outcome="exit", status=1)
    assert ("the disk is gone" in str(launches()[0]["error"])) is not is_outlived


@pytest.mark.parametrize("pid", [1000, 2000])
@pytest.mark.parametrize("text", ["Error loading sample 3, skipping", "terminate called after throwing an instance"])
def test_job_that_survives_a_printed_error_is_ok(pid, text):
    writer = prints(Rank(0, 1), "step 1 loss 2.5")
    prints(Rank(0, 1, at=1, noted=False, pid=pid), text, level="ERROR")
    writer.time += 5
    writer.end()
    assert [launch["verdict"] for launch in launches()] == ["ok"]


@pytest.mark.parametrize(("pace", "error"), [(0.1, "Error loading sample 3"), (10, None)])
def test_printed_error_is_the_cause_of_a_failure_only_if_the_program_soon_gave_up(pace, error):
    writer = prints(Rank(0, 1), "Error loading sample 3", level="ERROR")
    prints(writer, *(f"closed shard {number}" for number in range(9)), after=pace)
    writer.say("rank ended", logger="rankfilter", lifecycle="end", outcome="exit", status=1)
    assert launches()[0]["error"] == error


def test_child_that_prints_doesnt_speak_for_its_rank():
    prints(Rank(0, 1, at=ago(20)), "step 1 loss 2.5", "step 2 loss 2.4")
    prints(Rank(0, 1, at=ago(10), noted=False, pid=2000), "step 900 of the cache").crash("KeyError: 1")
    assert [(rank["state"], rank["step"]) for rank in status()["ranks"]] == [("running", 2)]


@jobs.needs("tqdm")
def test_console_of_a_real_bar_gives_each_epochs_losses_and_the_step_of_the_crash():
    console = console_of("""
        from tqdm import tqdm
        for _ in tqdm(range(500), desc="Loading"): pass
        for epoch in range(2):
            with tqdm(total=10, desc=f"Epoch {epoch}", mininterval=0) as bar:
                for step in range(1, 11):
                    if (epoch, step) == (1, 8): raise KeyError("label")
                    bar.update()
                    bar.set_postfix(loss=float("nan") if (epoch, step) > (1, 4) else 10 * epoch + step)
            for _ in tqdm(range(30), mininterval=0): pass
    """)
    assert [(row["epoch"], row["step"], row["loss"]) for row in numbers(console)][8:12] == [
        (0, 9, 9),
        (0, 10, 10),
        (1, 1, 11),
        (1, 2, 12),
    ]
    [launch] = launches(console)
    assert "after step 7 of epoch 1" in launch["summary"]
    assert [(note["field"], note["step"]) for note in launch["notes"]] == [("loss", 5)]
    assert (charts(console)["loss"], len(merged(console))) == (("step 1", "17"), 5)


@pytest.mark.framework
@jobs.needs("torch", "transformers", "accelerate")
def test_console_of_the_real_trainer_gives_its_own_history():
    console = console_of("""
        import json, torch, transformers
        class Model(torch.nn.Linear):
            def forward(self, x, labels): return {"loss": (super().forward(x) - labels).square().mean()}
        data = [{"x": torch.randn(2), "labels": torch.randn(1)} for _ in range(64)]
        arguments = transformers.TrainingArguments(
            "out", max_steps=20, logging_steps=3, eval_strategy="steps", eval_steps=10, report_to=[], use_cpu=True
        )
        trainer = transformers.Trainer(Model(2, 1), arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        trainer.evaluate()
        json.dump(trainer.state.log_history, open("history.json", "w"))
    """)
    history = jobs.strict(Path("history.json").read_text())
    for name in ("loss", "eval_loss"):
        expected = {row["step"]: row[name] for row in history if name in row}
        assert {row["step"]: row[name] for row in numbers(console) if name in row} == pytest.approx(expected, rel=1e-3)
    assert last_step(console) == 20
