"""PyTorch tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import captures  # noqa: F401
from .common import Description, Shape, is_forked

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CPU = torch.device("cpu")
# PyTorch copies fewer elements than this on the calling thread alone.
_GRAIN = 32768
mark_overwritten = torch._C._increment_version
current_stream_object = torch.cuda.current_stream


@functools.cache
def device_of(gpu: int) -> torch.device:
    return _CPU if gpu < 0 else torch.device("cuda", gpu)


def is_wrapper(cls: type[torch.Tensor]) -> bool:
    """Such as DTensor, whose own memory is not its value."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """False for sparse, nested, quantized and meta tensors, and for wrappers."""
    return (
        (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or is_wrapper(type(tensor)))
    )


def why_refused(tensor: torch.Tensor) -> str:
    return (
        f"only dense CPU and CUDA tensors go through a ring, and this is a {type(tensor).__name__} of "
        f"{tensor.dtype} on {tensor.device} with layout {tensor.layout}"
    )


def describe(tensor: torch.Tensor) -> Description:
    """For the tensors that DLPack does not describe."""
    if not has_plain_memory(tensor):
        raise TypeError(why_refused(tensor))
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("the tensor has elements but no memory; its storage may have been resized to nothing")
    strides = None if tensor.is_contiguous() else tensor.stride()
    return tensor.data_ptr(), tensor.get_device(), NAMES[tensor.dtype], tensor.shape, tensor.nbytes, strides, False


def knows(dtype: str) -> bool:
    return dtype in DTYPES


def copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """OpenMP's threads do not survive a fork, and a parallel copy in the child would wait for them for ever."""
    if target.numel() < _GRAIN or not is_forked() or torch.get_num_threads() == 1:
        return target.copy_(source)
    dim = next(dim for dim, size in enumerate(target.shape) if size > 1)
    step = max((_GRAIN - 1) * target.shape[dim] // target.numel(), 1)
    for pieces in zip(target.split(step, dim), source.split(step, dim), strict=True):  # type: ignore[no-untyped-call]
        copy(*pieces)
    return target


def stand_in(tensor: torch.Tensor, gpu: int, is_read: bool, dtype: str | None) -> torch.Tensor:
    """A dense tensor like it, in memory that an end on `gpu` reaches."""
    if tensor.is_cuda and tensor.get_device() != gpu:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    device = device_of(gpu if tensor.is_cuda else -1)
    dense = torch.empty(tensor.shape, dtype=DTYPES[dtype] if dtype else tensor.dtype, device=device)
    return copy(dense, tensor.detach()) if is_read else dense


def write_back(target: torch.Tensor, dense: torch.Tensor) -> None:
    """Autograd sees this no more than it sees a write to a dense tensor."""
    with torch.inference_mode(target.is_inference()):
        copy(target.data, dense)


@functools.cache
def maker(dtype: str, gpu: int) -> Callable[[Shape], torch.Tensor]:
    # PyTorch parses a shape fastest if it is named, and has no dtype or device beside it.
    make = torch.empty(0, dtype=DTYPES[dtype], device=device_of(gpu)).new_empty
    return lambda shape: make(size=shape)


def new(dtype: str, gpu: int, shape: Shape) -> torch.Tensor:
    return maker(dtype, gpu)(shape)


def view(memory: Any, dtype: str, shape: Shape, gpu: int) -> torch.Tensor:
    """`memory` is a buffer, or has `__cuda_array_interface__`. The tensor keeps it alive."""
    if 0 in shape:
        return torch.empty(shape, dtype=DTYPES[dtype], device=device_of(gpu))
    flat = torch.frombuffer(memory, dtype=torch.uint8) if gpu < 0 else torch.as_tensor(memory, device=device_of(gpu))
    # Writes to a copy would never reach the slot.
    if gpu >= 0 and flat.data_ptr() != memory.__cuda_array_interface__["data"][0]:
        raise RuntimeError(
            "this PyTorch copies memory that lies on another GPU, so it cannot work there in place; "
            "upgrade PyTorch, or use `send` and `recv`"
        )
    return flat.view(DTYPES[dtype]).view(shape)


def _public_current_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


# The private call is some twenty times faster.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)
