"""A dispatch and a combine under MPS, beside FlashInfer and the floor, and through host memory beside NCCL."""

import re

from .links import HOST_SETTINGS
from .part import Choice, Part
from .runner import Runner, json_lines
from .tables import NUMBER, Cell, Figure, Samples, least, print_table, ratio, verdict

ROWS, ROWS_THROUGH_HOST, ROW_BYTES = (1, 8, 32, 128, 4096), (8, 512), 2 * 7168
LINES = {
    "warpring": ["flat graph"],
    "FlashInfer": ["flashinfer"],
    "FlashInfer, from a tensor": ["flashinfer-copying"],
    "Floor": ["met-inside", "met-between"],
    "warpring, expert-major": ["expert_major graph"],
    "warpring, eager": ["flat eager"],
}


def print_on_one_gpu(runner: Runner, choice: Choice) -> None:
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


def time_nccl(runner: Runner, ranks: int, rows: int, settings: dict[str, str]) -> Figure:
    """Without a switch, every row goes to every rank and back."""
    size = str(ranks * rows * ROW_BYTES)
    output = runner.reference(f"nccl_ranks {ranks} all_gather reduce_scatter", BYTES=size, **settings)
    times = re.findall(rf"graph {NUMBER} us, ok$", output, re.M)
    return sum(map(float, times)) if len(times) == 2 else None


def print_through_host(runner: Runner, choice: Choice) -> None:
    lines, options = list[list[Cell]](), ("--ranks", *map(str, choice.ranks), "--rows", *map(str, ROWS_THROUGH_HOST))
    with runner.mode("mps"):
        for row in json_lines(runner.script("benches/experts.py", *options, WARPRING_PATH="host")):
            if row["layout"] == "flat":
                ranks, rows, ours = row["ranks"], row["rows"], float(row["graph"])
                peer = least(time_nccl(runner, ranks, rows, settings) for settings in HOST_SETTINGS)
                gain = ratio(peer, ours)
                lines.append([ranks, rows, ours, peer, gain, gain and verdict(">= 1.3" * (ranks == 8), gain)])
    print_table(["Through host memory: ranks", "Rows", "µs", "NCCL's", "Times faster", "Bar"], lines, labels=2)


CASES = {"experts": (print_on_one_gpu, "experts_floor"), "experts-through-host": (print_through_host, "nccl_ranks")}


def run(runner: Runner, choice: Choice) -> None:
    for case in choice.cases:
        CASES[case][0](runner, choice)


PART = Part(tuple(CASES), ("mps",), run, lambda choice: [CASES[case][1] for case in choice.cases])
