import concurrent.futures
import contextlib
import datetime
import logging
import pathlib
import re
import signal
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from backend_ranks import meet, on_ranks, retire_ranks, same, values  # noqa: F401

import warpring

# More bytes than any ring of the backend's, and no whole number of pieces.
LARGE = 10_000_001


@on_ranks(2, "ab")
def test_tags_match_out_of_order_and_each_in_order(rank, device):
    messages = [(1, 5), (2, 400_000), (1, 6), (3, 7)]
    if rank == 0:
        works = [dist.isend(values(length, length, device), 1, tag=tag) for tag, length in messages]
        assert all(work.wait() for work in works)
    else:
        for tag, length in (messages[index] for index in (3, 0, 2, 1)):
            assert dist.recv(tensor := torch.zeros(length, device=device), 0, tag=tag) == 0
            same(tensor, values(length, length, device))


@on_ranks(2, "ab")
def test_large_sends_cross_in_a_batch(rank, device):
    mine, theirs = (torch.arange(LARGE, dtype=torch.int32, device=device) + seed for seed in (rank, 1 - rank))
    received = torch.zeros_like(mine)
    batch = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(received, theirs)


@on_ranks(2, "ab")
def test_a_pending_receive_stalls_nothing(rank, device):
    tensor = torch.zeros(4, device=device)
    work = dist.irecv(tensor, 1 - rank)
    assert not work.is_completed()
    # On a GPU these are a kernel's first launch and a cudaFree.
    answer = torch.full((4,), rank + 1.0, device=device).cummax(0).values
    torch.cuda.empty_cache()
    meet("posted")
    dist.send(answer, 1 - rank)
    assert work.get_future().wait()[0].tolist() == [2 - rank] * 4


@on_ranks(2)
def test_strides_empty_tensors_objects_and_mixed_devices(rank, device):
    whole = values(0, (4, 6), device)
    if rank == 0:
        for tensor in (whole.t(), whole[:0], whole[0, 0], whole, whole.cpu()):
            dist.send(tensor, 1)
        dist.send_object_list([{"step": 3}], 1)
        return
    target = torch.zeros(6, 8, device=device)
    dist.recv(target[:, ::2], 0)
    same(target[:, ::2], whole.t())
    assert not target[:, 1::2].any()
    for expected in (whole[:0], whole[0, 0], whole.cpu(), whole):
        dist.recv(tensor := torch.zeros_like(expected), 0)
        same(tensor, expected)
    dist.recv_object_list(objects := [None], 0)
    assert objects == [{"step": 3}]


@on_ranks(3)
def test_receiving_from_any_source(rank, size, device):
    if rank:
        for tag in (1, 2):
            dist.send(torch.tensor([rank, tag], device=device), 0, tag=tag)
        return
    for tag in (2, 1):
        tensors = [torch.zeros(2, dtype=torch.int64, device=device) for _ in range(1, size)]
        found = {dist.recv(tensor, tag=tag): tensor.tolist() for tensor in tensors}
        assert found == {source: [source, tag] for source in range(1, size)}


@on_ranks(1)
def test_a_rank_sends_to_itself(device):
    tensor = torch.zeros(3, device=device)
    for work in [dist.irecv(tensor, 0), dist.isend(values(0, 3, device), 0)]:
        work.wait()
    same(tensor, values(0, 3, device))


@on_ranks(2, "ab")
def test_a_wrong_receive_fails_alone_and_takes_nothing(rank, device):
    if rank == 0:
        for length in (4, 1 << 21):
            dist.send(values(0, length, device), 1)
        return
    for length in (4, 1 << 21):
        for wrong in (torch.zeros(3, device=device), torch.zeros(length, dtype=torch.int32, device=device)):
            with pytest.raises(warpring.Mismatch, match=f"rank 0 sent {4 * length} bytes of torch.float32"):
                dist.recv(wrong, 0)
        dist.recv(tensor := torch.zeros(length, device=device), 0)
        same(tensor, values(0, length, device))


@pytest.mark.parametrize("step", [1, 2])
@on_ranks(2, "ab")
def test_a_tensor_may_be_given_other_memory_while_it_travels(rank, device, step):
    expected = values(0, 1 << 21, device)
    for first in range(2):
        memory = (expected if rank == 0 else torch.zeros_like(expected)).repeat_interleave(step)
        tensor, name = memory[::step], f"swapped {first}"
        if rank != first:
            meet(name)
        work = (dist.irecv if rank else dist.isend)(tensor, 1 - rank)
        tensor.data, memory = torch.empty(1, device=device), memory if rank else None
        others = [torch.full((step << 21,), 7.0, device=device) for _ in range(3)]
        if rank == first:
            meet(name)
        work.wait()
        assert all(other.eq(7).all() for other in others) and (not rank or memory[::step].equal(expected))


@on_ranks(2)
def test_a_blocking_call_keeps_no_buffer(rank):
    for _ in range(200):
        storage = weakref.ref((tensor := torch.empty(1 << 19)).untyped_storage())
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        del tensor
        assert storage() is None


@on_ranks(2)
def test_a_wait_with_its_own_timeout_can_be_repeated(rank):
    if rank == 0:
        meet("timed out")
        return dist.send(torch.ones(1), 1)
    work = dist.irecv(tensor := torch.zeros(1), 0)
    with pytest.raises(TimeoutError):
        work.wait(datetime.timedelta(milliseconds=20))
    meet("timed out")
    assert work.wait() and tensor.item() == 1


@on_ranks(2)
def test_transfers_move_while_nobody_waits_and_need_no_python_thread(rank, device):
    before = threading.active_count()
    short, long = torch.zeros(4, device=device), torch.zeros(LARGE, dtype=torch.int8, device=device)
    if rank == 0:
        # Nothing else keeps these tensors, and the next ones would take their memory.
        for value in (1, 2):
            dist.isend(torch.full_like(long, value), 1, tag=value)
        torch.full_like(long, 3)
        dist.send(short + 5, 1)
    else:
        works = [dist.irecv(short, 0), dist.irecv(long, 0, tag=2)]
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
        assert short.tolist() == [5] * 4 and (long == 2).all()
        dist.recv(long, 0, tag=1)
        assert (long == 1).all()
    assert threading.active_count() <= before


@on_ranks(2)
def test_a_finished_transfer_lets_go_of_its_tensor(rank):
    tensor = torch.ones(1 << 20)
    dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)
    reference = weakref.ref(tensor)
    del tensor
    for _ in range(100):
        dist.barrier()
    assert reference() is None


@on_ranks(2)
def test_many_waiting_receives_each_get_their_own(rank):
    tags = range(-2000, 2000)
    if rank == 0:
        meet("posted")
        return [dist.send(torch.tensor([tag]), 1, tag=tag) for tag in reversed(tags)]
    tensors = [torch.tensor([0]) for _ in tags]
    works = [dist.irecv(tensor, 0 if tag % 2 else None, tag=tag) for tag, tensor in zip(tags, tensors, strict=True)]
    meet("posted")
    assert all(work.wait() and work._source_rank() == 0 for work in works)
    assert torch.cat(tensors).tolist() == list(tags)


@on_ranks(2)
def test_futures_finish_in_any_order_and_carry_failures(rank, device):
    if rank == 0:
        meet("posted")
        dist.send(values(2, (2, 3), device), 1, tag=2)
        meet("second")
        return dist.send(values(1, 5, device), 1, tag=1)
    first = dist.irecv(torch.zeros(4, device=device), 0, tag=1).get_future()
    second = dist.irecv(torch.zeros(3, 2, device=device).t(), 0, tag=2).get_future()
    meet("posted")
    same(second.wait()[0], values(2, (2, 3), device))
    assert not first.done()
    meet("second")
    with pytest.raises(RuntimeError, match="rank 0 sent 20 bytes of torch.float32 with tag 1"):
        first.wait()


@on_ranks(2)
def test_threads_share_a_group(rank, device):
    def converse(tag):
        for turn in range(100):
            expected = values(turn + tag, 1 + turn * turn * 7, device)
            if turn % 2 == rank:
                dist.send(expected, 1 - rank, tag=tag)
            else:
                dist.recv(tensor := torch.zeros_like(expected), 1 - rank, tag=tag)
                same(tensor, expected)

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(converse, range(3)))


@on_ranks(2)
def test_a_signal_ends_a_wait_and_the_receive_goes_on(rank):
    if rank == 0:
        meet("interrupted")
        return dist.send(torch.ones(1), 1)
    work = dist.irecv(tensor := torch.zeros(1), 0)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        work.wait()
    signal.signal(signal.SIGALRM, previous)
    meet("interrupted")
    assert work.wait() and tensor.item() == 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"])
@pytest.mark.parametrize("has_gpu", [True, False])
@on_ranks(2)
def test_cuda_tensors_use_a_gpu_ring_if_the_receiver_has_one_and_the_host_if_not(rank, device, has_gpu):
    # The short ones make the long ones start in the middle of the ring.
    lengths = [LARGE, 3, 600_000, LARGE, 1_500_000, LARGE]
    with (
        mock.patch.object(logging.getLogger("warpring"), "log") as log,
        mock.patch.object(torch.cuda, "is_initialized", lambda: has_gpu) if rank else contextlib.nullcontext(),
    ):
        for index, length in enumerate(lengths):
            if rank == 0:
                dist.send(torch.arange(length, dtype=torch.int32, device=device) + index, 1)
            else:
                dist.recv(tensor := torch.zeros(length, dtype=torch.int32, device=device if has_gpu else "cpu"), 0)
                assert torch.equal(tensor.cpu(), torch.arange(length, dtype=torch.int32) + index)
        # It lets the main thread take what other threads have logged.
        time.sleep(0.01)
    warnings = [call.args[2] for call in log.mock_calls if call.args[0] == logging.WARNING]
    expected = [True] if rank == 0 and not has_gpu else []
    assert ["to rank 1 will go through host memory" in warning for warning in warnings] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"])
@on_ranks(2)
def test_a_transfer_follows_the_work_that_its_stream_had_queued(rank, device):
    tensor = torch.zeros(1 << 20, device=device)
    torch.cuda.synchronize()
    # The second message is set aside for the third.
    for tag in (1, 2, 3) if rank == 0 else (1, 3, 2):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000 * (1 + rank))
            tensor.fill_(tag if rank == 0 else -1)
            dist.send(tensor, 1, tag=tag) if rank == 0 else dist.recv(tensor, 0, tag=tag)
        torch.cuda.synchronize()
        assert (tensor == tag).all()


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10


@on_ranks(2)
def test_memory_is_bounded_by_the_rings(rank, device):
    tensor = torch.full((32 << 20,), rank + 1.0, device=device)
    if device == "cpu":
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes("VmRSS")
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    # The send is queued well before its receive.
    work = dist.isend(tensor, 1) if rank == 0 else None
    dist.barrier()
    work.wait() if work else dist.recv(tensor, 0)
    dist.all_reduce(tensor, async_op=True).wait()
    peak = resident_bytes("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()
    assert peak - before < tensor.nbytes // 4, peak - before
    assert tensor.min() == tensor.max() == 2
