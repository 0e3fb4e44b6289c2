import os
import pty
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import jobs

RUN = [*jobs.RANKFILTER, "run"]
SAY = "import logging; log = logging.getLogger('job'); log.debug('debug'), log.info('info'), log.error('error')"
RANK_1 = {"RANK": 1, "WORLD_SIZE": 2}


def test_format_text_is_for_the_console_and_quiet_level_for_the_other_ranks():
    code = "import logging; logging.basicConfig(); logging.info('a'), logging.warning('b')"
    flags = ["--format=text", "--quiet-level=warning"]
    for program in (code, f"import rankfilter; rankfilter.configure()\n{code}"):
        [line] = jobs.under_run(program, flags=flags, env={"RANK": 1}).stderr.splitlines()
        assert line.endswith(" [default 1] WARNING root: b")
    assert jobs.messages(jobs.read("logs/default-1.jsonl")) == ["a", "b"] * 2
    flags = ["--config", jobs.EXAMPLE_CONFIG, "--quiet-level=WARNING"]
    assert jobs.messages(jobs.under_run(code, flags=flags, env={"RANK": 1}).stderr) == ["b"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quiet-level=CRITICAL"], "--quiet-level: 'CRITICAL' would hide errors"),
        (["--quiet-level=loud"], "--quiet-level: cannot read 'loud'"),
        (["--format=xml"], "invalid choice: 'xml'"),
        (["--format=text", "--config", jobs.EXAMPLE_CONFIG], "--format: it is for the default console only"),
    ],
)
def test_bad_console_flag_is_refused_before_the_command_starts(flags, message):
    result = jobs.under_run("print('started')", flags=flags, status=2)
    assert (result.stdout, message in result.stderr) == ("", True)


def test_unchanged_program_is_filtered_and_filed():
    result = jobs.under_run(SAY, "print('printed')", env=RANK_1)
    assert (jobs.messages(result.stderr), result.stdout) == (["error"], "printed\n")
    assert os.listdir("logs") == ["default-1.jsonl"]
    assert jobs.messages(jobs.read("logs/default-1.jsonl")) == ["info", "error", "printed"]


def test_flags_apply_and_beat_the_environment():
    flags = ["--log-dir", "out", "--level", "debug", "--ranks", "0-1", "--role", "actor", "--prints"]
    env = {**RANK_1, "RANKFILTER_LOG_DIR": "elsewhere", "RANKFILTER_RANKS": "none"}
    result = jobs.under_run(SAY, "print('printed')", flags=flags, env=env)
    assert jobs.messages(result.stderr) == ["debug", "info", "error", "printed"]
    assert jobs.read("out/actor-1.jsonl") == jobs.records(result.stderr)


@pytest.mark.parametrize(("flags", "folder"), [([], "logs"), (["--config", "c.yaml"], "mine")])
def test_files_stay_where_run_was_started(flags, folder):
    Path("c.yaml").write_text(jobs.EXAMPLE_CONFIG.read_text().replace("logs/", "mine/"))
    jobs.run(*RUN, *flags, "--", "sh", "-c", f'mkdir sub; cd sub; "{sys.executable}" -c "{SAY}"', env=RANK_1)
    assert (jobs.rank_files(folder), os.listdir("sub")) == (["default-1.jsonl"], [])


def test_config_without_files_gets_the_default_ones():
    Path("c.yaml").write_text("root: {level: debug}")
    result = jobs.under_run(SAY, flags=["--config", "c.yaml"], env=RANK_1)
    assert jobs.messages(jobs.read("logs/default-1.jsonl")) == ["debug", "info", "error"]
    assert result.stderr == "error\n"


def test_silent_rank_has_a_file_and_another_silent_process_has_none():
    jobs.under_run("pass")
    assert not Path("logs").exists()
    jobs.under_run("pass", env=RANK_1)
    assert jobs.messages(jobs.read("logs/default-1.jsonl", notes=True)) == ["rank started", "rank ended"]


def test_status_stdin_and_pid_are_the_commands_own():
    with jobs.started(*RUN, "--", "sh", "-c", 'read line; echo "$line $$ $1"; exit 7', "sh", "--", stdin=-1) as process:
        process.stdin.write(b"typed\n")
        assert jobs.finish(process, 7).stdout == f"typed {process.pid} --\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGPIPE, signal.SIGHUP])
def test_signal_reaches_the_command_with_its_default_action(number):
    def restore():  # A CI job may have inherited these ignored.
        signal.signal(number, signal.SIG_DFL)

    with jobs.started(*RUN, "--", "sh", "-c", "echo; exec sleep 60", preexec_fn=restore) as process:
        process.stdout.readline()
        process.send_signal(number)
        jobs.finish(process, -number, timeout=10)


def test_terminal_is_the_commands_own_and_gets_text():
    reader, terminal = pty.openpty()
    jobs.under_run("import os; assert os.isatty(0)", SAY, stdin=terminal, stderr=terminal, env=RANK_1)
    assert b"[default 1] ERROR job: error" in os.read(reader, 1000)
    os.close(reader), os.close(terminal)


@pytest.mark.parametrize("theirs", ["print('theirs')", "print('theirs'); import absent"])
def test_existing_sitecustomize_still_runs(theirs):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(theirs)
    result = jobs.under_run(SAY, env={**RANK_1, "PYTHONPATH": "site"})
    assert (result.stdout, jobs.messages(result.stderr)) == ("theirs\n", ["error"])
    assert ("absent" in result.stderr) == ("absent" in theirs)


def test_python_without_rankfilter_starts_as_usual():
    venv.create("bare", symlinks=True)
    command = ["bare/bin/python", jobs.script(SAY, "import sys; print(sys.path)")]
    usual, ours = jobs.run(*command, env=RANK_1), jobs.run(*RUN, "--", *command, env=RANK_1)
    assert (ours.stdout, ours.stderr) == (usual.stdout, "error\n")


def test_run_inside_run_sets_up_once():
    result = jobs.run(*RUN, "--", *RUN, "--role", "inner", "--", sys.executable, "-c", SAY, env=RANK_1)
    assert (jobs.messages(result.stderr), jobs.rank_files()) == (["error"], ["inner-1.jsonl"])


def test_every_kind_of_child_is_set_up_and_shares_the_ranks_file():
    code = f"""
        import multiprocessing, subprocess, sys
        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=exec, args=[{SAY!r}])
                child.start(), child.join()
            subprocess.run([sys.executable, "-c", {SAY!r}])
    """
    assert jobs.messages(jobs.under_run(code, env=RANK_1).stderr) == ["error"] * 4
    assert os.listdir("logs") == ["default-1.jsonl"]
    everything = jobs.messages(jobs.read("logs/default-1.jsonl", notes=True))
    assert everything == ["rank started", *["info", "error"] * 4, "rank ended"]


HELPER = """
    import logging, sys, warnings
    logging.getLogger("helper").warning("last resort")
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.info("too low"), logging.warning("logged"), print("printed"), warnings.warn("warned")
    raise KeyError("gone")
"""


@pytest.mark.parametrize("env", [RANK_1, {}], ids=["quiet rank", "no rank"])
def test_helper_whose_output_its_parent_reads_is_left_as_it_is(env):
    helper = [sys.executable, jobs.script(HELPER, name="helper.py")]
    usual = jobs.run(*helper, status=1)
    code = f"""
        import subprocess
        result = subprocess.run({helper}, capture_output=True, text=True)
        assert (result.stdout, result.stderr) == {usual.stdout, usual.stderr}, result
    """
    jobs.under_run(code, flags=["--prints"], env=env)
    [file] = jobs.rank_files()
    assert jobs.messages(jobs.read(f"logs/{file}")) == ["last resort", "logged"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("form", ["{}", "{} 2>/dev/null", "{} | cat", "{} || echo x", "timeout 60 {}"])
def test_shell_substitution_is_a_helper_but_a_pipe_to_tee_is_not(form):
    helper = form.format(f'"{sys.executable}" -c "print(1234)"')
    code = f'port=$({helper}); "{sys.executable}" -c "print($port)" | cat'
    result = jobs.run(*RUN, "--prints", "--", "bash", "-c", code, env=RANK_1)
    assert (result.stdout, result.stderr) == ("", "")
    assert jobs.messages(jobs.read("logs/default-1.jsonl", notes=True)) == ["rank started", "1234", "rank ended"]


def test_helpers_own_children_are_helpers_and_use_the_configs_file():
    Path("c.yaml").write_text(jobs.EXAMPLE_CONFIG.read_text().replace("logs/", "mine/"))
    helper = """
        import logging, multiprocessing
        def work(): print("data"), logging.warning("logged")
        if __name__ == "__main__": multiprocessing.get_context("spawn").Process(target=work).start()
    """
    code = f"import subprocess; assert subprocess.check_output({[sys.executable, jobs.script(helper, name='h.py')]})"
    jobs.under_run(code, flags=["--prints", "--config=c.yaml"], env=RANK_1)
    assert jobs.messages(jobs.read("mine/default-1.jsonl")) == ["logged"]


def test_job_that_a_sweep_sends_to_a_file_is_no_helper():
    job = [sys.executable, "-c", f"import os; os.environ['RANK'] = '1'; {SAY}"]
    jobs.under_run(f"import subprocess; subprocess.run({job}, stderr=open('out', 'w'))")
    assert jobs.messages(Path("out").read_text()) == ["error"]


def test_script_without_a_shebang_runs():
    Path("job").write_text("echo $1")
    Path("job").chmod(0o755)
    assert jobs.run(*RUN, "--", "./job", "hello").stdout == "hello\n"


def test_config_that_breaks_later_costs_a_warning_and_not_the_job():
    Path("c.yaml").write_text(jobs.EXAMPLE_CONFIG.read_text())
    result = jobs.run(
        *RUN, "--config=c.yaml", "--", "sh", "-c", f'rm c.yaml; "{sys.executable}" -c "{SAY}"', env=RANK_1
    )
    assert "c.yaml: cannot read it: No such file or directory; using the default set-up" in result.stderr
    assert jobs.messages(result.stderr) == ["error"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--config", "c.yaml"], "c.yaml: root.level: cannot read 'loud'"),
        (["--config", "absent.yaml"], "absent.yaml: cannot read it"),
        (["--level", "loud"], "--level: cannot read 'loud'"),
        (["--ranks", "0..3"], "--ranks: cannot read '0..3'"),
        (["--log-dir", ""], "--log-dir: it is empty"),
        (["--log-dir", "c.yaml"], "c.yaml is not a folder"),
    ],
)
def test_bad_input_fails_before_the_command_starts(flags, complaint):
    Path("c.yaml").write_text("root: {level: loud}")
    [line] = jobs.run(*RUN, *flags, "--", "touch", "started", status=2).stderr.splitlines()
    assert complaint in line
    assert os.listdir() == ["c.yaml"]


def test_it_runs_where_python_strips_docstrings():
    assert jobs.under_run("print('hello')", env={"PYTHONOPTIMIZE": 2, "PYTHONDONTWRITEBYTECODE": 1}).stdout == "hello\n"


def test_bad_folder_from_the_environment_is_refused_by_the_variables_name():
    Path("file").touch()
    result = jobs.run(*RUN, "--", "true", env={"RANKFILTER_LOG_DIR": "file"}, status=2)
    assert result.stderr.startswith("rankfilter run: RANKFILTER_LOG_DIR: ")


@pytest.mark.parametrize(("command", "status"), [([], 2), (["./absent"], 127), ([os.devnull], 126)])
def test_command_that_cannot_start_gets_one_line(command, status):
    assert len(jobs.run(*RUN, "--", *command, status=status).stderr.splitlines()) == 1


def test_installed_command_has_help_with_examples():
    for command in ("run", "doctor"):
        text = subprocess.check_output([Path(sys.executable).with_name("rankfilter"), command, "--help"], text=True)
        assert f"examples:\n  rankfilter {command}" in text
