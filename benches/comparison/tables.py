"""Medians, ratios and bars, as Markdown tables. A figure that was not measured is `None`, and an empty cell."""

import statistics
from collections.abc import Hashable, Iterable, Sequence

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
NUMBER = r"([\d.]+)"

Figure = float | None
Cell = str | int | Figure


class Samples:
    def __init__(self) -> None:
        self._samples: dict[tuple[Hashable, ...], list[float]] = {}

    def add(self, *key: Hashable, value: float) -> None:
        self._samples.setdefault(key, []).append(value)

    def median(self, *key: Hashable) -> Figure:
        return statistics.median(self._samples[key]) if key in self._samples else None


def least(figures: Iterable[Figure]) -> Figure:
    return min((figure for figure in figures if figure is not None), default=None)


def ratio(one: Figure, other: Figure) -> Figure:
    return one / other if one and other else None


def verdict(bar: str, *ratios: float) -> str:
    """`bar` is like `<= 1.2`, or empty."""
    if not bar:
        return ""
    sign, limit = bar.split()
    holds = max(ratios) <= float(limit) if sign == "<=" else min(ratios) >= float(limit)
    return f"{bar} {'holds' if holds else 'MISSED'}"


def show_size(size: int) -> str:
    unit, name = next(pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size % pair[0] == 0)
    return f"{size // unit} {name}"


def show(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.{2 if cell < 10 else 1 if cell < 100 else 0}f}"
    return "" if cell is None else str(cell)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Cell]], labels: int = 1) -> None:
    """Leaves out each row that has nothing after its labels."""
    lines = [[show(cell) for cell in row] for row in rows if any(row[labels:])]
    if lines:
        text = [f"| {' | '.join(line)} |" for line in (header, *lines)]
        print("", text[0], "|---" * len(header) + "|", *text[1:], sep="\n", flush=True)
