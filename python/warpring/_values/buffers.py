"""Bytes, and anything else with the buffer protocol."""

import array
import functools
from typing import Any

from .._native import blank_bytes, overwrite
from .leaf import ARRAY, BYTEARRAY, MEMORYVIEW, PLAIN, Leaf

FORMATS = {
    "float64": "d", "float32": "f", "int8": "b", "int16": "h", "int32": "i", "int64": "q",
    "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q", "bool": "?",
}  # fmt: skip
_FAMILIES = {**dict.fromkeys("bhilqn", "int"), **dict.fromkeys("BHILQN", "uint"), **dict.fromkeys("efd", "float")}
_KINDS: dict[type, int] = {bytes: PLAIN, bytearray: BYTEARRAY, array.array: ARRAY}


def _dtype_of(view: memoryview) -> str | None:
    code = view.format.lstrip("@=<")
    if code in _FAMILIES:
        return f"{_FAMILIES[code]}{8 * view.itemsize}"
    return "bool" if code == "?" else None


def leaf_of(value: Any, gpu: int, is_target: bool) -> Leaf:
    try:
        view = memoryview(value)
    except TypeError:
        raise TypeError(
            f"a {type(value).__name__} cannot go through a ring. It takes bytes, arrays, tensors, numbers and "
            "strings, and dicts, lists and tuples of them; a `Queue` takes anything picklable"
        ) from None
    if is_target and view.readonly:
        raise ValueError(f"cannot receive into a read-only {type(value).__name__}")
    kind, shape = _KINDS.get(type(value), MEMORYVIEW), view.shape or ()
    dtype = None if kind != ARRAY and view.format == "B" and view.ndim == 1 else _dtype_of(view)
    dense = view if view.c_contiguous else bytearray(view)
    write_back = functools.partial(overwrite, view, dense) if is_target and dense is not view else None
    return Leaf(kind, dtype, shape, view.nbytes, dense, dense, False, write_back)


def cast(memory: Any, dtype: str, shape: tuple[int, ...]) -> memoryview:
    return memoryview(memory).cast(FORMATS[dtype], shape)  # type: ignore[call-overload, no-any-return]


def empty(kind: int, dtype: str | None, shape: tuple[int, ...], nbytes: int) -> Leaf:
    """With a dtype, it is one in `FORMATS`."""
    value: Any
    if kind == ARRAY and dtype:
        value = array.array(FORMATS[dtype], bytes(nbytes))
    elif dtype:
        value = cast(bytearray(nbytes), dtype, shape)
    elif kind in (BYTEARRAY, MEMORYVIEW):
        value = bytearray(nbytes) if kind == BYTEARRAY else memoryview(bytearray(nbytes))
    else:
        value, address = blank_bytes(nbytes)
        return Leaf(kind, None, shape, nbytes, (address, nbytes, False), value)
    return Leaf(kind, dtype, shape, nbytes, value, value)
