"""torch's communication functions: the op that each counts as, and its size. A new one is a new row."""

from typing import Any, NamedTuple


class Op(NamedTuple):
    name: str
    argument: int | None = 0  # The position of the tensors that give the size.
    chunk: bool = False  # Those are one rank's part of the whole buffer.

    def bytes_of(self, tensors: Any, group_size: int) -> int:
        if self.argument is None:
            return 0
        return _bytes(tensors) * group_size if self.chunk else _bytes(tensors)


# The dispatcher's `c10d::` operators, through which all traffic passes.
OPERATORS = {
    "allreduce_": Op("all_reduce"),
    "allreduce_coalesced_": Op("all_reduce"),
    "allgather_": Op("all_gather"),
    "_allgather_base_": Op("all_gather"),
    "allgather_coalesced_": Op("all_gather"),
    "allgather_into_tensor_coalesced_": Op("all_gather"),
    "reduce_scatter_": Op("reduce_scatter", 1),
    "_reduce_scatter_base_": Op("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": Op("reduce_scatter", 1),
    "alltoall_": Op("all_to_all", 1),
    "alltoall_base_": Op("all_to_all", 1),
    "gather_": Op("gather", 1, chunk=True),
    "gather_into_tensor_": Op("gather", 1, chunk=True),
    "scatter_": Op("scatter", chunk=True),
    "broadcast_": Op("broadcast"),
    "reduce_": Op("reduce"),
    "send": Op("send"),
    "recv_": Op("recv"),
    "recv_any_source_": Op("recv"),
    "barrier": Op("barrier", None),
    "monitored_barrier_": Op("monitored_barrier", None),
}

# These keep their own names. Each is made of so many operators, and the last one carries the objects.
OBJECT_FUNCTIONS = {
    "all_gather_object": 2,
    "gather_object": 2,
    "broadcast_object_list": 2,
    "scatter_object_list": 3,
    "send_object_list": 2,
    "recv_object_list": 2,
}

# The functions of torch.distributed, which the fallback wraps.
FUNCTIONS = {
    **{name: Op(name) for name in ("all_reduce", "all_gather", "broadcast", "reduce", "send", "recv")},
    **{name: Op(name, None) for name in ("barrier", "monitored_barrier", *OBJECT_FUNCTIONS)},
    "all_reduce_coalesced": Op("all_reduce"),
    **dict.fromkeys(("all_gather_single", "all_gather_into_tensor", "all_gather_coalesced"), Op("all_gather")),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"), Op("reduce_scatter", 1)),
    **dict.fromkeys(("all_to_all", "all_to_all_single"), Op("all_to_all", 1)),
    **dict.fromkeys(("gather", "gather_single", "gather_into_tensor"), Op("gather", chunk=True)),
    "scatter": Op("scatter", chunk=True),
    "isend": Op("send"),
    "irecv": Op("recv"),
}


def _bytes(tensors: Any) -> int:
    if type(tensors) in (list, tuple):
        return _bytes(tensors[0]) if len(tensors) == 1 else sum(map(_bytes, tensors))
    try:
        return int(tensors.nbytes)
    except RuntimeError:  # A sparse tensor.
        return _bytes(tensors._values())
