import os
import re
import sys
from pathlib import Path

import pytest

from rankfilter.cli.main import main

import jobs

GOOD = jobs.EXAMPLE_CONFIG.read_text()
UNFILTERED = GOOD.replace("filters: [rank], ", "")


@pytest.fixture
def doctor(capsys):
    def doctor(text=None, status=None):
        if text is not None:
            Path("c.yaml").write_text(text)
        actual = main(["doctor", "--json", *([] if text is None else ["c.yaml"])])
        report = jobs.strict(capsys.readouterr().out)
        assert actual == (bool(report["traps"]) if status is None else status)
        return report

    return doctor


def test_it_names_the_variables_it_believed_and_those_it_did_not(doctor):
    os.environ.update(RANK="0", LOCAL_RANK="1", NODE_RANK="0", WORLD_SIZE="4", SLURM_PROCID="0", PMI_RANK="$(ID)")
    report = doctor()
    assert (report["identity"]["rank"], report["identity"]["source"], report["shown"]) == (1, "LOCAL_RANK", False)
    assert report["variables"] == {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4"}
    why = {entry["variable"]: entry["why"] for entry in report["disbelieved"]}
    assert list(why) == ["PMI_RANK", "SLURM_PROCID", "RANK"]
    assert "not a plain number" in why["PMI_RANK"] and "batch script" in why["SLURM_PROCID"] and "pod" in why["RANK"]


def test_it_lists_what_is_patched_and_leaves_none_of_it(doctor):
    hook = sys.excepthook
    default, config = doctor()["patches"], doctor(GOOD)["patches"]
    assert {"logging.Logger.callHandlers", "sys.exit", "sys.excepthook", "warnings.showwarning"} <= set(default)
    assert "logging.basicConfig" in config and "sys.excepthook" not in config
    assert sys.excepthook is hook and os.listdir() == ["c.yaml"]


def test_text_report_says_the_same_and_keeps_values_as_text():
    env = {"RANK": 5, "WORLD_SIZE": 2, "ROLE_NAME": "a\x1b[2J"}
    text = jobs.run(*jobs.RANKFILTER, "doctor", jobs.EXAMPLE_CONFIG, env=env).stdout
    for part in (
        "rank       unknown",
        "RANK=5: RANK is not below WORLD_SIZE",
        "shown: ",
        "'a\\x1b[2J'",
        "problems in the config\n  none",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (GOOD, False),
        (GOOD.replace("RankFilter}", "RankFilter, ranks: last}"), True),
        (GOOD.replace("RankFilter}", "RankFilter, ranks: no}"), None),
        (UNFILTERED, True),
        (UNFILTERED.replace("formatter: json", "filters: [rank]"), False),
    ],
)
def test_it_says_whether_the_config_shows_this_rank_and_changes_nothing(doctor, quiet, text, shown):
    assert doctor(text)["shown"] is shown
    assert os.listdir() == ["c.yaml"]


QUEUE = "handlers:\n  queue: {class: logging.handlers.QueueHandler, handlers: [file], .: {all_ranks: true}}"
TRAPS = [
    (GOOD.replace("version: 1", ""), "version: .*add `version: 1`"),
    (GOOD.replace("disable_existing_loggers: false", ""), "disable_existing_loggers: .*silences every library"),
    (GOOD.replace("INFO", "info"), "root.level: .*write INFO"),
    (GOOD.replace("[rank]", "rank"), r"root.filters: .*write \[rank\]"),
    (
        GOOD.replace("{(): rankfilter.RankFilter", "{class: rankfilter.RankFilter"),
        "filters.rank.class: .*passes everything",
    ),
    (GOOD.replace("  rank:", "\trank:"), "line 4: .*indent with spaces"),
    (GOOD + "capture: {print: true}", "capture.print: .*did you mean 'prints'"),
    (GOOD + "capture: {prints: 1}", "capture.prints: cannot read 1"),
    (UNFILTERED, r"root.filters: nothing uses .*add `filters: \[rank\]`"),
    (UNFILTERED.replace("RankFilter", "context"), "root.filters: there is no RankFilter"),
    (UNFILTERED.replace("formatter: json", "filters: [rank]"), "handlers.console.filters: .*don't propagate"),
    (UNFILTERED + "loggers: {a: {filters: [rank]}}", "loggers.a.filters: .*all other loggers"),
    (GOOD.replace("filename:", "filters: [rank], filename:"), "handlers.file.filters: .*remove it here"),
    (GOOD.replace("{rank}", "{local_rank}"), "handlers.file.filename: several ranks would share"),
    (GOOD.replace("rankfilter.RankFile", "logging.File").replace("logs/", ""), "handlers.file: all ranks would write"),
    (GOOD.partition("handlers:")[0] + "root: {filters: [rank]}", "handlers: there are none"),
    (GOOD.replace("formatter: json", "level: CRITICAL"), "handlers.console.level: it hides errors"),
    (GOOD.replace("[console, file]", "[console]"), "handlers.file: no logger uses it"),
    (GOOD.replace("handlers:\n", QUEUE + "\n").replace(", file]", ", queue]"), "handlers.queue: .*remove `all_ranks`"),
]


@pytest.mark.parametrize(("text", "trap"), TRAPS, ids=[trap for _, trap in TRAPS])
def test_each_trap_is_named_with_its_fix(doctor, text, trap):
    [found] = doctor(text, status=1)["traps"]
    assert re.match(trap, found)


def test_all_traps_are_listed_at_once(doctor):
    text = UNFILTERED.replace("INFO", "info").replace("{rank}", "{node}").replace("formatter:", "formater:")
    keys = [trap.partition(":")[0] for trap in doctor(text)["traps"]]
    assert keys == ["handlers.console.formater", "root.level", "root.filters", "handlers.file.filename"]


def test_good_config_has_no_trap_and_a_missing_one_is_status_2(doctor, capsys):
    assert doctor(GOOD, status=0)["traps"] == []
    assert main(["doctor", "absent.yaml"]) == 2
    assert capsys.readouterr().err.startswith("rankfilter doctor: absent.yaml: cannot read it")
