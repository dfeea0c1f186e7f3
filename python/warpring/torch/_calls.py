"""PyTorch's collectives, in the terms of a `Group`. Where releases name a method differently, it has each name."""

# PyTorch declares each method with more overloads than its own functions use.
# mypy: disable-error-code="override, assignment"

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._group import Op
from ._arguments import (
    all_kept,
    all_settled,
    counts_of,
    kept,
    leave_out_own,
    reduction_of,
    settled,
    spares_for,
    write_apart,
)
from ._collectives import Call, Engine
from ._layout import Layout
from ._overloads import long_form, overloaded
from ._sparse import sparse_all_reduce
from ._work import Tensors, Work

Tensor = torch.Tensor
# For a caller that gives no options: a sum, rooted at rank 0, asynchronous, with the group's timeout.
DEFAULTS = c10d.ReduceOptions()
_AllreduceOptions = c10d.AllreduceOptions
NO_TIMEOUT = DEFAULTS.timeout


class Calls(dist.ProcessGroup):
    _layout: Layout

    def allreduce(self, *arguments: Any, **named: Any) -> Work:
        # It is not `overloaded`, which would cost the commonest call a frame.
        if (
            named
            or len(arguments) != 2
            or type(arguments[1]) is not _AllreduceOptions
            or type(arguments[0]) is not list
        ):
            arguments = tuple(long_form("allreduce", arguments, named))
        (tensor,), opts = arguments
        if type(tensor) is not Tensor:
            tensor = settled(tensor)
        (op, scale), is_async = reduction_of(opts), opts.asyncOp
        if tensor.is_sparse:
            call = sparse_all_reduce(tensor, op, scale, self._layout)
            # The CPU has to wait for the counts, so a side stream would gain nothing.
            return self._run("all_reduce", call, [tensor], opts.timeout, is_async and not tensor.is_cuda)
        own = kept(tensor, is_async)
        return self._run(
            "all_reduce",
            lambda group, limit: group.all_reduce(own, op, scale=scale, timeout=limit),
            [tensor],
            opts.timeout,
            is_async,
        )

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = DEFAULTS) -> Work:
        return self._coalesced("all_reduce", reduction_of(opts), tensors, None, opts)

    @overloaded
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        is_async = opts.asyncOp
        (tensor,), root = tensors, self._root(opts)
        own = kept(tensor := settled(tensor), is_async)
        return self._run(
            "broadcast",
            lambda group, limit: group.broadcast(own, root, timeout=limit),
            [tensor],
            opts.timeout,
            is_async,
        )

    @overloaded
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        is_async = opts.asyncOp
        (tensor,), root, (op, scale) = tensors, self._root(opts), reduction_of(opts)
        own = kept(tensor := settled(tensor), is_async)
        return self._run(
            "reduce",
            lambda group, limit: group.reduce(own, root, op, scale=scale, timeout=limit),
            [tensor],
            opts.timeout,
            is_async,
        )

    @overloaded
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._exchange("all_gather", 0, [(parts, [input] * self._layout.size) for parts, input in pairs], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        # These outputs are listed by rank first.
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Work:
        is_async = opts.asyncOp
        own, input = kept(output := settled(output), is_async), kept(settled(input), is_async)
        return self._run(
            "all_gather",
            lambda group, limit: group.all_gather(own, input, timeout=limit),
            [output],
            opts.timeout,
            is_async,
            [input],
        )

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        return self._coalesced("all_gather", ("sum", None), outputs, inputs, opts)

    @overloaded
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        is_async = opts.asyncOp
        (output,), (parts,), (op, scale) = all_settled(outputs), inputs, reduction_of(opts)
        own, parts, rank = kept(output, is_async), all_kept(self._one_for_each_rank(parts), is_async), self._layout.rank

        def call(group: Engine, limit: float) -> None:
            # The output may be this rank's own part as it is.
            others = parts[:rank] + parts[rank + 1 :]
            write_apart(
                [own], others, lambda to: group.reduce_scatter_parts(to[0], parts, op, scale=scale, timeout=limit)
            )

        return self._run("reduce_scatter", call, [output], opts.timeout, is_async, parts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Work:
        is_async = opts.asyncOp
        own, input = kept(output := settled(output), is_async), kept(settled(input), is_async)
        op, scale = reduction_of(opts)

        def call(group: Engine, limit: float) -> None:
            group.reduce_scatter(own, input, op, scale=scale, timeout=limit)

        return self._run("reduce_scatter", call, [output], opts.timeout, is_async, [input])

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        return self._coalesced("reduce_scatter", reduction_of(opts), outputs, inputs, opts)

    @overloaded
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        (input,), root = inputs, self._root(opts)
        coming = outputs[0] if root == self._layout.rank else [None] * self._layout.size
        return self._exchange("gather", root, [(coming, self._only_at(root, input))], opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Work:
        is_async = opts.asyncOp
        output, input, root = settled(output), kept(settled(input), is_async), self._root(opts)
        target = kept(output, is_async) if root == self._layout.rank else None
        return self._run(
            "gather",
            lambda group, limit: group.gather(target, input, root, timeout=limit),
            [output],
            opts.timeout,
            is_async,
            [input],
        )

    @overloaded
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        (output,), root = outputs, self._root(opts)
        going = inputs[0] if root == self._layout.rank else [None] * self._layout.size
        return self._exchange("scatter", root, [(self._only_at(root, output), going)], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        return self._exchange("all_to_all", 0, [(outputs, inputs)], opts)

    @overloaded
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any
    ) -> Work:
        is_async = opts.asyncOp
        output, input, size = settled(output), settled(input), self._layout.size
        coming, going = counts_of(output, output_rows, size), counts_of(input, input_rows, size)
        is_in_place, own, input = output is input, kept(output, is_async), kept(input, is_async)

        def call(group: Engine, limit: float) -> None:
            if is_in_place:
                write_apart([own], [input], lambda to: group.all_to_all(to[0], input, coming, going, timeout=limit))
            else:
                group.all_to_all(own, input, coming, going, timeout=limit)

        return self._run("all_to_all", call, [output], opts.timeout, is_async, [input])

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def _all_reduce_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Only for a group on one machine, whose engine is a `Group`."""
        made: Tensors = []

        def call(group: Any, limit: float) -> None:
            made.append(group.all_reduce_rms_norm(x, residual, weight, eps, timeout=limit))

        # On the CPU it may be queued behind asynchronous calls.
        self._run("all_reduce_rms_norm", call, [residual], NO_TIMEOUT, False, [x]).wait()
        return made[0]

    def _switch(self, how: Any, table: Tensor, own: Any, placed: Any) -> None:
        """A `TokenSwitch`'s call. Only for a group on one machine, whose engine is a `Group`."""
        target, source = (own[0], placed[0]) if how[1] else (placed[0], own[0])
        name = "combine" if how[1] else "route" if source is None else "dispatch"
        outputs, inputs = ([table], [own[3]]) if source is None else ([target], [source])

        def call(group: Any, limit: float) -> None:
            group._native.switch(how, table, (own, placed), limit)

        self._run(name, call, outputs, NO_TIMEOUT, False, inputs).wait()

    def _run(
        self, name: str, call: Call, outputs: Tensors, given: timedelta, is_async: bool, inputs: Tensors | None = None
    ) -> Work:
        """A call in place has no `inputs`. PyTorch's options are slow to read, so each is read once."""
        raise NotImplementedError

    def _coalesced(
        self, name: str, reduction: tuple[Op, float | None], outputs: Tensors, inputs: Tensors | None, opts: Any
    ) -> Work:
        is_async, what = opts.asyncOp, (name, *reduction, 0)
        outputs, inputs = all_settled(outputs), None if inputs is None else all_settled(inputs)
        coming, going = all_kept(outputs, is_async), None if inputs is None else all_kept(inputs, is_async)

        def call(group: Engine, limit: float) -> None:
            if not group._run_if_independent(what, coming, going, limit):
                with spares_for(coming) as spares:
                    group._run_if_independent(what, spares, going, limit)

        return self._run(name, call, outputs, opts.timeout, is_async, inputs)

    def _exchange(self, name: str, root: int, rounds: list[tuple[Any, Any]], opts: Any) -> Work:
        """Each round has what comes from each rank and what goes to each, with None for nothing."""
        is_async, checked, outputs, inputs = opts.asyncOp, [], [], []
        for coming, going in rounds:
            coming, going = self._one_for_each_rank(coming), self._one_for_each_rank(going)
            outputs += [part for part in coming if part is not None]
            inputs += going[:1] if name == "all_gather" else [part for part in going if part is not None]
            checked.append((all_kept(coming, True), all_kept(going, True)) if is_async else (coming, going))

        def call(group: Engine, limit: float) -> None:
            for coming, going in checked:
                if not group._exchange_if_apart(name, root, coming, going, limit):
                    leave_out_own(coming, going, self._layout.rank)
                    write_apart(coming, going, lambda to: group._exchange(name, root, to, going, limit))  # noqa: B023

        return self._run(name, call, outputs, opts.timeout, is_async, inputs)

    def _root(self, opts: Any) -> int:
        root: int = opts.rootRank
        if not 0 <= root < self._layout.size:
            raise ValueError(f"there is no rank {root} in a group of {self._layout.size}")
        return root

    def _only_at(self, root: int, tensor: Tensor) -> list[Tensor | None]:
        parts: list[Tensor | None] = [None] * self._layout.size
        parts[root] = tensor
        return parts

    def _one_for_each_rank(self, parts: list[Any]) -> list[Any]:
        if len(parts) != self._layout.size:
            raise ValueError(f"the list must have a tensor for each of {self._layout.size} ranks, not {len(parts)}")
        return all_settled(parts)
