"""What a program sets on a group of this backend: the pools that it works in, and a limit on its blocks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_group

from .. import MemoryPool
from ._collectives import GpuCollectives
from ._process_group import NAME, ProcessGroup


def _ours(call: str, group: dist.ProcessGroup | None) -> ProcessGroup:
    group = _get_default_group() if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError(f"{call}: this rank is not in the group, or the group's backend is not {NAME}")
    return group


def _on_gpu(group: ProcessGroup, device: torch.device) -> GpuCollectives:
    return group._gpu or group._join_gpu(device)


def register(pool: MemoryPool, group: dist.ProcessGroup | None = None) -> None:
    """As `Group.register`, for a group of this backend. Every rank calls it, each with a pool on its own GPU."""
    ours, device = _ours("register", group), torch.device(getattr(pool, "device", "cpu"))
    collectives = ours._cpu if device.type == "cpu" else _on_gpu(ours, device)
    collectives.group.register(pool, ours._timeout)


def set_max_blocks(blocks: int | None, group: dist.ProcessGroup | None = None) -> None:
    """As `Group.set_max_blocks`, for a group of this backend. Every rank calls it, on its own GPU."""
    ours = _ours("set_max_blocks", group)
    _on_gpu(ours, torch.device("cuda", torch.cuda.current_device())).group.set_max_blocks(blocks)


def use_pool(model: torch.nn.Module) -> MemoryPool:
    """Puts the buckets of a DDP model, or the buffers of an FSDP2 model, in a new pool that their groups work in.

    Every rank calls it, before the first step.
    """
    from torch.distributed.fsdp import FSDPModule

    is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not (is_ddp or sharded):
        raise TypeError("use_pool takes a DistributedDataParallel, or a model that has been through fully_shard")
    if (device := next(model.parameters()).device).type != "cuda":
        raise ValueError(f"use_pool: the model must be on a GPU, and is on {device}")
    pool = MemoryPool(device)
    _pool_buckets(model, pool) if is_ddp else _pool_buffers(model, sharded, pool)
    return pool


def _pool_buckets(model: Any, pool: MemoryPool) -> None:
    """DDP makes its buckets anew as its second step begins."""
    group = _ours("use_pool", model.process_group)
    if model._has_rebuilt_buckets or (model.find_unused_parameters and not model.static_graph):
        raise ValueError("use_pool: this model will keep its buckets; construct it inside `with pool:`, and `register`")

    def rebuild(*_: object) -> None:
        if not torch.is_grad_enabled():
            return
        with pool:
            model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
        if model._has_rebuilt_buckets:
            hook.remove()
            register(pool, group)

    hook = model.register_forward_pre_hook(rebuild)


def _pool_buffers(model: torch.nn.Module, sharded: Sequence[Any], pool: MemoryPool) -> None:
    """The pool grows at times that differ between ranks, so it is registered at steps that do not."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

    groups: dict[ProcessGroup, None] = {}
    steps = 0

    class InPool:
        def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
            with pool:
                return torch.empty(*size, dtype=dtype, device=device)

    class AllGather(InPool, DefaultAllGather):
        def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, async_op: bool = False) -> Any:
            groups[_ours("use_pool", group)] = None
            return super().__call__(output_tensor, input_tensor, group, async_op)

    class ReduceScatter(InPool, DefaultReduceScatter):
        pass

    def register_growth(*_: object) -> None:
        nonlocal steps
        if steps.bit_count() == 1:
            for group in groups:
                register(pool, group)
        steps += 1

    for module in sharded:
        module.set_custom_all_gather(AllGather())
        module.set_custom_reduce_scatter(ReduceScatter())
    model.register_forward_pre_hook(register_growth, prepend=True)
