"""Rank files of a made-up job of 1,024 ranks, for the benchmarks."""

import os
import time

import orjson

from rankfilter.read.record import timestamp

RANKS = 1024


def line(rank, seq, when, message, logger="train", **fields):
    head = {"timestamp": timestamp(when), "level": "INFO", "logger": logger, "message": message}
    who = {"rank": rank, "local_rank": rank % 8, "world_size": RANKS, "role": "default", "node": f"gpu-{rank // 8}"}
    rest = {"pid": 1000 + rank, "run_id": None, "seq": seq, "dedup_key": f"9f2c41d07be35a60-{seq}", **fields}
    return orjson.dumps(head | who | rest, option=orjson.OPT_APPEND_NEWLINE)


def step_line(rank, step, when):
    return line(rank, step + 2, when, f"step {step} loss {2 + rank / 9973:.4f}")


def append(folder, rank, data):
    with open(f"{folder}/default-{rank}.jsonl", "ab") as file:
        file.write(data)


def bare_parse(folder):
    began = time.process_time()
    for name in os.listdir(folder):
        with open(f"{folder}/{name}", "rb") as file:
            for text in file:
                orjson.loads(text)
    return time.process_time() - began
