"""Collectives in registered pools. tests/gpu/pools.rs checks which kernels they launch."""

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


@pytest.mark.gpu
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@on_ranks(2, 4)
def test_a_model_trains_with_its_buffers_in_a_pool(rank, size, wrapper):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    alone = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(2))).cuda()
    model = copy.deepcopy(alone)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = dist.init_device_mesh("cuda", (size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    pool = warpring.torch.use_pool(model)
    warpring.torch.set_max_blocks(8 if rank else None)
    for batch in torch.randn(5, size, 8, 2048).cuda():
        for module, inputs in ((alone, batch), (model, batch[rank])):
            module.zero_grad()
            module(inputs).square().mean().backward()
        gradient = next(model.parameters()).grad
        torch.testing.assert_close(gradient.full_tensor() if wrapper == "fsdp2" else gradient, alone[0].weight.grad)
    assert pool.reserved_bytes >= alone[0].weight.nbytes


@on_ranks(2)
def test_a_model_that_cannot_use_a_pool_is_refused():
    with pytest.raises(TypeError, match="fully_shard"):
        warpring.torch.use_pool(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="must be on a GPU"):
        warpring.torch.use_pool(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)))
