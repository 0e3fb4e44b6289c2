"""`run --stdio` keeps all that a rank writes to descriptors 1 and 2, and changes nothing else."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import jobs
from logs import launches, said

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="--stdio needs Linux")

RUN = [*jobs.RANKFILTER, "run", "--stdio", "--"]
IMPORTS = """
    import ctypes, logging, multiprocessing, os, resource, signal, subprocess, sys, time, traceback
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
"""
EVERYTHING = r"""
    print("printed"), os.write(2, b"raw \xff\n"), logging.info("logged")
    try:
        {}["key"]
    except KeyError:
        traceback.print_exc()
    print("ordinary", file=sys.stderr)
    ctypes.CDLL(None).dprintf(2, b"[E105 09:30:00.1 Pair.cpp:7] broke\nframe #0: f()\n[W105 09:30:00.1 A.cpp:7] hm\n")
    subprocess.run(["sh", "-c", "echo from a shell"])
    subprocess.run([sys.executable, "-c", "import logging; print('from a child'); logging.info('child logged')"])
    sys.stderr.write("\r 10%|#  | 1/9 [00:01<00:08, 1it/s]\r100%|###| 9/9 [00:09<00:00, 1it/s]\n")
    sys.stdout.write("no end")
"""


def run(code, rank=0, **options):
    return jobs.run(*RUN, sys.executable, jobs.script(IMPORTS, code), env={"RANK": rank, "WORLD_SIZE": 2}, **options)


def stored(rank=0):
    return [(line["logger"], line["message"]) for line in jobs.read(f"logs/default-{rank}.jsonl")]


def relays():
    """Those of this test's jobs."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if (
                "rankfilter.startup.run.stdio.relay" in process.cmdline()
                and process.environ().get("TEST") == os.getcwd()
            ):
                found.append(process)
    return found


@pytest.mark.parametrize("rank", [0, 1])
def test_everything_is_kept_once(rank):
    run(EVERYTHING, rank)
    assert sorted(stored(rank)) == sorted(
        [
            *(("root", text) for text in ("logged", "child logged")),
            *(("stdio.stdout", text) for text in ("printed", "from a shell", "from a child", "no end")),
            *(("stdio.stderr", text) for text in ("raw \ufffd", "KeyError: 'key'", "ordinary")),
            ("stdio.stderr", "[E105 09:30:00.1 Pair.cpp:7] broke\nframe #0: f()"),
            ("stdio.stderr", "[W105 09:30:00.1 A.cpp:7] hm"),
            ("stdio.stderr", "100%|###| 9/9 [00:09<00:00, 1it/s]"),
        ]
    )
    assert ("from a shell", [rank]) in said()


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["two streams", "one"])
def test_shown_ranks_output_is_as_without_it(stderr):
    Path("c.yaml").write_text("{handlers: {c: {class: logging.StreamHandler}}, root: {level: INFO, handlers: [c]}}")
    command = ["--config=c.yaml", "--", sys.executable, "-u", jobs.script(IMPORTS, EVERYTHING)]
    results = [
        jobs.run(*jobs.RANKFILTER, "run", *flags, *command, env={"RANK": 0}, stderr=stderr)
        for flags in ([], ["--stdio"])
    ]
    assert (results[0].stdout, results[0].stderr) == (results[1].stdout, results[1].stderr)
    assert [logger for logger, text in stored() if text == "logged"] == ["root", "root"]


def test_quiet_rank_shows_only_its_errors_whole_and_labelled():
    result = run(EVERYTHING, rank=1)
    lines = result.stderr.splitlines()
    assert result.stdout == "" and all(line.startswith("[rank1]:") for line in lines)
    assert lines[0] == "[rank1]:Traceback (most recent call last):" and 'script.py", line' in lines[1]
    assert [line[8:] for line in lines[-3:]] == [
        "KeyError: 'key'",
        "[E105 09:30:00.1 Pair.cpp:7] broke",
        "frame #0: f()",
    ]


@pytest.mark.parametrize(
    "handler",
    ["logging.StreamHandler(sys.stdout)", "__import__('rich.logging').logging.RichHandler()"],
    ids=["plain", "rich"],
)
def test_lines_of_the_programs_own_handlers_show_and_are_not_stored_again(handler):
    result = run(f"logging.root.addHandler({handler}); logging.error('trouble'); print('printed')", rank=1)
    assert (result.stdout + result.stderr).count("trouble") == 1 and "\x1b" not in result.stdout + result.stderr
    assert stored(1) == [("root", "trouble"), ("stdio.stdout", "printed")]


@pytest.mark.parametrize(
    ("end", "status"),
    [("os.abort()", -6), ("os.kill(os.getpid(), 9)", -9), ("os.killpg(0, 9)", -9), ("os._exit(3)", 3), ("exit(4)", 4)],
)
def test_last_words_and_the_exit_status_are_kept(end, status):
    result = run(f"print('step 1'); os.write(2, b'free(): invalid pointer'); {end}", rank=1, status=status)
    assert result.stderr == "[rank1]:free(): invalid pointer\n"
    assert sorted(text for _, text in stored(1)) == ["free(): invalid pointer", "step 1"]


def test_error_of_several_lines_and_the_text_of_exit_show_but_a_metric_does_not():
    code = """
        try: raise ValueError("first\\nsecond")
        except ValueError: traceback.print_exc()
        print("[epoch 3] error: 0.05\\nassertion checks: 0 failed", file=sys.stderr)
        sys.exit("no such config")
    """
    lines = run(code, rank=1, status=1).stderr.splitlines()
    assert lines[-3:] == ["[rank1]:ValueError: first", "[rank1]:second", "[rank1]:no such config"]


@pytest.mark.slow
def test_flood_is_stored_whole_and_its_error_is_found():
    run(
        "for n in range(100_000): os.write(1, b'NCCL INFO ring %d xx\\n' % n)\nos.write(1, b'CUDA error: ECC')",
        1,
    )
    lines = jobs.read("logs/default-1.jsonl")
    assert [int(line["message"].split()[3]) for line in lines[:-1]] == list(range(100_000))
    assert lines[-1]["level"] == "ERROR" and len({line["dedup_key"] for line in lines}) == len(lines)


def test_rank_has_no_thread_but_the_monitor_and_no_child_and_the_relay_ends_with_it():
    code = """
        assert len(os.listdir("/proc/self/task")) == 2
        try: os.wait()
        except ChildProcessError: print("no child")
        signal.signal(signal.SIGUSR1, lambda *_: exit(7)), open("ready", "w"), time.sleep(60)
    """
    with jobs.started(*RUN, sys.executable, jobs.script(IMPORTS, code), env={"RANK": 0, "TEST": os.getcwd()}) as job:
        jobs.wait_for(lambda: Path("ready").exists() and relays())
        for process in (*relays(), job):  # As a scheduler does.
            process.send_signal(signal.SIGUSR1)
        assert jobs.finish(job, status=7).stdout == "no child\n"
    jobs.wait_for(lambda: not relays())


@pytest.mark.parametrize("trouble", ["console unread", "relay stopped", "relay killed"])
def test_flood_waits_for_a_slow_console_or_relay_and_outlasts_a_killed_one(trouble):
    code = """
        open("ready", "w")
        while not os.path.exists("go"): time.sleep(0.02)
        for number in range(3000): os.write(1, b"%d %s\\n" % (number, b"x" * 1000))
        open("done", "w")
    """
    with jobs.started(*RUN, sys.executable, jobs.script(IMPORTS, code), env={"RANK": 0, "TEST": os.getcwd()}) as job:
        [relay] = jobs.wait_for(lambda: Path("ready").exists() and relays())
        if trouble != "console unread":
            relay.send_signal(signal.SIGSTOP if trouble == "relay stopped" else signal.SIGKILL)
        Path("go").touch()
        time.sleep(0.5)
        assert not Path("done").exists()  # So what it wrote doesn't pile up in memory.
        if trouble == "relay stopped":
            relay.resume()
        assert jobs.finish(job).stdout == "".join(f"{number} {'x' * 1000}\n" for number in range(3000))
    assert len(stored()) == 3000


def test_opening_dev_stdout_and_a_limit_on_file_sizes_change_nothing():
    code = """
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        for number in range(200):
            with open("/dev/stdout", "w") as again: print(number, "x" * 100, file=again)
    """
    assert run(code).stdout == "".join(f"{number} {'x' * 100}\n" for number in range(200))
    assert len(stored()) == 200


@pytest.mark.parametrize("daemon", ["if os.fork(): exit()", ""], ids=["a forked child", "the rank itself"])
def test_daemon_that_has_closed_its_streams_lets_go_of_the_console(daemon):
    code = "[os.dup2(os.open(os.devnull, os.O_RDWR), number) for number in range(3)], time.sleep(300)"
    with jobs.started(*RUN, sys.executable, jobs.script(IMPORTS, "print('a')", daemon, code), env={"RANK": 0}) as job:
        jobs.wait_for(lambda: hung_up(job.stdout) and hung_up(job.stderr), seconds=30)
        assert job.stdout.read() == b"a\n"


def hung_up(pipe):
    (poll := select.poll()).register(pipe)
    return any(events & select.POLLHUP for _, events in poll.poll(0))


def test_printed_and_logged_errors_keep_their_order_when_the_relay_reads_them_together():
    code = """
        open("ready", "w")
        while not os.path.exists("go"): time.sleep(0.02)
        traceback.print_exception(ValueError("first")), logging.error("second")
        os.write(2, b"NCCL WARN third\\n"), logging.error("fourth")
        open("done", "w")
    """
    with jobs.started(*RUN, sys.executable, jobs.script(IMPORTS, code), env={"RANK": 1, "TEST": os.getcwd()}) as job:
        [relay] = jobs.wait_for(lambda: Path("ready").exists() and relays())
        relay.suspend()
        Path("go").touch()
        jobs.wait_for(Path("done").exists)
        relay.resume()
        assert re.findall("first|second|third|fourth", jobs.finish(job).stderr) == [
            "first",
            "second",
            "third",
            "fourth",
        ]


def test_terminal_stays_a_terminal():
    outer, inner = pty.openpty()
    run("print(sys.stdout.isatty(), end='\\r\\x1b[1mbold\\n')", stdout=inner, stderr=inner)
    assert os.read(outer, 1000) == b"True\r\x1b[1mbold\r\n"
    assert stored() == [("stdio", "True"), ("stdio", "bold")]


def test_output_of_a_helper_and_of_a_rank_that_redirects_itself_is_untouched():
    code = """
        assert subprocess.check_output([sys.executable, "-c", "print('answer')"]) == b"answer\\n"
        os.system("echo first > /dev/stdout; sleep 0.5; echo second > /dev/stdout; sleep 0.5")
        os.dup2(os.open("own", os.O_WRONLY | os.O_CREAT), 2), logging.info("logged")
    """
    assert run(code).stdout == "first\nsecond\n" and ("stdio.stdout", "second") in stored()
    assert jobs.messages(Path("own").read_text()) == ["logged"] and "\x1b" not in Path("own").read_text()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_rank_that_learns_who_it_is_late_gets_a_relay_of_its_own(method):
    code = f"""
        import rankfilter
        def work(rank):
            rankfilter.set_identity(rank=rank, world_size=2), logging.info("logged"), print("printed by", rank)
        if __name__ == "__main__":
            for rank in range(2):
                (child := multiprocessing.get_context({method!r}).Process(target=work, args=[rank])).start()
                child.join()
    """
    assert jobs.run(*RUN, sys.executable, jobs.script(IMPORTS, code)).stdout == "printed by 0\n"
    assert [stored(rank) for rank in range(2)] == [
        [("root", "logged"), ("stdio.stdout", f"printed by {rank}")] for rank in range(2)
    ]
    assert jobs.rank_files() == ["default-0.jsonl", "default-1.jsonl"]


def test_secret_that_is_set_after_the_start_is_scrubbed_from_a_subprocesss_output():
    run("os.environ['MY_API_KEY'] = 'a-very-secret-value'; os.system('echo using $MY_API_KEY')")
    assert stored() == [("stdio.stdout", "using ***")]


def test_reset_gives_the_descriptors_back():
    code = "import rankfilter; print('kept'); rankfilter.reset(); print('shown')"
    assert run(code, rank=1).stdout == "shown\n"
    assert stored(1) == [("stdio.stdout", "kept")]


def test_error_that_was_printed_and_survived_fails_nothing():
    for rank in range(2):
        run("os.write(2, b'  what():  CUDA error: uncorrectable ECC error\\n'); time.sleep(0.1); print('step 2')", rank)
    assert launches()[0]["verdict"] == "ok"


@pytest.mark.torch
@pytest.mark.parametrize(
    "abort",
    [jobs.exhaustive("os.abort()"), "libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)"],
    ids=["by the rank", "by a thread of C's"],
)
def test_abort_after_an_ecc_message_is_a_gpu_fault(abort):
    code = f"""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo"), dist.barrier()
        if dist.get_rank() == 1:
            (libc := ctypes.CDLL(None)).dprintf(2, b"CUDA error: uncorrectable ECC error encountered\\n")
            {abort}
        dist.barrier(), time.sleep(60)
    """
    result = jobs.run(*RUN, *jobs.torchrun(2, jobs.script(IMPORTS, code)), status=1)
    assert "[rank1]:CUDA error: uncorrectable ECC error" in result.stderr
    Path("console").write_text(result.stderr)
    for paths in (["logs"], ["logs", "console"]):
        [launch] = launches(*paths)
        assert (launch["culprits"], launch["cause"], launch["action"]) == ([1], "gpu_fault", "replace_node")
