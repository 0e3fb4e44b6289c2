"""Finds what dictConfig would refuse, or silently get wrong, before anything has changed."""

import difflib
import inspect
import logging
import logging.config
import logging.handlers
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rankfilter.startup.capture import capture, check_switches
from rankfilter.write.filter.rule import parse_level
from rankfilter.write.handlers.file_name import FileName
from rankfilter.write.handlers.rank_file import RankFileHandler, check_options

SECTIONS = ("filters", "formatters", "handlers", "loggers")
_TOP_KEYS = ("version", "disable_existing_loggers", "incremental", *SECTIONS, "root", "capture")
_LOGGER_KEYS = ("level", "handlers", "filters", "propagate")
_HANDLER_KEYS = ("class", "()", ".", "level", "formatter", "filters")
_FORMATTER_KEYS = ("class", ".", "format", "datefmt", "style", "validate", "defaults")
# Building their filters and formatters has no effects, so those are tried out.
_KNOWN_PACKAGES = ("logging", "pythonjsonlogger", "rankfilter")


class _Fault(Exception):
    def __init__(self, key: object, text: str) -> None:
        super().__init__(text)
        self.key = key


def check(config: dict[str, Any]) -> list[str]:
    """Tidy `config` in place into what dictConfig takes, and return its faults, as `key: what; fix`."""
    return _Checker(config).faults


def factory_of(entry: dict[str, Any]) -> Any:
    """The class or function that builds a checked filter, formatter or handler; None for the default."""
    factory = entry.get("()", entry.get("class"))
    return logging.config.BaseConfigurator({}).resolve(factory) if isinstance(factory, str) else factory


def build(entry: dict[str, Any], config: dict[str, Any]) -> Any:
    """The filter that a checked entry describes."""
    configurator: Any = logging.config.BaseConfigurator(dict(config))
    return configurator.configure_custom(configurator.convert(dict(entry)))


def builds(entry: dict[str, Any], kind: type) -> bool:
    """Whether an entry builds a `kind`."""
    try:
        factory = factory_of(entry)
    except Exception:  # That is one of the config's faults.
        return False
    return isinstance(factory, type) and issubclass(factory, kind)


class _Checker:
    def __init__(self, config: dict[str, Any]) -> None:
        self.faults: list[str] = []
        self._config = config
        with self._at():
            self._top_level()
        checks = (self._filter, self._formatter, self._handler, self._logger)
        for section, check_entry in zip(SECTIONS, checks, strict=True):
            with self._at(section):
                entries = config[section] = _mapping(config.get(section))
                for name in entries:
                    with self._at(section, name):
                        if not isinstance(name, str):
                            raise ValueError("YAML didn't read this name as text; put it in quotes")
                        entries[name] = _mapping(entries[name])
                        check_entry(entries[name])
        with self._at("root"):
            config["root"] = _mapping(config.get("root"))
            if isinstance(config.get("loggers"), dict):
                _move_aliases_to_root(config)
            self._logger(config["root"])
        with self._at("capture"):
            self._capture()

    @contextmanager
    def _at(self, *path: object) -> Iterator[None]:
        try:
            yield
        except _Fault as fault:
            self.faults.append(f"{'.'.join(map(str, (*path, fault.key)))}: {fault}")
        except Exception as error:  # Our constructors' messages start with the option's name.
            text = str(error)
            names_an_option = text.partition(": ")[0].replace(".", "").isidentifier() and text[0].islower()
            joint = "." if names_an_option else ": "
            self.faults.append(f"{'.'.join(map(str, path))}{joint}{text}")

    def _top_level(self) -> None:
        config = self._config
        # Other keys are there to be pointed at, by a YAML alias or by cfg://.
        used = [key for key in config if str(key).startswith(("x-", "_")) or f"cfg://{key}" in repr(config)]
        for key in config:
            if key not in (*_TOP_KEYS, *used):
                raise _Fault(key, f"unknown option; {_suggest(key, _TOP_KEYS)} (a key of your own must start with x-)")
        if config.setdefault("version", 1) not in (1, "1"):
            raise _Fault("version", f"cannot read {config['version']!r}; dictConfig's only version is 1")
        config["version"] = 1
        config.setdefault("disable_existing_loggers", False)
        _boolean(config, "disable_existing_loggers")
        if config.get("incremental"):
            raise _Fault("incremental", "configure() sets logging up whole; pass such a config to dictConfig")

    def _capture(self) -> None:
        """Leaves `capture`'s arguments under that key, or no such key."""
        switches = self._config.pop("capture", False)
        if switches is False:
            return
        if switches in (True, None):
            switches = {}
        elif not isinstance(switches, dict):
            raise ValueError(f"cannot read {switches!r}; use true, false or switches like {{prints: true}}")
        self._config["capture"] = self._arguments(switches, capture, own_keys=())
        check_switches(**self._config["capture"])

    def _filter(self, entry: dict[str, Any]) -> None:
        if "class" in entry:
            fix = f"write `(): {entry['class']}` instead"
            raise _Fault("class", f"dictConfig ignores it here and builds a filter that passes everything; {fix}")
        if "()" in entry:
            self._try_out(entry)
        elif not entry or set(entry) - {"name"}:
            raise _Fault("()", "it is missing, so this filter would pass everything; add `(): rankfilter.RankFilter`")

    def _formatter(self, entry: dict[str, Any]) -> None:
        if "()" in entry:
            options = _options(_resolve(entry, "()"))
            if "format" in entry and options and "fmt" in options and "format" not in options:
                entry["fmt"] = entry.pop("format")
            self._try_out(entry)
            return
        kind = _resolve(entry, "class") if "class" in entry else logging.Formatter
        if dropped := [key for key in entry if key not in _FORMATTER_KEYS and key in (_options(kind) or ())]:
            fix = f"write `(): {entry['class']}`" if "class" in entry and dropped[0] != "fmt" else "write `format`"
            raise _Fault(dropped[0], f"dictConfig drops it unless the formatter is named by `()`; {fix} instead")
        _known_keys(entry, _FORMATTER_KEYS)
        if _is_known(kind) and entry.get("validate", True):
            kind(entry.get("format"), entry.get("datefmt"), entry.get("style", "%"))

    def _handler(self, entry: dict[str, Any]) -> None:
        if "class" not in entry and "()" not in entry:
            raise _Fault("class", "it is missing; add one, such as `class: rankfilter.ConsoleHandler`")
        _level(entry)
        self._references(entry, "filters")
        if entry.get("formatter") is not None:
            self._reference("formatter", entry["formatter"], "formatters")
        factory = _resolve(entry, "()" if "()" in entry else "class")
        if "all_ranks" in entry and (options := _options(factory)) and "all_ranks" not in options:
            raise _Fault("all_ranks", "it is an attribute, not an option; write `.: {all_ranks: true}`")
        if builds(entry, logging.handlers.QueueHandler):  # dictConfig has options of its own for these.
            return
        arguments = self._arguments(entry, factory, _HANDLER_KEYS)
        if _is_known(factory):
            _refuse_text_for_numbers(factory, arguments)
        if builds(entry, RankFileHandler):
            if "filename" in arguments:
                filename = arguments.pop("filename")
                FileName(filename)
                entry["filename"] = filename  # In place of a cfg:// or ext://, so that `log_dir` can move the file.
            if factory is RankFileHandler:  # A subclass may take other options.
                check_options(**arguments)
        elif builds(entry, logging.FileHandler) and _is_known(factory):
            folder = os.path.dirname(arguments["filename"])
            if folder and not os.path.isdir(folder):
                raise _Fault("filename", f"there is no folder {folder!r}; make it, or use rankfilter.RankFileHandler")
        elif builds(entry, logging.StreamHandler) and isinstance(arguments.get("stream"), str):
            raise _Fault("stream", f"{entry['stream']!r} is text; write ext://sys.stdout or ext://sys.stderr")

    def _logger(self, entry: dict[str, Any]) -> None:
        _known_keys(entry, _LOGGER_KEYS)
        _level(entry)
        _boolean(entry, "propagate")
        self._references(entry, "filters")
        self._references(entry, "handlers")

    def _references(self, entry: dict[str, Any], section: str) -> None:
        names = entry.get(section)
        if names is None:
            return
        entry[section] = list(names) if isinstance(names, list | tuple) else [names]
        for name in entry[section]:
            is_a_filter_itself = section == "filters" and (callable(name) or hasattr(name, "filter"))
            if not is_a_filter_itself:
                self._reference(section, name, section)

    def _reference(self, key: str, name: object, section: str) -> None:
        defined = self._config.get(section)
        defined = list(defined) if isinstance(defined, dict) else []
        if name not in defined:
            fix = _suggest(name, defined) if defined else "define it there"
            raise _Fault(key, f"there is no {name!r} under {section}; {fix}")

    def _try_out(self, entry: dict[str, Any]) -> None:
        """Check a filter or a formatter that is named by `()`."""
        factory = _resolve(entry, "()")
        arguments = self._arguments(entry, factory, own_keys=("()", "."))
        if _is_known(factory) and isinstance(factory, type):
            factory(**arguments)

    def _arguments(self, entry: dict[str, Any], factory: Any, own_keys: Collection[str]) -> dict[str, Any]:
        """What dictConfig would call `factory` with, checked against its signature."""
        if "." in entry and not isinstance(entry["."], dict):
            raise _Fault(".", "expected attributes and their values, as in `.: {all_ranks: true}`")
        if (options := _options(factory)) is not None:
            _known_keys(entry, [*options, *own_keys], [*options, *(key for key in own_keys if key.isalpha())])
            for name, required in options.items():
                if required and name not in entry:
                    raise _Fault(name, f"it is missing; {factory.__name__} needs it")
        arguments = {key: value for key, value in entry.items() if key not in own_keys}
        for key, value in arguments.items():
            try:
                arguments[key] = logging.config.BaseConfigurator(dict(self._config)).convert(value)
            except Exception as error:
                raise _Fault(key, f"cannot find {value!r}: {error}") from None
        return arguments


def _resolve(entry: dict[str, Any], key: str) -> Any:
    name = entry[key]
    try:
        factory = factory_of({key: name})
    except Exception as error:
        import rankfilter

        ours = [f"rankfilter.{public}" for public in rankfilter.__all__]
        near = difflib.get_close_matches(name, ours, n=1, cutoff=0.6 if "rankfilter" in name.lower() else 0.7)
        fix = f"did you mean {near[0]!r}?" if near else "give its full dotted name, and check that it is installed"
        raise _Fault(key, f"cannot import {name!r} ({error.__cause__ or error}); {fix}") from None
    if not callable(factory):
        raise _Fault(key, f"{name!r} is not a class or a function")
    return factory


def _is_known(factory: Any) -> bool:
    return str(getattr(factory, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES


def _move_aliases_to_root(config: dict[str, Any]) -> None:
    """Among the loggers, root has two other names. dictConfig would let an empty `root` undo those entries."""
    for alias in ("", "root"):
        if isinstance(config["loggers"].get(alias), dict):
            config["root"] = {**config["loggers"].pop(alias), **config["root"]}


def _refuse_text_for_numbers(factory: Callable[..., Any], arguments: dict[str, Any]) -> None:
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.default == 0 and name != "level" and isinstance(arguments.get(name), str):
            raise _Fault(name, f"cannot read {arguments[name]!r}; use a number, or true or false")


def _options(factory: Callable[..., Any]) -> dict[str, bool] | None:
    """Each option's name and whether it is required; None if `factory` may take any."""
    kinds: tuple[Callable[..., Any], ...] = (factory,)
    if isinstance(factory, type) and _is_known(factory):  # These hand **options to their base class.
        kinds = inspect.getmro(factory)
    options: dict[str, bool] = {}
    for kind in kinds:
        try:
            parameters = inspect.signature(kind).parameters.values()
        except (TypeError, ValueError):
            return None
        named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        options = {**{p.name: p.default is p.empty for p in named}, **options}
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            return options
    return None


def _known_keys(entry: dict[str, Any], allowed: Collection[str], offered: Collection[str] = ()) -> None:
    for key in entry:
        if isinstance(key, int) and entry[key] is None:
            raise _Fault(key, "a comma inside {...} starts a new key; put a value like '0,3' in quotes")
        if key not in allowed:
            raise _Fault(key, f"unknown option; {_suggest(key, offered or allowed)}")


def _suggest(wrong: object, names: Collection[object]) -> str:
    choices = [str(name) for name in names]
    near = difflib.get_close_matches(str(wrong).lower(), choices, 1)
    return f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(choices)}"


def _mapping(value: object) -> dict[Any, Any]:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"expected `name: value` lines indented under it, got {value!r}")
    return value or {}


def _level(entry: dict[str, Any]) -> None:
    level = entry.get("level")
    if level is not None and not str(level).startswith("cfg://"):
        with suppress(ValueError):
            level = logging.config.BaseConfigurator({}).convert(level)  # As in ext://logging.INFO.
        entry["level"] = parse_level("level", level)


def _boolean(entry: dict[str, Any], key: str) -> None:
    if entry.get(key) not in (None, True, False):
        raise _Fault(key, f"cannot read {entry[key]!r}; use true or false, without quotes")
