"""A multiprocessing context whose queues are warpring's."""

import multiprocessing
import sys
from multiprocessing import context
from typing import Any

from . import _queue, _simple_queue


class _Worker(multiprocessing.process.BaseProcess):
    _target: Any
    _args: tuple[Any, ...]

    def run(self) -> None:
        if "torch.utils.data" in sys.modules:
            from ._collate import prepare_worker

            self._args = prepare_worker(self._target, self._args)
        super().run()


class _Fork(_Worker, context.ForkProcess):
    pass


class _Spawn(_Worker, context.SpawnProcess):
    pass


class _ForkServer(_Worker, context.ForkServerProcess):
    pass


_PROCESSES = {"fork": _Fork, "spawn": _Spawn, "forkserver": _ForkServer}


class _Context(context.BaseContext):
    def __init__(self, method: str) -> None:
        self._name = method
        self.Process = _PROCESSES[method]

    def Queue(self, maxsize: int = 0) -> _queue.Queue[Any]:  # type: ignore[override]
        return _queue.Queue(maxsize)

    def SimpleQueue(self) -> _simple_queue.SimpleQueue:
        return _simple_queue.SimpleQueue(ctx=self)

    def JoinableQueue(self, maxsize: int = 0) -> _queue.JoinableQueue[Any]:  # type: ignore[override]
        return _queue.JoinableQueue(maxsize)


def get_context(method: str | None = None) -> Any:
    """As `multiprocessing.get_context`, for `DataLoader(..., multiprocessing_context=...)`."""
    method = method or multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method not in _PROCESSES:
        raise ValueError(f"the start method must be one of {', '.join(_PROCESSES)}, not {method!r}")
    return _Context(method)
