import os
import random
import re
import shutil
from pathlib import Path

import pytest

from rankfilter.cli.page import excerpt
from rankfilter.read.merge import fold

import jobs
from logs import Rank, command, job

NASTY = '</script><img src="x" onerror="document.title = 1"><!-- {{ 7 * 7 }} \x1b[2J'
CLOSED = "DistBackendError: Watchdog caught collective operation timeout"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as opened,
    ):
        yield opened


def in_chromium(test):
    has_it = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
    return pytest.mark.framework(pytest.mark.xdist_group("chromium")(has_it(jobs.needs("playwright")(test))))


def show(browser, *paths, **options):
    """The page, which must open without an error or a request for anything else."""
    command("report", *paths, "-o", "job.html")
    page, faults = browser.new_page(**options), []
    for name in ("request", "pageerror", "console"):
        page.on(name, lambda fault: faults.append(getattr(fault, "url", fault)))
    page.goto(Path("job.html").resolve().as_uri())
    assert faults == [page.url]
    return page


def write_job():
    for number in range(64):
        rank = Rank(number, 64, node=NASTY if number // 8 == 2 else "gpu")
        calls = [[0, step, step * 10**6, 1000 if number == 40 else 500_000, None, 0] for step in range(1, 30)]
        rank.say("", logger="rankfilter.comms", comms={"kinds": [["all_reduce", 8, "0", "0-63"]], "calls": calls})
        data = {"step": 1, "checksums": {NASTY: str(number == 9)}}
        rank.say("weights", logger="rankfilter.events", event="WeightChecksum", event_data=data).say("step 1")
        if number == 5:
            rank.say(NASTY, "ERROR", NASTY)
        if number // 8 != 2:
            rank.crash(CLOSED, after=60)
        Path(f"logs/default-{number}.stacks").touch()


@in_chromium
@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(18, 22, 29)")])
def test_page_shows_each_part_in_order_and_a_logs_text_as_text(browser, scheme, background):
    write_job()
    page = show(browser, "logs", color_scheme=scheme)
    assert [text.split()[0] for text in page.locator("h1, h2").all_inner_texts()] == [
        *("vanished", "Log", "Collectives", "Findings")
    ]
    assert page.locator("svg .note").all_text_contents() == [
        *("first error", f"culprit, silent, on {NASTY[:16]}", "straggler, 14.5 s")
    ]
    assert page.locator("svg .silent title").text_content() == "16-23"
    for part in ("#verdict", "#log", "#findings"):
        assert NASTY.replace("\x1b", "\\x1b") in page.inner_text(part)
    assert (page.locator("img").count(), page.title()) == (0, "vanished, with findings: rankfilter report")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background


@in_chromium
def test_log_is_searched_and_filtered_by_level_and_rank(browser):
    write_job()
    page = show(browser, "logs")

    def ranks():
        return page.locator("#log td:nth-child(2)").all_inner_texts()

    page.fill("#search", "STEP 1")
    assert ranks() == ["0-63"]
    page.fill("#search", ""), page.select_option("#level", "40")
    assert ranks() == ["5", "0-15,24-63"]
    page.fill("#rank", "16-24")
    assert (ranks(), page.inner_text("#status")) == (["0-15,24-63"], "1 of 6 events")


@in_chromium
def test_page_lists_the_launches_and_opens_its_log_at_the_one_that_it_judges(browser):
    job(range(400), ending="KeyError: 3"), job(range(390, 395), at=1000, ending="OSError: disk"), job([7], at=2000)
    page = show(browser, "logs")
    assert page.locator("#launches td:first-child").all_inner_texts() == ["1", "2", "3"]
    assert page.locator("#log tr").first.inner_text().startswith("launch 3") and "step 7 " in page.inner_text("#log")
    page.select_option("#launch", "0")
    assert page.locator("#log tr").first.inner_text().startswith("launch 1")
    page = show(browser, "--launch", 2, "logs")
    assert "OSError: disk" in page.inner_text(".summary") and page.locator("#launches tr").count() == 4
    assert page.locator("#log .break").all_inner_texts() == ["launch 2, 2026-01-05 UTC"]


@in_chromium
def test_long_log_keeps_its_ends_and_errors_and_says_what_it_left_out(browser):
    lines = [f"[rank0]: line {number} {'<' * 1000}" for number in range(2000)]
    lines[1000] = "[rank0]: ERROR:job:needle" + "x" * excerpt._LONGEST
    Path("job.log").write_text("\n".join(lines))
    page = show(browser, "job.log")
    assert os.path.getsize("job.html") < 4_000_000
    assert "Of 2,000 events" in page.inner_text("#left-out") and "is left out: 1." in page.inner_text("#left-out")
    page.click("#more")
    assert [word in page.inner_text("#log") for word in ("line 0 ", "needle", "events left out", "line 1999")] == [
        True
    ] * 4


def page_of(path="logs"):
    return command("report", path, "-o", "-")[0]


def test_log_that_is_read_in_many_batches_keeps_its_whole_end_and_its_errors(monkeypatch):
    monkeypatch.setattr(fold, "WINDOW", 200)
    monkeypatch.setattr(excerpt, "_LAST_EVENTS", 100)
    lines = [f"[rank0]: line {number} {'x' * 1000}" for number in range(3000)]
    lines[1500] = "[rank0]: ERROR:job:line 1500 failed"
    Path("job.log").write_text("\n".join(lines))
    kept = {int(number) for number in re.findall(r"line (\d+) ", page_of("job.log"))}
    assert kept >= {*range(600), 1500, *range(2900, 3000)}
    assert not kept & {1499, 1501}


@pytest.mark.slow
def test_first_error_is_the_cause_and_no_flood_crowds_it_out():
    flooding = Rank(0, 3)
    Rank(1, 3).crash("ValueError: the needle", after=500)
    Rank(2, 3).crash(CLOSED)
    for number in range(1000):
        flooding.say(f"{CLOSED} {'x' * 5000}", "ERROR", after=1 + number % 2 / 10)
    page = page_of()
    assert "culprit, on gpu-0; first error" in page and 'py.exceptions","uncaught ValueError: the needle' in page


def test_many_scattered_culprits_take_few_bands_and_no_rank_is_cut_in_two():
    for number in range(1024):
        rank = Rank(number, 1024)
        if number % 8 != 3:
            rank.crash(CLOSED)
        Path(f"logs/default-{number}.stacks").touch()
    page = page_of()
    assert (page.count("<g "), page.count('class="mark"'), "128 silent, in the marked rows" in page) == (64, 64, True)
    assert re.findall(r"victims</dt><dd>.*(.) \[\.\.\.\] (.)", page) == [(",", ",")]


def test_known_secrets_in_a_console_are_scrubbed_from_the_page(monkeypatch):
    token, key = "hf_" + "aB" * 17, "made-up-for-the-report"
    monkeypatch.setenv("STORAGE_KEY", key)
    lines = [f"step 1 with {token}", "Traceback (most recent call last):", '  File "train.py", line 3, in <module>']
    lines += [f'    login("{token}")', f"ValueError: refused {key}"]
    Path("job.out").write_text("".join(f"[rank0]: {line}\n" for line in lines))
    page = command("report", "job.out", "-o", "-")[0]
    assert token not in page and key not in page
    assert "step 1 with ***" in page and "ValueError: refused ***" in page


def test_bad_target_is_refused_and_no_log_is_overwritten():
    log = Rank(0).path
    before = log.read_bytes()
    for target in ("absent/job.html", "logs", log):
        assert command("report", "logs", "-o", target, status=2)[1].startswith("rankfilter report: -o: ")
    assert log.read_bytes() == before
    Path("empty").touch()
    command("report", "empty", "-o", "logs/job.html")
    assert "<title>unknown" in Path("logs/job.html").read_text()


def charts_in(page):
    """By title, the words beside it."""
    captions = re.findall(r"<figcaption><b>(.*?)</b>(.*?)</figcaption>", page, re.DOTALL)
    return {title: re.findall(r">(?:&#9679; )?([^<>\n]+)</span>", rest) for title, rest in captions}


@pytest.mark.parametrize("as_text", [False, True], ids=["fields", "text"])
def test_charts_name_the_ranks_that_leave_the_band_and_no_others(as_text):
    chance = random.Random(0)
    for number in range(8):
        rank = Rank(number, 8)
        for step in range(100):
            loss = (
                float("nan")
                if step >= 90 + (number != 2)
                else 3 + chance.gauss(0, 0.5) + 20 * (number == 5 and step > 50)
            )
            fields = {} if as_text else {"step": step, "loss": "NaN" if loss != loss else loss, "lr": 0.1}
            rank.say(f"step {step} loss {loss} lr=0.1" if as_text else "done", after=1 + (number == 6) / 2, **fields)
    assert charts_in(page_of()) == {
        "loss": ["rank 5", "not finite from step 90, first on rank 2"],
        "lr": [],
        "seconds per step": ["rank 6"],
    }


def test_numbers_in_the_text_are_drawn_beside_fields_and_micro_batches_are_no_ranks():
    rank = Rank(0, 1)
    for step in range(20):
        for loss in (2.0, 2.01, 2.02, 2.03, 9.0):
            rank.say(f"step {step} loss={loss}", tokens=5)
    assert charts_in(page_of()) == {"loss": [], "tokens": [], "seconds per step": []}


def test_of_many_fields_a_sensible_few_are_drawn_and_a_long_job_is_thinned_out(monkeypatch):
    monkeypatch.setattr("rankfilter.cli.page.series._MOST_STEPS", 20)
    rank = Rank(0, 1)
    for step in range(300):
        rank.say(
            "done", step=step, constant=1, **{f"<i>{n}": step * n for n in range(1, 12)}, train_loss=1e308 / (step + 1)
        )
    page = page_of()
    assert list(charts_in(page))[::6] == ["train_loss", "seconds per step"] and "constant" not in charts_in(page)
    assert "aren&#39;t drawn: 7." in page and "<i>" not in page
    assert 10 <= len(re.search(r'class="median" d="M(.*?)"', page)[1].split()) / 2 <= 42


@in_chromium
def test_long_tracebacks_and_victims_errors_are_folded_until_clicked(browser):
    Rank(0, 2).say("broken", "ERROR", exc_info="\n".join(f"frame {n}" for n in range(20)))
    Rank(1, 2).crash(CLOSED)
    page = show(browser, "logs")
    assert [text in page.inner_text("#log") for text in ("broken", "frame 9", "Traceback")] == [True, False, False]
    page.click("#log summary")
    assert "frame 9" in page.inner_text("#log") and page.locator("#log .victim summary").count() == 1


@pytest.mark.parametrize(
    ("line", "title"),
    [
        (lambda rank, step, loss: ("done", {"step": step, **({"lr": 0.1} if rank == 0 else {}), "loss": loss}), "loss"),
        (lambda rank, step, loss: ("done", {"step": step, "metrics": {"loss": loss}}), "metrics.loss"),
        (lambda rank, step, loss: (f"\x1b[31mstep: {step:2}  \x1b[32mloss: {loss:9.1f}\x1b[39m", {}), "loss"),
        (lambda rank, step, loss: (f"iteration {step} | lm loss: {loss:.6E} | lr: 1 |", {}), "lm loss"),
        (lambda rank, step, loss: (f"step {step} tps: {loss:,}", {}), "tps"),
        (lambda rank, step, loss: (f"epoch {step // 10} step {step % 10} loss {loss}", {}), "loss"),
    ],
    ids=["more fields on rank 0", "nested", "padded, in colours", "several words", "thousands", "steps of an epoch"],
)
def test_chart_has_every_step_and_the_right_values_however_they_are_logged(line, title):
    for number in range(4):
        rank = Rank(number)
        for step in range(30):
            text, fields = line(number, step, 3000 - 100 * step)
            rank.say(text, **fields)
    page = page_of()
    chart = page.partition(f"<figcaption><b>{title}</b>")[2].partition("</figure>")[0]
    assert re.findall(r">([^<>]+)</text>", chart) == ["100", "3000", "step 0", "29"]
    assert "x1b" not in page
