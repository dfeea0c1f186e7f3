"""Programs written against the release, run on today's build. scripts/check-release runs them."""

import faulthandler
import sys

import pytest


@pytest.fixture(autouse=True)
def scene(tmp_path, monkeypatch):
    """Names of its own, no GPU and an outer deadline for each test."""
    monkeypatch.setenv("WARPRING_DIR", str(tmp_path / "names"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
