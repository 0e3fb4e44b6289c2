"""`why`, `status` and `merge` on the consoles of pods that share no disk, as kubectl gives them."""

import datetime
import itertools
import os
import re
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import rankfilter

import jobs
import logs
import pods

FORMATS = ["json", "text"]
LOST_PEER = "raise RuntimeError('Connection closed by peer')"
STEPS = "for step in range(1, 8): logging.info('loss 0.5', extra={'step': step})"
KILLED = "os.kill(os.getpid(), 9)"


@pytest.fixture
def ask():
    """The answers of `why` for each launch, and of `status`. They must not depend on how kubectl was called."""

    def answers_to(text):
        Path("console").write_text(text)
        return [launch.verdict for launch in rankfilter.load("console")], logs.status("console")

    def ask(everyone, **options):
        ways = itertools.product((everyone, everyone[::-1]), (True, False), (True, False))
        answers = [answers_to(pods.kubectl_logs(own, timestamps=t, follow=f, **options)) for own, t, f in ways]
        gists = [
            ([(own["verdict"], own["summary"]) for own in whys], [rank["state"] for rank in status["ranks"]])
            for whys, status in answers
        ]
        assert gists == gists[:1] * len(gists)
        return answers[0]

    return ask


def states(status):
    return {rank["rank"]: rank["state"] for rank in status["ranks"]}


def node_lines(pod):
    return re.findall(r"node \S+ (h[eo]lds? rank[^\"\n]*)", "\n".join(line for _, line in pod.lines))


def wait_for_step_7(pod):
    jobs.wait_for(lambda: pod.has('"step":7') or pod.has("step=7"))


def lone_rank(rank, *code, size=3, format="json", suffix="abcde", **env):
    """A pod that has one rank and no launcher. It is quick, since it needs neither torch nor its peers."""
    env = {"RANK": rank, "WORLD_SIZE": size, "KUBERNETES_SERVICE_HOST": "unused", **env}
    set_up = f"import logging, os, sys, rankfilter; rankfilter.configure(format={format!r})"
    began = datetime.datetime.now(datetime.timezone.utc)
    lines = jobs.python(set_up, *code, env=env, status=None).stderr.splitlines()
    return SimpleNamespace(name=f"train-{rank}-{suffix}", lines=[(began, line) for line in lines])


@pytest.mark.torch
@pytest.mark.slow
class TestUnderTorchrun:
    @pytest.mark.exhaustive
    def test_healthy_job_is_ok_and_each_node_says_two_lines(self, ask):
        with pods.job() as everyone:
            for pod in everyone:
                pod.wait()
        assert list(map(node_lines, everyone)) == [
            ["holds ranks 0-1 of 4 and shows rank 0", "held ranks 0-1 of 4: all ended with status 0"],
            ["holds ranks 2-3 of 4 and shows none", "held ranks 2-3 of 4: all ended with status 0"],
        ]
        [why], status = ask(everyone)
        assert (why["summary"], set(states(status).values())) == ("The job finished normally after step 8.", {"ended"})
        assert ask(everyone, tail=1)[0][0]["verdict"] == "ok"
        [why], status = ask(everyone[:1])
        assert (why["verdict"], status["missing"]) == ("unknown", [2, 3])

        Path("console").write_text(pods.kubectl_logs(everyone))
        merged, _ = logs.command("merge", "console")
        assert all(line in merged for pod in everyone for line in node_lines(pod))
        assert merged.index("holds ranks 2-3") < merged.index("loss 0.5") < merged.index("held ranks 0-1")

        [why] = rankfilter.load(["console", *(pod.name for pod in everyone)])
        assert why.verdict["verdict"] == "ok"
        assert sorted(record["rank"] for record in why.records() if record.get("step") == 3) == [0, 1, 2, 3]

    @pytest.mark.parametrize(
        ("killed", "flags", "env"),
        [(1, [], {}), (0, ["--format=text"], {}), (1, [], {"CONFIGURE": "text"})],
    )
    @pytest.mark.exhaustive
    def test_killed_pod_is_named_and_a_running_one_is_not(self, ask, killed, flags, env):
        with pods.job(*flags, FAULT="endless", **env) as everyone:
            wait_for_step_7(everyone[0])
            [why], status = ask(everyone)
            assert (why["verdict"], why["culprits"], set(states(status).values())) == ("unknown", [], {"running"})
            assert {*status["silent"], *status["behind"]} <= {0}
            everyone[killed].kill()
            (survivor := everyone[1 - killed]).wait()
        ranks = [2 * killed, 2 * killed + 1]
        [why], status = ask(everyone)
        assert why["summary"] == f"Pod train-{killed}-abcde (ranks {ranks[0]}-{ranks[1]}) was lost after step 7."
        assert (why["verdict"], why["culprits"], why["action"]) == ("vanished", ranks, "retry")
        assert status["summary"].startswith(why["summary"])
        assert [states(status)[rank] for rank in ranks] == ["gone", "gone"]
        [why], _ = ask([survivor])
        assert why["summary"].startswith(f"The node of ranks {ranks[0]}-{ranks[1]} was lost")
        if not env:
            assert node_lines(survivor)[1].endswith("its launcher ended with a failure")
        assert ask(everyone, tail=10)[0][0]["culprits"] == ranks

    @pytest.mark.exhaustive
    def test_pod_that_got_sigterm_is_told_from_its_victims(self, ask):
        with pods.job(FAULT="endless") as everyone:
            wait_for_step_7(everyone[0])
            everyone[1].process.terminate()
            for pod in everyone:
                pod.wait()
        [why], _ = ask(everyone)
        assert why["summary"] == "Pod train-1-abcde (ranks 2-3) got SIGTERM from outside after step 7."

    @pytest.mark.exhaustive
    def test_hang_names_the_rank_its_pod_and_the_step(self, ask):
        summary = "Rank 3 on train-1-abcde held the job up after step 7, at train.py:10 in load_batch."
        with pods.job("--format=text", "--stall-after=3", FAULT="hang 3") as everyone:
            jobs.wait_for(lambda: sum(" in all_reduce" in line for pod in everyone for _, line in pod.lines) == 3)
            jobs.wait_for(lambda: everyone[1].has("in load_batch"))
        [why], status = ask(everyone)
        assert (why["summary"], status["different"]) == (summary, [3])
        assert "after step 7. Rank 3 on train-1-abcde differs, at train.py:10" in status["summary"]

    def test_command_of_the_manuals_job_blames_only_the_pod_with_the_bug(self, ask):
        page = (jobs.ROOT / "docs/kubernetes.rst").read_text(encoding="utf-8")
        _, job = yaml.safe_load_all(textwrap.dedent(re.search(r"code:: yaml\n\n((?:   .*\n)+)", page)[1]))
        *shell, command = job["spec"]["template"]["spec"]["containers"][0]["command"]
        here = {"per-node 8": "per-node 2", "train-0.train": "127.0.0.1", "29500": str(jobs.free_port())}
        for there, own in {**here, "/dev/termination-log": "message"}.items():
            command = command.replace(there, own)
        everyone, path = [], f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        with ExitStack() as stack:
            for index in range(2):
                os.mkdir(name := f"train-{index}-abcde")
                jobs.script(pods.PROGRAM, name=f"{name}/train.py")
                Path(name, "message").touch()
                env = {"JOB_COMPLETION_INDEX": index, "FAULT": "raise 3", "PATH": path}
                everyone.append(pods.Pod(name, stack.enter_context(jobs.started(*shell, command, env=env, cwd=name))))
            for pod in everyone:
                pod.wait()
        [fix_status] = job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
        assert [pod.process.returncode for pod in everyone] == [1, fix_status]
        assert "KeyError" in Path("train-1-abcde/message").read_text()
        [why], _ = ask(everyone)
        assert why["summary"] == "Rank 3 on train-1-abcde failed after step 7: KeyError: 'shard 7'"

    @pytest.mark.exhaustive
    def test_error_in_a_quiet_pod_is_blamed_and_no_other_rank_is_if_the_logs_are_cut(self, ask):
        with pods.job("--format=text", FAULT="raise 3") as everyone:
            for pod in everyone:
                pod.wait()
        [why], status = ask(everyone)
        assert why["summary"] == "Rank 3 on train-1-abcde failed after step 7: KeyError: 'shard 7'"
        assert status["summary"].startswith(why["summary"])
        [why], _ = ask(everyone, tail=10)
        assert why["culprits"] in ([], [3]) and why["summary"].endswith("KeyError: 'shard 7'")
        [why], _ = ask(everyone, tail=4)
        assert (why["culprits"], "--tail=-1" in why["advice"]) == ([], True)


@pytest.mark.parametrize("format", FORMATS)
def test_two_lost_pods_are_both_named_though_one_had_survived_an_error(ask, format):
    survived = "try: 1 / 0\nexcept ZeroDivisionError: logging.exception('bad sample')"
    lost = [lone_rank(1, survived, KILLED, format=format), lone_rank(2, KILLED, format=format)]
    [why], _ = ask([lone_rank(0, STEPS, LOST_PEER, format=format), *lost])
    assert why["summary"] == "Pod train-1-abcde (rank 1) and pod train-2-abcde (rank 2) were lost after step 7."


def test_pod_for_which_the_others_only_waited_may_be_there_still(ask):
    timeout = "raise RuntimeError('Timed out waiting 3000ms for recv operation')"
    [why], _ = ask([lone_rank(0, STEPS, timeout, size=2), lone_rank(1, KILLED, size=2)])
    assert (why["verdict"], why["summary"]) == ("stalled", "Pod train-1-abcde (rank 1) hung or was lost after step 7.")


def test_pod_that_has_not_yet_noticed_anothers_exit_is_not_lost(ask):
    [why], _ = ask([lone_rank(0, STEPS, LOST_PEER), lone_rank(1, "sys.exit(3)"), lone_rank(2, KILLED)])
    assert why["summary"] == "Rank 1 on train-1-abcde exited with status 3 after step 7."


def test_one_pods_log_alone_does_not_make_all_the_others_lost(ask):
    [why], _ = ask([lone_rank(0, STEPS, LOST_PEER)])
    assert (why["verdict"], why["culprits"]) == ("unknown", [])


@pytest.mark.parametrize("format", FORMATS)
def test_restarted_job_is_two_launches_though_its_pods_have_the_same_pids(ask, format):
    def launch(suffix, *codes):
        everyone = [lone_rank(rank, STEPS, code, format=format, suffix=suffix) for rank, code in enumerate(codes)]
        for pod in everyone:
            pod.lines = [(time, re.sub(r'"pid":\d+', '"pid":7', line)) for time, line in pod.lines]
        return everyone

    old, new = launch("zzzzz", LOST_PEER, KILLED, LOST_PEER), launch("aaaaa", "", "", "")
    whys, status = ask(sorted([*old, *new], key=lambda pod: pod.name))
    assert [why["summary"] for why in whys] == [
        "Pod train-1-zzzzz (rank 1) was lost after step 7.",
        "The job finished normally after step 7.",
    ]
    assert {rank["node"] for rank in status["ranks"]} == {pod.name for pod in new}
    whys, _ = ask([old[0], old[2], *new])
    assert [(why["verdict"], why["culprits"]) for why in whys] == [("vanished", [1]), ("ok", [])]


@pytest.mark.parametrize("format", FORMATS)
def test_quiet_rank_that_once_spoke_is_neither_silent_nor_behind(ask, format):
    once = "for step in range(4): logging.info('resumed', extra={'step': step, 'all_ranks': True})"
    everyone = [lone_rank(1, once, KILLED, format=format), lone_rank(2, KILLED, format=format)]
    everyone[0].lines = [
        (time.replace(year=2024), re.sub(r"20\d\d-", "2024-", text)) for time, text in everyone[0].lines
    ]
    everyone.append(lone_rank(0, STEPS.replace("1, 8", "500, 508"), KILLED, format=format))
    _, status = ask(everyone)
    assert states(status) == dict.fromkeys(range(3), "running")
    assert {*status["silent"], *status["behind"]} <= {0}


def test_long_log_that_ends_in_half_a_line_hides_nothing_of_the_next_pod():
    first = pods.kubectl_logs([lone_rank(0, STEPS, KILLED)]) + "[pod/train-0-abcde/train] downloading"
    chatty = lone_rank(1, LOST_PEER)
    chatty.lines[1:1] = [(chatty.lines[0][0], "a print " * 200)] * 11_000
    unreachable = "error: dial tcp 10.0.0.2:10250: connect: no route to host\n"
    Path("console").write_text(first + pods.kubectl_logs([lone_rank(2, LOST_PEER), chatty]) + unreachable)
    shown, _ = logs.command("status", "console", status=1)
    assert shown.startswith("Pod train-0-abcde (rank 0) was lost after step 7.\nRanks 1-2 failed.")


def test_first_ranks_alone_do_not_vouch_for_the_others(ask):
    everyone = [lone_rank(rank, STEPS, size=4, LOCAL_RANK=0, LOCAL_WORLD_SIZE=2) for rank in (0, 2)]
    assert ask(everyone)[0][0]["summary"] == "The job seems to have finished normally after step 7."
    everyone[1].lines += lone_rank(3, "raise KeyError(3)", size=4, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2).lines
    assert ask(everyone)[0][0]["culprits"] == [3]


TORCH = {"RANK": 2, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}
SLURM = {"SLURM_PROCID": 1, "SLURM_LOCALID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_ID": 0}
MPI = {f"OMPI_COMM_WORLD_{name}": n for name, n in {"RANK": 1, "LOCAL_RANK": 0, "SIZE": 4, "LOCAL_SIZE": 2}.items()}
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "unused"}


@pytest.mark.parametrize(
    ("env", "held"),
    [
        (TORCH, "ranks 2-3 of 4"),
        ({**SLURM, "SLURM_GTIDS": "1,3"}, "ranks 1,3 of 4"),
        ({**SLURM, "SLURM_STEP_NUM_NODES": 2}, "rank 1 and perhaps more of 4"),
        (MPI, "rank 1 and 1 more of 4"),
        ({"RANK": 1, "WORLD_SIZE": 2, **KUBERNETES}, "rank 1 of 2"),
        ({"RANK": 1, "WORLD_SIZE": 2}, None),
        ({"RANK": 0, "WORLD_SIZE": 1, **KUBERNETES}, None),
        ({**TORCH, "RANK": 3, "LOCAL_RANK": 1}, None),
        ({**TORCH, "RANK": 0, "WORLD_SIZE": 2, **KUBERNETES}, None),
        ({**SLURM, "SLURM_PROCID": 0, "SLURM_GTIDS": "0,1,2,3", "SLURM_STEP_NUM_NODES": 1}, None),
    ],
)
def test_only_the_first_rank_of_one_among_several_nodes_speaks_and_only_once(env, held):
    program = """
        import os, subprocess, sys, rankfilter
        rankfilter.configure(level="ERROR")
        subprocess.run([sys.executable, "-c", "import rankfilter; rankfilter.configure()"])
        if os.fork() == 0:
            sys.exit(rankfilter.configure())
        os.wait()
        sys.exit(3)
    """
    said = [text.split(" ", 2)[2] for text in jobs.messages(jobs.under_run(program, env=env, status=3).stderr)]
    rank = held and re.search(r"\d+", held)[0]
    assert said == ([f"holds {held} and shows none", f"held {held}: rank {rank} ended with status 3"] if held else [])
