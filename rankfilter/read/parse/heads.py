"""Reads the head that a logger puts before a line's text: its time, its level, and sometimes its rank."""

import datetime
import re
from collections.abc import Iterable

from rankfilter.read.record import parse_time, seconds, timestamp

_LEVEL = r"(?P<level>DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)"
_TIME = r"(?P<time>\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?)"
_CLOCK = r"(?P<clock>\d\d:\d\d:\d\d(?:\.\d+)?)"
_NAME = r"(?P<logger>[\w.]+)"
# How a line's own head may look; the first that matches counts.
_HEADS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"{_TIME} \[(?P<role>[^\]\s]+) (?P<rank>\d{{1,9}}|\?)\] {_LEVEL} (?P<logger>\S+): ",  # TextFormatter
        rf"{_TIME} - {_NAME} - {_LEVEL} - ",
        rf"{_TIME} - {_LEVEL} - {_NAME} - +",
        rf"\[{_TIME}\]\[{_NAME}\]\[{_LEVEL}\] - ",  # Hydra
        rf"\[?{_TIME}\]?[\s|:-]*(?:\[?{_LEVEL}\b\]?[ |:-]*(?:{_NAME}: )?)?",
        rf"\[?(?P<letter>[IWEF])(?P<month>\d\d?)(?P<day>\d\d) {_CLOCK} (?:\d+ )?(?P<logger>\S+?):\d+\] ?",  # torch
        rf"{_LEVEL} (?P<month>\d\d)-(?P<day>\d\d) {_CLOCK} \[?(?P<logger>\S+?):\d+\] ?",  # vLLM
        rf"{_LEVEL}:{_NAME}:",  # basicConfig
        rf"\[?{_LEVEL}\b[\]:]? +",
    )
]
_LEVELS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL", "WARN": "WARNING", "FATAL": "CRITICAL"}
# SGLang's `[DP1 TP2]` is left out, since that number may count within one replica.
_OWN_RANK = re.compile(r"\[(?:(?i:rank)[ :=] ?|TP)(\d{1,7})(?:/\d+| EP\d+)?\]", re.ASCII)
_DATE_IN_A_REPORT = re.compile(r"(?:^ +time +: |CANCELLED AT )(\d{4}-\d\d-\d\d)")
_DAYS_AHEAD = 2  # A line's time may be in another zone than the file's.


def split_head(text: str) -> tuple[dict[str, str], str]:
    """What a line's own head says, such as its time and level, and the rest of the line."""
    for pattern in _HEADS:
        if match := pattern.match(text):
            rest = text[match.end() :]
            is_in_brackets = text[0] == "[" and "]" not in match[0] and "]" in rest
            return match.groupdict(""), f"[{rest}" if is_in_brackets else rest
    return {}, text


def level_in(head: dict[str, str]) -> str:
    """Empty if the head names none."""
    level = head.get("level") or head.get("letter") or ""
    return _LEVELS.get(level, level)


def rank_in(head: dict[str, str], rest: str) -> int | None:
    """That of a text which begins as `[Rank 3]` does. In torch's own lines, such a number counts within a group."""
    match = None if "letter" in head else _OWN_RANK.match(rest)
    return int(match[1]) if match else None


def first_date_in(lines: Iterable[str]) -> str:
    """The first time with a year that a head or a launcher's report gives. Empty if there is none."""
    for line in lines:
        report = _DATE_IN_A_REPORT.search(line)
        if time := parse_time(report[1] if report else split_head(line)[0].get("time", "")):
            return time
    return ""


def time_without_a_year(head: dict[str, str], near: str, modified: float) -> str | None:
    """In the year that puts it closest to `near`, or else in the last one that isn't after the file's last change."""
    latest = modified + _DAYS_AHEAD * 86_400
    year = int(near[:4]) if near else datetime.datetime.fromtimestamp(latest).year
    rest = f"{int(head['month']):02d}-{head['day']} {head['clock']}"
    if near and near[5:7] == rest[:2]:
        return parse_time(f"{year}-{rest}")
    times = [time for candidate in (year + 1, year, year - 1) if (time := parse_time(f"{candidate}-{rest}"))]
    if near:
        return min(times, key=lambda time: abs(seconds(time) - seconds(near)), default=None)
    return next((time for time in times if time <= timestamp(latest)), None)
