"""Known secrets are scrubbed from all that rankfilter writes, and ordinary text is not."""

import logging
import os
from pathlib import Path

import pytest

import rankfilter

import jobs

VALUE = "correct-horse-battery"
SHAPES = [
    "hf_" + "aB3" * 12,
    "sk-proj-" + "aB3" * 12,
    "ghp_" + "aB3" * 12,
    "AKIA" + "AB34" * 4,
    "xoxb-1234-" + "aB3" * 5,
    "eyJhbGciOiJI.eyJzdWIiOiIx.c2lnbmF0dXJl",
    "Bearer " + "aB3" * 8,
]
ORDINARY = [
    "tokens=512 max_tokens: 4096",
    'eos_token="</s>" pad_token=<|endoftext|>',
    "{'hub_token': None, 'password': ''}",
    "loss_per_token=0.6666666666666666 ms/token=33.333333333333336ms nll_per_token=1234567890e-05",
    "image_token=image_placeholder_0 authorization: failed",
    "tcp://node1:29500,user@host",
    "rlhf_" + "0a" * 20,
    "task-" + "a1" * 20,
    "risk-assessment-for-the-whole-cluster",
    "sort_key=length, primary_key: id",
    "https://host:8080/a@b",
    "the password was wrong",
    "commit " + "0a" * 20,
]


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_API_KEY", "MY_SECRET_THING", "DB_PASSWORD"])
def test_value_of_a_variable_is_in_nothing_that_we_write(name):
    code = f"""
        import warnings
        value = os.environ["{name}"]
        log.info("using %s", value, extra={{"url": f"/?{{value}}", "deep": {{value: [ValueError(value)]}}}})
        warnings.warn(value), log.error("failed", stack_info=True)
        raise OSError(value)
    """
    start = "import logging, os; log = logging.getLogger('job')"
    for rank, format in enumerate(["json", "text"]):
        result = jobs.under_run(start, code, flags=["--format", format], status=1, env={"RANK": rank, name: VALUE})
        file = Path(f"logs/default-{rank}.jsonl").read_text()
        assert VALUE not in result.stderr + file
        assert "using ***" in result.stderr and '"exc_message":"***"' in file


def test_variable_that_is_set_later_counts_from_then_on(console, log):
    log.info("first")
    os.environ["LATE_TOKEN"] = "set-after-the-start-1"
    log.info("using set-after-the-start-1")
    os.environ["LATE_TOKEN"] = "set-after-the-start-2"
    log.info("using set-after-the-start-2")
    assert console.messages == ["first", "using ***", "using ***"]


@pytest.mark.parametrize("value", ["short", "/run/secrets/my-token", "~/.ssh/id_ed25519", "<|endoftext|>"])
def test_short_value_and_path_are_no_secrets(console, log, value):
    os.environ["SOME_TOKEN"] = value
    log.info("using %s", value)
    assert console.messages == [f"using {value}"]


@pytest.mark.parametrize("token", SHAPES)
def test_token_of_a_known_shape_is_scrubbed(console, log, token):
    log.info("sent (%s)", token, extra={"sent": [token]})
    assert [(record["message"], record["sent"]) for record in console.records] == [("sent (***)", ["***"])]


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("password=b'abc' api_key=['abc']", "password=b'***' api_key=['***']"),
        ("password: abc, user: ada", "password: ***, user: ada"),
        ("Authorization: Basic YWRhOmFiYw==", "Authorization: Basic ***"),
        (f"\x1b[1m{SHAPES[0]} a%3D{SHAPES[0]} a\\n{SHAPES[0]}", "\x1b[1m*** a%3D*** a\\n***"),
        ("postgres://ada:s3cret@db/train", "postgres://ada:***@db/train"),
        ("Namespace(lr=0.1, api_key='abc def')", "Namespace(lr=0.1, api_key='***')"),
        ('{"password": "abc", "user": "ada"}', '{"password": "***", "user": "ada"}'),
    ],
)
def test_password_in_a_text_is_scrubbed(console, log, text, scrubbed):
    log.info(text)
    assert console.messages == [scrubbed]


def test_field_that_is_named_like_a_secret_is_scrubbed(console, log):
    log.info("hello", extra={"password": 1234, "config": {"openai_api_key": "x", "tokens": 512, "eos_token": "</s>"}})
    [record] = console.records
    assert (record["password"], record["config"]) == (
        "***",
        {"openai_api_key": "***", "tokens": 512, "eos_token": "</s>"},
    )


@pytest.mark.parametrize("preset", [None, "ecs"])
def test_secret_in_the_name_of_a_field_is_scrubbed(preset):
    record = logging.makeLogRecord({"msg": {SHAPES[0]: 1}, SHAPES[1]: 2})
    line = jobs.strict(rankfilter.JsonFormatter(preset=preset).format(record))
    assert list(line.items())[-2:] == [("***", 1), ("_***", 2)]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_stays(console, log, text):
    log.info(text, extra={"text": text})
    assert [(record["message"], record["text"]) for record in console.records] == [(text, text)]


def test_users_patterns_are_scrubbed_in_each_set_up():
    say = "import logging; logging.error('patient P-1234', extra={'who': 'P-99'})"
    config = {"filters": {"rank": {"()": "rankfilter.RankFilter", "mask": [r"P-\d+"]}}, "version": 1}
    config["handlers"] = {"console": {"class": "rankfilter.ConsoleHandler"}}
    config["root"] = {"filters": ["rank"], "handlers": ["console"]}
    for result in [
        jobs.under_run(say, flags=["--mask", "nothing", "--mask", r"P-\d+", "--stdio"]),
        jobs.python(r"import rankfilter; rankfilter.configure(mask=[r'P-\d+'])", say),
        jobs.python(f"import logging.config; logging.config.dictConfig({config})", say),
    ]:
        assert "patient ***" in result.stderr and "P-" not in result.stderr


def test_printed_secret_is_scrubbed_in_the_file():
    jobs.under_run("print('patient P-1234')", flags=["--mask", r"P-\d+", "--stdio"], env={"RANK": 0})
    assert jobs.messages(jobs.read("logs/default-0.jsonl")) == ["patient ***"]


def test_reset_takes_the_users_patterns_back(capsys):
    rankfilter.configure(mask=r"P-\d+")
    rankfilter.reset()
    assert "P-1" in rankfilter.JsonFormatter().format(logging.makeLogRecord({"msg": "P-1"}))


@pytest.mark.parametrize(
    ("mask", "error"),
    [(["("], "cannot read '\\('"), ("a*", "matches an empty text"), (3, "3"), ("a{99999999999}", "too large")],
)
def test_bad_pattern_is_refused(mask, error):
    with pytest.raises(ValueError, match=f"^mask: .*{error}"):
        rankfilter.configure(mask=mask)
