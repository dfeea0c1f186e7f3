"""Chooses the framework: by a value's type on the way out, and by a message's kind on the way in."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .._native import Slot
from . import buffers, dlpack
from .leaf import ARRAY, CUPY, ITEM_BYTES, JAX, MEMORYVIEW, NUMPY, NUMPY_SCALAR, PLAIN, TORCH, Leaf, optional

Converter = Callable[[Any, int, bool], Leaf]


class _Converters(dict[type, Converter | None]):
    """By exact type. None is for what a tree holds: containers, numbers and strings."""

    def __missing__(self, cls: type) -> Converter | None:
        return self.setdefault(cls, _find_converter(cls))


def _find_converter(cls: type) -> Converter | None:
    def derives_from(module: str, *names: str) -> bool:
        return issubclass(cls, tuple(getattr(sys.modules.get(module), name, ()) for name in names))

    if derives_from("torch", "Tensor"):
        return tensors().leaf_of  # type: ignore[no-any-return]
    if derives_from("numpy", "ndarray", "generic"):
        return _arrays().leaf_of  # type: ignore[no-any-return]
    if derives_from("cupy", "ndarray"):
        return _arrays().cupy_leaf_of  # type: ignore[no-any-return]
    if issubclass(cls, (Mapping, list, tuple, str, int, float, type(None))):
        return None
    return _dlpack_leaf_of if hasattr(cls, "__dlpack__") else buffers.leaf_of


CONVERTERS = _Converters()


def tensors() -> Any:
    return optional("warpring._values.tensors")


def _arrays() -> Any:
    return optional("warpring._values.arrays")


def _dlpack_leaf_of(value: Any, gpu: int, is_target: bool) -> Leaf:
    if leaf := dlpack.leaf_of(value, gpu, is_target):
        return leaf
    adopted = dlpack.adopt(value)
    convert = CONVERTERS[type(adopted)]
    assert convert
    return convert(adopted, gpu, is_target)


def _numpy_dtype(name: str) -> Any:
    return _arrays() and _arrays().dtype_of(name)


def _has_torch(dtype: str, gpu: int) -> bool:
    return bool(tensors()) and dtype in tensors().DTYPES and (gpu < 0 or sys.modules["torch"].cuda.is_available())


@functools.cache
def _choose(kind: int, dtype: str, is_empty: bool, gpu: int) -> int:
    """The kind itself if this process has it, else the nearest that it has."""
    if kind == TORCH and _has_torch(dtype, -1):
        return TORCH
    # A memoryview cannot be cast to a shape with no elements.
    can_cast = dtype in buffers.FORMATS and not is_empty
    if (kind == MEMORYVIEW and can_cast) or (kind == ARRAY and dtype in buffers.FORMATS):
        return kind
    if gpu >= 0 and kind not in (NUMPY, NUMPY_SCALAR, ARRAY, MEMORYVIEW):
        if (on_gpu := _choose_on_gpu(kind, dtype, gpu)) is not None:
            return on_gpu
    if _numpy_dtype(dtype) is not None:
        return NUMPY
    if _has_torch(dtype, -1):
        return TORCH
    if can_cast:
        return MEMORYVIEW
    raise TypeError(f"nothing installed here holds {dtype}; `recv_into` a bytearray takes the message as bytes")


def _choose_on_gpu(kind: int, dtype: str, gpu: int) -> int | None:
    if kind != CUPY and _has_torch(dtype, gpu):
        return TORCH
    if optional("cupy") and _numpy_dtype(dtype) is not None:
        return CUPY
    return TORCH if _has_torch(dtype, gpu) else None


def empty(kind: int, dtype: str | None, shape: tuple[int, ...], nbytes: int, gpu: int) -> Leaf:
    """Room for a received leaf. `finished` makes the caller's value of it."""
    if dtype is None:
        return buffers.empty(kind, None, shape, nbytes)
    chosen = _choose(kind, dtype, 0 in shape, gpu)
    if chosen == TORCH:
        return tensors().empty(dtype, shape, gpu)  # type: ignore[no-any-return]
    if chosen == NUMPY:
        array = sys.modules["numpy"].empty(shape, _numpy_dtype(dtype))
        return Leaf(NUMPY, dtype, shape, array.nbytes, array, array)
    if chosen == CUPY:
        with optional("cupy").cuda.Device(gpu):
            return _arrays().cupy_leaf_of(optional("cupy").empty(shape, _numpy_dtype(dtype)), gpu, True)  # type: ignore[no-any-return]
    return buffers.empty(chosen, dtype, shape, nbytes)


def finished(kind: int, leaf: Leaf) -> Any:
    if kind == NUMPY_SCALAR and leaf.kind == NUMPY:
        return leaf.value[()]
    if kind == JAX and optional("jax"):
        jnp = optional("jax.numpy")
        return jnp.from_dlpack(leaf.value) if leaf.is_on_gpu else jnp.asarray(leaf.value)
    return leaf.value


def deliver(target: Leaf) -> None:
    """Completes a receive into the caller's own value."""
    if target.write_back:
        target.write_back()
    elif target.kind == TORCH:
        tensors().mark_overwritten(target.value)


class _GpuBytes:
    def __init__(self, slot: Slot, offset: int, nbytes: int) -> None:
        self._slot = slot
        data = (slot.address + offset, False)
        self.__cuda_array_interface__ = {"version": 2, "shape": (nbytes,), "typestr": "|u1", "data": data}


def view(slot: Slot, offset: int, kind: int, dtype: str | None, shape: tuple[int, ...], nbytes: int, gpu: int) -> Any:
    """Part of a slot, in place. On a GPU end it is a GPU array, whatever was sent."""
    if not 0 <= offset <= offset + nbytes <= slot.nbytes:
        raise ValueError("the array lies outside its slot")
    if gpu >= 0:
        return _view_on_gpu(_GpuBytes(slot, offset, nbytes), kind, dtype or "uint8", shape if dtype else (nbytes,), gpu)
    memory = memoryview(slot)[offset : offset + nbytes]
    if dtype is None:
        return memory
    chosen = _choose(PLAIN if kind == ARRAY and 0 in shape else kind, dtype, 0 in shape, gpu)
    if chosen == TORCH:
        return tensors().view(memory, dtype, shape, gpu)
    if chosen == NUMPY:
        return sys.modules["numpy"].ndarray(shape, _numpy_dtype(dtype), memory)
    return buffers.cast(memory, dtype, shape)


def _view_on_gpu(memory: _GpuBytes, kind: int, dtype: str, shape: tuple[int, ...], gpu: int) -> Any:
    chosen = _choose_on_gpu(kind, dtype, gpu)
    if chosen is None:
        raise TypeError(f"working in place on a GPU needs PyTorch or CuPy, and a type that they have, not {dtype}")
    if chosen == TORCH:
        return tensors().view(memory, dtype, shape, gpu)
    with optional("cupy").cuda.Device(gpu):
        return optional("cupy").asarray(memory).view(_numpy_dtype(dtype)).reshape(shape)


def parse_dtype(dtype: Any, gpu: int) -> tuple[int, str]:
    """The kind and the name of a type that a caller gives: PyTorch's, NumPy's, or a name."""
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        return TORCH, tensors().NAMES[dtype]
    if isinstance(dtype, str) and dtype in ITEM_BYTES:
        return PLAIN, dtype
    if not _arrays():
        raise TypeError(f"{dtype!r} is not one of {', '.join(ITEM_BYTES)}")
    return NUMPY if gpu < 0 else PLAIN, _arrays().name_of(sys.modules["numpy"].dtype(dtype))
