"""The programs that make their own comparison, and print it themselves."""

import shutil

from .part import Choice, Part
from .runner import ROOT, Runner, bundled

SCRIPTS = {
    "gloo": ["benches/all_reduce.py"],
    "cold-start": ["benches/cold_start.py"],
    "shrink": ["benches/shrink.py"],
    "dataloader": ["examples/python/dataloader.py"],
}


def scaling(runner: Runner) -> str:
    if built := bundled("scaling"):
        return runner.output([built])
    if shutil.which("cargo"):
        return runner.output(["cargo", "bench", "--bench=scaling", f"--manifest-path={ROOT}/Cargo.toml"])
    runner.programs.leave_out("scaling", "there is no cargo")
    return ""


def run(runner: Runner, choice: Choice) -> None:
    for case in choice.cases * choice.repeats:
        if output := runner.script(*SCRIPTS[case]) if case in SCRIPTS else scaling(runner):
            print(f"\n{case}:\n{output.rstrip()}", flush=True)


# They pin their own processes, and use the GPU, if at all, without MPS.
PART = Part((*SCRIPTS, "scaling"), ("cpu", "time-sliced"), run)
