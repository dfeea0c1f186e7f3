"""The torch.distributed backend: all-reduce of CPU tensors beside Gloo."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist

import warpring.torch  # noqa: F401

# Bytes, and calls in a round.
SIZES = {"4 KiB": (4 << 10, 300), "1 MiB": (1 << 20, 60), "64 MiB": (64 << 20, 4)}


def separate_cores() -> list[int]:
    """One hardware thread of each core that this process may use."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as siblings:
                cores.setdefault(siblings.read(), cpu)
        except OSError:
            cores[str(cpu)] = cpu
    return list(cores.values()) if len(cores) > 1 else sorted(os.sched_getaffinity(0))


def time_round(tensor: torch.Tensor, calls: int, group: Any) -> list[float]:
    """Every call doubles the values, so a wrong one shows at the end. They start again before they overflow."""
    times = []
    start = torch.arange(len(tensor)).remainder(251).float()
    for done in range(0, calls, 100):
        count = min(100, calls - done)
        torch.add(start, dist.get_rank(), out=tensor)
        dist.barrier(group)
        for _ in range(count):
            started = time.perf_counter()
            dist.all_reduce(tensor, group=group)
            times.append(time.perf_counter() - started)
        if not torch.equal(tensor, (2 * start + 1) * 2.0 ** (count - 1)):
            sys.exit(f"{dist.get_backend(group)} gave a wrong sum")
    return times


def compare(rank: int, arguments: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    cores = separate_cores()
    # Gloo's threads inherit this, so each rank has one core for everything.
    os.sched_setaffinity(0, {cores[rank - 2]})
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("warpring", f"file://{folder}/store", rank=rank, world_size=2)
    groups = {"warpring": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    if rank == 0:
        print(f"PyTorch {torch.__version__}, f32, 2 ranks on CPUs {cores[-2:]}; median of each round's median call")
    for label, (nbytes, calls) in SIZES.items():
        tensor = torch.empty(nbytes // 4)
        rounds: dict[str, list[float]] = {name: [] for name in groups}
        for _ in range(1 + arguments.rounds):
            for name, group in groups.items():
                rounds[name].append(statistics.median(time_round(tensor, calls, group)) * 1e6)
        ours, theirs = (statistics.median(times[1:]) for times in rounds.values())
        if rank == 0:
            print(f"{label:>7}: warpring {ours:9.1f} µs, Gloo {theirs:9.1f} µs, {theirs / ours:5.1f}x", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if len(separate_cores()) < 2:
        sys.exit("This needs two cores.")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(compare, (arguments, folder), nprocs=2)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
