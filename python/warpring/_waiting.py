"""Calls under asyncio. Each repeats an attempt that does all of its work or none, and is suspended only between
attempts. So a call that is cancelled has done nothing."""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

NOT_YET = ...

# A peer that always keeps up must not starve the loop's other tasks.
_CALLS_BETWEEN_YIELDS = 16
_PAUSE_FOR_A_THREAD = 0.005


class Watched(Protocol):
    def descriptor(self, is_public: bool, /) -> int: ...


class _Call:
    woken: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self.woken and not self.woken.done():
            self.woken.set_result(None)


class _Line:
    """The calls on one object in one loop. They take effect in the order in which they began."""

    def __init__(self) -> None:
        self.calls: deque[_Call] = deque()
        self.since_yield = 0
        # A copy, so that neither the object's close nor a user of its `fileno` disturbs the loop.
        self._descriptor = -1

    def listen(self, loop: asyncio.AbstractEventLoop, native: Watched) -> None:
        """Registering costs as much as a message, so it lasts until news finds nobody waiting."""
        if self._descriptor < 0:
            self._descriptor = os.dup(native.descriptor(False))
            loop.add_reader(self._descriptor, self._on_readable)

    def _on_readable(self) -> None:
        if self.calls:
            self.calls[0].wake()
        else:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            self._let_go()

    def _let_go(self, close: Callable[[int], None] = os.close) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            close(descriptor)

    __del__ = _let_go


class Waiting:
    """What one end, listener or queue keeps for its asynchronous calls."""

    def __init__(self) -> None:
        self._lines: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Line] = weakref.WeakKeyDictionary()

    async def repeat(self, attempt: Callable[[], Any], native: Watched, timeout: float | None) -> Any:
        """The first result that is not `NOT_YET`, or `NOT_YET` once the timeout has passed."""
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"a timeout must be None or at least 0 seconds, not {timeout}")
        loop, call = asyncio.get_running_loop(), _Call()
        line = self._lines.get(loop) or self._lines.setdefault(loop, _Line())
        deadline = None if timeout is None else loop.time() + timeout
        line.calls.append(call)
        try:
            line.since_yield += 1
            if line.since_yield > _CALLS_BETWEEN_YIELDS:
                line.since_yield = 0
                await asyncio.sleep(0)
            while True:
                is_busy = False
                try:
                    if line.calls[0] is call:
                        if (result := attempt()) is not NOT_YET:
                            return result
                        line.listen(loop, native)
                except BlockingIOError:
                    is_busy = True
                if deadline is not None and loop.time() >= deadline:
                    return NOT_YET
                line.since_yield = 0
                await (asyncio.sleep(_PAUSE_FOR_A_THREAD) if is_busy else _sleep(loop, call, deadline))
        finally:
            line.calls.remove(call)
            if line.calls and not loop.is_closed():
                line.calls[0].wake()


async def _sleep(loop: asyncio.AbstractEventLoop, call: _Call, deadline: float | None) -> None:
    call.woken = loop.create_future()
    timer = None if deadline is None else loop.call_at(deadline, call.wake)
    try:
        await call.woken
    finally:
        if timer:
            timer.cancel()
