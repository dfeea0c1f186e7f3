"""Two stages, each split over two ranks: torchrun --standalone --nproc-per-node 4 tensor_parallel_pipeline.py

The last stage prints each loss beside that of the same model in one piece.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import Linear, ReLU, Sequential
from torch.nn.functional import mse_loss

import warpring.torch  # noqa: F401

device = torch.device("cpu")
if gpus := torch.cuda.device_count():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus))
torch.manual_seed(0)
whole = Sequential(*(Sequential(Linear(16, 32), ReLU(), Linear(32, 16)) for _ in range(2))).to(device)
blocks, inputs = copy.deepcopy(whole), torch.randn(16, 16).to(device)

# Recipe
dist.init_process_group("warpring")
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("pipeline", "tensor"))
place = mesh.get_local_rank("pipeline")
block = parallelize_module(blocks[place], mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
stage = PipelineStage(block, place, 2, device, group=mesh.get_group("pipeline"))
schedule = Schedule1F1B(stage, 4, loss_fn=mse_loss)
# End of recipe

optimizers = [torch.optim.SGD(model.parameters(), 0.5, foreach=False) for model in (block, whole)]
for step in range(4):
    losses: list[torch.Tensor] = []
    schedule.step(target=inputs, losses=losses) if stage.is_last else schedule.step(inputs)
    (expected := mse_loss(whole(inputs), inputs)).backward()  # type: ignore[no-untyped-call]
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    if losses:
        loss = torch.stack(losses).mean().item()
        print(f"Step {step} on {device.type}: loss {loss}, in one piece {expected.item()}\n", end="")
dist.destroy_process_group()
