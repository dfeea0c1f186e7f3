"""Two rings between two processes, and a name that gives each client such a pair."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Self

from . import _native
from ._consumer import Consumer
from ._end import Handles, Name, spec_of
from ._producer import Producer
from ._waiting import NOT_YET, Waiting


class Channel:
    """A ring each way. Each side gives the size and the device of the ring on which it receives.

    `producer` and `consumer` have the calls that are not repeated here.
    """

    def __init__(self, ends: tuple[_native.Sender, _native.Receiver]) -> None:
        self.producer, self.consumer = Producer(ends[0]), Consumer(ends[1])
        self.send = self.producer.send
        self.share = self.producer.share
        self.recv = self.consumer.recv
        self.recv_into = self.consumer.recv_into
        self.send_async = self.producer.send_async
        self.share_async = self.producer.share_async
        self.recv_async = self.consumer.recv_async
        self.recv_into_async = self.consumer.recv_into_async
        self.fileno = self.consumer.fileno
        self._listed_in: tuple[dict[int, Channel], int] = ({}, 0)

    @classmethod
    def create(
        cls,
        name: Name,
        timeout: float | None = None,
        *,
        slots: int | None = None,
        slot_bytes: int | None = None,
        device: Any = "cpu",
        handles: Handles | None = None,
        allow_other_users: bool = False,
    ) -> Self:
        """Waits under `name` for one peer to `open` it."""
        spec = spec_of(slots, slot_bytes, device, handles, False, allow_other_users)
        with contextlib.closing(_native.Listener(os.fspath(name), spec)) as listener:
            return cls(listener.accept(timeout))

    @classmethod
    def open(
        cls,
        name: Name,
        timeout: float | None = None,
        *,
        slots: int | None = None,
        slot_bytes: int | None = None,
        device: Any = "cpu",
        handles: Handles | None = None,
    ) -> Self:
        """Connects to the channel or listener at `name`, waiting for it to appear and to accept."""
        spec = spec_of(slots, slot_bytes, device, handles, False, False)
        return cls(_native.open_channel(os.fspath(name), spec, timeout))

    def synchronize(self, timeout: float | None = None) -> None:
        self.producer.synchronize(timeout)
        self.consumer.synchronize(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Closes both rings. It raises if the peer has left with messages unread."""
        try:
            self.producer.close(timeout)
        finally:
            self.abort()

    def abort(self) -> None:
        """Ends both rings as a failure. It never raises, so it suits a client that has gone."""
        self.producer.abort()
        self.consumer.close()
        clients, number = self._listed_in
        clients.pop(number, None)

    def __iter__(self) -> Iterator[Any]:
        return self.consumer

    def __aiter__(self) -> AsyncIterator[Any]:
        return self.consumer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            self.producer.__exit__(kind, *details)
            self.consumer.__exit__(kind, *details)
        finally:
            self.abort()


@dataclass(frozen=True, kw_only=True)
class Event:
    """What `Listener.wait` found: a new client, or one whose next receive has a message or an error to find."""

    channel: Channel
    joined: bool


class Listener:
    """A name that outlives its clients and gives each a fresh `Channel`. `async for` accepts until it is closed."""

    def __init__(self, native: _native.Listener) -> None:
        if not isinstance(native, _native.Listener):
            raise TypeError("use Listener.bind")
        self._native = native
        self._clients: dict[int, Channel] = {}
        self._waiting = Waiting()

    @classmethod
    def bind(
        cls,
        name: Name,
        *,
        slots: int | None = None,
        slot_bytes: int | None = None,
        device: Any = "cpu",
        handles: Handles | None = None,
        allow_other_users: bool = False,
    ) -> Self:
        """Takes `name`. The options describe each ring on which this side will receive."""
        spec = spec_of(slots, slot_bytes, device, handles, False, allow_other_users)
        return cls(_native.Listener(os.fspath(name), spec))

    def accept(self, timeout: float | None = None) -> Channel:
        """Waits for the next client. `wait` does not watch it, so this suits a thread for each client."""
        return Channel(self._native.accept(timeout))

    async def accept_async(self, timeout: float | None = None) -> Channel:
        """As `accept`, under asyncio. If it is cancelled or times out, the next call gets the client."""
        ends = await self._waiting.repeat(lambda: self._native.try_accept() or NOT_YET, self._native, timeout)
        if ends is NOT_YET:
            raise TimeoutError(f"timed out after {timeout} s waiting for a client")
        return Channel(ends)

    def fileno(self) -> int:
        """For an event loop. It is readable when a client waits to be accepted. Each channel has its own."""
        return self._native.descriptor(True)

    def wait(self, timeout: float | None = None) -> Event:
        """Waits for a new client, or for news from one. It watches each until its channel is closed."""
        while True:
            number, ends = self._native.wait(timeout)
            if ends:
                channel = self._clients[number] = Channel(ends)
                channel._listed_in = (self._clients, number)
                return Event(channel=channel, joined=True)
            # Another thread may have closed it by now.
            if ready := self._clients.get(number):
                return Event(channel=ready, joined=False)

    def close(self) -> None:
        """Frees the name. Channels that the caller still holds go on."""
        self._native.close()
        self._clients.clear()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Channel:
        try:
            return await self.accept_async()
        except _native.Closed:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
