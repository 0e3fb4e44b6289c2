"""Tells logs from the other files that stand beside them, by name and by their first bytes."""

import re

from rankfilter.schema import STACKS_SUFFIX

HEAD_BYTES = 16_384
OWN_JSON = (b'{"timestamp"', b'{"@timestamp"')  # How each of our own records begins.

_DATA = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".distcp", ".npy", ".npz", ".parquet", ".arrow", ".model")
_OTHER_TEXT = (
    *(STACKS_SUFFIX, ".yaml", ".yml", ".toml", ".py", ".sh", ".sbatch", ".html", ".csv", ".tsv", ".md", ".rst"),
    *(".ipynb", ".jinja", ".tiktoken", "error.json", "vocab.txt", "merges.txt", "requirements.txt"),
)
_HAS_A_MESSAGE = re.compile(rb'^[^{\n]*\{.*"(?:message|msg|event|log|line)": ?"', re.MULTILINE)
_DUMP_KEYS = re.compile(rb"pg_config|collective_seq_id")


def unpacked_name(name: str) -> str:
    """The name without the suffix of a compression that is read."""
    return re.sub(r"\.(gz|xz|bz2)$", "", name)


def unrotated_name(name: str) -> str:
    """The name that a part of a rotated file had at first: `a.log` for `a.log.2.gz` and for `a.log-20260105`."""
    return re.sub(r"(?:\.\d+|[-.]\d{4}-?\d\d-?\d\d[\d_-]*)$", "", unpacked_name(name))


def has_a_logs_name(name: str) -> bool:
    """Whether a file in a folder is worth opening."""
    return not (name.startswith((".", "events.out.tfevents")) or name.endswith((*_DATA, *_OTHER_TEXT)))


def is_flight_recorder_dump(head: bytes) -> bool:
    is_json = re.match(rb'\s*\{\s*"(?:comm_lib_version|entries|nccl_\w+|pg_config|version)"', head)
    return bool((head.startswith(b"\x80") or is_json) and _DUMP_KEYS.search(head))


def is_binary(name: str, head: bytes) -> bool:
    text = head[:1024].rstrip(b"\0").decode(errors="replace")
    return name.endswith(_DATA) or text.count("\0") + text.count("\ufffd") > len(text) / 10 + 8


def is_other_json(name: str, head: bytes) -> bool:
    """Whether it is JSON without log records, such as a tokenizer or a dataset."""
    is_json = re.search(r"\.jsonl?(\.\w{2,3})?$", name) and head.lstrip().startswith((b"{", b"["))
    return bool(is_json and not head.lstrip().startswith(b'{"timestamp"') and not _HAS_A_MESSAGE.search(head))
