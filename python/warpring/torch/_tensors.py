"""Tensors as plain bytes."""

import torch

# A message carries its dtype by name, so that ranks on different releases of PyTorch agree.
DTYPE_NAMES = {dtype: str(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view if the tensor is dense, and otherwise a copy."""
    # As with the other backends, autograd does not see a write through `data`.
    dense = tensor.data.resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor of one element can have any stride, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def fill(target: torch.Tensor, data: torch.Tensor) -> None:
    """`data` is as many bytes as `target` has, aligned for its dtype, on any device."""
    if target.numel():
        with torch.inference_mode():
            target.data.copy_(data.view(target.dtype).view(target.shape))
