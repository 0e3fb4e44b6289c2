"""Real jobs that hang say so, and `why` names the rank that the others wait for."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import jobs
from logs import command, launches, status, verdicts

pytestmark = pytest.mark.torch

HANGING = jobs.ROOT / "tests/programs/hanging.py"
RUN = [*jobs.RANKFILTER, "run", "--stall-after=3"]
# For each way: how many ranks report a stall, the culprits, and words of the answer.
STUCK = {
    "ddp": (4, [2], r"Rank 2 on \S+ held the job up after step 2, at hanging.py:\d+ in wait_for_go\."),
    "loader": (4, [2], r"in <module>, with its worker at hanging.py:\d+ in wait_for_go\."),
    "subgroup": (4, [2], "in wait_for_go"),
    "pipeline": (4, [2], "in wait_for_go"),
    "async pipeline": (4, [2], "in wait_for_go"),
    "async": (4, [2], "in wait_for_go"),
    "timer": (4, [2], "in wait_for_go"),
    "future and timer": (4, [2], "in wait_for_go"),
    "asyncio": (3, [2], "in be_late"),
    "two late": (4, [1, 3], "Ranks 1,3 .* in wait_for_go"),
    "gil": (3, [2], "gave no sign of life"),
    "stopped": (3, [2], "gave no sign of life"),
    "level": (4, [], "counts of collectives are level"),
    "deadlock": (4, [], "every rank waited for another"),
}
# For each way: how many ranks report a stall, and words of the answer.
HEALTHY = {
    "printing": (0, "The job is running, at step 2.$"),
    "server": (0, "were idle at hanging.py"),
    "run_once": (0, "waiting in run_once"),
    "evaluating": (3, "The job is running.* Ranks 0-1,3 were last seen at .*, in backward"),
    "thread pool": (3, "The job is running"),
    "saving": (3, "The job is running"),
    "debugger": (3, "Rank 2 was in a debugger"),
}


def reports():
    return re.findall(r"no progress for \d+ s at [^\n\"]*", Path("console").read_text())


@contextmanager
def hanging(*job, reporters):
    with open("console", "w") as console, jobs.started(*job, stdout=console, stderr=console) as process:
        jobs.wait_for(lambda: len(reports()) >= reporters or process.poll() is not None)
        assert process.poll() is None, Path("console").read_text()
        yield process


class ForkedJob:
    """A job of the server in fork_jobs.py."""

    def __init__(self, server, folder, way):
        self.folder, self.console = folder, folder / "console"
        self.console.touch()
        request = [folder, 4, jobs.free_port(), HANGING, way]
        print(json.dumps(list(map(str, request))), file=server.stdin, flush=True)
        self.group = int(server.stdout.readline())

    def has_done_step_2(self):
        assert self.is_running(), self.console.read_text()
        return sum("step 2 done" in path.read_text() for path in self.folder.glob("logs/*.jsonl")) == 4

    def is_running(self):
        return psutil.Process(self.group).status() != psutil.STATUS_ZOMBIE

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.group, signal.SIGKILL)
        jobs.wait_for(lambda: not self.is_running())


@contextmanager
def side_by_side(ways, tmp_path_factory):
    """A job for each way, so that they all wait at the same time. They start in turn, so that none slows another."""
    options = {"env": jobs.quick_torch(), "stdin": subprocess.PIPE, "stderr": None, "text": True}
    with jobs.started(sys.executable, HANGING.with_name("fork_jobs.py"), **options) as server, ExitStack() as stack:
        found = {}
        for way in ways:
            found[way] = ForkedJob(server, tmp_path_factory.mktemp("job"), way)
            stack.callback(found[way].kill)
            jobs.wait_for(found[way].has_done_step_2)
        yield found


def check_culprits(job, reporters, culprits, words):
    jobs.wait_for(lambda: len(reports()) >= reporters or not job.is_running())
    assert job.is_running(), job.console.read_text()
    [launch] = launches()
    assert (launch["verdict"], launch["culprits"]) == ("stalled", culprits), launch
    assert re.search(words, launch["summary"])
    assert launch["victims"] == ([rank for rank in range(4) if rank not in culprits] if culprits else [])
    command("why", "logs", status=1), command("status", "logs", status=1)
    assert (status()["all_stopped"], status()["different"]) == (True, culprits)
    assert len(reports()) == reporters
    job.kill()
    assert verdicts() == verdicts("logs", "console") == [("stalled", culprits)]
    assert verdicts("console") == [("stalled", culprits)]


@pytest.fixture(scope="class")
def stuck(tmp_path_factory):
    with side_by_side(STUCK, tmp_path_factory) as found:
        yield found


@pytest.mark.xdist_group("stuck jobs")
class TestStuckJobs:
    @pytest.mark.parametrize("way", STUCK)
    def test_why_names_the_culprit_while_it_hangs_and_after_it_is_killed(self, stuck, way, monkeypatch):
        monkeypatch.chdir(stuck[way].folder)
        check_culprits(stuck[way], *STUCK[way])


@pytest.mark.exhaustive
def test_why_names_a_busy_culprit(tmp_path_factory, monkeypatch):
    """It runs alone, since it would take a core from the jobs beside it."""
    with side_by_side(["busy"], tmp_path_factory) as found:
        monkeypatch.chdir(found["busy"].folder)
        check_culprits(found["busy"], 3, [2], r"busy at hanging.py:\d+ in spin")


@pytest.fixture(scope="class")
def healthy(tmp_path_factory):
    with side_by_side(HEALTHY, tmp_path_factory) as found:
        time.sleep(7)  # Past `stall_after`, and past the silence that the job's pace would allow.
        yield found


@pytest.mark.xdist_group("healthy jobs")
class TestHealthyJobs:
    @pytest.mark.parametrize("way", HEALTHY)
    def test_healthy_job_is_not_called_stuck(self, healthy, way, monkeypatch):
        monkeypatch.chdir(healthy[way].folder)
        reporters, words = HEALTHY[way]
        jobs.wait_for(lambda: len(reports()) >= reporters)
        assert len(reports()) == reporters
        assert [row["step"] for row in status()["ranks"]] == [2] * 4
        assert verdicts() == [("unknown", [])]
        command("why", "logs"), command("status", "logs")
        assert re.search(words, status()["summary"])


def test_job_that_goes_on_says_so_and_leaves_only_its_logs():
    with hanging(*jobs.forked(4, HANGING, "ddp"), reporters=4) as job:
        assert len(list(Path("logs").glob("flight-recorder-rank*"))) == 4
        pattern = r"begun: (\d+) in group 0 \(gloo, ranks 0-3\)"
        counts = {"wait_for_go" in line: int(re.search(pattern, line)[1]) for line in reports()}
        assert counts[False] == counts[True] + 1
        Path("go").touch()
        jobs.finish(job)
    assert Path("console").read_text().count("progress resumed") == 4
    assert verdicts() == [("ok", [])] and sorted(os.listdir("logs")) == jobs.rank_files()


@pytest.mark.parametrize(
    ("way", "format"),
    [jobs.exhaustive(["ddp"], "text"), (["ddp", "plain"], "text"), jobs.exhaustive(["gil", "plain"], "json")],
    ids=["ddp", "plain", "gil"],
)
def test_abort_after_ends_the_job_and_why_still_names_the_culprit(way, format):
    result = jobs.run(*RUN, "--abort-after=5", "--format", format, "--", *jobs.torchrun(4, HANGING, *way), status=1)
    Path("console").write_text(result.stderr)
    assert re.search(r"exitcode *: 124", result.stderr)  # The others may lose their connection before they abort.
    assert verdicts() == verdicts("logs", "console") == verdicts("console") == [("stalled", [2])]


@pytest.mark.parametrize(("way", "number"), [("handler", signal.SIGTERM), ("ddp", signal.SIGINT)])
@pytest.mark.exhaustive
def test_hang_is_the_verdict_though_the_ranks_then_unwind(way, number):
    with hanging(*RUN, "--", *jobs.torchrun(4, HANGING, way, "plain"), reporters=4) as job:
        job.send_signal(number)
        jobs.finish(job, status=None)
    assert "resumed" not in Path("console").read_text()
    assert verdicts() == [("stalled", [2])]


@pytest.mark.exhaustive
def test_rank_that_alone_is_killed_in_its_stall_has_vanished():
    torchrun = jobs.torchrun(4, "--monitor-interval=5", HANGING, "ddp", "plain")
    with hanging(*RUN, "--", *torchrun, reporters=4) as job:
        os.kill(jobs.read("logs/default-2.jsonl")[0]["pid"], signal.SIGKILL)
        jobs.finish(job, status=1)
    assert verdicts() == [("vanished", [2])]


@pytest.mark.exhaustive
def test_hang_is_the_verdict_after_the_launcher_was_told_to_stop_and_after_a_rerun():
    with hanging(*RUN, "--", *jobs.torchrun(4, HANGING, "ddp", "plain"), reporters=4) as job:
        job.terminate()
        jobs.finish(job, status=1)
    shutil.copytree("logs", "elsewhere")
    assert verdicts() == verdicts("elsewhere") == verdicts("logs", "console") == [("stalled", [2])]
    Path("go").touch()
    jobs.run(*RUN, "--", *jobs.torchrun(4, HANGING, "ddp", "plain"))
    assert verdicts() == [("stalled", [2]), ("ok", [])]
