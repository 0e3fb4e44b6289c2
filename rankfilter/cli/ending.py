"""Works out the answer with which a launcher ends, from the files of its own ranks.

It is no command. `startup/run/last_words.py` runs this module, and the question and the reply are JSON.
"""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

from rankfilter.cli import signs, termination_log
from rankfilter.cli.output import as_text
from rankfilter.cli.wording.advice import advice_of
from rankfilter.cli.wording.ending import is_without_a_culprit, line_without_a_culprit
from rankfilter.cli.wording.summary import summary_of
from rankfilter.read.input.files import NotALog, Source, ignore, open_source, opened
from rankfilter.read.launches.launch import Launch
from rankfilter.read.launches.launches import Launches
from rankfilter.read.parse.seek import last_part
from rankfilter.read.why import one_node
from rankfilter.read.why.gather import dumps_by_launch, job_of
from rankfilter.read.why.job import Job
from rankfilter.read.why.rules import judge
from rankfilter.read.why.verdict import Verdict
from rankfilter.signs.sign import FIX

_LAST_BYTES = 1 << 20  # Of each file.
_LONGEST_LIFE = 10  # Seconds, in case the process that asked is killed meanwhile.


def main() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_LIFE)
    question = json.load(sys.stdin)
    with suppress(ValueError):  # `run` has checked the file, and an answer without it is better than none.
        signs.use()
    with ExitStack() as stack:
        found = _failure_in(_sources(question["files"], stack), question)
    if not found:
        return
    job, verdict = found
    was_signalled = question["was_signalled"]
    has_the_cause = one_node.is_whole(job) or (one_node.holds_a_culprit(job, verdict) and not was_signalled)
    action, advice = advice_of(job, verdict, history=None)
    if has_the_cause:
        lines = [summary_of(job, verdict)]
        if advice:
            lines.append(f"What to do: {advice}")
    else:
        lines = [line_without_a_culprit(job, verdict, os.path.dirname(question["files"][-1]["path"]))]
    lines = [as_text(line) for line in lines]
    needs_a_fix = action == FIX and not was_signalled and one_node.may_stop_retries(job, verdict)
    print(json.dumps({"lines": lines, "needs_a_fix": needs_a_fix}), flush=True)

    def replaces(earlier: str) -> bool:
        return has_the_cause and is_without_a_culprit(earlier)

    if path := question["termination_log"]:
        termination_log.write(path, "".join(f"{line}\n" for line in lines), question["started"], replaces)


def _sources(files: list[dict[str, Any]], stack: ExitStack) -> list[Source]:
    """The folder may hold the files of thousands of nodes, so it is listed only to find the parts of rotated ones."""
    rotated = {file["path"] for file in files if file["is_rotated"]}
    others = {path for file in files for path in (file["path"], file["dump"])} - rotated
    sources = stack.enter_context(opened(filter(os.path.isfile, sorted(rotated)), ignore, may_be_none=True))
    learnt: dict[object, Any] = sources[0].learnt if sources else {}
    for path in filter(os.path.isfile, sorted(others)):
        with suppress(OSError, NotALog):
            sources.append(open_source(path, os.devnull, ignore, learnt))  # None of them needs a plain copy.
    return [last_part(source, _LAST_BYTES) for source in sources]


def _failure_in(sources: list[Source], question: dict[str, Any]) -> tuple[Job, Verdict] | None:
    """The failure of the last launch below the process that asks, or else of its own. The files may hold others."""
    launches = Launches(sources)
    dumps = dumps_by_launch(launches.all, sources, ignore)
    for pids in ({file["pid"] for file in question["files"]}, {question["pid"]}):
        launch = next((own for own in reversed(launches.all) if not pids.isdisjoint(_pids_of(own))), None)
        if launch and not launch.ray_job:  # A Ray driver holds none of its job's workers.
            job = one_node.without_absent_ranks(job_of(launches.read(launch), dumps.get(launch.number, [])))
            if (verdict := judge(job, time.time())).failed:
                return job, verdict
    return None


def _pids_of(launch: Launch) -> set[int | None]:
    return {life.pid for life in launch.lives} or {process.origin.pid for process in launch.processes()}


if __name__ == "__main__":
    main()
