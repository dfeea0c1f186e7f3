"""Event loops and kernels in Python, beside what each replaces."""

from .part import Choice, Part
from .runner import Runner, json_lines
from .tables import Cell, Samples, print_table, ratio

MODE_OF = {"loop-trip": "cpu", "loop-idle": "time-sliced", "loop-serving": "time-sliced", "python-kernels": "mps"}
LABELS = {
    "trip": "A 4 KiB CPU tensor there and back under asyncio, µs; beside pipes",
    "idle cpu": "100 idle receivers on host rings, % of a core",
    "idle cuda": "100 idle receivers on GPU rings, % of a core",
    "serving": "Requests a second from eight clients; beside PyTorch's queues",
    "cupy": "8 B there and back between CuPy kernels, µs; beside Rust",
    "triton": "8 B there and back between Triton kernels, µs; beside Rust",
}


def measure(runner: Runner, case: str, figures: Samples) -> None:
    if case == "python-kernels":
        rows = json_lines(runner.script("benches/python_kernels.py"))
        rust = [row["us"] for row in runner.bench("--case=kernel") if row["bytes"] == 8]
        rows += [{"case": way, "who": "reference", "value": us} for us in rust for way in ("cupy", "triton")]
    else:
        rows = json_lines(runner.script("benches/event_loops.py", case.removeprefix("loop-")))
    for row in rows:
        figures.add(row["case"], row["who"], value=float(row["value"]))


def run(runner: Runner, choice: Choice) -> None:
    figures, lines = Samples(), list[list[Cell]]()
    for case in [case for case in choice.cases if MODE_OF[case] in choice.modes] * choice.repeats:
        with runner.mode(MODE_OF[case]):
            measure(runner, case, figures)
    for name, label in LABELS.items():
        if (ours := figures.median(name, "warpring")) is not None:
            lines.append([label, ours, reference := figures.median(name, "reference"), ratio(ours, reference)])
    print_table(["", "warpring", "Reference", "Ratio"], lines)


PART = Part(tuple(MODE_OF), ("cpu", "time-sliced", "mps"), run)
