"""Every change to someone else's object has an undo, and one object owns a set-up."""

import ast
from pathlib import Path

import pytest

import jobs

# `state()` is all that can be seen of the modules that rankfilter adapts, and of their classes.
STATE = """
    import faulthandler, gc, logging, logging.config, logging.handlers, multiprocessing.process, os, queue, signal, sys
    import threading, traceback, warnings, loguru, tqdm.std, yaml, rankfilter
    from rankfilter import *
    log = logging.getLogger("job")
    MODULES = "faulthandler logging os signal sys threading traceback warnings"
    MODULES += " loguru multiprocessing torch.distributed tqdm"

    def state():
        found = {"variables": dict(os.environ), "environ": type(os.environ), "finders": sys.meta_path[:]}
        found["signals"] = [signal.getsignal(number) for number in signal.valid_signals()]
        found["caught"] = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
        found["faulthandler"], found["descriptors"] = faulthandler.is_enabled(), os.listdir("/proc/self/fd")
        for logger in (logging.root, log):
            found[f"logger {logger.name}"] = logger.level, logger.handlers[:], logger.filters[:], logger.propagate
        for name, module in list(sys.modules.items()):
            if any(name == known or name.startswith(known + ".") for known in MODULES.split()):
                classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
                for owner, values in {"": module, **classes}.items():
                    for key, value in vars(values).items():
                        if callable(value) or isinstance(value, property) or name == "sys":
                            found[".".join(filter(None, [name, owner, key]))] = value
        return found

    def changes():
        now = state()
        return {name for name in before.keys() | now.keys() if before.get(name) != now.get(name)}
"""
WORK = """
    log.info("hello"), log.error("trouble"), warnings.warn("old"), loguru.logger.info("loguru"), print("printed")
    listener = logging.handlers.QueueListener(lines := queue.Queue(), logging.StreamHandler())
    listener.start(), log.addHandler(logging.handlers.QueueHandler(lines))
    log.error("queued"), listener.stop(), log.handlers.clear()
"""
FIRST = "threading.Thread().start(); before = state()"  # The first thread makes the C library catch a signal.
needs_proc = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")


@needs_proc
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "set_up",
    [
        "configure(log_dir='logs', role='actor', level='DEBUG'), capture(prints=True)",
        f"configure({str(jobs.EXAMPLE_CONFIG)!r}), configure(), configure(log_dir='logs')",
        "capture(prints=True)",
        "configure({'loggers': {'job': {'level': 'ERROR', 'propagate': False}}, 'capture': True})",
    ],
    ids=["default", "three times", "capture alone", "a named logger"],
)
def test_reset_leaves_the_process_as_it_was(set_up, rank):
    code = """
        assert len(changes()) > 5
        reset(), reset()
        assert changes() == set(), changes()
        assert whoami().role == "default"
    """
    jobs.python(STATE, "signal.signal(signal.SIGTERM, print)", FIRST, set_up, WORK, code, env={"RANK": rank})


@needs_proc
@pytest.mark.torch
def test_reset_gives_torch_back_too():
    code = """
        configure(log_dir="logs")
        assert "torch.distributed.distributed_c10d._update_default_pg" in changes()
        reset()
        assert changes() == set(), changes()
    """
    jobs.python(STATE, "import torch.distributed", FIRST, code, env={"RANK": 0})


@needs_proc
@pytest.mark.parametrize("stacks", [True, False])
def test_plain_dictconfig_changes_only_logging_the_stack_dump_and_what_tells_of_the_end(stacks):
    code = f"""
        config = yaml.safe_load(open({str(jobs.EXAMPLE_CONFIG)!r}))
        config["handlers"]["file"]["stacks"] = {stacks}
        logging.config.dictConfig(config), log.info("hello")
        print(*sorted(name for name in changes() if not name.startswith(("logging.", "logger "))))
        print(*os.environ.keys() - before["variables"].keys())
    """
    changed, variables = jobs.python(STATE, FIRST, code, env={"RANK": 1}).stdout.splitlines()
    always = {"descriptors", "finders", "sys.exit", "sys.last_traceback", "variables"}
    assert set(changed.split()) == always | ({"caught", "faulthandler"} if stacks else set())
    assert variables == "RANKFILTER_OWNER"


def test_reset_keeps_what_the_program_has_set_since():
    code = """
        import logging, signal, sys, rankfilter
        rankfilter.configure(log_dir="logs")
        ours = sys.excepthook
        sys.excepthook = lambda *args: (print("hook"), ours(*args))
        signal.signal(signal.SIGTERM, lambda *_: print("signal"))
        logging.basicConfig(level="DEBUG", format="own %(message)s")
        rankfilter.reset()
        logging.debug("hello"), signal.raise_signal(signal.SIGTERM)
        raise KeyError("gone")
    """
    result = jobs.python(code, status=1, env={"RANK": 1})
    assert result.stdout == "signal\nhook\n"
    assert result.stderr.startswith("own hello\nTraceback")
    assert jobs.read("logs/default-1.jsonl") == []


def test_reset_under_run_gives_plain_logging():
    code = "import logging, rankfilter; rankfilter.reset(); logging.warning('hello'), print('printed')"
    result = jobs.under_run(code, flags=["--prints"], env={"RANK": 1})
    assert (result.stdout, result.stderr) == ("printed\n", "WARNING:root:hello\n")


def test_second_configure_replaces_all_of_the_first():
    code = """
        import logging, rankfilter, warnings
        rankfilter.configure({
            "filters": {"rank": {"()": "rankfilter.RankFilter", "ranks": "none"}},
            "handlers": {"own": {"class": "logging.FileHandler", "filename": "own.log"}},
            "loggers": {"job": {"level": "ERROR", "propagate": False, "handlers": ["own"]}},
            "root": {"filters": ["rank"]},
            "capture": {"prints": True},
        }, log_dir="first", role="actor")
        rankfilter.configure({"handlers": {"c": {"class": "logging.StreamHandler"}}, "root": {"handlers": ["c"]}})
        logging.getLogger("job").warning("hello"), print(rankfilter.whoami().role), warnings.warn("old")
    """
    result = jobs.python(code, env={"RANK": 1})
    assert result.stdout == "default\n"
    assert result.stderr.startswith("hello\n") and "UserWarning: old" in result.stderr
    assert (Path("own.log").read_text(), jobs.read("first/actor-1.jsonl")) == ("", [])


def test_only_one_module_assigns_to_other_modules():
    package, found = jobs.ROOT / "rankfilter", set()
    for path in package.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import)]
        modules = {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                target = node
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
                target = node.args[0]
            else:
                continue
            if ast.unparse(target).partition(".")[0] in modules and "(" not in ast.unparse(target):
                found.add(f"{path.relative_to(package)}: {ast.unparse(target)}")
    assert found == set()


@needs_proc
@pytest.mark.parametrize("folder", ["'logs'", "f'logs/{round}'"], ids=["one folder", "many folders"])
@pytest.mark.exhaustive
def test_many_rounds_leave_nothing_behind_though_threads_log_meanwhile(folder):
    code = f"""
        def chatter():
            while not done.is_set():
                log.info("hello")
        done = threading.Event()
        sys.setswitchinterval(0.0001)
        for thread in (threads := [threading.Thread(target=chatter) for _ in range(2)]):
            thread.start()
        for round in range(300):
            configure(log_dir={folder}), log.info("hello"), reset()
        done.set(), [thread.join() for thread in threads]
        assert changes() == set(), changes()
    """
    jobs.python(STATE, FIRST, code, env={"RANK": 1})


@pytest.mark.torch
def test_reset_takes_back_the_hook_of_comms():
    code = """
        import sys, rankfilter
        rankfilter.reset()
        assert not [finder for finder in sys.meta_path if "rankfilter.process" in repr(finder)]
        import torch
        assert "rankfilter.comms" not in sys.modules
    """
    jobs.under_run(code, flags=["--comms"], env={"RANK": 0})
