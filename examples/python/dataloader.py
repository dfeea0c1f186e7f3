"""A DataLoader feeds a trainer, once with the stock queue and once with warpring's. Only one argument differs."""

import argparse
import statistics
import sys
import time
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

import warpring


class Images(Dataset[tuple[torch.Tensor, int]]):
    """Cheap to make, so that what is timed is the way from the workers to the trainer."""

    def __init__(self, count: int, side: int) -> None:
        self.count = count
        self.pool = torch.rand(16, 3, side, side, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pool[index % 16], index % 16


def train(loader: DataLoader[Any], device: str) -> tuple[float, torch.Tensor]:
    """Batches a second, and each step's loss."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 16, device=device)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    started = time.perf_counter()
    for images, labels in loader:
        loss = torch.nn.functional.cross_entropy(model(images.to(device).mean((2, 3))), labels.to(device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.detach())
    every_loss = torch.stack(losses).cpu()
    return len(losses) / (time.perf_counter() - started), every_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    print(f"Training on {device}, with {arguments.workers} workers.")
    for batch, side in (32, 32), (32, 224):
        data = Images(batch * arguments.batches, side)
        loaders = [
            DataLoader(data, batch, num_workers=arguments.workers, persistent_workers=True, multiprocessing_context=way)
            for way in (None, warpring.get_context())
        ]
        # The first epoch starts the workers.
        epochs = [[train(loader, device) for loader in loaders] for _ in range(4)][1:]
        if not all(torch.equal(stock[1], ours[1]) for stock, ours in epochs):
            sys.exit("The losses differ.")
        stock, ours = (statistics.median(epoch[way][0] for epoch in epochs) for way in (0, 1))
        print(f"{batch} x 3 x {side} x {side}: stock {stock:.0f} batches/s, warpring {ours:.0f}, same losses")


if __name__ == "__main__":
    main()
