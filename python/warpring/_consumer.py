import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

from ._end import End, Handles, Name, ordinal_of, spec_of
from ._kernel_ends import KernelConsumer
from ._native import Borrowing, Closed, Receiver


@dataclass(frozen=True, kw_only=True)
class Header:
    """What `peek` finds. Plain bytes and containers have no dtype and no shape."""

    nbytes: int
    tag: int | None
    dtype: str | None
    shape: tuple[int, ...] | None


class Consumer(End[Receiver]):
    """The receiving end of a ring. `for` or `async for` over it receives until the producer closes."""

    _posts_ahead = False

    @classmethod
    def create(
        cls,
        name: Name,
        *,
        slots: int | None = None,
        slot_bytes: int | None = None,
        device: Any = "cpu",
        handles: Handles | None = None,
        allow_other_users: bool = False,
    ) -> Self:
        """Creates a ring on `device`, and takes its receiving end there. It does not wait for a producer."""
        spec = spec_of(slots, slot_bytes, device, handles, False, allow_other_users)
        return cls(Receiver.create(os.fspath(name), spec))

    @classmethod
    def open(cls, name: Name, timeout: float | None = None, *, device: Any = None) -> Self:
        """Waits for a producer to create `name`. The end runs where the ring is, unless `device` is given."""
        return cls(Receiver.open(os.fspath(name), None if device is None else ordinal_of(device), timeout))

    @property
    def post_ahead(self) -> bool:
        """If true, `recv_into` on a GPU returns before its message has been sent. If the ring ends first, the work
        behind the call runs on a stale buffer."""
        return self._posts_ahead

    @post_ahead.setter
    def post_ahead(self, posts_ahead: bool) -> None:
        self._native.set_post_ahead(bool(posts_ahead))
        self._posts_ahead = bool(posts_ahead)

    def recv(self, timeout: float | None = None, *, tag: int | None = None, newest: bool = False) -> Any:
        """The next message as a new value. It must have `tag`, if one is given. `newest` drops older ones."""
        return self._native[tag, bool(newest), self.timeout if timeout is None else timeout]

    def recv_into(
        self,
        target: Any,
        timeout: float | None = None,
        *,
        tag: int | None = None,
        cast: bool = False,
        partial: bool = False,
    ) -> None:
        """Overwrites `target`, which must match the message. With `cast`, floats may be of another type. With
        `partial`, a mapping may lack some of the target's keys.

        One GPU array is filled on the current stream, and the call returns once the producer has queued it. A failure
        after that comes from a later call, or from a wait for that stream. If the producer dies inside a message that
        it has sent and not shared, the call fails and `target` may be left half new."""
        self._native[target] = tag, self.timeout if timeout is None else timeout, cast, partial

    async def recv_async(self, timeout: float | None = None, *, tag: int | None = None, newest: bool = False) -> Any:
        """As `recv`, under asyncio. If it is cancelled or times out, the next receive gets the message."""
        native = self._native
        return await self._repeat(lambda: native.try_recv(tag, bool(newest), self.timeout), timeout, "a message")

    async def recv_into_async(
        self,
        target: Any,
        timeout: float | None = None,
        *,
        tag: int | None = None,
        cast: bool = False,
        partial: bool = False,
    ) -> None:
        """As `recv_into`, under asyncio. `target` is touched only once the whole message has come."""
        native = self._native
        await self._repeat(lambda: native.try_recv_into(target, tag, self.timeout, cast, partial), timeout, "a message")

    def borrow(self, timeout: float | None = None, *, tag: int | None = None) -> AbstractContextManager[Any]:
        """The next message in place, which must fit one slot or be shared. Read it only, and only inside the block."""
        return Borrowing(self._native, tag, self._limit(timeout))

    def peek(self, timeout: float | None = None) -> Header:
        """Waits for the next message and describes it without taking it."""
        nbytes, tag, dtype, shape = self._native.peek(self._limit(timeout))
        return Header(nbytes=nbytes, tag=tag, dtype=dtype, shape=None if shape is None else tuple(shape))

    def skip_to_newest(self) -> int:
        """Drops every waiting message but the newest, and says how many."""
        return self._native.skip_to_newest(self.timeout)

    def for_kernels(self, device: Any = None) -> KernelConsumer:
        """Hands this end to your own kernels, after what it has queued. This object is closed then.

        An end on the CPU goes to `device`, or else to the current GPU."""
        return KernelConsumer(self._native, device, self.timeout)

    def close(self) -> None:
        """Leaves the ring. A receive that waits on another thread ends with `Closed`."""
        self._native.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except Closed:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.recv_async()
        except Closed:
            raise StopAsyncIteration from None

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            # Closing would cut queued receives short, and hide their failures.
            if kind is None and self._info.gpu >= 0 and not self._native.is_closed():
                self.synchronize()
        finally:
            self.close()
