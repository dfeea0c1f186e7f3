"""A queue's tensors with their strides, and with the overlaps between them.

Memory travels as *pieces*, which are dense tensors. A *layout* says how to make a tensor from its piece.
"""

import itertools
from typing import Any

import torch

from .tensors import DTYPES, NAMES, copy

# The piece's number, and nothing more if the piece is the tensor. Otherwise the tensor's dtype, shape and strides;
# its offset in the piece, or None if the piece has only its elements; and whether it is conjugated and negated.
Layout = tuple[Any, ...]

# The largest element, so that a piece's tensors stay aligned.
_ALIGNMENT = 16
# A lone view with wider gaps than this is not worth its receiver's memory, and arrives dense.
_MOST_BYTES_OF_GAPS, _MOST_TIMES_ITS_SIZE = 64 << 20, 16


def split(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[Layout]]:
    pieces: list[torch.Tensor] = []
    layouts: list[Layout] = [()] * len(tensors)
    for members, start, end in _overlapping(tensors):
        first, number = tensors[members[0]], len(pieces)
        if len(members) == 1 and first.stride() == _new_strides(first.shape):
            pieces.append(first)
            layouts[members[0]] = (number,)
        elif len(members) == 1 and (start == end or end - start > 2 * _unexpanded(first).nbytes):
            keeps_gaps = end - start <= max(_MOST_BYTES_OF_GAPS, _MOST_TIMES_ITS_SIZE * first.nbytes)
            pieces.append(_unexpanded(first) if keeps_gaps else first)
            layouts[members[0]] = _layout(number, first, None) if keeps_gaps else (number,)
        else:
            start -= start % _ALIGNMENT
            pieces.append(_on(first.untyped_storage(), torch.uint8, start, (end - start,), (1,)))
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
    tensor = _on(piece.untyped_storage(), DTYPES[dtype], offset, shape, strides)
    tensor = tensor.conj() if is_conj else tensor
    return torch._neg_view(tensor) if is_neg else tensor


def _layout(piece: int, tensor: torch.Tensor, offset: int | None) -> Layout:
    return piece, NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), offset, tensor.is_conj(), tensor.is_neg()


def _overlapping(tensors: list[torch.Tensor]) -> list[tuple[list[int], int, int]]:
    """Groups of tensors whose bytes run into each other's, each with its range in their storage."""
    groups: list[tuple[list[int], int, int]] = []
    extents = sorted((_extent_of(tensor), at) for at, tensor in enumerate(tensors))
    for _, of_one_storage in itertools.groupby(extents, lambda extent: extent[0][:2]):
        reached = 0
        for (*_, start, end), at in of_one_storage:
            if start < reached and start < end:
                members, start, _ = groups.pop()
                groups.append(([*members, at], start, max(end, reached)))
            else:
                groups.insert(len(groups) if start < end else 0, ([at], start, end))
            reached = max(reached, end if start < end else 0)
    return groups


def _extent_of(tensor: torch.Tensor) -> tuple[int, int, int, int]:
    """Its device, its storage's address, and where its bytes start and end there."""
    start, length = int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes
    if length and not tensor.is_contiguous():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        length = (last + 1) * tensor.itemsize
    return tensor.get_device(), tensor.data_ptr() - start, start, start + length


def _new_strides(shape: torch.Size) -> tuple[int, ...]:
    strides = itertools.accumulate(reversed(shape), lambda step, size: step * max(size, 1), initial=1)
    return tuple(strides)[-2::-1]


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _on(storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
