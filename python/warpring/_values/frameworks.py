"""Chooses the framework: by a value's type on the way out, and by a message's kind on the way in."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .._native import DTYPES, Shard, Slot
from . import buffers, classes
from .common import Shape, optional


def classify(cls: type) -> str:
    """The native module asks once for each type."""

    def derives_from(*names: str) -> bool:
        return issubclass(cls, _named(*names))

    if cls is Shard or derives_from("torch.distributed.tensor.DTensor"):
        return "shard"
    if derives_from("torch.Tensor"):
        return "refused" if tensors().is_wrapper(cls) else "torch"
    if derives_from("numpy.ma.MaskedArray", "jax.core.Tracer"):
        return "refused"
    if derives_from("numpy.ndarray", "numpy.generic"):
        return "numpy" if derives_from("numpy.ndarray") else "numpy scalar"
    if derives_from("torch.dtype", "torch.device"):
        return "constant"
    if derives_from("cupy.ndarray"):
        return "cupy"
    for base, name in (Mapping, "mapping"), (list, "list"), (tuple, "tuple"), (str | int | float | None, "scalar"):
        if issubclass(cls, base):
            return name
    if hasattr(cls, "__dlpack__"):
        return "jax" if cls.__module__.startswith("jax") else "dlpack"
    return "buffer"


def _named(*names: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in (it.rpartition(".") for it in names))
    return tuple(cls for cls in found if cls)


def is_derived(cls: type) -> bool:
    """Whether it is a subclass that does not travel, and that may add to its base."""
    bases = (list, *_named("torch.Tensor", "numpy.ndarray"))
    harmless = _named("torch.nn.Parameter", "torch.nn.Buffer", "numpy.memmap")
    is_subclass = issubclass(cls, bases) and cls not in bases and not issubclass(cls, harmless)
    return is_subclass and classify(cls) in ("list", "torch", "numpy")


def check_derived(value: Any) -> None:
    name = type(value).__name__
    if isinstance(value, _named("numpy.ndarray")):
        raise TypeError(f"a {name} would arrive as a plain array; send `numpy.asarray` of it")
    if attributes := classes.attributes_of(value):
        plain = "`list` of it" if isinstance(value, list) else "`as_subclass(torch.Tensor)` of it"
        raise TypeError(f"a {name} would lose its attribute `{next(iter(attributes))}`; send {plain}, or use a `Queue`")


def why_refused(value: Any) -> str:
    if isinstance(value, _named("torch.Tensor")):
        return str(tensors().why_refused(value))
    if isinstance(value, Shard):
        return "only a ring takes a Shard; give this call its `array`"
    if isinstance(value, _named("numpy.ma.MaskedArray")):
        return "a masked array would lose its mask; send its data and its mask"
    if isinstance(value, _named("jax.core.Tracer")):
        return (
            "a JAX tracer has no values yet; make this call outside `jit`, `grad` and `vmap`, "
            "or from inside them through `jax.experimental.io_callback`"
        )
    return (
        f"a {type(value).__name__} cannot go through a ring. It takes bytes, arrays, tensors, numbers and "
        "strings, and dicts, lists and tuples of them; a `Queue` takes anything picklable"
    )


def torch_uses_cuda() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def cupy_stream(gpu: int) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy and cupy.cuda.get_current_stream(gpu)


def tensors() -> Any:
    return optional("warpring._values.tensors")


def _arrays() -> Any:
    return optional("warpring._values.arrays")


def _numpy_dtype(name: str) -> Any:
    return _arrays() and _arrays().dtype_of(name)


def _has_torch(dtype: str, gpu: int) -> bool:
    return bool(tensors()) and dtype in tensors().DTYPES and (gpu < 0 or sys.modules["torch"].cuda.is_available())


@functools.cache
def _choose(kind: str, dtype: str, is_empty: bool, gpu: int) -> str:
    """The kind itself if this process has it, else the nearest that it has."""
    if kind == "torch" and _has_torch(dtype, -1):
        return "torch"
    # A memoryview cannot be cast to a shape with no elements.
    can_cast = dtype in buffers.FORMATS and not is_empty
    if (kind == "memoryview" and can_cast) or (kind == "array" and dtype in buffers.FORMATS):
        return kind
    if gpu >= 0 and kind not in ("numpy", "numpy scalar", "array", "memoryview"):
        if (on_gpu := _choose_on_gpu(kind, dtype, gpu)) is not None:
            return on_gpu
    if _numpy_dtype(dtype) is not None:
        return "numpy"
    if _has_torch(dtype, -1):
        return "torch"
    if can_cast:
        return "memoryview"
    raise TypeError(f"nothing installed here holds {dtype}; `recv_into` a bytearray takes the message as bytes")


def _choose_on_gpu(kind: str, dtype: str, gpu: int) -> str | None:
    if kind != "cupy" and _has_torch(dtype, gpu):
        return "torch"
    if optional("cupy") and _numpy_dtype(dtype) is not None:
        return "cupy"
    return "torch" if _has_torch(dtype, gpu) else None


def maker(kind: str, dtype: str | None, is_empty: bool, gpu: int) -> Callable[[Shape], Any]:
    """What makes room for a received leaf, given its shape."""
    chosen = kind if dtype is None else _choose(kind, dtype, is_empty, gpu)
    if dtype and chosen == "torch":
        return tensors().maker(dtype, gpu)  # type: ignore[no-any-return]
    if dtype and chosen == "numpy":
        return functools.partial(sys.modules["numpy"].empty, dtype=_numpy_dtype(dtype))
    if dtype and chosen == "cupy":
        return functools.partial(_empty_in_cupy, _numpy_dtype(dtype), gpu)
    return buffers.maker(chosen, dtype)


def _empty_in_cupy(dtype: Any, gpu: int, shape: Shape) -> Any:
    with optional("cupy").cuda.Device(gpu):
        return optional("cupy").empty(shape, dtype)


def finished(kind: str, value: Any) -> Any:
    """An immutable value, from the array that has received it."""
    is_numpy = isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
    if kind == "numpy scalar":
        return value[()] if is_numpy else value
    if not optional("jax"):
        return value
    jnp = optional("jax.numpy")
    return jnp.asarray(value) if is_numpy or not hasattr(value, "__dlpack__") else jnp.from_dlpack(value)


class _GpuBytes:
    def __init__(self, slot: Slot, offset: int, nbytes: int) -> None:
        self._slot = slot
        data = (slot.address + offset, False)
        self.__cuda_array_interface__: dict[str, Any] = {
            "version": 2,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": data,
        }


def view(slot: Slot, offset: int, kind: str, dtype: str | None, shape: Shape, nbytes: int, gpu: int) -> Any:
    """Part of a slot, in place. On a GPU end it is a GPU array, whatever was sent."""
    if not 0 <= offset <= offset + nbytes <= slot.nbytes:
        raise ValueError("the array lies outside its slot")
    if gpu >= 0:
        return _view_on_gpu(_GpuBytes(slot, offset, nbytes), kind, dtype or "uint8", shape if dtype else (nbytes,), gpu)
    memory = memoryview(slot)[offset : offset + nbytes]
    if dtype is None:
        return memory
    chosen = _choose("plain" if kind == "array" and 0 in shape else kind, dtype, 0 in shape, gpu)
    if chosen == "torch":
        return tensors().view(memory, dtype, shape, gpu)
    if chosen == "numpy":
        return sys.modules["numpy"].ndarray(shape, _numpy_dtype(dtype), memory)
    return buffers.cast(memory, dtype, shape)


def _view_on_gpu(memory: _GpuBytes, kind: str, dtype: str, shape: Shape, gpu: int) -> Any:
    chosen = _choose_on_gpu(kind, dtype, gpu)
    if chosen is None:
        raise TypeError(f"working in place on a GPU needs PyTorch or CuPy, and a type that they have, not {dtype}")
    if chosen == "torch":
        return tensors().view(memory, dtype, shape, gpu)
    # `cupy.asarray` would copy a slot that lies on another GPU.
    cupy, interface = optional("cupy"), memory.__cuda_array_interface__
    unowned = cupy.cuda.UnownedMemory(interface["data"][0], interface["shape"][0], memory, device_id=gpu)
    with cupy.cuda.Device(gpu):
        return cupy.ndarray(shape, _numpy_dtype(dtype), cupy.cuda.MemoryPointer(unowned, 0))


def parse_dtype(dtype: Any, gpu: int) -> tuple[str, str]:
    """The kind and the name of a type that a caller gives: PyTorch's, NumPy's, CuPy's, or a name."""
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        return "torch", tensors().NAMES[dtype]
    if isinstance(dtype, str) and dtype in DTYPES:
        return "plain", dtype
    if not _arrays():
        raise TypeError(f"{dtype!r} is not one of {', '.join(DTYPES)}")
    # CuPy's types are NumPy's own objects.
    on_gpu = "cupy" if sys.modules.get("cupy") and not isinstance(dtype, str) else "plain"
    return "numpy" if gpu < 0 else on_gpu, _arrays().name_of(sys.modules["numpy"].dtype(dtype))
