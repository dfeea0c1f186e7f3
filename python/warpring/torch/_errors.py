"""Errors in the terms of a training job."""

from .. import Closed, Error, Mismatch, PeerDied

# These end a group. Any other exception is a bad argument, and harms nothing.
FINAL = (Error, TimeoutError)
_KINDS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (Closed, Mismatch, PeerDied, TimeoutError)}


def report_of(error: BaseException) -> str:
    """An error as text, for other ranks."""
    return f"{type(error).__name__} {error}"


def from_report(report: str) -> Exception:
    kind, text = report.split(" ", 1)
    return _KINDS.get(kind, Error)(text)


def unsupported(call: str, detail: str = "") -> NotImplementedError:
    return NotImplementedError(f"the warpring backend does not support {call}{detail and ' '}{detail}")
