"""Fine-tunes a GPT-2 model that is split between two processes, with the 1F1B schedule over warpring.

The stages share a GPU if there is only one. The output layer starts as a copy of the embedding, and is trained apart.
"""

import argparse
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoModelForCausalLM, AutoTokenizer

import warpring.torch  # noqa: F401

# One for each microbatch.
TEXTS = [
    "A ring has one producer for life, and every wait on it has a deadline.",
    "A message takes at least one slot, and it may be larger than the ring.",
    "When either end goes, the ring is over and its name is free again.",
    "Activations go forward through one ring, and gradients come back through another.",
]


class Front(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        body = model.transformer
        self.words, self.places, self.blocks = body.wte, body.wpe, body.h[: len(body.h) // 2]

    def forward(self, tokens: torch.Tensor) -> Any:
        hidden = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


class Back(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        body = model.transformer
        self.blocks, self.norm, self.head = body.h[len(body.h) // 2 :], body.ln_f, model.lm_head

    def forward(self, hidden: torch.Tensor) -> Any:
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


def next_token_loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train(rank: int, arguments: argparse.Namespace, meeting: str) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    dist.init_process_group("warpring", meeting, rank=rank, world_size=2)

    rows = AutoTokenizer.from_pretrained(arguments.model)(TEXTS).input_ids
    tokens = torch.tensor([row[: min(map(len, rows))] for row in rows], device=device)
    # This attention is causal without a mask. Dropout stays off, so that the loss falls steadily.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="sdpa").eval()
    half = (Back if rank else Front)(model).to(device)
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, device), len(TEXTS), loss_fn=next_token_loss)
    optimizer = torch.optim.SGD(half.parameters(), arguments.learning_rate)
    for step in range(arguments.steps):
        started = time.perf_counter()
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        schedule.step(target=tokens, losses=losses) if rank else schedule.step(tokens)
        optimizer.step()
        if losses:
            loss = torch.stack(losses).mean().item()
            print(f"Step {step}: loss {loss:.4f}; 2 stages on {device.type}, {time.perf_counter() - started:.3f} s")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the model hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = (arguments, f"file://{folder}/store")
        torch.multiprocessing.spawn(train, options, 2)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
