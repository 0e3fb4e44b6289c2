import json
import os
import pty
import random
import resource
import subprocess
from pathlib import Path

import pytest

from rankfilter.read.merge import fold

import jobs
from logs import Rank, command, merged, said

ALL = [0, 1, 2, 3]


def ranks(count=4, skew=0.001, **options):
    return [Rank(rank, count, at=rank * skew, **options) for rank in range(count)]


@pytest.mark.parametrize("flags", [[], ["--exact"]])
@pytest.mark.parametrize("skew", [0.001, 500])
def test_line_that_each_rank_logs_100_times_shows_100_times(flags, skew):
    for rank in ranks(skew=skew):
        for _ in range(100):
            rank.say("again")
    assert said(*flags, "logs") == [("again", ALL)] * 100


def test_numbers_fold_and_keep_every_value_but_words_never_do():
    for number, rank in enumerate(ranks(8)):
        rank.say(
            f"loss={'nan' if number == 3 else f'0.5{number}'} on {number}", lr=0.1, tokens=9000 if number == 6 else 2
        )
        rank.say("save failed" if number == 6 else "save succeeded")
    loss, *others = merged()
    assert (loss["ranks"], len(loss["variants"]), loss["fields"]) == (list(range(8)), 8, {"lr": 0.1})
    assert loss["variants"][3] == {"message": "loss=nan on 3", "ranks": [3]}
    assert loss["field_variants"] == {
        "tokens": [{"value": 2, "ranks": [0, 1, 2, 3, 4, 5, 7]}, {"value": 9000, "ranks": [6]}]
    }
    text = command("merge", "logs")[0]
    assert "[0-7] INFO train: loss=<0.50..0.57; nan on rank 3> on <rank> lr=0.1 tokens=<2; 9000 on rank 6>\n" in text
    assert (len(others), "[0-5,7] INFO train: save succeeded" in text) == (2, True)
    assert len(merged("--exact", "logs")) == 10


def test_one_ranks_different_exception_is_not_hidden():
    for number, rank in enumerate(ranks()):
        error = {"exc_type": "RuntimeError", "exc_message": "out of memory" if number == 2 else f"peer {number} left"}
        rank.say("step failed", "ERROR", **error, exc_info="Traceback")
    assert said() == [("step failed", [0, 1, 3]), ("step failed", [2])]


@pytest.mark.parametrize("flags", [[], ["--exact"]])
@pytest.mark.parametrize(
    "rewrite",
    [lambda record: record | {"cluster": "a"}, lambda record: dict(sorted(record.items()))],
    ids=["adds a field", "sorts the fields"],
)
def test_different_exceptions_stay_apart_whatever_a_collector_does_to_the_fields(rewrite, flags):
    for rank, text in zip(ranks(2, noted=False), ["peer left", "out of memory"], strict=True):
        rank.say("step failed", "ERROR", exc_type="RuntimeError", exc_message=text, exc_info="Traceback")
        rank.path.write_text(json.dumps(rewrite(json.loads(rank.path.read_text()))) + "\n")
    assert said(*flags, "logs") == [("step failed", [0]), ("step failed", [1])]


@pytest.mark.parametrize("window", [60_000, 200], ids=["one window", "many windows"])
@pytest.mark.parametrize("skipped", [0, 10, 299])
@pytest.mark.parametrize(("clue", "skew"), [("field", 3), ("text", 3), ("time", 0.001), ("same text", 0.001)])
@pytest.mark.slow
def test_rank_that_skips_a_line_does_not_shift_the_rest(monkeypatch, clue, skew, skipped, window):
    monkeypatch.setattr(fold, "WINDOW", window)
    for number, rank in enumerate(ranks(skew=skew)):
        for step in range(300):
            text = "tick" if clue == "same text" else f"{f'Step {step} | ' * (clue == 'text')}Time {step}.{number}s"
            if (number, step) == (2, skipped):
                rank.time += 1
            else:
                rank.say(text, **({"step": step} if clue == "field" else {}))
    assert [found for _, found in said()] == [[0, 1, 3] if step == skipped else ALL for step in range(300)]


@pytest.mark.parametrize("flags", [[], ["--exact"]])
def test_every_record_is_in_exactly_one_event_in_time_order(monkeypatch, flags):
    monkeypatch.setattr(fold, "WINDOW", 100)
    chance, written = random.Random(0), []
    for number, rank in enumerate(ranks(noted=False)):
        for _ in range(300):
            written.append((chance.choice(["a", "b {}", "c {} d {}"]).format(*chance.choices(range(9), k=2)), number))
            rank.say(written[-1][0], after=chance.random())
    events = merged(*flags, "logs")
    read = [(v["message"], rank) for event in events for v in event.get("variants", [event]) for rank in v["ranks"]]
    assert sorted(read) == sorted(written)
    assert [event["timestamp"] for event in events] == sorted(event["timestamp"] for event in events)


def test_launches_and_roles_never_fold_and_a_console_beside_the_files_doubles_nothing():
    for launch in range(2):
        for rank in range(4):
            Rank(rank, at=100 * launch, role="ab"[rank // 2]).say("hello").end()  # The same pids, as in a container.
    Path("console").write_text("banner\n" + Path("logs/default-0.jsonl").read_text())
    events = [(event["launch"], event["role"], event["ranks"]) for event in merged("logs", "console") if event["ranks"]]
    assert sorted(events) == [(1, "a", [0, 1]), (1, "b", [2, 3]), (2, "a", [0, 1]), (2, "b", [2, 3])]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--rank", "1,last", "--grep", "^one"], [("one 1", [1, 3])]),
        (["--role", "b", "--level", "warning"], [("two", [2, 3])]),
        (["--logger", "data"], [("three", [0, 1]), ("three", [2, 3])]),
        (
            ["--since", "2026-01-05T09:30:03", "--until", "2026-01-05 10:30:03.5+01:00", "--role", "a"],
            [("two", [0, 1])],
        ),
        (["--grep", "path=/a", "--role", "a"], [("three", [0, 1])]),
    ],
)
def test_selection(flags, expected):
    for number in range(4):
        rank = Rank(number, role="default" if "--rank" in flags else "ab"[number // 2])
        rank.say(f"one {number}").say("two", "WARNING", "database").say("three", "INFO", "data.x", path="/a")
    assert said(*flags, "logs") == expected


@pytest.mark.parametrize("flag", ["--rank", "--level", "--since", "--until", "--grep"])
def test_bad_selection_is_refused_by_name(flag):
    assert command("merge", flag, "(", "logs", status=2)[1].startswith(f"rankfilter merge: {flag}: ")


def test_milliseconds_are_not_taken_for_minutes():
    Rank(0).say("one")
    assert "--since: cannot read '500ms'" in command("merge", "--since", "500ms", "logs", status=2)[1]
    assert said("--since", "5mins", "logs") == said("--since", "2 hours ago", "logs") == []


@pytest.mark.parametrize("pattern", ["a{99999999999}", "(" * 2000 + "a" + ")" * 2000], ids=["count", "depth"])
def test_pattern_past_pythons_limits_is_refused_like_any_other(pattern):
    assert "is not a regular expression" in command("merge", "--grep", pattern, "logs", status=2)[1]


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": 1}, False)])
def test_colour_is_for_a_terminal_only_and_a_logs_own_codes_stay_text(env, coloured):
    Rank(0, noted=False).say("[bold]a[/] \x1b[2J\nforged", "ERROR")
    expected = "[0] ERROR train: [bold]a[/] \\x1b[2J\n    forged"
    assert command("merge", "logs")[0].endswith(expected + "\n")
    reader, terminal = pty.openpty()
    jobs.run(*jobs.RANKFILTER, "merge", "logs", stdout=terminal, env={"TERM": "xterm", **env})
    shown = os.read(reader, 1000).decode().replace("\r", "")
    os.close(reader), os.close(terminal)
    assert (expected in shown, "\x1b[31m" in shown) == (True, coloured)


def test_progress_bar_is_for_a_terminal_only():
    Rank(0, noted=False).say("x" * 6_000_000)
    assert jobs.run(*jobs.RANKFILTER, "why", "logs").stderr == ""
    reader, terminal = pty.openpty()
    jobs.run(*jobs.RANKFILTER, "why", "logs", stderr=terminal, env={"TERM": "xterm"})
    assert b"reading" in os.read(reader, 4000)
    os.close(reader), os.close(terminal)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_it_is_quiet_under_head(flags):
    Path("long").write_text("line\n" * 50_000)
    with jobs.started(*jobs.RANKFILTER, "merge", *flags, "long") as process:
        assert b"line" in subprocess.check_output(["head", "-1"], stdin=process.stdout)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_4096_files_need_no_more_than_1024_descriptors():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    for rank in ranks(4096):
        rank.say("hello").end()
    assert "[0-4095] INFO train: hello" in jobs.run(*jobs.RANKFILTER, "merge", "logs", preexec_fn=limit).stdout
    assert "ok (4096 ranks" in jobs.run(*jobs.RANKFILTER, "why", "logs", preexec_fn=limit).stdout


def test_lines_hours_apart_are_two_events():
    for number, rank in enumerate(ranks(2)):
        rank.say("disk full", "ERROR", after=1 + 10_000 * number)
    assert said() == [("disk full", [0]), ("disk full", [1])]


def test_ranks_that_each_skip_another_line_stay_in_step():
    for number, rank in enumerate(ranks()):
        for step in range(6):
            rank.time += step == number + 1
            if step != number + 1:
                rank.say(f"loss {9 - step}.{number}")
    assert [found for _, found in said()] == [[rank for rank in ALL if rank + 1 != step] for step in range(6)]


@pytest.mark.slow
def test_long_plain_files_without_times_fold_to_the_end():
    Path("logs").mkdir()
    for rank in ALL:
        Path(f"logs/rank{rank}.log").write_text("".join(f"step {step}\n" for step in range(20_000)))
    assert said() == [(f"step {step}", ALL) for step in range(20_000)]


def test_one_error_from_two_places_shows_both():
    for number, rank in enumerate(ranks()):
        rank.say("failed", "ERROR", exc_info="in save" if number == 2 else "in load")
    assert "failed\n    on 0-1,3: in load\n    on 2: in save\n" in command("merge", "logs")[0]


def test_agent_that_outlives_a_restart_speaks_in_each_launch_and_its_start_is_its_own():
    agent = Rank(0, 1, at=-5, path="logs/agent.jsonl", noted=False, pid=1)
    agent.stamps |= {"rank": None, "local_rank": None, "world_size": None}
    agent.say("rank started", logger="rankfilter", lifecycle="start").say("failed", after=10).say("done", after=100)
    Rank(0, 1).end(), Rank(0, 1, at=50).end()
    events = jobs.records(command("merge", "--json", "logs")[0])
    assert [(event["launch"], event["ranks"]) for event in events] == [
        *((1, []), (1, [0]), (1, [0]), (1, []), (2, [0]), (2, [0]), (2, []))
    ]


def test_range_of_long_fractions_is_short():
    for number, rank in enumerate(ranks()):
        rank.say("step", loss=1 + (number + 1) / 77)
    assert "loss=<1.013..1.0519>" in command("merge", "logs")[0]


@pytest.mark.slow
def test_job_that_is_larger_than_the_window_folds_whole(monkeypatch):
    monkeypatch.setattr(fold, "WINDOW", 500)
    for rank in ranks(300, skew=0.0001):
        for step in range(40):
            rank.say(f"step {step}")
    assert said() == [(f"step {step}", list(range(300))) for step in range(40)]


def test_lines_of_text_among_json_keep_their_place_and_take_its_time():
    rank = Rank(0, noted=False)
    for step in range(2000):
        rank.say(f"step {step}")
        if step % 500 == 0:
            with rank.path.open("a") as file:
                print("a print", file=file)
    events = merged()
    prints = [place for place, event in enumerate(events) if event["message"] == "a print"]
    assert (len(events), prints) == (2004, [1, 502, 1003, 1504])
    assert all(events[place]["timestamp"] == events[place - 1]["timestamp"] for place in prints)
