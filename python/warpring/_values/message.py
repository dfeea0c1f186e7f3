"""Whole values into and out of a native end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._native import Getter, Mismatch, Putter, Receiver, Sender
from . import kinds, tree
from .kinds import CONVERTERS
from .leaf import CODES, DTYPES, ITEM_BYTES, MOST_DIMS, TREE, Leaf, describe
from .streams import Streams

if TYPE_CHECKING:
    from .._native import _Form

# So that a tree never passes for an array of the same length.
_TREE_CODE = CODES["uint8"]


def single_leaf(value: Any, gpu: int, is_target: bool) -> Leaf | None:
    """The value as a leaf, if a header can describe it."""
    convert = CONVERTERS[type(value)]
    leaf = convert(value, gpu, is_target) if convert else None
    return leaf if leaf and leaf.dtype in CODES and len(leaf.shape) <= MOST_DIMS else None


def form_of(leaf: Leaf, tag: int | None) -> _Form:
    return leaf.kind, CODES[leaf.dtype], leaf.shape, leaf.nbytes, tag


def entry_of(form: _Form) -> tree.Entry:
    kind, code, shape, nbytes, _ = form
    dtype = DTYPES[code]
    return kind, dtype, (nbytes // ITEM_BYTES.get(dtype or "", 1),) if shape is None else tuple(shape), nbytes


def send(end: Sender | Putter, value: Any, tag: int | None, streams: Streams, room: int, timeout: float | None) -> None:
    """`room` is the ring's size, which a manifest must fit: it is read before any slot is released."""
    if leaf := single_leaf(value, streams.gpu, False):
        return end.send(form_of(leaf, tag), [leaf.part], streams.claim((leaf,)), timeout)
    head, leaves = tree.flatten(value, streams.gpu)
    if len(head) > room:
        raise ValueError(f"this value's keys, shapes and scalars take {len(head)} bytes, and the ring holds {room}")
    parts, length = tree.lay_out(head, len(head), leaves)
    end.send((TREE, _TREE_CODE, None, length, tag), parts, streams.claim(leaves), timeout)


class Incoming:
    """A message that has begun to arrive. It stays in the ring until `fill` or `take`."""

    __slots__ = ("_end", "_form", "_streams", "_timeout", "manifest")

    def __init__(self, end: Receiver | Getter, form: _Form, streams: Streams, room: int, timeout: float | None) -> None:
        self._end, self._form, self._streams, self._timeout = end, form, streams, timeout
        if form[0] != TREE:
            self.manifest = tree.Manifest(0, [entry_of(form)], 0)
            return
        stream = streams.current()
        self.manifest = tree.Manifest.read(lambda count: end.peek_bytes(count, stream, timeout), min(form[3], room))

    def take(self) -> Any:
        gpu, entries = self._streams.gpu, self.manifest.entries
        leaves = [kinds.empty(*entry, gpu) for entry in entries]
        self._receive(leaves)
        values = [kinds.finished(entry[0], leaf) for entry, leaf in zip(entries, leaves, strict=True)]
        return tree.build(self.manifest.root, values)

    def fill(self, target: Any) -> None:
        if self._form[0] != TREE:
            raise Mismatch(
                f"expected a {type(target).__name__}, but the message is {describe(*entry_of(self._form)[1:])}"
            )
        leaves, scalars = self.manifest.match(target, self._streams.gpu)
        self._receive(leaves)
        for leaf in leaves:
            if leaf.write_back:
                leaf.write_back()
        for container, key, scalar in scalars:
            container[key] = scalar

    def _receive(self, leaves: Sequence[Leaf]) -> None:
        head_bytes, timeout = self.manifest.head_bytes, self._timeout
        if timeout is not None and self._streams.gpu >= 0:
            # The rest of the message may be in flight, and a timeout on the GPU is final.
            timeout = max(timeout, 1.0)
        parts, _ = tree.lay_out(head_bytes, head_bytes, leaves)
        self._end.recv(self._form, parts, self._streams.claim(leaves), timeout)
