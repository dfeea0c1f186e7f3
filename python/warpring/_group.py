"""Ranks and collectives."""

import operator
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn, Self

from ._channel import Channel
from ._end import Name, ordinal_of
from ._exit import EndsUnasked
from ._native import NativeGroup, whole_number
from ._pool import MemoryPool

Op = Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]
Counts = Sequence[int] | None

_NOTHING: tuple[Sequence[Any], Counts] = ((), None)
_LIST_FORMS = {"all_gather": " into a list", "gather": " into a list", "scatter": " from a list", "all_to_all": ""}


class Group(EndsUnasked):
    """Up to 8 ranks on one machine. All make the same collectives in the same order.

    On a GPU each call is queued on the current stream, and a failure comes from a later call or wait.
    """

    timeout: float | None
    """Seconds, for calls that give none. None waits for as long as the ranks live, but 10 minutes on a GPU."""

    def __init__(self, native: NativeGroup) -> None:
        if not isinstance(native, NativeGroup):
            raise TypeError("use Group.join")
        self._native, (self._rank, self._size, self._gpu) = native, native.place
        self._channels: dict[int, Channel] = {}
        self._opening = threading.Lock()
        self.timeout = None
        self._watch_for_the_end()

    @classmethod
    def join(cls, name: Name, rank: int, size: int, timeout: float | None = None, *, device: Any = "cpu") -> Self:
        """Waits, 10 minutes by default, until all `size` ranks have joined under `name`."""
        place = whole_number("rank", rank), whole_number("size", size)
        return cls(NativeGroup.join(os.fspath(name), place, [], ordinal_of(device), timeout))

    def shrink(self, timeout: float | None = None, *, drop: Iterable[int] = ()) -> Self:
        """Ends this group, and returns a new one of the ranks that are left, numbered in their old order.

        Every survivor calls it, and all get the same members. It waits for each rank that is alive and has not closed
        the group, unless some survivor names it in `drop`. After a timeout it may be called again.
        """
        return self._like_this(self._native.shrink([whole_number("rank", rank) for rank in drop], self._limit(timeout)))

    def split(self, color: int | None, key: int = 0, *, timeout: float | None = None) -> Self | None:
        """A new group of the ranks that give the same `color`, numbered in the order of their keys and then of their
        ranks here. A rank that gives None gets None. Every rank calls it, and this group goes on."""
        if color is not None and whole_number("color", color) >> 32:
            raise ValueError(f"color must fit 32 bits, and {color} does not")
        native = self._native.split(color, key, self._limit(timeout))
        return None if native is None else self._like_this(native)

    def _like_this(self, native: NativeGroup) -> Self:
        group = type(self)(native)
        group.timeout = self.timeout
        return group

    @property
    def old_ranks(self) -> tuple[int, ...]:
        """Each rank's number in the group that this one was shrunk or split from. It is empty after a join."""
        return tuple(self._native.origin[0])

    @property
    def last_completed(self) -> int:
        """The last collective of that group which all of these ranks completed, counted from 1, or else 0."""
        return self._native.origin[1]

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def device(self) -> str:
        return "cpu" if self._gpu < 0 else f"cuda:{self._gpu}"

    @property
    def wait_mode(self) -> tuple[str, str] | None:
        """On a GPU, "spin" or "park", and why."""
        return self._native.wait_mode()

    def register(self, pool: MemoryPool, timeout: float | None = None) -> None:
        """Lets a large collective on a GPU work in the ranks' own arrays, when all of them lie in the memory that
        their pools have now. Every rank calls it. Call it again after a pool has grown."""
        if not isinstance(pool, MemoryPool):
            raise TypeError(f"register takes a warpring.MemoryPool, not a {type(pool).__name__}")
        self._native.register(pool._native, self._limit(timeout))

    def set_max_blocks(self, blocks: int | None) -> None:
        """Limits the thread blocks that this rank's collectives have on the GPU at once. None lifts the limit."""
        self._native.set_max_blocks(None if blocks is None else min(whole_number("blocks", blocks), 1 << 16))

    def channel(self, rank: int) -> Channel:
        """This rank's own channel to another. It is independent of the collectives."""
        return self._channel(rank, self.timeout)

    def send(self, value: Any, to: int, tag: int | None = None, *, timeout: float | None = None) -> None:
        timeout = self._limit(timeout)
        self._channel(to, timeout).send(value, tag, timeout=timeout)
        self._native.note_transfer(True, to, _size_of(value))

    def recv(self, source: int, *, tag: int | None = None, timeout: float | None = None) -> Any:
        timeout = self._limit(timeout)
        channel = self._channel(source, timeout)
        self._native.note_transfer(False, source, 0)
        return channel.recv(timeout, tag=tag)

    def recv_into(self, target: Any, source: int, *, tag: int | None = None, timeout: float | None = None) -> None:
        timeout = self._limit(timeout)
        channel = self._channel(source, timeout)
        self._native.note_transfer(False, source, _size_of(target))
        channel.recv_into(target, timeout, tag=tag)

    def send_recv(
        self,
        sends: Iterable[tuple[Any, int]] = (),
        receives: Iterable[tuple[Any, int]] = (),
        *,
        timeout: float | None = None,
    ) -> None:
        """Sends each `(array, rank)` of `sends`, and fills each of `receives` from its rank, which may be this one.

        All of them move together, so no order or size can deadlock. They are independent of `send` and the collectives.
        """
        going, coming = ([(array, rank) for array, rank in listed] for listed in (sends, receives))
        self._native.send_recv(going, coming, self._limit(timeout))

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

    def _exchange_if_apart(
        self, call: str, root: int, outputs: Sequence[Any], inputs: Sequence[Any], timeout: float
    ) -> bool:
        """The same, unless an output overlaps another part. This rank's own may be in its place."""
        return self._native.run_if_apart((call + _LIST_FORMS[call], "sum", None, root), outputs, inputs, timeout)

    def _run_if_independent(
        self, call: tuple[str, Op, float | None, int], outputs: list[Any], inputs: list[Any] | None, timeout: float
    ) -> bool:
        """A coalesced call, unless two of its calls share memory. With no `inputs` it works in place."""
        return self._native.run_all(call, outputs, inputs, timeout)

    def check(self) -> None:
        """Raises the first failure of a collective so far."""
        self._native.check()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the calls that this rank has queued on a GPU, and raises their first failure."""
        self._native.synchronize(self._limit(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Leaves the group after this rank's queued calls. It waits for no other rank's."""
        self._native.close(self._limit(timeout))

    def abort(self) -> None:
        """Leaves the group as a failure. A call that waits on another thread ends with `Closed`."""
        self._native.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None else self.abort()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Group belongs to its process; pass its name")

    def __repr__(self) -> str:
        return f"<warpring.Group rank {self.rank} of {self.size} on {self.device}>"

    def _channel(self, rank: int, timeout: float | None) -> Channel:
        if (rank := whole_number("rank", rank)) not in self._channels:
            with self._opening:
                if rank not in self._channels:
                    self._channels[rank] = Channel(self._native.channel(rank, timeout))
        return self._channels[rank]

    def _end_unasked(self, has_failed: bool | None) -> None:
        self._native.end_unused_channels(has_failed)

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


def _size_of(value: Any) -> int:
    """For the log. It is 0 unless the value is one array."""
    try:
        return operator.index(getattr(value, "nbytes", 0))
    except (RuntimeError, TypeError):
        return 0
