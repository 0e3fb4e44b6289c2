import gc
import importlib.util
import io
import logging
import os

import pytest
from hypothesis import HealthCheck, settings

import rankfilter
from rankfilter.identity import current

import jobs

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks through thousands of tests.


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Each test starts in an empty folder, with no rank, and leaves logging as it found it."""
    monkeypatch.chdir(tmp_path)
    variables, clean = dict(os.environ), jobs.environment()
    os.environ.clear()
    os.environ.update(clean)
    if request.node.get_closest_marker("torch") and not request.node.get_closest_marker("framework"):
        os.environ.update(jobs.quick_torch())
    root = logging.root
    handlers, level, loggers = root.handlers[:], root.level, set(root.manager.loggerDict)
    yield
    rankfilter.reset()
    root.filters.clear()
    root.handlers[:] = handlers
    root.setLevel(level)
    for name in set(root.manager.loggerDict) - loggers:
        if name.startswith("test"):
            del root.manager.loggerDict[name]
    rankfilter.set_identity(**{name: None for name in vars(rankfilter.whoami()) if name != "source"})
    current.set_configured_role(None)
    os.environ.clear()
    os.environ.update(variables)


class Console(logging.StreamHandler):
    """Keeps what it is given, as JSON."""

    def __init__(self, **options):
        super().__init__(io.StringIO())
        self.setFormatter(rankfilter.JsonFormatter(**options))

    @property
    def records(self):
        return jobs.records(self.stream.getvalue())

    @property
    def messages(self):
        return jobs.messages(self.records)


@pytest.fixture
def make_console():
    return Console


@pytest.fixture
def console():
    """A handler on the root logger, which is at DEBUG."""
    handler = Console()
    logging.root.addHandler(handler)
    logging.root.setLevel(logging.DEBUG)
    return handler


@pytest.fixture
def log():
    return logging.getLogger("test.job")


@pytest.fixture
def quiet():
    """Makes this process rank 1 of 2."""
    os.environ.update(RANK="1", LOCAL_RANK="1", WORLD_SIZE="2")
