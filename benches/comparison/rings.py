"""The cases of `warpring bench` between two processes, interleaved with their floors and peers."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from .part import Choice, Part
from .runner import MODES, Runner
from .tables import GIB, KIB, MIB, NUMBER, verdict

ROUND_TRIP, EAGER, GRAPH = NUMBER + " us", "eager " + NUMBER, "graph " + NUMBER
# The floors use at least a block for each SM.
ALL_BLOCKS = "--blocks 132"
# NVSHMEM lets two processes share a GPU only if their shares of it add up to no more than the whole.
VARIABLES = {"nvshmem_peer": {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50"}}


@dataclass(frozen=True)
class Row:
    """One of warpring's figures against one reference. A bar is on ours / theirs."""

    mode: str
    case: str
    size: int
    reference: str
    pattern: str
    bar: str = ""
    flags: str = ""

    @property
    def program(self) -> str:
        return self.reference.split()[0]


def nccl(mode: str, size: int, rounds: int, bar: str = "") -> Row:
    return Row(mode, "stream-graph", size, f"nccl_peer {rounds}", f"round trip {size} B: .*? graph {NUMBER}", bar)


def nccl_all_reduce(mode: str, size: int, rounds: int, speed_up: float | None) -> Row:
    bar = f"<= {1 / speed_up:.3f}" if speed_up else ""
    return Row(mode, "all-reduce", size, f"nccl_peer {rounds}", f"all-reduce {size} B: .*? graph {NUMBER}", bar)


ALL_REDUCE_SIZES = (4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB)
ROWS = [
    Row("cpu", "host", 8, "bare_word", NUMBER, "<= 1.2"),
    Row("cpu", "host", 8, "iceoryx2-peer", NUMBER, "<= 1"),
    Row("time-sliced", "stream", 4 * KIB, "floor stream park 4 100", EAGER, "<= 1.1"),
    Row("time-sliced", "stream-graph", 4 * KIB, "floor stream park 4 100", GRAPH, "<= 1.1"),
    nccl("time-sliced", 4 * KIB, 10),
    *(nccl_all_reduce("time-sliced", size, 10, 8 if size < 256 * MIB else None) for size in ALL_REDUCE_SIZES),
    *(nccl_all_reduce("mps", size, 200, 1.3) for size in ALL_REDUCE_SIZES),
    Row("mps", "kernel", 8, "floor spin procs packet 100000", ROUND_TRIP, "<= 1.5"),
    Row("mps", "kernel", 8, "nvshmem_peer 100000", f"put with signal: {NUMBER}"),
    Row("mps", "cpu-kernel", 8, "floor cpu packet 100000", ROUND_TRIP, "<= 1.3"),
    Row("mps", "stream", 8, "floor launches procs 1000", EAGER, "<= 1.3"),
    Row("mps", "stream-graph", 8, "floor launches procs 1000", GRAPH, "<= 1.5"),
    *(
        Row("mps", "stream-graph", size * KIB, f"floor stream spin {size} 200", GRAPH, "<= 1.3")
        for size in (4, 64, 1024, 16384)
    ),
    *(nccl("mps", size, 200, "<= 0.6") for size in (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB)),
    Row("mps", "in-place", 64 * MIB, "floor launches procs 1000", EAGER, "<= 3"),
    Row("mps", "bandwidth", GIB, "floor ring procs sys 132 64 2", NUMBER + " GB/s", ">= 0.85", ALL_BLOCKS),
    Row("mps", "bandwidth", GIB, "floor ring procs sys 132 64 2", NUMBER + " GB/s"),
    Row("mps", "host-to-gpu", GIB, "floor copy", f"from host {NUMBER}", ">= 0.8"),
]


def chosen(choice: Choice) -> list[Row]:
    return [row for row in ROWS if row.mode in choice.modes and row.case in choice.cases]


def measure(runner: Runner, rows: list[Row]) -> Iterator[tuple[Row, float, float]]:
    """One figure for each row and its reference. Each program runs once."""
    ours = {}
    for flags in dict.fromkeys(row.flags for row in rows):
        cases = [f"--case={case}" for case in dict.fromkeys(row.case for row in rows if row.flags == flags)]
        for result in runner.bench(*cases, *flags.split()):
            ours[flags, result["case"], result["bytes"]] = result.get("us", result.get("gbps"))
    theirs: dict[str, str] = {}
    for row in rows:
        if row.reference not in theirs:
            theirs[row.reference] = runner.reference(row.reference, **VARIABLES.get(row.program, {}))
        if not (found := re.search(row.pattern, theirs[row.reference])):
            runner.fail(f"`{row.reference}` gave no figure for {row.case}, {row.size} B")
        elif figure := ours.get((row.flags, row.case, row.size)):
            yield row, figure, float(found[1])


def run(runner: Runner, choice: Choice) -> None:
    for mode in choice.modes:
        if not (rows := [row for row in chosen(choice) if row.mode == mode and runner.programs.has(row.program)]):
            continue
        samples: dict[Row, list[tuple[float, float]]] = defaultdict(list)
        with runner.mode(mode):
            # The CPU figures are the noisiest, and the cheapest.
            for _ in range(choice.repeats * (5 if mode == "cpu" else 1)):
                for row, ours, theirs in measure(runner, rows):
                    samples[row].append((ours, theirs))
                # A program that gave no figure may have hung, and would again.
                rows = list(samples)
        for row, pairs in samples.items():
            ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
            spread = "-".join(f"{pick(one / other for one, other in pairs):.2f}" for pick in (min, max))
            print(
                f"{mode:11} {row.case + ' ' + row.flags:22} {row.size:>10} B {ours:9.3f} /{theirs:9.3f} "
                f"{row.reference:30} = {ours / theirs:.3f} ({spread}) {verdict(row.bar, ours / theirs)}",
                flush=True,
            )


CASES = tuple(dict.fromkeys(row.case for row in ROWS))
PART = Part(CASES, MODES, run, lambda choice: [row.program for row in chosen(choice)], repeats=3)
