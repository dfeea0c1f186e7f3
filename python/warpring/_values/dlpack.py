"""Any other array that has `__dlpack__`."""

import math
from typing import Any

from .._native import describe_dlpack
from .leaf import ITEM_BYTES, JAX, PLAIN, Leaf, optional
from .streams import current_stream

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_WHOLE_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
# DLPack's name for the default stream.
_DEFAULT_STREAM = 1


def leaf_of(value: Any, gpu: int, is_target: bool) -> Leaf | None:
    """None if the array is not dense."""
    name = type(value).__name__
    kind = JAX if type(value).__module__.startswith("jax") else PLAIN
    if is_target and kind == JAX:
        raise ValueError("cannot receive into a JAX array, which is immutable")
    device, ordinal = value.__dlpack_device__()
    is_on_gpu = device in (_CUDA, _MANAGED)
    if is_on_gpu and ordinal != gpu:
        raise ValueError(f"the {name} is on cuda:{ordinal}; give its end that device")
    if not is_on_gpu and device not in (_CPU, _PINNED):
        raise TypeError(f"the {name} is in neither host nor CUDA memory (DLPack device type {int(device)})")
    capsule = value.__dlpack__(stream=current_stream(gpu) or _DEFAULT_STREAM) if is_on_gpu else value.__dlpack__()
    address, (code, bits, lanes), shape, strides = describe_dlpack(capsule)
    dtype = _WHOLE_NAMES.get(code, f"{_FAMILIES.get(code)}{bits}")
    if dtype not in ITEM_BYTES or lanes != 1:
        raise TypeError(f"the {name} has an unknown element type (DLPack code {code}, {bits} bits, {lanes} lanes)")
    dense = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    if strides and any(size > 1 and ours != theirs for size, ours, theirs in zip(shape, dense, strides, strict=True)):
        return None
    nbytes = math.prod(shape) * ITEM_BYTES[dtype]
    return Leaf(kind, dtype, tuple(shape), nbytes, (address, nbytes, is_on_gpu), capsule, is_on_gpu)


def adopt(value: Any) -> Any:
    """The same memory as an array of a framework that can copy across strides."""
    is_on_gpu = value.__dlpack_device__()[0] in (_CUDA, _MANAGED)
    failure = None
    for framework in filter(None, map(optional, ("torch", "cupy") if is_on_gpu else ("numpy", "torch"))):
        try:
            return framework.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            failure = error
    raise TypeError(f"a {type(value).__name__} with gaps needs NumPy, PyTorch or CuPy to copy it") from failure
