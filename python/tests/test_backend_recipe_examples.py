"""docs/recipes.md quotes these programs. They download nothing."""

import os
import pathlib
import re
import subprocess
import sys
import tomllib

import pytest
import torch.distributed as dist

ROOT = pathlib.Path(__file__).parents[2]
RECIPES = ROOT / "examples/python/recipes"


def torchrun(name, ranks, device):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})}
    command = [*launcher, "--nproc-per-node", str(ranks), RECIPES / name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["hf_trainer.py", "hf_accelerate.py", "lightning_ddp.py"])
def test_a_framework_trains_one_model_on_every_rank(name, device):
    output = torchrun(name, 2, device)
    one, other = re.findall(rf"warpring on {device.split(':')[0]}: loss (\S+) to (\S+), weights (\S+)", output)
    assert one == other and float(one[1]) < float(one[0]), output


def test_tensor_parallelism_inside_a_pipeline_gives_the_whole_model_s_losses(device):
    output = torchrun("tensor_parallel_pipeline.py", 4, device)
    pairs = re.findall(rf"on {device.split(':')[0]}: loss (\S+), in one piece (\S+)", output)
    assert len(pairs) == 8, output
    assert [float(loss) for loss, _ in pairs] == pytest.approx([float(loss) for _, loss in pairs], rel=1e-4)


def test_the_manual_quotes_each_recipe():
    quoted = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    marked = [re.search(r"# Recipe\n(.*?)# End", path.read_text(), re.DOTALL)[1] for path in RECIPES.glob("*.py")]
    assert sorted(quoted) == sorted(marked)


@pytest.mark.skipif(not hasattr(dist.Backend, "_ensure_backend_registered"), reason="this release needs the import")
def test_pytorch_finds_the_installed_backend_with_no_import(tmp_path, peer):
    ((group, points),) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (installed := tmp_path / "warpring-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: warpring\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nwarpring = {points['warpring']}\n")
    program = peer(f"""
        import torch.distributed as dist
        sys.path.append({str(tmp_path)!r})
        assert "warpring.torch" not in sys.modules
        dist.init_process_group("warpring", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name())
    """)
    assert program.hear() == "warpring"
    program.finish()
