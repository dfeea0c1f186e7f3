"""`register`: letting a group's collectives work in a pool's tensors where they lie."""

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_group

from .. import MemoryPool
from ._process_group import NAME, ProcessGroup


def register(pool: MemoryPool, group: dist.ProcessGroup | None = None) -> None:
    """As `Group.register`, for a group of this backend. Every rank calls it, each with a pool on its own GPU."""
    group = _get_default_group() if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError(f"register: this rank is not in the group, or the group's backend is not {NAME}")
    device = torch.device(getattr(pool, "device", "cpu"))
    collectives = group._cpu if device.type == "cpu" else group._gpu or group._join_gpu(device)
    collectives.group.register(pool, group._timeout)
