"""Fine-tunes a language model with DistributedDataParallel over warpring.

Run it with `python`, which starts `--ranks` processes, or with `torchrun`. Ranks share GPUs if there are too few.
"""

import argparse
import os
import tempfile
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import warpring.torch  # noqa: F401

TEXTS = [
    "A ring has one producer for life, and every wait on it has a deadline.",
    "A message takes at least one slot, and it may be larger than the ring.",
    "When either end goes, the ring is over and its name is free again.",
    "Each rank learns from its own sentence, and all take the same step.",
]


def train(local_rank: int, arguments: argparse.Namespace, meeting: str | None) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", local_rank % torch.cuda.device_count()))
    if meeting:
        torch.set_num_threads(max(torch.get_num_threads() // arguments.ranks, 1))
        dist.init_process_group("warpring", meeting, rank=local_rank, world_size=arguments.ranks)
    else:
        dist.init_process_group("warpring")
    rank, size = dist.get_rank(), dist.get_world_size()

    text = TEXTS[rank % len(TEXTS)]
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids.to(device)
    # Dropout stays off, so that the loss falls steadily.
    model = torch.nn.parallel.DistributedDataParallel(
        AutoModelForCausalLM.from_pretrained(arguments.model).to(device).eval(), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.SGD(model.parameters(), arguments.learning_rate)
    for step in range(arguments.steps):
        started = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        if rank == 0:
            print(f"Step {step}: loss {loss:.4f}; {size} ranks on {device.type}, {time.perf_counter() - started:.3f} s")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the model hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    arguments = parser.parse_args()
    if "LOCAL_RANK" in os.environ:
        return train(int(os.environ["LOCAL_RANK"]), arguments, None)
    with tempfile.TemporaryDirectory() as folder:
        options = (arguments, f"file://{folder}/store")
        torch.multiprocessing.spawn(train, options, arguments.ranks)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
