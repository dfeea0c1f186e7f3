"""Lets `wait_tensor` find an eager asynchronous call, under `allow_inflight_collective_as_graph_input_ctx`.

PyTorch keeps a registry of works by storage. From Python only `wait_tensor` takes anything out of it, and that waits
for all of a storage's works. So each storage has one entry there, which stands for the calls that are still open.
"""

import threading
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch.futures import Future

from ._work import Tensors, Work

is_wanted = c10d._allow_inflight_collective_as_graph_input


class _Entry(c10d.Work):
    def __init__(self, key: tuple[int, int], tensor: torch.Tensor) -> None:
        super().__init__()
        self.key, self.tensor = key, tensor
        self.calls: list[InFlight] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        """PyTorch has taken it out of the registry."""
        with _lock:
            if _entries.get(self.key) is self:
                del _entries[self.key]
            calls, self.calls = self.calls, []
        for call in calls:
            call.wait()
        return True


_lock = threading.RLock()
# By thread, since each has a registry, and by storage.
_entries: dict[tuple[int, int], _Entry] = {}


class InFlight(Work):
    """`work`, which is in the registry until it has been waited for."""

    # A sweep looks at every open call, so the next comes when there could be twice as many.
    _until_sweep = 0

    def __init__(self, work: Work, tensors: Tensors) -> None:
        super().__init__()
        self._outputs = tensors
        self._work = work
        self._entries: list[_Entry] = []
        self._sweep()
        with _lock:
            storages = {each.untyped_storage()._cdata: each for each in tensors if not each.is_sparse}
            for storage, tensor in storages.items():
                if (key := (threading.get_ident(), storage)) not in _entries:
                    _entries[key] = _Entry(key, tensor)
                    c10d._register_work(tensor, _entries[key])
                _entries[key].calls.append(self)
                self._entries.append(_entries[key])

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._work.wait(timeout)
        except Exception:
            # After the caller's own timeout the call is still open.
            if self._work.exception():
                self._forget()
            raise
        self._forget()
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def exception(self) -> Exception | None:
        return self._work.exception()

    def get_future(self) -> Future[Tensors]:
        return self._work.get_future()

    def _source_rank(self) -> Any:
        return self._work._source_rank()

    source_rank = _source_rank

    def _forget(self) -> None:
        with _lock:
            entries, self._entries = self._entries, []
            emptied = []
            for entry in entries:
                if self in entry.calls:
                    entry.calls.remove(self)
                    emptied += [] if entry.calls else [entry.tensor]
        for tensor in emptied:
            torch.ops._c10d_functional.wait_tensor(tensor.data)

    @classmethod
    def _sweep(cls) -> None:
        """Nobody waits for a call that is followed by its future, as DDP's are."""
        cls._until_sweep -= 1
        if cls._until_sweep >= 0 or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):  # type: ignore[no-untyped-call]
            return
        with _lock:
            calls = [call for entry in _entries.values() for call in entry.calls]
        for call in calls:
            # A failed call stays, for `wait_tensor` to raise.
            if call.is_completed() and not call.exception():
                call._forget()
        cls._until_sweep = sum(bool(call._entries) for call in calls)
