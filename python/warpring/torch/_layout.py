"""Which ranks can reach each other through warpring, as agreed through the store."""

import math
import os
import pathlib
import secrets
import socket
import zlib
from dataclasses import dataclass
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store

from .._native import folder_of_names

MOST_RANKS_OF_A_GROUP = 8


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Ranks are numbered as in the process group, except in `global_ranks`."""

    rank: int
    global_ranks: list[int]
    # An island is the ranks of one `Group`: a machine's, or a share of them if they are too many. Its first leads it.
    islands: list[list[int]]
    island: list[int]
    # The island's own, and never used before.
    name: str
    store: Store

    @property
    def size(self) -> int:
        return len(self.global_ranks)

    @property
    def island_global_ranks(self) -> list[int]:
        return [self.global_ranks[rank] for rank in self.island]

    def describe(self, rank: int) -> str:
        global_rank = self.global_ranks[rank]
        return f"rank {rank}" if global_rank == rank else f"rank {rank} (global rank {global_rank})"


def agree_on_layout(store: Store, rank: int, global_ranks: list[int], timeout: timedelta) -> Layout:
    # A store can outlive its groups, and a later group gets an earlier one's prefix.
    store = PrefixStore(f"warpring/{zlib.crc32(str(global_ranks).encode())}", store)
    store = PrefixStore(str(store.add(f"joins/{rank}", 1)), store)
    store.set(f"rank/{rank}", f"{secrets.token_hex(8)} {machine_identity()}")
    keys = [f"rank/{other}" for other in range(len(global_ranks))]
    try:
        store.wait(keys, timeout)
    except RuntimeError as error:
        absent = [f"rank {other}" for other, key in zip(global_ranks, keys, strict=True) if not store.check([key])]
        raise TimeoutError(f"timed out waiting for global {', '.join(absent)} to join") from error
    tokens, machines = zip(*(store.get(key).decode().split(" ", 1) for key in keys), strict=True)
    islands = islands_of(list(machines))
    island = next(island for island in islands if rank in island)
    name = f"torch-{tokens[island[0]]}"
    return Layout(rank=rank, global_ranks=global_ranks, islands=islands, island=island, name=name, store=store)


def islands_of(machines: list[str]) -> list[list[int]]:
    islands = []
    for machine in dict.fromkeys(machines):
        ranks = [rank for rank, other in enumerate(machines) if other == machine]
        count = math.ceil(len(ranks) / MOST_RANKS_OF_A_GROUP)
        islands += [ranks[len(ranks) * index // count : len(ranks) * (index + 1) // count] for index in range(count)]
    return islands


def machine_identity() -> str:
    """Equal for processes that can open each other's names: one kernel, one user and one folder of names."""
    if chosen := os.environ.get("WARPRING_MACHINE"):
        return chosen
    try:
        kernel = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        kernel = socket.gethostname()
    found = os.stat(folder_of_names())
    return f"{kernel} {os.geteuid()} {found.st_dev} {found.st_ino}"
