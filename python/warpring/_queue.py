"""A stand-in for `torch.multiprocessing.Queue`. src/queue/mailbox.rs says how items travel.

An item is a CPU tensor, a pickle, or [pickle, pieces, layouts, buffers, groups]; `_values/storages.py` explains pieces
and layouts. Each group is one message on a GPU ring, [ring, tag, [[place among the pieces, dtype, shape], ...]].
"""

import itertools
import os
import pickle
import queue
import threading
import time
import weakref
from multiprocessing import context, reduction
from typing import Any, Generic, TypeVar

from ._native import Closed, Getter, Mailbox, Place, Putter, is_plain_tensor
from ._values import pickling
from ._values.common import optional
from ._values.frameworks import tensors

Item = TypeVar("Item")


def _pack(item: Any) -> Any:
    if is_plain_tensor(item):
        return item
    text, found, buffers = pickling.dump(item)
    pieces, layouts = optional("warpring._values.storages").split(found) if found else ([], [])
    return [text, pieces, layouts, buffers] if pieces or buffers else text


def _unpack(packed: Any) -> Any:
    if type(packed) is not list:
        return pickle.loads(packed) if type(packed) is bytes else packed
    text, pieces, layouts, buffers, _ = packed
    return pickling.load(text, [optional("warpring._values.storages").join(pieces, each) for each in layouts], buffers)


class _Connection:
    """One process's hold on a queue."""

    def __init__(self, files: list[int]) -> None:
        self.mailbox = Mailbox(files)
        self.putter = Putter(self.mailbox)
        self.getter: Getter | None = None
        self.putting, self.getting = threading.Lock(), threading.Lock()
        self._tags = itertools.count()
        # Room for the GPU's pieces of the item that is being got: each ring and tag, and the pieces by place.
        self._arrivals: list[tuple[int, int, dict[int, Any]]] = []

    def put(self, place: Place, packed: Any, timeout: float | None) -> None:
        if type(packed) is not list:
            return place.send(packed, timeout)
        text, pieces, layouts, buffers = packed
        # Items must reach the host ring in the order in which their tensors reached a GPU's.
        with self.putting:
            try:
                gpus = sorted({piece.get_device() for piece in pieces if piece.is_cuda})
                groups = [self._put_group(pieces, gpu) for gpu in gpus]
                on_host = [None if piece.is_cuda else piece for piece in pieces]
                place.send([text, on_host, layouts, buffers, groups], timeout)
            except BaseException:
                self.putter.abandon_device_rings()
                raise

    def _put_group(self, pieces: list[Any], gpu: int) -> list[Any]:
        group, tag = {at: piece for at, piece in enumerate(pieces) if piece.get_device() == gpu}, next(self._tags)
        ring = self.putter.send_device(gpu, tag, list(group.values()))
        return [ring, tag, [[at, tensors().NAMES[piece.dtype], tuple(piece.shape)] for at, piece in group.items()]]

    def get(self, timeout: float | None) -> Any:
        if not self.getting.acquire(False):
            started = time.monotonic()
            if not self.getting.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
                raise queue.Empty
            timeout = None if timeout is None else max(timeout - (time.monotonic() - started), 0)
        try:
            getter = self.getter = self.getter or Getter(self.mailbox)
            packed = getter.get(timeout, self._make_room)
            if packed is None:
                raise queue.Empty
            if type(packed) is list:
                self._take_groups(getter, packed[1])
        finally:
            self.getting.release()
        return _unpack(packed)

    def _make_room(self, outline: list[Any]) -> None:
        """Before anything is taken, so that a GPU out of memory leaves the item in the queue."""
        assert self.getter
        self._arrivals = []
        for ring, tag, entries in outline[-1]:
            gpu = self.getter.gpu_of(ring)
            self._arrivals.append((ring, tag, {at: tensors().maker(dtype, gpu)(shape) for at, dtype, shape in entries}))

    def _take_groups(self, getter: Getter, pieces: list[Any]) -> None:
        arrivals, self._arrivals = self._arrivals, []
        for ring, tag, group in arrivals:
            getter.recv_device(ring, tag, list(group.values()))
            for at, piece in group.items():
                pieces[at] = piece

    def close(self) -> None:
        self.putter.close()
        if self.getter:
            self.getter.close()


class Queue(Generic[Item]):
    """Many processes put, and one gets. Pass it to a process as an argument, or inherit it by a fork."""

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        self._adopt(min(max(maxsize, 0), 2**31 - 1), Mailbox.create_files())

    def _adopt(self, maxsize: int, files: list[int]) -> None:
        self._maxsize, self._files = maxsize, files
        self._close_files = weakref.finalize(self, _close_all, files)
        # A thread may still get while the program exits.
        self._close_files.atexit = False
        self._connection: _Connection | None = None
        _queues.add(self)

    def __getstate__(self) -> tuple[int, list[Any]]:
        context.assert_spawning(self)
        self._connect()
        return self._maxsize, [reduction.DupFd(file) for file in self._files]

    def __setstate__(self, state: tuple[int, list[Any]]) -> None:
        files = [file.detach() for file in state[1]]
        for file in files:
            os.set_inheritable(file, False)
        self._adopt(state[0], files)

    def _connect(self) -> _Connection:
        with _connecting:
            if not self._close_files.alive:
                raise ValueError(f"Queue {self!r} is closed")
            self._connection = self._connection or _Connection(self._files)
            return self._connection

    def put(self, obj: Item, block: bool = True, timeout: float | None = None) -> None:
        """Puts a copy of `obj` as it is now. It waits only at `maxsize`, and then raises `queue.Full`."""
        connection = self._connection or self._connect()
        timeout = _seconds(block, timeout)
        packed = _pack(obj)
        place = connection.putter.take_place(self._maxsize, timeout)
        if place is None:
            raise queue.Full
        try:
            connection.put(place, packed, timeout)
        except TimeoutError as error:
            raise queue.Full from error
        finally:
            place.cancel()

    def get(self, block: bool = True, timeout: float | None = None) -> Item:
        """The oldest item, or `queue.Empty`. The first process that calls it is the getter for good."""
        try:
            return (self._connection or self._connect()).get(_seconds(block, timeout))  # type: ignore[no-any-return]
        except Closed:
            raise ValueError(f"Queue {self!r} is closed") from None

    def put_nowait(self, obj: Item) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Item:
        return self.get(False)

    def qsize(self) -> int:
        return len(self._connect().mailbox)

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return 0 < self._maxsize <= self.qsize()

    def close(self) -> None:
        """Ends this process's use of the queue. What it has put stays."""
        with _connecting:
            self._close_files()
            connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def join_thread(self) -> None:
        """There is no feeder thread: an item is in the queue when `put` returns."""

    def cancel_join_thread(self) -> None:
        """There is no feeder thread, so an exit never waits."""


def _seconds(block: bool, timeout: float | None) -> float | None:
    return 0 if not block else timeout and max(timeout, 0)


def _close_all(files: list[int]) -> None:
    for file in files:
        os.close(file)


def _connect_anew() -> None:
    global _connecting
    _connecting = threading.RLock()
    for inherited in _queues:
        inherited._connection = None


_queues: weakref.WeakSet[Queue[Any]] = weakref.WeakSet()
_connecting = threading.RLock()
os.register_at_fork(after_in_child=_connect_anew)
