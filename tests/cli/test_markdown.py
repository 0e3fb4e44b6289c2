"""`why --markdown` and `skill`, which are for tickets, chats and coding agents."""

import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from logs import Rank, command, job

TOKEN = "hf_" + "aB3" * 12
FRAME = 'File "/srv/bake.py", line 41, in heat'
SETUP = {"setup": {"command": ["python", "bake.py", "--lr", "0.1"], "torch": "2.13.0"}}


def page(*arguments, status=1):
    return command("why", "--markdown", *arguments or ["logs"], status=status)[0]


def outside_code(text):
    return [token.content for token in MarkdownIt().parse(text) if token.type != "fence" and token.content]


def test_page_has_one_launchs_answer_frames_last_lines_and_set_up():
    job(range(3), ending="KeyError: 'rye'", frame=FRAME, start=SETUP)
    job(range(5), at=100, start=SETUP)
    text = page("logs", "--launch", 1)
    for part in (
        "Rank 1 on gpu-0 failed after step 2",
        "action: fix",
        FRAME,
        "[1] INFO step 2",
        "--lr: 0.1",
        "torch: 2",
    ):
        assert part in text
    assert page(status=0).startswith("## rankfilter why: ok (launch 2 of 2,") and "rye" not in page(status=0)


@pytest.mark.parametrize(
    "text",
    ["```\n# a heading\n@everyone", "`" * 5000, "a\r```\r[a](http://a.example)", "<img src=a>\u2028```", "λ" * 50_000],
    ids=["fence", "backticks", "carriage returns", "html", "long"],
)
@pytest.mark.parametrize("lines", [1, 3000])
def test_text_from_logs_stays_text_and_the_page_stays_small(text, lines):
    setup = {"setup": {f"NCCL_{number}": text[:300] for number in range(min(lines, 200))}}
    rank = Rank(0, 1, start=setup, node=text[:100]).say(text, "WARNING").say(text)
    rank.crash("KeyError: " + "\n".join([text[: 100_000 // lines]] * lines), frame=f"{FRAME}\n    {text[:999]}")
    found = page()
    assert len(found.encode()) <= 8000
    heading, *titles = outside_code(found)
    assert re.fullmatch(r"rankfilter why: error \([\w ,:-]+\)", heading)
    assert titles == ["**Answer**", "**Error**", "**Where**", "**Last lines**", "**Set-up**"]


@pytest.mark.parametrize("before", range(0, 420, 20))
def test_no_part_of_a_secret_is_left_wherever_a_line_is_shortened(before, monkeypatch):
    monkeypatch.setenv("OVEN_TOKEN", "the-ovens-own-word")
    text = f"{'a ' * (before // 2)}{TOKEN} the-ovens-own-word password=hunter22 {'b ' * 40}"
    Path("out").write_text(
        f"{text}\nTraceback (most recent call last):\n  {FRAME}\n    go('{TOKEN}')\nKeyError: {text}\n"
    )
    found = page("out")
    assert "***" in found and not re.search("aB3|ovens|own-word|hunter", found)


@pytest.mark.parametrize(
    "line",
    [
        "Command '['python', 'bake.py', '--hf_token', 'aB3aB3aB3aB3aB3']' failed",
        "unrecognized arguments: --password aB3 --api-key aB3aB3",
        "  wandb_api_key ................ aB3aB3",
        "+ wandb login " + "ab3d" * 10,
        f'wandb.login(key="{"ab3d" * 10}")',
        "-----BEGIN PRIVATE KEY-----\n" + ("aB3d" * 16 + "\n") * 3 + "-----END PRIVATE KEY-----",
        "-----BEGIN PRIVATE KEY-----\n" + "aB3d" * 16 + "\n" + "aB3d" * 6 + "\n-----END PRIVATE KEY-----",
    ],
)
def test_secret_in_a_command_line_or_a_key_is_scrubbed(line):
    Path("out").write_text(f"--max-tokens 512 --eos-token end\n{line}\n")
    found = page("out", status=0)
    assert "***" in found and "ab3" not in found.lower()
    assert "\n" in line or "--max-tokens 512 --eos-token end" in found


def test_every_command_and_option_in_the_skill_exists():
    job(range(3))
    skill = command("skill")[0]
    assert skill.startswith("---\nname: rankfilter\ndescription: ")
    lines = re.findall(r"\| `rankfilter ([^`]+)`", skill)
    assert len(lines) == 8
    for line in lines:
        name, *arguments = shlex.split(line.replace("PATH", "logs"))
        command(name, *arguments, "--launch", 1, status=None)  # The parser exits for an option that it doesn't know.
        command(name, "logs", "--json", status=None)
