"""The group that PyTorch gets: its making and its end, and where each call runs."""

# PyTorch declares each method with more overloads than its own functions use.
# mypy: disable-error-code="override, assignment"

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.autograd import profiler

from .. import Closed, Group, PeerDied, _exit, _native
from . import _in_flight
from ._arguments import settled
from ._barrier import Barriers
from ._calls import NO_TIMEOUT, Calls
from ._collectives import Call, CpuCollectives, GpuCollectives
from ._errors import FINAL, unsupported
from ._hierarchy import Hierarchy
from ._layout import Layout, agree_on_layout
from ._overloads import overloaded
from ._point_to_point import PointToPoint
from ._records import recorded
from ._watch import Watch, World, watched
from ._work import Batch, Tensors, Work, seconds_of

NAME = "warpring"


def meet(store: Store, rank: int, global_ranks: list[int], timeout: float, world: World | None) -> "ProcessGroup":
    with Watch(store, rank, global_ranks, world) as watch:
        layout = agree_on_layout(store, rank, global_ranks, timeout, watch)
        return watched(watch.check, lambda: ProcessGroup(layout, timeout)._connect(layout, None))


class ProcessGroup(Calls):
    # PyTorch asks these of what `_get_backend` returns.
    supports_splitting = supports_coalescing = supports_shrinking = supports_reconfigure = False
    supports_time_estimate = _supports_time_estimate = False
    # Whether a call that fails on the GPU holds its stream.
    _may_hold = True

    def __init__(self, layout: Layout, timeout: float) -> None:
        super().__init__(layout.rank, layout.size)
        self._layout, self._timeout = layout, timeout
        self._name = self._description = ""
        # The device is often chosen after the group is made, so this waits for the first CUDA tensor.
        self._gpu: GpuCollectives | None = None
        self._joining_gpu = threading.Lock()
        self._batch: list[Work] | None = None
        self._is_closed = True
        self._sequence_number = 0

    def _connect(self, layout: Layout, island: Group | None) -> Self:
        cpu = CpuCollectives(layout, self._timeout, island)
        self._layout, self._cpu, self._roster, self._gpu = layout, cpu, cpu.roster, None
        cpu.roster.describe(self._description)
        self._barriers = Barriers(cpu, cpu.roster, layout.has_gpu)
        self._peers = PointToPoint(cpu, layout, self._timeout, self.abort)
        self._is_closed = False
        _exit.end_at_exit(self, self._end_unasked)
        return self

    def shrink(self, ranks_to_exclude: list[int], shrink_flags: int = 0, _options: object = None) -> "ProcessGroup":
        """For `dist.shrink_group`. On one machine it needs no store, and also leaves out ranks that were not named."""
        old, is_default = self._layout, self is dist.group.WORLD
        self._close(self._timeout, has_failed=bool(shrink_flags) or self._first_cause(False) is not None)
        store = PrefixStore("shrunk", old.store)

        def global_ranks_of(ranks: Sequence[int]) -> list[int]:
            return list(range(len(ranks))) if is_default else [old.global_ranks[rank] for rank in ranks]

        if len(old.islands) > 1:
            ranks = [rank for rank in range(old.size) if rank not in ranks_to_exclude]
            return meet(store, ranks.index(old.rank), global_ranks_of(ranks), self._timeout, None)
        island = Group(_native.NativeGroup.of_survivors(self._roster, ranks_to_exclude, self._timeout))
        everyone, global_ranks = list(range(island.size)), global_ranks_of(island.old_ranks)
        layout = replace(
            old, rank=island.rank, global_ranks=global_ranks, islands=[everyone], island=everyone, store=store
        )
        return ProcessGroup(layout, self._timeout)._connect(layout, island)

    @overloaded
    def barrier(self, opts: Any) -> Work:
        timeout = seconds_of(opts.timeout) or self._timeout
        self._sequence_number += 1
        if not profiler._is_profiler_enabled:
            return self._noted(self._barriers.run(self._gpu, opts.asyncOp, timeout))
        with recorded("barrier", [], [], (self._name, self._description), self._layout):
            return self._noted(self._barriers.run(self._gpu, opts.asyncOp, timeout))

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer("send", self._peers.send, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int | None, tag: int = 0) -> Work:
        return self._transfer("recv", self._peers.recv, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._batch = self._batch or [], None
        return Batch(works)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        self._peers.set_timeout(self._timeout)

    def shutdown(self) -> None:
        # The program may go on to save what a collective has spoiled, or as if its sends had arrived.
        if unreported := self._close(self._timeout, has_failed=False):
            raise unreported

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
        for collectives in () if self._is_closed else filter(None, (self._cpu, self._gpu)):
            collectives.group._native.roster().describe(description)

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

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

    def _run(
        self,
        name: str | None,
        call: Call,
        outputs: Tensors,
        given: timedelta,
        is_async: bool,
        inputs: Tensors | None = None,
    ) -> Work:
        """`name` is for the profiler, and None once the call has a record."""
        if profiler._is_profiler_enabled and name:
            with recorded(
                name, outputs if inputs is None else inputs, outputs, (self._name, self._description), self._layout
            ):
                return self._run(None, call, outputs, given, is_async, inputs)
        timeout = (given != NO_TIMEOUT and seconds_of(given)) or self._timeout
        first = outputs[0] if outputs else inputs[0] if inputs else None
        if first is None or not first.is_cuda:
            work = self._cpu.run(call, outputs, is_async, timeout)
        else:
            gpu = self._gpu or self._join_gpu(first.device)
            if first.get_device() != gpu.ordinal:
                raise ValueError(f"this rank's collectives in this group are on {gpu.device}, not {first.device}")
            work = gpu.run(call, outputs, inputs or (), is_async, timeout)
        self._sequence_number += 1
        if is_async and _in_flight.is_wanted():
            work = _in_flight.InFlight(work, outputs)
        return work if self._batch is None else self._noted(work)

    def _transfer(self, name: str, post: Callable[..., Work], tensors: Tensors, peer: int | None, tag: int) -> Work:
        (tensor,) = tensors
        tensor = settled(tensor)
        if profiler._is_profiler_enabled:
            going, coming = ([tensor], []) if name == "send" else ([], [tensor])
            with recorded(name, going, coming, (self._name, self._description), self._layout, peer):
                work = post(tensor, peer, tag)
        else:
            work = post(tensor, peer, tag)
        return self._noted(_in_flight.InFlight(work, [tensor]) if _in_flight.is_wanted() else work)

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
            self._gpu = self._gpu or watched(
                self._check_members,
                lambda: GpuCollectives(self._cpu, self._layout, device, self._may_hold, self._timeout),
            )
            return self._gpu

    def _check_members(self) -> None:
        for place in range(len(self._layout.island)):
            self._roster.check_member(place)

    def _failure_so_far(self) -> Exception | None:
        """It waits for the calls that are queued. A rank that is gone counts once a call has needed it."""
        try:
            self._cpu.worker.drain(self._timeout)
            for collectives in filter(None, (self._gpu, self._cpu)):
                collectives.engine.synchronize(self._timeout)
        except FINAL as error:
            return error
        return None

    def _first_cause(self, has_failed: bool) -> Exception | None:
        try:
            self._roster.check()
        except FINAL as error:
            return error
        return PeerDied(f"{self._layout.describe(self._layout.rank)} failed or gave up") if has_failed else None

    def _end_unasked(self, has_failed: bool | None) -> None:
        if (unreported := self._close(_exit.GRACE, bool(has_failed))) and not has_failed:
            _exit.report_loss(unreported)

    def _close(self, timeout: float, has_failed: bool) -> Exception | None:
        """Gives a failure that no call has raised: one on the GPU, or that of calls which have been cut short."""
        if self._is_closed:
            return None
        self._is_closed = True
        _exit.forget(self)
        workers, unreported = (self._cpu.worker, self._barriers.worker), None
        if not has_failed and not all(worker.drain(timeout) for worker in workers):
            has_failed, unreported = (
                True,
                TimeoutError(f"a collective had not finished after {timeout} s, and was ended"),
            )
        everything = [each for each in (self._gpu, self._cpu) if each]
        # Other machines will see only that this rank's sockets have closed.
        cause = self._first_cause(has_failed)
        for collectives in everything:
            if cause and isinstance(collectives.engine, Hierarchy):
                collectives.engine.report(cause)
        if has_failed:
            for collectives in everything:
                collectives.engine.abort()
        unreported = self._peers.close(timeout, has_failed) or unreported
        unreported = (self._gpu.close(timeout) if self._gpu else None) or unreported
        self._cpu.close(timeout)
        for worker in workers:
            worker.stop()
        return unreported


def _refuse(call: str) -> None:
    def method(*_: object, **__: object) -> NoReturn:
        raise unsupported(call)

    setattr(ProcessGroup, call, method)


for _call in (
    "monitored_barrier", "split_group", "merge_remote_group", "new_window", "reconfigure",
    "get_reconfigure_handle", "allocate_tensor", "_register_on_completion_hook", "_enable_collectives_timing",
):  # fmt: skip
    _refuse(_call)
