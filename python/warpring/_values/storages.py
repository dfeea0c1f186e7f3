"""A queue's tensors with their strides, and with the overlaps between them.

Memory travels as *pieces*, which are dense tensors. A *layout* says how to make a tensor from its piece.
"""

import itertools
import os
from typing import Any

import torch
from torch.multiprocessing import reductions

from .common import optional
from .tensors import DTYPES, NAMES, copy

# The piece's number, and nothing more if the piece is the tensor. Otherwise the tensor's dtype, shape and strides;
# its offset in the piece, or None if the piece has only its elements; and whether it is conjugated and negated.
Layout = tuple[Any, ...]

# The largest element, so that a piece's tensors stay aligned.
_ALIGNMENT = 16
# Views with wider gaps than this are not worth their receiver's memory, and arrive dense unless they share elements.
_MOST_BYTES_OF_GAPS, _MOST_TIMES_ITS_SIZE = 256 << 10, 16


def split(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[Layout]]:
    # With nothing to overlap, its place in its storage does not matter.
    if len(tensors) == 1 and _is_as_new(tensors[0]):
        return tensors, [(0,)]
    pieces: list[torch.Tensor] = []
    layouts: list[Layout] = [()] * len(tensors)
    for members, start, end in _overlapping(tensors):
        first, number = tensors[members[0]], len(pieces)
        if (len(members) == 1 and _is_as_new(first)) or _are_far_apart([tensors[at] for at in members], end - start):
            for at in members:
                layouts[at] = (len(pieces),)
                pieces.append(tensors[at])
        elif len(members) == 1 and (start == end or end - start > 2 * _unexpanded(first).nbytes):
            pieces.append(_unexpanded(first))
            layouts[members[0]] = _layout(number, first, None)
        else:
            start -= start % _ALIGNMENT
            # Storages that were made from one NumPy array can start alike, and differ in length.
            longest = max((tensors[at].untyped_storage() for at in members), key=len)
            pieces.append(_on(longest, torch.uint8, start, (end - start,), (1,)))
            for at in members:
                offset = int(tensors[at].storage_offset()) - start // tensors[at].itemsize
                layouts[at] = _layout(number, tensors[at], offset)
    return pieces, layouts


def join(pieces: list[torch.Tensor], layout: Layout) -> torch.Tensor:
    piece: torch.Tensor = pieces[layout[0]]
    if len(layout) == 1:
        return piece
    _, dtype, shape, strides, offset, is_conj, is_neg = layout
    if offset is None:
        tensor = torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=piece.device)
        copy(_unexpanded(tensor), piece)
        return tensor
    return _view(piece.untyped_storage(), dtype, shape, strides, offset, is_conj, is_neg)


def reduce_shared(tensor: torch.Tensor) -> tuple[Any, ...]:
    return _view, (tensor.untyped_storage(), *_layout(0, tensor, int(tensor.storage_offset()))[1:])


def map_shared(descriptors: list[int], lengths: list[int]) -> list[torch.UntypedStorage]:
    """Closes the descriptors. A storage that this process has already is not mapped again."""
    try:
        return [_map_shared(descriptor, length) for descriptor, length in zip(descriptors, lengths, strict=True)]
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _map_shared(descriptor: int, length: int) -> Any:
    known: Any = reductions
    storage = known.storage_from_cache(torch.UntypedStorage, key := known.fd_id(descriptor))
    if storage is None:
        storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, length)  # type: ignore[attr-defined]
        known.shared_cache[key] = known.StorageWeakRef(storage)
    return storage


def _view(storage: Any, dtype: str, shape: Any, strides: Any, offset: int, is_conj: bool, is_neg: bool) -> torch.Tensor:
    tensor = _on(storage, DTYPES[dtype], offset, shape, strides)
    tensor = tensor.conj() if is_conj else tensor
    return torch._neg_view(tensor) if is_neg else tensor


def _layout(piece: int, tensor: torch.Tensor, offset: int | None) -> Layout:
    return piece, NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), offset, tensor.is_conj(), tensor.is_neg()


def _overlapping(tensors: list[torch.Tensor]) -> list[tuple[list[int], int, int]]:
    """Groups of tensors whose bytes run into each other's, each with its range in their storage."""
    groups: list[tuple[list[int], int, int]] = []
    empty = []
    extents = sorted((_extent_of(tensor), at) for at, tensor in enumerate(tensors))
    for _, of_one_storage in itertools.groupby(extents, lambda extent: extent[0][:2]):
        reached = 0
        for (*_, start, end), at in of_one_storage:
            if start == end:
                empty.append(([at], start, end))
            elif start < reached:
                members, start, _ = groups.pop()
                members.append(at)
                groups.append((members, start, reached := max(end, reached)))
            else:
                groups.append(([at], start, reached := end))
    return groups + empty


def _are_far_apart(views: list[torch.Tensor], span: int) -> bool:
    """Whether their elements are few for the bytes that they span, and no two of the views share one."""
    if span <= _MOST_BYTES_OF_GAPS or span <= _MOST_TIMES_ITS_SIZE * sum(view.nbytes for view in views):
        return False
    numpy = optional("numpy")
    if len(views) == 1 or not numpy or len({view.itemsize for view in views}) > 1:
        return len(views) == 1
    steps = [[numpy.arange(size) * step for size, step in zip(it.shape, it.stride(), strict=True)] for it in views]
    places = [numpy.ravel(sum(numpy.ix_(*each), it.storage_offset())) for it, each in zip(views, steps, strict=True)]
    return len(numpy.unique(numpy.concatenate(places))) == sum(map(len, places))


def _extent_of(tensor: torch.Tensor) -> tuple[int, int, int, int]:
    """Its device, its storage's address, and where its bytes start and end there."""
    start, length = int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes
    if length and not tensor.is_contiguous():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        length = (last + 1) * tensor.itemsize
    return tensor.get_device(), tensor.data_ptr() - start, start, start + length


def _is_as_new(tensor: torch.Tensor) -> bool:
    strides = itertools.accumulate(reversed(tensor.shape), lambda step, size: step * max(size, 1), initial=1)
    return tensor.stride() == tuple(strides)[-2::-1]


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _on(storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
