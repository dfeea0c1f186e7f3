"""Fine-tunes a language model on four ranks, and goes on when one is killed.

The three survivors shrink their group and redo the step. A replacement then joins them, and gets the weights and the
optimizer's state from one of them. No survivor restarts, and the replacement reads nothing from disk. At the end the
weights are compared with those of a run that nothing disturbed.
"""

import argparse
import json
import multiprocessing
import os
import signal
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import warpring

RANKS, TIMEOUT = 4, 300
SUBJECTS = ["A ring", "A group", "Each survivor", "The replacement"]
CLAIMS = ["never waits without a deadline.", "keeps its model in memory.", "names the rank that died."]


class Trainer:
    """Every step takes the same twelve sentences, however many ranks share them."""

    def __init__(self, model: Any, batch: list[torch.Tensor], device: str) -> None:
        # Dropout stays off, so that a step can be redone.
        self.model, self.batch, self.step = model.to(device).eval(), [row.to(device) for row in batch], 0
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        # One buffer holds every gradient, so that a step has one all-reduce.
        sizes = [weight.numel() for weight in model.parameters()]
        self.gradients = torch.zeros(sum(sizes), device=device)
        for weight, part in zip(model.parameters(), torch.split(self.gradients, sizes), strict=True):
            weight.grad = part.view_as(weight)

    def compute(self, rank: int, size: int) -> None:
        self.gradients.zero_()
        for tokens in self.batch[rank::size]:
            (self.model(tokens, labels=tokens).loss / len(self.batch)).backward()

    def apply(self) -> None:
        self.optimizer.step()
        self.step += 1

    def state(self) -> dict[str, Any]:
        parts = {"weights": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "batch": self.batch}
        return {"config": self.model.config.to_json_string(), "step": self.step, **parts}

    def weights(self) -> torch.Tensor:
        return torch.nn.utils.parameters_to_vector(self.model.parameters()).detach()


def from_disk(name: str, device: str) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = [tokenizer(f"{who} {claim}", return_tensors="pt").input_ids for who in SUBJECTS for claim in CLAIMS]
    return Trainer(AutoModelForCausalLM.from_pretrained(name), batch, device)


def from_state(state: dict[str, Any], device: str) -> Trainer:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(state["config"])))
    trainer = Trainer(model, state["batch"], device)
    trainer.model.load_state_dict(state["weights"])
    trainer.optimizer.load_state_dict(state["optimizer"])
    trainer.step = state["step"]
    return trainer


def train(trainer: Trainer, group: warpring.Group, until: int, dies_in: int = -1) -> warpring.Group:
    """Takes the steps up to `until`, in a group that has made no collective yet. Returns what is left of the group."""
    collectives = 0
    while trainer.step < until:
        trainer.compute(group.rank, group.size)
        if trainer.step == dies_in:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            group.all_reduce(trainer.gradients)
            # No rank may change its weights before all have the sum.
            group.barrier()
            group.synchronize()
            collectives += 2
        except warpring.PeerDied as death:
            started, group = time.perf_counter(), group.shrink()
            all_have_the_sum, collectives = group.last_completed > collectives, 0
            if group.rank == 0:
                took = (time.perf_counter() - started) * 1000
                print(f"rank {death.rank} died in step {trainer.step}; {group.old_ranks} go on after {took:.0f} ms")
            if not all_have_the_sum:
                continue
        trainer.apply()
    return group


def join(name: str, rank: int, device: str) -> warpring.Group:
    group = warpring.Group.join(name, rank, RANKS, TIMEOUT, device=device)
    group.timeout = TIMEOUT
    return group


def work(rank: int, is_replacement: bool, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    device = f"cuda:{rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
    if is_replacement:
        group = join(f"{arguments.name}-again", RANKS - 1, device)
        trainer = from_state(group.recv(0), device)
        print(f"a replacement has the state of step {trainer.step}")
    else:
        trainer, dies_in = from_disk(arguments.model, device), 1 if rank == arguments.victim else -1
        with train(trainer, join(arguments.name, rank, device), 2, dies_in) as survivors:
            group = join(f"{arguments.name}-again", survivors.rank, device)
        if group.rank == 0:
            group.send(trainer.state(), RANKS - 1)
    with train(trainer, group, arguments.steps) as group:
        own = trainer.weights()
        group.broadcast(first := own.clone(), 0)
        assert own.equal(first), "the ranks' weights differ"
        group.barrier()
    if group.rank == 0:
        compare_with_undisturbed(own, arguments, device)


def compare_with_undisturbed(weights: torch.Tensor, arguments: argparse.Namespace, device: str) -> None:
    trainer = from_disk(arguments.model, device)
    start = trainer.weights()
    while trainer.step < arguments.steps:
        trainer.compute(0, 1)
        trainer.apply()
    moved, apart = ((trainer.weights() - other).abs().max().item() for other in (start, weights))
    assert apart < moved / 100, (apart, moved)
    print(f"every rank has the same weights, within {apart:.1e} of an undisturbed run that moved them by {moved:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--victim", type=int, default=0, choices=range(RANKS), help="the rank that is killed")
    parser.set_defaults(name=f"elastic-{os.getpid()}")
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, since a rank is killed in the second")
    ranks = [context.Process(target=work, args=(rank, False, arguments)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    ranks[arguments.victim].join()
    ranks[arguments.victim] = context.Process(target=work, args=(arguments.victim, True, arguments))
    ranks[arguments.victim].start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank failed")


if __name__ == "__main__":
    main()
