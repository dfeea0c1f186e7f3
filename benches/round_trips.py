"""Round trips of a tensor between two Python processes. The peer adds one to a CUDA tensor, and the sum is checked.

cuda   a channel on GPU 0, with `recv_into` and with `recv`. Run it with and without MPS.
pool   plain PyTorch at its best: buffers shared once, IPC events and a pipe.
symm   PyTorch's symmetric memory, with `put_signal` and `wait_signal`.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

import warpring

SIZES = (8, 4 << 10, 1 << 20, 64 << 20)
WARM_UP, PASSES = 3, 5
SIGNAL_TIMEOUT_MS = 10_000

# A side's way to send a tensor, and to receive one.
Link = tuple[Callable[[Any], object], Callable[[], Any]]


def zeros(size: int) -> torch.Tensor:
    return torch.zeros(size // 4, dtype=torch.int32, device="cuda")


def bounce(link: Link, is_first: bool, size: int, rounds: int) -> float:
    # The addition loads its kernel now, and not behind a pending wait.
    (send, recv), tensor = link, zeros(size).add_(0)
    rounds = rounds if size < 16 << 20 else max(rounds // 10, 5)
    for done in range(WARM_UP + rounds):
        if done == WARM_UP:
            torch.cuda.synchronize()
            started = time.perf_counter()
        if is_first:
            send(tensor)
            tensor = recv()
        else:
            send(recv().add_(1))
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    assert not is_first or bool((tensor == WARM_UP + rounds).all()), "wrong data"
    return seconds / rounds * 1e6


def channel_link(channel: warpring.Channel, size: int, call: str) -> Link:
    local = zeros(size)

    def recv_into() -> Any:
        channel.recv_into(local)
        return local

    return channel.send, recv_into if call == "recv_into" else channel.recv


def cuda_side(rank: int, name: str, rounds: int) -> None:
    meet = warpring.Channel.open if rank else warpring.Channel.create
    for size in SIZES:
        # The default ring, unless it cannot hold the message.
        slots = max(2048, size >> 14)
        with meet(f"{name}-{size}", 60, device="cuda:0", slots=slots) as channel:
            for call in ("recv_into", "recv"):
                times = []
                for _ in range(PASSES):
                    times.append(bounce(channel_link(channel, size, call), rank == 0, size, rounds))
                    channel.synchronize()
                if rank == 0:
                    print(f"{call} {size} B: {statistics.median(times):.1f} us a round trip", flush=True)


def pool_link(size: int, pipe: Connection) -> Link:
    event: Any = torch.cuda.Event
    local, mine, done = zeros(size), zeros(size), event(interprocess=True)
    done.record()
    pipe.send((mine, done.ipc_handle()))
    theirs, handle = pipe.recv()
    ready = event.from_ipc_handle(0, handle)

    def send(tensor: torch.Tensor) -> None:
        mine.copy_(tensor)
        done.record()
        pipe.send_bytes(b"x")

    def recv() -> Any:
        pipe.recv_bytes()
        ready.wait()
        return local.copy_(theirs)

    return send, recv


def symm_link(size: int, peer: int) -> Link:
    import torch.distributed._symmetric_memory as symm

    local, mine = zeros(size), symm.empty(size // 4, dtype=torch.int32, device=torch.device("cuda"))
    world: Any = dist.group.WORLD
    memory = symm.rendezvous(mine, world)
    theirs = memory.get_buffer(peer, (size // 4,), torch.int32)

    def send(tensor: torch.Tensor) -> None:
        theirs.copy_(tensor)
        memory.put_signal(peer, 0, SIGNAL_TIMEOUT_MS)

    def recv() -> Any:
        memory.wait_signal(peer, 0, SIGNAL_TIMEOUT_MS)
        return local.copy_(mine)

    return send, recv


def peer_side(rank: int, kind: str, rounds: int, pipes: list[Connection], folder: str) -> None:
    torch.cuda.set_device(0)
    if kind == "symm":
        os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
        dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=20), world_size=2, rank=rank)
    # Kept until the exit, since the peer has their memory mapped.
    links = []
    for size in SIZES:
        links.append(symm_link(size, 1 - rank) if kind == "symm" else pool_link(size, pipes[rank]))
        us = bounce(links[-1], rank == 0, size, rounds)
        if rank == 0:
            print(f"{kind} {size} B: {us:.1f} us/round trip, ok", flush=True)
        pipes[rank].send_bytes(b"end")
        pipes[rank].recv_bytes()
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["cuda", "pool", "symm"])
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    spawn: Any = torch.multiprocessing.spawn  # type: ignore[attr-defined]
    if arguments.case == "cuda":
        spawn(cuda_side, (f"round-trips-{os.getpid()}", arguments.rounds), nprocs=2)
    else:
        with tempfile.TemporaryDirectory() as folder:
            spawn(peer_side, (arguments.case, arguments.rounds, Pipe(), folder), nprocs=2)
