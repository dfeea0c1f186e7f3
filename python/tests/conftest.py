import faulthandler
import os
import subprocess
import sys
import textwrap
import time

import pytest
import torch

import warpring

LONG = 60
SHORT = 0.03
GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)


def eventually(holds):
    started = time.monotonic()
    while not holds():
        assert time.monotonic() - started < LONG / 3
        time.sleep(0.02)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def scene(tmp_path, tmp_path_factory, monkeypatch):
    """Names of its own and an outer deadline for each test."""
    monkeypatch.setenv("WARPRING_DIR", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=["cpu", GPU])
def device(request):
    return request.param


@pytest.fixture
def ring():
    """Makes both ends in this process."""
    made = []

    def make(device="cpu", consumer=None, **options):
        tx = warpring.Producer.create(f"ring{len(made)}", device=device, **options)
        rx = warpring.Consumer.open(tx.name, LONG, device=consumer)
        tx.timeout = rx.timeout = 10
        made.append((tx, rx))
        return tx, rx

    yield make
    for tx, rx in made:
        tx.abort()
        rx.close()


class Peer:
    def __init__(self, code, prefix=(), **environment):
        source = "import os, sys, time, warpring\n" + textwrap.dedent(code)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*prefix, sys.executable, "-u", "-c", source]
        self.process = subprocess.Popen(command, text=True, env={**os.environ, **environment}, **pipes)

    def hear(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line.strip()

    def finish(self, status=0):
        _, errors = self.process.communicate(timeout=120)
        assert self.process.returncode == status, errors
        return errors


@pytest.fixture
def peer():
    """Starts code in a new interpreter, which has `os`, `sys`, `time` and `warpring`."""
    started = []
    yield lambda *arguments, **environment: started.append(Peer(*arguments, **environment)) or started[-1]
    for child in started:
        # Killing a busy MPS client can take the others down.
        if "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
            child.process.kill()
        child.process.wait()
