"""Tensors as plain bytes, and in pieces."""

from collections.abc import Iterator, Sequence

import torch

# A message carries its dtype by name, so that ranks on different releases of PyTorch agree.
DTYPE_NAMES = {dtype: str(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# Between islands, a call copies only this much of a tensor at a time. Every rank must cut alike.
CHUNK_BYTES = 16 << 20


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def flat_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view if the tensor is dense, and otherwise a copy."""
    # As with the other backends, autograd does not see a write through `data`.
    dense = tensor.data.resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor of one element can have any stride, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return flat_of(tensor).view(torch.uint8)


def rounds_of(parts: Sequence[torch.Tensor], shares: int, itemsize: int = 1) -> Iterator[list[torch.Tensor]]:
    """The first piece of each flat part, then the second, and so on. There is always one round.

    `shares` pieces fill a chunk, even once their elements are widened to `itemsize`.
    """
    itemsize = max([itemsize, *(part.itemsize for part in parts)])
    step, longest = max(CHUNK_BYTES // shares // itemsize, 1), max(map(len, parts), default=0)
    if longest <= step:
        yield list(parts)
        return
    for start in range(0, longest, step):
        yield [part[start : start + step] for part in parts]


def fill(target: torch.Tensor, data: torch.Tensor) -> None:
    """`data` is as many bytes as `target` has, aligned for its dtype, on any device."""
    if target.numel():
        with torch.inference_mode():
            target.data.copy_(data.view(target.dtype).view(target.shape))
