"""The collectors for what a rank's monitor has written: its beats beside the rank's file, and its lines on a stall."""

import functools
import os
import re
from contextlib import suppress

import orjson

from rankfilter.frames import collective_in, frames_in, place_in
from rankfilter.read.evidence.from_machine import stacks_file
from rankfilter.read.evidence.kinds import Beat, Count, Proof, Stall, proof_of
from rankfilter.read.record import Record
from rankfilter.schema import BEAT_SUFFIX, DEFAULT_STALL_AFTER, STACKS_SUFFIX, seconds_between_beats

_LONGEST = 1 << 22  # Bytes of a beat.
_MISSED_BEATS = 2.4  # A monitor that is silent for the time of so many no longer runs.
_OPEN = re.compile(r"no progress for (\d{1,9}) s at (.{1,500}?)(?:, waiting in (\w+))?; collectives begun: ")
_COUNT = re.compile(r"(\d{1,18}) in group (\S+) \((\w*), ranks ([-\d,.]+)\)")
_LATER = re.compile(r"(progress resumed|ending the process) after \d+ s")


def stall_in(record: Record) -> Stall | None:
    """It is read from the message, since a console in a format of the program's own has no fields."""
    # Each line of a console comes here, so a plain search goes before each pattern.
    if "collectives begun: " in record.message and (match := _OPEN.search(record.message)):
        counts = {(group, ranks): Count(int(n), backend) for n, group, backend, ranks in _COUNT.findall(record.message)}
        return Stall(record, "open", Beat(proof_of(record), "stalled", match[2], match[3], counts, float(match[1])))
    if " after " in record.message and (match := _LATER.search(record.message)):
        return Stall(record, "over" if match[1] == "progress resumed" else "abort")
    return None


def beat_of(start: Record) -> Beat | None:
    """The latest of the process with that start note. A later launch overwrites it."""
    beat = _read(stacks_file(start).removesuffix(STACKS_SUFFIX) + BEAT_SUFFIX, start.origin.pid)
    return beat if beat and beat.time >= start.time else None


def beats_of_children(start: Record, own: Beat | None) -> list[Beat]:
    """A child has one only while it pauses at work. One that was killed then leaves it behind, to grow old."""
    folder, stem = os.path.split(stacks_file(start).removesuffix(STACKS_SUFFIX))
    with suppress(OSError):
        names = _children_in(os.path.abspath(folder), os.stat(folder or ".").st_ctime_ns).get(stem, ())
        beats = filter(None, (_read(os.path.join(folder, name), pid) for name, pid in names))
        return [beat for beat in beats if beat.time >= start.time and not (own and is_stale(beat, own.modified))]
    return []


def is_stale(beat: Beat, moment: float) -> bool:
    """Whether a monitor that still ran would have written again by then. Both times are the file system's."""
    return moment - beat.modified > max(1.0, _MISSED_BEATS * seconds_between_beats(beat.stall_after))


@functools.lru_cache(maxsize=8)
def _children_in(folder: str, changed: int) -> dict[str, list[tuple[str, int]]]:
    """A folder may have thousands of ranks, so it is listed again only when `changed`, its time, is new."""
    found: dict[str, list[tuple[str, int]]] = {}
    for name in sorted(os.listdir(folder)):
        if match := re.fullmatch(rf"(.+)\.(\d{{1,9}}){re.escape(BEAT_SUFFIX)}", name, re.ASCII):
            found.setdefault(match[1], []).append((name, int(match[2])))
    return found


def _read(path: str, pid: int | None) -> Beat | None:
    """In release 0.2, `rankfilter stacks` wrote this file, with only the time and the stacks."""
    try:
        with open(path, "rb") as file:
            saved, modified = orjson.loads(file.read(_LONGEST)), os.fstat(file.fileno()).st_mtime
        [process] = [own for own in saved["processes"] if own["pid"] == pid]
        if not isinstance(saved["timestamp"], str):
            return None
        frames = frames_in(saved.get("at_work", process["stack"]))
        state, collective = str(saved.get("state", "asked")), collective_in(frames)
        waits_in = saved.get("waits_in") or (collective and collective.op)
        rows = saved.get("counts", ())
        return Beat(
            Proof(path, 1, f"{state} at {place_in(frames)}"),
            state,
            place_in(frames),
            None if state in ("working", "busy") or not waits_in else str(waits_in),
            {(str(row["group"]), str(row["ranks"])): Count(int(row["count"]), str(row["backend"])) for row in rows},
            float(saved.get("paused_s", 0)),
            time=saved["timestamp"],
            modified=modified,
            stall_after=float(saved.get("stall_after", DEFAULT_STALL_AFTER)),
            pid=pid,
            frames=frames,
            stacks=[frames_in(stack) for stack in (process["stack"], *process.get("threads", ()))],
            memory=int(saved.get("memory_bytes") or 0),
            kills=int(saved.get("oom_kills", 0)),
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
