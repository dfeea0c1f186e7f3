"""Many leaves as one message: an 8-byte length, a JSON manifest, then each leaf at a multiple of 16.

The manifest is [node, entries]. An entry is a leaf's [kind, dtype, shape, nbytes]. A node is a leaf's index,
["=", scalar], ["list" or "tuple", nodes], or ["dict" or "ordered", pairs of nodes].
"""

import json
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._native import Error, Mismatch
from .kinds import CONVERTERS, empty
from .leaf import Leaf, describe

LENGTH_BYTES = 8
# A GPU copies fastest between addresses that are equally far from a multiple of this.
_ALIGNMENT = 16
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
Entry = tuple[int, str | None, tuple[int, ...], int]
# A container, a key, and a scalar or a leaf's index.
Assignment = tuple[Any, Any, Any]


def lay_out(head: Any, head_bytes: int, leaves: Sequence[Leaf]) -> tuple[list[Any], int]:
    """The message's parts, padding included, and its length."""
    parts, length = [head] if head_bytes else [], head_bytes
    for leaf in leaves:
        if padding := -length % _ALIGNMENT:
            parts.append(padding)
        parts.append(leaf.part)
        length += padding + leaf.nbytes
    return parts, length


def flatten(value: Any, gpu: int) -> tuple[bytes, list[Leaf]]:
    """The start of the message, and the leaves that follow it."""
    leaves: list[Leaf] = []

    def node_of(item: Any) -> Any:
        if convert := CONVERTERS[type(item)]:
            leaves.append(convert(item, gpu, False))
            return len(leaves) - 1
        if isinstance(item, Mapping):
            pairs = [[key_of(key), node_of(inner)] for key, inner in item.items()]
            return ["ordered" if isinstance(item, OrderedDict) else "dict", pairs]
        if isinstance(item, (list, tuple)):
            return ["list" if isinstance(item, list) else "tuple", [node_of(inner) for inner in item]]
        return ["=", item]

    def key_of(key: Any) -> Any:
        if isinstance(key, tuple):
            return ["tuple", [key_of(inner) for inner in key]]
        if key is None or isinstance(key, (str, int, float)):
            return ["=", key]
        raise TypeError(f"a key must be a string, a number or a tuple of them, not a {type(key).__name__}")

    root = node_of(value)
    text = _encode([root, [[leaf.kind, leaf.dtype, leaf.shape, leaf.nbytes] for leaf in leaves]]).encode()
    return len(text).to_bytes(LENGTH_BYTES, "little") + text, leaves


def build(node: Any, values: Sequence[Any]) -> Any:
    if isinstance(node, int):
        return values[node]
    form, inner = node
    if form == "=":
        return inner
    if form in ("dict", "ordered"):
        pairs = ((build(key, ()), build(item, values)) for key, item in inner)
        return dict(pairs) if form == "dict" else OrderedDict(pairs)
    items = [build(item, values) for item in inner]
    return items if form == "list" else tuple(items)


@dataclass
class Manifest:
    root: Any
    entries: list[Entry]
    head_bytes: int

    @classmethod
    def read(cls, peek: Callable[[int], bytes], most: int) -> "Manifest":
        """`peek` gives the start of the message, up to `most` bytes."""
        try:
            head_bytes = LENGTH_BYTES + int.from_bytes(peek(min(LENGTH_BYTES, most)), "little")
            if head_bytes > most:
                raise ValueError("it is longer than its message")
            root, entries = json.loads(peek(head_bytes)[LENGTH_BYTES:])
            return cls(root, [(kind, dtype, tuple(shape), size) for kind, dtype, shape, size in entries], head_bytes)
        except (ValueError, TypeError) as error:
            raise Error(f"the peer broke the protocol: a manifest that cannot be read: {error}") from error

    def offsets(self) -> list[int]:
        offsets, end = [], self.head_bytes
        for *_, nbytes in self.entries:
            offsets.append(end + -end % _ALIGNMENT)
            end = offsets[-1] + nbytes
        return offsets

    def match(self, target: Any, gpu: int) -> tuple[list[Leaf], list[Assignment], list[Assignment]]:
        """The target's leaves in the message's order, the scalars to assign, and the leaves that are new."""
        leaves: dict[int, Leaf] = {}
        scalars: list[Assignment] = []
        replaced: list[Assignment] = []

        def visit(node: Any, item: Any, path: str, parent: Any, key: Any) -> None:
            convert = CONVERTERS[type(item)]
            if isinstance(node, int):
                _, dtype, shape, nbytes = self.entries[node]
                if not convert:
                    raise mismatch(path, f"a {type(item).__name__}", describe(dtype, shape, nbytes))
                if _is_immutable(item) and isinstance(parent, (MutableMapping, list)):
                    leaves[node] = empty(*self.entries[node], gpu)
                    return replaced.append((parent, key, node))
                leaf = leaves[node] = convert(item, gpu, True)
                if leaf.nbytes != nbytes or (dtype and leaf.dtype and (leaf.dtype, leaf.shape) != (dtype, shape)):
                    raise mismatch(path, describe(leaf.dtype, leaf.shape, leaf.nbytes), describe(dtype, shape, nbytes))
                return
            form, inner = node
            if form in ("dict", "ordered") and isinstance(item, Mapping):
                children = {build(name, ()): child for name, child in inner}
                if children.keys() != item.keys():
                    ours, theirs = [k for k in item if k not in children], [k for k in children if k not in item]
                    raise mismatch(path, f"the keys {ours[:5]}", f"the keys {theirs[:5]} in their place")
            elif form in ("list", "tuple") and isinstance(item, (list, tuple)):
                children = dict(enumerate(inner))
                if len(inner) != len(item):
                    raise mismatch(path, f"{len(item)} items", f"{len(inner)}")
            elif form != "=" or convert or isinstance(item, (Mapping, list, tuple)):
                raise mismatch(path, f"a {type(item).__name__}", repr(inner) if form == "=" else f"a {form}")
            elif isinstance(parent, (MutableMapping, list)):
                return scalars.append((parent, key, inner))
            elif item != inner:
                raise mismatch(path, f"{item!r}, which cannot be replaced", repr(inner))
            else:
                return
            for name, child in children.items():
                visit(child, item[name], f"{path}[{name!r}]", item, name)

        def mismatch(path: str, expected: str, found: str) -> Mismatch:
            return Mismatch(f"at {path}: expected {expected}, but the message has {found}")

        visit(self.root, target, "target", None, None)
        return [leaves[index] for index in range(len(self.entries))], scalars, replaced


def _is_immutable(item: Any) -> bool:
    return isinstance(item, (bytes, getattr(sys.modules.get("numpy"), "generic", bytes)))
