"""Ranks and collectives."""

import itertools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, Self

from ._channel import Channel
from ._end import Name, ordinal_of, whole_number
from ._native import Links, address_of
from ._values.kinds import CONVERTERS, tensors
from ._values.leaf import CODES, ITEM_BYTES, TORCH, Leaf
from ._values.streams import Streams

Op = Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]
Counts = Sequence[int] | None

# In the order of the Rust crate's `Kind`.
_BARRIER, _BROADCAST, _ALL_REDUCE, _REDUCE, _REDUCE_SCATTER, _ALL_GATHER, _GATHER, _SCATTER = range(8)
_ALL_TO_ALL, _REDUCE_SCATTER_PARTS = 8, 9
_LIST_FORMS = {"all_to_all": _ALL_TO_ALL, "all_gather": 10, "gather": 11, "scatter": 12}
_REDUCING = (_ALL_REDUCE, _REDUCE, _REDUCE_SCATTER, _REDUCE_SCATTER_PARTS)


class Group:
    """Up to 8 ranks on one machine. All make the same collectives in the same order.

    On a GPU each call is queued on the current stream, and a failure comes from a later call.
    """

    timeout: float | None
    """Seconds, for calls that give none. None waits for as long as the ranks live, but 10 minutes on a GPU."""

    def __init__(self, links: Links, rank: int, channels: list[Channel | None], gpu: int) -> None:
        if not isinstance(links, Links):
            raise TypeError("use Group.join")
        self._links, self._rank, self._channels, self._streams = links, rank, channels, Streams(gpu)
        self.timeout = None

    @classmethod
    def join(cls, name: Name, rank: int, size: int, timeout: float | None = None, *, device: Any = "cpu") -> Self:
        """Waits, 10 minutes by default, until all `size` ranks have joined under `name`."""
        return cls._join(name, rank, size, timeout, device, with_channels=True)

    @classmethod
    def _join(
        cls,
        name: Name,
        rank: int,
        size: int,
        timeout: float | None,
        device: Any,
        *,
        with_channels: bool,
        global_ranks: Sequence[int] = (),
    ) -> Self:
        """For the backend. Without channels there is no `send` or `recv`. Errors give each rank's global rank too."""
        gpu, place = ordinal_of(device), (whole_number("rank", rank), whole_number("size", size))
        links, ends = Links.join(os.fspath(name), place, list(global_ranks), gpu, with_channels, timeout)
        return cls(links, place[0], [Channel(pair) if pair else None for pair in ends], gpu)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return len(self._channels)

    @property
    def device(self) -> str:
        return "cpu" if self._streams.gpu < 0 else f"cuda:{self._streams.gpu}"

    @property
    def wait_mode(self) -> tuple[str, str] | None:
        """On a GPU, "spin" or "park", and why."""
        return self._links.wait_mode()

    def channel(self, rank: int) -> Channel:
        """This rank's own channel to another. It is independent of the collectives."""
        channel = self._channels[rank] if whole_number("rank", rank) < self.size else None
        if channel is None:
            raise ValueError(f"{rank} is not another rank of this group of {self.size}")
        return channel

    def send(self, value: Any, to: int, tag: int | None = None, *, timeout: float | None = None) -> None:
        self.channel(to).send(value, tag, timeout=self._limit(timeout))

    def recv(self, source: int, *, tag: int | None = None, timeout: float | None = None) -> Any:
        return self.channel(source).recv(self._limit(timeout), tag=tag)

    def recv_into(self, target: Any, source: int, *, tag: int | None = None, timeout: float | None = None) -> None:
        self.channel(source).recv_into(target, self._limit(timeout), tag=tag)

    def barrier(self, timeout: float | None = None) -> None:
        self._links.run((_BARRIER, 0, "sum", None, 0), [], [], self._streams.current(), self._limit(timeout))

    def broadcast(self, value: Any, root: int, *, timeout: float | None = None) -> None:
        """Gives every rank the root's value."""
        self._run_in_place(_BROADCAST, value, root == self.rank, root != self.rank, "sum", None, root, timeout)

    def all_reduce(
        self, value: Any, op: Op = "sum", *, scale: float | None = None, timeout: float | None = None
    ) -> None:
        """Replaces every rank's value with the reduction. A sum may first multiply this rank's by `scale`."""
        # A short call's time is nearly all Python's, so the commonest value skips the general conversion.
        is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
        if is_tensor and self._streams.gpu < 0 and (code := tensors().bare_code(value)):
            spans = [(value.data_ptr(), value.nbytes)]
            return self._links.run((_ALL_REDUCE, code, op, scale, 0), spans, spans, 0, self._limit(timeout))
        self._run_in_place(_ALL_REDUCE, value, True, True, op, scale, 0, timeout)

    def reduce(
        self, value: Any, root: int, op: Op = "sum", *, scale: float | None = None, timeout: float | None = None
    ) -> None:
        """Replaces the root's value with the reduction, and leaves the others'."""
        self._run_in_place(_REDUCE, value, True, root == self.rank, op, scale, root, timeout)

    def reduce_scatter(
        self, output: Any, input: Any, op: Op = "sum", *, scale: float | None = None, timeout: float | None = None
    ) -> None:
        """Gives rank r the reduction of part r of the inputs, which are `size` times as long as the output."""
        self._run(_REDUCE_SCATTER, [output], [input], timeout, op=op, scale=scale)

    def reduce_scatter_parts(
        self,
        output: Any,
        inputs: Sequence[Any],
        op: Op = "sum",
        *,
        scale: float | None = None,
        timeout: float | None = None,
    ) -> None:
        """Gives rank r the reduction of every rank's `inputs[r]`, whose length may depend on r."""
        self._run(_REDUCE_SCATTER_PARTS, [output], self._by_rank(inputs), timeout, op=op, scale=scale)

    def all_gather(self, output: Any, input: Any, *, timeout: float | None = None) -> None:
        """Gives every rank all the inputs, in rank order."""
        self._run(_ALL_GATHER, [output], [input], timeout)

    def gather(self, output: Any, input: Any, root: int, *, timeout: float | None = None) -> None:
        """Gives the root all the inputs, in rank order. Other ranks' outputs are not used."""
        self._run(_GATHER, [output if root == self.rank else None], [input], timeout, root=root)

    def scatter(self, output: Any, input: Any, root: int, *, timeout: float | None = None) -> None:
        """Gives rank r part r of the root's input. Other ranks' inputs are not used."""
        self._run(_SCATTER, [output], [input if root == self.rank else None], timeout, root=root)

    def all_to_all(
        self,
        output: Any,
        input: Any,
        output_counts: Counts = None,
        input_counts: Counts = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Part r of the input goes to rank r, and part r of the output comes from it. Counts are in elements."""
        self._run(_ALL_TO_ALL, [output], [input], timeout, counts=(output_counts, input_counts))

    def all_to_all_parts(self, outputs: Sequence[Any], inputs: Sequence[Any], *, timeout: float | None = None) -> None:
        """`inputs[r]` goes to rank r, and `outputs[r]` comes from it. None is an empty part."""
        self._exchange("all_to_all", 0, outputs, inputs, timeout)

    def _exchange(
        self, call: str, root: int, outputs: Sequence[Any], inputs: Sequence[Any], timeout: float | None
    ) -> None:
        """For the backend's list forms, which all move so but must not pass for each other."""
        self._run(_LIST_FORMS[call], self._by_rank(outputs), self._by_rank(inputs), timeout, root=root)

    def check(self) -> None:
        """Raises the first failure of a collective so far."""
        self._links.check()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the calls that this rank has queued on a GPU, and raises their first failure."""
        self._links.synchronize(self._limit(timeout))
        self._streams.let_go()
        for channel in filter(None, self._channels):
            if not channel.consumer._native.is_closed():
                channel.synchronize(self._limit(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Leaves the group after this rank's queued calls. It waits for no other rank's."""
        try:
            self._links.close(self._limit(timeout))
            for channel in filter(None, self._channels):
                channel.close(self._limit(timeout))
        finally:
            self.abort()

    def abort(self) -> None:
        """Leaves the group as a failure. A call that waits on another thread ends with `Closed`."""
        self._links.abort()
        for channel in filter(None, self._channels):
            channel.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None else self.abort()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Group belongs to its process; pass its name")

    def __repr__(self) -> str:
        return f"<warpring.Group rank {self.rank} of {self.size} on {self.device}>"

    def _limit(self, timeout: float | None) -> float | None:
        return self.timeout if timeout is None else timeout

    def _by_rank(self, parts: Sequence[Any]) -> Sequence[Any]:
        if len(parts) != self.size:
            raise ValueError(f"there are {len(parts)} parts, and the group has {self.size} ranks")
        return parts

    def _leaf_of(self, value: Any, is_target: bool) -> Leaf:
        convert, gpu = CONVERTERS[type(value)], self._streams.gpu
        if not convert:
            raise TypeError(f"a collective takes an array or a tensor, not a {type(value).__name__}")
        leaf = convert(value, gpu, is_target)
        if leaf.write_back and leaf.kind == TORCH:
            # Autograd does not see a collective's write to a dense tensor, so it must not see this one.
            leaf = convert(value.data, gpu, is_target)
        if leaf.is_on_gpu != (gpu >= 0):
            raise ValueError(f"this group is on {self.device}, and the {type(value).__name__} is in host memory")
        if type(leaf.part) is not tuple:
            # The view keeps the buffer from being resized.
            leaf.value = memoryview(leaf.part)
            leaf.part = (address_of(leaf.value, is_target), leaf.nbytes, False)
        return leaf

    def _run_in_place(
        self,
        kind: int,
        value: Any,
        is_read: bool,
        is_written: bool,
        op: Op,
        scale: float | None,
        root: int,
        timeout: float | None,
    ) -> None:
        target = self._leaf_of(value, is_written)
        # A target that is not dense is a blank stand-in, so the values come from a dense copy.
        source = self._leaf_of(value, False) if is_read and target.write_back else target
        call = (kind, _code_of(kind, target.dtype), op, scale, root and whole_number("root", root))
        stream = self._streams.claim((target,) if source is target else (target, source))
        self._links.run(call, [source.part[:2]], [target.part[:2]], stream, self._limit(timeout))
        if target.write_back:
            target.write_back()

    def _run(
        self,
        kind: int,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        timeout: float | None,
        *,
        op: Op = "sum",
        scale: float | None = None,
        root: int = 0,
        counts: tuple[Counts, Counts] = (None, None),
    ) -> None:
        targets = [None if value is None else self._leaf_of(value, True) for value in outputs]
        sources = [None if value is None else self._leaf_of(value, False) for value in inputs]
        leaves = [leaf for leaf in targets + sources if leaf]
        dtypes = {leaf.dtype for leaf in leaves if leaf.nbytes} or {leaf.dtype for leaf in leaves[:1]} or {None}
        if len(dtypes) > 1:
            raise TypeError(f"a collective's arrays must have one dtype, and these have {sorted(map(str, dtypes))}")
        dtype = dtypes.pop()
        call = (kind, _code_of(kind, dtype), op, scale, whole_number("root", root))
        to, source = (self._spans(side, cuts) for side, cuts in zip((targets, sources), counts, strict=True))
        self._links.run(call, source, to, self._streams.claim(leaves), self._limit(timeout))
        for leaf in leaves:
            if leaf.write_back:
                leaf.write_back()

    def _spans(self, leaves: Sequence[Leaf | None], counts: Counts) -> list[tuple[int, int]]:
        spans = [leaf.part[:2] if leaf else (0, 0) for leaf in leaves]
        if counts is None:
            return spans
        (address, nbytes), whole = spans[0], leaves[0]
        held = math.prod(whole.shape) if whole and whole.dtype else nbytes
        if sum(whole_number("a count", count) for count in self._by_rank(counts)) != held:
            raise ValueError(f"the counts {list(counts)} do not add up to the array's {held} elements")
        lengths = [int(count) * (nbytes // max(held, 1)) for count in counts]
        return list(zip(itertools.accumulate(lengths, initial=address), lengths, strict=False))


def _code_of(kind: int, dtype: str | None) -> int:
    if kind in _REDUCING and dtype not in ITEM_BYTES:
        raise TypeError(f"cannot reduce {dtype or 'plain bytes'}")
    return CODES.get(dtype, 0)
