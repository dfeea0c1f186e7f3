"""The pieces of a queue's items that lie on a GPU.

Such an item has `None` for those pieces, and ends with an entry for each GPU: the label of its parcel, and then
[place among the pieces, dtype, shape] for each piece there.
"""

import time
from typing import Any

from ._native import Parcel, QueueEnd
from ._values.frameworks import tensors


def put(end: QueueEnd, packed: list[Any], timeout: float | None) -> bool:
    (text, pieces, layouts, buffers), started = packed, time.monotonic()
    if not end.await_room(timeout):
        return False
    parcels, entries = [], []
    for gpu in {piece.get_device() for piece in pieces} - {-1}:
        there = {at: piece for at, piece in enumerate(pieces) if piece.get_device() == gpu}
        parcels.append(end.stow(gpu, list(there.values())))
        contents = ([at, tensors().NAMES[piece.dtype], tuple(piece.shape)] for at, piece in there.items())
        entries.append([parcels[-1].label, *contents])
    on_host = [None if piece.is_cuda else piece for piece in pieces]
    left = timeout and max(started + timeout - time.monotonic(), 0)
    return end.put([text, on_host, layouts, buffers, entries], left, parcels)


def fetch(end: QueueEnd, packed: list[Any]) -> None:
    """Runs before the item is taken, so that a GPU out of memory leaves it in the queue."""
    for label, *contents in packed.pop():
        gpu = Parcel.gpu_of(label)
        for at, dtype, shape in contents:
            packed[1][at] = tensors().maker(dtype, gpu)(shape)
        end.fetch(label, gpu, [packed[1][at] for at, _, _ in contents])
