"""What an operation costs, and the memory that is held, in a fresh process and after ten times the usual load.

backlog      a 64 KiB put and get, after 20,000 such items have waited at once
holes        an allocation in a pool, among 100,000 holes that are too small for it. Fresh is 10,000
loans        an allocation and a share, beside 2,000 loans that are open. Fresh is 200
connections  a ring that is made, used for one share and dropped, after 5,000 of those
graph        on a GPU: 16 MiB from a pool, and a ring that comes and goes, beside a group that has been captured
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import warpring

PASSES = 7


def resident_mib() -> float:
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) / 1024


def measure(case: str, who: str, step: Callable[[], object], count: int, memory: Callable[[], float]) -> None:
    def microseconds() -> float:
        started = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - started) / count * 1e6

    for unit, value in ("µs", statistics.median(microseconds() for _ in range(PASSES))), ("MiB", memory()):
        print(json.dumps({"case": f"{case}, {unit}", "who": who, "value": value}), flush=True)


def backlog() -> None:
    items, tensor = warpring.Queue[Any](), torch.ones(16 << 10)

    def step() -> None:
        items.put(tensor)
        items.get()

    measure("backlog", "fresh", step, 2000, resident_mib)
    for _ in range(20_000):
        items.put(tensor)
    assert all(items.get()[-1] == 1 for _ in range(20_000))
    time.sleep(3)
    measure("backlog", "grown", step, 2000, resident_mib)


def holes() -> None:
    def among(who: str, count: int) -> None:
        pool = warpring.MemoryPool()
        arrays = [pool.empty(512, "uint8") for _ in range(2 * count)]
        del arrays[::2]
        # For each thousand arrays that have been made.
        measure(
            "holes", who, lambda: pool.empty(1024, "uint8"), 2000, lambda: pool.reserved_bytes / count / 2**21 * 1e3
        )

    among("fresh", 10_000)
    among("grown", 100_000)


def loans() -> None:
    def beside(who: str, count: int) -> None:
        pool, rings = warpring.MemoryPool(), [ends(name, "cpu", 4096) for name in ("late", "prompt")]
        for _ in range(count):
            rings[0][0].share(pool.empty(512, "uint8"))

        def step() -> None:
            loan = rings[1][0].share(pool.empty(4096, "uint8"))
            rings[1][1].recv()
            loan.wait()

        measure("loans", who, step, 2000, resident_mib)
        for tx, rx in rings:
            tx.abort()
            rx.close()

    beside("fresh", 200)
    beside("grown", 2000)


def ends(name: str, device: str, slots: int) -> tuple[warpring.Producer, warpring.Consumer]:
    tx = warpring.Producer.create(f"growth-{name}", device=device, slots=slots, slot_bytes=1024)
    return tx, warpring.Consumer.open(tx.name, 30)


def pass_through_a_ring(array: Any, device: str) -> None:
    tx, rx = ends("passing", device, 16)
    with rx, tx:
        tx.share(array)
        assert len(rx.recv()) == len(array)


def connections() -> None:
    array = warpring.MemoryPool().empty(4096, "uint8")
    measure("connections", "fresh", lambda: pass_through_a_ring(array, "cpu"), 70, resident_mib)
    for _ in range(5000):
        pass_through_a_ring(array, "cpu")
    measure("connections", "grown", lambda: pass_through_a_ring(array, "cpu"), 70, resident_mib)


def graph() -> None:
    pool, values = warpring.MemoryPool("cuda:0"), torch.ones(1024, device="cuda")
    group, lent = warpring.Group.join("growth", 0, 1, device="cuda:0"), pool.empty(4096, torch.uint8)

    def used_mib() -> float:
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**20

    def both(who: str) -> None:
        measure(
            "graph, pool",
            who,
            lambda: pool.empty(16 << 20, torch.uint8).fill_(1),
            200,
            lambda: pool.reserved_bytes / 2**20,
        )
        measure("graph, rings", who, lambda: pass_through_a_ring(lent, "cuda:0"), 30, used_mib)

    group.all_reduce(values)
    both("fresh")
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        group.all_reduce(values)
    captured.replay()
    both("grown")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (backlog, holes, loans, connections, graph)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    cases[parser.parse_args().case]()
