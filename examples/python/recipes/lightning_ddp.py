"""Lightning over warpring: torchrun --standalone --nproc-per-node 2 lightning_ddp.py"""

import pytorch_lightning as lightning
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy

import warpring.torch  # noqa: F401

losses: list[float] = []


class Echo(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[0])
        losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.5)


# Recipe
gpus = torch.cuda.device_count()
devices = [torch.device("cuda", rank % gpus) if gpus else torch.device("cpu") for rank in range(2)]
strategy = DDPStrategy(process_group_backend="warpring", parallel_devices=devices)
trainer = lightning.Trainer(strategy=strategy, max_epochs=1, logger=False, enable_checkpointing=False)
# End of recipe

torch.manual_seed(0)
trainer.fit(model := Echo(), torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(128, 8)), 8))
device, weights = strategy.root_device.type, sum(weight.sum().item() for weight in model.parameters())
print(f"{dist.get_backend()} on {device}: loss {losses[0]} to {losses[-1]}, weights {weights}\n", end="")
