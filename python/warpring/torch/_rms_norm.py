"""`all_reduce_rms_norm`: the function, its PyTorch operator, and its plain form for where nothing is fused."""

import math

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed.distributed_c10d import GroupName, _get_default_group

from ._process_group import ProcessGroup
from ._tracing import is_traced

Tensor = torch.Tensor
_NAME = "all_reduce_rms_norm"
_FUSED_DTYPES = frozenset({torch.bfloat16, torch.float16, torch.float32})
# The operator's name for the default group, which it looks up each time that it runs.
_DEFAULT_GROUP = ""


def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup | None = None
) -> Tensor:
    """Adds the sum of every rank's `x` to `residual` in place, and returns the RMSNorm of each row of that.

    `x` and `residual` have one shape, and `weight` is as long as its last dimension. `x` is left as it was.
    """
    if torch.is_grad_enabled() and (x.requires_grad or residual.requires_grad or weight.requires_grad):
        raise RuntimeError(f"{_NAME} has no backward; call it under torch.no_grad() or torch.inference_mode()")
    if is_traced(x, residual, weight):
        name = _DEFAULT_GROUP if group is None else group.group_name
        output: Tensor = torch.ops.warpring.all_reduce_rms_norm.default(x, residual, weight, eps, name)
        return output
    return _run(x, residual, weight, eps, group)


def _run(x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        group = _get_default_group()
    # The fused call checks its own arguments, but it would copy a tensor from another device.
    can_fuse = x.dtype in _FUSED_DTYPES and x.device == residual.device == weight.device
    if can_fuse and type(group) is ProcessGroup and len(group._layout.islands) == 1:
        return group._all_reduce_rms_norm(x, residual, weight, eps)
    return _unfused(x, residual, weight, eps, group)


def _unfused(x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup) -> Tensor:
    _check(x, residual, weight, eps)
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"{_NAME}: this rank is not in the group")
    if x.numel() and len({x.data_ptr(), residual.data_ptr(), weight.data_ptr()}) < 3:
        raise ValueError(f"{_NAME}: x, residual and weight must not overlap")
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return torch.rms_norm(residual.add_(total), weight.shape, weight, eps).contiguous()


def _check(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    if not x.device == residual.device == weight.device:
        found = f"{x.device}, {residual.device} and {weight.device}"
        raise ValueError(f"{_NAME}: x, residual and weight must be on one device, and these are on {found}")
    if not (x.dtype == residual.dtype == weight.dtype and x.is_floating_point()):
        found = f"{x.dtype}, {residual.dtype} and {weight.dtype}"
        raise TypeError(f"{_NAME}: x, residual and weight must have one dtype of floats, and these have {found}")
    if x.shape != residual.shape or weight.dim() != 1 or x.shape[-1:] != weight.shape:
        found = f"{list(x.shape)}, {list(residual.shape)} and {list(weight.shape)}"
        raise ValueError(
            f"{_NAME}: x and residual must have one shape, and weight must be one row of it; these are {found}"
        )
    if weight.numel() == 0:
        raise ValueError(f"{_NAME}: the weight is empty, and a row needs at least one element")
    if not 0 <= eps < math.inf:
        raise ValueError(f"{_NAME}: eps must be finite and at least 0, not {eps}")


def _kernel(x: Tensor, residual: Tensor, weight: Tensor, eps: float, group_name: str) -> Tensor:
    # Where the residual is a copy of `x`, PyTorch 2.11's compiler leaves the copy out.
    if torch._C._is_alias_of(x, residual):  # type: ignore[attr-defined]
        x = x.clone()
    group = None if group_name == _DEFAULT_GROUP else _resolve_process_group(GroupName(group_name))
    return _run(x, residual, weight, eps, group)


def _fake_kernel(x: Tensor, residual: Tensor, weight: Tensor, eps: float, group_name: str) -> Tensor:
    _check(x, residual, weight, eps)
    return x.new_empty(x.shape)


# `torch.library.custom_op` would wrap each call in several more layers of Python.
torch.library.define(
    f"warpring::{_NAME}", "(Tensor x, Tensor(a!) residual, Tensor weight, float eps, str group_name) -> Tensor"
)
torch.library.impl(f"warpring::{_NAME}", "default", _kernel)
torch.library.register_fake(f"warpring::{_NAME}", _fake_kernel)
