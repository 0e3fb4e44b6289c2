"""Real Ray. It asks the clouds' metadata addresses as it starts, so it runs in a network of loopback alone."""

import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import jobs
from logs import launches, merged, status


def can_make_a_network():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


pytestmark = [
    pytest.mark.framework,
    pytest.mark.xdist_group("ray"),
    jobs.needs("ray"),
    pytest.mark.skipif(not can_make_a_network(), reason="Ray needs a network namespace, which takes root on Linux"),
]

ON_LOOPBACK = ["unshare", "--net", "--", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
RUN = [*jobs.RANKFILTER, "run", "--"]
PROGRAM = [sys.executable, jobs.ROOT / "tests/programs/on_ray.py"]


def offline(home):
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}


@pytest.fixture(scope="module")
def cluster():
    """Gives a function that runs a command beside a cluster, as from srun, that knows nothing of rankfilter."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # The paths of Ray's sockets must be short.
        env = offline(home)
        of_slurm = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_ID": 0, "PYTHONUNBUFFERED": 1}
        code = "import ray, time; print('at', ray.init(num_cpus=3)['gcs_address']); time.sleep(3600)"
        start = [sys.executable, "-c", code]
        with (
            open(f"{home}/output", "wb") as output,
            jobs.started(*ON_LOOPBACK, *start, env=env | of_slurm, stdout=output, stderr=output, cwd=home) as head,
        ):
            try:
                address = jobs.wait_for(lambda: re.search(r"^at (\S+)\n", Path(output.name).read_text(), re.MULTILINE))
                inside = ["nsenter", f"--net=/proc/{head.pid}/ns/net"]
                env["RAY_ADDRESS"] = address[1]
                yield lambda *command, **options: jobs.run(*inside, *command, env=env, timeout=300, **options)
            finally:
                for process in psutil.Process(head.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()


def shown(result):
    """The workers' records on the driver's console."""
    lines = re.findall(r'pid=\d+\)\S* (\{"timestamp".*)', result.stdout + result.stderr)
    return [
        (line["role"], line["rank"], line["message"]) for line in map(jobs.strict, lines) if line["logger"] == "job"
    ]


def ranks_files():
    return [name for name in jobs.rank_files() if "unknown" not in name]


def blamed(launch):
    return [(own["role"], own["rank"]) for own in launch["blamed"]]


def wait_until_the_actors_are_gone():
    pids = {line["pid"] for name in ranks_files() for line in jobs.read(f"logs/{name}")}
    jobs.wait_for(lambda: not any(map(psutil.pid_exists, pids)))


@pytest.mark.parametrize("case", ["healthy", "hook"])
def test_healthy_job_is_one_launch_that_is_ok_and_every_error_gets_through(cluster, case):
    result = cluster(*RUN * (case == "healthy"), *PROGRAM, case)
    assert case == "hook" or "('kept', 'yes')" in result.stdout
    steps = [(role, 0, f"step {step} done") for role in ("Critic", "Policy") for step in range(3)]
    errors = [
        ("Critic", 0, "disk gone"),
        ("Critic", 1, "disk busy"),
        ("Policy", 0, "disk full"),
        ("Policy", 1, "disk slow"),
    ]
    assert sorted(shown(result)) == sorted(steps + errors)
    assert ranks_files() == [f"{role}-{rank}.jsonl" for role in ("Critic", "Policy") for rank in range(2)]
    assert [jobs.read(f"logs/Policy-{rank}.jsonl")[0]["local_rank"] for rank in range(2)] == [0, None]
    wait_until_the_actors_are_gone()
    Path("console").write_text(result.stderr)
    for paths in (["logs"], ["logs", "console"]):
        assert [(launch["verdict"], launch["world_size"]) for launch in launches(*paths)] == [("ok", 4)]
        said = [(event["role"], event["ranks"]) for event in merged(*paths) if event["message"] == "step 2 done"]
        assert sorted(said) == [("Critic", [0, 1]), ("Policy", [0, 1])]
    assert {row["state"] for row in status()["ranks"]} == {"ended"}


def test_failures_are_blamed_on_the_right_role_and_each_job_is_a_launch(cluster):
    for case in ("raises", "killed", "driver raises", "caught"):
        rotation = ["--max-bytes=1k", "--backup-count=1"] * (case == "killed")  # The driver's first part is deleted.
        cluster(
            *RUN[:-1],
            *rotation,
            "--log-dir=logs/" + "rotated" * bool(rotation),
            "--",
            *PROGRAM,
            case,
            status=int(case != "caught"),
        )
    found = launches()
    assert [(launch["verdict"], blamed(launch)) for launch in found] == [
        *(("error", [("Critic", 1)]), ("vanished", [("Critic", 1)]), ("error", []), ("ok", []))
    ]
    assert (found[0]["error"], found[2]["error"]) == ("ValueError: bad batch", "KeyError: 'no such run'")
    assert found[0]["summary"].startswith("Rank 1 of Critic") and found[2]["summary"].startswith("The driver")
    assert [line["exc_message"] for line in jobs.read("logs/Critic-1.jsonl") if "exc_info" in line] == ["bad batch"] * 2


def test_verls_groups_have_their_own_files_also_in_a_submitted_job(cluster):
    flags = ["run", "--log-dir", Path("logs").absolute(), "--"]
    submit = [*RAY, "job", "submit", "--address=http://127.0.0.1:8265", "--"]
    cluster(*submit, *jobs.RANKFILTER, *flags, *PROGRAM, "verl")
    assert ranks_files() == [f"{role}-{rank}.jsonl" for role in ("actor_rollout", "critic") for rank in range(2)]
    assert jobs.read("logs/critic-1.jsonl")[0]["local_rank"] == 1
    assert [launch["verdict"] for launch in launches()] == ["ok"]


@pytest.mark.torch
def test_ray_train_shows_lines_once_and_its_failure_is_named(cluster):
    result = cluster(*RUN, *PROGRAM, "train", status=1)
    lines = [line for line in (result.stdout + result.stderr).splitlines() if '"backlog"' not in line]
    assert sum("step 1 done" in line for line in lines) == 1 and ("default", 0, "step 1 done") in shown(result)
    assert [line["exc_type"] for line in jobs.read("logs/default-1.jsonl") if "exc_type" in line] == ["ValueError"]
    [launch] = launches()
    assert (launch["verdict"], launch["culprits"], launch["error"]) == ("error", [1], "ValueError: bad batch")


def test_example_starts_its_own_cluster_whose_daemons_get_no_files():
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        example = [sys.executable, jobs.ROOT / "examples/ray_roles.py", "--fail"]
        jobs.run(*ON_LOOPBACK, *RUN, *example, env=offline(home), status=1, timeout=300)
    assert (len(jobs.rank_files()), len(ranks_files())) == (5, 4)
    assert list(map(blamed, launches())) == [[("Rollout", 1)]]
