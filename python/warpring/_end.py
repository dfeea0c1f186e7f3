"""What producers and consumers share: their arguments and their properties."""

from __future__ import annotations

import operator
import os
import re
import sys
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, TypeVar

from ._native import Receiver, Sender
from ._values.repeat import LastCall
from ._values.streams import Streams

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


def whole_number(what: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if not 0 <= number < 1 << 64:
        raise ValueError(f"{what} must be from 0 to 2**64 - 1, not {number}")
    return number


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
        _, slots, slot_bytes, ring_is_on_gpu, _, gpu = native.facts
        self._streams = Streams(gpu)
        self._last_call = LastCall(gpu)
        self._room = slots * slot_bytes
        # The CPU cannot see a GPU ring's slots, so there "in place" is a copy.
        self._sees_slots = gpu >= 0 or not ring_is_on_gpu
        self.timeout = None

    @property
    def name(self) -> str:
        return self._native.facts[0]

    @property
    def slots(self) -> int:
        return self._native.facts[1]

    @property
    def slot_bytes(self) -> int:
        """The most that `reserve` and `borrow` take."""
        return self._native.facts[2]

    @property
    def device(self) -> str:
        """Where this end runs, and where its tensors arrive: "cpu" or "cuda:N"."""
        return "cpu" if self._streams.gpu < 0 else f"cuda:{self._streams.gpu}"

    @property
    def wait_mode(self) -> tuple[str, str] | None:
        """On a GPU, "spin" or "park", and why."""
        return self._native.wait_mode()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the calls that this end has queued on a GPU, and raises their first failure."""
        self._native.synchronize(self._limit(timeout))
        self._streams.let_go()

    def _limit(self, timeout: float | None) -> float | None:
        return self.timeout if timeout is None else timeout

    def __enter__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} belongs to its process; pass the ring's name, or use a `Queue`")

    def __repr__(self) -> str:
        return f"<warpring.{type(self).__name__} on {self.device} of {self._native.facts[4]}>"
