"""Whole training steps of four ranks that share GPU 0, in each kind of parallelism. Run it under `with-mps`.

NCCL is as for collectives.py. The models are thin, so that each rank's share of one card's arithmetic does not hide the
communication. Each line is JSON: the median µs of a step, and a loss that the backends should agree on.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from collectives import DEADLINE, ENVIRONMENT
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn import functional
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS, WIDTH, WARM_STEPS, TIMED_STEPS = 4, 2048, 2, 15
# It gives the loss.
Step = Callable[[], Tensor]


def layers(count: int) -> nn.Sequential:
    def layer() -> nn.Module:
        return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH), nn.RMSNorm(WIDTH))

    torch.manual_seed(0)
    return nn.Sequential(*(layer() for _ in range(count)))


def rows(count: int, seed: int) -> Tensor:
    torch.manual_seed(seed)
    return torch.randn(count, WIDTH)


def training(model: Callable[[Tensor], Tensor], batch: Tensor) -> Step:
    def step() -> Tensor:
        loss = model(batch).float().sin().square().mean()
        torch.autograd.backward(loss)
        return loss

    return step


def ddp(rank: int, mesh: DeviceMesh) -> Step:
    model = nn.parallel.DistributedDataParallel(layers(8), process_group=mesh.get_group(), gradient_as_bucket_view=True)
    return training(model, rows(2048, rank))


def fsdp(rank: int, mesh: DeviceMesh) -> Step:
    model = layers(8)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return training(model, rows(2048, rank))


def tensor(_: int, mesh: DeviceMesh) -> Step:
    model = layers(8)
    for layer in model:
        parallelize_module(layer, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, src_data_rank=None)
    return training(model, rows(8192, 0))


def pipeline(rank: int, mesh: DeviceMesh, microbatch: int = 1024) -> Step:
    """PyTorch's own work on the CPU bounds it."""
    stage = PipelineStage(layers(1), rank, RANKS, torch.device("cuda", 0), group=mesh.get_group())
    schedule: Any = Schedule1F1B(stage, 16, loss_fn=nn.functional.mse_loss)
    batch = rows(16 * microbatch, 0)

    def step() -> Tensor:
        losses: list[Tensor] = []
        ending = dict(target=batch, losses=losses) if rank == RANKS - 1 else {}
        schedule.step(*([batch] if rank == 0 else []), **ending)
        return sum(losses, torch.zeros(()))

    return step


def long_pipeline(rank: int, mesh: DeviceMesh) -> Step:
    """The GPU bounds this one."""
    return pipeline(rank, mesh, 8192)


def context(rank: int, mesh: DeviceMesh) -> Step:
    """The forward pass of ring attention: keys and values go round while each block is scored."""
    query, after, before = rows(2048, rank).view(1, 16, 2048, 128), (rank + 1) % RANKS, (rank - 1) % RANKS
    group = mesh.get_group()

    def step() -> Tensor:
        output = torch.zeros_like(query)
        for _layer in range(8):
            held = torch.stack([query, query])
            for _hop in range(RANKS - 1):
                coming = torch.empty_like(held)
                both = [dist.P2POp(dist.isend, held, after, group), dist.P2POp(dist.irecv, coming, before, group)]
                works = dist.batch_isend_irecv(both)
                output += nn.functional.scaled_dot_product_attention(query, held[0], held[1])
                for work in works:
                    work.wait()
                held = coming
        return output.float().square().mean()

    return step


def experts(rank: int, mesh: DeviceMesh) -> Step:
    """Top-4 routing to one expert on each rank, with the counts exchanged first."""
    expert, batch = layers(1), rows(1024, rank).requires_grad_()
    choices = torch.randint(RANKS, (8, 4 * len(batch)))
    group = mesh.get_group()
    exchange = functools.partial(functional.all_to_all_single, group=group)

    def model(x: Tensor) -> Tensor:
        for choice in choices:
            order, counts = choice.argsort(stable=True), choice.bincount(minlength=RANKS)
            dist.all_to_all_single(coming := torch.empty_like(counts), counts, group=group)
            sends, takes = counts.tolist(), coming.tolist()
            mine = exchange(x.new_empty(sum(takes), WIDTH), x[order // 4], takes, sends)
            back = exchange(x.new_empty(len(order), WIDTH), expert(mine), sends, takes)
            x = back[order.argsort()].view(len(x), 4, WIDTH).mean(1)
        return x

    return training(model, batch)


JOBS = {job.__name__: job for job in (ddp, fsdp, tensor, experts, context, pipeline, long_pipeline)}


def measure(steps: dict[str, Step]) -> dict[str, dict[str, float]]:
    """The peers take turns at each step, since a machine's speed drifts."""
    times, losses = {peer: list[float]() for peer in steps}, {}
    for _ in range(WARM_STEPS + TIMED_STEPS):
        for peer, step in steps.items():
            torch.cuda.synchronize()
            dist.barrier()
            begun = time.perf_counter()
            losses[peer] = step().item()
            torch.cuda.synchronize()
            dist.barrier()
            times[peer].append(time.perf_counter() - begun)
    return {
        peer: dict(us=round(statistics.median(times[peer][WARM_STEPS:]) * 1e6), loss=losses[peer]) for peer in steps
    }


def worker(rank: int, peers: list[str], jobs: list[str], store: str) -> None:
    torch.cuda.set_device(0)
    if "warpring" in peers:
        import warpring.torch  # noqa: F401
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), RANKS, rank)
    groups: dict[str, Any] = {peer: dist.new_group(timeout=DEADLINE, backend=peer) for peer in peers}
    meshes = {peer: DeviceMesh.from_group(group, "cuda", mesh_dim_names=(peer,)) for peer, group in groups.items()}
    torch.set_default_dtype(torch.bfloat16)
    for job in jobs:
        with torch.device("cuda"):
            steps = {peer: JOBS[job](rank, mesh) for peer, mesh in meshes.items()}
        for peer, found in measure(steps).items():
            # A pipeline's last stage has its loss.
            if rank == RANKS - 1:
                print(json.dumps(dict(peer=peer, job=job) | found), flush=True)
    dist.barrier()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="+", choices=["warpring", "nccl"])
    parser.add_argument("--job", action="append", choices=JOBS, help="[default: all]")
    arguments = parser.parse_args()
    # Every rank's grid must be resident at once.
    os.environ.update(ENVIRONMENT, NCCL_MAX_CTAS=str(128 // RANKS))
    with tempfile.TemporaryDirectory() as folder:
        options = (arguments.peers, arguments.job or list(JOBS), f"{folder}/store")
        torch.multiprocessing.spawn(worker, options, nprocs=RANKS)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
