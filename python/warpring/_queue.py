"""A stand-in for `torch.multiprocessing.Queue`. src/bindings/mailbox.rs says how items travel.

An item is a CPU tensor, a pickle, or [pickle, tensors, buffers, groups]. Each group is one message on a GPU ring,
[ring, tag, [[place among the tensors, dtype, shape], ...]].
"""

import itertools
import os
import pickle
import queue
import sys
import threading
import time
import weakref
from multiprocessing import context, reduction
from typing import Any, Generic, TypeVar

from ._native import Closed, Getter, Mailbox, Place, Putter
from ._values import kinds, message, pickling, tree
from ._values.leaf import PLAIN, TORCH, TREE
from ._values.streams import Streams

Item = TypeVar("Item")
_ON_CPU = Streams(-1)
# A queue's ring always holds the whole item.
_ROOM = sys.maxsize


class _Connection:
    """One process's hold on a queue."""

    def __init__(self, files: list[int]) -> None:
        self.mailbox = Mailbox(files)
        self.putter = Putter(self.mailbox)
        self.getter: Getter | None = None
        self.putting, self.getting = threading.Lock(), threading.Lock()
        self._tags = itertools.count()

    def put(self, place: Place, packed: Any, timeout: float | None) -> None:
        if type(packed) is tuple:
            return place.send(packed[0], packed[1], 0, timeout)
        if type(packed) is not list:
            return message.send(place, packed, None, _ON_CPU, _ROOM, timeout)
        text, tensors, buffers = packed
        # Items must reach the host ring in the order in which their tensors reached a GPU's.
        with self.putting:
            try:
                gpus = sorted({tensor.get_device() for tensor in tensors if tensor.is_cuda})
                groups = [self._put_group(tensors, gpu) for gpu in gpus]
                on_host = [None if tensor.is_cuda else tensor for tensor in tensors]
                message.send(place, [text, on_host, buffers, groups], None, _ON_CPU, _ROOM, timeout)
            except BaseException:
                self.putter.abandon_device_rings()
                raise

    def _put_group(self, tensors: list[Any], gpu: int) -> list[Any]:
        leaf_of = kinds.tensors().leaf_of
        leaves = {at: leaf_of(tensor, gpu, False) for at, tensor in enumerate(tensors) if tensor.get_device() == gpu}
        parts, length = tree.lay_out(None, 0, list(leaves.values()))
        tag = next(self._tags)
        ring = self.putter.send_device(gpu, (PLAIN, 0, None, length, tag), parts, Streams(gpu).current())
        return [ring, tag, [[at, leaf.dtype, leaf.shape] for at, leaf in leaves.items()]]

    def get(self, timeout: float | None) -> Any:
        if not self.getting.acquire(False):
            started = time.monotonic()
            if not self.getting.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
                raise queue.Empty
            timeout = None if timeout is None else max(timeout - (time.monotonic() - started), 0)
        try:
            getter = self.getter = self.getter or Getter(self.mailbox)
            form = getter.choose(timeout)
            if form is None:
                raise queue.Empty
            packed = (
                self._take_tree(getter, form) if form[0] == TREE else message.take_leaf(getter, form, _ON_CPU, None)
            )
        finally:
            self.getting.release()
        if type(packed) is bytes:
            return pickle.loads(packed)
        return pickling.load(*packed[:3]) if type(packed) is list else packed

    def _take_tree(self, getter: Getter, form: Any) -> Any:
        manifest, groups = message.read_manifest(getter, form, 0, _ROOM, None), []
        # Room comes before anything is taken, so that a GPU out of memory leaves the item in the queue.
        for ring, tag, tensors in tree.build(manifest.root[1][3], ()):
            gpu = getter.gpu_of(ring)
            leaves = {at: kinds.empty(TORCH, dtype, shape, 0, gpu) for at, dtype, shape in tensors}
            groups.append((ring, tag, gpu, leaves))
        packed = message.take_tree(getter, form, manifest, _ON_CPU, None)
        for ring, tag, gpu, leaves in groups:
            parts, length = tree.lay_out(None, 0, list(leaves.values()))
            getter.recv_device(ring, (PLAIN, 0, None, length, tag), parts, Streams(gpu).current())
            for at, leaf in leaves.items():
                packed[1][at] = leaf.value
        return packed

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
        packed: Any = pickling.as_message(obj)
        if packed is None:
            text, tensors, buffers = pickling.dump(obj)
            packed = [text, tensors, buffers] if tensors or buffers else text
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
