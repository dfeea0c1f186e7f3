"""Collectives in registered pools. tests/gpu/pools.rs checks which kernels they launch."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from backend_ranks import logged_warnings, on_ranks, retire_ranks  # noqa: F401

import warpring

ITEMS = (1 << 20) + 3


@on_ranks(2, 4)
def test_a_sum_is_the_same_wherever_the_tensors_lie(rank, size, device):
    pool = warpring.MemoryPool(device)
    pooled, loose = pool.empty(ITEMS, torch.float32), torch.empty(ITEMS, device=device)
    inputs = [torch.randn(ITEMS, generator=torch.Generator().manual_seed(seed)) for seed in range(size)]
    warpring.torch.register(pool)
    for tensor in (pooled, loose, loose if rank == 1 else pooled, pooled):
        dist.all_reduce(tensor.copy_(inputs[rank]))
        assert tensor.cpu().equal(sum(inputs))


@on_ranks(2)
def test_a_cpu_group_says_that_it_still_copies():
    with logged_warnings() as warnings:
        warpring.torch.register(warpring.MemoryPool())
    assert any("only a group on a GPU" in text for text in warnings), warnings


@on_ranks(2)
def test_what_is_no_pool_or_another_backends_group_is_refused():
    with pytest.raises(TypeError, match="MemoryPool, not a Tensor"):
        warpring.torch.register(torch.ones(1))
    with pytest.raises(ValueError, match="backend is not warpring"):
        warpring.torch.register(warpring.MemoryPool(), dist.new_group(backend="gloo"))
    dist.barrier()


@on_ranks(2, 4)
def test_ddp_trains_with_its_buckets_in_a_pool(rank, size, device):
    torch.manual_seed(0)
    alone = torch.nn.Linear(1024, 1024).to(device)
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), gradient_as_bucket_view=True)
    pool = warpring.MemoryPool(device)
    for step, batch in enumerate(torch.randn(4, size, 8, 1024).to(device)):
        for module, inputs in ((alone, batch), (model, batch[rank])):
            module.zero_grad()
            module(inputs).square().mean().backward()
        torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)
        if step == 0:
            with contextlib.nullcontext() if device == "cpu" else pool:
                assert model.reducer._rebuild_buckets()
            warpring.torch.register(pool)
    assert device == "cpu" or pool.reserved_bytes >= alone.weight.nbytes
