"""A dispatch and a combine under MPS, beside FlashInfer and the floor."""

import re

from .part import Choice, Part
from .runner import Runner, json_lines
from .tables import NUMBER, Cell, Samples, least, print_table, ratio, verdict

ROWS = (1, 8, 32, 128, 4096)
LINES = {
    "warpring": ["flat graph"],
    "FlashInfer": ["flashinfer"],
    "Floor": ["met-inside", "met-between"],
    "warpring, expert-major": ["expert_major graph"],
    "warpring, eager": ["flat eager"],
}


def run(runner: Runner, choice: Choice) -> None:
    times, line = Samples(), rf"^floor (\S+) \d ranks (\d+) rows: {NUMBER} us, ok$"
    with runner.mode("mps"):
        for _ in range(choice.repeats):
            for ranks in choice.ranks:
                for way, rows, us in re.findall(line, runner.reference(f"experts_floor {ranks}"), re.M):
                    times.add(way, ranks, int(rows), value=float(us))
            for row in json_lines(runner.script("benches/experts.py", "--ranks", *map(str, choice.ranks))):
                for how in "graph", "eager":
                    times.add(f"{row['layout']} {how}", row["ranks"], row["rows"], value=float(row[how]))
    lines = list[list[Cell]]()
    for ranks in choice.ranks:
        found = {
            label: [least(times.median(way, ranks, rows) for way in ways) for rows in ROWS]
            for label, ways in LINES.items()
        }
        lines += [[label, ranks, *figures] for label, figures in found.items()]
        bars = list[Cell]()
        for rows, ours, peer, floor in zip(ROWS, found["warpring"], found["FlashInfer"], found["Floor"], strict=True):
            gain, bar = (
                (ratio(peer, ours), f">= {1.6 if rows <= 8 else 1.15}") if peer else (ratio(ours, floor), "<= 1.3")
            )
            bars.append(gain and f"{gain:.2f} {verdict(bar, gain)}")
        lines.append(["FlashInfer's time over ours, or else ours over the floor", ranks, *bars])
    print_table(["A dispatch and a combine, µs, by rows a rank", "Ranks", *map(str, ROWS)], lines, labels=2)


PART = Part(("experts",), ("mps",), run, lambda _: ["experts_floor"])
