"""Who the primary is. This goes by the identity alone, so showing more ranks never makes more primaries."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, overload

from rankfilter.identity import programs
from rankfilter.identity.current import current, whoami
from rankfilter.identity.ranks import check_scope
from rankfilter.process.notices import warn

Rank = int | Literal["last"]
P = ParamSpec("P")
R = TypeVar("R")

LAST = -1
_NEEDS = {"job": "rank and world_size", "node": "local_rank", "role": "role_rank"}


def is_primary(rank: Rank = 0, *, per: str = "job") -> bool:
    """Whether this process is the one to do once-per-job work. A process on its own always is rank 0 and the last.

    :param rank: which rank is the primary; ``-1`` or ``"last"`` for the last.
    :param per: count that rank within the ``"job"``, each ``"node"`` or each ``"role"``.
    """
    wanted, place = check_rank(rank), current()
    index, size, not_first = place.positions[check_scope(per)]
    me = place.identity
    *_, not_first_in_job = place.positions["job"]
    may_be_first = me.rank is None and not not_first_in_job and not index
    # Where the job's size is known, such a process is taken for rank 0 but for no other.
    if me.world_size == 1 or (may_be_first and (wanted == 0 or me.world_size is None)):
        index, size = 0, 1
    if index is None:
        if not (wanted == 0 and not_first):
            _warn_that_the_rank_is_unknown(rank, per, _NEEDS[per])
        return False
    if wanted != LAST:
        return index == wanted
    if size is None:
        _warn_that_the_rank_is_unknown(rank, per, _NEEDS[per] if per == "job" else None)
        return False
    return index == size - 1


@functools.cache
def _warn_that_the_rank_is_unknown(rank: Rank, per: str, field: str | None) -> None:
    """`field` is what `set_identity` would need, if that can help."""
    advice = f"state {field} with rankfilter.set_identity" if field else f"the launcher gives no size for a {per}"
    warn(f"cannot tell whether this process is rank {rank} of its {per}, so it doesn't act as the primary; {advice}")


def check_rank(rank: Any) -> int:
    """The primary's index, or LAST."""
    if isinstance(rank, str) and rank == "last":
        return LAST
    if hasattr(rank, "__index__") and not isinstance(rank, bool) and rank >= LAST:
        return int(rank)
    raise ValueError(f"rank: cannot read {rank!r}; use a number from 0 up, -1 or 'last'")


def refuse_unknown_child(caller: str) -> None:
    """Each spawned child would take itself for the only process, and do the work again."""
    if whoami().rank is None and (programs.is_multiprocessing_child() or programs.multiprocessing_parent()):
        raise RuntimeError(
            f"{caller}: this is a child of multiprocessing whose rank is unknown, so every child would do the work; "
            "call init_process_group or rankfilter.set_identity(rank=..., world_size=...) first"
        )


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Callable[P, Coroutine[Any, Any, R | None]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R | None]: ...


@overload
def primary_only(
    function: Callable[P, Coroutine[Any, Any, R]], /, *, rank: Rank = 0, per: str = "job"
) -> Callable[P, Coroutine[Any, Any, R | None]]: ...
@overload
def primary_only(function: Callable[P, R], /, *, rank: Rank = 0, per: str = "job") -> Callable[P, R | None]: ...
@overload
def primary_only(*, rank: Rank = 0, per: str = "job") -> _Decorator: ...
def primary_only(function: Any = None, /, *, rank: Rank = 0, per: str = "job") -> Any:
    """Decorator, bare or with `is_primary`'s options: on other ranks the call returns ``None`` at once.

    Nobody waits for the primary. The function must not take part in a collective.
    """
    check_rank(rank)
    check_scope(per)
    if function is None:
        return functools.partial(primary_only, rank=rank, per=per)
    if isinstance(function, classmethod | staticmethod):
        return type(function)(primary_only(function.__func__, rank=rank, per=per))
    if not callable(function):
        raise TypeError(f"primary_only: {function!r} is not a function; name the options, as in primary_only(rank=1)")

    def plain(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_primary(rank, per=per) else None

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs) if is_primary(rank, per=per) else None

    return functools.wraps(function)(coroutine if inspect.iscoroutinefunction(function) else plain)
