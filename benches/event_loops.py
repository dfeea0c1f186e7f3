"""warpring under asyncio, beside what it replaces. Each case prints JSON lines, and checks what arrives.

trip     a 4 KiB CPU tensor there and back between two loops, beside the same bytes through two pipes
idle     the share of a core that 100 waiting receivers take, on the host and on a GPU
serving  eight clients send 4 KiB CUDA tensors and wait for each answer, beside torch.multiprocessing's queues
"""

import argparse
import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import torch
from queues import FORK_SERVER, report

import warpring

ROUNDS, PASSES, BYTES = 2000, 7, 4096
CLIENTS, REQUESTS = 8, 150
Step = Callable[..., Awaitable[Any]]


async def pipe_ends(reading: Any, writing: Any) -> tuple[Step, Step]:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), reading)
    transport, _ = await loop.connect_write_pipe(asyncio.Protocol, writing)

    async def send(payload: bytes) -> None:
        transport.write(payload)

    return send, lambda: reader.readexactly(BYTES)


async def echo_all(pipes: Any) -> None:
    channel = warpring.Channel.open("trip", 60)
    for send, recv in [(channel.send_async, channel.recv_async), await pipe_ends(*pipes)] * PASSES:
        for _ in range(ROUNDS):
            await send(await recv())


def echo(*pipes: Any) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[1::2])
    asyncio.run(echo_all(pipes))


async def trip() -> None:
    there, back = FORK_SERVER.Pipe(duplex=False), FORK_SERVER.Pipe(duplex=False)
    peer = FORK_SERVER.Process(target=echo, args=(there[0], back[1]))
    peer.start()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[::2])
    channel, tensors = warpring.Channel.create("trip", 60), torch.rand(ROUNDS, BYTES // 4)
    ways: Any = {
        "warpring": (channel.send_async, channel.recv_async, list(tensors)),
        "reference": (*await pipe_ends(back[0], there[1]), [row.numpy().tobytes() for row in tensors]),
    }
    samples: dict[str, list[float]] = {who: [] for who in ways}
    for who, (send, recv, sent) in [*ways.items()] * PASSES:
        echoes, started = [], time.perf_counter()
        for each in sent:
            await send(each)
            echoes.append(await recv())
        samples[who].append((time.perf_counter() - started) / ROUNDS * 1e6)
        assert torch.equal(torch.stack(echoes), tensors) if who == "warpring" else echoes == sent, "wrong data"
    peer.join()
    for who, times in samples.items():
        report("trip", who, statistics.median(times))


def send_late(device: str, count: int, go: Any) -> None:
    ends = [warpring.Producer.open(f"idle-{device}-{number}", 60) for number in range(count)]
    for _ in range(2):
        for number, end in enumerate(ends):
            end.send(torch.tensor([number], device=device))
        go.recv()
    for end in ends:
        end.close()


async def idle() -> None:
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        ends = [
            warpring.Consumer.create(f"idle-{device}-{n}", slots=2, slot_bytes=64, device=device) for n in range(100)
        ]
        go, theirs = FORK_SERVER.Pipe()
        peer = FORK_SERVER.Process(target=send_late, args=(device, len(ends), theirs))
        peer.start()
        await asyncio.gather(*(end.recv_async(60) for end in ends))
        started, used = time.monotonic(), time.process_time()
        waiting = asyncio.gather(*(end.recv_async(60) for end in ends))
        await asyncio.sleep(3)
        report(f"idle {device}", "warpring", (time.process_time() - used) / (time.monotonic() - started) * 100)
        go.send(None)
        assert [got.item() for got in await waiting] == list(range(len(ends))), "wrong data"
        go.send(None)
        peer.join()


def ask(number: int, orders: Any, requests: Any, answers: Any) -> None:
    server, start = (
        warpring.Channel.open("serving", 60, device="cuda"),
        torch.full((1024,), number, device="cuda").int(),
    )
    for who in iter(orders.get, None):
        value = start
        for _ in range(REQUESTS):
            if who == "warpring":
                server.send(value + 1)
                value = server.recv(60)
            else:
                requests.put((number, value + 1))
                value = answers.get(timeout=60)
        assert value.eq(number + 2 * REQUESTS).all(), "wrong data"
        del value


async def answer_all(client: warpring.Channel) -> None:
    for _ in range(REQUESTS):
        await client.send_async(await client.recv_async(60) + 1)


async def serving() -> None:
    requests, answers = FORK_SERVER.Queue(), [FORK_SERVER.Queue() for _ in range(CLIENTS)]
    orders = [FORK_SERVER.SimpleQueue() for _ in range(CLIENTS)]
    peers = [FORK_SERVER.Process(target=ask, args=(n, orders[n], requests, answers[n])) for n in range(CLIENTS)]
    with warpring.Listener.bind("serving", device="cuda") as listener:
        for peer in peers:
            peer.start()
        clients = [await listener.accept_async(60) for _ in peers]
    samples: dict[str, list[float]] = {"warpring": [], "reference": []}
    for who in [*samples] * 3:
        started = time.perf_counter()
        for each in orders:
            each.put(who)
        if who == "warpring":
            await asyncio.gather(*map(answer_all, clients))
        else:
            for _ in range(CLIENTS * REQUESTS):
                number, value = requests.get(timeout=60)
                answers[number].put(value + 1)
                del value
        torch.cuda.synchronize()
        samples[who].append(CLIENTS * REQUESTS / (time.perf_counter() - started))
    for each in orders:
        each.put(None)
    for peer in peers:
        peer.join()
    assert all(peer.exitcode == 0 for peer in peers), "a client failed"
    for who, rates in samples.items():
        report("serving", who, statistics.median(rates))


CASES = {"trip": trip, "idle": idle, "serving": serving}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    FORK_SERVER.set_forkserver_preload(["torch", "warpring"])
    asyncio.run(CASES[parser.parse_args().case]())
