"""A launch's verdict as the object that `why --json` prints."""

import time
from typing import Any

from rankfilter.cli.output import printable
from rankfilter.cli.where import trace_of, users_frame_of
from rankfilter.cli.wording.advice import advice_of
from rankfilter.cli.wording.evidence import line_of
from rankfilter.cli.wording.standing import ASK_FOR_STACKS, note_line, place_of, sentences_of
from rankfilter.cli.wording.summary import not_finite_word, summary_of
from rankfilter.read.evidence.kinds import Proof
from rankfilter.read.record import Record
from rankfilter.read.status.standing import Standing, standing_of
from rankfilter.read.why.history import History
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.notes import JobNote, notes_of
from rankfilter.read.why.numerics import loss_at_the_end
from rankfilter.read.why.verdict import Reason, Verdict, numbers_of
from rankfilter.signs.numbers import masked

_MOST_PROOFS = 10


def answer_of(job: Job, verdict: Verdict, history: History | None) -> dict[str, Any]:
    frame, loss = users_frame_of(verdict), loss_at_the_end(job)
    action, advice = advice_of(job, verdict, history)
    last_lines = verdict.culprits[0].state.lines if verdict.culprits else []
    shows_places = verdict.verdict in ("unknown", "stalled") or any(rank.saved_frames for rank in job.ranks)
    answer = {
        "launch": job.launch.number,
        "run_id": job.launch.run_id,
        "started": job.launch.start or None,
        "verdict": verdict.verdict,
        "summary": summary_of(job, verdict),
        "cause": verdict.cause and verdict.cause.value,
        "action": action,
        "advice": advice,
        "culprits": numbers_of(verdict.culprits),
        "blamed": _blamed(verdict),
        "victims": numbers_of(verdict.victims),
        "error": verdict.error and verdict.error.text,
        "world_size": job.size,
        "traceback": trace_of(verdict),
        "where": frame._asdict() if frame else None,
        "last_lines": list(map(_last_line, last_lines)),
        "nodes": _nodes(verdict.culprits),
        "silent": _nodes(verdict.silent),
        "places": _places(job) if shows_places else [],
        "evidence": list(map(line_of, verdict.findings)),
        "proof": _proofs(verdict, loss and loss.proof),
        "notes": list(map(note_object, notes_of(job))),
        "bad_loss": loss and {"field": loss.field, "step": loss.step, "value": not_finite_word(loss.value)},
        "behind": [],
    }
    if verdict.findings[0].reason in (Reason.RUNNING, Reason.NO_END_YET):
        answer |= _while_running(job)
    return answer


def _blamed(verdict: Verdict) -> list[dict[str, Any]]:
    ranks = [{"role": rank.role, "rank": rank.number, "node": rank.host} for rank in verdict.culprits]
    return [*ranks, *({"role": None, "rank": None, "node": node} for node in verdict.failed_nodes)]


def _proofs(verdict: Verdict, of_bad_loss: Proof | None) -> list[dict[str, Any]]:
    """A loss that isn't finite comes first, unless the job failed too."""
    proofs = [proof for finding in verdict.findings for proof in finding.proof]
    if verdict.error:
        proofs.append(verdict.error.proof)
    if of_bad_loss:
        proofs = [*proofs, of_bad_loss] if verdict.failed else [of_bad_loss, *proofs]
    distinct = list(dict.fromkeys(proofs))
    return [{**proof._asdict(), "file": printable(proof.file)} for proof in distinct[:_MOST_PROOFS]]


def _while_running(job: Job) -> dict[str, Any]:
    """What `status` would say, if that is more than that the job runs."""
    standing = standing_of(job, time.time())
    if not (standing.is_alarming or standing.waiting or standing.pausing):
        return {}
    values = {
        "summary": " ".join(sentences_of(standing)),
        "behind": numbers_of(standing.behind),
        "silent": _nodes(list(standing.silent)),
    }
    if standing.is_alarming:
        values["advice"] = _advice_on_an_alarm(job, standing)
    return values


def _advice_on_an_alarm(job: Job, standing: Standing) -> str:
    if any(rank.saved_frames for rank in job.ranks):
        return "Look at where the odd ranks are. The others may only wait for them."
    if standing.has_stopped and not any(rank.state.is_alive for rank in job.ranks):
        return f"The job may hang, or all its ranks were killed at once. The scheduler knows which. {ASK_FOR_STACKS}"
    return f"Look at where the odd ranks are. {ASK_FOR_STACKS}"


def note_object(note: JobNote) -> dict[str, Any]:
    values = {"kind": note.kind, "ranks": numbers_of(note.ranks), "step": note.step, "message": note.message}
    return values | {"field": note.field, "role": note.ranks[0].role, "summary": note_line(note)}


def _last_line(record: Record) -> str:
    return " ".join(filter(None, [record.time[11:23], record.level, record.message]))


def _nodes(ranks: list[Rank]) -> list[dict[str, Any]]:
    by_node: dict[str | None, list[Rank]] = {}
    for rank in ranks:
        by_node.setdefault(rank.node, []).append(rank)
    return [{"node": node, "ranks": numbers_of(there)} for node, there in by_node.items()]


def _places(job: Job) -> list[dict[str, Any]]:
    """Where each rank was: its frame if there is one, and else its last line. The rarest places come first."""
    places: dict[object, dict[str, Any]] = {}
    for rank in job.ranks or job.others:
        frame = place_of(rank)
        if not frame and rank.pause and rank.pause.place:
            frame = f"last seen at {rank.pause.place}"
        line = next(reversed(rank.state.progress or rank.state.lines), None)
        if frame:
            text = frame
        elif line:
            text = line.message.partition("\n")[0][:1000]
        else:
            continue
        key = (text if frame else masked(text), rank.step)
        places.setdefault(key, {"ranks": [], "step": rank.step, "place": text})["ranks"] += numbers_of([rank])
    return sorted(places.values(), key=lambda place: len(place["ranks"]))
