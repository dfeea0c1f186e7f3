"""Where a DataLoader's worker stacks its batches. Left alone it takes a new /dev/shm file for each."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import collate, worker

from ._native import QueueEnd
from ._queue import Queue
from ._values.tensors import NAMES


def prepare_worker(target: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives the arguments that a new process should run `target` with."""
    stock = collate.default_collate_fn_map
    if stock.get(torch.Tensor) is collate.collate_tensor_fn:
        stock[torch.Tensor] = _stack
    if target is not worker._worker_loop:
        return arguments
    named = inspect.signature(target).bind_partial(*arguments)
    results = named.arguments.get("data_queue")
    if not isinstance(results, Queue):
        return arguments
    end = results._connect()
    end.start_lending()
    # Another function could keep what it has stacked, and see the trainer's changes to it.
    if named.arguments.get("collate_fn") is collate.default_collate:
        named.arguments["collate_fn"] = functools.partial(_collate_into, end)
    return named.args


def _collate_into(end: QueueEnd, batch: Any) -> Any:
    functions = collate.default_collate_fn_map
    if functions.get(torch.Tensor) is _stack:
        functions = functions | {torch.Tensor: functools.partial(_stack, end=end)}
    return collate.collate(batch, collate_fn_map=functions)


def _stack(batch: Any, *, end: QueueEnd | None = None, **options: Any) -> Any:
    first = batch[0]
    if first.layout is not torch.strided or first.is_nested:
        return collate.collate_tensor_fn(batch, **options)
    is_plain = end is not None and first.is_cpu and first.dtype in NAMES and all(map(_is_like(first), batch))
    room = end.empty(NAMES[first.dtype], [len(batch), *first.shape]) if end and is_plain else None
    return torch.stack(batch, out=room)


def _is_like(first: torch.Tensor) -> Callable[[Any], bool]:
    """Whether `out=` gives a sample the result, or the error, that a plain `stack` would."""
    dtype, shape = first.dtype, first.shape
    return lambda each: (
        type(each) is torch.Tensor and each.dtype is dtype and each.shape == shape and not each.requires_grad
    )
