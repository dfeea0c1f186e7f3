"""`TokenSwitch`, which has the calls of PyTorch's class of that name. docs/experts.md is the manual."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_group

from .._native import routing_layout, whole_number
from .._values.tensors import mark_overwritten
from . import _expert_operators as operators
from ._process_group import ProcessGroup

Tensor = torch.Tensor
Tokens = Tensor | tuple[Tensor, Tensor]
Dispatched = tuple[Any, Tensor | None, Tensor | None]


class Routing:
    """Where every rank's rows go. `TokenSwitch.create_routing` makes one."""

    def __init__(self, switch: "TokenSwitch", topk_idx: Tensor, layout: str, alignment: int) -> None:
        self._version = _version_of(topk_idx)
        # The first dispatch reads it. Where a change until then could not be noticed, the routing has a copy.
        self.topk_idx, self.layout = topk_idx.clone() if self._version is None else topk_idx, layout
        self._switch = switch
        self._sizes = switch._ranks, switch._experts, topk_idx.shape[1], switch._most_rows, alignment
        self._table: Tensor | None = None

    @property
    def counts(self) -> Tensor:
        """The rows that pick each of this rank's experts, as int32."""
        return self._read(self._switch._counts_at)

    @property
    def offsets(self) -> Tensor:
        """Where each of those experts' rows end in the expert-major layout. It is `offs` for `torch._grouped_mm`."""
        if self.layout == "flat":
            raise ValueError("only the expert-major layout has offsets")
        return self._read(self._switch._ends_at)

    def _read(self, start: int) -> Tensor:
        if self._table is None:
            raise RuntimeError("this is known after the first dispatch, or at once with `per_expert_token_counts`")
        return self._table[start : start + self._switch._experts // self._switch._ranks]

    def _picks(self) -> Tensor:
        """For the call that routes."""
        if self._version is not None and _version_of(self.topk_idx) not in (None, self._version):
            raise RuntimeError("topk_idx has changed since `create_routing`; give that a clone")
        return self.topk_idx

    def _routed(self) -> Tensor:
        if self._table is None:
            self._table = operators.route(self._picks(), self._sizes, self._switch._group)
        return self._table


class TokenSwitch:
    """Sends each row to the ranks that have its experts, and sums what comes back. The CPU waits for no count.

    Every rank gives the same `num_experts` and `max_dispatch_tokens_per_rank`, and makes the same calls. A switch has
    no memory of its own, so `max_token_bytes` limits nothing."""

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        num_experts: int,
        max_dispatch_tokens_per_rank: int,
        max_recv_tokens_per_rank: int,
        max_token_bytes: int | None = None,
    ) -> None:
        group = _get_default_group() if process_group is None else process_group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError("TokenSwitch: this rank is not in the group")
        if not isinstance(group, ProcessGroup) or len(group._layout.islands) > 1:
            raise ValueError('TokenSwitch needs a group of the backend "warpring", with up to 8 ranks on one machine')
        self._group, self._ranks = str(group.group_name), group.size()
        self._experts = whole_number("num_experts", num_experts)
        self._most_rows = whole_number("max_dispatch_tokens_per_rank", max_dispatch_tokens_per_rank)
        self._room = whole_number("max_recv_tokens_per_rank", max_recv_tokens_per_rank)
        _, self._counts_at, self._ends_at = routing_layout((self._experts, 1, self._most_rows, 0), self._ranks)

    @property
    def max_recv_tokens_per_rank(self) -> int:
        return self._room

    @property
    def max_expert_major_slots_per_rank(self) -> int:
        return self._room

    def create_routing(
        self, topk_idx: Tensor, per_expert_token_counts: Tensor | None = None, *, layout: str, alignment: int = 1
    ) -> Routing:
        """`topk_idx` has each row's experts, and must not change before the first dispatch. `layout` is "flat" or
        "expert_major". In the latter, zeros fill each expert's rows up to a multiple of `alignment`."""
        if layout not in ("flat", "expert_major"):
            raise ValueError(f"layout must be 'flat' or 'expert_major', not {layout!r}")
        if alignment < 1 or (layout == "flat" and alignment > 1):
            raise ValueError(f"alignment must be 1 in the flat layout, and else at least that; it is {alignment}")
        if topk_idx.dim() != 2 or topk_idx.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"topk_idx must be a matrix of int32 or int64, not {_describe(topk_idx)}")
        routing = Routing(self, topk_idx, layout, 0 if layout == "flat" else alignment)
        if (counts := per_expert_token_counts) is not None:
            _check("per_expert_token_counts", counts, (self._experts // self._ranks,), torch.int32, topk_idx)
            routing._routed()
            counts.copy_(routing.counts)
        return routing

    def dispatch(
        self,
        routing: Routing,
        tokens: Tokens,
        topk_weights: Tensor | None,
        max_recv_tokens: int | None = None,
        *,
        out: Dispatched | None = None,
    ) -> Dispatched:
        """Gives the rows that come here, their weights and, in the flat layout, their experts' local ids.

        `tokens` may be a pair of rows and their scales, and then so is the first result. `out` has no gradient."""
        rows, scales = (tokens, None) if isinstance(tokens, Tensor) else tokens
        picks, sizes, table = self._own(routing).topk_idx, routing._sizes, routing._table
        _check("tokens", rows, (picks.shape[0], -1), None, picks)
        if scales is not None:
            _check("the scales", scales, (picks.shape[0], -1), None, picks)
        if topk_weights is not None:
            _check("topk_weights", topk_weights, picks.shape, None, picks)
        is_cast = topk_weights is not None and topk_weights.dtype != torch.float32
        weights = topk_weights.float() if topk_weights is not None and is_cast else topk_weights
        if out is not None:
            return self._dispatch_into(routing, (rows, scales, weights, None), out)
        room = self._room if max_recv_tokens is None else max_recv_tokens
        if room < 0:
            raise ValueError(f"max_recv_tokens must be at least 0, not {room}")
        is_learning = torch.is_grad_enabled()
        if is_learning and rows.requires_grad and (scales is not None or rows.dtype not in operators.SUMMED_DTYPES):
            raise TypeError("only bfloat16, float16 and float32 tokens without scales have a gradient; detach these")
        # A weight's gradient sums over every row, and one that did not arrive could be NaN.
        way, rest = routing._picks() if table is None else table, (room, sizes, is_learning, self._group)
        made = operators.dispatch(way, table is None, rows, None if scales is None else scales.detach(), weights, *rest)
        if table is None:
            routing._table = made[-1]
        placed, scales, weights, picked = operators.placed_side(made, scales is not None, weights is not None, sizes)
        if is_cast and weights is not None and topk_weights is not None:
            weights = weights.to(topk_weights.dtype)
        return placed if scales is None else (placed, scales), weights, picked

    @torch.no_grad()
    def _dispatch_into(self, routing: Routing, own: operators.Side, out: Dispatched) -> Dispatched:
        (rows, scales), sizes = (out[0], None) if isinstance(out[0], Tensor) else out[0], routing._sizes
        placed, room = (rows, scales, out[1], out[2] if routing.layout == "flat" else None), rows.shape[0]
        of_picks = (room, sizes[2]) if routing.layout == "flat" else (room,)
        own = own[0], own[1], None if out[1] is None else own[2], None
        names = "rows", "scales", "weights", "ids"
        for at, (name, source, target) in enumerate(zip(names, (*own[:3], own[2]), placed, strict=True)):
            if (source is None) != (target is None) and (at < 3 or target is not None):
                raise ValueError(f"`out` must have {name} just if the call has {names[min(at, 2)]} to send")
            if source is not None and target is not None:
                shape, dtype = (room, source.shape[1]) if at < 2 else of_picks, source.dtype if at < 3 else torch.int64
                _check(f"the {name} of `out`", target, shape, dtype, source)
        table = routing._routed()
        if not operators.is_watched(*own, *placed):
            operators.perform(self._group, sizes, table, own, placed, False, is_new=False)
            mark_overwritten([target for target in placed if target is not None])
            return out
        assert own[0] is not None
        made = operators.dispatch(table, False, own[0], own[1], own[2], room, sizes, False, self._group)
        for target, found in zip(placed, operators.placed_side(made, scales is not None, own[2] is not None, sizes)):  # noqa: B905
            if target is not None and found is not None:
                target.copy_(found)
        return out

    def combine(self, routing: Routing, expert_tokens: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Gives each of this rank's rows the sum of what the ranks have in its places. It applies no weights."""
        picks, sizes = self._own(routing).topk_idx, routing._sizes
        _check("expert_tokens", expert_tokens, (-1, -1), None, picks)
        if expert_tokens.dtype not in operators.SUMMED_DTYPES:
            raise TypeError(f"expert_tokens must be bfloat16, float16 or float32, not {expert_tokens.dtype}")
        if out is None:
            return operators.combine(routing._routed(), expert_tokens, None, picks.shape[0], sizes, self._group)[0]
        _check("out", out, (picks.shape[0], expert_tokens.shape[1]), expert_tokens.dtype, picks)
        with torch.no_grad():
            if operators.is_watched(out, expert_tokens):
                return out.copy_(self.combine(routing, expert_tokens))
            own, placed = (out, None, None, None), (expert_tokens, None, None, None)
            operators.perform(self._group, sizes, routing._routed(), own, placed, True, is_new=False)
            mark_overwritten([out])
        return out

    def _own(self, routing: Routing) -> Routing:
        if not isinstance(routing, Routing) or routing._switch is not self:
            raise ValueError("the routing must be from this switch's `create_routing`")
        return routing


def _version_of(tensor: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"


def _check(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None, beside: Tensor) -> None:
    """A size of -1 stands for any."""
    found = tensor.shape
    fits = (
        len(found) == len(shape)
        and (shape[0] < 0 or found[0] == shape[0])
        and (shape[-1] < 0 or found[-1] == shape[-1])
    )
    if not fits or tensor.device != beside.device or (dtype is not None and tensor.dtype != dtype):
        sizes = ", ".join("any" if size < 0 else str(size) for size in shape)
        raise ValueError(
            f"{name} must be [{sizes}] of {dtype or 'any type'} on {beside.device}, not {_describe(tensor)}"
        )
