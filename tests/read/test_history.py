"""What earlier launches change in the action of a verdict."""

import itertools

import pytest

from logs import Rank, command, job, launches, listed

GPU_FAULT = "RuntimeError: CUDA error: unspecified launch failure"
TIMEOUT = "RuntimeError: Timed out waiting 3000ms for recv operation"
TIME_LIMIT = "error: *** JOB 7 ON n1 CANCELLED AT 2026-01-05T09:{:02d}:50 DUE TO TIME LIMIT ***"


def actions():
    found = [launch["action"] for launch in launches()]
    assert [launches("--launch", number, "logs")[0]["action"] for number in range(1, len(found) + 1)] == found
    return found


def hang(steps, at, line=7, late=1):
    """Two nodes of two ranks. All but one time out."""
    for number in range(4):
        rank = Rank(number, at=at, pid=int(at) + number + 1, node=f"gpu-{number // 2}")
        for step in steps:
            rank.say(f"step {step}")
        if number != late:
            rank.crash(TIMEOUT, frame=f'File "train.py", line {line}, in main')


def test_node_that_is_blamed_again_is_to_be_replaced():
    for number in range(3):
        job(range(10 * number, 10 * number + 9), at=100 * number, ending=GPU_FAULT)
    assert actions() == ["retry", "replace_node", "replace_node"]
    assert "without gpu-0, which launches 1-2 blamed too" in launches()[-1]["advice"]
    assert command("why", "--action", "logs", status=1)[0] == "replace_node gpu-0\n"


@pytest.mark.parametrize(("node", "short"), [("gpu-7.cluster.example", "gpu-7"), ("10.0.3.7", "10.0.3.7")])
def test_action_names_a_node_without_its_domain_but_keeps_an_address_whole(node, short):
    job(range(9), ending=GPU_FAULT, node=node)
    assert command("why", "--action", "logs", status=1)[0] == f"retry {short}\n"


def test_gpu_fault_at_one_step_is_the_nodes_on_the_same_node_and_the_programs_on_another():
    for at, node in ((0, "gpu-1"), (100, "gpu-1"), (200, "gpu-2")):
        job(range(9), at=at, ending=GPU_FAULT, node=node)
    assert actions() == ["retry", "replace_node", "fix"]


def test_faults_on_other_nodes_with_progress_stay_retry_however_many():
    for number in range(7):
        job(range(10 * number, 10 * number + 9), at=100 * number, ending=GPU_FAULT, node=f"gpu-{number}")
    assert actions() == ["retry"] * 7


@pytest.mark.parametrize(
    ("second", "action"),
    [
        ({"steps": range(9)}, "fix"),
        ({"steps": range(9), "late": 3}, "fix"),
        ({"steps": range(9), "line": 8, "late": 3}, "retry"),
        ({"steps": range(5, 20), "late": 3}, "retry"),
        ({"steps": range(5), "late": 3}, "retry"),
        ({"steps": range(5, 20)}, "replace_node"),
    ],
    ids=str,
)
def test_timeout_at_the_same_place_without_progress_is_to_be_fixed(second, action):
    hang(range(9), at=0), hang(**second, at=100)
    assert actions() == ["retry", action]


def test_third_timeout_without_progress_is_to_be_fixed_at_whatever_step():
    hang(range(9), at=0), hang(range(5), at=100, late=3), hang(range(7), at=200, late=3)
    assert actions()[-1] == "fix"


def test_timeouts_before_the_first_step_are_to_be_fixed_the_second_time():
    hang([], at=0), hang([], at=100)
    assert actions() == ["retry", "fix"]


def test_error_that_a_rerun_got_past_is_not_to_be_fixed_until_it_stops_the_job_twice():
    for at, steps in ((0, range(9)), (100, range(5, 30)), (200, range(25, 30))):
        job(steps, at=at, ending="OSError: shard 7 is unreadable")
    assert actions() == ["fix", "retry", "fix"]
    assert "Launch 1 had this error too, and a rerun got past it" in launches()[1]["advice"]


def test_error_that_a_whole_launch_in_between_did_not_have_is_not_to_be_fixed():
    job(range(9), ending="OSError: no shard"), job(range(30), at=100), job(range(9), at=200, ending="OSError: no shard")
    assert actions() == ["fix", None, "retry"]


def test_another_error_another_program_and_a_job_at_the_same_time_teach_nothing():
    job(range(9), ending="OSError: no shard", start={"setup": {"command": ["a.py"]}})
    job(range(20), at=100, ending="KeyError: 3", start={"setup": {"command": ["a.py"]}})
    job(range(30), at=200, ending="KeyError: 3", start={"setup": {"command": ["b.py"]}})
    job(range(40), at=201, ending="KeyError: 3", start={"setup": {"command": ["b.py"]}}, folder="logs/b", run_id="b")
    assert actions() == ["fix"] * 4


def test_points_of_a_sweep_are_no_retries_of_each_other_but_a_launch_that_resumes_is():
    for number, (steps, rate) in enumerate([(range(9), "1"), (range(9), "2"), (range(5), "3"), (range(2, 5), "4")]):
        start = {"setup": {"command": ["python", "a.py", "--lr", rate]}}
        job(steps, at=100 * number, ending=GPU_FAULT, node=f"gpu-{number}", start=start)
    assert actions() == ["retry", "retry", "retry", "fix"]


def test_later_epoch_is_progress_though_its_step_is_lower():
    for number, (first, last) in enumerate([((0, 0), (3, 7)), ((3, 0), (7, 5)), ((7, 0), (12, 3))]):
        rank = Rank(0, 1, at=1000 * number, pid=number + 1, node=f"gpu-{number}")
        for epoch, step in (own for own in itertools.product(range(13), range(10)) if first <= own <= last):
            rank.say(f"epoch {epoch} step {step}")
        rank.crash(GPU_FAULT)
    assert actions() == ["retry"] * 3
    assert listed()["totals"]["steps_redone"] == 8 + 6


def test_failures_at_other_times_between_two_lines_are_not_at_the_same_step():
    for number, delay in enumerate([20, 400]):
        Rank(0, 1, at=1000 * number, pid=number + 1, node=f"gpu-{number}").say("step 1000").crash(GPU_FAULT, delay)
    assert actions() == ["retry", "retry"]


def test_a_bug_on_one_node_never_blames_the_node():
    for at in (0, 100):
        job(range(9), at=at, ending="KeyError: 3")
    assert actions() == ["fix", "fix"] and "same way in launch 1" in launches()[1]["advice"]


@pytest.mark.parametrize(("resumes", "action"), [(10, "retry"), (0, "fix")])
def test_time_limit_is_retried_while_the_job_gets_on(resumes, action):
    for number in range(2):
        job(range(resumes * number, resumes * number + 9), at=600 * number, ending=None, run_id=f"6{number}")
        with open(f"logs/slurm-6{number}.out", "w") as console:
            print(TIME_LIMIT.format(30 + 10 * number), file=console)
    assert actions() == ["retry", action]


def test_five_different_failures_without_a_new_step_end_the_retries():
    for number in range(6):
        job(
            range(9), at=100 * number, ending=GPU_FAULT, node=f"gpu-{number}", frame=f'File "a.py", line {number}, in f'
        )
    assert actions() == ["retry"] * 5 + [None]
    assert command("why", "--action", "logs", status=1)[0] == "none gpu-5\n"


@pytest.mark.parametrize(("seconds", "last_actions"), [(5 * 3600, ["retry", "retry"]), (60, [None, None])])
def test_job_that_logs_no_step_is_retried_as_long_as_each_launch_lasts_for_hours(seconds, last_actions):
    for number in range(6):
        rank = Rank(0, 1, at=20_000 * number, pid=number + 1, node=f"gpu-{number}").say("training")
        rank.crash(GPU_FAULT, seconds, frame=f'File "a.py", line {number}, in f')
    assert actions() == ["retry"] * 4 + last_actions
