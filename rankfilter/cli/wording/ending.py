"""The one line of a node that holds no culprit."""

import shlex

from rankfilter.cli.output import shortened
from rankfilter.cli.wording.summary import summary_of
from rankfilter.identity.ranks import named
from rankfilter.read.why.job import Job
from rankfilter.read.why.one_node import holds_only_victims
from rankfilter.read.why.verdict import Reason, Verdict, numbers_of

_CLOSING = "` on the logs of all nodes."


def line_without_a_culprit(job: Job, verdict: Verdict, folder: str) -> str:
    return f"{_what_is_known(job, verdict)} To find the cause, run `rankfilter why {shlex.quote(folder)}{_CLOSING}"


def is_without_a_culprit(text: str) -> bool:
    return text.rstrip().endswith(_CLOSING)


def _what_is_known(job: Job, verdict: Verdict) -> str:
    if verdict.verdict == "stopped" or verdict.findings[0].reason is Reason.NEVER_MET:
        return summary_of(job, verdict)
    node = next((f" on {shortened(rank.host, 60)}" for rank in job.ranks if rank.host), "")
    # With NCCL, a rank that waits may be at any line, just as the one that it waits for.
    unsure = [rank for rank in job.ranks if rank.is_stalled and rank.pause and not rank.pause.waits_in]
    if unsure and (pause := unsure[0].pause):
        there = numbers_of(rank for rank in unsure if rank.pause and rank.pause.place == pause.place)
        ranks = shortened(named(there), 60).capitalize()
        return f"{ranks}{node} made no progress at {shortened(str(pause.place), 160)}, perhaps waiting for another."
    ranks, is_one = shortened(named(numbers_of(job.ranks)), 60), len(job.ranks) == 1
    victims = "a victim" if is_one else "victims"
    if holds_only_victims(job):
        return f"{ranks.capitalize()}{node} {'seems' if is_one else 'seem'} to be only {victims}."
    return f"These logs don't show whether {ranks}{node} {'is' if is_one else 'are'} only {victims}."
