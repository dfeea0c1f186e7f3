"""Asynchronous calls on a GPU: the stream that they run on, their handles, and how long their tensors are kept."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
from torch.futures import Future

from .. import Group, _native
from .._values.tensors import current_stream
from ._work import Tensors, Work, seconds_of
from ._worker import on_stream


class SideStream:
    def __init__(self, group: Group, device: torch.device, check: Callable[[], None]) -> None:
        self.group, self.device, self.check = group._native, device, check
        self._stream = stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._handle, self._identity = stream.cuda_stream, (stream.stream_id, stream.device_index, stream.device_type)
        self._native = _native.SideStream(self.group, self._handle)
        self._takes_turns = group.wait_mode is not None and group.wait_mode[0] == "park"
        # The calls that may still be running, each with those of its tensors that no other stream protects yet.
        self._queued: deque[tuple[_native.Mark, Tensors]] = deque()
        self._lock = threading.RLock()

    def run(self, call: Callable[[], object], outputs: Tensors, tensors: Tensors) -> Work:
        """`tensors` is a new list of all that the call uses."""
        gpu = self.device.index
        if self._takes_turns and torch._C._current_graph_task_id() >= 0:
            # DDP ends with a kernel that waits for an event. A rank with such a kernel keeps the GPU for its whole
            # time slice, where a parked stream hands it on. While one rank waits, the others compute anyway.
            call()
            return StreamWork(self, self._native.mark(current_stream(gpu)), outputs, [], is_aside=False)
        with self._lock:
            if not self._native.follow(current_stream(gpu)):
                while self._queued and (not self._queued[0][1] or self._queued[0][0].has_passed()):
                    self._queued.popleft()[1].clear()
            # `torch.cuda.stream` does the same, and takes longer than a launch.
            device, before = torch._C._cuda_getDevice(), torch._C._cuda_getCurrentStream(gpu)
            try:
                torch._C._cuda_setStream(*self._identity)
                call()
            finally:
                torch._C._cuda_setStream(*before)
                # Unlike `set_device`, it opens no context there.
                if device != gpu:
                    torch.cuda._maybe_exchange_device(device)
                done = self._native.mark(self._handle)
                self._queued.append((done, tensors))
        return StreamWork(self, done, outputs, tensors, is_aside=True)

    def future_after(self, done: _native.Mark, outputs: Tensors, is_aside: bool) -> Future[Tensors]:
        """Setting a result marks the current stream, so that must have come just as far as `done`."""
        future: Future[Tensors] = Future(devices=[self.device])
        with self._lock:
            is_last = bool(self._queued) and self._queued[-1][0] is done
            stream = self._stream if is_last else self._spare if is_aside else None
            with on_stream(stream, self.device):
                done.precede(self.group, [])
                future.set_result(outputs)
        return future

    @functools.cached_property
    def _spare(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device, priority=-1)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """An aborted call may still be writing."""
        while self._queued:
            for tensor in self._queued.popleft()[1]:
                with contextlib.suppress(NotImplementedError):
                    tensor.record_stream(self._stream)


class StreamWork(Work):
    """A call that is queued on a stream, for other streams to wait for."""

    def __init__(self, side: SideStream, done: _native.Mark, outputs: Tensors, kept: Tensors, is_aside: bool) -> None:
        super().__init__()
        self._outputs = outputs
        self._call = side, done, kept, is_aside
        self._future: Future[Tensors] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with NCCL, the CPU waits too only if there is a timeout."""
        side, done, kept, _ = self._call
        done.precede(side.group, kept)
        kept.clear()
        if timeout is not None and (seconds := seconds_of(timeout)):
            deadline = time.monotonic() + seconds
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the call has not finished after {seconds} s")
                time.sleep(1e-4)
        side.check()
        return True

    def is_completed(self) -> bool:
        side, done, *_ = self._call
        is_done = done.has_passed()
        side.check()
        return is_done

    def exception(self) -> Exception | None:
        try:
            self._call[0].check()
        except Exception as error:
            return error
        return None

    def get_future(self) -> Future[Tensors]:
        side, done, _, is_aside = self._call
        if self._future is None:
            self._future = side.future_after(done, self._outputs, is_aside)
        return self._future
