"""What the backend's calls on a GPU cost in memory and descriptors, and how threads share it."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from backend_ranks import on_ranks, retire_ranks  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("way", ["synchronous", "waited for"])
@on_ranks(2)
def test_a_loop_that_drops_its_tensors_reserves_few(rank, way):
    dist.broadcast(torch.ones(1, device="cuda").add_(1), 0)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for step in range(100):
        tensor = torch.full((25 << 20,), float(step * (rank == 0)), device="cuda")
        dist.broadcast(tensor, 0) if way == "synchronous" else dist.broadcast(tensor, 0, async_op=True).wait()
    assert tensor.eq(99).all()
    assert (reserved := torch.cuda.memory_reserved() - before) <= 3 * tensor.nbytes, reserved


@on_ranks(2)
def test_a_tensor_of_a_call_that_nobody_waits_for_is_not_reused_under_it(rank):
    dist.all_reduce(torch.full((1 << 20,), 1.0, device="cuda"))
    torch.cuda.synchronize()
    time.sleep(0.3 * rank)
    first = dist.all_reduce(kept := torch.full((1 << 20,), 1.0, device="cuda"), async_op=True)
    dist.all_reduce(torch.full((1 << 20,), 1.0, device="cuda"), async_op=True)
    other = torch.full((1 << 20,), 7.0, device="cuda")
    assert first.get_future().wait()[0].eq(2).all() and kept.eq(2).all()
    dist.barrier()
    assert other.eq(7).all()


@on_ranks(4)
def test_a_group_on_a_gpu_costs_no_more_descriptors_than_on_the_cpu():
    dist.all_reduce(one := torch.ones(1, device="cuda"))
    dist.barrier(group := dist.new_group())
    before = len(os.listdir("/proc/self/fd"))
    dist.all_reduce(one, group=group)
    assert one.item() == 16 and len(os.listdir("/proc/self/fd")) <= before


@on_ranks(2)
def test_threads_with_a_group_each_may_start_in_any_order_and_use_new_kernels(rank):
    groups, right = [dist.new_group() for _ in range(4)], []
    for group in groups[::2]:
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)

    def reduce_in(group, dtype):
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in range(10):
                dist.all_reduce(values := torch.full((1000,), step, dtype=dtype, device="cuda"), group=group)
                right.append(values.eq(2 * step).all().item())

    dtypes = (torch.int8, torch.int16, torch.uint8, torch.float64)
    threads = [threading.Thread(target=reduce_in, args=pair) for pair in zip(groups, dtypes, strict=True)]
    for thread in threads[:: 1 - 2 * rank]:
        thread.start()
        time.sleep(0.1)
    for thread in threads:
        thread.join()
    assert right == [True] * 40
