"""Which ranks can reach each other through warpring, as agreed through the store."""

import functools
import json
import math
import os
import pathlib
import secrets
import socket
import zlib
from dataclasses import dataclass

import torch
from torch._C._distributed_c10d import PrefixStore, Store

from .._native import folder_of_names
from ._watch import Watch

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
    # Nor has its prefix been used before.
    store: Store
    # Whether any rank sees a GPU.
    has_gpu: bool

    @property
    def size(self) -> int:
        return len(self.global_ranks)

    @property
    def island_global_ranks(self) -> list[int]:
        return [self.global_ranks[rank] for rank in self.island]

    def describe(self, rank: int) -> str:
        global_rank = self.global_ranks[rank]
        return f"rank {rank}" if global_rank == rank else f"rank {rank} (global rank {global_rank})"


def store_of_ranks(store: Store, global_ranks: list[int]) -> Store:
    """Groups of different ranks can get the same prefix from PyTorch."""
    return PrefixStore(f"warpring/{zlib.crc32(str(global_ranks).encode())}", store)


def agree_on_layout(store: Store, rank: int, global_ranks: list[int], timeout: float, watch: Watch) -> Layout:
    call = _RollCall(store, rank, len(global_ranks), watch)
    if not watch.poll(call.follow if rank else call.lead, timeout):
        absent = ", ".join(f"rank {global_ranks[other]}" for other in call.absent())
        raise TimeoutError(f"timed out waiting for global {absent} to join")
    return layout_of(list(call.entries.values()), rank, global_ranks, PrefixStore(call.roll, store))


def entry_of(token: str) -> str:
    """What a rank tells the others."""
    return json.dumps([token, machine_identity(), sees_a_gpu()])


def layout_of(entries: list[str], rank: int, global_ranks: list[int], store: Store, attempt: str = "") -> Layout:
    """`attempt` tells apart the groups that have the same entries."""
    tokens, machines, gpus = zip(*map(json.loads, entries), strict=True)
    islands = islands_of(list(machines))
    island = next(island for island in islands if rank in island)
    return Layout(
        rank=rank,
        global_ranks=global_ranks,
        islands=islands,
        island=island,
        name=f"torch-{tokens[island[0]]}{attempt}",
        store=store,
        has_gpu=any(gpus),
    )


class _RollCall:
    """A store can outlive its groups, so any entry in it may be left from an earlier attempt.

    Each rank writes an entry with a new token. Rank 0 publishes all the entries as a *roll*, and again when one
    changes. A rank signs a roll that has its own token. A roll that all have signed is therefore wholly new.
    """

    def __init__(self, store: Store, rank: int, size: int, watch: Watch) -> None:
        self._store, self._rank, self._size, self._watch = store, rank, size, watch
        self._machine = machine_identity()
        self._entry = entry_of(watch.token)
        self._has_signed = False
        self.roll = ""
        self.entries: dict[int, str] = {}
        store.set(f"rank/{rank}", self._entry)

    def lead(self) -> bool:
        store, ranks = self._store, range(self._size)
        if self.roll and store.check([f"{self.roll}/signed/{rank}" for rank in ranks]):
            store.set(f"{self.roll}/agreed", "")
            return True
        keys = {rank: f"rank/{rank}" for rank in ranks if rank in self.entries or store.check([f"rank/{rank}"])}
        seen = dict(zip(keys, map(bytes.decode, store.multi_get(list(keys.values()))), strict=True))
        if seen != self.entries:
            self._take(seen)
            if len(seen) == self._size:
                self.roll = secrets.token_hex(8)
                store.set(f"{self.roll}/entries", "\n".join(seen.values()))
                store.set("roll", self.roll)
                self._sign()
        return False

    def follow(self) -> bool:
        store = self._store
        latest = store.get("roll").decode() if store.check(["roll"]) else ""
        # Asked second: rank 0 may have agreed, and gone on to the roll of a later group.
        if self._has_signed and store.check([f"{self.roll}/agreed"]):
            return True
        if latest != self.roll:
            self.roll, self._has_signed = latest, False
            entries = store.get(f"{latest}/entries").decode().split("\n")
            if entries[self._rank] == self._entry:
                self._take(dict(enumerate(entries)))
                self._sign()
        if not self._has_signed and store.check(["rank/0"]):
            self._take({0: store.get("rank/0").decode()})
        return False

    def absent(self) -> list[int]:
        def without(key: str) -> list[int]:
            return [rank for rank in range(self._size) if not self._store.check([f"{key}/{rank}"])]

        return without("rank") or (without(f"{self.roll}/signed") if self._has_signed else []) or [0]

    def _take(self, entries: dict[int, str]) -> None:
        self.entries = entries
        for rank, entry in entries.items():
            token, machine, _ = json.loads(entry)
            self._watch.note(rank, token, machine == self._machine)

    def _sign(self) -> None:
        self._store.set(f"{self.roll}/signed/{self._rank}", "")
        self._has_signed = True


@functools.cache
def sees_a_gpu() -> bool:
    """It does not start CUDA, so the process may still fork."""
    return torch.cuda.device_count() > 0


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
