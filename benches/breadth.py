"""The calls that no headline shows, made eagerly through PyTorch among ranks that share GPU 0. Run it under `with-mps`.

NCCL is as for collectives.py. Each line is JSON: `us` is the median time of a call, and `cpu` the CPU's share of it.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from collectives import ENVIRONMENT, Case, group_of, holds, timed, total, values
from torch import Tensor
from torch.distributed import _functional_collectives as functional

SIZES, COUNTS, PIECES = (16 << 10, 2 << 20, 32 << 20), (2, 6), 64


def once(name: str, size: int, call: Callable[[], Any], is_right: Callable[[Any], bool]) -> Case:
    """Only its first result is checked."""
    return Case(name, size, call, lambda: None, is_right)


def point_to_point(group: Any, rank: int, ranks: int, size: int) -> Iterator[Case]:
    x, got, before = values(size, rank), values(size, rank), (rank - 1) % ranks

    def shift() -> None:
        both = [dist.P2POp(dist.isend, x, (rank + 1) % ranks, group), dist.P2POp(dist.irecv, got, before, group)]
        for work in dist.batch_isend_irecv(both):
            work.wait()

    def there_and_back() -> None:
        for sender in range(2):
            dist.send(x.mul_(1), 1 - rank, group) if rank == sender else dist.recv(x, 1 - rank, group)

    yield once("shift", size, shift, holds(got, values(size, before)))
    if ranks == 2:
        yield once("send and recv", size, there_and_back, holds(x, values(size, 0)))


def in_parts(group: Any, rank: int, ranks: int, size: int) -> Iterator[Case]:
    count = size // 2 // ranks

    def parts_of(owner: int) -> list[Tensor]:
        return list(values(size, owner)[: count * ranks].chunk(ranks))

    def share(source: int, target: int) -> int:
        return count // 4 * (1 + (source + 2 * target) % 4) // 8 * 8

    def has_every_first(_: Any) -> bool:
        return all(part.equal(parts_of(owner)[0]) for owner, part in enumerate(spare))

    parts, everyone = parts_of(rank), range(ranks)
    spare = [torch.zeros_like(part) for part in parts]
    sends, takes = [share(rank, peer) for peer in everyone], [share(peer, rank) for peer in everyone]
    source, target = parts[0].new_full([sum(sends)], rank), parts[0].new_zeros(sum(takes))
    senders = torch.cat([target.new_full([take], peer) for peer, take in enumerate(takes)])
    uneven = partial(dist.all_to_all_single, target, source, takes, sends, group)
    yield once("all_to_all, uneven", size, uneven, holds(target, senders))
    yield once("all_gather, list", size, partial(dist.all_gather, spare, parts[0], group), has_every_first)
    summed = total(size, ranks)[rank * count :][:count]
    scatter_sums = partial(dist.reduce_scatter, spare[0], parts, group=group)
    yield once("reduce_scatter, list", size, scatter_sums, holds(spare[0], summed))
    gather = partial(dist.gather, parts[0], None if rank else spare, 0, group)
    yield Case("gather", size, gather, spare[1].zero_, lambda _: rank != 0 or has_every_first(_))
    scatter = partial(dist.scatter, spare[0], None if rank else parts, 0, group)
    yield Case("scatter", size, scatter, spare[0].zero_, holds(spare[0], parts_of(0)[rank]))


def reductions(group: Any, rank: int, ranks: int, size: int) -> Iterator[Case]:
    x, lowest, summed = values(size, rank), values(size, 0), total(size, ranks)
    for name, tensor, op, wanted in (
        ("f32 average", x[: size // 4].float(), dist.ReduceOp.AVG, lowest[: size // 4].float() + (ranks - 1) / 2),
        ("i64 max", x[: size // 8].long(), dist.ReduceOp.MAX, lowest[: size // 8].long() + ranks - 1),
        ("odd length and address", x.clone()[1:-2], dist.ReduceOp.SUM, summed[1:-2]),
    ):
        is_close = partial(lambda found, wanted, _: bool(found.allclose(wanted)), tensor, wanted)
        yield once(f"all_reduce, {name}", size, partial(dist.all_reduce, tensor, op, group), is_close)
    got, pieces = x.clone(), [piece.clone() for piece in x.chunk(PIECES)]

    def copy_sum() -> None:
        got.copy_(functional.all_reduce(x, "sum", group))

    def coalesced() -> None:
        with dist.distributed_c10d._coalescing_manager(group):
            for piece in pieces:
                dist.all_reduce(piece, group=group)

    yield once("reduce", size, partial(dist.reduce, got, 0, group=group), lambda _: rank != 0 or got.equal(summed))
    yield Case("all_reduce, functional", size, copy_sum, got.zero_, holds(got, summed))
    yield once(f"all_reduce, {PIECES} coalesced", size, coalesced, lambda _: torch.cat(pieces).equal(summed))


def cases(group: Any, rank: int, ranks: int) -> Iterator[Case]:
    for size in SIZES:
        for kind in point_to_point, in_parts, reductions:
            yield from kind(group, rank, ranks, size)
    loss, objects = torch.ones((), device="cuda"), list[Any]([None] * ranks)

    def read_loss() -> float:
        dist.all_reduce(loss, group=group)
        return loss.item()

    yield once("all_reduce, then item", 4, read_loss, lambda found: found == ranks)
    yield once("barrier", 0, partial(dist.barrier, group), lambda found: found is None)
    gather_objects = partial(dist.all_gather_object, objects, {"rank": rank}, group)
    yield once("all_gather_object", 0, gather_objects, lambda _: objects == [{"rank": each} for each in range(ranks)])


def measure(case: Case, meeting: Any) -> dict[str, Any]:
    calls = 4 if case.size == SIZES[-1] or "coalesced" in case.name else 20
    torch.cuda.synchronize()
    dist.barrier(meeting)
    is_right = torch.tensor(case.check())
    dist.all_reduce(is_right, dist.ReduceOp.MIN, meeting)
    us, cpu = timed(lambda: [case.call() for _ in range(calls)], calls, meeting)
    return dict(op=case.name, bytes=case.size, us=us, cpu=cpu, ok=bool(is_right))


def worker(rank: int, peers: list[str], store: str) -> None:
    torch.cuda.set_device(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), max(COUNTS), rank)
    if "warpring" in peers:
        import warpring.torch  # noqa: F401
    for ranks in COUNTS:
        meeting, groups = dist.new_group(list(range(ranks)), backend="gloo"), [group_of(peer, ranks) for peer in peers]
        # The peers take turns at each call, since a machine's speed drifts.
        for alike in zip(*(cases(group, rank, ranks) for group in groups), strict=True) if rank < ranks else ():
            for peer, case in zip(peers, alike, strict=True):
                row = dict(peer=peer, ranks=ranks) | measure(case, meeting)
                if rank == 0:
                    print(json.dumps(row), flush=True)
        torch.cuda.synchronize()
        dist.barrier()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="+", choices=["warpring", "nccl"])
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        options = (parser.parse_args().peers, f"{folder}/store")
        torch.multiprocessing.spawn(worker, options, nprocs=max(COUNTS))  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
