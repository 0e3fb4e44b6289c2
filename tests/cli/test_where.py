"""The answer leads with the program's own innermost line."""

from pathlib import Path

import pytest

from logs import Rank, command, launches

HEADER = "Traceback (most recent call last):"
CAUSED = "\nThe above exception was the direct cause of the following exception:\n"
HANDLED = "\nDuring handling of the above exception, another exception occurred:\n"
LIBRARY = "/opt/conda/envs/a/lib/python3.11/site-packages"


def at(file, line, function):
    return f'  File "{file}", line {line}, in {function}\n    code_of_{line}()'


MAIN, STEP = at("/app/train.py", 90, "<module>"), at("/app/train.py", 41, "step")
TORCH, LOADER = at(f"{LIBRARY}/torch/nn/linear.py", 125, "forward"), at(f"{LIBRARY}/loader.py", 7, "fetch")
OTHER = at("/app/save.py", 12, "clean_up")


def place_in(*lines):
    Path("job.out").write_text("\n".join(lines) + "\n")
    where = launches("job.out")[0]["where"]
    return where and (where["file"], where["line"])


@pytest.mark.parametrize("prefix", ["", "[rank1]: "], ids=["no rank", "a rank"])
def test_text_shows_the_line_its_callers_and_the_library_in_which_it_ended(prefix):
    trace = "\n".join([HEADER, MAIN, STEP, *[LOADER] * 9, TORCH, "KeyError: 1"])
    Path("job.out").write_text("".join(f"{prefix}{line}\n" for line in trace.splitlines()))
    assert (
        '  where       File "/app/train.py", line 41, in step\n'
        "                code_of_41()\n"
        "              called from train.py:90 in <module>\n"
        "              ends in torch/nn/linear.py:125 in forward\n"
    ) in command("why", "job.out", status=1)[0]


@pytest.mark.parametrize(
    "file",
    [
        "/app/.venv/lib/python3.12/site-packages/peft/model.py",
        ".venv/lib/python3.12/site-packages/peft/model.py",
        "/usr/lib/python3/dist-packages/yaml/reader.py",
        "/opt/conda/lib/python3.10/json/decoder.py",
        r"C:\Users\a\miniconda3\Lib\json\decoder.py",
        "/opt/pytorch/pytorch/torch/nn/modules/module.py",
        "/app/.venv/bin/accelerate",
        "python/ray/_raylet.pyx",
        "/tmp/torchinductor_a/xy/cxy.py",
        "/root/.cache/huggingface/modules/transformers_modules/a/modeling.py",
        "<frozen importlib._bootstrap>",
        "<string>",
    ],
)
def test_library_is_known_wherever_it_lives(file):
    assert place_in(HEADER, MAIN, STEP, at(file, 5, "f"), "KeyError: 1") == ("/app/train.py", 41)


@pytest.mark.parametrize("file", ["/home/a/torch/fit.py", "/app/bin/fit.py", "/app/lib/fit.py", "fit.py"])
def test_program_is_no_library_for_its_folders_name(file):
    assert place_in(HEADER, MAIN, at(file, 5, "f"), TORCH, "KeyError: 1") == (file, 5)


SHAPES = {
    "a library wraps it": [HEADER, LOADER, STEP, "KeyError: 1", CAUSED, HEADER, MAIN, LOADER, "LoadError: no"],
    "a library wraps its own": [HEADER, LOADER, "KeyError: 1", CAUSED, HEADER, MAIN, STEP, LOADER, "LoadError: no"],
    "a bug in a handler": [HEADER, OTHER, "KeyError: 1", HANDLED, HEADER, MAIN, STEP, "NameError: x"],
    "the clean-up fails too": [
        *(HEADER, MAIN, STEP, TORCH, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
        *(HANDLED, HEADER, MAIN, OTHER, "NameError: x"),
    ],
    "a DataLoader's worker": [
        *(HEADER, MAIN, LOADER, "KeyError: Caught KeyError in DataLoader worker process 0."),
        *(f"Original {HEADER}", LOADER, STEP, TORCH, "KeyError: 1"),
    ],
    "only libraries in the worker": [
        *(HEADER, MAIN, STEP, LOADER, "KeyError: Caught KeyError in DataLoader worker process 0."),
        *(f"Original {HEADER}", *[LOADER] * 9, "KeyError: 1"),
    ],
    "a Ray task": [
        *(HEADER, MAIN, LOADER, "ray.exceptions.RayTaskError(KeyError): ray::step() (pid=61, ip=10.0.0.1)"),
        *(STEP, TORCH, "KeyError: 1"),
    ],
    "a spawned process": [
        *(HEADER, MAIN, LOADER, "torch.multiprocessing.spawn.ProcessRaisedException: ", ""),
        *("-- Process 1 terminated with the following error:", HEADER, LOADER, STEP, TORCH, "KeyError: 1"),
    ],
    "a syntax error": [HEADER, MAIN, '  File "/app/train.py", line 41', "    a = = 1", "SyntaxError: invalid syntax"],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_line_is_that_of_the_exception_that_counts(shape):
    assert place_in(*SHAPES[shape]) == ("/app/train.py", 41)


def test_rank_files_have_it_too():
    Rank(0, 1).crash("KeyError: 1", frame="\n".join([MAIN, STEP, TORCH]).strip())
    assert launches()[0]["where"] == {"file": "/app/train.py", "line": 41, "function": "step"}


def test_traceback_of_libraries_alone_is_shown_by_its_end():
    assert place_in(HEADER, at(f"{LIBRARY}/serve.py", 3, "<module>"), TORCH, "KeyError: 1") is None
    assert 'linear.py", line 125, in forward' in command("why", "job.out", status=1)[0]
