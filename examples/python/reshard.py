"""FSDP2 trains a small Llama on four ranks, and two tensor-parallel ranks generate from it after each step.

The trainer cuts every weight by rows. The engine cuts some by columns, and keeps q, k and v in one tensor. Halfway, a
rank of the engine is killed and replaced. Do not run it under MPS, where killing one client can take the others down.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import warpring
import warpring.torch

TRAINERS, ENGINES, TIMEOUT = 4, 2, 300
PROMPT = [[5, 6, 7, 8, 9, 10]]
# The dimension along which the engine cuts each kind of weight.
CUTS = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}


def llama(ranks: int = 1) -> Any:
    """The part that one of that many tensor-parallel ranks has. Four trainers cannot cut this vocabulary evenly."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 704}
    own: dict[str, Any] = {name: size // ranks for name, size in sizes.items()}
    return LlamaForCausalLM(LlamaConfig(vocab_size=101, hidden_size=256, head_dim=32, num_hidden_layers=2, **own))


def train(rank: int, device: torch.device, driver: Connection) -> None:
    dist.init_process_group("warpring", f"file://{os.environ['WARPRING_DIR']}/store", rank=rank, world_size=TRAINERS)
    torch.manual_seed(0)
    model, mesh = llama(), init_device_mesh(device.type, (TRAINERS,))
    # The engine reads shards that lie in a pool where they are. Others are first copied into one.
    with warpring.MemoryPool(device) if device.type == "cuda" else contextlib.nullcontext():
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    torch.manual_seed(rank)
    with warpring.Producer.create(f"trainer{rank}", device=device, broadcast=True) as weights:
        weights.timeout = TIMEOUT
        for step in iter(driver.recv, None):
            # It learns to count.
            tokens = ((torch.randint(101, (16, 1)) + torch.arange(32)) % 101).to(device)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            # After `PeerDied` too, the living ranks are done with the weights.
            with contextlib.suppress(warpring.PeerDied):
                weights.share(model.state_dict(), tag=step).wait()
            with torch.no_grad():
                driver.send(model(torch.tensor(PROMPT, device=device)).logits[0, -1].tolist())
    dist.destroy_process_group()


def shards_of(model: Any, rank: int) -> dict[str, Any]:
    """Where each of this rank's weights lies in the trainer's."""
    shards = dict(model.state_dict())
    for key, weight in shards.items():
        if (dim := CUTS.get(key.split(".")[-2])) is not None:
            offsets, whole = [0, 0], list(weight.shape)
            offsets[dim], whole[dim] = rank * whole[dim], ENGINES * whole[dim]
            shards[key] = warpring.Shard(weight, offsets, whole)
    return shards


def generate(rank: int, device: torch.device, driver: Connection) -> None:
    """Starts from random weights, so a right answer can only come from the trainer."""
    model, group = llama(ENGINES).to(device).eval().requires_grad_(False), None
    for layer in model.model.layers:
        attention = layer.self_attn
        weights = [linear.weight for linear in (attention.q_proj, attention.k_proj, attention.v_proj)]
        for weight, view in zip(weights, torch.split(torch.cat(weights), [len(it) for it in weights]), strict=True):
            weight.data = view
        for linear in attention.o_proj, layer.mlp.down_proj:
            linear.register_forward_hook(lambda _module, _inputs, output: group and group.all_reduce(output))
    target = shards_of(model, rank)
    trainers = [warpring.Consumer.open(f"trainer{other}", TIMEOUT, device=device) for other in range(TRAINERS)]
    driver.send("ready")
    for command in iter(driver.recv, None):
        if command == "regroup":
            if group:
                group.abort()
            group = warpring.Group.join(driver.recv(), rank, ENGINES, TIMEOUT, device=device)
            continue
        step = warpring.assemble(trainers, target, TIMEOUT)
        prompt = torch.tensor(PROMPT, device=device)
        found = model.generate(prompt, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
        driver.send((step, found.logits[0][0].tolist(), found.sequences[0].tolist()))


def run(work: Callable[[int, torch.device, Connection], None], rank: int, driver: Connection) -> None:
    torch.set_num_threads(1)
    device = (
        torch.device("cuda", rank % torch.cuda.device_count()) if torch.cuda.is_available() else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    work(rank, device, driver)


class Worker:
    def __init__(self, work: Callable[[int, torch.device, Connection], None], rank: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=run, args=(work, rank, theirs), daemon=True)
        self.process.start()
        theirs.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    trainers = [Worker(train, rank) for rank in range(TRAINERS)]
    engines = [Worker(generate, rank) for rank in range(ENGINES)]
    for step in range(steps):
        if step in (0, steps // 2):
            if step:
                print(f"Killing the engine's rank 1, process {engines[1].process.pid}, and starting another.")
                engines[1].process.kill()
                engines[1] = Worker(generate, 1)
            # A broadcast's new consumer gets only later messages, so no step starts before it has all four.
            for engine in engines[1:] if step else engines:
                engine.pipe.recv()
            for engine in engines:
                engine.pipe.send("regroup")
                engine.pipe.send(f"engine{step}")
        started = time.perf_counter()
        for worker in trainers + engines:
            worker.pipe.send(step)
        expected = [torch.tensor(trainer.pipe.recv()) for trainer in trainers][0]
        for engine in engines:
            version, logits, tokens = engine.pipe.recv()
            if version != step or not torch.allclose(torch.tensor(logits), expected, atol=1e-4):
                sys.exit(f"The engine's logits at step {step} are not the trainer's.")
        print(f"Step {step}, {time.perf_counter() - started:.2f} s: {tokens}")
    for worker in trainers + engines:
        worker.pipe.send(None)
    for worker in trainers + engines:
        worker.process.join()
    print("Done: the engine's logits matched the trainer's at every step.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["WARPRING_DIR"]:
        main()
