"""As their users run them, on a GPU if there is one. WARPRING_TEST_MODEL names another model or a folder."""

import os
import pathlib
import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["data_parallel.py", "pipeline.py"])
def test_the_examples_learn(name):
    pytest.importorskip("transformers")
    script = pathlib.Path(__file__).parents[2] / "examples/python" / name
    model = os.environ.get("WARPRING_TEST_MODEL", "distilbert/distilgpt2")
    output = subprocess.check_output([sys.executable, script, "--model", model, "--steps", "3"], text=True)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 3 and losses[-1] < losses[0], output
