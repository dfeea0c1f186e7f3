"""Times a first ring, and a first group of 2 and of 8 ranks, on a machine whose driver has nothing cached.

Each figure is the slowest process's, from when all have started CUDA until it has checked a first result.
"""

import multiprocessing
import os
import tempfile
import time
from multiprocessing.synchronize import Barrier

import torch

import warpring


def first_result(
    name: str, rank: int, size: int, is_ring: bool, start: Barrier, times: "multiprocessing.Queue[float]"
) -> None:
    values = torch.ones(1024, device="cuda")
    values.sum().item()
    start.wait()
    begun = time.monotonic()
    if not is_ring:
        group = warpring.Group.join(name, rank, size, device="cuda:0")
        group.all_reduce(values)
    elif rank == 0:
        tx = warpring.Producer.create(name, device="cuda:0")
        tx.send(values)
    else:
        warpring.Consumer.open(name, 60).recv_into(values.zero_())
    if values.sum().item() != 1024 * (1 if is_ring else size):
        print("WRONG RESULT")
    times.put(time.monotonic() - begun)
    start.wait()


def main() -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    fork = multiprocessing.get_context("fork")
    for label, size, is_ring in [("a ring", 2, True), ("2 ranks", 2, False), ("8 ranks", 8, False)]:
        with tempfile.TemporaryDirectory() as folder:
            start, times = fork.Barrier(size, timeout=60), fork.Queue()
            ranks = [
                fork.Process(target=first_result, args=(f"{folder}/first", rank, size, is_ring, start, times))
                for rank in range(size)
            ]
            for rank in ranks:
                rank.start()
            print(f"{label}: {max(times.get(timeout=120) for _ in ranks):.2f} s", flush=True)
            for rank in ranks:
                rank.join()


if __name__ == "__main__":
    main()
