import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import jobs

pytestmark = pytest.mark.torch

START = """
    import ctypes, datetime, json, logging, os, signal, sys, threading, time, torch, torch.distributed as dist
    from rankfilter import RankFilter, run_once
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def outcome(function, **options):
        try:
            return run_once(function, **options)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def collective_works():
        dist.all_reduce(total := torch.ones(1))
        return total.item() == dist.get_world_size()

    def report(**facts):
        with open(f"rank{rank}.json", "w") as file:
            json.dump(facts, file)
"""


def reports(ranks):
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in ranks]


def without_a_launcher(code, statuses):
    """Rank 0 hosts the Store, and nobody ends the others when one dies."""
    name = jobs.script(START, code)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port(), "WORLD_SIZE": len(statuses)}
    with ExitStack() as stack:
        ranks = [jobs.started(sys.executable, name, env={**env, "RANK": rank}) for rank in range(len(statuses))]
        processes = list(map(stack.enter_context, ranks))
        return [jobs.finish(process, status, timeout=90) for process, status in zip(processes, statuses, strict=True)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One job of three ranks that meets each case in turn, and so also shows that none harms the next."""
    code = """
        from rankfilter.primary import waiting
        waiting.FIRST_LINE = 1
        logging.basicConfig(level="INFO", filename=f"rank{rank}.log")
        logging.root.addFilter(RankFilter())
        store = dist.distributed_c10d._get_default_store()

        def impatiently(function):
            dist.barrier()
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
            found = [run_once(function), collective_works()]
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=300))
            return found

        def broken():
            raise KeyError("no such checkpoint")

        def hold_the_gil():
            ctypes.PyDLL(None).sleep(5)
            return "slow"

        class OnlyHere:
            def __reduce__(self):
                return int, ("not a number",)

        facts = {
            "first": [outcome(lambda: rank, rank=wanted) for wanted in (0, 1, "last", 3)],
            "slow": impatiently(hold_the_gil),
            "large": (lambda data: [len(data), hash(tuple(data[::999]))])(run_once(lambda: os.urandom(20 << 20))),
            "tensor": run_once(lambda: torch.arange(3) + rank).tolist(),
            "nested": run_once(lambda: run_once(lambda: rank + 5), rank=1),
            "raises": outcome(broken),
            "unpicklable": outcome(threading.Lock),
            "unloadable": outcome(OnlyHere) if rank else bool(run_once(OnlyHere)),
            "timeout": outcome(lambda: time.sleep(3), timeout=0.5),
            "late": [
                dist.barrier() or time.sleep(2 * (rank == 1)),
                outcome(lambda: "A", per="node", timeout=1),
                run_once(lambda: "B", per="node"),
                run_once(lambda: "C", per="node"),
            ],
        }
        dist.barrier()
        before = store.num_keys()
        facts["many"] = sum(run_once(lambda: 1) for _ in range(500))
        dist.barrier()
        facts["new keys"] = store.num_keys() - before
        dist.barrier()
        report(**facts)
        time.sleep(rank)  # Rank 0 is done first, and hosts the Store.
        assert run_once(lambda: "last line") == "last line"
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("job"))
        patch.setenv("PYTHONPATH", jobs.quick_torch()["PYTHONPATH"])
        without_a_launcher(code, [0, 0, 0])
        found = reports(range(3))
        return {"log": Path("rank1.log").read_text(), **{name: [one[name] for one in found] for name in found[0]}}


@pytest.mark.xdist_group("one job")
class TestOneJob:
    def test_all_get_the_chosen_primarys_result(self, job):
        assert job["first"] == [[0, 1, 2, "ValueError: rank: there is no rank 3 in a job of 3"]] * 3
        assert (job["tensor"], job["nested"]) == ([[0, 1, 2]] * 3, [6] * 3)

    def test_function_may_outlast_the_groups_timeout_and_hold_the_gil(self, job):
        assert job["slow"] == [["slow", True]] * 3

    def test_long_wait_is_logged_now_and_then(self, job):
        assert 2 <= job["log"].count("still waiting for the primary, rank 0, in run_once") <= 8

    def test_result_may_be_over_8_mib(self, job):
        assert job["large"] == [[20 << 20, job["large"][0][1]]] * 3

    def test_primary_reraises_and_the_others_get_its_traceback(self, job):
        primary, *others = job["raises"]
        assert primary == "KeyError: 'no such checkpoint'"
        for text in others:
            assert text.startswith("PrimaryFailed: the primary, rank 0, raised:\nTraceback")
            assert "in broken" in text and text.endswith(primary)

    def test_result_that_cannot_travel_is_an_error(self, job):
        assert job["unpicklable"][0].startswith("TypeError: cannot pickle")
        assert job["unpicklable"][2].startswith("PrimaryFailed: the primary, rank 0, cannot pickle its result")
        assert job["unloadable"][2].startswith("PrimaryFailed: the result of the primary, rank 0, cannot be unpickled")

    def test_timeout_ends_the_wait(self, job):
        timed_out = "TimedOut: run_once timed out after 0.5 s: the primary, rank 0, gave no result in that time"
        assert job["timeout"] == [None, timed_out, timed_out]

    def test_timeout_in_the_first_call_does_not_shift_the_later_ones(self, job):
        assert [found[1].startswith("TimedOut") for found in job["late"]] == [True] * 3
        assert [found[2:] for found in job["late"]] == [["B", "C"]] * 3

    def test_keys_do_not_pile_up(self, job):
        assert job["many"] == [500] * 3
        assert max(job["new keys"]) <= 0


@pytest.mark.parametrize(("victim", "complaint"), [(0, "lost the group's Store"), (2, "rank 2, died or exited")])
@pytest.mark.exhaustive
def test_killed_primary_is_noticed_though_its_forked_child_lives_on(victim, complaint):
    code = f"""
        def die():
            if rank and not os.fork():
                os.closerange(0, 3), time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL)
        report(error=outcome(die, rank={victim}))
        os._exit(0)
    """
    without_a_launcher(code, [-9 if rank == victim else 0 for rank in range(3)])
    for report in reports({0, 1, 2} - {victim}):
        assert report["error"].startswith(("PrimaryFailed: ", "StoreLost: ")) and complaint in report["error"]


@pytest.mark.exhaustive
def test_timeout_holds_when_the_stores_host_freezes():
    code = """
        pid = run_once(os.getpid)
        report(error=outcome(lambda: os.kill(pid, signal.SIGSTOP), timeout=1))
        os.kill(pid, signal.SIGKILL), os._exit(0)
    """
    without_a_launcher(code, [-9, 0])
    assert "the Store's host, usually rank 0, does not answer" in reports([1])[0]["error"]


@pytest.mark.exhaustive
def test_killed_waiter_does_not_hold_the_primary_and_a_forked_child_is_refused():
    code = """
        run_once(int)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if not (child := os.fork()):
            print(outcome(int), flush=True), os._exit(0)
        os.waitpid(child, 0)
        report(result=run_once(lambda: "done"))
        os._exit(0)
    """
    primary, _ = without_a_launcher(code, [0, -9])
    assert reports([0]) == [{"result": "done"}]
    assert "without 1 of its ranks" in primary.stderr and "this is a rank's forked child" in primary.stdout


@pytest.mark.exhaustive
def test_each_node_and_role_has_its_primary():
    code = """
        role = os.environ["ROLE_NAME"]
        report(
            node=run_once(lambda: rank, per="node"),
            last=run_once(lambda: rank, per="node", rank=-1),
            role=run_once(lambda: rank, per="role") if role == "trainer" else None,  # The other role never calls.
            too_high=outcome(int, per="node", rank=2),
        )
    """
    jobs.two_agents(["--role=producer"], ["--role=trainer"], program=jobs.script(START, code))
    error = "ValueError: rank: there is no rank 2 in a node of 2"
    assert [list(report.values()) for report in reports(range(4))] == [[0, 1, None, error]] * 2 + [[2, 3, 2, error]] * 2


@pytest.mark.exhaustive
def test_after_a_restart_on_two_nodes_no_rank_reads_the_last_launchs_answer():
    code = """
        launch = sum(name.startswith(f"started-{rank}-") for name in os.listdir())
        open(f"started-{rank}-{launch}", "w").close()
        time.sleep(launch if rank == 0 else 0)  # The others come first, and find the old keys.
        answers = [run_once(lambda: launch)]
        if launch == 0 and rank == 1:  # It never takes the second answer, which so stays in the Store.
            time.sleep(1), os._exit(1)
        answers.append(run_once(lambda: launch))
        time.sleep(600 if launch == 0 else 0)
        report(answers=answers, count=os.environ["TORCHELASTIC_RESTART_COUNT"])
    """
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{jobs.free_port()}", "--local-addr=127.0.0.1"]
    options = [*rendezvous, "--rdzv-id=j", "--max-restarts=3", "--monitor-interval=0.1"]
    lazy = "import os; os.environ['TORCH_GLOO_LAZY_INIT'] = '1'"  # Or gloo may hang on stale keys of its own.
    jobs.two_agents(options, options, program=jobs.script(lazy, START, code), ranks=1)
    found = reports(range(2))
    assert [report["answers"] for report in found] == [[1, 1]] * 2
    assert found[0]["count"] != found[1]["count"]


def test_example_evaluates_on_rank_0_and_all_stop_together():
    result = jobs.run(*jobs.forked(3, jobs.ROOT / "examples/evaluate.py"))
    said = [jobs.messages(jobs.read(f"logs/default-{rank}.jsonl")) for rank in range(3)]
    assert said == [jobs.messages(result.stderr)] * 3
    final = json.loads(Path("out/final.json").read_text())
    assert said[0][-1] == f"stopped after {final['epochs']} epochs" and final["epochs"] < 20
    rows = [line.split(",") for line in Path("out/metrics.csv").read_text().splitlines()]
    assert [int(step) for step, name, _ in rows if name == "train"] == list(range(1, final["epochs"] + 1))
    assert [int(step) for step, name, _ in rows if name == "eval"] == list(range(3, final["epochs"] + 1, 3))
    assert rows[-1][1:] == ["final", str(final["loss"])]


@pytest.mark.torch
def test_group_without_a_real_store_gets_a_clear_error():
    """With backend="mpi", which torch's wheels lack, the group has such a placeholder."""
    code = """
        import rankfilter, torch.distributed as dist, torch.testing._internal.distributed.fake_pg
        dist.init_process_group("fake", store=dist.Store(), rank=0, world_size=2)
        rankfilter.run_once(print)
    """
    assert "RuntimeError: run_once: this process group has no Store" in jobs.python(code, status=1).stderr
