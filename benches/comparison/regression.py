"""All-reduce between two ranks, time-sliced and in host memory, beside an earlier build of the command."""

from .part import Choice, Part
from .runner import Runner
from .tables import Cell, Samples, print_table, ratio, show_size, verdict


def run(runner: Runner, choice: Choice) -> None:
    lines: list[list[Cell]] = []
    for mode in choice.modes:
        times, sizes = Samples(), set()
        variables = {"CUDA_VISIBLE_DEVICES": ""} if mode == "cpu" else {}
        with runner.mode(mode):
            for build, command in (("now", runner.warpring), ("before", choice.baseline)) * choice.repeats:
                for row in runner.bench("--case=all-reduce", command=command, **variables):
                    times.add(build, row["bytes"], value=float(row["us"]))
                    sizes.add(row["bytes"])
        for size in sorted(sizes):
            now, before = times.median("now", size), times.median("before", size)
            over = ratio(now, before)
            lines.append([f"{mode}, {show_size(size)}", now, before, over, verdict("<= 1.05", over) if over else ""])
    print_table(["All-reduce, µs", "Now", "Baseline", "Ratio", "Bar"], lines)


PART = Part(("regression",), ("cpu", "time-sliced"), run, repeats=3)
