"""Nothing uses the output of a call that has failed on the GPU, until its program has been told."""

import io
import threading
import time

import pytest
import torch
import torch.distributed as dist
from backend_ranks import meet, on_ranks, retire_ranks  # noqa: F401
from conftest import eventually

import warpring

pytestmark = pytest.mark.gpu


def fill_the_launch_queue(tensor):
    for _ in range(100_000):
        tensor.add_(1)


def wait_asleep(_):
    event = torch.cuda.Event(blocking=True)
    event.record()
    event.synchronize()


READS = {
    "item": lambda tensor: tensor[0].item(),
    "tolist": lambda tensor: tensor.tolist(),
    "cpu": lambda tensor: tensor.cpu(),
    "print": repr,
    "synchronize": lambda _: torch.cuda.synchronize(),
    "save": lambda tensor: torch.save(tensor, io.BytesIO()),
    "launch": fill_the_launch_queue,
    "sleep": wait_asleep,
}


@pytest.fixture
def ahead(ring):
    """Makes a ring whose receives return before their messages have been sent."""

    def make():
        tx, rx = ring("cuda:0")
        rx.post_ahead = True
        return tx, rx

    return make


def must_raise(read, tensor, error=warpring.PeerDied, match=None):
    used = []
    with pytest.raises(error, match=match):
        used.append(read(tensor))
    assert not used
    torch.cuda.synchronize()


def graph_of(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


@pytest.mark.parametrize("read", READS)
def test_a_read_behind_a_failed_receive_raises(ahead, read):
    (tx, rx), target = ahead(), torch.zeros(1024, dtype=torch.int64, device="cuda")
    tx.abort()
    rx.recv_into(target)
    must_raise(READS[read], target)


@pytest.mark.parametrize("length", [0, 3, 1 << 24])
def test_a_receive_of_any_length_is_held_whatever_ends_it(ahead, length):
    (tx, rx), target = ahead(), torch.zeros(length, device="cuda")
    tx.send(b"five!")
    rx.recv_into(target)
    must_raise(READS["synchronize"], target, warpring.Mismatch)
    _, rx = ahead()
    rx.recv_into(target, 0.05)
    must_raise(READS["synchronize"], target, TimeoutError)


@pytest.mark.parametrize("call", ["recv_into", "synchronize"])
def test_a_program_that_finds_the_error_at_its_next_call_goes_on(ahead, call):
    (tx, rx), target = ahead(), torch.zeros(8, device="cuda")
    tx.close()
    rx.recv_into(target)
    time.sleep(0.6)
    with pytest.raises(warpring.Closed):
        eventually(lambda: rx.recv_into(target) if call == "recv_into" else rx.synchronize())
    assert target.add_(1).tolist() == [1] * 8
    time.sleep(0.3)


def test_a_wait_of_the_library_s_behind_another_end_s_failure_raises_it(ahead):
    (tx, rx), (other, _), target = ahead(), ahead(), torch.zeros(8, device="cuda")
    tx.abort()
    rx.recv_into(target)
    other.send(target)
    must_raise(lambda _: other.synchronize(), target)


def test_a_worker_that_is_blocked_is_told_too(ahead):
    (tx, rx), target, heard = ahead(), torch.zeros(8, device="cuda"), []
    tx.abort()
    rx.recv_into(target)
    worker = threading.Thread(target=lambda: heard.append(must_raise(READS["cpu"], target)))
    with pytest.raises(warpring.PeerDied):
        worker.start()
        for _ in range(500):
            time.sleep(0.01)
    worker.join()
    assert heard == [None]


def test_every_replay_of_a_failed_receive_raises(ahead):
    (tx, rx), target = ahead(), torch.zeros(8, device="cuda")
    graph = graph_of(lambda: rx.recv_into(target))
    tx.abort()
    for _ in range(3):
        graph.replay()
        graph.replay()
        must_raise(READS["tolist"], target)


def test_one_option_brings_back_fill_and_continue(ahead, monkeypatch):
    monkeypatch.setenv("WARPRING_ON_FAILURE", "fill")
    (tx, rx), target = ahead(), torch.zeros(8, device="cuda")
    tx.abort()
    rx.recv_into(target)
    assert target.tolist() == [0] * 8
    with pytest.raises(warpring.PeerDied):
        rx.synchronize()
    monkeypatch.setenv("WARPRING_ON_FAILURE", "full")
    with pytest.raises(ValueError, match="'hold' or 'fill', not 'full'"):
        warpring.Consumer.create("other", device="cuda:0")


@pytest.mark.parametrize("place", ["cpu", "cuda:0"])
@pytest.mark.parametrize("pause", [0, 0.3])
def test_a_loop_that_ends_with_its_ring_has_used_each_message_once(ring, place, pause):
    (tx, rx), (buffer, total) = ring(place, consumer="cuda:0"), torch.zeros(2, 8, device="cuda")
    total += buffer
    for _ in range(3):
        tx.send(torch.ones(8, device=place))
    threading.Timer(pause, tx.close).start()
    with pytest.raises(warpring.Closed):
        while True:
            rx.recv_into(buffer)
            total += buffer
    assert total.tolist() == [3] * 8


def test_a_loop_hears_once_that_an_announced_message_never_came(ring):
    (tx, rx), sent, buffer = ring("cuda:0"), torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
        tx.send(sent)
    rx.recv_into(buffer)
    tx.abort()
    with pytest.raises(warpring.PeerDied, match="did not get its message"):
        rx.recv_into(buffer)
    assert buffer.tolist() == [0] * 8


@pytest.mark.parametrize("posts_ahead", [False, True])
def test_a_relay_forwards_nothing_that_it_has_not_received(ring, posts_ahead):
    (source, rx), (tx, sink), buffer = ring(consumer="cuda:0"), ring("cuda:0"), torch.zeros(1024, device="cuda")
    rx.post_ahead = posts_ahead
    source.send(torch.ones(1024))
    threading.Timer(0.5, source.abort).start()
    with pytest.raises(warpring.PeerDied):
        for _ in range(3):
            rx.recv_into(buffer), tx.send(buffer)
        rx.synchronize()
    torch.cuda.synchronize()
    tx.abort()
    assert sink.recv().eq(1).all()
    pytest.raises(warpring.PeerDied, sink.recv)


@pytest.mark.parametrize("posts_ahead", [False, True])
def test_a_failed_receive_leaves_a_strided_target_as_it_was(ring, posts_ahead):
    (tx, rx), table = ring("cuda:0"), torch.ones(512, 512, device="cuda")
    rx.post_ahead = posts_ahead
    tx.close()
    torch.full((512, 256), 7.0, device="cuda")
    with pytest.raises(warpring.Closed):
        rx.recv_into(table[:, ::2])
        rx.synchronize()
    assert table.eq(1).all()


def test_a_replay_that_finds_its_ring_closed_is_no_orderly_end(ring):
    (tx, rx), target = ring("cuda:0"), torch.zeros(8, device="cuda")
    graph = graph_of(lambda: rx.recv_into(target))
    tx.close()
    graph.replay()
    must_raise(READS["tolist"], target, match="closed with a replayed receive still waiting")


def leaves(rank, group=None, name="ready"):
    """Rank 1 gives up a group whose GPU is set up."""
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    torch.cuda.synchronize()
    meet(name)
    if rank == 1:
        (group or dist.group.WORLD).abort()
    return rank == 1


@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(3)
def test_a_read_behind_a_failed_collective_raises_for_any_dtype(rank, is_async):
    for dtype, read in (torch.int32, "item"), (torch.bool, "save"), (torch.bfloat16, "tolist"):
        group, tensor = dist.new_group(), torch.ones(1 << 16, dtype=dtype, device="cuda")
        if not leaves(rank, group, read):
            work = dist.all_reduce(tensor, group=group, async_op=is_async)
            must_raise(lambda tensor: (work and work.wait(), READS[read](tensor)), tensor, match="rank 1")  # noqa: B023
    meet("done")


@on_ranks(2)
def test_a_server_that_catches_the_error_gets_it_for_each_replay(rank):
    tensor = torch.ones(64, device="cuda")
    dist.all_reduce(tensor)
    graph = graph_of(lambda: dist.all_reduce(tensor, async_op=True).wait())
    graph.replay()
    assert tensor.eq(4).all()
    for _ in range(0 if leaves(rank) else 3):
        graph.replay()
        must_raise(READS["tolist"], tensor, match="rank 1")
    meet("done")


@on_ranks(2)
def test_a_rank_that_catches_the_error_at_its_next_call_goes_on(rank):
    group, tensor = dist.new_group(), torch.ones(64, device="cuda")
    dist.all_reduce(tensor)
    if not leaves(rank, group):
        with pytest.raises(warpring.PeerDied, match="rank 1"):
            for _ in range(1000):
                dist.all_reduce(tensor, group=group)
        assert tensor.isnan().all()
    dist.all_reduce(tensor.fill_(1))
    assert tensor.eq(2).all()


@pytest.mark.parametrize("call", ["all_reduce", "send"])
@on_ranks(3)
def test_spoiled_values_do_not_reach_a_rank_of_another_group(rank, call):
    failing, healthy, tensor = dist.new_group([0, 1]), dist.new_group([0, 2]), torch.ones(64, device="cuda")

    def pass_on(tensor):
        if call == "all_reduce":
            dist.all_reduce(tensor, group=healthy)
        else:
            dist.send(tensor, 2, healthy) if rank == 0 else dist.recv(tensor, 0, healthy)
        return tensor.tolist()

    if rank != 1:
        pass_on(tensor)
    if rank == 2:
        meet("ready")
        must_raise(pass_on, tensor, match="rank 0")
    elif not leaves(rank, failing):
        dist.all_reduce(tensor, group=failing)
        must_raise(pass_on, tensor, match="rank 1")
    meet("done")


@on_ranks(2)
def test_destroying_a_group_raises_a_failure_that_no_call_has(rank):
    group = dist.new_group()
    if not leaves(rank, group):
        dist.all_reduce(torch.ones(8, device="cuda"), group=group)
        with pytest.raises(warpring.PeerDied, match="rank 1"):
            dist.destroy_process_group(group)
    dist.destroy_process_group(group)
    torch.cuda.synchronize()
