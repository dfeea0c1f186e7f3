"""The handles that calls return. DDP crashes on a missing handle or a future without a value."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.futures import Future

from ._callbacks import in_turn
from ._worker import Worker

Tensors = list[torch.Tensor]


def seconds_of(timeout: timedelta | None) -> float | None:
    """PyTorch says "none given" with zero or a negative time."""
    return None if timeout is None or (seconds := timeout.total_seconds()) <= 0 else seconds


class Work(dist.Work):
    """A call that has finished, or that is on the caller's own stream. `finished` makes one."""

    _outputs: Tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> Tensors:
        return self._outputs

    def get_future(self) -> Future[Tensors]:
        future: Future[Tensors] = Future(devices=list({output.device for output in self._outputs if output.is_cuda}))
        future.set_result(self._outputs)
        return future


def finished(outputs: Tensors) -> Work:
    # An `__init__` in Python would double what this costs.
    work = Work()
    work._outputs = outputs
    return work


class ThreadWork(Work):
    """A call that another thread finishes. If that is a worker's, so are the callbacks of its future."""

    def __init__(self, outputs: Tensors, worker: Worker | None = None) -> None:
        super().__init__()
        self._outputs, self._worker = outputs, worker
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._futures: list[Future[Tensors]] = []

    def run(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self.finish(error)
        else:
            self.finish()

    def finish(self, error: Exception | None = None) -> None:
        with self._lock:
            self._error = error
            self._done.set()
            futures, self._futures = self._futures, []
        for future in futures:
            self._settle(future)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done.wait(seconds := seconds_of(timeout)):
            raise TimeoutError(f"the call has not finished after {seconds} s")
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done.is_set()

    def exception(self) -> Exception | None:
        return self._error

    def get_future(self) -> Future[Tensors]:
        future: Future[Tensors] = Future()
        # C++ takes the exception of `set_exception` for a value, and DDP crashes on it. One from a callback is real.
        checked: Future[Tensors] = in_turn(future.then(lambda settled: settled.value()), self._worker)
        with self._lock:
            if not self._done.is_set():
                self._futures.append(future)
                return checked
        self._settle(future)
        return checked

    def _settle(self, future: Future[Tensors]) -> None:
        if self._error:
            future.set_exception(self._error)  # type: ignore[arg-type]
        else:
            future.set_result(self._outputs)


class Batch(Work):
    """The calls of one coalescing block."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._outputs = [output for work in works for output in work.result()]
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        deadline = time.monotonic() + (seconds_of(timeout) or math.inf)
        for work in self._works:
            work.wait(None if deadline == math.inf else timedelta(seconds=max(deadline - time.monotonic(), 1e-3)))
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> Exception | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> Future[Tensors]:
        self.wait()
        return super().get_future()
