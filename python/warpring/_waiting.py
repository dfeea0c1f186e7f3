"""Calls under asyncio. Each repeats an attempt that does all of its work or none, and is suspended only between
attempts. So a call that is cancelled has done nothing."""

import asyncio
import contextlib
import os
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

NOT_YET = ...

# A peer that always keeps up must not starve the loop's other tasks.
_CALLS_BETWEEN_YIELDS = 16
# Sleeping and waking take about this long. So after a short wait, the next tries again at each turn of the loop.
_POLLING = 100e-6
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
        self.was_quick = False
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
        self._has_several = False

    async def repeat(self, attempt: Callable[[], Any], native: Watched, timeout: float | None) -> Any:
        """The first result that is not `NOT_YET`, or `NOT_YET` once the timeout has passed."""
        _check(timeout)
        loop, call, started = asyncio.get_running_loop(), _Call(), monotonic()
        line = self._lines.get(loop) or self._add_line(loop)
        line.calls.append(call)
        try:
            line.since_yield += 1
            if line.since_yield > _CALLS_BETWEEN_YIELDS:
                line.since_yield = 0
                await asyncio.sleep(0)
            while True:
                is_first, waited, pause = line.calls[0] is call, monotonic() - started, None
                try:
                    if is_first and (result := attempt()) is not NOT_YET:
                        line.was_quick = waited < 2 * _POLLING
                        return result
                    if is_first and line.was_quick and waited < _POLLING:
                        # The peer may be waiting for this core.
                        os.sched_yield()
                        pause = 0.0
                    elif is_first and self._has_several and self._wake_other_loops(loop):
                        pause = _PAUSE_FOR_A_THREAD
                    elif is_first:
                        line.listen(loop, native)
                except BlockingIOError:
                    pause = _PAUSE_FOR_A_THREAD
                if timeout is not None and waited >= timeout:
                    return NOT_YET
                line.since_yield = 0
                await (_sleep(loop, call, timeout and timeout - waited) if pause is None else asyncio.sleep(pause))
        finally:
            line.calls.remove(call)
            if line.calls and not loop.is_closed():
                line.calls[0].wake()
            if self._has_several:
                self._wake_other_loops(loop)

    def _add_line(self, loop: asyncio.AbstractEventLoop) -> _Line:
        line = self._lines[loop] = _Line()
        self._has_several = len(self._lines) > 1
        return line

    def _wake_other_loops(self, own: asyncio.AbstractEventLoop) -> bool:
        """Says whether any has calls. The one descriptor waits for what the last attempt lacked, so then all poll."""
        loops = [loop for loop in (key() for key in self._lines.keyrefs()) if loop and loop is not own]
        calls = [(loop, call) for loop in loops for call in list(self._lines[loop].calls)[:1] if not loop.is_closed()]
        for loop, call in calls:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(call.wake)
        return bool(calls)


async def poll(is_done: Callable[[], bool], timeout: float | None) -> None:
    """For what has no descriptor. It returns once that is done, or the timeout has passed."""
    _check(timeout)
    started = monotonic()
    while not is_done():
        waited = monotonic() - started
        if timeout is not None and waited >= timeout:
            return
        await asyncio.sleep(0 if waited < _POLLING else min(waited / 8, _PAUSE_FOR_A_THREAD))


def _check(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"a timeout must be None or at least 0 seconds, not {timeout}")


async def _sleep(loop: asyncio.AbstractEventLoop, call: _Call, limit: float | None) -> None:
    call.woken = loop.create_future()
    timer = None if limit is None else loop.call_later(limit, call.wake)
    try:
        await call.woken
    finally:
        if timer:
            timer.cancel()
