"""A multiprocessing context whose queues are warpring's."""

import multiprocessing
import sys
from multiprocessing import context
from typing import Any

from . import _queue


def _collate_in_private_memory() -> None:
    """A DataLoader's worker stacks each batch in a new /dev/shm file, which only the stock queue needs."""
    collate = sys.modules.get("torch.utils.data._utils.collate")
    if collate is None:
        return
    torch, stock = sys.modules["torch"], collate.collate_tensor_fn

    def stack(batch: Any, **options: Any) -> Any:
        is_dense = batch[0].layout is torch.strided and not batch[0].is_nested
        return torch.stack(batch) if is_dense else stock(batch, **options)

    if collate.default_collate_fn_map.get(torch.Tensor) is stock:
        collate.default_collate_fn_map[torch.Tensor] = stack


class _Worker(multiprocessing.process.BaseProcess):
    def run(self) -> None:
        _collate_in_private_memory()
        super().run()


class _Fork(_Worker, context.ForkProcess):
    pass


class _Spawn(_Worker, context.SpawnProcess):
    pass


class _ForkServer(_Worker, context.ForkServerProcess):
    pass


_PROCESSES = {"fork": _Fork, "spawn": _Spawn, "forkserver": _ForkServer}


class _Context(context.BaseContext):
    def __init__(self, method: str) -> None:
        self._name = method
        self.Process = _PROCESSES[method]

    def Queue(self, maxsize: int = 0) -> _queue.Queue[Any]:  # type: ignore[override]
        return _queue.Queue(maxsize)


def get_context(method: str | None = None) -> Any:
    """As `multiprocessing.get_context`, for `DataLoader(..., multiprocessing_context=...)`."""
    method = method or multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method not in _PROCESSES:
        raise ValueError(f"the start method must be one of {', '.join(_PROCESSES)}, not {method!r}")
    return _Context(method)
