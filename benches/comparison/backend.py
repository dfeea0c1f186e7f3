"""The PyTorch backend beside NCCL under MPS: the calls that no headline shows, and whole training steps."""

import math
import statistics

from .part import Choice, Part
from .programs import Unavailable
from .runner import Runner, json_lines
from .tables import Cell, Samples, print_table, ratio, show_size, verdict

JOB_BARS = {"pipeline": ">= 1.1", "context": ">= 1.4"}
# The backends round their sums differently.
LOSSES_WITHIN = 0.01


def print_calls(runner: Runner, peers: list[str], repeats: int, variables: dict[str, str]) -> None:
    times, calls = Samples(), dict[tuple[str, int, int], None]()
    for _ in range(repeats):
        for row in json_lines(runner.script("benches/breadth.py", *peers, **variables)):
            calls[call := (row["op"], row["ranks"], row["bytes"])] = None
            times.add(row["peer"], *call, value=float(row["us"]))
    lines, ratios = list[list[Cell]](), []
    for op, ranks, size in calls:
        ours, nccl = (times.median(peer, op, ranks, size) for peer in ("warpring", "nccl"))
        # PyTorch's own work bounds a functional collective.
        over, bar = ratio(nccl, ours), ">= 0.9" if "functional" in op else ">= 1"
        lines.append([op, ranks, show_size(size) if size else "", ours, nccl, over, verdict(bar, over) if over else ""])
        ratios += [over] if over else []
    if ratios:
        mean = statistics.geometric_mean(ratios)
        lines.append([f"The geometric mean of {len(ratios)}", "", "", None, None, mean, verdict(">= 2", mean)])
    print_table(["Eager call, µs", "Ranks", "Size", "warpring", "NCCL", "Times faster", "Bar"], lines, labels=3)


def print_jobs(runner: Runner, peers: list[str], repeats: int, variables: dict[str, str]) -> None:
    times, losses = Samples(), dict[str, float]()
    for _ in range(repeats):
        for row in json_lines(runner.script("benches/jobs.py", *peers, **variables)):
            if math.isclose(losses.setdefault(row["job"], row["loss"]), row["loss"], rel_tol=LOSSES_WITHIN):
                times.add(row["peer"], row["job"], value=row["us"] / 1000)
            else:
                runner.fail(f"the losses of {row['job']} differ: {losses[row['job']]} and {row['loss']}")
    lines = list[list[Cell]]()
    for job in losses:
        ours, nccl = times.median("warpring", job), times.median("nccl", job)
        over = ratio(nccl, ours)
        lines.append([job, ours, nccl, over, verdict(JOB_BARS.get(job, ">= 1"), over) if over else ""])
    print_table(["A step of four ranks, ms", "warpring", "NCCL", "Times faster", "Bar"], lines)


def run(runner: Runner, choice: Choice) -> None:
    peers, variables = ["warpring"], {}
    try:
        # This takes the place of the NCCL that PyTorch ships.
        variables["LD_PRELOAD"] = str(runner.programs.nccl())
        peers.append("nccl")
    except Unavailable as reason:
        runner.programs.leave_out("NCCL's calls and jobs", reason)
    with runner.mode("mps"):
        for case in choice.cases:
            CASES[case](runner, peers, choice.repeats, variables)


CASES = {"breadth": print_calls, "jobs": print_jobs}
PART = Part(tuple(CASES), ("mps",), run)
