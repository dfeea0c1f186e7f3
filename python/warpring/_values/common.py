import functools
import importlib
import os
from typing import Any

Shape = tuple[int, ...]
# The address, the GPU or -1, the type's name, the shape, the length, the strides unless dense, and whether read-only.
Description = tuple[int, int, str, Shape, int, Shape | None, bool]

_IMPORTED_BY = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTED_BY


@functools.cache
def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None
