"""The end record has the status and the exception, in every set-up."""

import sys
from pathlib import Path

import pytest

import jobs
from logs import compared, launches

WAYS = {
    "dictConfig": lambda *code, **options: jobs.python(jobs.SET_UP, *code, **options),
    "configure": lambda *code, **options: jobs.python(
        "import sys, rankfilter; rankfilter.configure(log_dir='logs')", *code, **options
    ),
    "run": lambda *code, **options: jobs.under_run("import sys", *code, **options),
}
CAUGHT = """
    try:
        raise OSError("the disk is full")
    except OSError:
        sys.exit(1)
"""
HYDRA = """
    import hydra, logging
    @hydra.main(version_base=None)
    def main(config):
        {set_up}
        logging.getLogger("job").info("starting")
        if config.x != 2:
            raise OSError(f"job {{config.x}} broke")
    main()
"""
ALONE = {"RANK": 0, "WORLD_SIZE": 1}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def why(folder="logs"):
    return launches(folder)[-1]


@every_way
@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        ("pass", 0, None),
        ("sys.exit()", 0, None),
        ("exit(3)", 3, None),
        ("sys.exit('no data')", 1, "no data"),
        ("try: sys.exit(3)\nexcept SystemExit: pass", 0, None),
        ("raise OSError('the disk is full')", 1, "OSError: the disk is full"),
        (CAUGHT, 1, "OSError: the disk is full"),
    ],
    ids=["end", "exit", "status", "text", "exit is caught", "exception", "exception is caught"],
)
def test_end_record_has_the_status_and_the_cause(way, code, status, cause):
    way(code, status=status, env=ALONE)
    end = jobs.read("logs/default-0.jsonl", notes=True)[-1]
    assert (end["lifecycle"], end["status"], end.get("cause")) == ("end", status, cause)


@every_way
def test_why_claims_no_success_where_python_hides_the_status(way):
    way("raise SystemExit(3)", status=3, env=ALONE)
    assert why()["verdict"] == "unknown"


@pytest.mark.parametrize("set_up", ["dictConfig", "run"])
def test_crash_that_hydra_catches_is_the_verdict(set_up):
    load = "; ".join(jobs.SET_UP.strip().splitlines()) if set_up == "dictConfig" else "pass"
    run = [*jobs.RANKFILTER, "run", "--"] if set_up == "run" else []
    jobs.run(*run, sys.executable, jobs.script(HYDRA.format(set_up=load)), "+x=1", status=1, env=ALONE)
    answer = why()
    assert answer["verdict"] == "error" and "OSError: job 1 broke" in answer["summary"]


@pytest.mark.parametrize("env", [ALONE, {}], ids=["a rank", "no rank"])
@pytest.mark.parametrize("is_under_run", [True, False])
@pytest.mark.exhaustive
def test_each_job_of_a_hydra_sweep_in_one_file_is_a_launch_with_its_own_arguments(is_under_run, env):
    program = jobs.script(
        HYDRA.format(set_up="pass" if is_under_run else "import rankfilter; rankfilter.configure(log_dir='logs')")
    )
    before = [*jobs.RANKFILTER, "run", "--"] if is_under_run else []
    jobs.run(*before, sys.executable, program, "-m", "+x=1,2,3", status=1, env=env)
    assert [launch["error"] for launch in launches()] == ["OSError: job 1 broke", None, "OSError: job 3 broke"]
    assert compared()["setup"] == [{"name": "+x", "a": "2", "b": "3"}]


def test_each_job_of_a_hydra_sweep_keeps_its_own_error():
    options = ["-m", "+x=1,2,3", "hydra.sweep.dir=sweep", "hydra.searchpath=[pkg://rankfilter]"]
    program = jobs.script(HYDRA.format(set_up="pass"))
    jobs.run(sys.executable, program, *options, "hydra/job_logging=rankfilter", status=1, env=ALONE)
    first, second, third = (why(next(Path(f"sweep/{job}").rglob("*.jsonl"))) for job in range(3))
    assert "job 1 broke" in first["summary"] and second["verdict"] == "ok" and "job 3 broke" in third["summary"]
