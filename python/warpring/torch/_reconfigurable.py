"""A group whose members can be replaced, for the releases of PyTorch that have `reconfigure`."""

# mypy: disable-error-code="assignment"

import hashlib
import secrets
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from .. import Closed
from ._layout import entry_of, layout_of
from ._process_group import NAME, ProcessGroup
from ._work import Work, finished


class _Unconfigured:
    def __getattr__(self, _: str) -> NoReturn:
        raise Closed("this group has no ranks until `reconfigure` has succeeded")


class ReconfigurableGroup(ProcessGroup):
    """What `enable_reconfigure=True` makes. Its members are whoever has the handles, whichever job started them."""

    supports_reconfigure = True

    def __init__(self, store: Store, rank: int, global_ranks: list[int], timeout: float) -> None:
        self._store, self._handle = store, entry_of(secrets.token_hex(8))
        super().__init__(layout_of([self._handle] * len(global_ranks), rank, global_ranks, store), timeout)
        self._cpu = self._roster = self._barriers = self._peers = _Unconfigured()

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Work:
        handles = sorted(opts.handles) if isinstance(opts.handles, set) else list(opts.handles)
        if handles.count(self._handle) != 1 or len(set(handles)) < len(handles):
            raise ValueError("reconfigure: the handles must all differ, and this rank's own must be among them")
        attempt = "-" + hashlib.sha256(repr((opts.uuid, handles)).encode()).hexdigest()[:12]
        ranks, store = list(range(len(handles))), PrefixStore(attempt, self._store)
        try:
            layout = layout_of(handles, handles.index(self._handle), ranks, store, attempt)
        except (TypeError, ValueError):
            raise ValueError(f"reconfigure: some of the handles are not from the {NAME} backend") from None
        self.abort()
        self._cpu = self._roster = self._barriers = self._peers = _Unconfigured()
        usual, self._timeout = self._timeout, opts.timeout.total_seconds() if opts.timeout else self._timeout
        try:
            self._connect(layout, None)._peers.set_timeout(usual)
        finally:
            self._timeout = usual
        if self in (tables := dist.distributed_c10d._world.pg_group_ranks) and self is dist.group.WORLD:
            tables[self] = {rank: rank for rank in ranks}
        return finished([])

    def getRank(self) -> int:
        return self._layout.rank

    def getSize(self) -> int:
        return self._layout.size
