"""Any other array that has `__dlpack__`."""

from typing import Any

from .common import optional

_CUDA, _MANAGED = 2, 13
_VERSION = (1, 3)
# DLPack's name for the default stream.
_DEFAULT_STREAM = 1


def export(value: Any, gpu: int, stream: int) -> Any:
    """A capsule that is ready on `stream`, if the array is on `gpu`."""
    device, ordinal = value.__dlpack_device__()
    options = {"stream": stream or _DEFAULT_STREAM} if device in (_CUDA, _MANAGED) and ordinal == gpu else {}
    try:
        return value.__dlpack__(max_version=_VERSION, **options)
    except TypeError:
        # It is older than DLPack's versions.
        return value.__dlpack__(**options)


def adopt(value: Any, is_on_gpu: bool) -> Any:
    """The same memory as an array of a framework that can copy across strides."""
    failure = None
    for framework in filter(None, map(optional, ("torch", "cupy") if is_on_gpu else ("numpy", "torch"))):
        try:
            return framework.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            failure = error
    raise TypeError(f"a {type(value).__name__} with gaps needs NumPy, PyTorch or CuPy to copy it") from failure
