"""Collectives in which warpring works inside each island, and every rank moves a share between them through Gloo.

Each rank has a *carrier* in every other island: with islands of one size, the rank in the same place. A rank's part
leaves or enters an island only through its carrier there. A reduce-scatter reduces each part at its carriers, who send
it on. An all-gather sends each part to its carriers, who pass it round. The other collectives are made of those two.
"""

from collections.abc import Callable, Sequence

import torch

from .. import Group
from ._gloo import Gloo, Message
from ._layout import Layout
from ._reductions import Reduction
from ._tensors import rounds_of

Tensor = torch.Tensor
# On bools, adding is an or and multiplying is an and. A NaN wins in `minimum` and `maximum`.
_FOLDS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum,
    "and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor,
}  # fmt: skip
# Parts that start at multiples of this many elements are as well aligned as their tensor.
_ALIGNMENT = 16


class GlooRoute:
    """Tensors are flat, and those that are only moved are bytes. `whole` is the `parts` as one tensor, or None."""

    def __init__(self, inner: Group, gloo: Gloo, layout: Layout) -> None:
        self._inner, self._gloo, self._layout = inner, gloo, layout
        island, outsiders = layout.island, _outside(layout.island, layout)
        # Column p has the ranks whose parts the island's rank p carries, and first that rank itself.
        self._rows = [island, *(outsiders[at : at + len(island)] for at in range(0, len(outsiders), len(island)))]
        self._carried = outsiders[inner.rank :: len(island)]
        # By island. In its own, a rank is its own carrier.
        self._carriers = [
            layout.rank if other == island else other[_outside(other, layout).index(layout.rank) % len(other)]
            for other in layout.islands
        ]

    def all_reduce(self, value: Tensor, reduction: Reduction, timeout: float) -> None:
        parts = self._deal(value)
        self.reduce_scatter(parts[self._layout.rank], parts, value, reduction, timeout)
        self._spread(parts, self._layout.islands, timeout)

    def reduce(self, value: Tensor, root: int, reduction: Reduction, timeout: float) -> None:
        rank = self._layout.rank
        for (chunk,) in rounds_of([value], 1):
            totals = self._deal(chunk if rank == root else torch.empty_like(chunk))
            self.reduce_scatter(totals[rank], self._deal(chunk), chunk, reduction, timeout)
            self._spread(totals, [island for island in self._layout.islands if root in island], timeout)

    def reduce_scatter(
        self, output: Tensor, parts: Sequence[Tensor], whole: Tensor | None, reduction: Reduction, timeout: float
    ) -> None:
        for target, *pieces in rounds_of([output, *parts], len(parts), reduction.dtype.itemsize):
            target.copy_(self._reduce_own(pieces, reduction, timeout))

    def broadcast(self, data: Tensor, root: int, timeout: float) -> None:
        layout, parts = self._layout, self._deal(data)
        if root in layout.island:
            self._inner.broadcast(data, layout.island.index(root), timeout=timeout)
            self._move([(rank, parts[rank]) for rank in self._carried], [], timeout)
        else:
            source = next(place for place, island in enumerate(layout.islands) if root in island)
            self._move([], [(self._carriers[source], parts[layout.rank])], timeout)
        self._spread(parts, [island for island in layout.islands if root not in island], timeout)

    def all_gather(self, parts: Sequence[Tensor], whole: Tensor | None, input: Tensor, timeout: float) -> None:
        parts[self._layout.rank].copy_(input)
        self._spread(parts, self._layout.islands, timeout)

    def exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], timeout: float) -> None:
        island, outsiders = self._layout.island, [rank for row in self._rows[1:] for rank in row]
        self._inner.all_to_all_parts([outputs[r] for r in island], [inputs[r] for r in island], timeout=timeout)
        self._move([(r, inputs[r]) for r in outsiders], [(r, outputs[r]) for r in outsiders], timeout)

    def _reduce_own(self, pieces: list[Tensor], reduction: Reduction, timeout: float) -> Tensor:
        """Gives the reduction of every rank's piece for this one."""
        partials = []
        for row in self._rows:
            inputs = [piece.to(reduction.dtype) for piece in self._in_row(pieces, row)]
            partials.append(partial := torch.empty_like(inputs[self._inner.rank]))
            self._inner.reduce_scatter_parts(partial, inputs, reduction.op, scale=reduction.scale, timeout=timeout)
        own, rank = partials[0], self._layout.rank
        terms = {carrier: own if carrier == rank else torch.empty_like(own) for carrier in self._carriers}
        coming = [(carrier, term) for carrier, term in terms.items() if carrier != rank]
        # A short last row may have nothing for this rank.
        self._move([*zip(self._carried, partials[1:], strict=False)], coming, timeout)
        total, *others = terms.values()
        total = total.float() if total.dtype in (torch.float16, torch.bfloat16) else total
        for other in others:
            _FOLDS[reduction.op](total, other, out=total)
        return reduction.finish(total)

    def _spread(self, parts: Sequence[Tensor], islands: list[list[int]], timeout: float) -> None:
        """Gives each rank's own part to all the ranks of `islands`."""
        layout, place = self._layout, self._inner.rank
        carriers = [
            carrier
            for carrier, island in zip(self._carriers, layout.islands, strict=True)
            if island in islands and island != layout.island
        ]
        is_wanted = layout.island in islands
        coming = [(rank, parts[rank]) for rank in self._carried if is_wanted]
        self._move([(carrier, parts[layout.rank]) for carrier in carriers], coming, timeout)
        for row in self._rows if is_wanted else ():
            outputs = self._in_row(parts, row)
            inputs = [outputs[place]] * len(outputs)
            outputs[place] = inputs[place] = outputs[place][:0]
            self._inner._exchange("all_gather", 0, outputs, inputs, timeout)

    def _move(self, going: list[Message], coming: list[Message], timeout: float) -> None:
        if self._inner.device != "cpu":
            # A spoiled tensor must not leave the island.
            self._inner.synchronize(timeout)
        going, coming = ([(rank, part.view(torch.uint8)) for rank, part in side] for side in (going, coming))
        self._gloo.move(going, coming, timeout)

    def _in_row(self, parts: Sequence[Tensor], row: list[int]) -> list[Tensor]:
        return [parts[rank] for rank in row] + [parts[0][:0]] * (self._inner.size - len(row))

    def _deal(self, value: Tensor) -> list[Tensor]:
        """A part for each rank. The last ones may be short or empty."""
        size = self._layout.size
        step = -(-len(value) // (size * _ALIGNMENT)) * _ALIGNMENT
        return [value[rank * step : (rank + 1) * step] for rank in range(size)]


def _outside(island: list[int], layout: Layout) -> list[int]:
    return [rank for other in layout.islands if other != island for rank in other]
