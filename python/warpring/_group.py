"""Ranks and collectives."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn, Self

from ._channel import Channel
from ._end import Name, ordinal_of
from ._native import NativeGroup, whole_number
from ._pool import MemoryPool

Op = Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]
Counts = Sequence[int] | None

_NOTHING: tuple[Sequence[Any], Counts] = ((), None)
_LIST_FORMS = {"all_gather": " into a list", "gather": " into a list", "scatter": " from a list", "all_to_all": ""}


class Group:
    """Up to 8 ranks on one machine. All make the same collectives in the same order.

    On a GPU each call is queued on the current stream, and a failure comes from a later call or wait.
    """

    timeout: float | None
    """Seconds, for calls that give none. None waits for as long as the ranks live, but 10 minutes on a GPU."""

    def __init__(self, native: NativeGroup, rank: int, channels: list[Channel | None], gpu: int) -> None:
        if not isinstance(native, NativeGroup):
            raise TypeError("use Group.join")
        self._native, self._rank, self._channels, self._gpu = native, rank, channels, gpu
        self.timeout = None
        self._old_ranks: tuple[int, ...] = ()
        self._last_completed = 0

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
        native, ends = NativeGroup.join(os.fspath(name), place, list(global_ranks), gpu, with_channels, timeout)
        return cls(native, place[0], [Channel(pair) if pair else None for pair in ends], gpu)

    def shrink(self, timeout: float | None = None, *, drop: Iterable[int] = ()) -> Self:
        """Ends this group, and returns a new one of the ranks that are left, numbered in their old order.

        Every survivor calls it, and all get the same members. It waits for each rank that is alive and has not closed
        the group, unless some survivor names it in `drop`. After a timeout it may be called again.
        """
        stalled, timeout = [whole_number("rank", rank) for rank in drop], self._limit(timeout)
        self._native.end_for_shrink(stalled, timeout)
        for channel in filter(None, self._channels):
            channel.abort()
        native, ends = self._native.shrink(stalled, timeout)
        self.abort()
        group = self._of_survivors(native, [Channel(pair) if pair else None for pair in ends], self._gpu)
        group.timeout = self.timeout
        return group

    @classmethod
    def _of_survivors(cls, native: NativeGroup, channels: list[Channel | None] | None, gpu: int) -> Self:
        rank, old_ranks, last_completed = native.origin()
        group = cls(native, rank, channels or [None] * len(old_ranks), gpu)
        group._old_ranks, group._last_completed = tuple(old_ranks), last_completed
        return group

    @property
    def old_ranks(self) -> tuple[int, ...]:
        """Each rank's number in the group that this one was shrunk from. It is empty for a group that was joined."""
        return self._old_ranks

    @property
    def last_completed(self) -> int:
        """The last collective of that group which all of these ranks completed, counted from 1, or else 0."""
        return self._last_completed

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return len(self._channels)

    @property
    def device(self) -> str:
        return "cpu" if self._gpu < 0 else f"cuda:{self._gpu}"

    @property
    def wait_mode(self) -> tuple[str, str] | None:
        """On a GPU, "spin" or "park", and why."""
        return self._native.wait_mode()

    def register(self, pool: MemoryPool, timeout: float | None = None) -> None:
        """Lets a large `all_reduce` on a GPU work in the ranks' own arrays, when all of them lie in the memory that
        their pools have now. Every rank calls it. Call it again after a pool has grown."""
        if not isinstance(pool, MemoryPool):
            raise TypeError(f"register takes a warpring.MemoryPool, not a {type(pool).__name__}")
        self._native.register(pool._native, self._limit(timeout))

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
        self._native.run(("barrier", "sum", None, 0), _NOTHING, _NOTHING, self._limit(timeout))

    def broadcast(self, value: Any, root: int, *, timeout: float | None = None) -> None:
        """Gives every rank the root's value."""
        self._native.run_in_place(("broadcast", "sum", None, root), value, root != self.rank, self._limit(timeout))

    def all_reduce(
        self, value: Any, op: Op = "sum", *, scale: float | None = None, timeout: float | None = None
    ) -> None:
        """Replaces every rank's value with the reduction. A sum may first multiply this rank's by `scale`."""
        self._native.run_in_place(
            ("all_reduce", op, scale, 0), value, True, self.timeout if timeout is None else timeout
        )

    def all_reduce_rms_norm(
        self, x: Any, residual: Any, weight: Any, eps: float, *, timeout: float | None = None
    ) -> Any:
        """Adds the sum of every rank's `x` to `residual`, and returns the RMSNorm of each row of that, a new array."""
        return self._native.all_reduce_rms_norm(x, residual, weight, eps, self._limit(timeout))

    def reduce(
        self, value: Any, root: int, op: Op = "sum", *, scale: float | None = None, timeout: float | None = None
    ) -> None:
        """Replaces the root's value with the reduction, and leaves the others'."""
        self._native.run_in_place(("reduce", op, scale, root), value, root == self.rank, self._limit(timeout))

    def reduce_scatter(
        self, output: Any, input: Any, op: Op = "sum", *, scale: float | None = None, timeout: float | None = None
    ) -> None:
        """Gives rank r the reduction of part r of the inputs, which are `size` times as long as the output."""
        self._run("reduce_scatter", [output], [input], timeout, op=op, scale=scale)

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
        self._run("reduce_scatter_parts", [output], self._by_rank(inputs), timeout, op=op, scale=scale)

    def all_gather(self, output: Any, input: Any, *, timeout: float | None = None) -> None:
        """Gives every rank all the inputs, in rank order."""
        self._run("all_gather", [output], [input], timeout)

    def gather(self, output: Any, input: Any, root: int, *, timeout: float | None = None) -> None:
        """Gives the root all the inputs, in rank order. Other ranks' outputs are not used."""
        self._run("gather", [output if root == self.rank else None], [input], timeout, root=root)

    def scatter(self, output: Any, input: Any, root: int, *, timeout: float | None = None) -> None:
        """Gives rank r part r of the root's input. Other ranks' inputs are not used."""
        self._run("scatter", [output], [input if root == self.rank else None], timeout, root=root)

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
        coming, going = (None if each is None else self._by_rank(each) for each in (output_counts, input_counts))
        self._native.run(("all_to_all", "sum", None, 0), ([output], coming), ([input], going), self._limit(timeout))

    def all_to_all_parts(self, outputs: Sequence[Any], inputs: Sequence[Any], *, timeout: float | None = None) -> None:
        """`inputs[r]` goes to rank r, and `outputs[r]` comes from it. None is an empty part."""
        self._exchange("all_to_all", 0, outputs, inputs, timeout)

    def _exchange(
        self, call: str, root: int, outputs: Sequence[Any], inputs: Sequence[Any], timeout: float | None
    ) -> None:
        """For the backend's list forms, which all move so but must not pass for each other."""
        self._run(call + _LIST_FORMS[call], self._by_rank(outputs), self._by_rank(inputs), timeout, root=root)

    def check(self) -> None:
        """Raises the first failure of a collective so far."""
        self._native.check()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the calls that this rank has queued on a GPU, and raises their first failure."""
        self._native.synchronize(self._limit(timeout))
        for channel in filter(None, self._channels):
            if not channel.consumer._native.is_closed():
                channel.synchronize(self._limit(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Leaves the group after this rank's queued calls. It waits for no other rank's."""
        try:
            self._native.close(self._limit(timeout))
            for channel in filter(None, self._channels):
                channel.close(self._limit(timeout))
        finally:
            self.abort()

    def abort(self) -> None:
        """Leaves the group as a failure. A call that waits on another thread ends with `Closed`."""
        self._native.abort()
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
        return list(parts)

    def _run(
        self,
        call: str,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        timeout: float | None,
        *,
        op: Op = "sum",
        scale: float | None = None,
        root: int = 0,
    ) -> None:
        self._native.run((call, op, scale, root), (outputs, None), (inputs, None), self._limit(timeout))
