"""What producers and consumers share: their arguments and their properties."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, TypeVar

from ._native import Receiver, Sender, whole_number
from ._waiting import NOT_YET, Waiting

if TYPE_CHECKING:
    from ._native import _Spec

Name = str | os.PathLike[str]
Handles = Literal["vmm", "ipc"]
Native = TypeVar("Native", Sender, Receiver)


def ordinal_of(device: Any) -> int:
    """From "cpu", "cuda", "cuda:N", a number or a `torch.device`. The CPU is -1."""
    text = f"cuda:{device}" if type(device) is int else str(device)
    if text == "cpu":
        return -1
    if text == "cuda":
        torch = sys.modules.get("torch")
        return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
    if found := re.fullmatch(r"cuda:([0-9]{1,4})", text):
        return int(found[1])
    raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")


def dims_of(shape: int | Iterable[int]) -> list[int]:
    return [whole_number("a dimension", size) for size in (shape if isinstance(shape, Iterable) else [shape])]


def spec_of(
    slots: int | None, slot_bytes: int | None, device: Any, handles: str | None, broadcast: bool, any_user: bool
) -> _Spec:
    gpu = ordinal_of(device)
    slots = None if slots is None else whole_number("slots", slots)
    slot_bytes = None if slot_bytes is None else whole_number("slot_bytes", slot_bytes)
    return slots, slot_bytes, None if gpu < 0 else gpu, handles, bool(broadcast), bool(any_user)


class End(Generic[Native]):
    timeout: float | None
    """Seconds, for calls that give none. None waits for as long as the peer lives, but 10 minutes on a GPU."""

    def __init__(self, native: Native) -> None:
        if not isinstance(native, (Sender, Receiver)):
            raise TypeError(f"use {type(self).__name__}.create or {type(self).__name__}.open")
        self._native: Native = native
        self._info = native.info
        self._waiting = Waiting()
        self.timeout = None

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def slots(self) -> int:
        return self._info.slots

    @property
    def slot_bytes(self) -> int:
        """The most that `reserve` and `borrow` take."""
        return self._info.slot_bytes

    @property
    def device(self) -> str:
        """Where this end runs, and where its tensors arrive: "cpu" or "cuda:N"."""
        return "cpu" if self._info.gpu < 0 else f"cuda:{self._info.gpu}"

    @property
    def wait_mode(self) -> tuple[str, str] | None:
        """On a GPU, "spin" or "park", and why."""
        return self._native.wait_mode()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the calls that this end has queued on a GPU, and raises their first failure."""
        self._native.synchronize(self._limit(timeout))

    def fileno(self) -> int:
        """For an event loop. It is readable when a consumer has a message, a producer has a free slot, or the peer has
        gone. It can be readable for no reason, until a call with `timeout=0` has timed out."""
        return self._native.descriptor(True)

    async def _repeat(self, attempt: Callable[[], Any], timeout: float | None, awaited: str) -> Any:
        result = await self._waiting.repeat(attempt, self._native, timeout := self._limit(timeout))
        if result is NOT_YET:
            raise TimeoutError(f"ring `{self.name}`: timed out after {timeout} s waiting for {awaited}")
        return result

    def _limit(self, timeout: float | None) -> float | None:
        return self.timeout if timeout is None else timeout

    def __enter__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} belongs to its process; pass the ring's name, or use a `Queue`")

    def __repr__(self) -> str:
        return f"<warpring.{type(self).__name__} on {self.device} of {self._info.description}>"
