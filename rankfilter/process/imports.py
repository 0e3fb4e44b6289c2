"""Runs code once the program has imported a module, without ever importing it ourselves."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankfilter.process.notices import warn
from rankfilter.process.patches import Patches


def after_import(patches: Patches, name: str, adapt: Callable[[Any], object]) -> None:
    """Call `adapt(module)`, now or when it has been imported. If that fails, it costs one warning."""
    if (module := sys.modules.get(name)) is not None:
        _run(adapt, module)
        return
    entry = (name, adapt)
    _FINDER.waiting.append(entry)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)

    def undo() -> None:
        _FINDER.waiting.remove(entry)
        if not _FINDER.waiting and _FINDER in sys.meta_path:
            sys.meta_path.remove(_FINDER)

    patches.add(f"sys.meta_path, to adapt {name} when it is imported", undo)


def _run(adapt: Callable[[Any], object], module: ModuleType) -> None:
    try:
        adapt(module)
    except Exception as error:
        warn(f"cannot adapt this version of {module.__name__}, so it is left as it is: {error!r}")


class _Finder:
    def __init__(self) -> None:
        self.waiting: list[tuple[str, Callable[[Any], object]]] = []
        self._searching: set[str] = set()  # Other libraries' finders also ask all the rest, and so ask us.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in dict(self.waiting) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            found = (f.find_spec(name, path, target) for f in sys.meta_path if hasattr(f, "find_spec"))
            spec = next(filter(None, found), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, spec.loader)  # type: ignore[assignment]
        return spec


_FINDER = _Finder()


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, loader: Any) -> None:
        self._spec, self._loader = spec, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for name, adapt in _FINDER.waiting[:]:
            if name == self._spec.name:
                _run(adapt, module)
