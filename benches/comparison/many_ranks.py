"""Collectives among 2, 4 and 8 ranks under MPS, beside NCCL, FlashInfer, symmetric memory and the floors."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from .part import Choice, Part
from .programs import Unavailable
from .runner import Runner, json_lines
from .tables import KIB, MIB, NUMBER, Cell, Figure, Samples, least, print_table, ratio, show_size, verdict

SIZES = (16 * KIB, 128 * KIB, 512 * KIB, 2 * MIB, 16 * MIB, 128 * MIB)
OTHER_SIZES = (16 * KIB, 2 * MIB, 128 * MIB)
FUSED_SIZES, ROW_BYTES = SIZES[:3], 16 * KIB
OTHERS = ("all_gather", "reduce_scatter", "all_to_all", "broadcast")
OPS = ("all_reduce", "all_reduce async", "all_reduce_rms_norm", *OTHERS)

# Who ran, and the ways of which the fastest counts.
Series = tuple[str, ...]
OURS: Series = ("warpring", "all_reduce")
NCCL: Series = ("nccl", "all_reduce")
SYMM: Series = ("symm", "all_reduce one-shot", "all_reduce two-shot")
STAGED: Series = ("floor", "one-shot", "two-shot")
FLASHINFER: Series = ("floor", "flashinfer")
POOLED: Series = ("warpring", "all_reduce pooled")
SHARED: Series = ("floor", "shared")
FUSED: Series = ("warpring", "all_reduce_rms_norm")
FLASHINFER_FUSED: Series = ("floor", "flashinfer-fused")

ALL_REDUCE_ROWS = {
    "warpring": OURS,
    "warpring, in a pool": POOLED,
    "NCCL": NCCL,
    "PyTorch symmetric memory": SYMM,
    "FlashInfer": FLASHINFER,
    "Floor, staged": STAGED,
    "Floor, shared buffers": SHARED,
}
FUSED_ROWS = {
    "warpring": FUSED,
    "NCCL, then PyTorch's two kernels": ("nccl", "all_reduce_rms_norm"),
    "FlashInfer": FLASHINFER_FUSED,
    "Floor": ("floor", "fused"),
}
NCCL_OVER_OURS = [(("nccl", op), ("warpring", op)) for op in OPS]
BARS: list[tuple[str, Sequence[tuple[Series, Series]], Sequence[int], str]] = [
    ("All-reduce, 16 KiB to 2 MiB, over the staged floor", [(OURS, STAGED)], SIZES[:4], "<= 1.35"),
    ("All-reduce, 16 KiB, over FlashInfer", [(OURS, FLASHINFER)], SIZES[:1], "<= 1.15"),
    ("Fused, over FlashInfer's fused kernel", [(FUSED, FLASHINFER_FUSED)], FUSED_SIZES, "<= 1"),
    ("NCCL's time over ours, every collective, up to 2 MiB", NCCL_OVER_OURS, SIZES[:4], ">= 1.25"),
    ("The same at 16 MiB and 128 MiB", NCCL_OVER_OURS, SIZES[4:], ">= 1.1"),
    ("Two ranks, all-reduce, over symmetric memory", [(OURS, SYMM)], SIZES, "<= 1.1"),
    ("All-reduce in a pool, over the floor with shared buffers", [(POOLED, SHARED)], SIZES[3:], "<= 1.3"),
]


class Times(Samples):
    """The µs of a call that is replayed from a graph."""

    def read_floor(self, output: str) -> None:
        for way, ranks, size, us in re.findall(rf"^floor (\S+) (\d+) ranks (\d+) B: {NUMBER} us, ok$", output, re.M):
            self.add("floor", way, int(ranks), int(size), value=float(us))

    def read_backends(self, output: str) -> None:
        for row in json_lines(output):
            self.add(row["peer"], row["op"], row["ranks"], row["bytes"], value=float(row["graph"]))

    def of(self, series: Series, ranks: int, size: int) -> Figure:
        return least(self.median(series[0], way, ranks, size) for way in series[1:])

    def over(self, one: Series, other: Series, ranks: int, size: int) -> Figure:
        return ratio(self.of(one, ranks, size), self.of(other, ranks, size))


def print_times(
    times: Times, header: list[str], rows: dict[str, Series], counts: list[int], sizes: Sequence[int]
) -> None:
    lines: Iterable[list[Cell]] = (
        [label, ranks, *(times.of(series, ranks, size) for size in sizes)]
        for ranks in counts
        for label, series in rows.items()
    )
    print_table([header[0], "Ranks", *header[1:]], lines, labels=2)


def print_bars(times: Times, counts: list[int]) -> None:
    lines = []
    for label, pairs, sizes, bar in BARS:
        found = [
            (figure, f"{one[1]}, {ranks} ranks, {show_size(size)}")
            for one, other in pairs
            for ranks in counts
            for size in sizes
            if (figure := times.over(one, other, ranks, size))
        ]
        if found:
            low, high = min(found), max(found)
            worst = high if bar.startswith("<=") else low
            lines.append([label, f"{low[0]:.2f} to {high[0]:.2f}", worst[1], verdict(bar, worst[0])])
        else:
            lines.append([label, "not measured", "", bar])
    print_table(["Ratio", "Range", "Worst at", "Bar"], lines)


def print_tables(times: Times, counts: list[int]) -> None:
    sizes = [show_size(size) for size in SIZES]
    print_times(times, ["All-reduce of bf16, µs", *sizes], ALL_REDUCE_ROWS, counts, SIZES)
    rows = [f"{size // ROW_BYTES} × 8,192" for size in FUSED_SIZES]
    print_times(times, ["With residual and RMSNorm, µs", *rows], FUSED_ROWS, counts, FUSED_SIZES)
    others: dict[str, Series] = {f"`{op}`, {who}": (who.lower(), op) for op in OTHERS for who in ("warpring", "NCCL")}
    print_times(times, ["The other collectives, µs", *map(show_size, OTHER_SIZES)], others, counts, OTHER_SIZES)
    ratios = [
        ("All-reduce over the staged floor", OURS, STAGED),
        ("All-reduce over FlashInfer", OURS, FLASHINFER),
        ("All-reduce over symmetric memory", OURS, SYMM),
        ("Fused over FlashInfer", FUSED, FLASHINFER_FUSED),
        *((f"NCCL over warpring, `{one[1]}`", one, other) for one, other in NCCL_OVER_OURS),
    ]
    lines: Iterable[list[Cell]] = (
        [label, ranks, *(times.over(one, other, ranks, size) for size in SIZES)]
        for label, one, other in ratios
        for ranks in counts
    )
    print_table(["Ratio of times", "Ranks", *sizes], lines, labels=2)
    print_bars(times, counts)


def run(runner: Runner, choice: Choice) -> None:
    times, variables = Times(), {}
    peers = [peer for peer in ("warpring", "nccl", "symm") if f"{peer}-collectives" in choice.cases]
    if "nccl" in peers:
        try:
            # This takes the place of the NCCL that PyTorch ships.
            variables["LD_PRELOAD"] = str(runner.programs.nccl())
        except Unavailable as reason:
            runner.programs.leave_out("NCCL's collectives", reason)
            peers.remove("nccl")
    with runner.mode("mps"):
        for _ in range(choice.repeats):
            for ranks in choice.ranks if "floor-collectives" in choice.cases else []:
                times.read_floor(runner.reference(f"reduce_floor {ranks}"))
            if peers:
                times.read_backends(run_backends(runner, peers, choice.ranks, variables))
    print_tables(times, choice.ranks)


def run_backends(runner: Runner, peers: list[str], counts: list[int], variables: dict[str, str]) -> str:
    with tempfile.NamedTemporaryFile() as out:
        runner.script(
            "benches/collectives.py", out.name, *peers, *(f"--ranks={ranks}" for ranks in counts), **variables
        )
        return runner.checked("the rows of collectives.py", Path(out.name).read_text())


CASES = ("warpring-collectives", "nccl-collectives", "symm-collectives", "floor-collectives")
PART = Part(CASES, ("mps",), run, lambda choice: ["reduce_floor"] if "floor-collectives" in choice.cases else [])
