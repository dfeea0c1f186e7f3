"""PyTorch tensors."""

import functools
from typing import Any

import torch

from .leaf import CODES, MOST_DIMS, TORCH, Leaf, refuse_overlap

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CODES = {dtype: CODES.get(name) for dtype, name in NAMES.items()}
_CPU = torch.device("cpu")
# So that autograd refuses a saved tensor that a receive has changed.
mark_overwritten = torch.autograd.graph.increment_version


@functools.cache
def device_of(gpu: int) -> torch.device:
    return _CPU if gpu < 0 else torch.device("cuda", gpu)


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """False for sparse, nested, quantized and meta tensors, and for wrappers such as DTensor."""
    return (
        (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def leaf_of(tensor: torch.Tensor, gpu: int, is_target: bool) -> Leaf:
    if not has_plain_memory(tensor):
        raise TypeError(
            f"only dense CPU and CUDA tensors go through a ring, and this is a {type(tensor).__name__} of "
            f"{tensor.dtype} on {tensor.device} with layout {tensor.layout}"
        )
    place, dense, write_back = tensor.get_device(), tensor, None
    is_reachable = place == gpu or place < 0
    if not (is_reachable and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        place, tensor = place if is_reachable else gpu, tensor.detach()
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=device_of(place))
        if is_target:
            refuse_overlap(tensor.shape, tensor.stride())
            write_back = functools.partial(_write_back, tensor, dense)
        else:
            dense.copy_(tensor)
    nbytes, is_on_gpu = dense.nbytes, place >= 0
    part = (dense.data_ptr(), nbytes, is_on_gpu)
    return Leaf(TORCH, NAMES[dense.dtype], dense.shape, nbytes, part, dense, is_on_gpu, write_back)


def bare_code(tensor: torch.Tensor) -> int | None:
    """The dtype's code, if this tensor, of no subclass, lies in host memory just as it reads."""
    is_strided = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    if is_strided and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return _CODES.get(tensor.dtype)
    return None


def bare_message(tensor: torch.Tensor) -> tuple[Any, list[Any]] | None:
    """A queue's short way, for a CPU tensor whose dtype, shape and memory are all there is to it."""
    code = bare_code(tensor)
    if not code or len(shape := tensor.shape) > MOST_DIMS or tensor.requires_grad or vars(tensor):
        return None
    nbytes = tensor.nbytes
    return (TORCH, code, shape, nbytes, None), [(tensor.data_ptr(), nbytes, False)]


def _write_back(target: torch.Tensor, dense: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()):
        target.copy_(dense)


@functools.cache
def _prototype(dtype: str, gpu: int) -> torch.Tensor:
    return torch.empty(0, dtype=DTYPES[dtype], device=device_of(gpu))


def empty(dtype: str, shape: tuple[int, ...], gpu: int) -> Leaf:
    # PyTorch parses a lone shape faster than one beside a dtype and a device.
    tensor = _prototype(dtype, gpu).new_empty(shape)
    nbytes = tensor.nbytes
    return Leaf(TORCH, dtype, shape, nbytes, (tensor.data_ptr(), nbytes, gpu >= 0), tensor, gpu >= 0)


def view(memory: object, dtype: str, shape: tuple[int, ...], gpu: int) -> torch.Tensor:
    """`memory` is a buffer, or has `__cuda_array_interface__`. The tensor keeps it alive."""
    if 0 in shape:
        return torch.empty(shape, dtype=DTYPES[dtype], device=device_of(gpu))
    flat = torch.frombuffer(memory, dtype=torch.uint8) if gpu < 0 else torch.as_tensor(memory, device=device_of(gpu))
    return flat.view(DTYPES[dtype]).view(shape)


def _public_current_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


# The private call is some twenty times faster.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)
