"""The arguments of a collective between islands: checked as a `Group` checks them, and made flat."""

from collections.abc import Sequence

import torch

from .._values.tensors import has_plain_memory, why_refused
from ._tensors import fill, flat_of, is_dense

Tensor = torch.Tensor


class Staging:
    """Gives flat views of one call's tensors. A strided one gets a dense copy."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def bytes(self, tensor: Tensor, *, is_written: bool = False) -> Tensor:
        return self._flat(tensor, is_written).view(torch.uint8)

    def numbers(self, tensor: Tensor, *, is_written: bool = False) -> Tensor:
        """A complex number becomes two real ones."""
        flat = self._flat(tensor, is_written)
        return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat

    def write_back(self) -> None:
        for tensor, flat in self._copies:
            fill(tensor, flat.view(torch.uint8))

    def _flat(self, tensor: Tensor, is_written: bool) -> Tensor:
        if not has_plain_memory(tensor):
            raise TypeError(why_refused(tensor))
        flat = flat_of(tensor)
        if is_written and not is_dense(tensor):
            self._copies.append((tensor, flat))
        return flat


def split(flat: Tensor, size: int) -> list[Tensor]:
    return list(flat.view(size, len(flat) // size).unbind())


def lengths_of(whole: Tensor, counts: list[int] | None, size: int) -> list[int]:
    """The bytes of each rank's part."""
    counts = [whole.numel() // size] * size if counts is None else counts
    if len(counts) != size or sum(counts) != whole.numel() or min(counts) < 0:
        raise ValueError(f"cannot split {whole.numel()} elements among {size} ranks as {counts}")
    return [count * whole.itemsize for count in counts]


def require_fit(whole: Tensor, part: Tensor, times: int, name: str = "output") -> None:
    if whole.dtype != part.dtype or whole.numel() != times * part.numel():
        raise ValueError(
            f"the {name} must have {times * part.numel()} of {part.dtype}, not {whole.numel()} of {whole.dtype}"
        )


def require_apart(ones: Sequence[Tensor | None], others: Sequence[Tensor | None], own_at: int | None = None) -> None:
    """With `own_at` each side is one tensor, and the first may lie that many bytes into the second."""
    # A strided tensor is copied, so it overlaps nothing.
    spans = [
        (part.data_ptr(), part.nbytes, side)
        for side, parts in enumerate((ones, others))
        for part in parts
        if part is not None and part.numel() and is_dense(part)
    ]
    if own_at is not None and len(spans) == 2 and spans[0][0] == spans[1][0] + own_at:
        return
    ends = [0, 0]
    for start, length, side in sorted(spans):
        if start < ends[1 - side]:
            raise ValueError("the input and the output overlap, other than by this rank's own part")
        ends[side] = max(ends[side], start + length)
