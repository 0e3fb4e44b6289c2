"""By default, prints are saved in the rank's file, a quiet rank shows only its errors, and nothing else notices."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import jobs

IMPORTS = """
    import contextlib, io, logging, multiprocessing, os, resource, signal, subprocess, sys, threading, time, traceback
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
"""
CONFIGURE = "import rankfilter; rankfilter.configure(log_dir='logs')"
TEE = """
    class Tee:
        def __init__(self, stream): self.stream, self.copy = stream, open("copy", "a")
        def write(self, text): self.stream.write(text.replace("hunter2", "###")), self.copy.write(text), self.flush()
        def flush(self): self.stream.flush(), self.copy.flush()
"""
both_ranks = pytest.mark.parametrize("rank", [0, 1])
with_and_without_stdio = pytest.mark.parametrize("flags", [[], ["--stdio"]], ids=["default", "stdio"])


def run(*parts, rank=1, stderr=subprocess.STDOUT, env=(), **options):
    """The console is one stream, as in a job's log file."""
    return jobs.under_run(IMPORTS, *parts, env={"RANK": rank, "WORLD_SIZE": 2, **dict(env)}, stderr=stderr, **options)


def saved(rank=1):
    return jobs.messages(jobs.read(f"logs/default-{rank}.jsonl"))


def on_a_terminal(command, typed="", **options):
    outer, inner = pty.openpty()
    os.write(outer, typed.encode())
    shown = b""
    with jobs.started(*command, stdin=inner, stdout=inner, stderr=inner, **options) as job:
        os.close(inner)
        with suppress(OSError):
            while more := os.read(outer, 1 << 16):
                shown += more
        assert job.wait() == 0, shown
    os.close(outer)
    return shown.decode(errors="replace")


def under_run(*parts, flags=()):
    return [*jobs.RANKFILTER, "run", *flags, "--", sys.executable, jobs.script(IMPORTS, *parts)]


MIXED = r"""
    print("\x1b[1mbold\x1b[0m", 2, end="\r\n"), print("to stderr", file=sys.stderr), print()
    sys.stdout.buffer.write(b"\xff bytes\n"), sys.stdout.writelines(["one\n", "two"]), print(" é")
    for number in range(3000):
        print(number, "x" * 20, file=sys.stderr if number % 500 == 0 else sys.stdout)
    sys.stderr.write("\r 10%|#  | 1/9\r100%|###| 9/9"), sys.stderr.flush()
    print(type(sys.stdout), sys.stdout is sys.__stdout__, sys.stdout.fileno(), sys.stdout.isatty(), end="")
"""


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_shown_ranks_output_is_byte_for_byte_as_without_us(unbuffered):
    variables = {"RANK": 0, "PYTHONUNBUFFERED": unbuffered}
    plain = jobs.python(IMPORTS, MIXED, env=variables, stderr=subprocess.STDOUT)
    assert run(MIXED, rank=0, env=variables).stdout == plain.stdout
    assert saved(0)[:5] == ["bold 2", "to stderr", "one", "two é", "0 " + "x" * 20]
    assert "100%|###| 9/9" in saved(0)


def test_and_so_it_is_on_a_terminal():
    plain = on_a_terminal([sys.executable, jobs.script(IMPORTS, MIXED)])
    assert on_a_terminal(under_run(MIXED), env={"RANK": 0}) == plain


@pytest.mark.parametrize("flags", [[], ["--stdio"], ["--prints"]], ids=str)
def test_quiet_rank_shows_only_its_errors(flags):
    code = """
        print("step 1"), print("ERROR:", "shard missing"), print("val error: 0.2"), print("noise", file=sys.stderr)
        print("Error loading a.png\\nit has no header"), print("step 2")
    """
    console = run(code, flags=flags).stdout
    errors = ["ERROR: shard missing", "Error loading a.png\nit has no header"]
    if flags == ["--prints"]:
        assert jobs.messages(console) == errors and "noise" not in console
    else:
        assert console.splitlines() == [f"[rank1]:{line}" for line in "\n".join(errors).splitlines()]
    assert saved() == ["step 1", errors[0], "val error: 0.2", "noise", errors[1], "step 2"]


@pytest.mark.parametrize(
    "way",
    [
        "traceback.print_exc()",
        "print(traceback.format_exc())",
        "print('loading', end=''), traceback.print_exc(file=sys.stdout)",
    ],
)
def test_printed_traceback_is_one_error_and_is_shown_whole(way):
    code = f"""
        try:
            try: {{}}["key"]
            except KeyError: raise ValueError("first\\nsecond")
        except ValueError:
            {way}
        print("step 2")
    """
    console = run(code).stdout.splitlines()
    [error] = [line for line in jobs.read("logs/default-1.jsonl") if line["level"] == "ERROR"]
    assert (error["exc_type"], error["exc_message"]) == ("ValueError", "first\nsecond") and saved()[-1] == "step 2"
    assert "[rank1]:KeyError: 'key'" in console and console[-2:] == ["[rank1]:ValueError: first", "[rank1]:second"]
    assert [line.removeprefix("[rank1]:") for line in console] == error["exc_info"].splitlines()


@pytest.mark.parametrize("end", ["sys.exit('no such config')", "raise SystemExit('no such config')"])
@pytest.mark.parametrize("tee", ["", TEE + "\n    sys.stderr = Tee(sys.stderr)"], ids=["bare", "behind a tee"])
def test_text_of_an_exit_is_shown(end, tee):
    assert run(tee, "print('noise', file=sys.stderr)", end, status=1).stdout == "[rank1]:no such config\n"


def test_text_of_a_childs_exit_is_shown():
    code = "(child := multiprocessing.get_context('fork').Process(target=sys.exit, args=['no shard'])).start()"
    assert "no shard" in run(code, "child.join()").stdout


@pytest.mark.parametrize("end", ["os.abort()", "os.kill(os.getpid(), 9)", "os._exit(3)"])
def test_last_prints_outlast_a_sudden_end(end):
    code = f"print('a'), print('b'), print('fatal: no shard', end='', flush=True), {end}"
    assert run(code, status=None).stdout == "[rank1]:fatal: no shard"
    assert saved() == ["a", "b"]


@both_ranks
def test_stdout_that_may_be_data_is_left_alone_and_saved(rank):
    result = run(
        "print('ERROR: a row'), print('row'), print('noise', file=sys.stderr)", rank=rank, stderr=subprocess.PIPE
    )
    assert (result.stdout, result.stderr) == ("ERROR: a row\nrow\n", "" if rank else "noise\n")
    assert saved(rank) == ["ERROR: a row", "row", "noise"]


@with_and_without_stdio
def test_quiet_rank_that_redirects_its_descriptors_gets_its_output_there(flags):
    run("own = os.open('own', os.O_WRONLY | os.O_CREAT); os.dup2(own, 1), os.dup2(own, 2), print('mine')", flags=flags)
    assert Path("own").read_text() == "mine\n"


def test_nothing_is_hidden_that_is_not_saved():
    options = {"env": {"RANK": 1}, "stderr": subprocess.STDOUT}
    assert jobs.python("import rankfilter; rankfilter.configure(); print('a')", **options).stdout == "a\n"
    full_disk = "resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)); print('b')"
    assert "[rank1]:b\n" in jobs.python(IMPORTS, CONFIGURE, full_disk, **options).stdout


def test_no_prints_leaves_them_alone_whatever_the_program_configures():
    assert run("print('a')", CONFIGURE, "print('b')", flags=["--no-prints"]).stdout == "a\nb\n" and saved() == []
    assert "use one of the two" in run("", flags=["--no-prints", "--stdio"], status=2).stdout


def test_quiet_level_and_shown_ranks_count_for_prints_too():
    code = "print('step'), print('WARNING: slow disk')"
    assert run(code, flags=["--quiet-level=WARNING"]).stdout == "[rank1]:WARNING: slow disk\n"
    assert run(code, flags=["--ranks=1", "--level=ERROR"]).stdout == "step\nWARNING: slow disk\n"
    assert saved() == ["step", "WARNING: slow disk"] * 2


@both_ranks
@with_and_without_stdio
@pytest.mark.parametrize(
    "handler",
    [
        "",
        "logging.basicConfig(stream=sys.stdout, format='%(message)s', level='INFO')",
        "logging.root.addHandler(__import__('rich.logging').logging.RichHandler())",
        "sys.stderr = Tee(sys.stderr)",
        "logging.root.addHandler(type('H', (logging.Handler,), {'emit': lambda _, record: print(record.msg)})())",
    ],
    ids=["ours", "bare", "rich", "tee", "one that prints"],
)
def test_log_lines_warnings_and_crashes_are_not_saved_twice(handler, flags, rank):
    code = "logging.error('logged'), __import__('warnings').warn('warned'), print('printed'), 1 / 0"
    assert "logged" in run(TEE, handler, code, rank=rank, flags=flags, status=1).stdout
    loggers = [line["logger"].partition(".")[0] for line in jobs.read(f"logs/default-{rank}.jsonl")]
    assert loggers == ["root", "py", "stdio", "py"]


def test_secrets_are_scrubbed_from_the_file_and_from_a_quiet_ranks_errors():
    code = r"""
        print("key", os.environ["HF_TOKEN"]), print("ERROR: refused", os.environ["HF_TOKEN"]), print("patient P-12")
        print("-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkq\n-----END PRIVATE KEY-----")
        for line in "-----BEGIN RSA PRIVATE KEY-----", "MIIEvQIBADANBgkq", "-----END RSA PRIVATE KEY-----": print(line)
        print("\x1b[1mpassword\x1b[0m=hunter2")
    """
    result = run(code, flags=["--mask", r"P-\d+"], env={"HF_TOKEN": "a-very-secret-value"})
    assert result.stdout == "[rank1]:ERROR: refused ***\n"
    assert saved() == ["key ***", "ERROR: refused ***", "patient ***", "***", "***", "password=***"]


@both_ranks
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    "tee", ["sys.stdout = Tee(sys.stdout)", "sys.stdout.write = Tee(Mock(write=sys.stdout.write)).write"]
)
def test_tee_gets_every_line_and_what_it_masks_stays_masked(tee, order, rank):
    steps = [tee, CONFIGURE] if order == "before" else [CONFIGURE, tee]
    code = "print('it is hunter2'), print('ERROR:', 'no shard')"
    result = jobs.python(
        IMPORTS, "from unittest.mock import Mock", TEE, *steps, code, env={"RANK": rank}, stderr=subprocess.STDOUT
    )
    assert Path("copy").read_text() == "it is hunter2\nERROR: no shard\n"
    assert result.stdout == ("[rank1]:ERROR: no shard\n" if rank else "it is ###\nERROR: no shard\n")
    assert saved(rank) == ["it is ###", "ERROR: no shard"]


def test_redirected_stdout_bytes_and_helper_programs_are_left_alone():
    code = """
        with contextlib.redirect_stdout(io.StringIO()) as text: print("caught")
        assert text.getvalue() == "caught\\n"
        assert subprocess.check_output([sys.executable, "-c", "print('answer')"]) == b"answer\\n"
        sys.stdout.buffer.write(b"bytes\\n"), sys.stdout.flush(), os.write(sys.stdout.fileno(), b"raw\\n")
        with contextlib.suppress(TypeError): sys.stdout.write(b"no text"), exit(9)
        assert sys.stdout.write("five\\n") == 5
    """
    assert run(code).stdout == "bytes\nraw\n" and saved() == ["five"]


def test_stream_that_was_opened_anew_before_configure_is_covered():
    anew = "sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')"
    result = jobs.python(IMPORTS, anew, CONFIGURE, "print('a')", env={"RANK": 1}, stderr=subprocess.STDOUT)
    assert result.stdout == "" and saved() == ["a"]


@with_and_without_stdio
@pytest.mark.parametrize(
    "ask",
    ["input('name? ')", "print('name? ', end='') or input()", "sys.stdout.write('name? ') and sys.stdin.readline()"],
)
def test_quiet_rank_shows_its_question(ask, flags):
    code = f"print('before'); answer = {ask}; print('after', answer.strip())"
    shown = on_a_terminal(under_run(code, flags=flags), "Ada\n", env={"RANK": 1})
    assert "name? " in shown and "before" not in shown and "after" not in shown
    assert saved()[-1] == "after Ada"


@with_and_without_stdio
def test_debugger_on_a_quiet_rank_is_shown_until_it_continues(flags):
    code = "print('before'); value = 6 * 7\nbreakpoint()\nprint('stepped' + ' over')\npass\nprint('after'.upper())"
    shown = on_a_terminal(under_run(code, flags=flags), "p value\nn\nn\nc\n", env={"RANK": 1})
    assert "(Pdb)" in shown and "42" in shown and "stepped over" in shown
    assert "before" not in shown and "AFTER" not in shown and saved()[-1] == "AFTER"


@pytest.mark.torch
def test_torchs_breakpoint_works_on_a_quiet_rank():
    code = """
        import torch.distributed as dist
        dist.init_process_group("gloo"); value = 6 * 7 * dist.get_rank(); print("rank", dist.get_rank())
        dist.breakpoint(rank=1)
        dist.destroy_process_group()
    """
    shown = on_a_terminal([*jobs.RANKFILTER, "run", "--", *jobs.torchrun(2, jobs.script(code))], "up\np value\nc\n")
    assert "ATTENTION" in shown and "(Pdb)" in shown and "rank 0" in shown and "rank 1\r" not in shown
    assert "(Pdb) 42" in shown


def test_pytest_captures_as_ever():
    tests = """
        def test_it(capsys, tmp_path):
            print("mine")
            assert capsys.readouterr().out == "mine\\n"
        def test_descriptors(capfd):
            print("mine", file=__import__("sys").__stdout__, flush=True)
            assert capfd.readouterr().out == "mine\\n"
    """
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, jobs.script(tests, name="test_own.py")]
    jobs.run(*jobs.RANKFILTER, "run", "--", *command, env={"RANK": 1, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}, stderr=-2)


@pytest.mark.framework
@jobs.needs("wandb")
@pytest.mark.parametrize("steps", [("import wandb", CONFIGURE), (CONFIGURE, "import wandb")], ids=["before", "after"])
def test_wandbs_copy_of_the_console_is_whole_on_a_quiet_rank(steps):
    code = "with wandb.init(): print('a line for the ' + 'copy')"
    result = jobs.python(*steps, code, env={"RANK": 1, **jobs.TRACKERS_OFFLINE}, stderr=subprocess.STDOUT)
    [copy] = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"a line for the copy" in copy.read_bytes() and "a line for" not in result.stdout
    assert saved().count("a line for the copy") == 1


def test_threads_and_children_keep_their_lines_whole():
    code = """
        sys.setswitchinterval(1e-5)
        def work(name):
            for number in range(300): print(name, number, "done")
            print(name, "has no end", end="")
        print("parent", end="")
        workers = [multiprocessing.get_context("fork").Process(target=work, args=["child"])]
        workers += [threading.Thread(target=work, args=[name]) for name in "ab"]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
    """
    assert run(code).stdout == ""
    ends = [*(f"{number} done" for number in range(300)), "has no end"]
    assert sorted(saved()) == sorted(["parent", *(f"{name} {end}" for name in ("child", "a", "b") for end in ends)])


@both_ranks
def test_each_bars_last_state_is_saved_and_few_others(rank):
    code = """
        from tqdm import tqdm
        for epoch in tqdm(range(2), desc="epochs", mininterval=0):
            for _ in tqdm(range(200), desc=f"epoch {epoch}", mininterval=0, miniters=1): pass
        for step in range(200): print(f"step {step}", end="\\r")
    """
    assert bool(run(code, rank=rank).stdout) == (rank == 0)
    assert len(saved(rank)) < 20 and saved(rank)[-1] == "step 199"
    assert all(any(state.startswith(f"{name}: 100%") for state in saved(rank)) for name in ("epochs", "epoch 0"))


def test_bar_is_saved_on_both_sides_of_a_printed_line_and_before_an_error():
    code = """
        from tqdm import tqdm
        bar = tqdm(total=9, bar_format="at {n}", mininterval=0, miniters=1)
        bar.update(), bar.update(), tqdm.write("loss 2.3"), bar.update(), bar.update(), logging.error("broke")
    """
    run(code, rank=0)
    assert saved(0) == ["at 2", "loss 2.3", "at 2", "at 4", "broke"]


def test_richs_frames_are_states_and_what_is_printed_above_them_is_kept():
    code = """
        from rich.progress import Progress
        with Progress(auto_refresh=False) as bars:
            tasks = [bars.add_task(name, total=100) for name in ("one", "two", "three")]
            for step in range(100):
                [bars.advance(task) for task in tasks], bars.refresh()
                if step % 25 == 0: print("step", step)
    """
    on_a_terminal(under_run(code), env={"RANK": 0, "TERM": "xterm"})
    assert [line for line in saved(0) if "step" in line] == ["step 0", "step 25", "step 50", "step 75"]
    assert len(saved(0)) < 25 and "100%" in saved(0)[-1]


@pytest.mark.parametrize(
    "loop",
    [
        "for line in __import__('rich.progress').progress.track(lines): print(line)",
        "for line in lines: sys.stdout.write('\\n' + line)",
    ],
    ids=["under a bar of rich's", "with the newline first"],
)
def test_error_holds_nothing_back_where_no_write_ends_with_a_newline(loop):
    code = "lines = ['step 1', 'ERROR: no shard', 'step 2', 'step 3', 'step 4']"
    shown = on_a_terminal(under_run(code, loop), env={"RANK": 1, "TERM": "xterm"})
    assert "[rank1]:ERROR: no shard" in shown and "step 4" not in shown and {"step 1", "step 4"} <= set(saved())


def test_question_on_a_line_of_its_own_is_shown():
    code = "print('before'), print('Overwrite? [y/n]'), input()"
    shown = on_a_terminal(under_run(code), "y\n", env={"RANK": 1})
    assert "[rank1]:Overwrite? [y/n]" in shown and "before" not in shown


@pytest.mark.parametrize("end", ["", "sys.exit(0)", "1 / 0"])
def test_print_of_an_objects_finalizer_comes_out(end):
    code = "class Last:\n    def __del__(self): print('finalized')\nlast = Last()"
    assert "finalized" in run(code, end, rank=0, status=None).stdout


@pytest.mark.torch
def test_compiled_code_may_print_and_write():
    code = """
        import torch
        def double(x): return print("a"), sys.stdout.write("b\\n"), sys.stdout.flush(), x * 2
        torch.compile(double, backend="eager")(torch.ones(1))
    """
    assert run(code, rank=0).stdout == "a\nb\n"


def test_rank_that_hangs_has_its_bar_and_its_unfinished_line_saved():
    code = """
        for step in range(3): print(f"\\rstep {step}", end="", flush=True, file=sys.stderr)
        print("saving...", end=""), time.sleep(60)
    """
    with jobs.started(*under_run(code, flags=["--stall-after=2"]), env={"RANK": 1}):
        jobs.wait_for(lambda: Path("logs/default-1.jsonl").exists() and {"step 2", "saving..."} <= set(saved()))


def test_file_with_a_preset_or_a_filter_gets_prints_as_it_gets_records():
    code = """
        import rankfilter
        logging.root.addHandler(file := rankfilter.RankFileHandler("logs/default-{rank}.jsonl"))
        rankfilter.capture(), print("plain")
        file.addFilter(lambda record: setattr(record, "msg", record.msg.upper()) or True), print("filtered")
        file.filters.clear(), file.setFormatter(rankfilter.JsonFormatter(preset="gcp")), print("renamed")
    """
    jobs.python(IMPORTS, code, env={"RANK": 1})
    assert saved() == ["plain", "FILTERED", "renamed"] and jobs.read("logs/default-1.jsonl")[-1]["severity"] == "INFO"


@pytest.mark.torch
def test_launcher_saves_no_copy_of_its_workers_output():
    command = jobs.torchrun(2, "--tee=3", jobs.script("print('a step')"))
    jobs.run(*jobs.RANKFILTER, "run", "--", *command)
    assert sum(path.read_text().count("a step") for path in Path("logs").glob("*.jsonl")) == 2
