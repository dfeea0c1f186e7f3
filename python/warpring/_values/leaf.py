"""A leaf is one array or run of bytes, with what the receiver needs to make another like it."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# What a value was. They are part of the layout; a message from Rust, C or a kernel has kind 0.
PLAIN, TREE, NUMPY, TORCH, CUPY, JAX, BYTEARRAY, MEMORYVIEW, ARRAY, NUMPY_SCALAR = range(10)

# In the order of the Rust crate's `DType`, whose codes start at 1.
ITEM_BYTES = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1,
    "int8": 1, "int16": 2, "int32": 4, "int64": 8, "uint8": 1, "uint16": 2, "uint32": 4, "uint64": 8,
    "bool": 1, "complex64": 8, "complex128": 16,
}  # fmt: skip
DTYPES: tuple[str | None, ...] = (None, *ITEM_BYTES)
CODES = {name: code for code, name in enumerate(DTYPES)}
MOST_DIMS = 16


@dataclass(slots=True)
class Leaf:
    kind: int
    # None for plain bytes. A type without a code, such as a NumPy record, can only go in a manifest.
    dtype: str | None
    shape: tuple[int, ...]
    nbytes: int
    # Dense memory for the native call: a buffer, or (address, length, is_on_gpu).
    part: Any
    # What owns that memory.
    value: Any
    is_on_gpu: bool = False
    # Moves what was received into a target that is not dense.
    write_back: Callable[[], object] | None = None


def describe(dtype: str | None, shape: Sequence[int], nbytes: int) -> str:
    return f"{nbytes} bytes" if dtype is None else f"{dtype}{list(shape)}"


@functools.cache
def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def refuse_overlap(shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)):
        raise ValueError("cannot receive into an expanded array, whose elements share memory")
