import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Self

from ._end import End, Handles, Name, dims_of, ordinal_of, spec_of
from ._exit import EndsUnasked, end_unasked
from ._kernel_ends import KernelProducer
from ._native import Closed, PeerDied, Reservation, Sender, whole_number
from ._pool import Loan
from ._values.frameworks import parse_dtype
from ._waiting import NOT_YET


class Producer(End[Sender], EndsUnasked):
    """The sending end of a ring. Leaving its `with` block closes it, or aborts it on an exception."""

    def __init__(self, native: Sender) -> None:
        super().__init__(native)
        self._watch_for_the_end()

    @classmethod
    def create(
        cls,
        name: Name,
        *,
        slots: int | None = None,
        slot_bytes: int | None = None,
        device: Any = "cpu",
        broadcast: bool = False,
        handles: Handles | None = None,
        allow_other_users: bool = False,
    ) -> Self:
        """Creates a ring on `device`, and takes its sending end there. It does not wait for a consumer."""
        spec = spec_of(slots, slot_bytes, device, handles, broadcast, allow_other_users)
        return cls(Sender.create(os.fspath(name), spec))

    @classmethod
    def open(cls, name: Name, timeout: float | None = None, *, device: Any = None) -> Self:
        """Waits for a consumer to create `name`. The end runs where the ring is, unless `device` is given."""
        return cls(Sender.open(os.fspath(name), None if device is None else ordinal_of(device), timeout))

    def send(self, value: Any, tag: int | None = None, *, timeout: float | None = None) -> None:
        """Sends a copy of `value` as one message. On a GPU it queues that on the current stream and returns."""
        self._native[tag, self.timeout if timeout is None else timeout] = value

    async def send_async(self, value: Any, tag: int | None = None, *, timeout: float | None = None) -> None:
        """As `send`, under asyncio. If it is cancelled or times out, nothing has been sent.

        A value larger than the ring goes on its way after the call has returned, and the next call waits for that."""
        await self._give_async(self._native.try_send, value, tag, timeout)

    async def _give_async(self, give: Callable[..., Any], value: Any, tag: int | None, timeout: float | None) -> Any:
        """`give` returns a number if it lacks room for that many bytes."""
        native, wanted = self._native, None

        def attempt() -> Any:
            nonlocal wanted
            while wanted is None or native.has_room(wanted):
                if not isinstance(wanted := give(value, tag, self.timeout), int):
                    return wanted
            return NOT_YET

        return await self._repeat(attempt, timeout, "room")

    def share(self, value: Any, tag: int | None = None, *, timeout: float | None = None) -> Loan:
        """As `send`, but arrays that lie in a `MemoryPool` stay there. Do not write them until the loan has ended."""
        return Loan(self._native.share(value, tag, self._limit(timeout)), self.timeout)

    async def share_async(self, value: Any, tag: int | None = None, *, timeout: float | None = None) -> Loan:
        """As `share`, under asyncio. If it is cancelled or times out, nothing has been shared."""
        return Loan(await self._give_async(self._native.try_share, value, tag, timeout), self.timeout)

    def reserve(
        self, shape: int | Iterable[int], dtype: Any = None, tag: int | None = None, *, timeout: float | None = None
    ) -> AbstractContextManager[Any]:
        """Gives one slot to write in place, and sends it when the block ends without an exception."""
        kind, name = ("plain", None) if dtype is None else parse_dtype(dtype, self._info.gpu)
        return Reservation(self._native, kind, name, dims_of(shape), tag, self._limit(timeout))

    def for_kernels(self, device: Any = None) -> KernelProducer:
        """Hands this end to your own kernels, after what it has queued. This object is closed then.

        An end on the CPU goes to `device`, or else to the current GPU."""
        return KernelProducer(self._native, device, self.timeout)

    @property
    def consumers(self) -> int:
        """How many consumers will see the next message."""
        return self._native.consumers()

    def wait_for_consumers(self, count: int = 1, timeout: float | None = None) -> None:
        self._native.wait_for_consumers(whole_number("count", count), self._limit(timeout))

    def flush(self, timeout: float | None = None) -> None:
        """Waits until everything sent so far has been received."""
        self._native.flush(self._limit(timeout))

    async def flush_async(self, timeout: float | None = None) -> None:
        """As `flush`, under asyncio."""

        def attempt() -> Any:
            try:
                return self._native.is_drained() or NOT_YET
            except (Closed, PeerDied):
                # The consumer may have received everything before it left.
                return self._native.flush(self.timeout)

        await self._repeat(attempt, timeout, "the ring to drain")

    def close(self, timeout: float | None = None) -> None:
        """Ends the ring after the last message. It waits, a minute by default, for a consumer yet to come."""
        self._native.close(self._limit(timeout))

    def abort(self) -> None:
        """Ends the ring as a failure: the consumer gets `PeerDied` after the whole messages."""
        self._native.abort()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or kind is GeneratorExit:
            self.close()
        else:
            self.abort()

    def _end_unasked(self, has_failed: bool | None) -> None:
        end_unasked(self._native, self._native.has_sent, self._native.has_failed or has_failed)
