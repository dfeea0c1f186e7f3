"""Round trips of a tensor between two Python processes. The peer adds one to a CUDA tensor, and the sum is checked.

cuda   a channel on GPU 0, with `recv_into` and with `recv`. Run it with and without MPS.
queue  a 4 KiB CPU tensor through `warpring.Queue` and `torch.multiprocessing.Queue`, in turn.
"""

import argparse
import os
import statistics
import time
from typing import Any

import torch
import torch.multiprocessing

import warpring

SIZES = (8, 4 << 10, 1 << 20, 64 << 20)
WARM_UP, PASSES = 3, 5


def bounce(channel: warpring.Channel, is_first: bool, size: int, rounds: int, allocates: bool) -> float:
    tensor = torch.zeros(size // 4, dtype=torch.int32, device="cuda").add_(0)
    local = torch.zeros_like(tensor)

    def recv() -> Any:
        if allocates:
            return channel.recv()
        channel.recv_into(local)
        return local

    for done in range(WARM_UP + rounds):
        if done == WARM_UP:
            torch.cuda.synchronize()
            started = time.perf_counter()
        if is_first:
            channel.send(tensor)
            tensor = recv()
        else:
            channel.send(recv().add_(1))
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    channel.synchronize()
    assert not is_first or bool((tensor == WARM_UP + rounds).all()), "wrong data"
    return seconds / rounds * 1e6


def cuda_side(rank: int, name: str, rounds: int) -> None:
    meet = warpring.Channel.open if rank else warpring.Channel.create
    for size in SIZES:
        # The default ring, unless it cannot hold the message.
        slots = max(2048, size >> 14)
        with meet(f"{name}-{size}", 60, device="cuda:0", slots=slots) as channel:
            count = rounds if size < 16 << 20 else max(rounds // 10, 5)
            for call in ("recv_into", "recv"):
                us = statistics.median(bounce(channel, rank == 0, size, count, call == "recv") for _ in range(PASSES))
                if rank == 0:
                    print(f"{call} {size} B: {us:.1f} us a round trip", flush=True)


def echo(pairs: list[Any], rounds: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[1::2])
    for _ in range(PASSES):
        for there, back in pairs:
            for _ in range(WARM_UP + rounds):
                back.put(there.get())
    # The stock queue's tensors die with the process that put them.
    pairs[0][0].get()


def queues(rounds: int) -> None:
    context = torch.multiprocessing.get_context("spawn")
    pairs: list[Any] = [(warpring.Queue(), warpring.Queue()), (context.Queue(), context.Queue())]
    peer = context.Process(target=echo, args=(pairs, rounds))
    peer.start()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[::2])
    samples: list[list[float]] = [[], []]
    for _ in range(PASSES):
        for (there, back), times in zip(pairs, samples, strict=True):
            sent = [torch.full((1024,), float(number)) for number in range(WARM_UP + rounds)]
            echoes = []
            for done, tensor in enumerate(sent):
                if done == WARM_UP:
                    started = time.perf_counter()
                there.put(tensor)
                echoes.append(back.get())
            times.append((time.perf_counter() - started) / rounds * 1e6)
            assert torch.equal(torch.stack(echoes), torch.stack(sent)), "wrong data"
    pairs[0][0].put(None)
    peer.join()
    ours, stock = map(statistics.median, samples)
    print(f"warpring.Queue {ours:.1f} us, torch.multiprocessing.Queue {stock:.0f} us: {stock / ours:.0f} times faster")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["cuda", "queue"])
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    if arguments.case == "queue":
        queues(arguments.rounds)
    else:
        options = (f"round-trips-{os.getpid()}", arguments.rounds)
        torch.multiprocessing.spawn(cuda_side, options, nprocs=2)  # type: ignore[attr-defined, no-untyped-call]
