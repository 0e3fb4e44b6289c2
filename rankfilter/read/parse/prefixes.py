"""What launchers and log collectors put before a line. They stack. A new one is a new row."""

import functools
import re
from typing import NamedTuple

TIME = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)"
_HOST = r"[A-Za-z0-9][A-Za-z0-9.-]{0,200}"


class Prefix(NamedTuple):
    pattern: str  # Its groups are named as the fields of `Labels`.
    example: str  # With {0} for a number. The tests read each example.


PREFIXES = {
    "torch": Prefix(r"\[rank(?P<rank>\d{1,9})\]:(?P<hook> |$)?", "[rank{0}]: "),
    "tee": Prefix(r"\[(?P<role>default|[A-Za-z_][\w-]{0,60}?(?=\d+\]:(?! \S)))(?P<local>\d{1,4})\]:", "[default{0}]:"),
    "open mpi": Prefix(r"\[\d+,(?P<rank>\d{1,9})\]<std\w+>:", "[1,{0}]<stdout>:"),
    "sagemaker": Prefix(
        r"\[\d+,mpirank:(?P<rank>\d{1,9}),(?P<node>[^\]]+)\]<std\w+>:", "[1,mpirank:{0},algo-2]<stdout>:"
    ),
    "horovod": Prefix(r"\[(?P<rank>\d{1,9})\]<std\w+>:", "[{0}]<stderr>:"),
    "ray": Prefix(r"\((?P<place>raylet(?:, ip=[\d.]+)?|[^()]{0,200}?pid=\d+[^()]{0,80})\) ?", "(Worker pid=7{0}) "),
    "kubectl": Prefix(r"\[(?P<place>pod/[^\]]+)\] ?", "[pod/job-{0}/main] "),
    "cri": Prefix(rf"(?P<time>{TIME}) (?P<stream>std\w+) (?P<part>[PF])(?: |$)", "2026-01-05T09:30:0{0}.1Z stdout F "),
    # Go prints up to nine digits, and Python's loggers six at most. Or else another prefix must follow.
    "kubectl --timestamps": Prefix(
        rf"(?=[^ ]*\.\d{{7}}|[^ ]* \[(?:rank|default)\d)(?P<time>{TIME})(?: |$)", "2026-01-05T09:30:0{0}.123456789Z "
    ),
    "srun": Prefix(r" *(?P<task>\d{1,9}):(?: |$)", "  {0}: "),
    "srun before torch": Prefix(r" *(?P<task>\d{1,9}): (?=\[rank\d)", "{0}: [rank{0}]: "),  # This one is unmistakable.
    "mpich": Prefix(r"\[(?P<rank>\d{1,9})\](?: |$)", "[{0}] "),
    "torchrun's host template": Prefix(rf"(?=[A-Za-z])(?P<node>{_HOST}):(?P<rank>\d{{1,7}}):(?: |$)", "gpu-07:{0}: "),
    "pdsh": Prefix(
        rf"(?!srun:|slurmstepd|usage:|wandb:|[A-Z]+:|[\w.]*(?:Error|Exception|Warning):)(?P<place>{_HOST}):(?: |$)",
        "gpu-0{0}: ",
    ),
}
# Ordinary output can look like these, so each file is surveyed first.
AMBIGUOUS = frozenset(("srun", "mpich", "torchrun's host template", "pdsh"))

_COMPILED = {name: re.compile(prefix.pattern, re.ASCII) for name, prefix in PREFIXES.items()}
_MPI = re.compile(r"(\[\d+(?:,[^\]]{1,80})?\]<std\w+>:)")


class Labels(NamedTuple):
    """What a line's prefixes say."""

    rows: tuple[str, ...] = ()  # Those of PREFIXES that matched.
    rank: str | None = None
    local: str | None = None  # The local rank.
    task: str | None = None  # srun's task, which is a rank or a node.
    role: str | None = None
    node: str | None = None
    place: str | None = None  # It has no rank, but keeps writers apart: a pod, a host or a process.
    hook: str | None = None  # Not None if the line came through torch's excepthook.
    time: str | None = None
    stream: str | None = None
    part: str | None = None  # "P" for a piece of a line, and "F" for the last one.

    @property
    def pod(self) -> str | None:
        return self.place if self.place and self.place.startswith("pod/") else None

    def with_inner(self, inner: "Labels") -> "Labels":
        """Where both say something, the inner one wins."""
        if not (self.rows and inner.rows):
            return inner if inner.rows else self
        values = {name: value for name, value in inner._asdict().items() if value is not None}
        return self._replace(**values)._replace(rows=self.rows + inner.rows)


NO_LABELS = Labels()


@functools.cache
def any_prefix(disabled: frozenset[str]) -> str:
    """A pattern, without groups, for one prefix of any kind but those."""
    patterns = (prefix.pattern for name, prefix in PREFIXES.items() if name not in disabled)
    return re.sub(r"\(\?P<\w+>", "(?:", "|".join(patterns))


@functools.cache
def _stack(disabled: frozenset[str]) -> re.Pattern[str]:
    return re.compile(f"(?:{any_prefix(disabled)}){{1,{len(PREFIXES)}}}", re.ASCII)


def peel(line: str, disabled: frozenset[str]) -> tuple[str, Labels]:
    """The line without its prefixes, and what those say."""
    if not (stack := _stack(disabled).match(line)):
        return line, NO_LABELS
    # Few different stacks recur. The letter stands for the line's text, as some patterns ask whether there is any.
    length, labels = _read_stack(stack[0] + ("x" if stack.end() < len(line) else ""), disabled)
    return line[length:], labels


@functools.lru_cache(maxsize=1 << 16)
def _read_stack(stack: str, disabled: frozenset[str]) -> tuple[int, Labels]:
    length = 0
    rows: list[str] = []
    values: dict[str, str] = {}
    while "cri" not in rows:  # What follows that may be a piece, whose prefixes count only once it is whole.
        for name, pattern in _COMPILED.items():
            is_outermost = name == "pdsh"
            if name in disabled or name in rows or (is_outermost and rows):
                continue
            if match := pattern.match(stack, length):
                values |= {key: value for key, value in match.groupdict().items() if value is not None}
                rows.append(name)
                length = match.end()
                break
        else:
            break
    return length, Labels(tuple(rows), **values)


def split_mpi_labels(line: str) -> list[str]:
    """mpirun labels each write, not each line. So a line may hold its label again, or another rank's text."""
    if line.count("]<std") < 2:
        label = line[: line.find(" ") + 1]
        ends_in_its_label = line.endswith(label) and line != label and _COMPILED["mpich"].fullmatch(label)
        return [line.removesuffix(label) if ends_in_its_label else line]
    head, *rest = _MPI.split(line)
    texts: dict[str, str] = {}
    for label, text in zip(rest[::2], rest[1::2], strict=True):
        texts[label] = texts.get(label, "") + text
    return [head + label + text for label, text in texts.items()]
