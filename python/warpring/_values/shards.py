"""Which part of its whole a `DTensor` has."""

import weakref
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

# The tensor's dimension, the pieces that it is first cut into, this rank's index, and the number of ranks.
Cut = tuple[int, int, int, int]

# A mesh is slow to ask.
_places: weakref.WeakKeyDictionary[DeviceMesh, list[tuple[int, int]] | None] = weakref.WeakKeyDictionary()


def local_of(tensor: Any) -> Any:
    local = tensor._local_tensor
    # A redistribution may still be under way.
    return local.wait() if hasattr(local, "wait") else local


def _place_in(mesh: DeviceMesh) -> list[tuple[int, int]] | None:
    """This rank's index and the mesh's size, for each of its dimensions."""
    try:
        return _places[mesh]
    except KeyError:
        indices = mesh.get_coordinate()
        return _places.setdefault(mesh, None if indices is None else list(zip(indices, mesh.shape, strict=True)))


def cuts_of(tensor: Any) -> tuple[tuple[int, ...], bool, list[Cut] | None]:
    """The whole's shape, whether this rank is in the mesh, and the cuts in their order, if cuts describe it."""
    spec = tensor._spec
    whole, place, cuts = spec.shape, _place_in(spec.mesh), {}
    if place is None:
        return whole, False, None
    for axis, (placement, (index, size)) in enumerate(zip(spec.placements, place, strict=True)):
        if type(placement) in (Shard, _StridedShard):
            cuts[axis] = placement.dim % len(whole), int(getattr(placement, "split_factor", 1)), index, size
        elif size > 1 and not placement.is_replicate():
            return whole, True, None
    order = [axis for entry in getattr(spec, "shard_order", None) or () for axis in entry.mesh_dims if axis in cuts]
    return whole, True, [cuts[axis] for axis in (order if len(order) == len(cuts) else cuts)]


def describe(tensor: Any) -> str:
    """Equal for two tensors only if their shards are the same part of equally shaped wholes."""
    cuts = [
        f"{placement!r} {index} of {size}"
        for placement, (index, size) in zip(tensor.placements, _place_in(tensor.device_mesh) or (), strict=False)
        if not placement.is_replicate() and size > 1
    ]
    return (
        f"{', '.join(cuts) or 'a part'} of {list(tensor.shape)}, with a local shape of {list(local_of(tensor).shape)}"
    )
