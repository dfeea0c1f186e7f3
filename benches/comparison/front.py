"""An unchanged NCCL program, alone and under `warpring run`."""

import re
import statistics
import tempfile

from .links import SIZES
from .part import Choice, Part
from .runner import Runner
from .tables import NUMBER, Cell, Samples, print_table, ratio, show_size, verdict

SUMS_AND_GATHERS = ("all_reduce", "all_gather", "reduce_scatter")
CALLS = (*SUMS_AND_GATHERS, "broadcast", "shift", "all_to_all")
PATHS = {"run": {}, "run-through-host": {"THROUGH_HOST": "1", "WARPRING_PATH": "host"}}
WAYS = ("replayed", "eager")


def both(runner: Runner, line: str, variables: dict[str, str]) -> list[str]:
    """Its output alone, and then under a `warpring run` that has nothing cached."""
    with tempfile.TemporaryDirectory() as cache:
        launchers = [], [runner.warpring, "run", "--"]
        return [runner.reference(line, launcher, XDG_CACHE_HOME=cache, **variables) for launcher in launchers]


def print_calls(runner: Runner, case: str, choice: Choice) -> None:
    times, line = Samples(), rf"^nccl (\w+) \d ranks (\d+) B: eager {NUMBER} us, graph {NUMBER} us"
    for ranks in choice.ranks * choice.repeats:
        for side, output in enumerate(both(runner, f"nccl_ranks {ranks}", PATHS[case])):
            for call, size, eager, replayed in re.findall(line, output, re.M):
                for way, us in zip(WAYS, (replayed, eager), strict=True):
                    times.add(side, way, call, ranks, int(size), value=float(us))
    rows = [(call, ranks) for call in CALLS for ranks in choice.ranks]
    cells = [(way, *row, size) for way in WAYS for row in rows for size in SIZES]
    gains = {cell: gain for cell in cells if (gain := ratio(times.median(0, *cell), times.median(1, *cell)))}
    for way in WAYS:
        lines: list[list[Cell]] = [[*row, *(gains.get((way, *row, size)) for size in SIZES)] for row in rows]
        print_table([f"{case}, {way}: times faster", "Ranks", *map(show_size, SIZES)], lines, labels=2)
    bars = list[list[Cell]]()
    for way in WAYS:
        own = {cell[1:]: gain for cell, gain in gains.items() if cell[0] == way}
        if small := [gain for (call, _, size), gain in own.items() if call in SUMS_AND_GATHERS and size < SIZES[-1]]:
            mean, (call, ranks, size) = statistics.geometric_mean(small), min(own, key=lambda cell: own[cell])
            bar, worst = ">= 3" if (case, way) == ("run", "replayed") else "", own[call, ranks, size]
            bars.append([f"Sums and gathers up to 2 MiB, {way}", mean, "", verdict(bar, mean)])
            bars.append(
                [f"The worst, {way}", worst, f"{call}, {ranks} ranks, {show_size(size)}", verdict(">= 0.95", worst)]
            )
    print_table([case, "Times faster", "At", "Bar"], bars)


def print_joins(runner: Runner, counts: list[int]) -> None:
    lines = list[list[Cell]]()
    for ranks in counts:
        found = (
            re.findall(rf"^join: {NUMBER} ms, {NUMBER} MiB", text, re.M)
            for text in both(runner, f"nccl_join {ranks}", {})
        )
        if added := [
            [float(own) - float(its) for its, own in zip(*pair, strict=True)] for pair in zip(*found, strict=False)
        ]:
            first, later, most = (
                added[0][0],
                statistics.median(ms for ms, _ in added[1:]),
                max(size for _, size in added),
            )
            lines.append(
                [ranks, first, verdict("<= 2000", first), later, verdict("<= 100", later), most, verdict("<= 64", most)]
            )
    print_table(["Added to a communicator: ranks", "The first, ms", "Bar", "Later, ms", "Bar", "MiB", "Bar"], lines)


def run(runner: Runner, choice: Choice) -> None:
    with runner.mode("mps"):
        for case in choice.cases:
            if case in PATHS:
                print_calls(runner, case, choice)
            else:
                print_joins(runner, choice.ranks)


def needs(choice: Choice) -> list[str]:
    return ["nccl_ranks" if case in PATHS else "nccl_join" for case in choice.cases]


PART = Part((*PATHS, "run-join"), ("mps",), run, needs)
