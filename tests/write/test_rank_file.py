import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from rankfilter import RankFileHandler, set_identity

import jobs

FILE = "logs/default-1.jsonl"
RANK_1 = {"RANK": 1, "WORLD_SIZE": 2}


@pytest.fixture
def write_to(log):
    def write_to(filename):
        log.addHandler(RankFileHandler(filename))

    yield write_to
    for handler in log.handlers:
        handler.close()


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.suffix == ".jsonl")


def lifecycle(path=FILE):
    return [(note["lifecycle"], note.get("outcome")) for note in jobs.read(path, True) if "lifecycle" in note]


def test_name_takes_every_placeholder_and_follows_the_identity(write_to, log, monkeypatch, tmp_path):
    write_to("{run_id}/{role}-{rank:03d}-{local_rank}-{node}-{pid}.jsonl")
    monkeypatch.chdir("..")
    log.error("unknown")
    set_identity(rank=9, local_rank=1, role="actor", run_id="r", node="n")
    log.error("known")
    monkeypatch.chdir(tmp_path)
    pid, node = os.getpid(), socket.gethostname()
    unknown = f"unknown-{node}-{pid}"
    assert files() == [
        f"r/actor-009-1-n-{pid}.jsonl",
        f"unknown/default-{unknown}-{unknown}-{node}-{pid}.jsonl",
    ]
    assert [jobs.messages(jobs.read(path)) for path in files()] == [["known"], ["unknown"]]


def test_no_role_or_run_id_leads_out_of_the_folder_or_into_anothers_file(write_to, log):
    write_to("a/b/{run_id}/{role}.jsonl")
    values = ["..", ".", "../../x", "/etc/x", "a\\b", "a/b", "a_b", "C:", "x" * 999, "{rank}", "\0", "\udc80"]
    for value in values:
        set_identity(role=value, run_id=value)
        log.error("hello")
    assert len(files()) == len(values)
    assert {Path(path).parent.parent for path in files()} == {Path("a/b")}


@pytest.mark.parametrize("filename", ["{rnak}", "{}", "{rank", "{role.upper}", "{role:d}", "", "logs/", None])
def test_bad_name_is_refused(filename):
    with pytest.raises(ValueError, match="filename: "):
        RankFileHandler(filename)


@pytest.mark.parametrize(
    ("ending", "status", "end"),
    [
        ("", 0, [("end", "exit")]),
        ("sys.exit(3)", 3, [("end", "exit")]),
        ("raise KeyError('x')", 1, [("end", "exception")]),
        ("logging.basicConfig(force=True)", 0, [("end", "exit")]),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, []),
    ],
)
def test_file_alone_notes_the_start_and_how_the_rank_ended(ending, status, end):
    result = jobs.python(jobs.SET_UP, "log.error('last words')", ending, status=status, env=RANK_1)
    assert jobs.messages(result.stderr) == jobs.messages(jobs.read(FILE)) == ["last words"]
    assert lifecycle() == [("start", None), *end]
    everything = jobs.read(FILE, notes=True)
    for field in ("seq", "timestamp"):
        assert [line[field] for line in everything] == sorted({line[field] for line in everything})


def test_rank_that_logs_nothing_has_a_file_and_another_process_has_none():
    by_hand = "import rankfilter; handler = rankfilter.RankFileHandler('logs/{role}-{rank}.jsonl')"
    jobs.python(by_hand)
    jobs.python(jobs.SET_UP)
    assert files() == []
    jobs.python(by_hand, env=RANK_1)
    jobs.python(jobs.SET_UP, "os._exit(0)", env=RANK_1)
    assert lifecycle() == [("start", None), ("end", "exit"), ("start", None)]


def test_next_launch_appends_on_a_new_line():
    Path("logs").mkdir()
    Path(FILE).write_text('{"half a li')
    jobs.python(jobs.SET_UP, "log.info('hello')", env=RANK_1)
    half, *lines = Path(FILE).read_text().splitlines()
    assert (half, len(list(map(jobs.strict, lines)))) == ('{"half a li', 3)


FAMILY = """
    import multiprocessing, subprocess

    def work():
        log.info("hello")

    if __name__ == "__main__":
        work()
        if not sys.argv[1:]:
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=work)
                child.start(), child.join()
            subprocess.run([sys.executable, __file__, "helper"])
"""


def test_children_share_the_file_but_no_key_and_never_begin_a_launch():
    jobs.python(jobs.SET_UP, FAMILY, env=RANK_1)
    found = jobs.read(FILE)
    assert [len({line[field] for line in found}) for field in ("rank", "pid", "dedup_key")] == [1, 5, 5]
    assert lifecycle() == [("start", None), ("end", "exit")]


def test_processes_of_unknown_rank_never_share_a_file():
    jobs.python(jobs.SET_UP, FAMILY)
    assert [jobs.messages(jobs.read(path)) for path in files()] == [["hello"]] * 5


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("inside", [False, True], ids=["set up before", "set up inside"])
def test_child_that_becomes_a_rank_notes_its_own_start_and_end(method, inside):
    code = f"""
        import logging, multiprocessing, os
        SET_UP = {jobs.SET_UP!r}
        {inside} or exec(SET_UP)

        def work():
            os.environ["RANK"] = "1"
            {inside} and exec(SET_UP)
            logging.info("hello")

        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=work).start()
    """
    jobs.python(code)
    assert lifecycle() == [("start", None), ("end", "exit")]


def test_full_disk_gives_one_diagnostic_and_writing_resumes_on_a_new_line():
    result = jobs.python(
        jobs.SET_UP,
        f"""
        import resource
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize({FILE!r}) + 20, hard))
        for _ in range(50):
            log.info("lost")
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        log.info("back")
        sys.exit(3)
        """,
        env=RANK_1,
        status=3,
    )
    [diagnostic] = result.stderr.splitlines()
    assert diagnostic.startswith(f"rankfilter: cannot write to {os.path.abspath(FILE)}: File too large")
    _, half, back, resumed, _ = Path(FILE).read_text().splitlines()
    assert (len(half), jobs.strict(back)["message"], jobs.strict(resumed)["lost"]) == (20, "back", 50)


def test_read_only_folder_gives_one_diagnostic_and_writing_resumes():
    Path("logs").mkdir(0o555)
    # Root may write anywhere, unless it gives up that capability.
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    code = "log.info('lost'), log.info('lost'), os.chmod('logs', 0o755), log.info('back')"
    result = jobs.run(*drop, sys.executable, jobs.script(jobs.SET_UP, code), env=RANK_1)
    [diagnostic] = result.stderr.splitlines()
    assert "default-1.jsonl: Permission denied" in diagnostic
    assert jobs.messages(jobs.read(FILE)) == ["back", "writing resumed; 2 records could not be written"]
    assert lifecycle() == [("start", None), ("end", "exit")]


@pytest.mark.parametrize(
    ("upset", "kept"),
    [
        (f"os.remove({FILE!r})", True),
        ("shutil.rmtree('logs')", True),
        (f"os.rename({FILE!r}, 'old.1')", False),
        ("os.rename('logs', 'old')", False),
        (f"os.rename({FILE!r}, 'old.1'), open({FILE!r}, 'w')", False),
        (f"os.truncate({FILE!r}, 0)", False),
    ],
    ids=["deleted", "folder deleted", "moved", "folder moved", "rotated", "truncated"],
)
@pytest.mark.parametrize("goes_on", [True, False], ids=["logs on", "ends"])
@pytest.mark.slow
def test_file_that_is_taken_away_is_made_again_and_the_job_reads_ok(upset, kept, goes_on):
    later = f"log.info('at once'), time.sleep(0.7), log.info('later'); assert 'later' in open({FILE!r}).read()"
    code = f"import shutil, time; log.info('before'), {upset}"
    assert jobs.python(jobs.SET_UP, code, later * goes_on, env={"RANK": 1}).stderr == ""
    assert sorted(lifecycle()) == [("end", "exit"), ("start", None)]
    if goes_on:
        assert jobs.messages(jobs.read(FILE))[-1 - kept :] == ["at once", "later"][not kept :]
        assert sum(path.read_text().count("at once") for path in Path().glob("[ol][lo]*/*")) <= 1
    [launch] = jobs.strict(jobs.run(*jobs.RANKFILTER, "why", "--json", "logs", status=None).stdout)["launches"]
    assert 1 not in launch["culprits"]


def test_record_after_a_deletion_survives_a_kill():
    code = "import shutil, time; log.info('a'), shutil.rmtree('logs'), time.sleep(0.01), log.info('b'), os._exit(0)"
    jobs.python(jobs.SET_UP, code, env=RANK_1)
    assert jobs.messages(jobs.read(FILE))[-1] == "b"


def test_record_that_a_worker_passes_on_by_a_queue_is_in_the_file_once():
    code = """
        import logging, logging.handlers, multiprocessing
        def work(queue):
            logging.root.handlers[:] = [logging.handlers.QueueHandler(queue)]
            logging.error("hello")
        context = multiprocessing.get_context("fork")
        context.Process(target=work, args=[queue := context.Queue()]).start()
        logging.root.handle(queue.get())
    """
    result = jobs.under_run(code, env=RANK_1)
    assert jobs.messages(jobs.read(FILE)) == jobs.messages(result.stderr) == ["hello"]


@pytest.mark.parametrize("last", [256, 65536])
def test_no_line_lands_in_a_file_that_the_program_opens_after_closing_ours(last):
    code = f"""
        log.info("before")
        os.closerange(3, {last})
        own = [open(f"own-{{n}}", "w") for n in range(8)]
        log.info("after")
        os.kill(os.getpid(), 15)
    """
    jobs.python(jobs.SET_UP, code, status=-signal.SIGTERM, env=RANK_1)
    assert {path.read_text() for path in Path().glob("own-*")} == {""}
    assert jobs.messages(jobs.read(FILE)) == ["before", "after"]


def test_format_1_is_still_written():
    """The sample is a released file. Later releases may add fields, but keep these and their types."""
    code = """
        import rankfilter
        logging.root.addFilter(rankfilter.RankFilter(backlog=1))
        log.info("step %d", 40, extra={"loss": float("nan"), "rank": 16})
        log.error("loss is nan", exc_info=ValueError("nan"))
        raise KeyError("gone")
    """
    jobs.python(jobs.SET_UP, code, status=1, env={**RANK_1, "LOCAL_RANK": 1, "SLURM_JOB_ID": 91842})
    sample = jobs.read(jobs.ROOT / "tests/samples/format-1.jsonl", notes=True)
    for old, new in zip(sample, jobs.read(FILE, notes=True), strict=True):
        assert {name: type(new.get(name)) for name in old} == {name: type(old[name]) for name in old}
        assert old["dedup_key"] == new["dedup_key"]
