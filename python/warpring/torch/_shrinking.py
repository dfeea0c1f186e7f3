"""Lets `dist.shrink_group` return this backend's group.

PyTorch wraps what a backend's `shrink` returns in a new C++ group, which only a backend in C++ fits. So that one step
is replaced for groups of this backend.
"""

from typing import Any

import torch.distributed as dist

from ._process_group import ProcessGroup


def install() -> None:
    c10d: Any = dist.distributed_c10d
    wrap = getattr(c10d, "_create_shrunk_process_group", None)
    if wrap is None:
        return

    def adopt(backend: Any, remaining_ranks: list[int], metadata: Any, is_default_group: bool) -> Any:
        if not isinstance(backend, ProcessGroup):
            return wrap(backend, remaining_ranks, metadata, is_default_group)
        # PyTorch makes its table of ranks from this list, and more may have died than the caller knew.
        remaining_ranks[:] = backend._layout.global_ranks
        backend._set_group_name(metadata["new_group_name"])
        backend._set_group_desc("default:shrunken" if is_default_group else f"{metadata['original_group_name']}:shrunk")
        if metadata.get("bound_device_id") is not None:
            backend.bound_device_id = metadata["bound_device_id"]
        return backend

    c10d._create_shrunk_process_group = adopt
    ProcessGroup.supports_shrinking = True
