"""The pieces of a queue's items that lie on a GPU.

Such an item has `None` for those pieces, and ends with a list of *groups*. Each group is one message on a GPU ring:
[ring, tag, [[place among the pieces, dtype, shape], ...]].
"""

import threading
import time
from typing import Any

from ._native import Error, GpuInbox, GpuOutbox, QueueEnd
from ._values.frameworks import tensors


class GpuParts:
    def __init__(self, end: QueueEnd) -> None:
        self._end = end
        # A put has an outbox to itself, so that the order of its ring is that of the queue.
        self._idle: list[GpuOutbox] = []
        self._inbox: GpuInbox | None = None
        self._getting = threading.RLock()

    def put(self, packed: list[Any], timeout: float | None) -> bool:
        (text, pieces, layouts, buffers), started = packed, time.monotonic()
        if not self._end.await_room(timeout):
            return False
        try:
            outbox = self._idle.pop()
        except IndexError:
            outbox = GpuOutbox(self._end)
        try:
            gpus = sorted({piece.get_device() for piece in pieces if piece.is_cuda})
            groups = [_put_group(outbox, pieces, gpu) for gpu in gpus]
            on_host = [None if piece.is_cuda else piece for piece in pieces]
            left = timeout and max(started + timeout - time.monotonic(), 0)
            return self._end.put([text, on_host, layouts, buffers, groups], left, True)
        finally:
            self._idle.append(outbox)

    def get(self) -> Any:
        """The next item of any kind, or `None` at once."""
        # Each group's GPU, ring and tag, and room for its pieces by their places.
        arrivals: list[tuple[int | None, int, int, dict[int, Any]]] = []

        def make_room(outline: list[Any]) -> None:
            """Before anything is taken, so that a GPU out of memory leaves the item in the queue."""
            inbox = self._inbox = self._inbox or GpuInbox(self._end)
            arrivals.clear()
            for ring, tag, entries in outline[-1]:
                gpu = inbox.open(ring)
                room = {} if gpu is None else {at: tensors().maker(dtype, gpu)(shape) for at, dtype, shape in entries}
                arrivals.append((gpu, ring, tag, room))

        with self._getting:
            packed = self._end.get(0, make_room)
            for gpu, ring, tag, room in arrivals if type(packed) is list and len(packed) > 4 else ():
                if gpu is None or self._inbox is None:
                    raise Error("this item's CUDA tensors were lost with the process that got such items before")
                self._inbox.take(gpu, ring, tag, list(room.values()))
                for at, piece in room.items():
                    packed[1][at] = piece
        return packed

    def close(self) -> None:
        for box in (*self._idle, self._inbox):
            if box:
                box.close()


def _put_group(outbox: GpuOutbox, pieces: list[Any], gpu: int) -> list[Any]:
    group = {at: piece for at, piece in enumerate(pieces) if piece.get_device() == gpu}
    ring, tag = outbox.send(gpu, list(group.values()))
    return [ring, tag, [[at, tensors().NAMES[piece.dtype], tuple(piece.shape)] for at, piece in group.items()]]
