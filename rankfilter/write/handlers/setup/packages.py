"""The versions of the ML packages, without importing one. A new package is a new name."""

import os
import sys
from contextlib import suppress
from itertools import islice

_PACKAGES = (
    *("torch", "torchvision", "torchao", "torch_xla", "triton", "flash_attn", "xformers", "transformer_engine"),
    *("jax", "jaxlib", "flax", "tensorflow", "numpy"),
    *("transformers", "tokenizers", "datasets", "accelerate", "peft", "trl", "diffusers", "bitsandbytes"),
    *("deepspeed", "megatron_core", "lightning", "pytorch_lightning", "horovod", "ray", "vllm", "sglang"),
)
# Our name for each distribution. NVIDIA's wheels have one for each version of CUDA.
_NAMES = {name: name for name in _PACKAGES}
_NAMES |= {f"nvidia_{name}_cu{cuda}": name for name in ("nccl", "cudnn") for cuda in (11, 12, 13)}
_MOST_ENTRIES = 5000  # PYTHONPATH may name a folder that is full of data.


def versions() -> dict[str, str]:
    """The installed version comes first, so that the answer doesn't depend on what has been imported so far."""
    found: dict[str, str] = {}
    for folder in _folders():
        for entry in _distributions_in(folder):
            name, version, *_ = os.path.splitext(entry)[0].split("-")
            if name.lower() in _NAMES:
                found.setdefault(_NAMES[name.lower()], version)
    for name in _PACKAGES:
        stated = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")  # A lazy module stays as it is.
        if isinstance(stated, str):
            found.setdefault(name, str(stated))
    return dict(sorted(found.items()))


def _folders() -> list[str]:
    """Not the script's own folder, which is on the path only once the program has begun."""
    named = {os.path.normpath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    return [entry for entry in map(str, sys.path) if entry.endswith("-packages") or entry in named]


def _distributions_in(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        names = (entry.name for entry in islice(entries, _MOST_ENTRIES))
        return sorted(name for name in names if name.endswith((".dist-info", ".egg-info")) and name.count("-") > 1)
    return []
