"""Errors in the terms of a training job."""

from collections.abc import Callable
from typing import Any

from .. import Closed, Error, Mismatch, PeerDied

# These end a group. Any other exception is a bad argument, and harms nothing.
FINAL = (Error, TimeoutError)
_KINDS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (Closed, Mismatch, PeerDied, TimeoutError)}


class OuterError(Error):
    """Gloo or NCCL failed, and does not say which rank is to blame."""


def in_engine(name: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except RuntimeError as error:
        text = f"{name} failed: {error}"
    # Raised out here, so that it does not hold the engine's frames, and with them its sockets.
    raise OuterError(text)


def report_of(error: BaseException) -> str:
    """An error as text, for other ranks."""
    return f"{type(error).__name__} {error}"


def from_report(report: str) -> Exception:
    kind, text = report.split(" ", 1)
    return _KINDS.get(kind, Error)(text)


def unsupported(call: str, detail: str = "") -> NotImplementedError:
    return NotImplementedError(f"the warpring backend does not support {call}{detail and ' '}{detail}")
