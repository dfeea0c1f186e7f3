"""What PyTorch calls to make a group of this backend."""

from typing import Any

import torch.distributed as dist

from ._layout import store_of_ranks
from ._process_group import ProcessGroup, meet
from ._reconfigurable import ReconfigurableGroup
from ._watch import World


def create(options: Any, _backend_options: object) -> ProcessGroup:
    global_ranks = list(options.global_ranks_in_group or range(options.group_size))
    store, rank = store_of_ranks(options.store, global_ranks), options.group_rank
    timeout, default = options.timeout.total_seconds(), dist.group.WORLD
    if getattr(options, "enable_reconfigure", False):
        return ReconfigurableGroup(options.store, rank, global_ranks, timeout)
    world = None
    # With no global ranks it joins separate jobs, and the default group says nothing of its members.
    if options.global_ranks_in_group and isinstance(default, ProcessGroup) and not default._is_closed:
        world = World(default._roster, default._layout.island, default._layout.store)
    return meet(store, rank, global_ranks, timeout, world)
