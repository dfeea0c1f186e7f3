"""Sends and receives: the native matcher inside an island, and Gloo between islands. The calls only post them."""

import threading
import time
import weakref
from collections.abc import Callable

import torch

from .. import _native
from .._values.tensors import has_plain_memory
from ._collectives import CpuCollectives
from ._errors import unsupported
from ._hierarchy import Hierarchy
from ._layout import Layout
from ._remote import Lines, RemoteTransfer
from ._tensors import DTYPE_NAMES, bytes_of, is_dense
from ._transfer import Transfer
from ._work import Work
from ._worker import join


class PointToPoint:
    def __init__(self, cpu: CpuCollectives, layout: Layout, timeout: float, abort_group: Callable[[], None]) -> None:
        self.timeout = timeout
        self._cpu, self._layout, self._abort_group = cpu, layout, abort_group
        self._matcher = _native.Matcher(cpu.group._native)
        # The matcher numbers ranks by their places in the island.
        self._places = {rank: place for place, rank in enumerate(layout.island)}
        self._threads: set[threading.Thread] = set()
        self._remote_sends: weakref.WeakSet[RemoteTransfer] = weakref.WeakSet()
        self._lines = Lines()

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        self._check("send", tensor, peer, tag)
        if peer not in self._places:
            remote = self._remote(tensor, peer)
            remote.send(tag)
            self._remote_sends.add(remote)
            return remote
        dense = tensor if is_dense(tensor) else bytes_of(tensor)
        native = self._matcher.send(_describe(dense, tensor.dtype), self._places[peer], tag)
        return Transfer(self, native, tensor, peer, None)

    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Work:
        self._check("recv", tensor, peer, tag)
        if peer is None and len(self._layout.islands) > 1:
            raise unsupported("recv from any source", "across machines, or among more than 8 ranks")
        if peer is not None and peer not in self._places:
            remote = self._remote(tensor, peer)
            remote.recv(tag, self._lines)
            return remote
        dense = None if is_dense(tensor) else torch.empty(tensor.nbytes, dtype=torch.uint8, device=tensor.device)
        own_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        target = _describe(tensor if dense is None else dense, tensor.dtype)
        native = self._matcher.recv(target, None if peer is None else self._places[peer], tag, own_gpu)
        return Transfer(self, native, tensor, peer, dense)

    def close(self, timeout: float, has_failed: bool) -> bool:
        """Gives queued sends `timeout` to finish, and says whether none had to be dropped after that."""
        deadline, is_drained = time.monotonic() + timeout, True
        if has_failed:
            self._matcher.abort()
        else:
            is_drained = self._matcher.close(timeout)
            is_drained &= all(send.has_finished_by(deadline) for send in list(self._remote_sends))
        # That was a cycle, which would keep the group's descriptors until the next garbage collection.
        self._abort_group = lambda: None
        for thread in list(self._threads):
            join(thread)
        return is_drained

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
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise unsupported(call, "in a CUDA graph")

    def _remote(self, tensor: torch.Tensor, peer: int) -> RemoteTransfer:
        self._matcher.check()
        engine = self._cpu.engine
        assert isinstance(engine, Hierarchy)
        if tensor.is_cuda:
            why = "NCCL has no tags, and its transfers would wait on the GPU"
            self._cpu.slow_paths.warn("sends and receives of CUDA tensors go through host memory and Gloo", why)
        return RemoteTransfer(engine, tensor, peer, self._layout.describe(peer))


def _describe(dense: torch.Tensor, dtype: torch.dtype) -> "_native._Tensor":
    gpu = (dense.get_device(), torch.cuda.current_stream(dense.device).cuda_stream) if dense.is_cuda else None
    return dense.untyped_storage(), dense.data_ptr(), dense.nbytes, DTYPE_NAMES[dtype], gpu
