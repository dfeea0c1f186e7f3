"""The README and the examples, as their users run them. WARPRING_TEST_MODEL names another model or a folder."""

import os
import pathlib
import subprocess
import sys

import pytest
import readme

ROOT = pathlib.Path(__file__).parents[2]
MODEL = ["--model", os.environ.get("WARPRING_TEST_MODEL", "distilbert/distilgpt2")]


def example(name, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples/python" / name, *arguments], text=True)


def test_the_readme_s_snippet():
    readme.run(ROOT / "README.md")


def test_training_goes_on_without_a_killed_rank_and_then_with_its_replacement():
    output = example("elastic.py", "--steps", "3", *MODEL)
    assert "rank 0 died in step 1; (1, 2, 3) go on" in output and "every rank has the same weights" in output


@pytest.mark.kills
def test_the_asyncio_server_goes_on_without_a_killed_client():
    output = example("async_server.py", "--clients", "4", "--requests", "50")
    assert output.count("dropped a client") == 1 and "got every answer right" in output


@pytest.mark.gpu
def test_the_tile_example():
    assert "every result was exact" in example("tiles.py", "-m", "1024", "-n", "1024", "--slots", "64")


def test_the_dataloader_example():
    assert "same losses" in example("dataloader.py", "--batches", "10")


def test_the_decoding_example():
    output = example("decode.py", "--tiny", "--batch", "2", "--steps", "4")
    for size in 2, 4:
        assert all(f"{size} ranks, {way}" in output for way in ("warpring, fused", "warpring, unfused", "nccl")), output


def test_the_paged_cache_example():
    assert "every page matched" in example("paged_kv.py", "--pages", "64", "--requests", "20")


@pytest.mark.kills
def test_the_weights_example():
    pytest.importorskip("transformers")
    assert "every answer matched" in example("broadcast_weights.py", *MODEL, "--steps", "2")


@pytest.mark.kills
def test_the_resharding_example():
    assert "matched the trainer's at every step" in example("reshard.py", "--steps", "4")


def test_the_experts_example():
    assert "are those of one process" in example("mixture.py", "--tiny")
