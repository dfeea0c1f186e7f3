"""From PyTorch's arguments to those that a `Group` takes."""

import collections
import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from .._group import Op
from ._errors import unsupported

Tensor = torch.Tensor
_NAMES: dict[str, Op] = {
    "SUM": "sum", "AVG": "avg", "PRODUCT": "product", "MIN": "min", "MAX": "max",
    "BAND": "and", "BOR": "or", "BXOR": "xor",
}  # fmt: skip
_OPS = {hash(dist.ReduceOp(getattr(dist.ReduceOp, name))): (op, None) for name, op in _NAMES.items()}


def settled(tensor: Tensor) -> Tensor:
    """Waits for a functional collective's pending result, as the dispatcher does for a backend in C++."""
    while type(tensor) is AsyncCollectiveTensor:
        tensor.trigger_wait()  # type: ignore[no-untyped-call]
        tensor = tensor.elem
    return tensor


def all_settled(tensors: Iterable[Tensor]) -> list[Tensor]:
    """A new list, since the caller may change its own while the call is queued."""
    listed = [*tensors]
    return [*map(settled, listed)] if AsyncCollectiveTensor in map(type, listed) else listed


def kept(tensor: Tensor, is_async: bool) -> Tensor:
    """What a call that is queued on the CPU works on. The caller may give its own tensor other memory meanwhile."""
    return tensor.data if is_async and tensor.is_cpu else tensor


def all_kept(tensors: list[Any], is_async: bool) -> list[Any]:
    return [tensor if tensor is None else kept(tensor, True) for tensor in tensors] if is_async else tensors


def reduction_of(opts: Any) -> tuple[Op, float | None]:
    reduction = opts.reduceOp
    # Its hash is its number, and the fastest way to that.
    if known := _OPS.get(hash(reduction)):
        return known
    if reduction.op != dist.ReduceOp.PREMUL_SUM:
        raise unsupported(str(reduction.op))
    # Older releases give the factor in no other way.
    return "sum", float(reduction.__getstate__()[1])


def counts_of(tensor: Tensor, rows: Iterable[SupportsIndex] | None, size: int) -> list[int] | None:
    """PyTorch splits by rows, and a `Group` by elements."""
    height, *rest = tensor.shape or (0,)
    width = math.prod(rest)
    counts = [] if rows is None else [operator.index(count) * width for count in rows]
    if not counts and height % size:
        raise ValueError(f"{height} rows do not divide among {size} ranks")
    return counts or None


def write_apart(outputs: Sequence[Any], inputs: Sequence[Any], write: Callable[[Sequence[Any]], object]) -> None:
    """Calls `write` with the outputs, any of which may be None.

    One that is also an input or another output is written to a spare tensor first, and the last one listed wins.
    """
    written = [part.data_ptr() for part in outputs if part is not None]
    read = {part.data_ptr() for part in inputs if part is not None}
    if read.isdisjoint(written) and len(set(written)) == len(written):
        write(outputs)
        return
    uses = collections.Counter([*written, *read])
    spares = [
        torch.empty_like(part) if part is not None and part.numel() and uses[part.data_ptr()] > 1 else part
        for part in outputs
    ]
    write(spares)
    with torch.inference_mode():
        for part, spare in zip(outputs, spares, strict=True):
            if spare is not part:
                part.data.copy_(spare)


def leave_out_own(outputs: list[Any], inputs: list[Any], rank: int) -> None:
    """An all-gather in place reads its own part for every rank, so it must not also write it."""
    if outputs[rank] is not None and inputs[rank] is not None and outputs[rank].is_set_to(inputs[rank]):
        address = outputs[rank].data_ptr()
        if sum(part is not None and part.data_ptr() == address for part in outputs) == 1:
            outputs[rank] = inputs[rank] = None


@contextlib.contextmanager
def spares_for(outputs: list[Tensor]) -> Iterator[list[Tensor]]:
    """Copies to write to in their place. They then go back in order, so the last one listed wins."""
    spares = [output.detach().clone() for output in outputs]
    yield spares
    with torch.inference_mode():
        for output, spare in zip(outputs, spares, strict=True):
            output.data.copy_(spare)


def each_once(tensors: list[Tensor]) -> list[Tensor]:
    """A repeat becomes a copy and is not left out, since another rank's list may have none."""
    if len({tensor.data_ptr() for tensor in tensors}) == len(tensors):
        return tensors
    firsts: dict[int, Tensor] = {}
    distinct = []
    for tensor in tensors:
        first = firsts.get(tensor.data_ptr())
        distinct.append(tensor.detach().clone() if first is not None and first.is_set_to(tensor) else tensor)
        firsts.setdefault(tensor.data_ptr(), tensor)
    return distinct
