"""Where a value first stopped being finite, and who is blamed for it."""

from pathlib import Path

import pytest

import jobs
from logs import Rank, ago, command, launches, status

WAYS = {
    "field": lambda step, value: ("done", {"step": step, "loss": value}),
    "text": lambda step, value: (f"step {step} loss {float(value)}", {}),
    "dict": lambda step, value: (str({"loss": float(value), "step": step}), {}),
    "quoted": lambda step, value: (str({"loss": str(float(value)), "step": step}), {}),
    "padded, in colours": lambda step, value: (f"\x1b[31mstep: {step:2}  \x1b[32mloss: {float(value):7.4f}", {}),
    "capitals": lambda step, value: (f" iteration {step:8d}/ 100 | loss: {float(value):.6E} | skipped: 0 |", {}),
    "tensor": lambda step, value: (f"step {step} loss tensor([{float(value)}], grad_fn=<Mean>)", {}),
    "numpy": lambda step, value: (f"step {step} loss=np.float32({float(value)})", {}),
    "bar": lambda step, value: (f"Epoch 0:  9%|#  | {step}/99 [loss={float(value)}.0]".replace("2.5.0", "2.5"), {}),
}


def job(way="field", bad="NaN", steps=40, is_bad=lambda rank, step: step >= (5 if rank == 2 else 6)):
    """Rank 2's clock is late, so that only the steps show that it was first."""
    writers = [Rank(rank, at=ago(100) + 30 * (rank == 2)) for rank in range(4)]
    for rank, writer in enumerate(writers):
        for step in range(steps):
            text, fields = WAYS[way](step, bad if is_bad(rank, step) else 2.5)
            writer.say(text, **fields)
    return writers


def notes(found):
    return [(note["kind"], note["field"], note["step"], note["ranks"]) for note in found["notes"]]


@pytest.mark.parametrize("bad", ["NaN", "-Infinity"])
@pytest.mark.parametrize("way", WAYS)
def test_first_rank_is_noted_though_the_job_ends_well(way, bad):
    for writer in job(way, bad):
        writer.end()
    [launch] = launches()
    assert (launch["verdict"], launch["cause"]) == ("ok", None)
    assert notes(launch) == notes(status()) == [("not_finite", "loss", 5, [2])]
    assert "The value loss stopped being finite at step 5, first on rank 2." in command("why", "logs")[0]


@pytest.mark.parametrize("raising", [[0, 1, 2, 3], [0]])
@pytest.mark.parametrize(
    "error",
    [
        "ValueError: loss is nan",
        "ValueError: found NaN/Inf",
        "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0",
        "RuntimeError: all elements of input should be between 0 and 1",
    ],
)
def test_job_that_fails_of_it_blames_the_first_rank(error, raising):
    for rank, writer in enumerate(job()):
        writer.crash(error if rank in raising else "RuntimeError: Connection closed by peer")
    [launch] = launches()
    assert (launch["verdict"], launch["cause"], launch["culprits"], launch["victims"]) == (
        "error",
        "numerics",
        [2],
        [0, 1, 3],
    )
    assert launch["summary"] == "Rank 2 on gpu-0 got numbers that are not finite at step 5."


def test_spell_that_was_survived_is_noted_but_the_lasting_one_is_blamed():
    for writer in job(
        steps=200, is_bad=lambda rank, step: (rank, step) == (1, 3) or step >= (100 if rank == 3 else 101)
    ):
        writer.crash("ValueError: loss is nan")
    [launch] = launches()
    assert launch["culprits"] == [3]
    assert [note["summary"] for note in launch["notes"]] == [
        "The value loss stopped being finite at step 3, first on rank 1. It was finite again later.",
        "The value loss stopped being finite at step 100, first on rank 3.",
    ]


@pytest.mark.parametrize(
    ("error", "is_bad", "outcome"),
    [
        ("KeyError: 'info'", lambda rank, step: rank == 2 and step > 5, ("all_failed", "program")),
        ("AssertionError: not finite", lambda rank, step: step > 5, ("all_failed", "numerics")),
    ],
    ids=["another error", "all at once"],
)
def test_no_rank_is_blamed_without_cause(error, is_bad, outcome):
    for writer in job(is_bad=is_bad):
        writer.crash(error)
    assert [(launch["verdict"], launch["cause"], launch["culprits"]) for launch in launches()] == [(*outcome, [])]


def test_words_and_bounds_are_no_values():
    Rank(0, 1).say("checking for nan and inf", timeout="Infinity").say("step 1 best_loss=inf", max_norm="Infinity").say(
        "config: fill_value=nan"
    ).end()
    assert launches()[0]["notes"] == []


def test_plain_console_tells_it_too():
    lines = (f"[rank{r}]: step {s} loss {'nan' if s >= 500 - (r == 1) else 2.5}" for s in range(2000) for r in range(3))
    Path("job.out").write_text("\n".join(lines))
    assert notes(launches("job.out")[0]) == [("not_finite", "loss", 499, [1])]


def test_outlier_is_rounded_like_its_range():
    for rank, loss in enumerate([2.3123456789, 2.3234567891, 2.3345678912, 91.123456789]):
        Rank(rank).say("done", loss=loss)
    assert "loss=<2.3123..2.3346; 91.123 on rank 3>" in command("merge", "logs")[0]


@pytest.mark.torch
def test_real_nan_spreads_through_an_all_reduce():
    code = """
        import logging, math, signal, torch, torch.distributed as dist, rankfilter
        rankfilter.configure(log_dir="logs"), dist.init_process_group("gloo")
        weight = torch.ones(1)
        for step in range(10):
            loss = weight * (math.nan if (step, dist.get_rank()) == (5, 2) else 1.0)
            logging.info("done", extra={"step": step, "loss": loss})
            dist.all_reduce(loss), weight.copy_(loss / 4)
            assert step < 7 or torch.isfinite(loss)
    """
    jobs.run(*jobs.forked(4, jobs.script(code)), status=1)
    assert [(launch["cause"], launch["culprits"]) for launch in launches()] == [("numerics", [2])]


def only_rank_0_logs_the_loss(rank, step):
    return f"step {step} done" + (f" loss={'nan' if step > 15 else 2.5}" if rank == 0 else "")


def first_on_rank_1(rank, step):
    return f"step {step} loss={'nan' if step > 10 - (rank == 1) else 2.5}"


def once_on_rank_1(text):
    return lambda rank, step: f"step {step} loss=2.5 {text if (rank, step) == (1, 2) else ''}"


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (only_rank_0_logs_the_loss, "ValueError: loss is nan"),
        (once_on_rank_1("val_auc=nan"), "ValueError: loss is nan"),
        (lambda rank, step: f"step {step}" + ": skipping batch with nan gradients" * (rank == 1), "ValueError: nan"),
        (lambda rank, step: f"step {step} auc={'nan' if rank == 1 else 1}", "TypeError: infinite loader has no len()"),
        (first_on_rank_1, "FileNotFoundError: No such file or directory: '/models/inf/last.pt'"),
        (first_on_rank_1, "KeyError: 'kl_divergence'"),
        (lambda rank, step: f"step {step} loss=2.5 rare_acc={'nan' if rank == 1 else 1}", "ValueError: loss is nan"),
        (lambda rank, step: f"Epoch {step} loss {'nan' if step > 5 else 2.5}", "ValueError: loss is nan"),
    ],
    ids=["one rank logs it", "an old one", "prose", "another sense", "path", "key", "harmless", "no steps"],
)
def test_rank_that_raised_stays_the_culprit_where_the_values_prove_nothing(line, error):
    for rank in range(4):
        writer = Rank(rank)
        for step in range(20):
            writer.say(line(rank, step))
        writer.crash(error if rank == 2 else "RuntimeError: Connection closed by peer")
    assert launches()[0]["culprits"] == [2]


@pytest.mark.parametrize(
    ("say", "field"),
    [
        (lambda writer, step, loss: writer.say("done", step=step, metrics={"loss": loss}), "metrics.loss"),
        (lambda writer, step, loss: writer.say(f"iteration {step} | lm loss: {loss} | lr: 1 |"), "lm loss"),
        (lambda writer, step, loss: writer.say(f"epoch {step // 10} step {step % 10} loss {loss}"), "loss"),
        (
            lambda writer, step, loss: writer.say(f"step {step} loss {loss}", "ERROR" if loss == "NaN" else "INFO"),
            "loss",
        ),
        (lambda writer, step, loss: writer.say(f"step {step} rare_acc=nan loss={loss}"), "loss"),
        (
            lambda writer, step, loss: writer.say(f"step {step} minibatch_loss={loss}".replace("NaN", "inf")),
            "minibatch_loss",
        ),
    ],
    ids=["nested", "several words", "steps of an epoch", "logged as an error", "beside a harmless one", "no bound"],
)
def test_first_rank_is_blamed_however_the_value_is_logged(say, field):
    for rank in range(4):
        writer = Rank(rank, at=30 * (rank == 2))
        for step in range(15):
            say(writer, step, "NaN" if step >= (9 if rank == 2 else 10) else 2.5)
        writer.crash("ValueError: loss is nan" if rank == 1 else "RuntimeError: Connection closed by peer")
    [launch] = launches()
    assert launch["culprits"] == [2]
    assert launch["evidence"][0] == f"{field} first stopped being finite on rank 2, at step 9"


def test_infinity_in_the_code_that_raised_is_no_complaint():
    for rank, writer in enumerate(job()):
        trace = "Traceback ...\n    x.masked_fill(batch['mask'], float('-inf'))\nKeyError: 'mask'"
        if rank == 1:
            exception = {"exc_type": "KeyError", "exc_message": "'mask'", "exc_info": trace}
            writer.say("uncaught KeyError: 'mask'", "CRITICAL", "py.exceptions", **exception)
        else:
            writer.crash("RuntimeError: Connection closed by peer")
    assert [(launch["cause"], launch["culprits"]) for launch in launches()] == [("program", [1])]


@pytest.mark.parametrize(("error", "cause"), [("NaN detected in loss", "numerics"), ("timeout is inf", "program")])
def test_rank_that_raises_before_it_logs_the_value(error, cause):
    for rank, writer in enumerate(job(is_bad=lambda rank, step: False)):
        writer.crash(f"ValueError: {error}" if rank == 1 else "RuntimeError: Connection closed by peer")
    assert [(launch["cause"], launch["culprits"]) for launch in launches()] == [(cause, [1])]


def test_summary_names_the_step_to_go_back_before_when_all_ranks_had_it_at_once():
    for writer in job(is_bad=lambda rank, step: step >= 5):
        writer.crash("ValueError: loss is nan")
    assert launches()[0]["summary"] == "All ranks got numbers that are not finite at step 5."


@pytest.mark.parametrize("as_json", [False, True], ids=["text", "JSON"])
def test_spell_that_was_survived_is_not_blamed_on_a_long_console_either(as_json):
    writers = [Rank(rank, noted=False, path="job.out") for rank in range(4)]

    def say(rank, text):
        with open("job.out", "a") as console:
            writers[rank].say(text) if as_json else print(f"[rank{rank}]: {text}", file=console)

    for step in range(100, 900):
        for rank in range(4):
            is_bad = (rank, step) == (1, 300) or step >= (500 if rank == 3 else 501)
            say(rank, f"step {step} loss {'nan' if is_bad else 2.5}")
            say(rank, "read a batch")
    assert notes(launches("job.out")[0]) == [("not_finite", "loss", 300, [1]), ("not_finite", "loss", 500, [3])]


@pytest.mark.parametrize("raises", [False, True])
def test_value_that_only_one_rank_logs_did_not_begin_there(raises):
    for rank in range(4):
        writer = Rank(rank)
        for step in range(20):
            writer.say(only_rank_0_logs_the_loss(rank, step))
        writer.crash("ValueError: loss is nan") if raises else writer.end()
    text = command("why", "logs", status=int(raises))[0]
    assert "The value loss stopped being finite at step 16; only rank 0 logs it." in text and "first" not in text
    assert "not finite from step 16</span>" in command("report", "logs", "-o", "-")[0]


@pytest.mark.parametrize("way", WAYS)
def test_run_that_ends_with_a_nan_loss_says_so_first_and_shows_the_value(way):
    for writer in job(way):
        for batch in range(20):
            writer.say(f"evaluated batch {batch}")
        writer.end()
    [launch] = launches()
    assert launch["summary"].startswith("The loss was NaN from step 5 on, though the job finished normally")
    assert launch["bad_loss"] == {"field": "loss", "step": 5, "value": "NaN"}
    assert "nan" in launch["proof"][0]["text"].lower() and launch["proof"][0]["file"] == "logs/default-2.jsonl"


def test_heading_of_the_report_is_not_a_green_ok():
    for writer in job(bad="Infinity"):
        writer.end()
    assert '<h1 class="red">ok, but the loss is infinite ' in command("report", "logs", "-o", "-")[0]


def test_nan_loss_is_told_before_a_time_limit():
    steps = "".join(f"step {step} loss {'nan' if step > 6 else 2.5}\n" for step in range(10))
    stop = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-05T12:00:00 DUE TO TIME LIMIT ***\n"
    Path("job.out").write_text(steps + stop)
    [launch] = launches("job.out")
    assert launch["summary"] == "The loss was NaN from step 7 on, and the job reached its time limit after step 9."
    assert launch["notes"][0]["summary"] == "The value loss stopped being finite at step 7."


@pytest.mark.parametrize(
    "line",
    [
        lambda step: f"step {step} loss {'nan' if step == 18 else 2.5}",
        lambda step: f"step {step} loss 2.5 eval_loss=nan rare_acc=nan loss_scale=inf",
        lambda step: f"step {step} " + ("skipped, loss nan" if step == 3 else "done"),
    ],
    ids=["it recovered", "other values", "once, long ago"],
)
def test_run_whose_last_loss_is_finite_is_plainly_ok(line):
    writer = Rank(0, 1)
    for step in range(20):
        writer.say(line(step))
    writer.end()
    assert [(own["summary"], own["bad_loss"]) for own in launches()] == [
        ("The job finished normally after step 19.", None)
    ]


@pytest.mark.parametrize("separator", [" - ", "\n"], ids=["one line", "several"])
@pytest.mark.parametrize("before", [9, 200])
def test_proof_shows_a_value_that_is_far_along_its_message(before, separator):
    metrics = separator.join(f"actor/metric_{number}:0.125" for number in range(before))
    writer = Rank(0, 1)
    for step in range(3):
        writer.say(f"step:{step} - auc:nan - {metrics} - actor/pg_loss:{'nan' if step else 2.5} - {metrics}")
    writer.crash("ValueError: pg_loss is nan")
    assert "actor/pg_loss:nan" in command("why", "logs", status=1)[0].partition("  proof ")[2]
