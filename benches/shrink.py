"""The time from a rank's exit to the end of the survivors' next all-reduce. Never run it under MPS.

The ranks all-reduce 4 KiB in a loop, and one of them is killed. The others go on in each of two ways.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

import warpring
import warpring.torch

TIMEOUT = 60
# An all-reduce, and a way to go on without a rank.
Member = tuple[Callable[[torch.Tensor], object], Callable[[int], object]]


@contextlib.contextmanager
def in_group(path: str, rank: int, size: int, device: str) -> Iterator[Member]:
    groups = [warpring.Group.join(path, rank, size, TIMEOUT, device=device)]
    yield lambda tensor: groups[-1].all_reduce(tensor), lambda _: groups.append(groups[-1].shrink(TIMEOUT))
    groups[-1].close()


@contextlib.contextmanager
def in_backend(path: str, rank: int, size: int, _device: str) -> Iterator[Member]:
    dist.init_process_group("warpring", f"file://{path}", rank=rank, world_size=size)
    yield dist.all_reduce, lambda dead: dist.distributed_c10d.shrink_group([dead])
    dist.destroy_process_group()


WAYS = {"Group.shrink": in_group, "dist.shrink_group": in_backend}


def serve(pipe: Connection, device: str) -> None:
    torch.set_num_threads(1)

    def count_ranks() -> int:
        all_reduce(ones := torch.ones(1024, device=device))
        return int(ones[-1].item())

    for way, path, rank, size in iter(pipe.recv, None):
        with WAYS[way](path, rank, size, device) as (all_reduce, shrink):
            pipe.send(count_ranks())
            try:
                while True:
                    count = count_ranks()
                    assert count == size, "wrong data"
            except warpring.PeerDied as death:
                dead = death.rank
            assert dead is not None
            shrink(dead)
            assert count_ranks() == size - 1, "wrong data"
            pipe.send(time.monotonic())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--kills", type=int, default=5, help="for each way and number of ranks")
    arguments, context = parser.parse_args(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "warpring"])

    def start() -> tuple[Any, Any]:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, arguments.device), daemon=True)
        process.start()
        return process, ours

    def trial(way: str, path: str, size: int, victim: int) -> tuple[float, float]:
        for rank, (_, pipe) in enumerate(ranks[:size]):
            pipe.send((way, path, rank, size))
        assert [pipe.recv() for _, pipe in ranks[:size]] == [size] * size
        time.sleep(0.02)
        killed = time.monotonic()
        ranks[victim][0].kill()
        ranks[victim][0].join()
        exited = time.monotonic()
        done = max(pipe.recv() for rank, (_, pipe) in enumerate(ranks[:size]) if rank != victim)
        ranks[victim] = start()
        return (done - exited) * 1000, (done - killed) * 1000

    ranks = [start() for _ in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        for size, way in ((size, way) for size in (4, 8) for way in WAYS):
            times = [trial(way, f"{folder}/{way}{size}-{kill}", size, kill % size) for kill in range(arguments.kills)]
            exit_ms, kill_ms = map(statistics.median, zip(*times, strict=True))
            print(f"{way}, {size} ranks: {exit_ms:.1f} ms from the exit, {kill_ms:.1f} from the kill")
    for _, pipe in ranks:
        pipe.send(None)


if __name__ == "__main__":
    main()
