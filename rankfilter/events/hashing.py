"""`checksum`: a hash for each tensor, from what this rank holds.

The hash is CRC-32. It finds every flipped bit, misses another change once in four billion times, and is the one hash in
the standard library that is fast on every processor. It is no defence against an attacker.
"""

import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from rankfilter.write.format.values import unique_name

_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PIECE_BYTES = 1 << 21  # The most that is ever copied, from a GPU or to make it contiguous.


def checksum(module_or_state_dict: Any) -> dict[str, str]:
    """By name, a hash over each tensor's bytes, shape and dtype. It runs no collective.

    It takes a module, an optimizer or a state dict, however nested. Of a DTensor, and of a module under DeepSpeed
    ZeRO-3, it takes the local shard. The names lose what DDP, ``torch.compile`` and other wrappers add.

    :raises ValueError: if DeepSpeed has left the tensors without their values, so that all models would hash alike.
    """
    state = module_or_state_dict
    if not (isinstance(state, Mapping) or hasattr(state, "state_dict")):
        raise TypeError(f"checksum: expected a module, an optimizer or a state dict, got a {type(state).__name__}")
    hashes: dict[str, str] = {}
    tensors = list(_tensors(state, ()))
    _refuse_if_emptied_by_deepspeed(tensors, state)
    for path, tensor in tensors:
        *owners, own = ".".join(path).split(".")
        name = ".".join([*(part for part in owners if part not in _WRAPPERS), own])
        value = zlib.crc32(f"{str(tensor.dtype).removeprefix('torch.')}{tuple(tensor.shape)}".encode())
        for piece in _pieces(tensor):
            value = zlib.crc32(piece, value)
        hashes[unique_name(name, hashes, "module.")] = f"{value:08x}"
    return hashes


def _tensors(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if hasattr(value, "state_dict") and not isinstance(value, Mapping):
        value = _local_state(value)
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _tensors(item, (*path, str(key)))
    elif hasattr(value, "to_local"):
        yield path, value.detach().to_local()
    elif hasattr(value, "dtype") and hasattr(value, "shape"):
        yield path, _shard_of(value, ".".join(path)) if "deepspeed" in sys.modules else value


def _local_state(owner: Any) -> Any:
    """Its state dict, unless that would run a collective, as FSDP's does, or lack the values, as under ZeRO-3."""
    modules = owner.modules() if hasattr(owner, "modules") else ()
    gathers = any(type(module).__name__ == "FullyShardedDataParallel" for module in modules)
    parameters = owner.parameters() if hasattr(owner, "named_parameters") else ()
    if gathers or any(hasattr(parameter, "ds_tensor") for parameter in parameters):
        return dict([*owner.named_parameters(), *owner.named_buffers()])
    return owner.state_dict()


def _shard_of(tensor: Any, name: str) -> Any:
    """Under ZeRO-3 a parameter is empty, and its shard is an attribute, which a state dict lacks."""
    if (shard := getattr(tensor, "ds_tensor", None)) is not None:
        if shard.numel() != getattr(shard, "ds_numel", shard.numel()):
            raise ValueError(f"checksum: DeepSpeed has moved {name} to NVMe, where it can't be hashed")
        return shard
    return tensor


def _refuse_if_emptied_by_deepspeed(tensors: list[tuple[tuple[str, ...], Any]], state: Any) -> None:
    """Under ZeRO-3, the large weights in a state dict are empty.

    Other empty tensors are ordinary: a parameter outside this rank's shard under FSDP, or one that only marks a device.
    """
    if "deepspeed" in sys.modules and isinstance(state, Mapping):
        weights = [(path, tensor) for path, tensor in tensors if "weight" in path[-1]] or tensors
        for path, tensor in weights:
            if tuple(tensor.shape) == (0,) and type(tensor).__name__ == "Tensor":
                name = ".".join(path)
                raise ValueError(f"checksum: {name} is empty, as under ZeRO-3; pass the module, not its state dict")


def _pieces(tensor: Any) -> Iterator[Any]:
    """The tensor's bytes in row-major order, as buffers."""
    if not hasattr(tensor, "detach"):
        yield sys.modules["numpy"].ascontiguousarray(tensor).reshape(-1).view("uint8")
        return
    torch, tensor = sys.modules["torch"], tensor.detach()
    parts: list[Any] = []
    if hasattr(tensor, "__tensor_flatten__"):  # A subclass that holds others, as quantised weights do.
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        parts = [sparse.indices(), sparse.values()]
    elif tensor.is_quantized:
        parts = [tensor.dequantize()]
    elif (size := tensor.numel() * tensor.element_size()) > _PIECE_BYTES:
        parts = list(tensor.chunk(math.ceil(size / _PIECE_BYTES))) if len(tensor) > 1 else [tensor[0]]
    elif size and not tensor.is_meta:
        tensor = tensor if tensor.is_contiguous() else tensor.clone()  # torch transposes a dense one 4 times as fast.
        flat = tensor.resolve_conj().resolve_neg().contiguous().cpu()
        yield flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()
    for part in parts:
        if isinstance(part, torch.Tensor):
            yield from _pieces(part)
