"""A loop with accelerate over warpring: torchrun --standalone --nproc-per-node 2 hf_accelerate.py"""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs

import warpring.torch  # noqa: F401

# Recipe
gpus = torch.cuda.device_count()
if not gpus:
    dist.init_process_group("warpring")
elif gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend="warpring")] if gpus else [], cpu=not gpus)
# End of recipe

torch.manual_seed(0)
model, rows = torch.nn.Linear(8, 8), torch.utils.data.TensorDataset(torch.randn(128, 8))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.5), torch.utils.data.DataLoader(rows, 8)
)
losses = []
for (inputs,) in loader:
    optimizer.zero_grad()
    accelerator.backward(loss := torch.nn.functional.mse_loss(model(inputs), inputs))
    optimizer.step()
    losses.append(accelerator.gather(loss.detach()).mean().item())
device, weights = accelerator.device.type, sum(weight.sum().item() for weight in model.parameters())
print(f"{dist.get_backend()} on {device}: loss {losses[0]} to {losses[-1]}, weights {weights}\n", end="")
accelerator.end_training()
