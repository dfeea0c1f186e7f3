"""A routing, a dispatch and a combine as PyTorch operators, with their gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed.distributed_c10d import GroupName

from .._native import routing_layout
from ._tracing import is_traced

Tensor = torch.Tensor
# The ranks, the experts, a row's picks, the most rows, and the alignment, which is 0 for the flat layout.
Sizes = Sequence[int]
# The rows, their scales, their weights and their picks.
Side = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]

SUMMED_DTYPES = torch.bfloat16, torch.float16, torch.float32
_NO_SIDE: Side = None, None, None, None


@functools.cache
def _table_len(ranks: int, experts: int, picks: int, most_rows: int, alignment: int) -> int:
    return routing_layout((experts, picks, most_rows, alignment), ranks)[0]


def _new_table(picks: Tensor, sizes: Sizes) -> Tensor:
    return picks.new_empty(_table_len(*map(int, sizes)), dtype=torch.int32)


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether autograd has to see a call, or anything else that needs the dispatcher."""
    has_gradient = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return has_gradient or is_traced(*tensors)


def perform(
    group: str,
    sizes: Sizes,
    table: Tensor,
    own: Side,
    placed: Side,
    is_combine: bool,
    clears: bool = False,
    is_new: bool = True,
) -> None:
    """With `is_new`, all that it writes was made for it."""
    engine: Any = _resolve_process_group(GroupName(group))
    engine._switch((tuple(sizes[1:]), is_combine, clears, is_new), table, own, placed)


def _route(picks: Tensor, sizes: Sizes, group: str) -> Tensor:
    table = _new_table(picks, sizes)
    perform(group, sizes, table, (None, None, None, picks), _NO_SIDE, False)
    return table


def _room_for_dispatch(
    way: Tensor, routes: bool, rows: Tensor, scales: Tensor | None, weights: Tensor | None, room: int, sizes: Sizes
) -> list[Tensor]:
    """The rows; then, of those that the call has, the scales, the weights, the picks and the table."""
    made = [rows.new_empty(room, rows.shape[1])]
    if scales is not None:
        made.append(scales.new_empty(room, scales.shape[1]))
    if weights is not None and sizes[4]:
        made.append(weights.new_empty(room))
    elif weights is not None:
        made += weights.new_empty(room, sizes[2]), weights.new_empty(room, sizes[2], dtype=torch.int64)
    return [*made, _new_table(way, sizes)] if routes else made


def placed_side(made: Sequence[Tensor], has_scales: bool, has_weights: bool, sizes: Sizes) -> Side:
    at = 1 + has_scales
    weights, picks = made[at] if has_weights else None, made[at + 1] if has_weights and not sizes[4] else None
    return made[0], made[1] if has_scales else None, weights, picks


def _dispatch(
    way: Tensor,
    routes: bool,
    rows: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
    room: int,
    sizes: Sizes,
    clears: bool,
    group: str,
) -> list[Tensor]:
    """`way` is the picks if it `routes`, and else the table."""
    made = _room_for_dispatch(way, routes, rows, scales, weights, room, sizes)
    own = rows, scales, weights, way if routes else None
    placed = placed_side(made, scales is not None, weights is not None, sizes)
    perform(group, sizes, made[-1] if routes else way, own, placed, False, clears)
    return made


def _room_for_combine(table: Tensor, rows: Tensor, weights: Tensor | None, count: int, sizes: Sizes) -> list[Tensor]:
    made = [rows.new_empty(count, rows.shape[1])]
    return made if weights is None else [*made, weights.new_empty(count, sizes[2])]


def _combine(table: Tensor, rows: Tensor, weights: Tensor | None, count: int, sizes: Sizes, group: str) -> list[Tensor]:
    made = _room_for_combine(table, rows, weights, count, sizes)
    own = made[0], None, None if weights is None else made[1], None
    perform(group, sizes, table, own, (rows, None, weights, None), True)
    return made


def route(picks: Tensor, sizes: Sizes, group: str) -> Tensor:
    call = torch.ops.warpring.route.default if is_watched(picks) else _route
    table: Tensor = call(picks, sizes, group)
    return table


def dispatch(
    way: Tensor, routes: bool, rows: Tensor, scales: Tensor | None, weights: Tensor | None, *rest: Any
) -> list[Tensor]:
    call = torch.ops.warpring.dispatch.default if is_watched(way, rows, scales, weights) else _dispatch
    made: list[Tensor] = call(way, routes, rows, scales, weights, *rest)
    return made


def combine(table: Tensor, rows: Tensor, weights: Tensor | None, *rest: Any) -> list[Tensor]:
    call = torch.ops.warpring.combine.default if is_watched(table, rows, weights) else _combine
    made: list[Tensor] = call(table, rows, weights, *rest)
    return made


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    way, routes, rows, scales, weights, _, ctx.sizes, _, ctx.group = inputs
    ctx.count, ctx.has_scales, ctx.has_weights = rows.shape[0], scales is not None, weights is not None
    ctx.save_for_backward(output[-1] if routes else way)
    # Quantised rows have no gradient of their own.
    ctx.is_summed = scales is None and rows.dtype in SUMMED_DTYPES
    if not ctx.is_summed:
        ctx.mark_non_differentiable(*output[: 1 + ctx.has_scales])


def _undo_dispatch(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    rows, _, weights, _ = placed_side(gradients, ctx.has_scales, ctx.has_weights, ctx.sizes)
    if not ctx.is_summed and weights is not None:
        rows = weights.new_empty((weights.shape[0], 0))
    assert rows is not None
    made = combine(ctx.saved_tensors[0], rows, weights, ctx.count, ctx.sizes, ctx.group)
    return None, None, made[0] if ctx.is_summed else None, None, made[1] if ctx.has_weights else None, *[None] * 4


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    table, rows, _, _, ctx.sizes, ctx.group = inputs
    ctx.room = rows.shape[0]
    ctx.save_for_backward(table)


def _undo_combine(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    weights = gradients[1] if len(gradients) > 1 else None
    made = dispatch(ctx.saved_tensors[0], False, gradients[0], None, weights, ctx.room, ctx.sizes, True, ctx.group)
    return None, made[0], None if weights is None else made[1], None, None, None


torch.library.define("warpring::route", "(Tensor picks, int[] sizes, str group) -> Tensor")
torch.library.impl("warpring::route", "default", _route)
torch.library.register_fake("warpring::route", lambda picks, sizes, group: _new_table(picks, sizes))

torch.library.define(
    "warpring::dispatch",
    "(Tensor way, bool routes, Tensor rows, Tensor? scales, Tensor? weights, SymInt room, int[] sizes, bool clears, "
    "str group) -> Tensor[]",
)
torch.library.impl("warpring::dispatch", "default", _dispatch)
torch.library.register_fake("warpring::dispatch", lambda *arguments: _room_for_dispatch(*arguments[:-2]))
torch.library.register_autograd("warpring::dispatch", _undo_dispatch, setup_context=_remember_dispatch)

torch.library.define(
    "warpring::combine",
    "(Tensor table, Tensor rows, Tensor? weights, SymInt count, int[] sizes, str group) -> Tensor[]",
)
torch.library.impl("warpring::combine", "default", _combine)
torch.library.register_fake("warpring::combine", lambda *arguments: _room_for_combine(*arguments[:-1]))
torch.library.register_autograd("warpring::combine", _undo_combine, setup_context=_remember_combine)
