"""A queue's items as messages. docs/protocol.md says how those travel.

An item is a CPU tensor, a pickle, (large bytes,) or [pickle, pieces, layouts, buffers]; `storages.py` explains pieces
and layouts. If it has memory outside the queue's file, two more entries follow:

- for each GPU, the label of its payload, and then [place among the pieces, dtype, shape] for each piece that is there
- the label of its enclosure if it has one, and then the length of each shared storage; or else a pickle of those
"""

import pickle
import time
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from .._native import GpuPayload, QueueEnd, is_plain_tensor
from . import pickling
from .common import optional
from .frameworks import tensors
from .pickling import Sharing

# Unpickling more than this could run out of memory, after the item has been taken.
_LARGE_BYTES = 64 << 10


class _Ready(NamedTuple):
    """An item that has all its memory, and has only to be unpickled."""

    packed: list[Any]
    found: list[Any]
    shared: list[Any]


def pack(item: Any, sharing: Sharing) -> tuple[Any, list[Any]]:
    """With the storages that are to be enclosed."""
    if is_plain_tensor(item):
        return item, []
    if type(item) is bytes and len(item) >= _LARGE_BYTES and sharing is not Sharing.ALL_BY_TORCH:
        return (item,), []
    text, found, buffers, shared = pickling.dump(item, sharing)
    pieces, layouts = _storages().split(found) if found else ([], [])
    return [text, pieces, layouts, buffers] if pieces or buffers or shared else text, shared


def put(end: QueueEnd, item: Any, sharing: Sharing, timeout: float | None) -> bool:
    """False if the queue stayed full."""
    packed, shared = pack(item, sharing)
    if type(packed) is not list or not (shared or any(piece.is_cuda for piece in packed[1])):
        return end.put(packed, timeout)
    started = time.monotonic()
    if not end.await_room(timeout):
        return False
    packed, payloads = _stow(end, packed, shared)
    return end.put(packed, timeout and max(started + timeout - time.monotonic(), 0), payloads)


def put_back(end: QueueEnd, ready: Any) -> None:
    end.put_back(*(_stow(end, ready.packed, ready.shared) if type(ready) is _Ready else (ready, [])))


def _stow(end: QueueEnd, packed: list[Any], shared: list[Any]) -> tuple[list[Any], list[GpuPayload]]:
    (text, pieces, layouts, buffers), payloads, on_gpus = packed, [], []
    for gpu in {piece.get_device() for piece in pieces} - {-1}:
        there = {at: piece for at, piece in enumerate(pieces) if piece.get_device() == gpu}
        payloads.append(end.stow(gpu, list(there.values())))
        contents = ([at, tensors().NAMES[piece.dtype], tuple(piece.shape)] for at, piece in there.items())
        on_gpus.append([payloads[-1].label, *contents])
    enclosed: list[Any] | bytes = []
    if shared and type(shared[0]) is bytes:
        enclosed = shared[0]
    elif shared and (enclosure := end.enclose([storage._get_shared_fd() for storage in shared])):
        payloads.append(enclosure)
        enclosed = [enclosure.label, *(storage.nbytes() for storage in shared)]
    elif shared:
        # This process then serves the descriptors, as it does for PyTorch's own queue.
        enclosed = bytes(ForkingPickler.dumps(shared))
    return [text, [None if piece.is_cuda else piece for piece in pieces], layouts, buffers, on_gpus, enclosed], payloads


def prepare(end: QueueEnd, packed: list[Any]) -> _Ready:
    """All that needs memory. It runs before the item is taken, so that a failure leaves that in the queue."""
    (text, pieces, layouts, buffers), (on_gpus, enclosed) = packed[:4], packed[4:] or ([], [])
    for label, *contents in on_gpus:
        gpu = GpuPayload.gpu_of(label)
        for at, dtype, shape in contents:
            pieces[at] = tensors().maker(dtype, gpu)(shape)
        end.fetch(label, gpu, [pieces[at] for at, _, _ in contents])
    if type(enclosed) is list and enclosed:
        shared = _storages().map_shared(end.open_enclosure(enclosed[0]), enclosed[1:])
    else:
        shared = [enclosed] if enclosed else []
    return _Ready([text, pieces, layouts, buffers], [_storages().join(pieces, each) for each in layouts], shared)


def load(ready: Any) -> Any:
    if type(ready) is bytes:
        return pickle.loads(ready)
    if type(ready) is not _Ready:
        return ready[0] if type(ready) is tuple else ready
    if ready.shared and type(ready.shared[0]) is bytes:
        # A descriptor is served only once, so this too must wait for the take.
        ready.shared[:] = pickle.loads(ready.shared[0])
    return pickling.load(ready.packed[0], ready.found, ready.packed[3], ready.shared)


def _storages() -> Any:
    return optional("warpring._values.storages")
