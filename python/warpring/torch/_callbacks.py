"""The callbacks of a queued call's future take their turns among the group's calls, in the order of attachment.

PyTorch runs one as the call finishes, or at once if it has. A collective that the callback starts would then have a
place that depends on timing, and ranks would combine different tensors. A future that can carry an error to C++ cannot
be of a subclass, so this wraps the methods of all futures, and leaves those alone that are not its own.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ._worker import Worker

_Future: Any = torch._C.Future
_then, _add_done_callback, _collect_all = _Future.then, _Future.add_done_callback, torch._C._collect_all
_workers: weakref.WeakKeyDictionary[Any, Worker] = weakref.WeakKeyDictionary()


def in_turn(future: Any, worker: Worker | None) -> Any:
    """Has `worker` run the callbacks of `future`, and those of the futures that follow from it."""
    if worker:
        _install()
        _workers[future] = worker
    return future


def _attach(attach: Callable[[Any, Any], Any], future: Any, callback: Callable[[Any], Any]) -> Any:
    worker = _workers.get(future)
    if not worker or (future.done() and (worker.is_this_thread() or not worker.unfinished)):
        return attach(future, callback)
    turn = _Future([])
    attached = attach(turn, lambda _: callback(future))
    worker.submit(lambda: _add_done_callback(future, lambda _: turn.set_result(None)))
    return attached


@functools.cache
def _install() -> None:
    def then(self: Any, callback: Callable[[Any], Any]) -> Any:
        return in_turn(_attach(_then, self, callback), _workers.get(self))

    def add_done_callback(self: Any, callback: Callable[[Any], None]) -> None:
        _attach(_add_done_callback, self, callback)

    def collect_all(futures: list[Any]) -> Any:
        return in_turn(_collect_all(futures), next(filter(None, map(_workers.get, futures)), None))

    _Future.then, _Future.add_done_callback, torch._C._collect_all = then, add_done_callback, collect_all
