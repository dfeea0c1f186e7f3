"""The calls of producers, consumers, channels and listeners."""

import gc
import pickle
import threading

import numpy
import pytest
import torch
from conftest import LONG, SHORT

import warpring


def test_iteration_ends_when_another_process_closes(peer, device):
    child = peer(f"""
        import torch
        with warpring.Producer.create("acts", slots=2, slot_bytes=1024, device={device!r}) as tx:
            for step in range(50):
                tx.send(torch.full((step * 40,), step, device={device!r}), tag=step)
    """)
    with warpring.Consumer.open("acts", timeout=LONG) as rx:
        assert (rx.device, rx.slots, rx.slot_bytes) == (device, 2, 1024)
        assert [tensor.tolist() for tensor in rx] == [[step] * step * 40 for step in range(50)]
    child.finish()


def test_peek_tags_and_newest(ring, device):
    tx, rx = ring(device)
    for step in range(5):
        tx.send(torch.full((2, 3), step, device=device), tag=step)
    tx.synchronize()
    assert rx.peek() == warpring.Header(nbytes=48, tag=0, dtype="int64", shape=(2, 3))
    with pytest.raises(warpring.Mismatch, match="expected tag 1, but the message has tag 0"):
        rx.recv(tag=1)
    assert rx.recv(tag=0)[0, 0] == 0
    assert rx.recv(newest=True)[0, 0] == 4
    assert rx.skip_to_newest() == 0
    with pytest.raises(TimeoutError, match="ring0"):
        rx.recv(SHORT)
    tx.send(b"still")
    assert rx.recv() == b"still"


def test_in_place_calls_share_the_slot(ring, device):
    tx, rx = ring(device, slots=1, slot_bytes=256)
    with tx.reserve((2, 3), torch.bfloat16, tag=5) as written:
        written.fill_(7)
    with rx.borrow(tag=5) as read:
        assert (read.dtype, str(read.device), read.tolist()) == (torch.bfloat16, device, [[7] * 3] * 2)
        written[0, 0] = 8
        assert read[0, 0] == 8
    tx.send({"k": torch.arange(3, device=device), "n": 1})
    with rx.borrow() as read:
        assert (read["k"].tolist(), read["n"]) == ([0, 1, 2], 1)


def test_reserve_gives_numpy_and_bytes_too(ring):
    tx, rx = ring()
    with tx.reserve(4, numpy.int16) as array:
        array[:] = 3
    with tx.reserve(2) as raw:
        raw[:] = b"hi"
    with tx.reserve((0, 2), torch.float32):
        pass
    with rx.borrow() as first, rx.borrow() as second:
        assert (first.dtype, first.tolist(), bytes(second)) == (numpy.int16, [3] * 4, b"hi")
    assert rx.recv().shape == (0, 2)


def test_an_exception_inside_reserve_publishes_nothing(ring, device):
    tx, rx = ring(device, slot_bytes=64)
    with pytest.raises(ZeroDivisionError), tx.reserve(4, torch.int32) as slot:
        slot.fill_(1)
        with pytest.raises(warpring.Error, match="a slot is reserved"):
            tx.send(b"over it")
        raise ZeroDivisionError
    with pytest.raises(ValueError, match="do not fit one slot"), tx.reserve(65):
        pass
    tx.send(b"next")
    assert rx.recv() == b"next"


def test_received_values_hold_no_slot_and_a_stall_names_the_held_ones(ring):
    tx, rx = ring(slots=2, slot_bytes=64)
    kept = [tx.send(torch.tensor(step)) or rx.recv() for step in range(9)]
    assert kept == list(range(9))
    tx.send(b"a"), tx.send(b"b")
    with rx.borrow(), rx.borrow(), pytest.raises(TimeoutError, match="holds 2 of the 2 slots"):
        tx.send(b"c", timeout=SHORT)
    tx.send(b"c", timeout=SHORT)


def test_a_view_keeps_its_mapping_after_both_ends_have_gone(device):
    with warpring.Producer.create("r", device=device) as tx, warpring.Consumer.open("r") as rx:
        with tx.reserve(1000, torch.float32) as written:
            written.fill_(2)
        with rx.borrow() as read:
            pass
    del tx, rx
    gc.collect()
    assert (written.sum(), read.sum()) == (2000, 2000)
    warpring.Consumer.create("r").close()


def test_a_broadcast_reaches_every_consumer(device):
    with warpring.Producer.create("b", broadcast=True, device=device) as tx:
        readers = [warpring.Consumer.open("b") for _ in range(3)]
        tx.wait_for_consumers(3, LONG)
        tx.send([torch.ones(2, device=device)])
        assert tx.consumers == 3
        assert [rx.recv(LONG)[0].tolist() for rx in readers] == [[1, 1]] * 3
        tx.flush(LONG)


def test_a_listener_serves_clients_that_come_and_go(peer, device):
    client = """
        with warpring.Channel.open("echo", 60) as channel:
            channel.send(b"%d")
            assert channel.recv(60) == b"%d" * 2
    """
    with warpring.Listener.bind("echo", device=device) as listener:
        clients, left = [peer(client % (number, number)) for number in range(3)], 0
        while left < 3:
            event = listener.wait(LONG)
            try:
                if not event.joined:
                    event.channel.send(event.channel.recv() * 2)
            except warpring.Closed:
                event.channel.close()
                left += 1
        with pytest.raises(TimeoutError):
            listener.wait(SHORT)
    for child in clients:
        child.finish()


def test_a_channel_goes_both_ways(peer):
    child = peer("""
        with warpring.Channel.open("pair", 60) as channel:
            for value in channel:
                channel.send([value])
    """)
    with warpring.Channel.create("pair", LONG, slots=2) as channel:
        channel.send(b"there")
        assert channel.recv(LONG) == [b"there"]
    child.finish()


def test_threads_that_share_a_consumer_each_get_whole_messages(ring):
    tx, rx = ring(slots=4)
    got = []
    threads = [threading.Thread(target=lambda: got.extend(rx)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for step in range(600):
        tx.send({str(step): numpy.full(step % 7, step)})
    tx.close()
    for thread in threads:
        thread.join()
    assert sorted((int(key), item[key].tolist()) for item in got for key in item) == [
        (step, [step] * (step % 7)) for step in range(600)
    ]


def test_bad_arguments_name_themselves(ring):
    tx, rx = ring()
    for call, error, text in [
        (lambda: warpring.Producer.create("x", slots=3), ValueError, "power of two"),
        (lambda: warpring.Producer.create("x", slots=-1), ValueError, "slots must be"),
        (lambda: warpring.Producer.create("x", slot_bytes=1e6), TypeError, "slot_bytes must be an integer"),
        (lambda: warpring.Producer.create("x", device="tpu"), ValueError, "'tpu'"),
        (lambda: warpring.Producer.create("x", device="cuda:99"), warpring.Error, "no usable GPU"),
        (lambda: warpring.Producer.create("x", handles="fd"), ValueError, "'fd'"),
        (lambda: warpring.Producer.create(""), ValueError, "empty"),
        (lambda: warpring.Producer.create(tx.name), FileExistsError, "in use"),
        (lambda: warpring.Consumer.open(tx.name, 0), ConnectionRefusedError, "has its consumer"),
        (lambda: warpring.Consumer.open("nobody", SHORT), TimeoutError, "nobody"),
        (lambda: warpring.Consumer("name"), TypeError, "Consumer.open"),
        (lambda: tx.send(b"", tag=-1), ValueError, "tag"),
        (lambda: rx.recv(float("nan")), ValueError, "timeout"),
        (lambda: rx.recv(-1), ValueError, "timeout"),
        (lambda: pickle.dumps(tx), TypeError, "Queue"),
    ]:
        with pytest.raises(error, match=text):
            call()
    tx.close()
    tx.close()
    with pytest.raises(warpring.Closed, match="in this process"):
        tx.send(b"")


@pytest.mark.gpu
def test_calls_replay_from_a_graph(ring):
    tx, rx = ring("cuda:0")
    source, target, graph = torch.zeros(100, device="cuda"), torch.zeros(100, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(70):
            tx.send(source)
            rx.recv_into(target)
        with pytest.raises(ValueError, match="host memory"):
            tx.send(b"not replayable")
    for lap in range(3):
        source.fill_(lap)
        graph.replay()
        assert target.tolist() == [lap] * 100
    tx.send(b"eager")
    assert rx.recv() == b"eager"
