"""warpring's queues beside PyTorch's own. Each case prints JSON lines, and checks what arrives.

trip    a 4 KiB CPU tensor there and back between two processes
cuda    4 KiB CUDA tensors from one putter and from eight, to one getter. They are ready, or each is fresh from a kernel
loader  batches of images that cost nothing, from a DataLoader's workers to the GPU, or without one to the CPU
"""

import argparse
import itertools
import json
import mmap
import os
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.multiprocessing
from torch.utils.data import DataLoader, Dataset, get_worker_info

import warpring

SPAWN: Any = torch.multiprocessing.get_context("spawn")
FORK_SERVER: Any = torch.multiprocessing.get_context("forkserver")
WARM_UP, ROUNDS, PASSES, ITEMS = 3, 1000, 5, 600
IMAGE, SHADES = (3, 224, 224), 61
# Samples in a batch, their type, and batches in an epoch.
EPOCHS = ((8, torch.uint8, 1000), (256, torch.uint8, 160), (256, torch.float32, 64))


def report(case: str, who: str, value: float) -> None:
    print(json.dumps({"case": case, "who": who, "value": value}), flush=True)


def echo(pairs: dict[str, Any]) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[1::2])
    for there, back in [*pairs.values()] * PASSES:
        for _ in range(WARM_UP + ROUNDS):
            back.put(there.get())
    # The stock queue's tensors die with the process that put them.
    pairs["warpring"][0].get()


def trip() -> None:
    pairs: dict[str, Any] = {"warpring": (warpring.Queue(), warpring.Queue()), "stock": (SPAWN.Queue(), SPAWN.Queue())}
    peer, cores = SPAWN.Process(target=echo, args=(pairs,)), sorted(os.sched_getaffinity(0))
    peer.start()
    os.sched_setaffinity(0, cores[::2])
    samples: dict[str, list[float]] = {who: [] for who in pairs}
    for who, (there, back) in [*pairs.items()] * PASSES:
        sent, echoes = [torch.full((1024,), float(number)) for number in range(WARM_UP + ROUNDS)], []
        for done, tensor in enumerate(sent):
            if done == WARM_UP:
                started = time.perf_counter()
            there.put(tensor)
            echoes.append(back.get())
        samples[who].append((time.perf_counter() - started) / ROUNDS * 1e6)
        assert torch.equal(torch.stack(echoes), torch.stack(sent)), "wrong data"
    pairs["warpring"][0].put(None)
    peer.join()
    os.sched_setaffinity(0, cores)
    for who, times in samples.items():
        report("trip", who, statistics.median(times))


def put_on_request(queues: dict[str, Any], requests: Any) -> None:
    def make(number: int) -> torch.Tensor:
        return torch.full((1024,), number, dtype=torch.int32, device="cuda")

    ready = [make(number) for number in range(ITEMS)]
    for who, kind, numbers in iter(requests.get, None):
        for number in numbers:
            queues[who].put(ready[number] if kind == "ready" else make(number))


def items_a_second(queues: dict[str, Any], who: str, kind: str, putters: list[Any]) -> float:
    total, started = torch.zeros(1024, dtype=torch.int32, device="cuda"), time.perf_counter()
    for first, requests in enumerate(putters):
        requests.put((who, kind, range(first, ITEMS, len(putters))))
    for _ in range(ITEMS):
        total += queues[who].get(timeout=60)
    assert total.eq(sum(range(ITEMS))).all(), "wrong data"
    return ITEMS / (time.perf_counter() - started)


def cuda() -> None:
    FORK_SERVER.set_forkserver_preload(["torch", "warpring"])
    queues = {"warpring": warpring.Queue(), "stock": FORK_SERVER.Queue()}
    putters: list[Any] = [warpring.Queue() for _ in range(8)]
    processes = [FORK_SERVER.Process(target=put_on_request, args=(queues, requests)) for requests in putters]
    for process in processes:
        process.start()
    for who in queues:
        items_a_second(queues, who, "ready", putters)
        for kind, count in itertools.product(("ready", "fresh"), (1, 8)):
            rates = [items_a_second(queues, who, kind, putters[:count]) for _ in range(3)]
            report(f"cuda {kind} {count}", who, statistics.median(rates))
    for requests in putters:
        requests.put(None)
    for process in processes:
        process.join()


class Images(Dataset[torch.Tensor]):
    def __init__(self, dtype: torch.dtype, length: int) -> None:
        self.shades, self.length = [torch.full(IMAGE, shade, dtype=dtype) for shade in range(SHADES)], length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.shades[index % SHADES]


class Floor:
    """Workers stack into memory that was shared and pinned once, and send only where. It lets no batch be kept."""

    DEPTH = 4

    def __init__(self, data: Images, **options: Any) -> None:
        shape = options["num_workers"], self.DEPTH, options["batch_size"], *IMAGE
        memory = mmap.mmap(-1, torch.Size(shape).numel() * data[0].itemsize)
        self.places, self.made = torch.frombuffer(memory, dtype=data[0].dtype).view(shape), 0
        if torch.cuda.is_available():
            runtime: Any = torch.cuda.cudart  # It stays pinned until the process ends.
            runtime().cudaHostRegister(self.places.data_ptr(), self.places.nbytes, 0)
            PINNED.append(self.places)
        self.loader = DataLoader(data, collate_fn=self.stack, **options)

    def stack(self, samples: list[torch.Tensor]) -> tuple[int, int]:
        worker: Any = get_worker_info()
        self.made += 1
        torch.stack(samples, out=self.places[worker.id, self.made % self.DEPTH])
        return worker.id, self.made % self.DEPTH

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self.places[place] for place in self.loader)


PINNED: list[torch.Tensor] = []


def batches_a_second(batches: Iterable[torch.Tensor], size: int) -> float:
    device, ends, started = "cuda" if torch.cuda.is_available() else "cpu", [], time.perf_counter()
    for batch in batches:
        ends.append(batch.to(device, non_blocking=True)[:: size - 1, -1, -1, -1].clone())
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
    rate = len(ends) / (time.perf_counter() - started)
    expected = torch.arange(size * len(ends)).view(-1, size)[:, :: size - 1] % SHADES
    assert torch.stack(ends).cpu().long().equal(expected), "wrong data"
    return rate


def loader() -> None:
    workers, pins = min(8, len(os.sched_getaffinity(0))), torch.cuda.is_available()
    for size, dtype, count in EPOCHS:
        data = Images(dtype, size * count)
        options: Any = {"batch_size": size, "num_workers": workers, "persistent_workers": True}
        for who in ("warpring", "floor", "stock"):
            context = warpring.get_context() if who == "warpring" else None
            batches: Any = (
                Floor(data, **options)
                if who == "floor"
                else DataLoader(data, pin_memory=pins, multiprocessing_context=context, **options)
            )
            batches_a_second(batches, size)
            report(f"loader {size * data[0].nbytes / 1e6:.1f}", who, batches_a_second(batches, size))
            vars(batches).clear()


CASES = {"trip": trip, "cuda": cuda, "loader": loader}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    CASES[parser.parse_args().case]()
