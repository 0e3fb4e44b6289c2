"""The rules. Each takes a step, and yields what is wrong with it. A new one is a new row in RULES."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rankfilter.events.kinds import StepEnd
from rankfilter.events.steps import Replica, Step

Hashes = dict[str, str]
_NO_MAJORITY = "and there is no majority"
_NOTHING_IN_COMMON = "shares no whole tensor's name with the trainer, so it was not compared"


@dataclass(frozen=True)
class Finding:
    rule: str
    step: int | None
    ranks: Sequence[int]
    message: str


def replicas_disagree(step: Step) -> Iterator[Finding]:
    for odd, text in _minorities(step, "trainer"):
        yield _finding("replicas_disagree", step, odd, text)


def engines_disagree(step: Step) -> Iterator[Finding]:
    for odd, text in _minorities(step, "engine"):
        yield _finding("engines_disagree", step, odd, text)


def engines_differ_from_trainer(step: Step) -> Iterator[Finding]:
    by_text: dict[str, list[Replica]] = collections.defaultdict(list)
    for replica, hashes in step.checksums.items():
        if replica.source == "engine" and (text := _unlike_the_trainer(step, replica, hashes)):
            by_text[text].append(replica)
    for text, odd in by_text.items():
        yield _finding("unchecked" if text == _NOTHING_IN_COMMON else "engines_differ_from_trainer", step, odd, text)


def replica_missing(step: Step) -> Iterator[Finding]:
    for replica in step.missing:
        yield _finding("replica_missing", step, [replica], "no checksum, though the step ended ok there")


def step_never_succeeded(step: Step) -> Iterator[Finding]:
    if step.outcomes and step.attempt is None and step.is_over:
        last = step.outcomes[max(step.outcomes)]
        failed = ", ".join(f"{outcome} in cell {cell}" for cell, outcome in last.items() if outcome != "ok")
        yield Finding("step_never_succeeded", step.number, [], f"no attempt succeeded; the last had {failed[:300]}")


def step_accepted_twice(step: Step) -> Iterator[Finding]:
    """Many ranks may each report the one acceptance."""
    accepted = [attempt for attempt, cells in step.outcomes.items() if set(cells.values()) == {"ok"}]
    reports = collections.Counter(
        (entry.rank, entry.role, cell)
        for entry in step.entries
        if isinstance(entry.event, StepEnd) and entry.event.attempt in accepted and entry.rank is not None
        for cell in entry.event.outcomes
    )
    if len(accepted) > 1 or max(reports.values(), default=0) > 1:
        which = f"as attempts {' and '.join(map(str, accepted))}" if len(accepted) > 1 else "as the same attempt"
        yield Finding("step_accepted_twice", step.number, [], f"it ended ok more than once, {which}")


Rule = Callable[[Step], Iterable[Finding]]
RULES: tuple[Rule, ...] = (
    replicas_disagree,
    engines_disagree,
    engines_differ_from_trainer,
    replica_missing,
    step_never_succeeded,
    step_accepted_twice,
)


def _groups_with_equal_weights(step: Step, source: str, shard: object) -> list[list[Replica]]:
    """The replicas of a shard, those with equal weights together; the most first."""
    groups: list[list[Replica]] = []
    for replica, hashes in step.checksums.items():
        if (replica.source, replica.shard) == (source, shard):
            # Equal checksums are one and the same dict.
            group = next((group for group in groups if step.checksums[group[0]] is hashes), None)
            if group:
                group.append(replica)
            else:
                groups.append([replica])
    return sorted(groups, key=len, reverse=True)


def _shards(step: Step, source: str) -> list[object]:
    return list(dict.fromkeys(replica.shard for replica in step.checksums if replica.source == source))


def _minorities(step: Step, source: str) -> Iterator[tuple[list[Replica], str]]:
    for shard in _shards(step, source):
        groups = _groups_with_equal_weights(step, source, shard)
        awaited = _count_awaited(step, source, shard)
        if len(groups) < 2:
            continue
        right = _majority_of(groups, awaited)
        if source == "engine" and _shards(step, "trainer"):  # It tells better than a majority which engines are right.
            fits = [group for group in groups if not _unlike_the_trainer(step, group[0], step.checksums[group[0]])]
            if len(fits) == 1:
                right = fits[0]
        if right:
            for group in groups:
                if group is not right:
                    where = _differing(step.checksums[group[0]], step.checksums[right[0]])
                    yield group, f"differs from the others in {where}"
        elif not awaited:
            where = _differing(step.checksums[groups[0][0]], step.checksums[groups[1][0]])
            yield [replica for group in groups for replica in group], f"differ in {where}, {_NO_MAJORITY}"


def _unlike_the_trainer(step: Step, engine: Replica, hashes: Hashes) -> str | None:
    """Only tensors that both have are compared. Where the two are sharded otherwise, only the unsplit ones."""
    trainers, engines = _expected_shards(step, "trainer"), _expected_shards(step, "engine")
    shards = _shards(step, "trainer")
    if not shards:
        return None
    if trainers == engines:
        shards, split = [engine.shard], set[str]()
    elif len(shards) < len(trainers) or len(_shards(step, "engine")) < len(engines):
        return None
    else:
        split = _tensors_in(step, "engine", engines - {engine.shard})
    if (right := _right_hashes(step, shards, hashes)) is None:
        return None
    whole = {name: by_shard[0] for name, by_shard in right.items() if len(by_shard) == 1 and name not in split}
    if not whole:
        return _NOTHING_IN_COMMON
    names = [name for name in hashes if name in whole and hashes[name] not in whole[name]]
    return f"differs from the trainer in {_first_few(names)}" if names else None


def _expected_shards(step: Step, source: str) -> set[object]:
    """Also those of which no checksum has come."""
    return {replica.shard for replica in (*step.checksums, *step.awaited, *step.missing) if replica.source == source}


def _tensors_in(step: Step, source: str, shards: Iterable[object]) -> set[str]:
    replicas = [_groups_with_equal_weights(step, source, shard)[0][0] for shard in shards]
    return {name for replica in replicas for name in step.checksums[replica]}


def _right_hashes(step: Step, shards: list[object], wanted: Hashes) -> dict[str, list[set[str]]] | None:
    """By tensor and shard, the hash of the trainers' majority, or else all of theirs. None if it is too soon to say."""
    right: dict[str, list[set[str]]] = collections.defaultdict(list)
    for shard in shards:
        groups, awaited = _groups_with_equal_weights(step, "trainer", shard), _count_awaited(step, "trainer", shard)
        if majority := _majority_of(groups, awaited):
            groups = [majority]
        elif awaited or not groups:
            return None
        for name in wanted.keys() & step.checksums[groups[0][0]].keys():
            right[name].append({step.checksums[group[0]].get(name, "") for group in groups})
    return right


def _count_awaited(step: Step, source: str, shard: object) -> int:
    return sum((replica.source, replica.shard) == (source, shard) for replica in step.awaited)


def _majority_of(groups: list[list[Replica]], awaited: int) -> list[Replica] | None:
    """The largest group, if it has more than half of the replicas whatever the awaited ones will say."""
    return groups[0] if groups and 2 * len(groups[0]) > sum(map(len, groups)) + awaited else None


def _differing(one: Hashes, other: Hashes) -> str:
    return _first_few([name for name in {**one, **other} if one.get(name) != other.get(name)])


def _first_few(names: list[str]) -> str:
    listed = ", ".join(names[:3])
    return f"{listed} and {len(names) - 3} more" if len(names) > 3 else listed


def _finding(rule: str, step: Step, replicas: list[Replica], text: str) -> Finding:
    names = sorted({replica.name for replica in replicas}, key=lambda name: (len(str(name)), str(name)))
    kind = "engine" if replicas[0].source == "engine" else "replica"
    who = f"{kind}{'s' if len(names) > 1 else ''} {_first_few(list(map(str, names)))}"
    if len(names) > 1 and not text.endswith(_NO_MAJORITY):
        who += " (each)"
    if len(_shards(step, replicas[0].source)) > 1:
        who += f", shard {_first_few(sorted({str(one.shard) for one in replicas}))}"
    ranks = sorted({replica.rank for replica in replicas if replica.rank is not None})
    return Finding(rule, step.number, ranks, f"{who}: {text}")
