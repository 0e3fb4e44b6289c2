"""One experiment tracker for the job, and an inert stand-in on every other rank."""

import functools
import inspect
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any, NoReturn, TypeVar, cast

from rankfilter.identity import programs
from rankfilter.identity.current import DEFAULT_ROLE, whoami
from rankfilter.identity.ranks import check_scope
from rankfilter.primary.choice import Rank, check_rank, is_primary, refuse_unknown_child
from rankfilter.process import lineage

T = TypeVar("T")

# Any value that the stand-in made up would let this rank drift from the primary unnoticed.
_REFUSAL = (
    "this rank has no tracker, only rankfilter's stand-in, which can't be used as a number or a path; "
    "take the value from your own config, or share it with rankfilter.run_once(lambda: ...)"
)


def tracker(factory: Callable[[], T], *, rank: Rank = 0, per: str = "job", roles: Collection[str] | None = None) -> T:
    """``factory()`` on the primary. Elsewhere, without calling it, a falsy stand-in on which any call does nothing.

    :param roles: only these roles have a primary, and `rank` is counted within each of them.
    """
    if not callable(factory):
        raise TypeError(f"tracker: {factory!r} is not a function; pass a function, as in tracker(lambda: wandb.init())")
    wanted, size = check_rank(rank), whoami().world_size
    if size is not None and wanted >= size:
        raise ValueError(f"rank: there is no rank {wanted} among {size}, so no tracker would be built")
    refuse_unknown_child("tracker")
    me = whoami()
    lineage.claim()
    if programs.is_multiprocessing_child() and lineage.is_child(me):  # A DataLoader worker that imports the script.
        primary = False
    elif roles is None or (me.role == DEFAULT_ROLE and (me.world_size or 1) == 1):  # Alone, it has every role.
        primary = is_primary(rank, per=per)
    else:
        scope = "role" if check_scope(per) == "job" else per
        primary = me.role in ([roles] if isinstance(roles, str) else roles) and is_primary(rank, per=scope)
    return factory() if primary else cast(T, _STAND_IN)


class StandIn:
    """Takes any attribute, item or call, gives itself back, and keeps nothing."""

    __slots__ = ()

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("__") and name.endswith("__"):  # Protocols, such as NumPy's, that it doesn't speak.
            raise AttributeError(name)
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # As a decorator, such as `@mlflow.trace`, it must leave the function to run on this rank too.
        wraps = len(args) == 1 and (inspect.isroutine(args[0]) or isinstance(args[0], functools.partial))
        return args[0] if wraps else self

    def _itself(self, *args: object) -> "StandIn":
        return self

    def _nothing(self, *args: object) -> None:
        pass

    __getitem__ = __enter__ = _itself
    __setattr__ = __delattr__ = __setitem__ = __delitem__ = __exit__ = _nothing

    async def __aenter__(self) -> "StandIn":
        return self

    async def __aexit__(self, *args: object) -> None:
        pass

    def __await__(self) -> Generator[Any, None, "StandIn"]:
        return self.__aenter__().__await__()

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "<no tracker on this rank>"

    def __format__(self, spec: str) -> str:
        try:
            return format(repr(self), spec)
        except ValueError:  # A format for numbers.
            _refuse()

    def __fspath__(self) -> NoReturn:
        raise RuntimeError(_REFUSAL)  # `pathlib` and `os.path.join` would replace a TypeError with their own.


def _refuse(*args: object) -> NoReturn:
    raise TypeError(_REFUSAL)


_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow")
_AS_A_VALUE = ("int", "float", "complex", "index", "len", "round", "trunc", "floor", "ceil", "neg", "pos", "abs")
for _name in (*_AS_A_VALUE, "lt", "le", "gt", "ge", *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(StandIn, f"__{_name}__", _refuse)

_STAND_IN = StandIn()
