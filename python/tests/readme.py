"""Runs the first Python block of a README as the two processes that its comments name."""

import pathlib
import re
import subprocess
import sys


def run(readme):
    block = re.search(r"```python\n(.*?)```", pathlib.Path(readme).read_text(), re.DOTALL)[1]
    start, one, other = re.split(r"^# (?:One process|Another):\n", block, flags=re.MULTILINE)
    first = subprocess.Popen([sys.executable, "-c", start + one])
    printed = subprocess.check_output([sys.executable, "-c", start + other], text=True)
    assert (first.wait(), printed) == (0, "torch.Size([8, 128])\n")


if __name__ == "__main__":
    run(sys.argv[1])
    print("the README's snippet runs")
