"""Programs that use only the released Python API, between real processes."""

import multiprocessing
import os
import queue
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

import warpring

LONG = 60


@pytest.fixture
def start():
    started = []

    def start(function, *arguments):
        started.append(multiprocessing.get_context("fork").Process(target=function, args=arguments))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def status(process):
    process.join(LONG)
    return process.exitcode


def test_values_arrive_as_they_were_sent(start):
    matrix, long = np.arange(6, dtype=np.int16).reshape(2, 3), bytes(range(251)) * 100

    def produce():
        with warpring.Producer.open("ring", LONG) as tx:
            tx.send(long)
            tx.send(matrix.T, tag=7)
            tx.send(torch.ones(2, dtype=torch.bfloat16))
            for _ in range(2):
                tx.send({"w": torch.arange(3.0), "rest": [1, 2.5, "s", None, (True,)]})
            with tx.reserve((2, 3), np.int16, tag=8) as slot:
                slot[:] = matrix
            for number in range(3):
                tx.send(bytes([number]))
            tx.flush(LONG)

    producer = start(produce)
    with warpring.Consumer.create("ring", slots=8, slot_bytes=1024) as rx:
        rx.timeout = LONG
        assert (rx.name, rx.slots, rx.slot_bytes, rx.device, rx.wait_mode) == ("ring", 8, 1024, "cpu", None)
        assert rx.recv() == long
        assert rx.peek() == warpring.Header(nbytes=12, tag=7, dtype="int16", shape=(3, 2))
        np.testing.assert_array_equal(rx.recv(tag=7), matrix.T, strict=True)
        torch.testing.assert_close(rx.recv(), torch.ones(2, dtype=torch.bfloat16))
        value = rx.recv()
        assert (value["w"].tolist(), value["rest"]) == ([0, 1, 2], [1, 2.5, "s", None, (True,)])
        value["w"].zero_()
        rx.recv_into(value)
        assert value["w"].tolist() == [0, 1, 2]
        with rx.borrow(tag=8) as slot:
            assert slot.tolist() == matrix.tolist()
        assert list(rx) == [b"\0", b"\1", b"\2"]
        with pytest.raises(warpring.Closed):
            rx.recv()
    assert status(producer) == 0


def test_a_refused_call_raises_its_exception_and_harms_nothing():
    with warpring.Producer.create("ring") as tx, warpring.Consumer.open("ring", LONG) as rx:
        pytest.raises(TimeoutError, rx.recv, 0.01)
        pytest.raises(FileExistsError, warpring.Producer.create, "ring")
        pytest.raises(ConnectionRefusedError, warpring.Consumer.open, "ring", LONG)
        pytest.raises(ValueError, warpring.Producer.create, "other", slots=3)
        pytest.raises(TypeError, tx.send, object())
        for number in range(4):
            tx.send(np.full(2, number), number)
        pytest.raises(warpring.Mismatch, rx.recv, LONG, tag=9)
        pytest.raises(warpring.Mismatch, rx.recv_into, np.zeros(3), LONG)
        assert rx.recv(LONG).tolist() == [0, 0]
        assert rx.recv(LONG, newest=True).tolist() == [3, 3]


@pytest.mark.parametrize("ending", [warpring.Producer.abort, lambda _: os.kill(os.getpid(), signal.SIGKILL)])
def test_a_lost_producer_is_an_error_after_its_messages(start, ending):
    def produce():
        tx = warpring.Producer.open("ring", LONG)
        tx.send(b"last")
        ending(tx)

    with warpring.Consumer.create("ring") as rx:
        start(produce)
        assert rx.recv(LONG) == b"last"
        pytest.raises(warpring.PeerDied, rx.recv, LONG)


def test_a_broadcast_reaches_every_consumer(start):
    def consume():
        assert list(warpring.Consumer.open("news", LONG)) == [b"one", b"two"]

    consumers = [start(consume) for _ in range(2)]
    with warpring.Producer.create("news", broadcast=True) as tx:
        tx.wait_for_consumers(2, LONG)
        assert tx.consumers == 2
        tx.send(b"one")
        tx.send(b"two")
    assert list(map(status, consumers)) == [0, 0]


def test_a_listener_and_a_channel_answer_their_clients(start):
    def ask(name):
        with warpring.Channel.open(name, LONG) as server:
            server.send(b"ping")
            assert server.recv(LONG) == b"PING"

    clients = [start(ask, name) for name in ("many", "one")]
    with warpring.Listener.bind("many") as listener:
        joined, ready = listener.wait(LONG), listener.wait(LONG)
        assert (joined.joined, ready.joined, ready.channel) == (True, False, joined.channel)
        for client in (ready.channel, warpring.Channel.create("one", LONG)):
            with client:
                for request in client:
                    client.send(request.upper())
    assert list(map(status, clients)) == [0, 0]


def play_rank(rank):
    with warpring.Group.join("group", rank, 2, LONG) as group:
        assert (group.rank, group.size, group.device) == (rank, 2, "cpu")
        other, own, one, two = 1 - rank, np.array([1.0, 2.0]) + 10 * rank, np.zeros(1), np.zeros(2)
        for op, options, expected in [("sum", {"scale": 2}, [24, 28]), ("avg", {}, [6, 7]), ("max", {}, [11, 12])]:
            group.all_reduce(value := own.copy(), op, **options)
            assert value.tolist() == expected
        group.reduce(value := own.copy(), 1, "product")
        assert value.tolist() == [[1, 2], [11, 24]][rank]
        group.broadcast(value, 1)
        assert value.tolist() == [11, 24]
        group.reduce_scatter(one, own)
        assert one == [12, 14][rank]
        group.reduce_scatter_parts(one, [own[:1], own[1:]], "min")
        assert one == [1, 2][rank]
        group.all_gather(two, own[:1])
        assert two.tolist() == [1, 11]
        group.gather(two, own[1:], 0)
        group.scatter(one, two, 0)
        assert one == own[1]
        group.all_to_all(two, own, [1, 1], [1, 1])
        assert two.tolist() == [1 + rank, 11 + rank]
        group.all_to_all_parts([two[1:], two[:1]], [own[:1], own[1:]])
        assert two.tolist() == [11 + rank, 1 + rank]
        group.send({"from": rank}, other, 5)
        assert group.recv(other, tag=5) == {"from": other}
        # `send` and `channel` share one ring.
        group.channel(other).send(own)
        group.recv_into(two, other)
        assert two[0] == 1 + 10 * other
        group.barrier()


def test_a_group_runs_every_collective(start):
    other = start(play_rank, 1)
    play_rank(0)
    assert status(other) == 0


def test_the_backend_reduces_and_sends(start, tmp_path):
    def play(rank):
        import warpring.torch  # noqa: F401

        dist.init_process_group("warpring", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        dist.all_reduce(tensor := torch.tensor([1.0 + rank]))
        assert tensor == 3
        dist.recv(tensor, 0, tag=4) if rank else dist.send(tensor.mul_(2), 1, tag=4)
        assert tensor == 6
        dist.destroy_process_group()

    assert list(map(status, [start(play, rank) for rank in range(2)])) == [0, 0]


def test_a_queue_keeps_what_a_process_put(start):
    items = warpring.Queue(1)
    assert status(start(items.put, {"set": {1}, "tensor": torch.arange(3)})) == 0
    assert (items.qsize(), items.full(), items.empty()) == (1, True, False)
    pytest.raises(queue.Full, items.put_nowait, 0)
    item = items.get(timeout=LONG)
    assert (item["set"], item["tensor"].tolist()) == ({1}, [0, 1, 2])
    pytest.raises(queue.Empty, items.get_nowait)
    items.close()


def test_a_dataloader_takes_the_context():
    context = warpring.get_context("fork")
    loader = torch.utils.data.DataLoader(range(6), batch_size=2, num_workers=2, multiprocessing_context=context)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]
