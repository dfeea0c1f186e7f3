"""What Python users hand between processes on a GPU, beside the floors."""

import re

from .part import Choice, Part
from .runner import Runner, json_lines
from .tables import NUMBER, Cell, Samples, print_table, ratio

# A label, warpring's case, the floor's, and the µs in the label's unit.
ROWS = [
    ("4 KiB round trip with `recv_into`, µs", "recv_into", "enqueued", 1),
    ("The same with `recv`, µs", "recv", "awaited", 1),
    ("The same as a dict of five values, µs", "recv dict", "awaited", 1),
    ("2.5 GB of weights, ms", "weights send", "weights floor", 1000),
    ("The same, shared from a pool, ms", "weights share", "weights floor", 1000),
    ("5 GB of shards cast into a half, ms", "shards assemble", "shards floor", 1000),
    ("The same beside PyTorch's copies by hand, ms", "shards assemble", "shards by hand", 1000),
    ("Assembling 50,000 tensors, beside 5,000, ms", "keys 50000", "keys 5000", 1000),
    ("A loan of 10 GiB, beside one of 1 MiB, µs", "loan large", "loan small", 1),
    ("8,192 pages of 64 KiB, ms", "pages send", "pages floor", 1000),
    ("A DDP step of four ranks, ms", "ddp", "ddp alone", 1000),
]
# With `recv_into` the CPU only enqueues. With `recv` it must wait for the header.
TRIP_FLOORS = {
    "mps": {"enqueued": "floor launches procs 1000", "awaited": "floor hostwait 1000"},
    "time-sliced": {"enqueued": "floor stream park 4 100", "awaited": "floor hostwait 200"},
}


def run(runner: Runner, choice: Choice) -> None:
    times = Samples()
    for mode in choice.modes:
        with runner.mode(mode):
            for _ in range(choice.repeats):
                for row in json_lines(runner.script("benches/handover.py", *choice.cases)):
                    times.add(mode, row["case"], value=float(row["us"]))
                for name, reference in TRIP_FLOORS[mode].items() if "trips" in choice.cases else ():
                    if found := re.search(f": (?:eager )?{NUMBER}", runner.reference(reference)):
                        times.add(mode, name, value=float(found[1]))
    lines = []
    for label, case, floor_case, unit in ROWS:
        line: list[Cell] = [label]
        for mode in choice.modes:
            ours, floor = times.median(mode, case), times.median(mode, floor_case)
            line += [ratio(ours, unit), ratio(floor, unit), ratio(ours, floor)] if ours else [None] * 3
        lines.append(line)
    print_table(["", *(name for mode in choice.modes for name in (f"warpring, {mode}", "Floor", "Ratio"))], lines)


CASES = ("trips", "weights", "shards", "keys", "loans", "pages", "ddp")
PART = Part(CASES, ("time-sliced", "mps"), run, lambda choice: ["floor"] if "trips" in choice.cases else [])
