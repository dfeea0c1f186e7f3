"""bf16 collectives as a PyTorch user calls them, among ranks that share GPU 0. Run it under `with-mps`.

NCCL must be a release that accepts several ranks on a GPU, such as 2.32.3; name it in LD_PRELOAD.
`symm` is PyTorch's symmetric memory, one-shot and two-shot, with the input already in its shared buffer.
It gets two ranks only, since four hang on one GPU.

Each line of OUT is JSON. `bytes` is a call's larger tensor. `eager` and `graph` are the median µs of a call,
and `cpu` is the CPU's share of an eager one. `ok` says whether the results were right.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import rms_norm

REDUCE_SIZES = (16 << 10, 128 << 10, 512 << 10, 2 << 20, 16 << 20, 128 << 20)
OTHER_SIZES = (16 << 10, 2 << 20, 128 << 20)
DEADLINE, ROW, EPS = timedelta(seconds=25), 8192, 1e-6
ENVIRONMENT = dict(
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    NCCL_MULTI_RANK_GPU_ENABLE="1",
    NCCL_NVLS_ENABLE="0",
    # With mixing on, NCCL's replayed calls cost more here than its eager ones, which would flatter its rivals.
    NCCL_GRAPH_MIXING_SUPPORT="0",
    TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1",
    OMP_NUM_THREADS="1",
)


@dataclass
class Case:
    name: str
    size: int
    call: Callable[[], Any]
    # Gives the call fresh values.
    reset: Callable[[], object]
    # Takes what the call returned.
    is_right: Callable[[Any], bool]

    def check(self) -> bool:
        self.reset()
        return self.is_right(self.call())


def values(size: int, rank: int) -> Tensor:
    return (torch.arange(size // 2, device="cuda") % 7 + rank).bfloat16()


def total(size: int, ranks: int) -> Tensor:
    return sum((values(size, rank) for rank in range(1, ranks)), values(size, 0))


def holds(tensor: Tensor, wanted: Tensor) -> Callable[[Any], bool]:
    return lambda _: tensor.equal(wanted)


def all_reduces(group: Any, rank: int, ranks: int, size: int) -> Iterator[Case]:
    x = values(size, rank)
    is_right = holds(x, total(size, ranks))

    def reset() -> None:
        x.copy_(values(size, rank))

    def asynchronous() -> None:
        work: Any = dist.all_reduce(x, group=group, async_op=True)
        work.wait()

    yield Case("all_reduce", size, lambda: dist.all_reduce(x, group=group), reset, is_right)
    if size == REDUCE_SIZES[0]:
        yield Case("all_reduce async", size, asynchronous, reset, is_right)


def pooled_all_reduces(group: Any, rank: int, ranks: int) -> Iterator[Case]:
    """They come last, since a group with a registered pool takes another way for its other large all-reduces too."""
    warpring = sys.modules["warpring"]
    pool = warpring.MemoryPool("cuda:0")
    room = pool.empty(REDUCE_SIZES[-1] // 2, torch.bfloat16)
    warpring.torch.register(pool, group)
    for size in REDUCE_SIZES[3:]:
        x = room[: size // 2]
        call, reset = partial(dist.all_reduce, x, group=group), partial(x.copy_, values(size, rank))
        yield Case("all_reduce pooled", size, call, reset, holds(x, total(size, ranks)))


def all_reduce_rms_norm(group: Any, rank: int, ranks: int, size: int) -> Case:
    """One fused call where the backend has it, and else the same in three."""
    x, summed = values(size, rank).view(-1, ROW), total(size, ranks).view(-1, ROW)
    residual, weight, normed = torch.zeros_like(x), torch.ones_like(x[0]), rms_norm(summed, [ROW], eps=EPS)
    fused = getattr(sys.modules.get("warpring.torch"), "all_reduce_rms_norm", None)

    def call() -> Any:
        if fused and dist.get_backend(group) == "warpring":
            return fused(x, residual, weight, EPS, group=group)
        dist.all_reduce(x, group=group)
        return rms_norm(residual.add_(x), [ROW], weight, EPS)

    def reset() -> None:
        x.copy_(values(size, rank).view_as(x))
        residual.zero_()

    def is_right(result: Tensor) -> bool:
        return result.allclose(normed, atol=0.02) and residual.equal(summed)

    return Case("all_reduce_rms_norm", size, call, reset, is_right)


def other_collectives(group: Any, rank: int, ranks: int, size: int) -> Iterator[Case]:
    x, part, whole = values(size, rank), values(size // ranks, rank), values(size, 0)
    small, mine = torch.empty_like(part), [values(size, peer).chunk(ranks)[rank] for peer in range(ranks)]
    gathered = torch.cat([values(size // ranks, peer) for peer in range(ranks)])
    calls: list[tuple[str, Callable[[], Any], Tensor, Tensor]] = [
        ("all_gather", lambda: dist.all_gather_into_tensor(whole, part, group=group), whole, gathered),
        ("reduce_scatter", lambda: dist.reduce_scatter_tensor(small, x, group=group), small, sum(mine[1:], mine[0])),
        ("all_to_all", lambda: dist.all_to_all_single(whole, x, group=group), whole, torch.cat(mine)),
    ]
    for name, call, output, wanted in calls:
        yield Case(name, size, call, output.zero_, holds(output, wanted))
    is_right = holds(whole, values(size, 0))
    yield Case("broadcast", size, lambda: dist.broadcast(whole, 0, group=group), lambda: whole.copy_(x), is_right)


def backend_cases(group: Any, rank: int, ranks: int) -> Iterator[Case]:
    for size in REDUCE_SIZES:
        yield from all_reduces(group, rank, ranks, size)
    for size in REDUCE_SIZES[:3]:
        yield all_reduce_rms_norm(group, rank, ranks, size)
    for size in OTHER_SIZES:
        yield from other_collectives(group, rank, ranks, size)
    if dist.get_backend(group) == "warpring":
        yield from pooled_all_reduces(group, rank, ranks)


def symm_cases(group: Any, rank: int, ranks: int) -> Iterator[Case]:
    import torch.distributed._symmetric_memory as symm

    room = symm.empty(REDUCE_SIZES[-1] // 2, dtype=torch.bfloat16, device=torch.device("cuda"))
    symm.rendezvous(room, group)
    ways = {"one-shot": torch.ops.symm_mem.one_shot_all_reduce, "two-shot": torch.ops.symm_mem.two_shot_all_reduce_}
    for size in REDUCE_SIZES:
        x, summed = room[: size // 2], total(size, ranks)
        for name, op in ways.items():
            if name == "two-shot" or size <= 2 << 20:
                call, reset = partial(op, x, "sum", group.group_name), partial(x.copy_, values(size, rank))
                yield Case(f"all_reduce {name}", size, call, reset, summed.equal)


def timed(work: Callable[[], object], calls: int, meeting: Any) -> list[float]:
    """The µs of a call until the GPU has finished, and until the CPU has."""
    whole, host = [], []
    for _ in range(5):
        torch.cuda.synchronize()
        dist.barrier(meeting)
        work()
        torch.cuda.synchronize()
        begun = time.perf_counter()
        work()
        host.append(time.perf_counter() - begun)
        torch.cuda.synchronize()
        whole.append(time.perf_counter() - begun)
    return [round(statistics.median(times) / calls * 1e6, 2) for times in (whole, host)]


def measure(case: Case, graph: torch.cuda.CUDAGraph, meeting: Any) -> dict[str, Any]:
    calls = min(100, max(4, (64 << 20) // case.size))

    def loop() -> None:
        # The list keeps each call's result until the last call is made.
        _ = [case.call() for _ in range(calls)]

    dist.barrier(meeting)
    was_right = case.check()
    eager, cpu = timed(loop, calls, meeting)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        loop()
    replayed = timed(graph.replay, calls, meeting)[0]
    return dict(op=case.name, bytes=case.size, eager=eager, cpu=cpu, graph=replayed, ok=case.check() and was_right)


def group_of(peer: str, ranks: int) -> Any:
    options = None
    if peer == "nccl" and ranks > 2:
        options = dist.ProcessGroupNCCL.Options()
        # Every rank's grid must be resident at once.
        options.config.max_ctas = 128 >> (ranks - 1).bit_length()
    return dist.new_group(list(range(ranks)), DEADLINE, peer, options)


def worker(rank: int, out: str, peers: list[str], ranks: int, store: str) -> None:
    torch.cuda.set_device(0)
    patience = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks, timeout=patience)
    if "warpring" in peers:
        import warpring.torch  # noqa: F401
    # Kept until the exit, which skips every library's teardown.
    graphs = []
    for peer in (peer for peer in peers if peer != "symm" or ranks == 2):
        meeting = dist.new_group(list(range(ranks)), backend="gloo")
        cases, group = (symm_cases, meeting) if peer == "symm" else (backend_cases, group_of(peer, ranks))
        for case in cases(group, rank, ranks):
            graphs.append(torch.cuda.CUDAGraph())
            row = dict(peer=peer, ranks=ranks) | measure(case, graphs[-1], meeting)
            if rank == 0:
                with open(out, "a") as file:
                    print(json.dumps(row), file=file)
        torch.cuda.synchronize()
        dist.barrier()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", metavar="OUT", help="a file to append to")
    parser.add_argument("peers", nargs="*", metavar="PEER", help="warpring, nccl or symm [default: all]")
    parser.add_argument("--ranks", action="append", type=int, choices=[2, 4, 8], help="[default: all]")
    arguments = parser.parse_args()
    known = ["warpring", "nccl", "symm"]
    peers, counts = arguments.peers or known, arguments.ranks or [2, 4, 8]
    if not set(peers) <= set(known):
        parser.error(f"the peers are {', '.join(known)}")
    os.environ.update(ENVIRONMENT)
    # Each count is a job of its own, since a group's graphs keep their SMs from the next.
    for ranks in counts:
        with tempfile.TemporaryDirectory() as folder:
            options = (arguments.out, peers, ranks, f"{folder}/store")
            torch.multiprocessing.start_processes(worker, options, ranks, start_method="fork")  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
