"""What Python users hand between two processes on GPU 0, beside the floors. Run it as it is, and under `with-mps`.

trips    a 4 KiB round trip, into a given tensor, into a new one, and as a dict of five values
weights  2.5 GB in 146 tensors, until the replica's GPU has them; the floor copies from memory that it mapped earlier
shards   the same weights in f32, cut by rows four ways, into one bf16 half that is cut by columns; the peer is
         PyTorch's `_foreach_copy_` from memory that it mapped earlier, and the floor moves as many bytes in one copy
keys     sharing and assembling 5,000 and 50,000 small tensors
loans    sharing and borrowing 1 MiB and 10 GiB that are mapped already, until the loan has ended
pages    8,192 pages of 64 KiB from all over a cache, as a list of views; the floor gathers from the mapped cache
ddp      a DDP step of four ranks, beside the same step with no communication

Each line is JSON, with a median in microseconds. `ok` says whether the results were right.
"""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import warpring
import warpring.torch

ATTENTION = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
LAYER = [*ATTENTION, (8192, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]
SHAPES = [(128256, 2048), *LAYER * 16, (2048,)]
LOANS = 200
VERSIONS = 5


def report(name: str, times: list[float], is_right: object) -> None:
    row = {"case": name, "us": round(statistics.median(times) * 1e6, 1), "ok": bool(is_right)}
    print(json.dumps(row), flush=True)


def channel_of(rank: int, name: str) -> warpring.Channel:
    return (warpring.Channel.open if rank else warpring.Channel.create)(name, 60, device="cuda:0")


def trips(rank: int, _: Connection) -> None:
    tensor = torch.zeros(1024, device="cuda")
    start = tensor[:256]
    record = {"step": 1, "ids": start.int(), "mask": start.bool(), "scores": start.clone(), "x": tensor}
    with channel_of(rank, "trips") as channel:

        def recv_into() -> Any:
            channel.recv_into(tensor)
            return tensor

        ways: list[tuple[str, Any, Callable[[], Any]]] = [
            ("recv_into", tensor, recv_into),
            ("recv", tensor, channel.recv),
            ("recv dict", record, channel.recv),
        ]
        for name, value, receive in ways:
            times = []
            for batch in range(7):
                tensor.fill_(-1 if rank else batch)
                torch.cuda.synchronize()
                begun = time.perf_counter()
                for _trip in range(50):
                    if rank:
                        channel.send(receive())
                    else:
                        channel.send(value)
                        echo = receive()
                torch.cuda.synchronize()
                times.append((time.perf_counter() - begun) / 50)
            if rank == 0:
                report(name, times, (echo["x"] if value is record else echo).eq(6).all())


@dataclass
class Handover:
    """Rank 0 gives each version of its tensors, and rank 1 takes it into its own."""

    rank: int
    pipe: Connection
    tensors: list[Tensor]
    holds: Callable[[int], object]

    def map(self) -> Any:
        """Gives rank 1 a mapping of rank 0's tensors."""
        if self.rank:
            return self.pipe.recv()
        self.pipe.send(self.tensors)
        return None

    def measure(self, name: str, give: Callable[[], object], take: Callable[[], object]) -> None:
        times = []
        torch._foreach_zero_(self.tensors)
        for version in range(1, VERSIONS + 1):
            if self.rank == 0:
                torch._foreach_zero_(self.tensors)
                torch._foreach_add_(self.tensors, version)
                torch.cuda.synchronize()
                self.pipe.recv()
                self.pipe.send(time.perf_counter())
                give()
                self.pipe.recv()
            else:
                self.pipe.send("ready")
                begun = self.pipe.recv()
                take()
                torch.cuda.synchronize()
                times.append(time.perf_counter() - begun)
                self.pipe.send("done")
        if self.rank:
            report(name, times, self.holds(VERSIONS))


def weights(rank: int, pipe: Connection) -> None:
    state = {f"w{at}": torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for at, shape in enumerate(SHAPES)}
    own = list(state.values())
    handover = Handover(rank, pipe, own, lambda version: all(tensor.eq(version).all() for tensor in own))
    mapped = handover.map()
    handover.measure("weights floor", lambda: None, lambda: torch._foreach_copy_(own, mapped))
    with channel_of(rank, "weights") as channel:
        handover.measure("weights send", lambda: channel.send(state), lambda: channel.recv_into(state))
        if rank == 0:
            with warpring.MemoryPool("cuda:0"):
                state = {key: tensor.clone() for key, tensor in state.items()}
            handover.tensors = list(state.values())
        handover.measure("weights share", lambda: channel.share(state), lambda: channel.recv_into(state))


def shards(rank: int, pipe: Connection) -> None:
    """Rank 0 stands in for four ranks of a trainer."""
    if rank:
        own = [torch.zeros(*shape[:-1], shape[-1] // len(shape), device="cuda").bfloat16() for shape in SHAPES]
    else:
        own = [torch.zeros(shape[0] // 4, *shape[1:], device="cuda") for _ in range(4) for shape in SHAPES]
    handover = Handover(rank, pipe, own, lambda version: all(tensor.eq(version).all() for tensor in own))
    mapped, rows = handover.map(), [tensor.chunk(4)[quarter] for quarter in range(4 * rank) for tensor in own]
    overlaps = [part[..., : target.shape[-1]] for part, target in zip(mapped or [], rows, strict=True)]
    handover.measure("shards by hand", lambda: None, lambda: torch._foreach_copy_(rows, overlaps))
    if rank:
        # Each element is read as 4 bytes and written as 2.
        source, copy = torch.zeros(2, sum(tensor.numel() for tensor in own) * 3, dtype=torch.uint8, device="cuda")
    Handover(rank, pipe, own, lambda _: True).measure("shards floor", lambda: None, lambda: copy.copy_(source))

    def placed(tensors: list[Tensor], quarter: int) -> dict[str, warpring.Shard]:
        starts = [(quarter * len(tensor), 0)[: tensor.dim()] for tensor in tensors]
        return {f"w{at}": warpring.Shard(tensors[at], starts[at], shape) for at, shape in enumerate(SHAPES)}

    if rank == 0:
        with warpring.MemoryPool("cuda:0"):
            handover.tensors = own = [tensor.clone() for tensor in own]
    states = [placed(own[quarter * len(SHAPES) :], quarter) for quarter in range(1 if rank else 4)]
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(channel_of(rank, f"shards{quarter}")) for quarter in range(4)]
        handover.measure(
            "shards assemble",
            lambda: [channel.share(state) for channel, state in zip(channels, states, strict=True)],
            lambda: warpring.assemble(channels, states[0], cast=True),
        )


def keys(rank: int, pipe: Connection) -> None:
    def measure(count: int) -> None:
        rows = warpring.MemoryPool("cuda:0").empty((count, 128 if rank else 256), torch.float32)
        state = {f"layers.{at}.weight": warpring.Shard(row, [0], [256]) for at, row in enumerate(rows)}
        handover = Handover(rank, pipe, [rows], lambda version: rows.eq(version).all())
        handover.measure(f"keys {count}", lambda: channel.share(state), lambda: warpring.assemble(channel, state))

    with channel_of(rank, "keys") as channel:
        measure(5_000)
        measure(50_000)


def loans(rank: int, _: Connection) -> None:
    with channel_of(rank, "loans") as channel:
        for name, size in ("loan small", 1 << 20), ("loan large", 10 << 30):
            if rank:
                for _lap in range(LOANS):
                    with channel.consumer.borrow() as view:
                        is_right = len(view) == size
                channel.send(is_right and view[-1].item() == 7)
                continue
            value, times = warpring.MemoryPool("cuda:0").empty(size, torch.uint8).fill_(7), []
            for _lap in range(LOANS):
                begun = time.perf_counter()
                channel.share(value).wait()
                times.append(time.perf_counter() - begun)
            report(name, times, channel.recv())


def pages(rank: int, pipe: Connection) -> None:
    cache = torch.zeros(16384, 32768, dtype=torch.bfloat16, device="cuda")
    chosen = torch.randperm(len(cache), generator=torch.Generator().manual_seed(1))[:8192]
    views, on_gpu = [cache[page] for page in chosen.tolist()], chosen.cuda()
    handover = Handover(rank, pipe, [cache], lambda version: cache[on_gpu].eq(version).all())
    mapped = handover.map()

    def gather() -> None:
        # The widest type moves 16 bytes at a time.
        cache.view(torch.complex128)[on_gpu] = mapped[0].view(torch.complex128)[on_gpu]

    handover.measure("pages floor", lambda: None, gather)
    with channel_of(rank, "pages") as channel:
        handover.measure("pages send", lambda: channel.send(views), lambda: channel.recv_into(views))


def ddp(rank: int, _: Connection) -> None:
    dist.init_process_group("warpring", f"file://{os.environ['WARPRING_DIR']}/store", rank=rank, world_size=4)
    torch.manual_seed(0)
    layers: list[Any] = [torch.nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True) for _ in range(12)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
    batch = torch.rand(8, 512, 768, device="cuda") + rank
    modes: dict[str, Callable[[], Any]] = {"ddp alone": model.no_sync, "ddp": contextlib.nullcontext}
    for name, mode in modes.items():
        times = []
        for _step in range(9):
            model.zero_grad()
            dist.barrier()
            begun = time.perf_counter()
            with mode(), torch.autocast("cuda", torch.bfloat16):
                model(batch)[..., 0].mean().backward()
            torch.cuda.synchronize()
            dist.barrier()
            times.append(time.perf_counter() - begun)
        sums = [None] * 4
        dist.all_gather_object(sums, layers[0].linear1.weight.grad.abs().sum().item())
        if rank == 0:
            report(name, times[2:], (len(set(sums)) == 1) == (name == "ddp"))
    dist.destroy_process_group()


CASES: dict[str, Callable[[int, Connection], None]] = {
    "trips": trips,
    "weights": weights,
    "shards": shards,
    "keys": keys,
    "loans": loans,
    "pages": pages,
    "ddp": ddp,
}


def worker(rank: int, cases: list[str], pipes: list[Connection]) -> None:
    for case in cases:
        CASES[case](rank, pipes[rank % 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="[default: all]")
    wanted = parser.parse_args().cases or list(CASES)
    if not set(wanted) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WARPRING_DIR"] = folder
        for ranks in 2, 4:
            if cases := [case for case in wanted if (case == "ddp") == (ranks == 4)]:
                torch.multiprocessing.spawn(worker, (cases, Pipe()), nprocs=ranks)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
