"""Calls in PyTorch's profiler. Overriding a group's methods skips the dispatcher, which would record them."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch._C._profiler import _RecordFunctionFast

from ._layout import Layout


@contextlib.contextmanager
def recorded(
    call: str,
    inputs: Iterable[torch.Tensor],
    outputs: Iterable[torch.Tensor],
    group: tuple[str, str],
    layout: Layout,
    peer: int | None = None,
) -> Iterator[None]:
    """`group` is its name and its description."""
    inputs, outputs = list(inputs), list(outputs)
    going, coming = _elements(inputs), _elements(outputs)
    dtype = next((str(tensor.dtype).removeprefix("torch.") for tensor in inputs + outputs), "")
    # The names are those of NCCL's `record_param_comms`, which trace tools look for.
    info = {
        "Collective name": call, "dtype": dtype, "In msg nelems": going, "Out msg nelems": coming,
        "Group size": layout.size, "Rank": layout.rank, "Process Group Name": group[0],
        "Process Group Description": group[1], "Process Group Ranks": str(layout.global_ranks),
    }  # fmt: skip
    size, partner = f" of {max(going, coming)} {dtype}" if dtype else "", ""
    if peer is not None:
        info["Dst Rank" if inputs else "Src Rank"] = peer
        partner = f" {'to' if inputs else 'from'} rank {peer}"
    # These details are kept only with `record_shapes`, so the inner record has the main ones in its name.
    with (
        _RecordFunctionFast(f"warpring:{call}", inputs or outputs, info),
        torch.profiler.record_function(f"{call}{size}{partner} in group {group[0]} ({group[1]})"),
    ):
        yield


def _elements(tensors: list[torch.Tensor]) -> int:
    return sum((tensor._values() if tensor.is_sparse else tensor).numel() for tensor in tensors)
