"""Bytes, and anything else with the buffer protocol."""

import array
import math
import struct
from collections.abc import Callable
from typing import Any

from .common import Shape

ARRAY = array.array
FORMATS = {
    "float64": "d", "float32": "f", "int8": "b", "int16": "h", "int32": "i", "int64": "q",
    "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q", "bool": "?",
}  # fmt: skip


def stand_in(value: Any) -> bytearray:
    return bytearray(memoryview(value))


def cast(memory: Any, dtype: str, shape: Shape) -> memoryview:
    return memoryview(memory).cast(FORMATS[dtype], shape)  # type: ignore[call-overload, no-any-return]


def maker(kind: str, dtype: str | None) -> Callable[[Shape], Any]:
    """With a dtype, it is one in `FORMATS`."""
    if dtype is None:
        return (lambda shape: bytearray(*shape)) if kind == "bytearray" else lambda shape: memoryview(bytearray(*shape))
    item_bytes = struct.calcsize(FORMATS[dtype])
    if kind == "array":
        return lambda shape: array.array(FORMATS[dtype], bytes(math.prod(shape) * item_bytes))
    return lambda shape: cast(bytearray(math.prod(shape) * item_bytes), dtype, shape)
