"""Collectives that NCCL carries whole, since it uses every network card and overlaps its steps.

What NCCL lacks, or would get wrong, goes through a copy of one chunk at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ._layout import Layout
from ._nccl import Nccl
from ._paths import SlowPaths
from ._reductions import Reduction
from ._tensors import rounds_of

Tensor = torch.Tensor
_OPS = {
    "sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.AVG, "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX,
}  # fmt: skip
# NCCL takes a bool for a byte, and a sum of bytes is not 0 or 1.
_OPS_ON_BOOLS = {"sum": "max", "product": "min"}


class NcclRoute:
    """Its arguments are as for `GlooRoute`."""

    def __init__(self, nccl: Nccl, layout: Layout, slow_paths: SlowPaths) -> None:
        self._nccl, self._rank, self._size, self._slow_paths = nccl, layout.rank, layout.size, slow_paths

    def all_reduce(self, value: Tensor, reduction: Reduction, timeout: float) -> None:
        run = functools.partial(self._all_reduce, timeout)
        if op := self._direct_op(value, reduction):
            run(value, op)
            return
        for (chunk,) in rounds_of([value], 1, _wide(reduction).itemsize):
            chunk.copy_(_reduce_by_steps(chunk, reduction, run))

    def reduce(self, value: Tensor, root: int, reduction: Reduction, timeout: float) -> None:
        run = functools.partial(self._reduce, root, timeout)
        if op := self._direct_op(value, reduction):
            run(value, op)
            return
        for (chunk,) in rounds_of([value], 1, _wide(reduction).itemsize):
            total = _reduce_by_steps(chunk.clone(), reduction, run)
            if self._rank == root:
                chunk.copy_(total)

    def reduce_scatter(
        self, output: Tensor, parts: Sequence[Tensor], whole: Tensor | None, reduction: Reduction, timeout: float
    ) -> None:
        if (op := self._direct_op(output, reduction)) and whole is not None:
            self._reduce_scatter(output, timeout, whole, op)
            return
        run = functools.partial(self._reduce_scatter, None, timeout)
        for target, *pieces in rounds_of([output, *parts], self._size, _wide(reduction).itemsize):
            width = max(map(len, pieces))
            chunk = torch.cat([_padded(piece, width) for piece in pieces])
            target.copy_(_reduce_by_steps(chunk, reduction, run)[: len(target)])

    def broadcast(self, data: Tensor, root: int, timeout: float) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = root
        self._nccl.run("broadcast", options, timeout, [data])

    def all_gather(self, parts: Sequence[Tensor], whole: Tensor | None, input: Tensor, timeout: float) -> None:
        if whole is not None:
            self._nccl.run("_allgather_base", c10d.AllgatherOptions(), timeout, whole, input)
            return
        for own, *pieces in rounds_of([input, *parts], self._size):
            width = max(map(len, pieces))
            self.all_gather((), chunk := own.new_empty(self._size * width), _padded(own, width), timeout)
            for piece, row in zip(pieces, chunk.view(self._size, width), strict=True):
                piece.copy_(row[: len(piece)])

    def exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], timeout: float) -> None:
        self._nccl.run("alltoall", c10d.AllToAllOptions(), timeout, list(outputs), list(inputs))

    def _direct_op(self, value: Tensor, reduction: Reduction) -> str | None:
        """NCCL's op, if it can do all of the reduction."""
        op: str = "avg" if reduction.is_average else reduction.op
        if _can_lose_a_nan(reduction):
            why = "NCCL's own can lose a NaN"
        elif (wide := _wide(reduction)) != value.dtype:
            why = f"NCCL has to work in {wide}"
        elif reduction.divisor:
            why = "the sum is divided afterwards"
        elif reduction.scale is not None and not reduction.is_average:
            why, op = "each rank scales its values first", "pre-multiplied sum"
        else:
            # NCCL's average of floats scales first too.
            return op
        self._slow_paths.warn(f"the {op} of {value.dtype} goes through NCCL in chunks, with extra steps", why)
        return None

    def _all_reduce(self, timeout: float, value: Tensor, op: str) -> Tensor:
        self._nccl.run("allreduce", _with_op(c10d.AllreduceOptions(), value, op), timeout, [value])
        return value

    def _reduce(self, root: int, timeout: float, value: Tensor, op: str) -> Tensor:
        options = _with_op(c10d.ReduceOptions(), value, op)
        options.rootRank = root
        self._nccl.run("reduce", options, timeout, [value])
        return value

    def _reduce_scatter(self, output: Tensor | None, timeout: float, whole: Tensor, op: str) -> Tensor:
        output = whole.new_empty(len(whole) // self._size) if output is None else output
        self._nccl.run("_reduce_scatter_base", _with_op(c10d.ReduceScatterOptions(), whole, op), timeout, output, whole)
        return output


def _reduce_by_steps(chunk: Tensor, reduction: Reduction, run: Callable[[Tensor, str], Tensor]) -> Tensor:
    """It may overwrite `chunk`. `run` gives NCCL's reduction of a tensor."""
    chunk = chunk.to(_wide(reduction))
    if reduction.scale is not None:
        chunk.mul_(reduction.scale)
    is_nan = chunk.isnan() if _can_lose_a_nan(reduction) else None
    total = run(chunk, reduction.op)
    if is_nan is not None:
        total.masked_fill_(run(is_nan, "max"), torch.nan)
    return reduction.finish(total)


def _can_lose_a_nan(reduction: Reduction) -> bool:
    return reduction.op in ("min", "max") and reduction.dtype.is_floating_point


def _wide(reduction: Reduction) -> torch.dtype:
    """NCCL has no 16-bit integers."""
    return torch.int32 if reduction.dtype is torch.int16 else reduction.dtype


def _with_op(options: Any, value: Tensor, op: str) -> Any:
    options.reduceOp = _OPS[_OPS_ON_BOOLS.get(op, op) if value.dtype is torch.bool else op]
    return options


def _padded(piece: Tensor, width: int) -> Tensor:
    return piece if len(piece) == width else torch.cat([piece, piece.new_zeros(width - len(piece))])
