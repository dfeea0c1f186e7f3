"""Twenty steps of each kind of parallelism, against the same steps in one process."""

import pytest
import torch
import torch.distributed as dist
from backend_ranks import on_ranks, retire_ranks  # noqa: F401
from torch.nn.functional import mse_loss

STEPS, BATCH, WIDTH = 20, 16, 16


def new_model(device):
    torch.manual_seed(0)
    blocks = [torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(4)]
    return torch.nn.Sequential(*blocks).to(device)


def train(model, device, step):
    """`step` takes a whole batch, leaves the gradients, and gives the loss if this rank has it."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), []
    for inputs in torch.randn(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(1)).to(device):
        optimizer.zero_grad()
        losses.append(step(inputs, inputs.flip(1).tanh()))
        optimizer.step()
    return losses


def backward(model, inputs, targets):
    (loss := mse_loss(model(inputs), targets)).backward()
    return loss.detach()


def check(losses, device):
    model = new_model(device)
    expected = train(model, device, lambda *batch: backward(model, *batch))
    torch.testing.assert_close(torch.stack(losses), torch.stack(expected), rtol=1e-4, atol=1e-5)


def check_data_parallel(model, rank, size, device):
    def step(inputs, targets):
        dist.all_reduce(loss := backward(model, inputs.chunk(size)[rank], targets.chunk(size)[rank]), dist.ReduceOp.AVG)
        return loss

    check(train(model, device, step), device)


@on_ranks(2, 4, "abbb")
def test_ddp(rank, size, device):
    model = torch.nn.parallel.DistributedDataParallel(new_model(device), bucket_cap_mb=0.002)
    check_data_parallel(model, rank, size, device)


@on_ranks(2, 4)
def test_fsdp2(rank, size, device):
    from torch.distributed.fsdp import fully_shard

    if device != "cpu":
        torch.cuda.set_device(device)
    model, mesh = new_model(device), dist.init_device_mesh(torch.device(device).type, (size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    check_data_parallel(model, rank, size, device)


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
@on_ranks(2, 4)
def test_pipelines(rank, size, device, schedule):
    from torch.distributed import pipelining

    part = new_model(device)[rank * 4 // size : (rank + 1) * 4 // size]
    stage = pipelining.PipelineStage(part, rank, size, torch.device(device))
    pipeline = getattr(pipelining, schedule)(stage, 4, loss_fn=mse_loss)

    def step(inputs, targets):
        losses = []
        pipeline.step(*[inputs][: stage.is_first], **({"target": targets, "losses": losses} if stage.is_last else {}))
        return torch.stack(losses).mean().detach() if losses else None

    losses = train(part, device, step)
    if stage.is_last:
        check(losses, device)


@on_ranks(2)
def test_a_checkpoint_is_saved_in_the_background(rank, tmp_path):
    from torch.distributed import checkpoint

    checkpoint.async_save({f"of {rank}": torch.full((3,), rank + 1.0)}, checkpoint_id=tmp_path / "saved").result()
    checkpoint.load(state := {f"of {1 - rank}": torch.zeros(3)}, checkpoint_id=tmp_path / "saved")
    assert state[f"of {1 - rank}"].tolist() == [2 - rank] * 3
