"""Ends, listeners and queues under asyncio, and their descriptors. WARPRING_ASYNC_MESSAGES lengthens the cancelling."""

import asyncio
import contextlib
import functools
import multiprocessing
import os
import pathlib
import queue
import random
import select
import signal
import threading
import time

import pytest
import torch
from conftest import LONG, SHORT

import warpring

SMALL = {"slots": 4, "slot_bytes": 1024}
# In one slot, in several, and larger than the ring.
LENGTHS = [16, 700, 20_000]


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 280)))


def ramp(length, device, start=0):
    return torch.arange(start, start + length, dtype=torch.int32).to(device)


def is_readable(end, wait=0.0):
    return bool(select.select([end], [], [], wait)[0])


async def begun(call):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(SHORT)
    assert not task.done(), task
    return task


@pytest.mark.parametrize("theirs", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@in_a_loop
async def test_async_for_ends_when_another_process_closes(peer, device, theirs):
    child = peer(f"""
        import torch
        with warpring.Producer.open("acts", 60, device={theirs!r}) as tx:
            for step in range(50):
                tx.send({{"x": torch.full((step * 40,), step).to({theirs!r}), "on_cpu": bytes(step * 30)}})
    """)
    with warpring.Consumer.create("acts", device=device, **SMALL) as rx:
        got = [(value["x"].tolist(), value["on_cpu"]) async for value in rx]
    assert got == [([step] * step * 40, bytes(step * 30)) for step in range(50)]
    child.finish()


@pytest.mark.parametrize("length", LENGTHS)
@in_a_loop
async def test_both_ends_share_one_loop_and_calls_keep_their_order(ring, device, length):
    tx, rx = ring(device, **SMALL)
    if device != "cpu" and length == LENGTHS[-1]:
        pytest.skip("the two ends would share a stream")
    sent = [ramp(length, device, step) for step in range(40)]
    results = await asyncio.gather(*(rx.recv_async() for _ in sent), *map(tx.send_async, sent))
    assert all(map(torch.equal, results, sent))


@in_a_loop
async def test_a_timeout_or_a_mismatch_leaves_the_message(ring, device):
    tx, rx = ring(device, slots=2, slot_bytes=1024)
    with pytest.raises(TimeoutError, match="ring0.*a message"):
        await rx.recv_async(SHORT)
    with pytest.raises(ValueError, match="at least 0"):
        await rx.recv_async(-1)
    for tag in range(2):
        await tx.send_async(ramp(4, device, tag), tag, timeout=0)
    with pytest.raises(TimeoutError, match="ring0.*room"):
        await tx.send_async(b"never", timeout=SHORT)
    with pytest.raises(TimeoutError, match="drain"):
        await tx.flush_async(SHORT)
    with pytest.raises(warpring.Mismatch):
        await rx.recv_async(tag=1)
    with pytest.raises(warpring.Mismatch):
        await rx.recv_into_async(ramp(5, device))
    tx.synchronize()
    assert (await rx.recv_async(newest=True)).tolist() == [1, 2, 3, 4]
    await tx.flush_async()
    with pytest.raises(TimeoutError):
        await rx.recv_async(0)


def stalled_sender(peer, device):
    """It stops inside its first message, which is larger than the ring, until it gets SIGCONT."""
    child = peer("""
        import torch
        with warpring.Producer.open("big", 60, device="cpu") as tx:
            print("open")
            tx.send(torch.arange(20_000, dtype=torch.int32), tag=7)
            tx.send(b"next")
    """)
    rx = warpring.Consumer.create("big", device=device, **SMALL)
    rx.timeout = LONG
    child.hear()
    rx.peek()
    child.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, child.process.pid, os.WSTOPPED | os.WNOWAIT)
    return child, rx


@pytest.mark.parametrize("then", ["recv", "recv_into", "recv_async", "borrow", "newest"])
@in_a_loop
async def test_any_call_finds_a_large_message_whose_receive_was_cancelled(peer, device, then):
    (child, rx), target, expected = stalled_sender(peer, device), ramp(20_000, device, 5), ramp(20_000, device)
    (await begun(rx.recv_into_async(target))).cancel()
    await asyncio.sleep(0)
    with pytest.raises(TimeoutError):
        rx.recv(SHORT)
    if device != "cpu":
        with pytest.raises(ValueError, match="receive it first"):
            rx.for_kernels()
    child.process.send_signal(signal.SIGCONT)
    assert rx.peek().tag == 7
    assert target.equal(expected + 5)
    if then == "recv_into":
        rx.recv_into(target)
        assert target.equal(expected)
    elif then == "borrow":
        with rx.borrow() as view:
            assert view.equal(expected)
    elif then == "newest":
        child.finish()
    else:
        assert (rx.recv() if then == "recv" else await rx.recv_async()).equal(expected)
    assert await rx.recv_async(newest=then == "newest") == b"next"
    with pytest.raises(warpring.Closed):
        await rx.recv_async()


@pytest.mark.kills
@in_a_loop
async def test_a_sender_that_dies_inside_a_message_leaves_the_target_alone(peer, device):
    (child, rx), target = stalled_sender(peer, device), ramp(20_000, device, 5)
    receiving = await begun(rx.recv_into_async(target))
    child.process.kill()
    with pytest.raises(warpring.PeerDied):
        await receiving
    assert target.equal(ramp(20_000, device, 5))


@in_a_loop
async def test_a_large_send_is_a_copy_that_later_calls_wait_for(ring):
    (tx, rx), value = ring(**SMALL), ramp(20_000, "cpu")
    await tx.send_async(value)
    value.zero_()
    with pytest.raises(TimeoutError, match="the ring is full"):
        tx.send(b"early", timeout=SHORT)
    (await begun(tx.send_async(b"cancelled"))).cancel()
    closing = threading.Thread(target=tx.close)
    closing.start()
    assert [value.equal(ramp(20_000, "cpu")) for value in rx] == [True]
    closing.join()


@pytest.mark.parametrize("ending", ["abort", "close"])
@in_a_loop
async def test_a_large_send_that_is_given_up_is_no_orderly_end(ring, ending):
    tx, rx = ring(**SMALL)
    await tx.send_async(bytes(50_000))
    with pytest.raises(TimeoutError) if ending == "close" else contextlib.nullcontext():
        tx.close(SHORT) if ending == "close" else tx.abort()
    with pytest.raises(warpring.PeerDied):
        await rx.recv_async()


@in_a_loop
async def test_a_close_on_either_side_ends_a_wait(ring, device):
    for closes_own in True, False:
        tx, rx = ring(device, slots=1)
        receiving = await begun(rx.recv_async(LONG))
        (rx if closes_own else tx).close()
        with pytest.raises(warpring.Closed):
            await asyncio.wait_for(receiving, 10)
        tx, rx = ring(device, slots=1)
        await tx.send_async(b"fills it")
        sending = await begun(tx.send_async(b"waits", timeout=LONG))
        tx.abort() if closes_own else rx.close()
        with pytest.raises(warpring.Closed):
            await asyncio.wait_for(sending, 10)


@in_a_loop
async def test_blocking_calls_in_between_disturb_no_wait(ring):
    tx, rx = ring()
    receiving = await begun(rx.recv_async(LONG))
    with pytest.raises(TimeoutError):
        rx.recv(SHORT)
    tx.send(b"one")
    assert await asyncio.wait_for(receiving, 10) == b"one"
    blocked = await begun(asyncio.to_thread(rx.recv))
    receiving = await begun(rx.recv_async())
    tx.send(b"two")
    tx.send(b"three")
    assert sorted([await blocked, await receiving]) == [b"three", b"two"]


@in_a_loop
async def test_a_peer_that_keeps_up_starves_no_task(ring):
    tx, rx = ring(slots=64, slot_bytes=64)
    other = asyncio.ensure_future(asyncio.sleep(0))
    for _ in range(64):
        tx.send(b"x")
        await rx.recv_async()
    assert other.done()


def test_an_end_outlives_its_loop_and_leaves_no_descriptor(ring):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    async def once(tx, rx):
        receiving = await begun(rx.recv_async())
        tx.send(b"x")
        assert await receiving == b"x"

    def use_a_ring():
        with warpring.Producer.create("loops") as tx, warpring.Consumer.open("loops") as rx:
            for _ in range(3):
                asyncio.run(once(tx, rx))

    use_a_ring()
    before = descriptors()
    use_a_ring()
    assert descriptors() <= before


@in_a_loop
async def test_many_receivers_share_the_threads(ring, device):
    rings = [ring(device, slots=1, slot_bytes=64) for _ in range(30)]
    before = len(os.listdir("/proc/self/task"))
    waiting = await begun(asyncio.gather(*(rx.recv_async() for _, rx in rings)))
    assert len(os.listdir("/proc/self/task")) <= before + 1
    for number, (tx, _) in enumerate(rings):
        tx.send(number)
    assert await waiting == list(range(30))


@in_a_loop
async def test_a_peer_that_is_out_of_descriptors_is_polled_for(peer):
    child = peer("""
        import resource
        with warpring.Producer.open("short", 60) as tx:
            tx.send(0)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            print("short")
            for number in range(1, 4):
                time.sleep(0.1)
                tx.send(number)
                tx.flush(60)
    """)
    with warpring.Consumer.create("short") as rx:
        child.hear()
        assert [await asyncio.wait_for(rx.recv_async(), 20) for _ in range(4)] == [0, 1, 2, 3]
    child.finish()


@in_a_loop
async def test_a_broadcast_wakes_each_consumer_and_waits_for_the_slowest(ring, device):
    tx, first = ring(device, broadcast=True, slots=1)
    await tx.send_async(0)
    sending = await begun(tx.send_async(1))
    with warpring.Consumer.open(tx.name) as late:
        receiving = await begun(late.recv_async())
        assert [await first.recv_async(), await sending, await first.recv_async(), await receiving] == [0, None, 1, 1]


def test_descriptors_follow_messages_and_room(ring, device):
    tx, rx = ring(device, slots=2)
    assert (is_readable(tx), is_readable(rx)) == (True, False)
    for _ in range(3):
        tx.send(1)
        tx.send(2)
        assert is_readable(rx, 10) and not is_readable(tx)
        assert rx.recv() == 1 and is_readable(tx, 10) and is_readable(rx, 10)
        assert rx.recv() == 2
        time.sleep(SHORT)
        with pytest.raises(TimeoutError):
            rx.recv(0)
        assert not is_readable(rx, SHORT)
    tx.close()
    assert is_readable(rx, 10)
    rx.close()
    with pytest.raises(warpring.Closed):
        rx.fileno()


@in_a_loop
async def test_a_listener_accepts_until_it_is_closed(device):
    async def serve():
        async for client in listener:
            await client.send_async(await client.recv_async() + 1)
            await client.producer.flush_async()

    listener = warpring.Listener.bind("door", device=device, **SMALL)
    with pytest.raises(TimeoutError, match="a client"):
        await listener.accept_async(SHORT)
    opening = asyncio.ensure_future(asyncio.to_thread(warpring.Channel.open, "door", LONG, device=device, **SMALL))
    assert not is_readable(listener)
    assert await asyncio.to_thread(is_readable, listener, 10)
    serving, client = asyncio.ensure_future(serve()), await opening
    await client.send_async(1)
    assert await anext(aiter(client)) == 2 and not is_readable(listener)
    listener.close()
    await serving


@in_a_loop
async def test_a_queue_wakes_its_getters(device):
    queues = [warpring.Queue() for _ in range(3)]
    with pytest.raises(queue.Empty):
        await queues[0].get_async(SHORT)
    (await begun(queues[0].get_async())).cancel()
    waiting = await begun(asyncio.gather(*(each.get_async() for each in queues)))
    for each, item in zip(queues, [ramp(4, device), None, ...], strict=True):
        await asyncio.to_thread(each.put, item)
    got = await waiting
    assert got[0].equal(ramp(4, device)) and got[1:] == [None, ...]
    assert not is_readable(queues[0])
    queues[0].put(1)
    assert is_readable(queues[0], 10) and queues[0].get() == 1 and not is_readable(queues[0])
    waiting = await begun(queues[0].get_async())
    queues[0].close()
    with pytest.raises(ValueError, match="closed"):
        await waiting


def test_loops_in_several_threads_and_a_forked_child_share_a_queue():
    async def drain():
        return [item async for item in items()]

    async def items():
        while (item := await jobs.get_async(LONG)) is not None:
            yield item

    jobs, results = warpring.Queue(), warpring.Queue()
    jobs.fileno()
    getters = [multiprocessing.get_context("fork").Process(target=lambda: results.put(asyncio.run(drain())))]
    getters += [threading.Thread(target=lambda: results.put(asyncio.run(drain()))) for _ in range(2)]
    for getter in getters:
        getter.start()
    for item in [*range(3000), None, None, None]:
        jobs.put(item)
        time.sleep(random.random() * 1e-4)
    assert sorted(sum((results.get(timeout=LONG) for _ in getters), [])) == list(range(3000))


def length_of(number):
    return random.Random(number).choice([1, 4, 100, 256, 700, 1024, 1025, 5000])


async def until_done(call, cancelled):
    """Makes the call until it is not cancelled."""
    loop = asyncio.get_running_loop()
    while True:
        task = asyncio.ensure_future(call())
        if random.random() < 0.5:
            loop.call_later(random.choice([0, 0, 0, 1e-5, 1e-4]), task.cancel)
        try:
            return await task
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            cancelled.append(1)


async def send_and_cancel(device, count):
    cancelled = []
    with warpring.Producer.open("cancelled", LONG) as tx:
        for number in range(count):
            value = ramp(length_of(number), device, number)
            await until_done(functools.partial(tx.send_async, value), cancelled)
            value.fill_(-1)
            if number % 200 == 0:
                await asyncio.sleep(0.002)
    print(len(cancelled))


@in_a_loop
async def test_cancelling_both_sides_at_random_loses_and_tears_nothing(peer, device):
    count, cancelled = int(os.environ.get("WARPRING_ASYNC_MESSAGES", 10_000 if device == "cpu" else 2000)), []
    child = peer(f"""
        sys.path.insert(0, {str(pathlib.Path(__file__).parent)!r})
        import asyncio, test_async
        asyncio.run(test_async.send_and_cancel({device!r}, {count}))
    """)
    with warpring.Consumer.create("cancelled", device=device, **SMALL) as rx:
        for number in range(count):
            got = torch.empty(length_of(number), dtype=torch.int32, device=device)
            call = functools.partial(rx.recv_into_async, got) if number % 2 else rx.recv_async
            result = await until_done(call, cancelled)
            assert (got if result is None else result).equal(ramp(len(got), device, number)), number
        with pytest.raises(warpring.Closed):
            await rx.recv_async()
    theirs = int(child.hear())
    print(f"{len(cancelled)} receives and {theirs} sends were cancelled")
    assert min(len(cancelled), theirs) > count / 200
    child.finish()


def test_a_flush_fails_if_a_gathered_message_is_never_received(ring):
    tx, rx = ring(slots=2, slot_bytes=1024)
    asyncio.run(tx.send_async(bytes(3000)))
    with pytest.raises(warpring.Mismatch):
        asyncio.run(rx.recv_into_async(bytearray(5)))
    for flush in lambda: tx.flush(SHORT), lambda: asyncio.run(tx.flush_async(SHORT)):
        pytest.raises(TimeoutError, flush)
    rx.close()
    pytest.raises(warpring.Closed, tx.flush)


def test_the_newest_message_is_the_newest_that_is_whole(ring):
    tx, rx = ring(slots=4, slot_bytes=1024)
    tx.send(b"oldest"), tx.send(b"old")
    asyncio.run(tx.send_async(bytes(1 << 20)))
    time.sleep(0.2)
    assert asyncio.run(rx.recv_async(0, newest=True)) == b"old"


@pytest.mark.parametrize("first", [0, 1])
def test_a_send_wakes_while_another_thread_s_loop_flushes(ring, first):
    for _ in range(5):
        tx, rx = ring(slots=4, slot_bytes=1024)
        for number in range(4):
            tx.send(number)
        threads = [threading.Thread(target=asyncio.run, args=[call]) for call in (tx.send_async(4), tx.flush_async())]
        for thread in threads[first], threads[1 - first]:
            thread.start()
            time.sleep(0.05)
        assert rx.recv() == 0
        threads[0].join(5)
        assert not threads[0].is_alive() and [rx.recv() for _ in range(4)] == [1, 2, 3, 4]
        threads[1].join()
