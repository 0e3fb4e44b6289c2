"""The error that ends a console is its verdict, however the console has torn it, and its action is safe to automate."""

import json
import re
from pathlib import Path

import pytest

from logs import Rank, command, launches, merged

STEPS = "".join(f"step {step} loss 2.5\n" for step in range(1, 4))
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
DEEPSPEED_START = "[2026-01-05 09:30:00,000] [INFO] [runner.py:605:main] cmd = python bake.py\n"
DEEPSPEED_EXIT = "[2026-01-05 09:31:00,000] [ERROR] [launch.py:325:kill] ['python'] exits with return code = 1\n"
CANCELLED = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-05T12:00:00 ***\n"
OPENING = "Mon Jan 5 09:30:00 UTC 2026\nloading the recipes\nthe oven has 4 shelves\n"


def traceback(error, prefix="", outermost="<module>", file="/srv/oven.py"):
    lines = ["Traceback (most recent call last):", f'  File "/srv/bake.py", line 9, in {outermost}', "    main()"]
    lines += [f'  File "{file}", line 41, in heat', "    oven.heat()", *error.split("\n")]
    return "".join(f"{prefix}{line}\n" for line in lines)


def exit_of(rank, status=1):
    return f"E0105 09:31:00.000000 70 api.py:869] failed (exitcode: {status}) local_rank: {rank} (pid: 7{rank}) of it\n"


def why(text):
    Path("out").write_text(text)
    return launches("out")[-1]


def brief(text):
    launch = why(text)
    return launch["verdict"], launch["cause"], launch["action"]


@pytest.mark.parametrize(
    "after",
    ["", "the script ends\n" * 10, "wandb: a summary\n" * 40, "a.py:1: UserWarning: 4 leaked semaphores\n  warn(\n"],
    ids=["nothing", "the script's lines", "a tracker's summary", "a warning"],
)
@pytest.mark.parametrize("above", ["", "2026-01-05 09:30:00 ERROR the training failed\n"], ids=["printed", "logged"])
def test_caught_exception_with_no_work_after_it_is_the_verdict(above, after):
    launch = why(STEPS + above + traceback("KeyError: 'rye'", outermost="train") + after)
    assert (launch["verdict"], launch["error"], launch["action"]) == ("error", "KeyError: 'rye'", "fix")
    assert "oven.py:41 in heat" in launch["advice"]


@pytest.mark.parametrize(
    "text",
    [
        traceback("KeyError: 'rye'", outermost="train") + STEPS,
        traceback("KeyError: 'rye'", outermost="train") + "2026-01-05 09:30:00 INFO the results are saved\n",
        traceback("KeyError: 'rye'", outermost="train") + "a loaf is tasted\n" * 100,
        traceback("KeyError: 'rye'", outermost="upload") + "Training completed.\n",
        "Exception in thread a:\n" + traceback("BrokenPipeError: [Errno 32]", outermost="_bootstrap_inner"),
        STEPS + STEPS.join([traceback("KeyError: 'rye'", "(Baker pid=7) ", "taste")] * 2),
        STEPS + "(Baker pid=7) *** SIGTERM received at time=17 on cpu 2 ***\n",
        traceback("KeyError: 'rye'") + "2026-01-05 09:30:00 INFO a file is read\n" * 40,
        STEPS + "WARNING: CUDA out of memory, so the batch is halved\n",
        STEPS + "MeanSquaredError: 0.04\n",
        STEPS + "ERROR: a picture is broken, skipping it\n",
        "(raylet) A worker died or was killed while executing a task\n" + STEPS + STEPS.replace("2.5", "2.4"),
        "ERROR: a shard is missing\nusing the next one\n",
    ],
)
def test_error_that_the_job_outlived_is_no_failure(text):
    assert brief(text) == ("unknown", None, None) and "neither a failure" in why(text)["summary"]


@pytest.mark.parametrize(("end", "cause"), [(CANCELLED, "cancelled"), (traceback(OUT_OF_MEMORY), "gpu_memory")])
def test_error_of_a_scripts_earlier_program_is_not_the_verdict(end, cause):
    assert (
        why(traceback("ModuleNotFoundError: No module named 'yeast'") + "a shard is read\n" * 40 + end)["cause"]
        == cause
    )


def test_prints_that_come_out_of_the_buffer_after_a_crash_do_not_hide_it():
    assert why(traceback("KeyError: 'rye'") + "a shard is read\n" * 150)["error"] == "KeyError: 'rye'"


def test_threads_error_is_not_preferred_to_ctrl_c():
    text = traceback("EOFError", outermost="_bootstrap_inner") * 2 + traceback("KeyboardInterrupt")
    assert brief(text) == ("stopped", "cancelled", None)


def test_error_that_one_process_printed_twice_is_not_that_of_all_ranks():
    assert why(traceback("KeyError: 'rye'") * 2)["summary"] == "A process failed: KeyError: 'rye'"


def test_worker_that_went_on_after_its_exception_does_not_displace_the_drivers():
    workers = traceback("ImportError: no yeast", "(Baker pid=7) ", "load") + "(Baker pid=7) using soda\n" * 2
    assert why(workers + traceback("KeyError: 'rye'"))["error"] == "KeyError: 'rye'"


def test_nan_did_not_begin_on_the_only_rank_whose_log_got_to_that_step():
    text = "[rank0]: step 1 loss 2.5\n[rank1]: step 1 loss 2.5\n[rank0]: step 2 loss nan\n"
    launch = why(
        text + traceback("ValueError: loss is nan", "[rank0]: ") + traceback("ValueError: loss is nan", "[rank1]: ")
    )
    assert (launch["verdict"], launch["cause"], launch["culprits"]) == ("all_failed", "numerics", [])


def test_logged_line_at_the_end_is_a_failure_but_shows_no_fault_of_the_program():
    assert brief(STEPS + "2026-01-05 09:30:00 ERROR the lease was lost\n") == ("error", "program", None)


@pytest.mark.parametrize("place", range(1, 6))
@pytest.mark.parametrize("printed", ["warming up", "Shelf: upper", "Shelf: upper\nwarming up", "loss: 2.5"])
def test_print_inside_a_traceback_is_a_line_of_its_own(printed, place):
    lines = traceback("KeyError: 'rye'").splitlines()
    launch = why("\n".join([*lines[:place], printed, *lines[place:]]) + "\n" + exit_of(0))
    assert (launch["error"], launch["culprits"]) == ("KeyError: 'rye'", [0])
    assert launch["traceback"] == "\n".join(lines)
    assert set(printed.split("\n")) <= {event["message"] for event in merged("out")}


def test_exception_whose_name_does_not_say_so_is_still_found():
    assert why(traceback("Burnt: the loaf") + "cleaning up\n" + exit_of(0))["error"] == "Burnt: the loaf"


@pytest.mark.parametrize("label", ["12: ", " 2: "])
@pytest.mark.parametrize("hook", ["[rank12]: ", ""])
def test_traceback_that_srun_cuts_anywhere_keeps_its_cause(label, hook):
    start = "".join(f"{task}: {line}\n" for line in STEPS.splitlines() for task in (0, 1, 9, 10))
    whole = traceback(OUT_OF_MEMORY, hook)
    for place in range(len(hook) + 1, len(whole) - 1, 3):
        text = f"{whole[:place]}\n{whole[place:]}"
        assert why(start + re.sub(r"(?m)^(?=.)", label, text))["cause"] == "gpu_memory", text


@pytest.mark.parametrize(
    "margin",
    [
        "(VllmWorker rank=1 pid=71) ERROR 01-05 09:30:00 [executor.py:522] ",
        "ERROR 01-05 09:30:00 engine.py:135] ",
        "2026-01-05 09:30:00 | ERROR | stderr | ",
    ],
)
@pytest.mark.parametrize(
    "clients",
    ["EngineDeadError: EngineCore had an issue", "RuntimeError: Engine core initialization failed. See root cause"],
)
def test_engines_error_is_the_cause_and_the_clients_is_not(margin, clients):
    launch = why(traceback("KeyError: 'rye'", margin, outermost="run_engine") + traceback(clients))
    assert (launch["error"], launch["cause"]) == ("KeyError: 'rye'", "program")


@pytest.mark.parametrize("prefix", ["(Baker pid=71) ", "(Baker pid=71, ip=10.0.0.7) "])
def test_workers_import_error_is_preferred_to_the_drivers_assertion(prefix):
    text = traceback("ImportError: no yeast", prefix, outermost="load") + traceback("AssertionError: no baker came")
    assert why(text)["error"] == "ImportError: no yeast"


def test_traceback_that_ray_labels_only_in_its_first_line_is_the_workers():
    outer = "(raylet) " + traceback("RuntimeError: The actor Baker failed to import on the worker:", outermost="task")
    text = outer + "\n" + traceback("ImportError: no yeast", outermost="load") + traceback("AssertionError: no baker")
    assert why(text)["summary"].endswith("ImportError: no yeast")


def test_rank_that_logs_its_traceback_as_text_and_kills_the_job_is_the_only_culprit():
    ranks = [Rank(number).say("step 1 loss 2.5") for number in range(4)]
    ranks[2].say("the scheduler failed: " + traceback("KeyError: 'rye'", outermost="serve"), "ERROR")
    Path("logs/out").write_text("".join(exit_of(rank, -9).replace("(pid: 7", "(pid: 100") for rank in range(4)))
    for paths in (["logs"], [rank.path for rank in ranks]):
        [launch] = launches(*paths)
        assert (launch["culprits"], launch["error"]) == ([2], "KeyError: 'rye'")


@pytest.mark.parametrize("function", ["__del__", "_exit_function", "_clean_up_worker"])
def test_data_loaders_worker_that_is_killed_in_the_tear_down_is_no_failure(function):
    killed = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."
    assert brief(STEPS + traceback(killed, outermost=function)) == ("unknown", None, None)
    assert brief(STEPS + "Training completed.\n" + traceback(killed)) == ("unknown", None, None)
    assert brief(STEPS + traceback(killed)) == ("error", "data_loader", "fix")


@pytest.mark.parametrize(
    ("error", "cause", "action"),
    [
        ("ray.train.PreemptionError: the workers must leave", "preempted", "retry"),
        ("ray.exceptions.NodeDiedError: its node is gone", "node_failure", "replace_node"),
        ("ray.exceptions.ActorDiedError: the actor's node was preempted", "preempted", "retry"),
        ("ray.exceptions.ActorDiedError: the actor's node was terminated unexpectedly", "node_failure", "replace_node"),
        ("ray.exceptions.LocalRayletDiedError: The task's local raylet died.", None, None),
        ("ray.exceptions.ActorUnavailableError: The actor a1 is unavailable", None, None),
        ("ray.exceptions.ObjectLostError: Failed to retrieve it", None, None),
        ("ray.exceptions.GetTimeoutError: Get timed out", None, None),
        ("torch.distributed.DistBackendError: NCCL error in: a.cpp:1, internal error", None, None),
        ("torch.distributed.DistStoreError: barrier timeout after 300s", "timeout", "retry"),
        ("torch.distributed.DistStoreError: Wait timeout", "timeout", "retry"),
        ("torch.distributed.DistStoreError: something new", None, None),
        ("RuntimeError: NCCL Error 3: internal error", None, None),
        ("RuntimeError: CUDA unknown error - this may be due to the environment", None, None),
        ("RuntimeError: No CUDA GPUs are available", None, None),
        ("requests.exceptions.ConnectionError: the hub is away", "program", None),
        ("requests.exceptions.HTTPError: 503 Server Error", "program", None),
        ("requests.exceptions.HTTPError: 404 Client Error", "program", "fix"),
        ("ray.tune.error.TuneError: Trials did not complete", None, None),
        ("OSError: [Errno 113] No route to host", "program", None),
        ("botocore.exceptions.ClientError: An error occurred (SlowDown)", "program", None),
        ("concurrent.futures.process.BrokenProcessPool: A process was terminated abruptly", "program", None),
        ("DistillationError: the teacher has another vocabulary", "program", "fix"),
        ("RuntimeError: Error(s) in loading state_dict for FeatureStore", "program", "fix"),
        ("TypeError: all_gather() takes a list", "program", "fix"),
    ],
)
def test_fix_needs_evidence_that_the_program_is_at_fault(error, cause, action):
    launch = why(STEPS + traceback(error, "[rank1]: ") + exit_of(1))
    assert (launch["cause"], launch["action"]) == (cause, action)
    assert "shows neither" not in launch["summary"]


def test_unknown_runtime_error_has_no_action_only_if_it_was_raised_in_a_collective():
    in_torch = traceback("RuntimeError: odd", file="/lib/torch/distributed/distributed_c10d.py")
    assert (brief(in_torch)[1:], brief(traceback("RuntimeError: odd"))[1:]) == ((None, None), ("program", "fix"))


@pytest.mark.parametrize(
    ("warning", "error", "cause"),
    [
        (
            "NET/IB : mlx5_0:1 Got async error event: port error",
            "Watchdog caught collective operation timeout",
            "network",
        ),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory", "NCCL error in: a.cpp:1, unhandled cuda", "gpu_fault"),
    ],
)
def test_nccls_own_warning_explains_the_error_that_follows(warning, error, cause):
    text = f"{STEPS}n1:71:72 [0] a.cc:1 NCCL WARN {warning}\n" + traceback(f"DistBackendError: {error}", "[rank1]: ")
    assert why(text + exit_of(1))["cause"] == cause


def test_error_after_a_ranks_own_timeout_follows_from_that():
    timeout = "[rank1]:[E105 09:30:00.1 a.cpp:1] [Rank 1] Watchdog caught collective operation timeout\n"
    launch = why(timeout + traceback("RuntimeError: the size overflowed", "[rank1]: ") + exit_of(1, -6))
    assert (launch["cause"], launch["victims"]) == ("timeout", [1])


def test_ranks_traceback_just_before_deepspeeds_exit_line_says_why():
    text = DEEPSPEED_START + traceback("KeyError: 'rye'", "[rank0]: ") + STEPS + DEEPSPEED_EXIT
    assert (why(text)["error"], why(text)["culprits"]) == ("KeyError: 'rye'", [0])


def test_script_that_says_the_training_has_finished_hides_no_failure():
    text = STEPS + traceback("KeyError: 'rye'", "[rank0]: ") + DEEPSPEED_EXIT + "Training finished.\n"
    assert why(text)["error"] == "KeyError: 'rye'"


def test_refusal_of_a_program_whose_name_has_spaces_says_why():
    launch = why("usage: Bake a loaf [-h]\nBake a loaf: error: unrecognized arguments: --rye\n" + exit_of(0, 2))
    assert "--rye" in launch["error"] and "command line" in launch["advice"]


@pytest.mark.parametrize("earlier", [0, 2])
def test_error_in_stderr_explains_the_launchers_line_in_stdout(earlier):
    Path("job.out").write_text((DEEPSPEED_START + DEEPSPEED_EXIT) * (earlier + 1))
    syntax_error = '  File "bake.py", line 3\n    oven(\n        ^\nSyntaxError: invalid syntax\n'
    Path("job.err").write_text(traceback("KeyError: 'rye'") * earlier + syntax_error)
    found = launches("job.out", "job.err")
    assert (len(found), found[-1]["error"]) == (earlier + 1, "SyntaxError: invalid syntax")


def test_earlier_error_in_stderr_is_not_that_of_a_launch_which_goes_well():
    Path("job.out").write_text(DEEPSPEED_START + DEEPSPEED_EXIT + DEEPSPEED_START + STEPS)
    Path("job.err").write_text(traceback("KeyError: 'rye'"))
    assert [launch["verdict"] for launch in launches("job.out", "job.err")] == ["error", "unknown"]


@pytest.mark.parametrize("end", [CANCELLED, traceback("KeyError: 'rye'") + exit_of(0)], ids=["cancelled", "failed"])
def test_file_that_goes_on_as_it_began_has_another_launch(end):
    launch = why(OPENING + end + OPENING + traceback("ValueError: burnt"))
    assert (launch["launch"], launch["error"]) == (2, "ValueError: burnt")
    assert why(OPENING + end + OPENING.partition("\n")[0])["launch"] == 1


@pytest.mark.parametrize("start", ["Started a local Ray instance.", "Connected to Ray cluster."])
def test_ray_that_starts_again_after_an_error_begins_a_launch(start):
    launch = why(f"{start}\n" + traceback("KeyError: 'rye'") + f"{start}\n{STEPS}")
    assert (launch["launch"], launch["verdict"]) == (2, "unknown")


@pytest.mark.parametrize("late", ["a shelf is ready", "2026-01-05 09:30:05 INFO step 4 loss 2.5", "step 4 loss 2.5"])
@pytest.mark.parametrize("prefix", ["[default0]:", "[rank0]:"])
def test_output_that_comes_out_after_the_failure_begins_no_launch(prefix, late):
    start = f"{prefix}2026-01-05 09:30:00 INFO step 1 loss 2.5\n"
    launch = why(start + traceback("KeyError: 'rye'", "[default1]:[rank1]: ") + exit_of(1) + f"{prefix}{late}\n")
    assert (launch["launch"], launch["error"]) == (1, "KeyError: 'rye'")


@pytest.mark.parametrize(
    ("line", "rank", "message"),
    [
        ("[Rank 3] ready", 3, "[Rank 3] ready"),
        ("2026-01-05 09:30:00 INFO [rank: 3] ready", 3, "[rank: 3] ready"),
        ("[2026-01-05 09:30:00 TP2] ready", 2, "[TP2] ready"),
        ("[2026-01-05 09:30:00 DP1 TP2] ready", None, "[DP1 TP2] ready"),
    ],
)
def test_rank_in_a_lines_own_brackets_is_learnt_and_they_stay_whole(line, rank, message):
    Path("out").write_text(f"{line}\n")
    [event] = merged("out")
    assert (event["message"], event["ranks"]) == (message, [] if rank is None else [rank])


def test_line_without_a_year_takes_that_of_its_neighbours():
    lines = ["W1231 23:59:58.000000 7 a.py:1] a", "2021-12-31 23:59:59 INFO b", "W0101 00:00:01.000000 7 a.py:1] c"]
    Path("out").write_text("\n".join(lines) + "\n")
    assert [event["timestamp"][:10] for event in merged("out")] == ["2021-12-31", "2021-12-31", "2022-01-01"]


def test_step_with_the_first_time_in_the_file_does_not_hide_the_crash_above_it():
    steps = "[rank1]: step 1 loss 2.5\n[rank1]: 2026-01-05 09:30:02,000 INFO step 2 loss 2.5\n"
    launch = why(traceback("ValueError: bad", "[rank1]: ") + steps)
    assert (launch["verdict"], launch["culprits"]) == ("error", [1])


def test_step_without_a_time_adds_no_years_to_the_time_that_was_lost():
    def logged(minute, step):
        return f"[rank0]: 2026-01-05 09:{minute}:00,000 INFO step {step} loss 2.5\n"

    banner = "Setting OMP_NUM_THREADS environment variable\n"
    failed = "[rank0]: step 1 loss 2.5\n" + logged(30, 8) + logged(31, 9) + traceback("KeyError: 1", "[rank0]: ")
    Path("out").write_text(banner + failed + exit_of(0) + banner + logged(40, 5) + logged(41, 6))
    found = json.loads(command("launches", "--json", "out", status=None)[0])
    assert len(found["launches"]) == 2 and found["totals"]["lost_s"] < 3600
