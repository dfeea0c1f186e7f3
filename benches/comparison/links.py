"""Collectives of ranks that have a GPU each, on virtual GPUs beside NCCL: through host memory, linked, and in pools."""

import json
import re
import statistics
from dataclasses import dataclass

from .part import Choice, Part
from .runner import ROOT, Runner
from .tables import KIB, MIB, NUMBER, Cell, Samples, least, print_table, ratio, show, show_size, verdict

SIZES = (4 * KIB, 16 * KIB, 128 * KIB, 512 * KIB, 2 * MIB, 32 * MIB)
CALLS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")


@dataclass(frozen=True)
class Path:
    title: str
    links: str
    # NCCL's best counts.
    nccl_settings: tuple[dict[str, str], ...]
    # For the worst ratio up to 2 MiB, and at 32 MiB.
    bars: tuple[str, str]
    calls: tuple[str, ...] = CALLS
    flags: tuple[str, ...] = ()


HOST_SETTINGS = tuple({"THROUGH_HOST": "1", **more} for more in ({}, {"NCCL_MIN_CTAS": "8"}, {"NCCL_PROTO": "Simple"}))
PATHS = {
    "through-host": Path("Through host memory", "none", HOST_SETTINGS, (">= 1", ">= 1.2")),
    "linked": Path("Linked GPUs", "all", ({},), (">= 1.5", ">= 1.1")),
    "pooled": Path("Linked, in pools", "all", ({"WINDOWS": "1"},), (">= 1", ">= 1.1"), CALLS[:3], ("--pooled",)),
}
# Each is one run, in which a call goes the first of these ways that it can.
FORCED = (
    "low-latency",
    "low-latency-shared",
    *(f"pulled-{shape},pushed-{shape},pulled-shared-{shape}" for shape in range(4)),
    *(f"pulled-shared-{shape},pushed-shared-{shape},pushed-{shape}" for shape in range(2)),
)


def bench(runner: Runner, path: Path, ranks: int, *flags: str) -> str:
    machine = [str(ROOT / "virtual/with"), f"{ranks}/{path.links}"]
    return runner.output([*machine, runner.warpring, "bench", f"--ranks={ranks}", *flags])


def ours(runner: Runner, path: Path, ranks: int, *flags: str) -> dict[tuple[str, int], float]:
    cells = *(f"--case={call.replace('_', '-')}" for call in path.calls), *(f"--size={size}" for size in SIZES)
    rows = json.loads(bench(runner, path, ranks, "--json", *cells, *path.flags, *flags) or "[]")
    return {(row["case"].replace("-", "_"), row["bytes"]): float(row["us"]) for row in rows}


def measure(runner: Runner, path: Path, choice: Choice) -> Samples:
    times = Samples()
    for ranks in choice.ranks * choice.repeats:
        for cell, us in ours(runner, path, ranks).items():
            times.add("ours", ranks, *cell, value=us)
        for index, settings in enumerate(path.nccl_settings):
            output = runner.reference(f"nccl_ranks {ranks} {' '.join(path.calls)}", **settings)
            for call, size, us in re.findall(rf"^nccl (\w+) \d ranks (\d+) B: .* graph {NUMBER} us", output, re.M):
                times.add(index, ranks, call, int(size), value=float(us))
        floors = runner.reference(f"pcie_floor {ranks}") if path.links == "none" else ""
        for way, size, us in re.findall(rf"^floor (\S+) \d ranks (\d+) B: {NUMBER} us, ok", floors, re.M):
            times.add(way, ranks, int(size), value=float(us))
    return times


def print_path(times: Samples, path: Path, counts: list[int]) -> None:
    lines, ratios = list[list[Cell]](), dict[tuple[str, int, int], float]()
    for call, ranks in ((call, ranks) for call in path.calls for ranks in counts):
        lines.append([f"`{call}`", ranks])
        for size in SIZES:
            us = times.median("ours", ranks, call, size)
            over = ratio(least(times.median(index, ranks, call, size) for index in range(len(path.nccl_settings))), us)
            text = f"{show(us)} ({over:.2f}×)" if over else show(us)
            lines[-1].append(f"**{text}**" if over and over < 1 else text)
            ratios |= {(call, ranks, size): over} if over else {}
    floors = {
        "Floor: all-reduce by kernels": ("packets", "one-step", "two-step"),
        "Floor: copies each way": ("engines",),
    }
    for label, ranks in ((label, ranks) for label in floors for ranks in counts):
        lines.append(
            [label, ranks, *(least(times.median(way, ranks, size) for way in floors[label]) for size in SIZES)]
        )
    print_table([f"{path.title}: µs, and NCCL's time over that", "Ranks", *map(show_size, SIZES)], lines, labels=2)
    bars = list[list[Cell]]()
    for label, bar, sizes in zip(
        ("Worst up to 2 MiB", "Worst at 32 MiB"), path.bars, (SIZES[:-1], SIZES[-1:]), strict=True
    ):
        if found := [(over, cell) for cell, over in ratios.items() if cell[2] in sizes]:
            over, (call, ranks, size) = min(found)
            bars.append([label, over, f"`{call}`, {ranks} ranks, {show_size(size)}", verdict(bar, over)])
    if ratios:
        mean = statistics.geometric_mean(ratios.values())
        bars.append(["Geometric mean", mean, "", verdict(">= 1.5" if path.links == "none" else "", mean)])
    print_table(["NCCL's time over ours", "Ratio", "At", "Bar"], bars)


def print_tuning(runner: Runner, counts: list[int]) -> None:
    lines = list[list[Cell]]()
    for path, ranks in ((PATHS[name], ranks) for name in ("through-host", "linked") for ranks in counts):
        tuned = ours(runner, path, ranks)
        ways = [
            names
            for names in FORCED
            if (ranks > 2 or "shared" not in names.split(",")[0]) and (path.links == "none" or names[-1] not in "123")
        ]
        forced = [ours(runner, path, ranks, f"--way={names}") for names in ways]
        took = re.search(r"tuned in (\d+) ms", bench(runner, path, ranks, "--case=barrier"))
        losses = [(us / min(run.get(cell, us) for run in forced), cell) for cell, us in tuned.items()]
        if took and losses:
            (worst, (call, size)), ms = max(losses), int(took[1])
            mean, at = statistics.geometric_mean(loss for loss, _ in losses), f"`{call}`, {show_size(size)}"
            lines.append([path.title, ranks, mean, worst, at, verdict("<= 1.1", worst), ms, verdict("<= 200", ms)])
    print_table(
        ["Tuned over the best forced way", "Ranks", "Mean", "Worst", "At", "Bar", "Tuning, ms", "Bar"], lines, 2
    )


def run(runner: Runner, choice: Choice) -> None:
    if not (ROOT / "virtual/with").exists():
        return runner.programs.leave_out("the links", "there are no virtual GPUs; run `compare` in a GPU bundle")
    with runner.mode("mps"):
        for case in choice.cases:
            if case in PATHS:
                print_path(measure(runner, PATHS[case], choice), PATHS[case], choice.ranks)
            else:
                print_tuning(runner, choice.ranks)


def needs(choice: Choice) -> list[str]:
    return ["nccl_ranks"] * any(case in PATHS for case in choice.cases) + ["pcie_floor"] * (
        "through-host" in choice.cases
    )


PART = Part((*PATHS, "tuning"), ("mps",), run, needs)
