"""A trainer shares its weights with inference workers after each step. Halfway, one is killed and replaced.

Do not run it under MPS, where killing one client can take the others down.
"""

import argparse
import multiprocessing
import os
import sys
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import warpring

TEXT = "A ring has one producer for life, and every wait on it has a deadline."
TIMEOUT = 300


@torch.no_grad()
def next_token_logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model.eval()(tokens.to(model.device)).logits[0, -1].cpu()  # type: ignore[no-any-return]


def serve(ring: str, name: str, tokens: list[list[int]], answers: "warpring.Queue[Any]") -> None:
    """Starts from random weights, so a right answer can only come from the broadcast."""
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    with warpring.Consumer.open(ring, TIMEOUT) as weights:
        model.to(weights.device)
        while True:
            try:
                step = weights.peek().tag
            except warpring.Closed:
                return
            weights.recv_into(model.state_dict())
            weights.synchronize()
            answers.put((step, next_token_logits(model, torch.tensor(tokens))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the model hub, or a folder")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids.to(device)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    pool = warpring.MemoryPool(device)
    for parameter in model.parameters():
        parameter.data = pool.empty(parameter.shape, parameter.dtype).copy_(parameter.data)
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    megabytes = sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6
    ring, answers = f"weights-{os.getpid()}", warpring.Queue[Any]()

    def start_worker() -> multiprocessing.process.BaseProcess:
        options = (ring, arguments.model, tokens.tolist(), answers)
        worker = multiprocessing.get_context("spawn").Process(target=serve, args=options, daemon=True)
        worker.start()
        return worker

    with warpring.Producer.create(ring, device=device, broadcast=True) as weights:
        weights.timeout = TIMEOUT
        workers = [start_worker() for _ in range(arguments.workers)]
        for step in range(arguments.steps):
            if step == arguments.steps // 2 and step:
                print(f"Killing worker {workers[0].pid} and starting another.")
                workers[0].kill()
                workers[0].join()
                while weights.consumers == len(workers):
                    time.sleep(0.01)
                workers[0] = start_worker()
            loss = model.train()(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            expected = next_token_logits(model, tokens)

            weights.wait_for_consumers(len(workers))
            started = time.perf_counter()
            # The next step writes the weights, so it must wait until the workers have their copies.
            weights.share(model.state_dict(), tag=step).wait()
            took = (time.perf_counter() - started) * 1e3
            for _ in workers:
                answered, logits = answers.get(timeout=TIMEOUT)
                if answered != step or not torch.allclose(logits, expected, atol=1e-3):
                    sys.exit(f"A worker's answer at step {step} is not the trainer's.")
            print(f"Step {step}: loss {loss:.3f}; {megabytes:.0f} MB to {len(workers)} on {device} in {took:.0f} ms")
    for worker in workers:
        worker.join()
    print("Done: every answer matched the trainer's.")


if __name__ == "__main__":
    main()
