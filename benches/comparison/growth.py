"""Time and memory after ten times the usual load, and beside a captured graph, against a fresh start."""

from .part import Choice, Part
from .runner import Runner, json_lines
from .tables import Cell, Samples, print_table, ratio, verdict

MODE_OF = {f"growth-{case}": "cpu" for case in ("backlog", "holes", "loans", "connections")}
MODE_OF["growth-graph"] = "time-sliced"


def run(runner: Runner, choice: Choice) -> None:
    figures, labels, lines = Samples(), dict[str, None](), list[list[Cell]]()
    for case in [case for case in choice.cases if MODE_OF[case] in choice.modes] * choice.repeats:
        with runner.mode(MODE_OF[case]):
            for row in json_lines(runner.script("benches/growth.py", case.removeprefix("growth-"))):
                labels[row["case"]] = None
                figures.add(row["case"], row["who"], value=float(row["value"]))
    for label in labels:
        fresh, grown = figures.median(label, "fresh"), figures.median(label, "grown")
        lines.append([label, fresh, grown, over := ratio(grown, fresh), verdict("<= 1.5", over) if over else ""])
    print_table(["", "Fresh", "Grown", "Ratio", "Bar"], lines)


PART = Part(tuple(MODE_OF), ("cpu", "time-sliced"), run)
