"""Jobs that run at once in one folder lose and mix nothing, and a job alone keeps the usual names."""

import os
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import rankfilter
from rankfilter.process import mounts

import jobs

USUAL, LOCK = "default-0.jsonl", Path("logs/.default-0.jsonl.default-0.lock")
RANK_0 = {"RANK": 0, "WORLD_SIZE": 2}
HOST = socket.gethostname()
# A job goes on each time that the test makes a file, and names itself in each record.
JOB = """
    import errno, fcntl, logging, multiprocessing, os, subprocess, sys, time
    import rankfilter
    from rankfilter.process import mounts

    name = os.environ["JOB"]
    if node := os.environ.get("NODE"):
        uname = os.uname()
        os.uname = lambda: os.uname_result((uname[0], node, *uname[2:]))
    def fail(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")
    locks = os.environ.get("LOCKS")
    fcntl.flock = {"fail": fail, "are silent": lambda *_: time.sleep(600)}.get(locks, fcntl.flock)
    if locks in ("are local", "are silent"):
        mounts._TABLE = f"mounts-{os.getpid()}"
        with open(mounts._TABLE, "w") as table:
            table.write(f"1 0 0:1 / / rw - nfs server:/ rw,{'nolock' if locks == 'are local' else 'hard'}")

    def reach(point):
        open(f"{name}-at-{point}", "w").close()
        while not os.path.exists(point):
            time.sleep(0.0005)

    def say(times=1):
        for _ in range(times):
            logging.info(name)
"""
SET_UP = "rankfilter.configure(log_dir='logs')"
LOCKS = ["work", "fail", "are local"]


@contextmanager
def running(name, *code, until="end", command=(), **env):
    script = jobs.script(JOB, *(code or (SET_UP, "say(), reach('end'), say()")), name=f"{name}.py")
    with jobs.started(*command, sys.executable, script, env={**RANK_0, "JOB": name, **env}) as process:
        jobs.wait_for(lambda: not until or Path(f"{name}-at-{until}").exists() or process.poll() is not None)
        yield process


def alone(name, *code, **env):
    with running(name, *(code or (SET_UP, "say()")), until=None, **env) as process:
        jobs.finish(process)
    return process.pid


def end(*processes):
    Path("end").touch()
    for process in processes:
        assert "rankfilter:" not in jobs.finish(process).stderr


def contents():
    """Each file's messages, with those of its rotated parts."""
    parts = {name: sorted(Path("logs").glob(f"{name}*")) for name in jobs.rank_files()}
    return {name: [text for path in paths for text in jobs.messages(jobs.read(path))] for name, paths in parts.items()}


def aside(pid, node=HOST):
    return f"default-0.{node}-{pid}.jsonl"


def notes(name):
    return [note for note in jobs.read(f"logs/{name}", notes=True) if "lifecycle" in note]


@pytest.mark.parametrize("locks", [*LOCKS, "are silent"])
def test_second_job_gets_a_file_of_its_own_and_a_later_one_the_usual_name(locks):
    with running("a", LOCKS=locks) as a:
        assert LOCK.read_text().split() == [HOST, str(a.pid)]
        b = alone("b", LOCKS=locks, NODE="gpu-07")
        end(a)
    alone("c", LOCKS=locks, NODE="gpu-08")
    assert contents() == {USUAL: ["a", "a", "c"], aside(b, "gpu-07"): ["b"]}
    assert sorted(os.listdir("logs")) == jobs.rank_files()
    assert [note.get("dump_file") for note in notes(aside(b, "gpu-07"))] == [
        f"default-0.gpu-07-{b}.flight-recorder-rank0",
        None,
    ]
    assert not any("dump_file" in note for note in notes(USUAL))


@pytest.mark.parametrize("locks", LOCKS)
@pytest.mark.slow
def test_jobs_that_start_at_the_same_moment_never_share_a_file(locks):
    code = """
        for turn in range(40):
            reach(f"start-{turn}")
            rankfilter.configure(log_dir=f"logs/{turn}")
            say(5), reach(f"stop-{turn}")
    """
    with ExitStack() as stack:
        all_three = [stack.enter_context(running(name, code, until=None, LOCKS=locks, RANK=1)) for name in "abc"]
        for point in (f"{which}-{turn}" for turn in range(40) for which in ("start", "stop")):
            jobs.wait_for(lambda point=point: len(list(Path().glob(f"?-at-{point}"))) == 3, every=0.005)
            Path(point).touch()
        end(*all_three)
    for folder in Path("logs").iterdir():
        assert (folder / "default-1.jsonl").exists()
        assert sorted(jobs.messages(jobs.read(path)) for path in folder.iterdir()) == [[name] * 5 for name in "abc"]


FAMILY = """
    if __name__ == "__main__":
        say(20)
        if not sys.argv[1:]:
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=say, args=[20])
                child.start(), child.join()
            subprocess.run([sys.executable, __file__, "child"])
            subprocess.run([sys.executable, __file__, "helper"], capture_output=True)
            print(name), reach("end")
"""


@pytest.mark.parametrize("flags", [[], ["--max-bytes=3k"], ["--stdio"]], ids=["plain", "rotated", "stdio"])
@pytest.mark.slow
@pytest.mark.exhaustive
def test_children_write_to_the_file_of_their_rank(flags):
    run = [*jobs.RANKFILTER, "run", *flags, "--"]
    with running("a", FAMILY, command=run) as a, running("b", FAMILY, command=run) as b:
        end(a, b)
    found = contents()
    assert {name: set(texts) for name, texts in found.items()} == {USUAL: {"a"}, aside(b.pid): {"b"}}
    assert len(found[USUAL]) == len(found[aside(b.pid)]) >= 100 + ("--stdio" in flags)


def test_stacks_and_torchs_dump_follow_the_name():
    code = "print(os.environ['TORCH_FR_DUMP_TEMP_FILE'], flush=True), os.abort()"
    with running("a"), running("b", code, until=None, command=[*jobs.RANKFILTER, "run", "--"]) as b:
        prefix = jobs.finish(b, status=-signal.SIGABRT).stdout.strip()
    assert f"{prefix}0" == os.path.abspath(f"logs/{notes(aside(b.pid))[0]['dump_file']}")
    assert "Aborted" in Path("logs", aside(b.pid)).with_suffix(".stacks").read_text()


@pytest.mark.parametrize("locks", LOCKS)
@pytest.mark.parametrize("node", ["", "gpu-07"], ids=["same node", "other node"])
def test_rerun_after_a_kill_has_the_usual_name_though_a_worker_lives_on(locks, node):
    with running("a", SET_UP, "os.fork() or time.sleep(600)", "reach('end')", LOCKS=locks) as a:
        a.kill(), a.wait()
        b = alone("b", LOCKS=locks, NODE=node)
    is_known_to_be_dead = locks == "work" or not node
    assert contents() == ({USUAL: ["b"]} if is_known_to_be_dead else {USUAL: [], aside(b, node): ["b"]})


def test_job_whose_folder_was_deleted_claims_its_file_again():
    with running("a", SET_UP, "reach('deleted'), say(), reach('end')", until="deleted") as a:
        shutil.rmtree("logs")
        Path("deleted").touch()
        jobs.wait_for(Path("a-at-end").exists)
        b = alone("b")
        end(a)
    assert contents() == {USUAL: ["a"], aside(b): ["b"]}


def test_job_whose_folder_was_deleted_and_taken_steps_aside_with_its_children():
    code = "child = os.fork()\nreach('end'), say()\nos.wait() if child else os._exit(0)"
    with running("a", SET_UP, code) as a:
        shutil.rmtree("logs")
        with running("b", SET_UP, "say(), reach('last')", until="last") as b:
            end(a)
            Path("last").touch()
            end(b)
    assert contents() == {USUAL: ["b"], aside(a.pid): ["a", "a"]}
    assert [[note["lifecycle"] for note in notes(name)] for name in jobs.rank_files()] == [["start", "end"]] * 2


@pytest.mark.parametrize("flags", [[], ["--stdio"]])
def test_rank_shares_the_file_of_a_process_above_it(flags):
    """The run id makes it a rank of its own, as it does torchrun's worker 0 under srun's task 0."""
    code = """
        say()
        if not sys.argv[1:]:
            subprocess.run(f"TORCHELASTIC_RUN_ID=x {sys.executable} {__file__} worker; true", shell=True)
        elif sys.argv[1] == "worker":
            print(name), subprocess.run([sys.executable, __file__, "child"])
    """
    alone("a", code, command=[*jobs.RANKFILTER, "run", *flags, "--"])
    assert os.listdir("logs") == [USUAL]
    assert [note["lifecycle"] for note in notes(USUAL)] == ["start", "start", "end", "end"]


def test_ranks_that_share_one_file_on_purpose_still_do():
    code = "logging.root.addHandler(rankfilter.RankFileHandler('logs/all.jsonl')), logging.error(name), reach('end')"
    with running("a", code) as a, running("b", code, RANK=1) as b:
        end(a, b)
    assert contents() == {"all.jsonl": ["a", "b"]}


@pytest.mark.parametrize(
    "change", [SET_UP, "logging.config.dictConfig({'version': 1})", "os.closerange(3, 9999), say()"]
)
def test_claim_outlasts_what_the_program_does_to_its_logging(change):
    with running("a", "import logging.config", SET_UP, change, "reach('end')"):
        assert aside(alone("b")) in contents()


def test_reset_gives_the_claim_up():
    os.environ["RANK"] = "0"
    rankfilter.configure(log_dir="logs")
    assert LOCK.exists()
    rankfilter.reset()
    assert os.listdir("logs") == [USUAL]


def test_sweep_in_one_process_holds_one_claim_at_a_time():
    code = """
        import glob, logging.config
        for job in range(5):
            handlers = {"file": {"class": "rankfilter.RankFileHandler", "filename": f"logs/{job}/a.jsonl"}}
            logging.config.dictConfig({"version": 1, "handlers": handlers, "root": {"handlers": ["file"]}})
            logging.error(name)
        assert len(glob.glob("logs/*/.*.lock")) <= 2
    """
    alone("a", code)


def test_mount_is_the_deepest_above_the_folder(monkeypatch, tmp_path):
    Path("table").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
        f"2 1 0:5 / {tmp_path}/my\\040logs rw shared:1 - nfs4 server:/a rw,local_lock=flock\n"
        f"3 2 0:6 / {tmp_path}/my\\040logs/b rw - lustre server:/b rw,flock\n"
    )
    monkeypatch.setattr(mounts, "_TABLE", "table")
    found = [mounts.mount_of(folder) for folder in ("my logs2", "my logs", "my logs/a", "my logs/b/c")]
    assert found == [("ext4", False), ("nfs4", True), ("nfs4", True), ("lustre", False)]


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_torchruns_at_once_keep_apart_and_say_which_is_which():
    script = jobs.script(JOB, "name += os.environ['RANK']", "say(50), reach('end')")
    commands = {name: [*jobs.RANKFILTER, "run", "--", *jobs.torchrun(2, script)] for name in "ab"}
    with jobs.started(*commands["a"], env={"JOB": "a"}) as a, jobs.started(*commands["b"], env={"JOB": "b"}) as b:
        jobs.wait_for(lambda: len(list(Path().glob("*-at-end"))) == 4)
        end(a, b)
    files = {texts[0]: name for name, texts in contents().items() if "unknown" not in name}
    assert {key: contents()[name] for key, name in files.items()} == {
        key: [key] * 50 for key in ("a0", "a1", "b0", "b1")
    }
    launches = {key: notes(name)[0]["launch"] for key, name in files.items()}
    assert launches["a0"] == launches["a1"] and launches["b0"] == launches["b1"]
    different = {key for key, value in launches["a0"].items() if value != launches["b0"][key]}
    assert different == {"rendezvous", "agent", "parent_pid", "started_by"}
    assert (launches["a0"]["started_by"], launches["a0"]["attempt"]) == (f"{HOST}-{a.pid}", 0)
