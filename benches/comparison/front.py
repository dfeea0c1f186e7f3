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


def outputs(runner: Runner, line: str, variables: dict[str, str], runs: int) -> list[str]:
    """Its output alone, and then under that many `warpring run`s, of which the first has nothing cached."""
    with tempfile.TemporaryDirectory() as cache:
        launchers = [[], *[[runner.warpring, "run", "--"]] * runs]
        return [runner.reference(line, launcher, XDG_CACHE_HOME=cache, **variables) for launcher in launchers]


def print_calls(runner: Runner, case: str, choice: Choice) -> None:
    times, line = Samples(), rf"^nccl (\w+) \d ranks (\d+) B: eager {NUMBER} us, graph {NUMBER} us"
    for ranks in choice.ranks * choice.repeats:
        for side, output in enumerate(outputs(runner, f"nccl_ranks {ranks}", PATHS[case], 1)):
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
    lines, line = list[list[Cell]](), rf"^join: {NUMBER} ms, {NUMBER} MiB"
    for ranks in counts:
        alone, cold, warm = (re.findall(line, text, re.M) for text in outputs(runner, f"nccl_join {ranks}", {}, 2))
        cases = {
            "The first on a machine": (alone[:1], cold[:1], "<= 2000"),
            "The first in a later process": (alone[:1], warm[:1], "<= 100"),
            "A later one": (alone[1:], warm[1:], "<= 100"),
        }
        for label, (its, own, bar) in cases.items() if alone and cold and warm else ():
            ms, size = (median_of(own, at) - median_of(its, at) for at in range(2))
            lines.append([label, ranks, ms, verdict(bar, ms), size, verdict("<= 64", size)])
    print_table(["Added to a communicator", "Ranks", "ms", "Bar", "MiB", "Bar"], lines, labels=2)


def median_of(rows: list[tuple[str, ...]], column: int) -> float:
    return statistics.median(float(row[column]) for row in rows)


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
