import asyncio
import copy
import os
import pickle
import weakref
from pathlib import Path

import numpy
import pytest

from rankfilter import tracker

import jobs


@pytest.fixture
def run(quiet):
    return tracker(pytest.fail)


def test_ordinary_tracker_code_runs_and_nothing_is_kept(run):
    async def later():
        async with run.session() as session:
            await session.flush()

    thing = set()
    alive = weakref.ref(thing)
    with run as inner:
        inner.log({"loss": thing}, self=1).wait()
        run.config.update(thing)
        run.summary["best"] = run.name = thing
        del run.summary["best"], run.name
    asyncio.run(later())
    run.close()
    del thing
    assert alive() is None
    assert not run and not run.info.run_id and not run.summary["best"]
    assert (list(run.history), dict(run.config), "a" in run.config) == ([], {}, False)
    assert f"{run.url:>5}" == str(copy.deepcopy(pickle.loads(pickle.dumps(run)))) == "<no tracker on this rank>"


def test_it_swallows_neither_an_exception_nor_a_function_that_it_decorates(run):
    with pytest.raises(KeyError), run:
        raise KeyError
    assert run.trace(lambda: 1)() == run.trace(name="x")(lambda: 1)() == run.trace("1".count, name="x")("1") == 1


def test_spawned_worker_that_imports_the_script_builds_no_second_tracker():
    code = """
        import multiprocessing, rankfilter
        rankfilter.tracker(lambda: print("built"))
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process().start()
    """
    assert jobs.python(code, env={"RANK": 0, "WORLD_SIZE": 2}).stdout == "built\n"


@pytest.mark.parametrize(
    "use",
    [
        *(int, float, round, abs, range, len, "{:.3f}".format),
        os.path.exists,  # It tries for a file descriptor first.
        *(lambda x: x * 2, lambda x: 1 - x, lambda x: x / "ckpt", lambda x: x < 1, lambda x: numpy.float32(2) * x),
    ],
)
def test_use_as_a_number_gets_a_clear_error(run, use):
    with pytest.raises(TypeError, match="can't be used as a number or a path"):
        use(run.config.lr)


@pytest.mark.parametrize("use", [open, Path, os.makedirs, lambda x: os.path.join("out", x), lambda x: Path("out") / x])
def test_use_as_a_path_gets_a_clear_error_that_no_library_replaces(run, use):
    with pytest.raises(RuntimeError, match="can't be used as a number or a path"):
        use(run.dir)


@pytest.mark.torch
@pytest.mark.framework
@jobs.needs("wandb", "mlflow", "tensorboard")
def test_three_ranks_make_one_run_in_each_real_tracker():
    code = """
        import mlflow, rankfilter, wandb
        from torch.utils.tensorboard import SummaryWriter

        flow = rankfilter.tracker(lambda: mlflow)
        writer = rankfilter.tracker(lambda: SummaryWriter("board"))
        with rankfilter.tracker(lambda: wandb.init(project="p")) as run, flow.start_run():
            run.config.update({"lr": 0.1})
            for step in range(5):
                run.log({"loss": step / 2}, step=step)
                flow.log_metric("loss", step / 2, step=step)
                writer.add_scalar("loss", step / 2, step)
            run.summary["best"] = 0
        writer.close()
    """
    read_back = """
        import glob, json, struct, mlflow
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from wandb.proto.wandb_internal_pb2 import Record

        def wandb_records(path):
            data = open(path, "rb").read()[7:]  # A header, then LevelDB's log format; this file has one block.
            while data:
                size = struct.unpack("<IHB", data[:7])[1]
                yield Record.FromString(data[7 : 7 + size])
                data = data[7 + size :]

        [events], [offline] = glob.glob("board/*"), glob.glob("wandb/offline-run-*/*.wandb")
        [run] = (client := mlflow.MlflowClient()).search_runs(["0"])
        print(json.dumps([
            [event.step for event in EventAccumulator(events).Reload().Scalars("loss")],
            sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss")),
            [record.history.step.num for record in wandb_records(offline) if record.HasField("history")],
        ]))
    """
    env = {
        **jobs.TRACKERS_OFFLINE,
        "HOME": Path.cwd(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (Path.cwd() / "mlruns").as_uri(),
    }
    jobs.run(*jobs.forked(3, jobs.script(code)), env=env)
    assert jobs.strict(jobs.python(read_back, env=env).stdout) == [[0, 1, 2, 3, 4]] * 3


@pytest.mark.torch
@pytest.mark.exhaustive
def test_example_with_two_roles_has_one_tracker_and_every_producers_console():
    console = jobs.two_agents(["--role=producer"], ["--role=trainer"], program=jobs.ROOT / "examples/roles.py")
    speakers = [line.partition("[")[2].partition("]")[0] for line in console.splitlines() if "samples" in line]
    assert sorted(speakers) == ["producer 0"] * 2 + ["producer 1"] * 2 + ["trainer 2"] * 2
    assert os.listdir("out") == ["metrics-of-rank-2.csv"]
    assert Path("out/metrics-of-rank-2.csv").read_text() == "0,samples,32\n1,samples,32\n"
