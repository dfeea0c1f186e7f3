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


def require_in_place(address: int, memory: Any, framework: str) -> None:
    """A framework may copy memory that it finds on another GPU. Writes to that array would never reach the slot."""
    if address != memory.__cuda_array_interface__["data"][0]:
        raise RuntimeError(
            f"this {framework} copies memory that lies on another GPU, so it cannot work there in place; "
            f"upgrade {framework}, or use `send` and `recv`"
        )


@functools.cache
def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None
