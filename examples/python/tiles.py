"""A Triton matmul publishes each tile of its output as it finishes, and a kernel in another process puts the tiles in
place meanwhile. It is timed beside the same matmul followed by `send` and `recv_into`. Run it under MPS:

    benches/with-mps python examples/python/tiles.py
"""

import argparse
import multiprocessing
import statistics
import time
from typing import Any

import torch
import triton
import triton.language as tl

import warpring
import warpring.triton as wt

ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
TILE_BYTES = tl.constexpr(128 * 256 * 2)
WAYS = ("tiles", "send", "send, with the receiver's CPU waiting")
ROUNDS, PASSES = 20, 5


@triton.jit
def place_of(tile: tl.tensor, n: tl.constexpr) -> Any:
    """The rows and the columns of a tile."""
    across: tl.constexpr = n // COLUMNS
    return tile // across * ROWS + tl.arange(0, ROWS)[:, None], tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def in_slot() -> Any:
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def matmul(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, ring: tl.tuple, tiles: tl.tensor, n: tl.constexpr, k: tl.constexpr
) -> None:
    """The programs share the tiles. They write to `ring` if there is one, and else to `c`."""
    inner = tl.arange(0, DEPTH)
    if ring is not None:
        first = wt.load_cursor(ring)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        rows, columns = place_of(tile, n)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, k, DEPTH):
            left = tl.load(a + rows * k + start + inner[None, :])
            total = tl.dot(left, tl.load(b + (start + inner[:, None]) * n + columns), total)
        if ring is None:
            tl.store(c + rows * n + columns, total.to(tl.float16))
        else:
            ok, slot = wt.wait_for_credit(ring, first + tile, tl.float16)
            if ok:
                tl.store(slot + in_slot(), total.to(tl.float16))
                wt.publish_slot(ring, first + tile, TILE_BYTES)
    if ring is not None:
        wt.advance_cursor(ring, tiles)


@triton.jit
def collect(ring: tl.tuple, c: tl.tensor, tiles: tl.tensor, n: tl.constexpr) -> None:
    """Each program takes its share of the tiles out of the ring."""
    first = wt.load_cursor(ring)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        ok, slot, _, _ = wt.wait_for_slot(ring, first + tile, tl.float16)
        if ok:
            rows, columns = place_of(tile, n)
            values = tl.load(slot + in_slot())
            wt.release_slot(ring, first + tile)
            tl.store(c + rows * n + columns, values)
    wt.advance_cursor(ring, tiles)


def operands(seed: int, size: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Small integers, so that every product is exact."""
    torch.manual_seed(seed)
    a, b = (torch.randint(-1, 2, shape, device="cuda").half() for shape in [(size.m, size.k), (size.k, size.n)])
    return a, b


def count_tiles(size: argparse.Namespace) -> int:
    return int(size.m // ROWS.value * (size.n // COLUMNS.value))


def count_processors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def consume(size: argparse.Namespace) -> None:
    c, done = torch.empty(size.m, size.n, dtype=torch.float16, device="cuda"), torch.zeros(1, device="cuda")
    ring = warpring.Consumer.create("tiles", slots=size.slots, slot_bytes=TILE_BYTES.value, device="cuda")
    whole = warpring.Channel.open("whole", 60, device="cuda")
    ring.timeout, whole.consumer.post_ahead = 60, True
    with ring.for_kernels() as tiles, whole:
        for seed, way in enumerate(WAYS * PASSES):
            expected, config = torch.matmul(*operands(seed, size)), wt.config_of(tiles)
            whole.send(c.zero_()[0, :2])
            for _ in range(ROUNDS):
                if way == "tiles":
                    collect[(size.programs,)](config, c, count_tiles(size), size.n, num_warps=16)
                else:
                    if way != "send":
                        whole.consumer.peek(60)
                    whole.recv_into(c)
                whole.send(done)
            tiles.synchronize()
            assert torch.equal(c, expected), f"wrong data by {way}"


def produce(size: argparse.Namespace) -> dict[str, list[float]]:
    """Microseconds from a matmul's start until its sender hears that the result is in place."""
    c, done = torch.empty(size.m, size.n, dtype=torch.float16, device="cuda"), torch.zeros(1, device="cuda")
    whole, ring = warpring.Channel.create("whole", 60, device="cuda"), warpring.Producer.open("tiles", 60)
    ring.timeout, whole.consumer.post_ahead = 60, True
    # A program keeps its SM while it waits. If either kernel could fill the GPU, the other might never start.
    left_over, count = count_processors() - size.programs, count_tiles(size)
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    with ring.for_kernels() as tiles, whole:
        for seed, way in enumerate(WAYS * PASSES):
            (a, b), config = operands(seed, size), wt.config_of(tiles) if way == "tiles" else None
            grid = (min(left_over, count) if way == "tiles" else count,)
            whole.recv(60)
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(ROUNDS):
                matmul[grid](a, b, c, config, count, size.n, size.k, num_warps=8, num_stages=3)
                if way != "tiles":
                    whole.send(c)
                whole.recv_into(done)
            torch.cuda.synchronize()
            times[way].append((time.perf_counter() - started) / ROUNDS * 1e6)
            tiles.check()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default, unit in ("m", 4096, ROWS), ("n", 8192, COLUMNS), ("k", 512, DEPTH):
        parser.add_argument(f"-{name}", type=int, default=default, help=f"a multiple of {unit.value}")
    parser.add_argument("--programs", type=int, help="of the consumer [default: a third of the GPU's SMs]")
    parser.add_argument("--slots", type=int, default=256)
    size = parser.parse_args()
    if min(size.m, size.n, size.k) <= 0 or size.m % ROWS.value or size.n % COLUMNS.value or size.k % DEPTH.value:
        parser.error("the sizes must be multiples of a tile's; see --help")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    size.programs = count_processors() // 3 if size.programs is None else size.programs
    if not 0 < size.programs < count_processors():
        parser.error(f"--programs must be from 1 to {count_processors() - 1}")
    consumer = multiprocessing.get_context("spawn").Process(target=consume, args=(size,), daemon=True)
    consumer.start()
    times = produce(size)
    consumer.join()
    assert consumer.exitcode == 0, "the consumer failed"
    for way, samples in times.items():
        # The first pass compiles.
        print(f"{way}: {statistics.median(samples[1:]):.1f} µs")
    print("every result was exact")


if __name__ == "__main__":
    main()
