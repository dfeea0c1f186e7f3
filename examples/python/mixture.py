"""Four ranks share out the experts of a small Qwen3-MoE with seeded random weights. It trains, and then decodes.

Both are checked against the whole model in one process, and timed beside the same model on `all_to_all_single`.
"""

import argparse
import copy
import functools
import inspect
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from warpring.torch import TokenSwitch

RANKS, EXPERTS, PICKS, VOCABULARY, ALIGNMENT = 4, 32, 4, 1000, 8
LOCAL, BATCH, DECODED = EXPERTS // RANKS, 4, 16


class Experts(nn.Module):
    """This rank's share of a layer's experts."""

    way: Callable[..., Tensor]

    def __init__(self, whole: Any, rank: int) -> None:
        super().__init__()
        own = (weight.detach().chunk(RANKS)[rank].clone() for weight in (whole.gate_up_proj, whole.down_proj))
        self.gate_up_proj, self.down_proj = map(nn.Parameter, own)

    def compute(self, rows: Tensor, offsets: Tensor) -> Tensor:
        gate, up = torch._grouped_mm(rows, self.gate_up_proj.mT, offsets).chunk(2, dim=1)
        return torch._grouped_mm(nn.functional.silu(gate) * up, self.down_proj.mT, offsets)

    def forward(self, rows: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        return self.way(self, rows, picks, weights)


def switched(switch: TokenSwitch, experts: Experts, rows: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    routing = switch.create_routing(picks, layout="expert_major", alignment=ALIGNMENT)
    rows, placed_weights, _ = switch.dispatch(routing, rows, weights)
    assert placed_weights is not None
    return switch.combine(routing, experts.compute(rows, routing.offsets) * placed_weights[:, None])


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, takes: list[int], sends: list[int], group: Any) -> Tensor:
        ctx.back, output = (sends, takes, group), rows.new_empty(sum(takes), rows.shape[1])
        dist.all_to_all_single(output, rows.contiguous(), takes, sends, group)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return exchange(gradients[0], *ctx.back), None, None, None


exchange: Callable[..., Tensor] = AllToAll.apply


def exchanged(group: Any, experts: Experts, rows: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    """The usual way: exchange the counts, read them on the CPU, and permute the rows on both sides."""
    chosen, order = picks.flatten().sort(stable=True)
    going = chosen.new_zeros(EXPERTS).scatter_add_(0, chosen, torch.ones_like(chosen))
    dist.all_to_all_single(coming := torch.empty_like(going), going, group=group)
    sends, takes = torch.stack([going, coming]).view(2, RANKS, LOCAL).sum(2).tolist()
    arrived = exchange(rows[order // PICKS], takes, sends, group)
    by_expert = (torch.repeat_interleave(coming, output_size=len(arrived)) % LOCAL).argsort(stable=True)
    results = experts.compute(arrived[by_expert], coming.view(RANKS, LOCAL).sum(0).cumsum(0).int())
    results = torch.empty_like(results).index_copy(0, by_expert, results)
    back = exchange(results, sends, takes, group)
    return (torch.empty_like(back).index_copy(0, order, back).view(len(rows), PICKS, -1) * weights[..., None]).sum(1)


def use(model: Any, way: Callable[..., Tensor], argument: Any) -> None:
    for layer in model.model.layers:
        layer.mlp.experts.way = functools.partial(way, argument)


def train(model: Any, tokens: Tensor, ranks: int) -> None:
    """One step. An expert's gradient has every rank's rows already."""
    model.zero_grad()
    (model(tokens, labels=tokens, use_cache=False).loss / ranks).backward()
    if ranks > 1:
        common = [weight.grad for name, weight in model.named_parameters() if ".experts." not in name]
        dist.group.WORLD.allreduce_coalesced(common).wait()  # type: ignore[union-attr]
    with torch.no_grad():
        torch._foreach_add_(list(model.parameters()), [weight.grad for weight in model.parameters()], alpha=-0.01)


class Decoder:
    """Greedy decoding in buffers that stay where they are, so that a graph can replay a step."""

    def __init__(self, model: Any, first: Tensor) -> None:
        config, self.model = model.config, model
        self.tokens, self.position = first[:, None].repeat(1, DECODED + 1), first.new_zeros(1)
        self.logits = torch.zeros(BATCH, DECODED, VOCABULARY, dtype=model.dtype, device=first.device)
        shape = config.num_hidden_layers, 2, BATCH, config.num_key_value_heads, DECODED, config.head_dim
        self.cache = self.logits.new_zeros(shape)
        # Releases of transformers differ on its name.
        is_new = "cache" in inspect.signature(model.model.layers[0].forward).parameters
        self.as_cache = {"cache" if is_new else "past_key_values": self}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """What a layer asks of its cache."""
        return self.cache[layer].index_copy_(3, self.position, torch.stack([keys, values])).unbind()

    @torch.no_grad()
    def step(self) -> None:
        body, position = self.model.model, self.position
        x = body.embed_tokens(self.tokens.index_select(1, position))
        mask = (torch.arange(DECODED, device=x.device) <= position).view(1, 1, 1, -1)
        angles = body.rotary_emb(x, position[None])
        for layer in body.layers:
            x = layer(x, attention_mask=mask, position_embeddings=angles, **self.as_cache)
        logits = self.model.lm_head(body.norm(x))
        self.logits.index_copy_(1, position, logits)
        self.tokens.index_copy_(1, position + 1, logits.argmax(2))
        position.add_(1).remainder_(DECODED)


def replayed(step: Callable[[], None]) -> Callable[[], None]:
    if not torch.cuda.is_available():
        return step
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        step()
    return graph.replay


def milliseconds(step: Callable[[], None], steps: int) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(steps):
            step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) * 1e3 / steps)
    return statistics.median(times)


def require(errors: Tensor, most: float, what: str) -> None:
    if not errors < most:
        raise SystemExit(f"{what} differ from one process's by {errors:.2g}")


def run(rank: int, arguments: argparse.Namespace, meeting: str) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    torch.set_num_threads(1)
    dist.init_process_group("warpring", meeting, rank=rank, world_size=RANKS)
    other, (width, length) = dist.new_group(backend=arguments.beside), (64, 16) if arguments.tiny else (1024, 256)
    sizes = {"hidden_size": width, "moe_intermediate_size": width // 4, "head_dim": width // 8}
    sizes |= {"num_attention_heads": 8, "num_hidden_layers": 4, "vocab_size": VOCABULARY}
    options: dict[str, Any] = {"num_experts": EXPERTS, "num_experts_per_tok": PICKS, "norm_topk_prob": True, **sizes}
    torch.manual_seed(0)
    with device:
        whole: Any = Qwen3MoeForCausalLM(Qwen3MoeConfig(experts_implementation="eager", **options))
        batches = torch.randint(VOCABULARY, (3, RANKS, BATCH, length))
    model = copy.deepcopy(whole)
    for layer in model.model.layers:
        layer.mlp.experts = Experts(layer.mlp.experts, rank)
    # A rank has room for twice its share of the rows in training, and for all of them in decoding.
    for_training = TokenSwitch(None, EXPERTS, BATCH * length, 2 * PICKS * BATCH * length + LOCAL * ALIGNMENT)
    for_decoding = TokenSwitch(None, EXPERTS, BATCH, RANKS * PICKS * BATCH + LOCAL * ALIGNMENT)

    use(model, switched, for_training)
    for batch in batches:
        train(model, batch[rank], RANKS)
        train(whole, batch.flatten(0, 1), 1)
        for (name, own), all in zip(model.named_parameters(), whole.parameters(), strict=True):
            expected = all.grad.chunk(RANKS)[rank] if ".experts." in name else all.grad
            # Rounding may change a few rows' picks.
            require((own.grad - expected).norm() / expected.norm(), 0.05, f"The gradients of {name}")

    times = {}
    model.to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    for way, argument in (switched, for_decoding), (exchanged, other):
        use(model, way, argument)
        decoder = Decoder(model, batches[0, rank, :, 0])
        step = replayed(decoder.step) if way is switched else decoder.step
        decoder.position.zero_()
        times["A decoding", way] = milliseconds(step, DECODED)
        logits = whole(decoder.tokens[:, :-1]).logits.detach()
        require(((decoder.logits - logits).norm(dim=2) / logits.norm(dim=2)).median(), 0.05, "The logits")
    for way, argument in (switched, for_training), (exchanged, other):
        use(model, way, argument)
        times["A training", way] = milliseconds(functools.partial(train, model, batches[0, rank], RANKS), 1)
    if rank == 0:
        for job in "A training", "A decoding":
            ours, usual = times[job, switched], times[job, exchanged]
            print(f"{job} step: {ours:.2f} ms, and {usual:.2f} ms by all_to_all_single over {arguments.beside}")
        print("Done: the gradients and the logits are those of one process.")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", default="warpring", help="the backend for all_to_all_single, such as nccl")
    parser.add_argument("--tiny", action="store_true", help="a model that is small enough for a CPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(run, (arguments, f"file://{folder}/store"), RANKS)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
