"""8 bytes there and back between two resident kernels, from CuPy and from Triton. It prints JSON lines. Use MPS."""

import statistics
import time

import cupy
import torch
import triton
import triton.language as tl
from queues import SPAWN, report

import warpring
import warpring.triton as wt

ROUNDS, PASSES = 200_000, 5
SOURCE = """
#include <warpring.cuh>
using namespace warpring;

extern "C" __global__ void __launch_bounds__(1) ping(RingConfig out, RingConfig in, u64* counter, u64 rounds) {
  Producer<Thread> tx(out);
  Consumer<Thread> rx(in);
  u64 word = 0;
  for (u64 round = 0; round < rounds; round++)
    if (tx.send(&word, 8) != Status::Ok || rx.recv(&word, 8) != Status::Ok) return;
  *counter = word;
}

extern "C" __global__ void __launch_bounds__(1) echo(RingConfig out, RingConfig in, u64* counter, u64 rounds) {
  Producer<Thread> tx(out);
  Consumer<Thread> rx(in);
  u64 word;
  for (u64 round = 0; round < rounds && rx.recv(&word, 8) == Status::Ok; round++) word++, tx.send(&word, 8);
}
"""


@triton.jit
def bounce(out: tl.tuple, back: tl.tuple, counter: tl.tensor, rounds: tl.tensor, starts: tl.constexpr) -> None:
    sent, received, word = wt.load_cursor(out), wt.load_cursor(back), tl.cast(0, tl.int64)
    for done in range(rounds):
        if starts:
            wt.send_word(out, sent + done, word)
        _, word = wt.recv_word(back, received + done)
        if not starts:
            wt.send_word(out, sent + done, word + 1)
    tl.store(counter, word)
    wt.advance_cursor(out, rounds)
    wt.advance_cursor(back, rounds)


def play(starts: bool) -> dict[str, list[float]]:
    channel = (warpring.Channel.create if starts else warpring.Channel.open)(
        "words", 60, device="cuda", slots=64, slot_bytes=64
    )
    kernel = cupy.RawKernel(SOURCE, "ping" if starts else "echo", ("-std=c++17", f"-I{warpring.get_include()}"))
    counter = torch.zeros(1, dtype=torch.int64, device="cuda")
    times: dict[str, list[float]] = {"cupy": [], "triton": []}
    with channel.producer.for_kernels() as tx, channel.consumer.for_kernels() as rx:
        tx.timeout = rx.timeout = 60
        for way in [*times] * (1 + PASSES):
            counter.zero_()
            started = time.perf_counter()
            if way == "cupy":
                kernel((1,), (1,), (tx.config, rx.config, cupy.asarray(counter), cupy.uint64(ROUNDS)))
            else:
                bounce[(1,)](wt.config_of(tx), wt.config_of(rx), counter, ROUNDS, starts)
            rx.synchronize()
            times[way].append((time.perf_counter() - started) / ROUNDS * 1e6)
            assert not starts or counter.item() == ROUNDS, "wrong data"
    return times


if __name__ == "__main__":
    peer = SPAWN.Process(target=play, args=(False,))
    peer.start()
    for way, samples in play(True).items():
        # The first pass compiles.
        report(way, "warpring", statistics.median(samples[1:]))
    peer.join()
