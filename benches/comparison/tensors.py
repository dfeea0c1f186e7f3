"""Round trips of a CUDA tensor from Python, beside the best that PyTorch alone can do."""

import re

from .part import Choice, Part
from .runner import Runner
from .tables import KIB, MIB, NUMBER, Cell, Samples, print_table, ratio, show, show_size, verdict

PEERS = ("pool", "symm")


def line(times: Samples, mode: str, size: int) -> list[Cell]:
    ours, bar = times.median(mode, "recv_into", size), "<= 0.75" if (mode, size) == ("mps", 4 * KIB) else "<= 1.1"
    best, peer = min(((us, peer) for peer in PEERS if (us := times.median(mode, peer, size))), default=(None, ""))
    over = ratio(ours, best)
    beside: list[Cell] = [f"{show(best)} `{peer}`" if best else "", over, verdict(bar, over) if over else ""]
    return [f"{mode}, {show_size(size)}", ours, *beside, times.median(mode, "recv", size)]


def run(runner: Runner, choice: Choice) -> None:
    times = Samples()
    for mode in choice.modes:
        with runner.mode(mode):
            for case in ("cuda", *PEERS) * choice.repeats:
                output = runner.script("benches/round_trips.py", case)
                for way, size, us in re.findall(rf"^(\w+) (\d+) B: {NUMBER} us", output, re.M):
                    times.add(mode, way, int(size), value=float(us))
    lines = (line(times, mode, size) for mode in choice.modes for size in (4 * KIB, 64 * MIB))
    print_table(["Round trip, µs", "`recv_into`", "Best peer", "Ratio", "Bar", "`recv`"], lines)


PART = Part(("tensors",), ("time-sliced", "mps"), run)
