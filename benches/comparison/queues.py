"""Queues and DataLoaders, beside PyTorch's own and the loader's floor."""

import contextlib

from .part import Choice, Part
from .runner import Runner, json_lines
from .tables import Cell, Samples, print_table, ratio

TRIP = "A 4 KiB CPU tensor there and back, µs"
PUTTERS = {"1": "one putter", "8": "eight putters"}


def run(runner: Runner, choice: Choice) -> None:
    figures, labels = Samples(), dict[str, None]()
    for mode in choice.modes:
        # Only CUDA items depend on the mode.
        cases = [case for case in choice.cases if case == "queue-cuda" or mode == choice.modes[0]]
        with runner.mode(mode) if cases else contextlib.nullcontext():
            for case in cases * choice.repeats:
                for row in json_lines(runner.script("benches/queues.py", case.removeprefix("queue-"))):
                    labels[label := label_of(row["case"], mode)] = None
                    figures.add(label, row["who"], value=float(row["value"]))
    lines: list[list[Cell]] = []
    for label in labels:
        ours, stock, floor = (figures.median(label, who) for who in ("warpring", "stock", "floor"))
        faster = ratio(stock, ours) if label == TRIP else ratio(ours, stock)
        lines.append([label, ours, stock, faster, floor, ratio(ours, floor)])
    print_table(["", "warpring", "PyTorch's own", "Times faster", "Floor", "Share of the floor"], lines)


def label_of(case: str, mode: str) -> str:
    match case.split():
        case ["cuda", kind, count]:
            return f"4 KiB CUDA tensors a second, {kind}, {PUTTERS[count]}, {mode}"
        case ["loader", megabytes]:
            return f"Batches of {megabytes} MB a second"
    return TRIP


PART = Part(("queue-trip", "queue-cuda", "queue-loader"), ("time-sliced", "mps"), run)
