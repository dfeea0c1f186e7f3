"""warpring as the process group of a `torchft.Manager`. docs/surviving.md is the manual."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.futures import Future
from torchft.process_group import ProcessGroupWrapper

from .torch._errors import FINAL
from .torch._process_group import meet
from .torch._work import Tensors, finished

__all__ = ["ProcessGroupWarpring"]


class _QuietWork(dist.Work):
    """An all-reduce whose failure only `errored` reports."""

    def __init__(self, work: Any, tensors: Tensors) -> None:
        super().__init__()
        self._work, self._tensors = work, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        with contextlib.suppress(*FINAL):
            self._work.wait()
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return bool(self._work.is_completed())

    def get_future(self) -> Future[Tensors]:
        self.wait()
        return finished(self._tensors).get_future()


class ProcessGroupWarpring(ProcessGroupWrapper):  # type: ignore[misc]
    """Use it where torchft's manual has `ProcessGroupGloo` or `ProcessGroupNCCL`.

    torchft learns of a failed all-reduce from `errored`, and then does not commit the step. Its DDP cannot go on after
    an exception. So that call raises none, and no stream is held.
    """

    _pg: Any

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)

    def _create_pg(self, store: Store, rank: int, world_size: int) -> Any:
        group = meet(store, rank, list(range(world_size)), self._timeout.total_seconds(), None)
        group._may_hold = group._peers.may_hold = False
        return group

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        try:
            return _QuietWork(super().allreduce(tensors, opts), tensors)
        except FINAL:
            # The failure may have come before the group's own calls, while it was joining its GPU.
            self._pg.abort()
            return finished(tensors)

    def errored(self) -> Exception | None:
        """Waits for the calls that are queued, since torchft commits a step on this answer."""
        return None if self._pg is None else self._pg._failure_so_far()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def shutdown(self) -> None:
        group, self._pg = self._pg, None
        if group is not None:
            group.shutdown()

    def getBackendName(self) -> str:
        return "torchft-warpring"
