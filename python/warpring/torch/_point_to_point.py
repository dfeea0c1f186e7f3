"""Sends and receives: the native matcher inside an island, and Gloo between islands. The calls only post them."""

import threading
import time
import weakref
from collections.abc import Callable

import torch

from .. import _native
from .._values.tensors import current_stream, has_plain_memory
from ._collectives import CpuCollectives
from ._errors import FINAL, unsupported
from ._hierarchy import Hierarchy
from ._layout import Layout
from ._remote import Lines, RemoteTransfer
from ._tensors import DTYPE_NAMES, bytes_of, is_dense
from ._transfer import Transfer
from ._work import Work
from ._worker import join


class PointToPoint:
    # Otherwise `wait` blocks until the transfer has run, so that it can raise the failure itself.
    may_hold = True

    def __init__(self, cpu: CpuCollectives, layout: Layout, timeout: float, abort_group: Callable[[], None]) -> None:
        self._cpu, self._layout, self._abort_group = cpu, layout, abort_group
        self._matcher = cpu.matcher
        # The matcher numbers ranks by their places in the island.
        self._places = {rank: place for place, rank in enumerate(layout.island)}
        self._threads: set[threading.Thread] = set()
        self._remote_sends: weakref.WeakSet[RemoteTransfer] = weakref.WeakSet()
        self._lines = Lines()
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout
        self._matcher.set_timeout(timeout)

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        self._check("send", tensor, peer, tag)
        if peer not in self._places:
            remote = self._remote(True, tensor, peer, tag)
            remote.send(tag)
            self._remote_sends.add(remote)
            return remote
        dense = tensor if is_dense(tensor) else bytes_of(tensor)
        native = self._matcher.send(_describe(dense, tensor), self._places[peer], tag)
        return Transfer(self, native, tensor, peer, None)

    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Work:
        self._check("recv", tensor, peer, tag)
        if peer is None and len(self._layout.islands) > 1:
            raise unsupported("recv from any source", "across machines, or among more than 8 ranks")
        if peer is not None and peer not in self._places:
            remote = self._remote(False, tensor, peer, tag)
            remote.recv(tag, self._lines)
            return remote
        dense = None if is_dense(tensor) else torch.empty(tensor.nbytes, dtype=torch.uint8, device=tensor.device)
        may_use_gpu = not tensor.is_cuda and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        own_gpu = torch.cuda.current_device() if may_use_gpu else None
        target = _describe(tensor if dense is None else dense, tensor)
        native = self._matcher.recv(target, None if peer is None else self._places[peer], tag, own_gpu)
        return Transfer(self, native, tensor, peer, dense)

    def close(self, timeout: float, has_failed: bool) -> Exception | None:
        """Gives queued transfers `timeout` to finish, and then a failure that no call has raised."""
        deadline = time.monotonic() + timeout
        unreported: Exception | None = None
        try:
            if not (has_failed or self._has_drained(timeout, deadline)):
                unreported = TimeoutError(f"a send had not been received after {timeout} s, and was dropped")
        except FINAL as error:
            unreported = error
        finally:
            self._matcher.abort()
        # That was a cycle, which would keep the group's descriptors until the next garbage collection.
        self._abort_group = lambda: None
        for thread in list(self._threads):
            join(thread)
        return unreported

    def _has_drained(self, timeout: float, deadline: float) -> bool:
        return self._matcher.close(timeout) & all(send.has_finished_by(deadline) for send in list(self._remote_sends))

    def after_transfer(self, has_failed: bool) -> None:
        if has_failed and self._matcher.has_failed():
            self._abort_group()

    def run_aside(self, job: Callable[[], None]) -> None:
        """Each job has its own thread, since transfers finish in any order and a future's callback may wait."""

        def run() -> None:
            try:
                job()
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=run, name="warpring future", daemon=True)
        self._threads.add(thread)
        thread.start()

    def _check(self, call: str, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        if not has_plain_memory(tensor):
            raise unsupported(call, f"of a {type(tensor).__name__} on {tensor.device} with layout {tensor.layout}")
        if peer is not None and not 0 <= peer < self._layout.size:
            raise ValueError(f"{call}: there is no rank {peer} in a group of {self._layout.size}")
        if not -(1 << 31) <= tag < 1 << 31:
            raise ValueError(f"{call}: a tag must fit 32 bits, and {tag} does not")

    def _remote(self, is_send: bool, tensor: torch.Tensor, peer: int, tag: int) -> RemoteTransfer:
        self._matcher.check()
        engine = self._cpu.engine
        assert isinstance(engine, Hierarchy)
        if tensor.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                raise unsupported("a send or a receive between machines", "in a CUDA graph")
            why = "NCCL has no tags, and its transfers would wait on the GPU"
            self._cpu.slow_paths.warn("sends and receives of CUDA tensors go through host memory and Gloo", why)
        logged = engine.roster.remote_transfer(is_send, self._layout.global_ranks[peer], tag, tensor.nbytes)
        return RemoteTransfer(engine, tensor, peer, self._layout.describe(peer), logged)


def _describe(dense: torch.Tensor, tensor: torch.Tensor) -> "_native._Tensor":
    gpu = (ordinal, current_stream(ordinal)) if (ordinal := dense.get_device()) >= 0 else None
    return dense.untyped_storage(), dense.data_ptr(), dense.nbytes, DTYPE_NAMES[tensor.dtype], dense is not tensor, gpu
