"""Decodes with a Llama-shaped model whose layers are split over ranks, and times `all_reduce_rms_norm` in it.

The weights are seeded random numbers, in the shape of Llama 3.2 1B with a smaller vocabulary. On a GPU each step is
replayed from a CUDA graph. Ranks share GPUs if there are too few, and should then run under MPS.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

import warpring.torch

EPS, ROPE_BASE = 1e-5, 500_000
PROMPT_TOKENS, TIMED_ROUNDS = 8, 3
# Of the logits' norm. Ranks round their partial sums, so they cannot match one process bit for bit.
TOLERANCES = {torch.bfloat16: 0.05, torch.float32: 1e-4}
DEADLINE = timedelta(seconds=60)

# Adds the ranks' `x` to the residual, and gives its norm times a weight.
AddAndNorm = Callable[[Tensor, Tensor, Tensor], Tensor]


def fused(group: dist.ProcessGroup, x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return warpring.torch.all_reduce_rms_norm(x, residual, weight, EPS, group)


def unfused(group: dist.ProcessGroup, x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    dist.all_reduce(x, group=group)
    return alone(x, residual, weight)


def alone(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(residual.add_(x), list(weight.shape), weight, EPS)


@dataclass(frozen=True)
class Shape:
    layers: int = 16
    width: int = 2048
    mlp_width: int = 8192
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 32_000

    @property
    def head_width(self) -> int:
        return self.width // self.heads


TINY = Shape(layers=2, width=128, mlp_width=256, heads=16, kv_heads=8, vocabulary=100)


class Weights:
    """Every rank draws the whole of each weight from the same seed, and keeps its own share."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._generator = torch.Generator(device).manual_seed(0)

    def whole(self, *shape: int, spread: float = 1.0, mean: float = 0.0) -> Tensor:
        values = torch.empty(shape, device=self.device).normal_(mean, spread, generator=self._generator)
        return values.to(self.dtype)

    def of_norm(self, width: int) -> Tensor:
        return self.whole(width, spread=0.1, mean=1.0)

    def split_by_output(self, outputs: list[int], inputs: int) -> Tensor:
        """Several matrices in one. A rank computes its share of each one's outputs."""
        matrices = (self.whole(count, inputs, spread=inputs**-0.5) for count in outputs)
        return torch.cat([matrix.chunk(self.size)[self.rank] for matrix in matrices])

    def split_by_input(self, outputs: int, inputs: int) -> Tensor:
        """A rank has only its share of the inputs, so the ranks' outputs must be summed."""
        return self.whole(outputs, inputs, spread=inputs**-0.5).chunk(self.size, 1)[self.rank].contiguous()


class Layer:
    def __init__(self, shape: Shape, weights: Weights, batch: int, length: int) -> None:
        kv_width = shape.kv_heads * shape.head_width
        self.qkv = weights.split_by_output([shape.width, kv_width, kv_width], shape.width)
        self.out = weights.split_by_input(shape.width, shape.width)
        self.after_attention = weights.of_norm(shape.width)
        self.gate_and_up = weights.split_by_output([shape.mlp_width] * 2, shape.width)
        self.down = weights.split_by_input(shape.width, shape.mlp_width)
        # The norm that opens the next layer, or that closes the model.
        self.after_mlp = weights.of_norm(shape.width)
        self.keys = self.qkv.new_zeros(batch, shape.kv_heads // weights.size, length, shape.head_width)
        self.values = torch.zeros_like(self.keys)

    def attention(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        batch, kv_heads, _, head_width = self.keys.shape
        heads = linear(x, self.qkv).view(batch, -1, 1, head_width)
        plain = heads[:, :-kv_heads]
        rotated = torch.addcmul(plain * cos, plain.roll(head_width // 2, -1), sin)
        self.keys.index_copy_(2, position, rotated[:, -kv_heads:])
        self.values.index_copy_(2, position, heads[:, -kv_heads:])
        queries = rotated[:, :-kv_heads].reshape(batch * kv_heads, -1, head_width)
        scores = torch.baddbmm(mask, queries, self.keys.flatten(0, 1).mT, alpha=head_width**-0.5)
        return linear(torch.bmm(scores.softmax(-1), self.values.flatten(0, 1)).view(batch, -1), self.out)

    def mlp(self, x: Tensor) -> Tensor:
        gate, up = linear(x, self.gate_and_up).chunk(2, -1)
        return linear(silu(gate) * up, self.down)


class Decoder:
    """One rank's share of the model. All its state is in tensors that stay put, so a graph can replay `step`."""

    def __init__(self, shape: Shape, weights: Weights, batch: int, length: int) -> None:
        self.embedding = weights.whole(shape.vocabulary, shape.width)
        self.first_norm = weights.of_norm(shape.width)
        self.layers = [Layer(shape, weights, batch, length) for _ in range(shape.layers)]
        self.head = weights.whole(shape.vocabulary, shape.width, spread=shape.width**-0.5)

        angles = torch.outer(torch.arange(length), ROPE_BASE ** -torch.arange(0, 1, 2 / shape.head_width))
        self.cos = torch.cat([angles.cos(), angles.cos()], -1).to(self.head)
        self.sin = torch.cat([-angles.sin(), angles.sin()], -1).to(self.head)
        self.masks = torch.full((length, length), -torch.inf).triu(1).to(self.head)

        self.position = torch.zeros(1, dtype=torch.long, device=weights.device)
        self.tokens = self.position.new_zeros(batch)
        self.logits = self.head.new_zeros(batch, shape.vocabulary)

    def step(self, add_and_norm: AddAndNorm) -> None:
        """Replaces each sequence's token with the likeliest next one."""
        cos, sin, mask = (table.index_select(0, self.position) for table in (self.cos, self.sin, self.masks))
        residual = self.embedding.index_select(0, self.tokens)
        x = rms_norm(residual, list(self.first_norm.shape), self.first_norm, EPS)
        for layer in self.layers:
            x = add_and_norm(layer.attention(x, self.position, cos, sin, mask), residual, layer.after_attention)
            x = add_and_norm(layer.mlp(x), residual, layer.after_mlp)
        self.logits.copy_(linear(x, self.head))
        self.tokens.copy_(self.logits.argmax(-1))
        self.position.add_(1)

    def read_prompt(self, step: Callable[[], None]) -> Tensor:
        """Gives the logits after each token of a prompt that is always the same."""
        batch, vocabulary = self.logits.shape
        prompt = torch.randint(vocabulary, (PROMPT_TOKENS, batch), generator=torch.Generator().manual_seed(1))
        self.position.zero_()
        logits = []
        for tokens in prompt:
            self.tokens.copy_(tokens)
            step()
            logits.append(self.logits.cpu().to(torch.float32, copy=True))
        return torch.stack(logits)

    def tokens_a_second(self, step: Callable[[], None], steps: int) -> float:
        self.position.fill_(PROMPT_TOKENS)
        started = time.perf_counter()
        for _ in range(steps):
            step()
        # Reading them waits for the GPU.
        return len(self.tokens.tolist()) * steps / (time.perf_counter() - started)


@contextmanager
def stepping(decoder: Decoder, add_and_norm: AddAndNorm) -> Iterator[Callable[[], None]]:
    step = functools.partial(decoder.step, add_and_norm)
    if not decoder.logits.is_cuda:
        yield step
        return
    # A group's first call sets it up, which a graph cannot capture.
    decoder.position.zero_()
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        step()
    yield graph.replay
    # NCCL cannot close a group while a graph has its calls.
    torch.cuda.synchronize()
    graph.reset()


def why_no_nccl(size: int, device: torch.device) -> str | None:
    if device.type != "cuda" or not dist.is_nccl_available():
        return "it needs a GPU, and a PyTorch that was built with it"
    if size <= torch.cuda.device_count():
        return None
    version = dist.ProcessGroupNCCL.get_runtime_nccl_version()  # type: ignore[call-arg]
    if version < (2, 32):
        return f"ranks that share a GPU need release 2.32, and this is {'.'.join(map(str, version))}"
    if not os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control")):
        return "without MPS, each of its calls waits for whole time slices of the shared GPU"
    return None


def new_group(backend: str, size: int) -> dist.ProcessGroup | None:
    """Of the first `size` ranks. The others get None."""
    options = None
    if backend == "nccl" and size > torch.cuda.device_count():
        os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        if size > 2:
            # Every rank's blocks must fit on the GPU at once.
            options = dist.ProcessGroupNCCL.Options()
            options.config.max_ctas = min(torch.cuda.get_device_properties().multi_processor_count, 128) // size
    group = dist.new_group(list(range(size)), DEADLINE, backend, options)
    return group if isinstance(group, dist.ProcessGroup) else None


def measure(label: str, decoder: Decoder, add_and_norm: AddAndNorm, expected: Tensor, steps: int) -> str:
    with stepping(decoder, add_and_norm) as step:
        error = float((decoder.read_prompt(step) - expected).norm() / expected.norm())
        speed = statistics.median(decoder.tokens_a_second(step, steps) for _ in range(TIMED_ROUNDS))
    line = f"{label:<28}{speed:8.0f} tokens/s; logits differ from one process's by {error:.1e}"
    if not error < TOLERANCES[decoder.logits.dtype]:
        raise RuntimeError(f"the logits are wrong: {line}")
    return line


@torch.no_grad()
def run(rank: int, arguments: argparse.Namespace, meeting: str) -> None:
    def say(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    def make_decoder(rank: int, size: int) -> Decoder:
        shape = TINY if arguments.tiny else Shape()
        return Decoder(shape, Weights(rank, size, device), arguments.batch, PROMPT_TOKENS + arguments.steps)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
        # The default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    torch.set_num_threads(max(torch.get_num_threads() // max(arguments.ranks), 1))
    dist.init_process_group("gloo", meeting, rank=rank, world_size=max(arguments.ranks))

    whole = make_decoder(0, 1)
    expected = whole.read_prompt(functools.partial(whole.step, alone))
    say(f"{len(whole.layers)} layers of {whole.logits.dtype} on {device.type}, with a batch of {arguments.batch}")
    del whole
    decoders = {size: make_decoder(rank, size) for size in arguments.ranks if rank < size}

    for backend, ways in ("warpring", [fused, unfused]), ("nccl", [unfused]):
        for size in arguments.ranks:
            if backend == "nccl" and (reason := why_no_nccl(size, device)):
                say(f"{size} ranks, nccl is left out: {reason}")
                continue
            dist.barrier()
            if (group := new_group(backend, size)) is None:
                continue
            for way in ways:
                label = f"{size} ranks, {backend}, {way.__name__}"
                say(measure(label, decoders[size], functools.partial(way, group), expected, arguments.steps))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[1, 2, 4, 8], default=[2, 4])
    parser.add_argument("--batch", type=int, default=1, help="sequences that are decoded together")
    parser.add_argument("--steps", type=int, default=64, help="tokens of each sequence in a timed round")
    parser.add_argument("--tiny", action="store_true", help="a model that is small enough for a CPU")
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.steps) < 1:
        parser.error("--batch and --steps must be at least 1")
    # All the ranks are on this machine. NCCL's replays are faster if it need not mix them with eager calls.
    for name, value in ("GLOO_SOCKET_IFNAME", "lo"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_GRAPH_MIXING_SUPPORT", "0"):
        os.environ.setdefault(name, value)
    with tempfile.TemporaryDirectory() as folder:
        options = (arguments, f"file://{folder}/store")
        torch.multiprocessing.spawn(run, options, max(arguments.ranks))  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
