"""Whole values into and out of a native end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._native import Getter, Mismatch, Place, Receiver, Sender
from . import kinds, tree
from .kinds import CONVERTERS
from .leaf import CODES, DTYPES, ITEM_BYTES, MOST_DIMS, TORCH, TREE, Leaf, describe
from .repeat import LastCall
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


def send(
    end: Sender | Place,
    value: Any,
    tag: int | None,
    streams: Streams,
    room: int,
    timeout: float | None,
    last_call: LastCall | None = None,
) -> None:
    """`room` is the ring's size, which a manifest must fit: it is read before any slot is released."""
    if leaf := single_leaf(value, streams.gpu, False):
        form, stream = form_of(leaf, tag), streams.claim((leaf,))
        if last_call:
            last_call.keep(value, leaf, form, stream)
        return end.send(form, [leaf.part], stream, timeout)
    head, leaves = tree.flatten(value, streams.gpu)
    if len(head) > room:
        raise ValueError(f"this value's keys, shapes and scalars take {len(head)} bytes, and the ring holds {room}")
    parts, length = tree.lay_out(head, len(head), leaves)
    end.send((TREE, _TREE_CODE, None, length, tag), parts, streams.claim(leaves), timeout)


def read_manifest(end: Receiver | Getter, form: _Form, stream: int, room: int, timeout: float | None) -> tree.Manifest:
    """Of the message that `form` describes, which stays in the ring."""
    if form[0] != TREE:
        return tree.Manifest(0, [entry_of(form)], 0)
    return tree.Manifest.read(lambda count: end.peek_bytes(count, stream, timeout), min(form[3], room))


def take_leaf(end: Receiver | Getter, form: _Form, streams: Streams, timeout: float | None) -> Any:
    kind, dtype, shape, nbytes = entry_of(form)
    leaf = kinds.empty(kind, dtype, shape, nbytes, streams.gpu)
    if streams.gpu < 0:
        end.recv(form, [leaf.part], 0, timeout)
    else:
        fill_leaves(end, form, 0, [leaf], streams, timeout)
    return leaf.value if kind == TORCH else kinds.finished(kind, leaf)


def take_tree(
    end: Receiver | Getter, form: _Form, manifest: tree.Manifest, streams: Streams, timeout: float | None
) -> Any:
    leaves = [kinds.empty(*entry, streams.gpu) for entry in manifest.entries]
    fill_leaves(end, form, manifest.head_bytes, leaves, streams, timeout)
    values = [kinds.finished(entry[0], leaf) for entry, leaf in zip(manifest.entries, leaves, strict=True)]
    return tree.build(manifest.root, values)


def fill_tree(
    end: Receiver, form: _Form, manifest: tree.Manifest, target: Any, streams: Streams, timeout: float | None
) -> None:
    if form[0] != TREE:
        raise Mismatch(f"expected a {type(target).__name__}, but the message is {describe(*entry_of(form)[1:])}")
    leaves, scalars, replaced = manifest.match(target, streams.gpu)
    fill_leaves(end, form, manifest.head_bytes, leaves, streams, timeout)
    for leaf in leaves:
        kinds.deliver(leaf)
    for container, key, scalar in scalars:
        container[key] = scalar
    for container, key, index in replaced:
        container[key] = kinds.finished(manifest.entries[index][0], leaves[index])


def fill_leaves(
    end: Receiver | Getter, form: _Form, skip: int, leaves: Sequence[Leaf], streams: Streams, timeout: float | None
) -> None:
    end.recv(form, tree.lay_out(skip, skip, leaves)[0], streams.claim(leaves), timeout)
