"""`load`: the launches in some logs, for notebooks and scripts. The commands use the same objects."""

import functools
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from rankfilter.cli import signs
from rankfilter.cli.answer import answer_of
from rankfilter.process.notices import warn
from rankfilter.read.input.files import Note, Source, opened
from rankfilter.read.launches.launch import Launch as Found
from rankfilter.read.launches.launches import Launches, parse_launch
from rankfilter.read.merge.fold import Event, fold
from rankfilter.read.merge.summary import as_object, by_rank
from rankfilter.read.merge.thinning import thinned
from rankfilter.read.progress import is_a_loss_without_a_step, step_of
from rankfilter.read.record import DRAWN_OVER, Record
from rankfilter.read.values import round_of, values_of
from rankfilter.read.why.gather import dumps_by_launch, job_of
from rankfilter.read.why.history import LOOKED_BACK, history_of
from rankfilter.read.why.job import Job
from rankfilter.read.why.outcome import Outcome, outcome_of
from rankfilter.read.why.rules import judge
from rankfilter.read.why.verdict import Reason, Verdict
from rankfilter.schema import PROCESS_STAMPS

Path = str | os.PathLike[str]


def load(paths: Path | Iterable[Path], *, launch: int | str = "all") -> "list[Launch]":
    """The launches in some files or folders, oldest first. It reads whatever the commands read.

    The files count as they are now, and a launch's records are read only when you ask for them.

    :param launch: ``"all"``, ``"last"``, or a launch's number. The result is a list in each case.
    :raises ValueError: if a path can't be read, or if there is no such launch.
    """
    which = parse_launch(launch)
    signs.use()
    names = [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]
    names = [name if name == "-" else os.path.abspath(name) for name in names]  # A notebook may change its folder.
    with ExitStack() as files:
        logs = Logs(names, files.enter_context(opened(names, warn)), warn)
        weakref.finalize(logs, files.pop_all().close)  # A compressed file has been unpacked into a temporary one.
    return logs.chosen(which)


class Logs:
    """The files at `paths`, and what is known of their launches so far."""

    def __init__(self, paths: list[str], sources: list[Source], note: Note) -> None:
        self.launches, self.note = Launches(sources, note), note
        self._folders = sorted((os.path.join(path, "") for path in paths if os.path.isdir(path)), reverse=True)
        self._all = [Launch(self, found) for found in self.launches.all or [Found(number=1)]]
        self.count = len(self._all)
        self.dumps = dumps_by_launch([own.found for own in self._all], sources, note)

    def chosen(self, which: int | str) -> "list[Launch]":
        """Logs without any line, such as dumps alone, count as one launch."""
        if not self.launches.all and which in ("all", "last", 1):
            return self._all
        return [self._all[found.number - 1] for found in self.launches.chosen(which)]

    def outcomes_before(self, launch: "Launch") -> list[Outcome]:
        index = launch.number - 1
        return [earlier.outcome for earlier in self._all[max(0, index - LOOKED_BACK) : index]]

    def place_of(self, found: Found) -> str:
        """The folder that was named, or else that of the launch's first file."""
        name = next((own.source.name for own in found.lives or found.processes()), "")
        return next((folder for folder in self._folders if name.startswith(folder)), os.path.dirname(name))


class Launch:
    """One start of a job, as ``load`` gives it.

    .. attribute:: number

       From 1, as ``rankfilter launches`` lists it for the same paths.
    """

    def __init__(self, logs: Logs, found: Found) -> None:
        self._logs, self.found, self.number = logs, found, found.number
        self._outcome: Outcome | None = None
        self.is_running = False

    def __repr__(self) -> str:
        return f"<Launch {self.number}: {self.verdict['summary']}>"

    @functools.cached_property
    def verdict(self) -> dict[str, Any]:
        """The answer of ``rankfilter why --json`` for this launch."""
        return self.answer(*self.judged())

    def events(self) -> list[dict[str, Any]]:
        """The merged log, as ``rankfilter merge --json`` prints it: each line once, with its ranks."""
        return [as_object(event) for events in self._batches(exact=False) for event in thinned(events)]

    def records(self) -> list[dict[str, Any]]:
        """Every rank's records in time order, each with the fields of a line in a rank file."""
        lines = (_as_line(record) for record in self.each_record() if record.logger != DRAWN_OVER)
        return sorted(lines, key=lambda line: line["timestamp"] or "")

    def numbers(self) -> list[dict[str, Any]]:
        """One dict for each rank and step, with ``rank``, ``step``, and the named numbers in its fields and texts.

        It has ``role`` too, unless that is the default. Of a value that is logged twice in a step, the last counts.
        If no number has a step, there is a dict for each line with a loss, and its ``step`` is None.
        """
        rows: dict[tuple[object, ...], dict[str, Any]] = {}
        epochs: dict[tuple[object, ...], int] = {}  # Each rank's latest. Steps may begin again with each.
        without_steps = []
        for record in self.each_record():
            step = step_of(record)
            if step is None and (rows or not is_a_loss_without_a_step(record)):
                continue
            if not (values := values_of(record)):
                continue
            rank, role = record.origin.rank, record.origin.role or "default"
            who: dict[str, Any] = {"rank": rank, "step": step}
            if role != "default":
                who["role"] = role
            if step is None:
                without_steps.append(who | values | who)  # Its keys come first, and no value can replace them.
                continue
            if record.bar and record.bar.epoch is not None:
                values["epoch"] = record.bar.epoch
            if (epoch := round_of(record)) is not None:
                epochs[role, rank] = epoch
            key = (role, rank, epochs.get((role, rank), 0), step)
            rows.setdefault(key, who.copy()).update(values | who)
        return list(rows.values()) or without_steps

    # The rest is for the commands.

    def judged(self) -> tuple[Job, Verdict]:
        """It reads the launch anew each time, and keeps only the outcome. So memory doesn't grow with each launch."""
        job = job_of(self._logs.launches.read(self.found), self._logs.dumps.get(self.number, []))
        verdict = judge(job, time.time())
        self._outcome = outcome_of(job, verdict, self._logs.place_of(self.found))
        self.is_running = verdict.findings[0].reason is Reason.RUNNING or any(r.state.is_alive for r in job.ranks)
        return job, verdict

    def answer(self, job: Job, verdict: Verdict) -> dict[str, Any]:
        history = history_of(self.outcome, self._logs.outcomes_before(self)) if verdict.failed else None
        return answer_of(job, verdict, history)

    @property
    def outcome(self) -> Outcome:
        if self._outcome is None:
            self.judged()
        assert self._outcome
        return self._outcome

    def each_record(self) -> Iterator[Record]:
        """One that stands both in a rank file and on a console comes once."""
        return (record for events in self._batches(exact=True) for event in events for record in by_rank(event.records))

    def _batches(self, *, exact: bool) -> Iterator[list[Event]]:
        launches = self._logs.launches
        sources = launches.sources_of(self.found)
        return fold(
            sources,
            launches,
            exact,
            lambda _, launch: launch.number == self.number,
            self._logs.note,
            for_numbers=True,
            copies=not exact,
        )


def _as_line(record: Record) -> dict[str, Any]:
    head = {"timestamp": record.time or None, "level": record.level or None, "logger": record.logger or None}
    stamps = dict(zip(PROCESS_STAMPS, record.origin, strict=False))
    ours = head | {"message": record.message} | stamps | {"role": record.origin.role or "default", "seq": record.seq}
    return ours | {name: value for name, value in record.fields if name not in ours}
