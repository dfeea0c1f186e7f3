"""PyTorch's calls, in the terms of a `Group`. Where releases name a method differently, it has each name."""

# PyTorch declares each method with more overloads than its own functions use.
# mypy: disable-error-code="override, assignment"

import math
import threading
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .. import Closed
from .._group import Op
from . import _exit
from ._collectives import Call, CpuCollectives, Engine, GpuCollectives
from ._errors import unsupported
from ._layout import Layout, agree_on_layout
from ._point_to_point import PointToPoint
from ._work import Batch, Tensors, Work, seconds_of

NAME = "warpring"
Tensor = torch.Tensor
# How long a program that ends with the group open waits for its queued calls.
_GRACE_AT_EXIT = 5.0
# For a caller that gives no options: a sum, rooted at rank 0, asynchronous, with the group's timeout.
_DEFAULTS = c10d.ReduceOptions()
_SUM = dist.ReduceOp.SUM
_OPS: dict[object, Op] = {
    dist.ReduceOp.AVG: "avg", dist.ReduceOp.PRODUCT: "product", dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max", dist.ReduceOp.BAND: "and", dist.ReduceOp.BOR: "or", dist.ReduceOp.BXOR: "xor",
}  # fmt: skip


def create(options: Any, _backend_options: object) -> "ProcessGroup":
    global_ranks = list(options.global_ranks_in_group or range(options.group_size))
    layout = agree_on_layout(options.store, options.group_rank, global_ranks, options.timeout)
    return ProcessGroup(layout, options.timeout.total_seconds())


class ProcessGroup(dist.ProcessGroup):
    # PyTorch asks these of what `_get_backend` returns.
    supports_splitting = supports_coalescing = supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, layout: Layout, timeout: float) -> None:
        super().__init__(layout.rank, layout.size)
        self._layout, self._timeout = layout, timeout
        self._name = self._description = ""
        self._cpu = CpuCollectives(layout, timeout)
        # The device is often chosen after the group is made, so this waits for the first CUDA tensor.
        self._gpu: GpuCollectives | None = None
        self._joining_gpu = threading.Lock()
        self._peers = PointToPoint(self._cpu, layout, timeout, self.abort)
        self._batch: list[Work] | None = None
        self._is_closed = False
        _exit.end_at_exit(self, lambda has_failed: self._close(_GRACE_AT_EXIT, has_failed))

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = _DEFAULTS) -> Work:
        # DDP's `join` gives a bare tensor.
        tensors = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        if type(opts) is not c10d.AllreduceOptions and isinstance(opts, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
            given, opts = opts, c10d.AllreduceOptions()
            opts.reduceOp = given
        (tensor,), (op, scale) = tensors, _reduction(opts)
        return self._run(lambda group, limit: group.all_reduce(tensor, op, scale=scale, timeout=limit), tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        op, scale = _reduction(opts)
        return self._run(
            lambda group, limit: [group.all_reduce(each, op, scale=scale, timeout=limit) for each in tensors],
            tensors,
            opts,
        )

    def broadcast(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        (tensor,), root = tensors, self._root(opts)
        return self._run(lambda group, limit: group.broadcast(tensor, root, timeout=limit), tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        (tensor,), root, (op, scale) = tensors, self._root(opts), _reduction(opts)
        return self._run(lambda group, limit: group.reduce(tensor, root, op, scale=scale, timeout=limit), tensors, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._exchange("all_gather", 0, [(parts, [input] * self._layout.size) for parts, input in pairs], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        # These outputs are listed by rank first.
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._run(lambda group, limit: group.all_gather(output, input, timeout=limit), [output], opts, [input])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        return self._run(
            lambda group, limit: [group.all_gather(*pair, timeout=limit) for pair in pairs], outputs, opts, inputs
        )

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _DEFAULTS) -> Work:
        (output,), (parts,), (op, scale) = outputs, inputs, _reduction(opts)
        parts = self._one_for_each_rank(parts)
        return self._run(
            lambda group, limit: group.reduce_scatter_parts(output, parts, op, scale=scale, timeout=limit),
            outputs,
            opts,
            parts,
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        pairs, (op, scale) = list(zip(outputs, inputs, strict=True)), _reduction(opts)
        return self._run(
            lambda group, limit: [group.reduce_scatter(*pair, op, scale=scale, timeout=limit) for pair in pairs],
            outputs,
            opts,
            inputs,
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        (input,), root = inputs, self._root(opts)
        coming = outputs[0] if root == self._layout.rank else [None] * self._layout.size
        return self._exchange("gather", root, [(coming, self._only_at(root, input))], opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        root = self._root(opts)
        target = output if root == self._layout.rank else None
        return self._run(lambda group, limit: group.gather(target, input, root, timeout=limit), [output], opts, [input])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _DEFAULTS) -> Work:
        (output,), root = outputs, self._root(opts)
        going = inputs[0] if root == self._layout.rank else [None] * self._layout.size
        return self._exchange("scatter", root, [(self._only_at(root, output), going)], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._exchange("all_to_all", 0, [(outputs, inputs)], opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = _DEFAULTS
    ) -> Work:
        coming, going = _counts(output, output_rows, self._layout.size), _counts(input, input_rows, self._layout.size)
        return self._run(
            lambda group, limit: group.all_to_all(output, input, coming, going, timeout=limit), [output], opts, [input]
        )

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = _DEFAULTS) -> Work:
        gpu = self._gpu
        # The group does not see the replays of a graph.
        replayed = torch.cuda.current_stream(gpu.device).record_event() if gpu else None

        def wait_for_all(group: Engine, limit: float) -> None:
            if gpu and replayed:
                gpu.engine.synchronize(limit)
                replayed.synchronize()
                gpu.engine.check()
            group.barrier(limit)

        return self._run(wait_for_all, [], opts)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        (tensor,) = tensors
        return self._noted(self._peers.send(tensor, peer, tag))

    def recv(self, tensors: Tensors, peer: int | None, tag: int = 0) -> Work:
        (tensor,) = tensors
        return self._noted(self._peers.recv(tensor, peer, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._batch = self._batch or [], None
        return Batch(works)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self._peers.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._close(self._timeout, has_failed=False)

    def abort(self) -> None:
        self._close(0, has_failed=True)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        # Registering a real backend for them would let it silently take some calls over.
        # While PyTorch sets a group up, it takes a listed device to mean that there is one.
        return [torch.device("cpu"), torch.device("cuda")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> Self:
        return self

    get_backend = _get_backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _run(self, call: Call, outputs: Tensors, opts: Any, inputs: Iterable[Tensor] = ()) -> Work:
        timeout = seconds_of(opts.timeout) or self._timeout
        first = outputs[0] if outputs else next(iter(inputs), None)
        if first is None or not first.is_cuda:
            return self._noted(self._cpu.run(call, outputs, opts.asyncOp, timeout))
        gpu = self._gpu or self._join_gpu(first.device)
        if first.device != gpu.device:
            raise ValueError(f"this rank's collectives in this group are on {gpu.device}, not {first.device}")
        return self._noted(gpu.run(call, outputs, inputs, opts.asyncOp, timeout))

    def _exchange(self, call: str, root: int, rounds: list[tuple[Any, Any]], opts: Any) -> Work:
        """Each round has what comes from each rank and what goes to each, with None for nothing."""
        rounds = [(self._one_for_each_rank(coming), self._one_for_each_rank(going)) for coming, going in rounds]
        outputs = [part for coming, _ in rounds for part in coming if part is not None]
        inputs = [part for _, going in rounds for part in going if part is not None]
        rank = self._layout.rank
        for coming, going in rounds:
            # An all-gather in place reads its own part for every rank, so it must not also write it.
            if coming[rank] is not None and going[rank] is not None and coming[rank].is_set_to(going[rank]):
                coming[rank] = going[rank] = None
        return self._run(
            lambda group, limit: [group._exchange(call, root, coming, going, limit) for coming, going in rounds],
            outputs,
            opts,
            inputs,
        )

    def _noted(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _join_gpu(self, device: torch.device) -> GpuCollectives:
        if torch.cuda.is_current_stream_capturing():
            raise unsupported("a group's first CUDA collective", "in a graph; run one before the capture")
        with self._joining_gpu:
            if self._is_closed:
                raise Closed("the group is closed")
            self._gpu = self._gpu or GpuCollectives(self._cpu, self._layout, device, self._timeout)
            return self._gpu

    def _root(self, opts: Any) -> int:
        if not 0 <= opts.rootRank < self._layout.size:
            raise ValueError(f"there is no rank {opts.rootRank} in a group of {self._layout.size}")
        return int(opts.rootRank)

    def _only_at(self, root: int, tensor: Tensor) -> list[Tensor | None]:
        return [tensor if rank == root else None for rank in range(self._layout.size)]

    def _one_for_each_rank(self, parts: list[Any]) -> list[Any]:
        if len(parts) != self._layout.size:
            raise ValueError(f"the list must have a tensor for each of {self._layout.size} ranks, not {len(parts)}")
        # The caller may change its list while the call is queued.
        return list(parts)

    def _close(self, timeout: float, has_failed: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        _exit.forget(self)
        has_failed = has_failed or not self._cpu.worker.drain(timeout)
        everything = [each for each in (self._gpu, self._cpu) if each]
        if has_failed:
            for collectives in everything:
                collectives.engine.abort()
        self._peers.close(0 if has_failed else timeout, has_failed)
        for collectives in everything:
            collectives.close(timeout)
        self._cpu.worker.stop()


def _refuse(call: str) -> None:
    def method(*_: object, **__: object) -> NoReturn:
        raise unsupported(call)

    setattr(ProcessGroup, call, method)


for _call in (
    "monitored_barrier", "split_group", "merge_remote_group", "shrink", "new_window", "reconfigure",
    "get_reconfigure_handle", "allocate_tensor", "_register_on_completion_hook", "_enable_collectives_timing",
):  # fmt: skip
    _refuse(_call)


def _reduction(opts: Any) -> tuple[Op, float | None]:
    reduction = opts.reduceOp
    # Hashing an op takes microseconds in older releases.
    if reduction == _SUM:
        return "sum", None
    if op := _OPS.get(reduction.op):
        return op, None
    if reduction.op != dist.ReduceOp.PREMUL_SUM:
        raise unsupported(str(reduction.op))
    # Older releases give the factor in no other way.
    return "sum", float(reduction.__getstate__()[1])


def _counts(tensor: Tensor, rows: list[int] | None, size: int) -> list[int] | None:
    """PyTorch splits by rows, and a `Group` by elements."""
    if not rows and tensor.dim() and len(tensor) % size:
        raise ValueError(f"{len(tensor)} rows do not divide among {size} ranks")
    return [count * math.prod(tensor.shape[1:]) for count in rows] if rows else None
