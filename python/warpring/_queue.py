"""A stand-in for `torch.multiprocessing.Queue`."""

import os
import queue
import sys
import threading
import weakref
from multiprocessing import context, reduction
from typing import Any, Generic, TypeVar

from ._native import Closed, QueueEnd, QueueFiles
from ._values.common import optional
from ._values.pickling import Sharing
from ._waiting import NOT_YET, Waiting

Item = TypeVar("Item")


class Queue(Generic[Item]):
    """Any process may put, and any may get. Pass it to a process as an argument, or inherit it by a fork."""

    _sharing = Sharing.HOST

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        maxsize = min(max(maxsize, 0), 2**31 - 1)
        self._adopt(maxsize, QueueFiles(maxsize))
        if "torch" in sys.modules:
            # Here, since a DataLoader's pinning thread could not see a capture that is under way already.
            optional("warpring._values.captures")

    def _adopt(self, maxsize: int, files: QueueFiles) -> None:
        self._maxsize = maxsize
        self._files: QueueFiles | None = files
        self._end: QueueEnd | None = None
        self._waiting = Waiting()
        _queues.add(self)

    def __getstate__(self) -> tuple[int, list[Any]]:
        context.assert_spawning(self)
        return self._maxsize, [reduction.DupFd(number) for number in self._open_files().numbers()]

    def __setstate__(self, state: tuple[int, list[Any]]) -> None:
        numbers = [file.detach() for file in state[1]]
        for number in numbers:
            os.set_inheritable(number, False)
        self._adopt(state[0], QueueFiles.adopt(numbers))

    def _open_files(self) -> QueueFiles:
        if self._files is None:
            raise self._closed()
        return self._files

    def _closed(self) -> ValueError:
        return ValueError(f"Queue {self!r} is closed")

    def _connect(self) -> QueueEnd:
        with _connecting:
            if self._end is None:
                self._end = QueueEnd(self._open_files())
            return self._end

    def put(self, obj: Item, block: bool = True, timeout: float | None = None) -> None:
        """Puts a copy of `obj` as it is now, but for CPU tensors in shared memory, which stay shared.

        It waits only at `maxsize`, and then raises `queue.Full`."""
        end = self._end or self._connect()
        try:
            is_put = end.put(obj, self._sharing, _seconds(block, timeout))
        except Closed:
            raise self._closed() from None
        if not is_put:
            raise queue.Full

    def get(self, block: bool = True, timeout: float | None = None) -> Item:
        """The oldest item, or `queue.Empty`. If it raises anything else, the item is still in the queue."""
        end = self._end or self._connect()
        try:
            item = end[_seconds(block, timeout)]
        except Closed:
            raise self._closed() from None
        if item is end:
            raise queue.Empty
        return item  # type: ignore[no-any-return]

    async def get_async(self, timeout: float | None = None) -> Item:
        """As `get`, under asyncio. If it is cancelled, it has taken nothing."""
        end = self._end or self._connect()

        def attempt() -> Any:
            return NOT_YET if (item := end[0]) is end else [item]

        try:
            got = await self._waiting.repeat(attempt, end, _seconds(True, timeout))
        except Closed:
            raise self._closed() from None
        if got is NOT_YET:
            raise queue.Empty
        return got[0]  # type: ignore[no-any-return]

    def fileno(self) -> int:
        """For an event loop of this process. It is readable when an item waits, which another getter may take first."""
        return self._connect().descriptor(True)

    def put_nowait(self, obj: Item) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Item:
        return self.get(False)

    def qsize(self) -> int:
        return self._connect().size()

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return 0 < self._maxsize <= self.qsize()

    def close(self) -> None:
        """Ends this process's use of the queue. What it has put stays."""
        with _connecting:
            end, self._end, self._files = self._end, None, None
        if end:
            end.close()

    def join_thread(self) -> None:
        """There is no feeder thread: an item is in the queue when `put` returns."""

    def cancel_join_thread(self) -> None:
        """There is no feeder thread, so an exit never waits."""


class JoinableQueue(Queue[Item]):
    """As `multiprocessing.JoinableQueue`."""

    _sharing = Sharing.ALL_BY_TORCH

    def task_done(self) -> None:
        if not self._connect().finish_task():
            raise ValueError("task_done() called too many times")

    def join(self) -> None:
        try:
            self._connect().await_tasks()
        except Closed:
            raise self._closed() from None


def _seconds(block: bool, timeout: float | None) -> float | None:
    return 0 if not block else timeout and max(timeout, 0)


def _connect_anew() -> None:
    global _connecting
    _connecting = threading.RLock()
    for inherited in _queues:
        inherited._end = None


_queues: weakref.WeakSet[Queue[Any]] = weakref.WeakSet()
_connecting = threading.RLock()
os.register_at_fork(after_in_child=_connect_anew)
