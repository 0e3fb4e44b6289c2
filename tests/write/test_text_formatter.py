import logging
import os
import re

import pytest

from rankfilter import RankFilter, TextFormatter


@pytest.fixture
def text(console):
    def text(*args, **options):
        console.setFormatter(TextFormatter(*args, **options))
        logging.root.handlers[:] = [console]  # pytest cannot report the surrogates that these tests log.
        return console.stream.getvalue

    return text


def test_default_shows_time_role_rank_level_logger_message_and_fields(text, log, quiet):
    os.environ["ROLE_NAME"] = "trainer"
    written = text()
    log.info("step %d", 4, extra={"loss": 0.5, "note": "two words", "rank": 16})
    expected = r'[\d-]+ [\d:,]+ \[trainer 1\] INFO test.job: step 4 loss=0.5 note="two words" extra_rank=16\n'
    assert re.fullmatch(expected, written())


@pytest.mark.parametrize(
    ("fmt", "style"),
    [
        ("%(rank)02d %(step)s %(role)s %(message)s", "%"),
        ("{rank:02d} {step} {role} {message}", "{"),
    ],
)
def test_format_takes_stamps_and_fields_known_or_not(text, log, fmt, style):
    written = text(fmt, style=style)
    log.info("before")
    os.environ["RANK"] = "3"
    log.info("after", extra={"step": 7, "rank": 16})
    assert written() == "? ? default before\n03 7 default after\n"


def test_users_text_cannot_start_a_line_or_steer_a_terminal(text, log):
    written = text("%(message)s%(fields)s")
    log.error("a\nb\r\x1b[2J\x9b\udc80", extra={"x": "\x1b\n"}, exc_info=ValueError("c\nd\x1b"))
    assert written() == 'a\n    b\\r\\x1b[2J\\x9b\\udc80 x="\\u001b\\n"\n    ValueError: c\n    d\\x1b\n'


def test_backlog_stands_under_its_error(text, log, quiet):
    written = text("%(message)s%(fields)s")
    logging.root.addFilter(RankFilter(backlog=2))
    log.info("step %d", 1)
    log.error("failed")
    assert re.fullmatch(r"failed\n    before: \S+Z INFO test.job: step 1\n", written())
