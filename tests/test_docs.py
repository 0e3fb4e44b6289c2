"""Runs the manual's snippets. A new one is run too, or fails here until it is given a reason not to be."""

import math
import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

import jobs
import logs

PAGES = [jobs.ROOT / "README.rst", *sorted((jobs.ROOT / "docs").glob("*.rst"))]
# By a text in the snippet.
NOT_HERE = {
    "- pattern:": "test_own_signs.py reads such a file",
    "python3 -m venv": ".ci/run runs the test command, and test_torchrun.py the example",
    "hydra/job_logging=": "test_survival.py runs it with Hydra",
    "WITH records AS": "test_faults.py runs it",
    "PIVOT": "it has a test of its own below",
    "rankfilter.load(": "it has a test of its own below",
    "JSONEachRow": "the page says that CI doesn't run it",
    "transforms:": "the page says that it was not run",
    "kind: Job": "test_kubernetes.py runs its command",
    " ... train.py": "it needs a cluster's addresses; test_clusters.py fills them in",
}
# What the snippets take for granted.
PRELUDE = """
import logging, types, rankfilter, torch, torch.distributed as dist
log, loss, target = logging.getLogger("job"), 1.0, 1.0
model, evaluate, train = types.SimpleNamespace(module=None), lambda model: 0.5, lambda: None
"""
TRACKERS = "import mlflow, wandb\nfrom torch.utils.tensorboard import SummaryWriter"
ENV = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1, "OMPI_MCA_oob_tcp_if_include": "lo"}
ENV |= {"OMPI_MCA_rmaps_base_oversubscribe": 1, "SLURM_CONF": os.environ.get("TEST_SLURM_CONF")}


def snippets(language):
    found = {}
    for page in PAGES:
        for kind, block in re.findall(r"code:: (\w+)\n\n((?:   .*\n|\n)+)", page.read_text(encoding="utf-8")):
            assert kind in ("python", "sh", "yaml", "sql", "text")
            text = textwrap.dedent(block).strip()
            for snippet in text.splitlines() if kind == "sh" else [text]:
                if kind == language and not any(word in snippet for word in NOT_HERE):
                    found[snippet] = pytest.param(snippet, id=f"{page.stem}-{len(found)}", marks=needs(snippet))
    return list(found.values())


def needs(snippet):
    if "wandb" in snippet:
        return [pytest.mark.torch, pytest.mark.framework, jobs.needs("wandb", "mlflow", "tensorboard")]
    if snippet.startswith(("srun", "mpirun")):  # Never with the machine's own Slurm.
        return [pytest.mark.cluster, pytest.mark.skipif(not ENV["SLURM_CONF"], reason="needs .ci/with-slurm")]
    return [pytest.mark.torch] * ("torchrun" in snippet)


@pytest.mark.torch
@pytest.mark.parametrize("snippet", snippets("python"))
@pytest.mark.exhaustive
def test_python_runs_on_two_ranks(snippet):
    shutil.copy(jobs.EXAMPLE_CONFIG, "logging.yaml")
    join = "dist.init_process_group('gloo'); dist.barrier()" * ("init_process_group" not in snippet)
    in_a_loop = f"for _ in range(1):\n{textwrap.indent(snippet, '    ')}"
    leave = "dist.is_initialized() and dist.destroy_process_group()"
    name = jobs.script(PRELUDE, TRACKERS * ("wandb" in snippet), join, in_a_loop, leave)
    assert "Traceback" not in jobs.run(*jobs.forked(2, name), env={**jobs.TRACKERS_OFFLINE, "HOME": Path.cwd()}).stderr


@pytest.mark.parametrize("snippet", snippets("sh"))
@pytest.mark.slow
def test_command_runs(snippet):
    shutil.copy(jobs.EXAMPLE_CONFIG, "logging.yaml")
    jobs.script("import logging; logging.getLogger('job').info('hello')", name="train.py")
    if "train.py" not in snippet:
        Path("logs").mkdir()
        shutil.copy(jobs.ROOT / "tests/samples/format-1-comms-and-events.jsonl", "logs")
    small = re.sub(r"(-n|-per-node) \d+", r"\1 2", snippet)
    small = small.replace("torchrun", f"torchrun --master-addr 127.0.0.1 --master-port {jobs.free_port()}")
    env = {**ENV, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = jobs.run("sh", "-c", small, env=env)
    assert result.stderr.count("INFO job: hello" if "--format text" in snippet else '"message":"hello"') == (
        "train.py" in snippet
    )
    assert "train.py" in snippet or result.stdout or Path("job.html").exists()


@pytest.mark.parametrize("snippet", snippets("yaml"))
def test_yaml_is_a_config_or_a_part_of_one(snippet):
    config = yaml.safe_load(jobs.EXAMPLE_CONFIG.read_text()) | yaml.safe_load(snippet)
    code = f"import logging, rankfilter; rankfilter.configure({config}); logging.error('hello')"
    if "hydra" in snippet:
        Path("config.yaml").write_text(snippet)
        code = "import hydra, logging\n@hydra.main('.', 'config', None)\ndef main(_): logging.error('hello')\nmain()"
    assert jobs.messages(jobs.python(code).stderr) == ["hello"]


def test_pivot_recipe_gives_each_ranks_latest_loss_at_each_step():
    import duckdb

    for rank in (0, 2, 10):
        file = logs.Rank(rank, size=11).say("loading").say("before a restart", step=1, loss=9.0)
        file.say("done", step=1, loss=rank + 0.5).say("saved", step=1)
        file.say("done", step=2, loss={0: 1, 2: "NaN", 10: "-Infinity"}[rank]).end()
    page = (jobs.ROOT / "docs/aggregators.rst").read_text(encoding="utf-8")
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        table = database.sql(re.search(r"   PIVOT .*?\n\n", page, re.DOTALL)[0])
        assert table.columns == ["step", "rank_00000", "rank_00002", "rank_00010"]
        assert table.fetchall() == [(1, 0.5, 2.5, 10.5), pytest.approx((2, 1.0, math.nan, -math.inf), nan_ok=True)]


@pytest.mark.framework
@jobs.needs("pandas", "matplotlib")
def test_notebook_example_plots_each_ranks_loss():
    logs.job(range(9), ending="KeyError: 3"), logs.job(range(5, 20), at=100)
    page = (jobs.ROOT / "docs/reruns.rst").read_text(encoding="utf-8")
    check = "assert [list(line.get_xydata()[0]) for line in plt.gca().lines] == [[5, 2.5]] * 2"
    jobs.python(re.search(r"code:: python\n\n((?:   .*\n|\n)+)", page)[1], check, env={"MPLCONFIGDIR": Path.cwd()})
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_no_recipe_is_left_out():
    assert snippets("sql") == []
