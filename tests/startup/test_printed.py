"""Which printed lines are errors, and that cutting text into entries and saving them loses nothing."""

import logging
import random

import pytest

from rankfilter import JsonFormatter
from rankfilter.startup.printed.levels import KNOWN_ERRORS, level_of
from rankfilter.startup.printed.sorter import DRAWN, Sorter
from rankfilter.write.format.bare_lines import BareLines
from rankfilter.write.own_records import own_record
from rankfilter.write.stamps import STAMP, own_origin

import jobs

ERRORS = """
ERROR: shard missing
ERROR: nan loss at step 5
ERROR: rate limit exceeded
ERROR: 10.0.0.5 unreachable
Error: None of the shards loaded
FATAL: 2/8 shards unreadable
Error: 0.5 GB left on disk
connection error: 10.0.0.5 is unreachable
ValueError: 0.5 is no valid size
[ERROR] shard missing
[rank 3] ERROR shard missing
2026-01-05 09:30:00 | CRITICAL | no disk
FATAL no disk
Error: no such option
error: unrecognized arguments
Error 404: not found
❌ Error loading a.png
Rank 2: error while reading shard 7: timeout
Worker 1 failed to read a batch
Failed to open a.bin
Could not find the checkpoint
An error occurred while saving
Exception in thread Thread-1:
Exception ignored in: <function _Iter.__del__ at 0x7f>
skipping a batch after ValueError('bad shape')
KeyError: 5
torch.OutOfMemoryError: CUDA out of memory.
AssertionError
train.py: error: argument --lr: invalid float value: 'x'
{"level": "error", "event": "no shard"}
time=09:30 level=error msg="no shard"
2026-01-05 09:30:00 [error    ] no shard
[E105 09:30:00.1 Pair.cpp:7] broke
gpu-07:41:52 [0] net_ib.cc:1696 NCCL WARN NET/IB : Got completion with error 12
==41==ERROR: AddressSanitizer: heap-use-after-free
python: a.c:7: main: Assertion `x > 0' failed.
WARNING: skipping a batch: CUDA out of memory
"""
NO_ERRORS = """
iter 10: loss 2.31, time 80ms, mfu 1.2%
error: 0.05
Error: 0.05 (best 0.04)
the test error: 0.3 after one epoch
val error: nan
Error rate on the test set is 3%
[epoch 3] relative error: 1e-05, top-1 error: 23%
mean error per class: [0.1, 0.2]
test error: tensor(0.31)
MeanAbsoluteError: 0.31
  (metric): MeanSquaredError()
assertion checks: 0 failed
Failed: 0
no errors found
{'log_level': 'ERROR', 'error_if_nonfinite': False}
NCCL_DEBUG=ERROR
  log_level ....................... ERROR
  exception_on_nan ................ False
Saving a checkpoint to out/error-analysis
INFO: optional import failed: no module named apex
gpu-07:41:52 [0] NCCL INFO NET/Plugin: Failed to find ncclNetPlugin_v8 symbol
  File "train.py", line 7, in main
"""
WARNINGS = """
WARNING: using slow attention
train.py:7: UserWarning: failed to use the fast path
[W105 09:30:00.1 socket.cpp:7] cannot resolve the host
"""


@pytest.mark.parametrize(("lines", "level"), [(ERRORS, "ERROR"), (NO_ERRORS, "INFO"), (WARNINGS, "WARNING")], ids=len)
def test_level_of_a_line(lines, level):
    found = {line: logging.getLevelName(level_of(line)) for line in lines.strip("\n").split("\n")}
    assert found == dict.fromkeys(found, level)


def test_every_error_that_why_knows_is_one():
    examples = [(sign, line) for sign in KNOWN_ERRORS for line in sign.example.split("\n") if sign.regex.search(line)]
    assert len(examples) > 100 and [line for _, line in examples if level_of(line) < logging.ERROR] == []


@pytest.mark.parametrize("sees_each_write", [True, False])
def test_every_line_is_in_one_entry_however_it_is_cut_and_flushed(sees_each_write):
    chance = random.Random(7)
    others = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    f()", "", "[rank1]: x", " "]
    for _ in range(300):
        lines = chance.choices([*(ERRORS + NO_ERRORS).split("\n"), *others * 8], k=12)
        text, sorter, entries = "\n".join(lines), Sorter("stdio", sees_each_write), []
        cuts = sorted(chance.sample(range(len(text)), 6))
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            entries += sorter.take(text[start:end]) + (sorter.flush() if chance.random() < 0.3 else [])
        kept = "".join(text for _, _, text, _ in entries + sorter.finish())
        assert "".join(kept.split()).replace("[rank1]:", "") == "".join(text.split()).replace("[rank1]:", "")


def test_no_text_makes_the_sorter_raise_or_hold_much():
    chance, sorter = random.Random(7), Sorter("stdio", sees_each_write=True)
    pieces = ["\r", "\n", "\x1b[1A", "\x1b[A", "\x1b", "\0", "\udcff", "a", "Error: ", "[rank1]:", "ray::f (pid=", " |"]
    pieces += ["Traceback (most recent call last):", "ray.exceptions.RayTaskError(", 'File "', "+ Exception Group "]
    for _ in range(20_000):
        text = "x" * 60_000 if chance.random() < 0.001 else "".join(chance.choices(pieces, k=3))
        for _, level, kept, traceback in sorter.take(text):
            assert (kept or level == DRAWN) and (not traceback or traceback.headline())
        assert len(sorter.unfinished) < 200_000


@pytest.mark.parametrize(
    "text", ["plain", 'a "b" \\ \t\x7f\x1b', "é \u2028 😀", "\udcff", "password=hunter2"], ids=ascii
)
def test_bare_line_is_the_line_of_its_record(text):
    line = BareLines(own_origin()).line("2026-01-05T09:30:00.250000Z", "stdio", logging.WARNING, text)
    found = jobs.strict(line)
    record = own_record(logging.WARNING, text, "stdio", created=1767605400.25)
    setattr(record, STAMP, {"origin": own_origin(), "seq": found["seq"]})
    digest, count = found["dedup_key"].split("-")
    assert JsonFormatter().format(record) + "\n" == line.replace(f"{digest}-{count}", f"{digest}-{int(count) + 1}")
