"""`--signs`: the messages that only the user's own cluster has."""

from pathlib import Path

import pytest

import rankfilter

from logs import Rank, command, launches

SIGNS = """\
- pattern: '(?i)lustre(error)?: .* evicted'
  cause: disk
  action: retry
  advice: Ask the storage team about {this}.
- pattern: ^the night queue takes this node|drained for the night
  cause: preempted
- pattern: CUDA out of memory
  cause: gpu_fault
  action: none
"""
STEPS = "".join(f"step {step}\n" for step in range(1000))
CRASH = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n{}\n'


def why(text, *arguments):
    Path("signs.yaml").write_text(SIGNS)
    Path("out").write_text(STEPS + text + "\n" * 1000)
    launch = launches("out", *arguments)[-1]
    return launch["cause"], launch["action"]


@pytest.mark.parametrize(
    ("text", "without", "with_them"),
    [
        ("LustreError: this client was evicted\n" + CRASH.format("KeyError"), ("program", "fix"), ("disk", "retry")),
        (CRASH.format("OSError: lustre: it was evicted"), ("program", "fix"), ("disk", "retry")),
        ("[rank1]: the night queue takes this node\n", (None, None), ("preempted", "retry")),
        (CRASH.format("RuntimeError: CUDA out of memory"), ("gpu_memory", "fix"), ("gpu_fault", None)),
        ("lustre: it was evicted\n" + STEPS + CRASH.format("KeyError"), ("program", "fix"), ("program", "fix")),
    ],
    ids=["before the error", "in the error", "a stop", "before ours", "outlived"],
)
def test_own_sign_gives_the_cause_and_the_action(text, without, with_them):
    assert (why(text, "--signs", "signs.yaml"), why(text)) == (with_them, without)


def test_variable_stands_for_the_option_also_in_load(monkeypatch):
    monkeypatch.setenv("RANKFILTER_SIGNS", "signs.yaml")
    assert why("lustre: it was evicted\n") == ("disk", "retry")
    assert rankfilter.load("out")[0].verdict["advice"] == "Ask the storage team about {this}."


@pytest.mark.parametrize("level", ["ERROR", "WARNING"])
def test_own_sign_counts_in_rank_files(level):
    Path("signs.yaml").write_text(SIGNS)
    Rank(0, 1).say("step 1").say("lustre: it was evicted", level).crash("EOFError: no more")
    assert launches("logs", "--signs", "signs.yaml")[0]["action"] == "retry"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pattern: a", "line 1: expected a list"),
        ("- a", "line 1: expected a sign with the keys"),
        ("- pattern: a\n  cause: disk\n- pattern: b\n", "line 3: cause: it is missing"),
        ("- pattern: a\n  couse: disk\n", "line 2: couse: there is no such key"),
        ("- pattern: a\n  cause: lustre\n", "line 2: cause: cannot read 'lustre'; use one of program,"),
        ("- pattern: a\n  cause: disk\n  action: wait\n", "line 3: action: cannot read 'wait'"),
        ("- pattern: a\n  cause: disk\n  pattern: b\n", "line 3: pattern: it comes twice"),
        ("- cause: disk\n  pattern: a(\n", "line 2: pattern: 'a(' is not a regular expression"),
        pytest.param(f"- cause: disk\n  pattern: {'(' * 2000}a{')' * 2000}\n", "line 2: pattern: '(((", id="too deep"),
        ("- pattern: a*\n  cause: disk\n", "line 1: pattern: 'a*' matches an empty line"),
        ("- pattern: [Ee]\n  cause: disk\n", "line 1: pattern: expected text"),
        ("- cause: disk\n  pattern: error: a\n", "line 2: it is not YAML"),
    ],
)
@pytest.mark.parametrize("arguments", [["why", "out"], ["run", "--", "true"]], ids=["why", "run"])
def test_bad_file_gets_its_line_and_key_named(text, message, arguments):
    Path("signs.yaml").write_text(text)
    name, *rest = arguments
    assert f"signs in signs.yaml: {message}" in command(name, "--signs", "signs.yaml", *rest, status=2)[1]
