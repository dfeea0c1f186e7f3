"""Sends and receives of CUDA tensors go on streams, and into graphs."""

import datetime
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from backend_ranks import meet, on_ranks, retire_ranks, same, values  # noqa: F401

import warpring

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda:0"])]
# Clock cycles, for about half a second.
LONG_KERNEL = 1_000_000_000


def shift(going, coming, *, step=1):
    """Each rank sends to the next and receives from the one before. Odd ranks list their receives first."""
    rank, size = dist.get_rank(), dist.get_world_size()
    batch = [dist.P2POp(dist.isend, tensor, (rank + step) % size) for tensor in going]
    receives = [dist.P2POp(dist.irecv, tensor, (rank - step) % size) for tensor in coming]
    for work in dist.batch_isend_irecv(receives + batch if rank % 2 else batch + receives):
        work.wait()


def warm_up(device, step=1):
    """A kernel's first launch waits for the GPU, as does a pair's first message."""
    shift([torch.ones(4, device=device).add_(1)], [torch.ones(4, device=device)], step=step)
    torch.cuda.synchronize()


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


@on_ranks(2)
def test_a_send_waits_for_no_gpu_and_a_barrier_waits_for_it(rank, device):
    warm_up(device)
    tensor, begun = torch.zeros(1 << 20, device=device), torch.cuda.Event()
    if rank == 0:
        torch.cuda._sleep(LONG_KERNEL)
        begun.record()
        dist.send(tensor.add_(5), 1)
        assert not begun.query()
    else:
        dist.recv(tensor, 0)
    dist.barrier()
    assert begun.query() and tensor.eq(5).all()


@on_ranks(2)
def test_a_collective_may_lie_between_a_posting_and_its_wait(rank, device):
    warm_up(device)
    dist.all_reduce(ones := torch.ones(4, device=device))
    # More than the ring holds, so the send ends only once some of it has been taken out.
    tensor = torch.full((20 << 20,), rank + 1.0, device=device)
    for late in range(2):
        post = dist.irecv if rank else dist.isend
        work = post(tensor, 1 - rank)
        work.wait() if rank != late else None
        dist.all_reduce(ones)
        work.wait()
        assert tensor.eq(1).all()
    assert ones.eq(8).all()


@on_ranks(2)
def test_a_hop_can_be_captured(rank, device):
    tensor = torch.zeros(1024, device=device)

    def hop():
        (dist.irecv(tensor, 0) if rank else dist.isend(tensor.add_(1), 1)).wait()

    hop()
    graph = captured(hop)
    # Eager messages and replays do not share an order.
    for step in graph.replay, hop, graph.replay:
        step()
    assert tensor.eq(4).all()
    dist.barrier()


@pytest.mark.parametrize("step", [0, 1])
@on_ranks(2, 3)
def test_a_captured_batch_of_any_sizes_moves_in_any_order(rank, size, device, step):
    warm_up(device)
    lengths = [3, 0, 5 << 20, 1, 4097, 100_001]
    going = [values(rank + length, length, device) for length in lengths] + [values(rank, (5, 7), device).t()]
    coming = [torch.zeros(length + 1, device=device)[1:] for length in lengths] + [torch.zeros(5, 7, device=device).t()]
    graph = captured(lambda: shift(going, coming, step=step))
    before = (rank - step) % size
    expected = [values(before + length, length, device) for length in lengths] + [values(before, (5, 7), device).t()]
    for lap in range(3):
        graph.replay()
        for found, sent, own in zip(coming, expected, going, strict=True):
            same(found, sent + lap)
            own += 1
    dist.barrier()


@on_ranks(2)
def test_what_a_graph_cannot_carry_is_refused(rank, device):
    tensor = torch.ones(4, device=device)

    def refused():
        tensor.add_(1)
        with pytest.raises(ValueError, match=f"first send to rank {1 - rank} cannot be captured"):
            dist.isend(tensor, 1 - rank)
        with pytest.raises(ValueError, match="from any rank cannot be captured"):
            dist.irecv(tensor)
        with pytest.raises(ValueError, match="its send and its receive in one batch"):
            dist.isend(tensor, rank).wait()

    captured(refused).replay()
    assert tensor.eq(2).all()


@on_ranks(2)
def test_a_captured_send_that_nobody_waits_for_fails_its_capture(rank, device):
    warm_up(device)
    tensor = torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="unjoined"):
        captured(lambda: dist.isend(tensor.add_(1), 1 - rank))


@on_ranks(2)
def test_a_replayed_receive_of_another_message_is_raised_before_its_tensor_is_read(rank, device):
    warm_up(device)
    tensor = torch.ones(4, device=device)
    graph = captured(lambda: dist.recv(tensor, 0, tag=1) if rank else dist.send(tensor, 1, tag=2))
    if rank == 0:
        graph.replay()
        torch.cuda.synchronize()
        return meet("raised")
    with pytest.raises(warpring.Mismatch, match="tag"):
        graph.replay()
        tensor.tolist()
    meet("raised")


@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" in os.environ, reason="it kills a busy client")
@on_ranks(2, killed=0)
def test_a_sender_that_dies_with_its_send_queued_is_named_before_the_tensor_is_read(rank, device):
    warm_up(device)
    tensor = torch.ones(4, device=device)
    if rank == 0:
        torch.cuda._sleep(10 * LONG_KERNEL)
        dist.send(tensor, 1)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(warpring.PeerDied, match="rank 0"):
        dist.recv(tensor, 0)
        tensor.tolist()


@on_ranks(1)
def test_a_rank_sends_to_itself_in_any_order(device):
    sent = values(0, 1 << 20, device)
    for order in range(4):
        target = torch.zeros_like(sent, device="cpu" if order == 3 else device)
        works = [dist.irecv(target, 0)] if order == 0 else []
        works.append(dist.isend(sent, 0))
        works[0].wait() if order == 1 else None
        for work in works + ([dist.irecv(target, 0)] if order else []):
            work.wait()
        same(target.to(device), sent)


@on_ranks(2)
def test_a_wait_with_a_timeout_waits_for_the_gpu_too(rank, device):
    warm_up(device)
    tensor = torch.zeros(4, device=device)
    if rank == 0:
        torch.cuda._sleep(LONG_KERNEL)
    work = dist.irecv(tensor, 0) if rank else dist.isend(tensor.add_(1), 1)
    with pytest.raises(TimeoutError):
        work.wait(datetime.timedelta(milliseconds=20))
    assert not work.is_completed()
    assert work.wait(datetime.timedelta(seconds=10)) and work.is_completed() and tensor.eq(1).all()
