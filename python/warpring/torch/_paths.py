"""Whether NCCL can carry a group's CUDA tensors between islands, and the warnings for slower paths."""

import json
import logging
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from ._layout import Layout

# The first release that takes ranks that share a GPU, if it is asked to.
SHARING_RELEASE = (2, 30)
_SHARING_SWITCH = "NCCL_MULTI_RANK_GPU_ENABLE"
_OFFER_BYTES = 128


class SlowPaths:
    """A group warns of each path once."""

    def __init__(self, layout: Layout) -> None:
        self._ranks = layout.global_ranks
        self._known: set[str] = set()

    def warn(self, path: str, why: str) -> None:
        if path not in self._known:
            self._known.add(path)
            logging.getLogger("warpring").warning("between the machines of ranks %s, %s: %s", self._ranks, path, why)


class Offer(NamedTuple):
    """What one rank can do."""

    gpu: str
    # Empty without NCCL.
    release: list[int]
    allows_sharing: bool


def nccl_release() -> list[int]:
    """Of the library that is loaded, which need not be the one that PyTorch was built with."""
    if not dist.is_nccl_available():
        return []
    return list(dist.ProcessGroupNCCL.get_runtime_nccl_version())  # type: ignore[call-arg]


def can_all_use_nccl(
    gpu: str, layout: Layout, all_gather: Callable[[torch.Tensor, torch.Tensor], object], slow_paths: SlowPaths
) -> bool:
    """Every rank gets the same answer. `gpu` is a UUID, and `all_gather` takes CPU tensors."""
    text = json.dumps(Offer(gpu, nccl_release(), os.environ.get(_SHARING_SWITCH) == "1"))
    mine = torch.frombuffer(bytearray(text.ljust(_OFFER_BYTES), "ascii"), dtype=torch.uint8)
    all_gather(everyones := mine.new_empty(layout.size, _OFFER_BYTES), mine)
    offers = [Offer(*json.loads(bytes(row))) for row in everyones.tolist()]
    if why := _why_not_nccl(dict(zip(layout.global_ranks, offers, strict=True))):
        slow_paths.warn("collectives of CUDA tensors go through host memory and Gloo, and block", why)
    return not why


def _why_not_nccl(offers: dict[int, Offer]) -> str | None:
    first, release = next((rank, offer.release) for rank, offer in offers.items())
    can_share = tuple(release) >= SHARING_RELEASE and all(offer.allows_sharing for offer in offers.values())
    users: dict[str, int] = {}
    for rank, offer in offers.items():
        if not offer.release:
            return f"global rank {rank} has no NCCL"
        if offer.release != release:
            return f"global ranks {first} and {rank} have different releases of NCCL"
        if (other := users.setdefault(offer.gpu, rank)) != rank and not can_share:
            needs = f"release {'.'.join(map(str, SHARING_RELEASE))} or later and {_SHARING_SWITCH}=1 on every rank"
            return f"global ranks {other} and {rank} share a GPU, for which NCCL needs {needs}"
    return None
