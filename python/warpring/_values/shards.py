"""A `DTensor` travels as its local shard, with a text that says which part of the whole that is."""

from typing import Any

REPLICATED = "a whole tensor"


def local_of(tensor: Any) -> Any:
    local = tensor._local_tensor
    # A redistribution may still be under way.
    return local.wait() if hasattr(local, "wait") else local


def placement_of(tensor: Any) -> str:
    """Equal for two tensors only if their shards are the same elements of equally shaped wholes."""
    mesh = tensor.device_mesh
    place = mesh.get_coordinate()
    if place is None:
        return f"no part of {list(tensor.shape)}"
    cuts = [
        f"{placement!r} {index} of {size}"
        for placement, index, size in zip(tensor.placements, place, mesh.shape, strict=True)
        if not placement.is_replicate() and size > 1
    ]
    return f"{', '.join(cuts)} of {list(tensor.shape)}" if cuts else REPLICATED
