"""Where a value first stopped being finite, and who is blamed for it."""

from pathlib import Path

import pytest

import jobs
from logs import Rank, ago, command, launches, status

WAYS = {
    "field": lambda step, value: ("done", {"step": step, "loss": value}),
    "text": lambda step, value: (f"step {step} loss {float(value)}", {}),
    "dict": lambda step, value: (str({"loss": float(value), "step": step}), {}),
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
    "error", ["ValueError: loss is nan", "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0"]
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
    assert (launch["culprits"], notes(launch)) == ([3], [("not_finite", "loss", 3, [1])])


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
    Rank(0, 1).say("checking for nan and inf", timeout="Infinity").say(
        "step 1 best_loss=inf", max_norm="Infinity"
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


def once_on_rank_1(text):
    return lambda rank, step: f"step {step} loss=2.5 {text if (rank, step) == (1, 2) else ''}"


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (only_rank_0_logs_the_loss, "ValueError: loss is nan"),
        (once_on_rank_1("val_auc=nan"), "ValueError: loss is nan"),
        (lambda rank, step: f"step {step}" + ": skipping batch with nan gradients" * (rank == 1), "ValueError: nan"),
        (lambda rank, step: f"step {step} auc={'nan' if rank == 1 else 1}", "TypeError: infinite loader has no len()"),
    ],
    ids=["one rank logs it", "an old one", "prose", "another sense"],
)
def test_rank_that_raised_stays_the_culprit_where_the_values_prove_nothing(line, error):
    for rank in range(4):
        writer = Rank(rank)
        for step in range(20):
            writer.say(line(rank, step))
        writer.crash(error if rank == 2 else "RuntimeError: Connection closed by peer")
    assert launches()[0]["culprits"] == [2]
