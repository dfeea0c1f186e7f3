"""Filling a value from the shards of several producers. docs/shards.md is the manual."""

import asyncio
from collections.abc import Iterable
from time import monotonic
from typing import Any

from ._channel import Channel
from ._consumer import Consumer
from ._native import Suppliers
from ._waiting import NOT_YET

Sources = Iterable[Consumer | Channel] | Consumer | Channel


def assemble(
    consumers: Sources, target: Any, timeout: float | None = None, *, cast: bool = False, partial: bool = False
) -> int | None:
    """Takes the next message of every consumer, fills `target`'s arrays from them, and gives their tag.

    An array on either side is a `DTensor`, a `Shard` or a whole. With `cast`, floats may be of another type. With
    `partial`, arrays whose keys no message has stay as they are. If it fails, no array has changed and no message has
    been taken. On a GPU it queues the copy on the current stream."""
    ends = _ends_of(consumers)
    return Suppliers([end._native for end in ends])[target, ends[0]._limit(timeout), bool(cast), bool(partial)]


async def assemble_async(
    consumers: Sources, target: Any, timeout: float | None = None, *, cast: bool = False, partial: bool = False
) -> int | None:
    """As `assemble`, under asyncio. If it is cancelled or times out, the next call gets the messages."""
    ends, started = _ends_of(consumers), monotonic()
    first, suppliers, limit = ends[0], Suppliers([end._native for end in ends]), ends[0]._limit(timeout)

    def left() -> float | None:
        return limit if limit is None or not limit > 0 else max(limit - (monotonic() - started), 0)

    def attempt() -> tuple[int | None] | None:
        return suppliers.attempt((target, first.timeout, bool(cast), bool(partial)))

    async def await_message(end: Consumer) -> None:
        if await end._waiting.repeat(lambda: end._native.is_ready(False) or NOT_YET, end._native, left()) is NOT_YET:
            raise TimeoutError(f"ring `{end.name}`: timed out after {limit} s waiting for a message")

    # Another task may take a message between the wait and the attempt.
    while not (done := await first._repeat(attempt, left(), "the messages")):
        waits = [asyncio.create_task(await_message(end)) for end in ends]
        try:
            await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()
    tag: int | None = done[0]
    return tag


def _ends_of(consumers: Sources) -> list[Consumer]:
    # A consumer is an iterator too, over its messages.
    given = [consumers] if isinstance(consumers, Consumer | Channel) else consumers
    ends = [end.consumer if isinstance(end, Channel) else end for end in given]
    for end in ends:
        if not isinstance(end, Consumer):
            raise TypeError(f"`assemble` takes consumers or channels, not a {type(end).__name__}")
    if not ends:
        raise ValueError("there is no consumer to assemble from")
    return ends
