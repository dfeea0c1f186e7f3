"""Kills a rank at a random moment, again and again, in jobs that have no barrier and no handler.

It checks that no spoiled value was saved or served, and that each survivor raised an error that names the rank.
Never run it under MPS.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Optimizers import it, and the ranks' parent need do so only once.
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import warpring.torch  # noqa: F401

FORK = multiprocessing.get_context("fork")
# One step, given the path at which it may leave something.
Step = Callable[[Path], None]


def training(device: str, is_sharded: bool, save: Callable[[dict[str, Any], Path], object]) -> Step:
    model: torch.nn.Module = torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(3))).to(device)
    if is_sharded:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.03)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(path: Path) -> None:
        optimizer.zero_grad()
        model(torch.rand(8, 96, device=device)).square().mean().backward()
        optimizer.step()
        save(model.state_dict(), path)

    return step


def save_own(state: dict[str, Any], path: Path) -> None:
    own = {name: value.to_local() if hasattr(value, "to_local") else value for name, value in state.items()}
    torch.save(own, path.with_suffix(f".{dist.get_rank()}"))


def serving(device: str) -> Step:
    """Its answers are integers, in which a spoiled value does not show as NaN."""
    request, answer = (torch.ones(256, dtype=torch.int32, device=device) for _ in range(2))

    def infer() -> None:
        dist.all_reduce(answer.copy_(request))

    infer()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            infer()

    def step(path: Path) -> None:
        request.fill_(int(path.name))
        graph.replay() if device == "cuda" else infer()
        if set(answer.tolist()) != {int(path.name) * dist.get_world_size()}:
            (path.parent.parent / "served").touch()

    return step


JOBS: dict[str, Callable[[str], Step]] = {
    "DDP, torch.save": lambda device: training(device, False, save_own),
    "FSDP2, torch.save": lambda device: training(device, True, save_own),
    "FSDP2, distributed checkpoint": lambda device: training(
        device, True, lambda state, path: save(state, checkpoint_id=path)
    ),
    "graph server": serving,
}


def run_rank(job: str, device: str, rank: int, size: int, folder: Path) -> None:
    dist.init_process_group("warpring", f"file://{folder}/store", rank=rank, world_size=size)
    if device == "cuda":
        torch.cuda.set_device(0)
    step = JOBS[job](device)
    try:
        for number in itertools.count():
            step(folder / "saved" / str(number))
            if number == 2:
                (folder / f"ready{rank}").touch()
    except BaseException as error:
        # Only to time it. The job has ended by now.
        (folder / f"raised{rank}").write_text(f"{time.monotonic()} {error}")


def is_sound(path: Path) -> bool | None:
    """None for a checkpoint that was cut short, which does not load and so harms nobody."""
    with contextlib.suppress(Exception, CheckpointException):
        if path.is_dir():
            dcp_to_torch_save(path, path := path / "whole")
        return all(value.isfinite().all() for value in torch.load(path, "cpu").values())
    return None


def trial(number: int, device: str) -> tuple[str, list[float], list[str]]:
    """The job, how long each survivor took to raise, and what went wrong."""
    job, chance = list(JOBS)[number % len(JOBS)], random.Random(number)
    size = chance.choice([2, 3])
    victim = chance.randrange(size)
    with tempfile.TemporaryDirectory() as os.environ["WARPRING_DIR"]:
        folder = Path(os.environ["WARPRING_DIR"])
        (folder / "saved").mkdir()
        ranks = [FORK.Process(target=run_rank, args=(job, device, rank, size, folder)) for rank in range(size)]
        for process in ranks:
            process.start()
        while len(list(folder.glob("ready*"))) < size and all(process.is_alive() for process in ranks):
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.2))
        ranks[victim].kill()
        killed, delays, faults = time.monotonic(), [], []
        for rank, process in enumerate(ranks):
            process.join(20)
            process.kill()
            if rank == victim:
                continue
            record = folder / f"raised{rank}"
            when, text = record.read_text().split(" ", 1) if record.exists() else ("inf", "nothing")
            delays.append(float(when) - killed)
            if set(re.findall(r"rank (\d) died", text)) != {str(victim)}:
                faults.append(f"rank {victim} was killed, and rank {rank} raised {text[-300:]}")
        newest = sorted((folder / "saved").iterdir(), key=lambda path: int(path.stem))[-4 * size :]
        verdicts = {path.name: is_sound(path) for path in newest}
        faults += [f"{name} is spoiled" for name, verdict in verdicts.items() if verdict is False]
        faults += ["no checkpoint loads"] * (bool(verdicts) and not any(verdicts.values()))
        faults += ["a wrong answer was served"] * (folder / "served").exists()
    return job, delays, faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    delays: dict[str, list[float]] = {job: [] for job in JOBS}
    all_faults = []
    with ProcessPoolExecutor(arguments.at_once, FORK) as pool:
        for job, taken, faults in pool.map(trial, range(arguments.kills), itertools.repeat(arguments.device)):
            delays[job] += taken
            all_faults += faults
            for fault in faults:
                print(f"{job}: {fault}", flush=True)
    for job, taken in delays.items():
        median, worst = statistics.median(taken) * 1e3, max(taken) * 1e3
        print(f"{job}: {len(taken)} survivors raised after a median of {median:.0f} ms, and at worst {worst:.0f} ms")
    print(f"{arguments.kills} kills, {len(all_faults)} faults")
    sys.exit(bool(all_faults))


if __name__ == "__main__":
    main()
