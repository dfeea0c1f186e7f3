"""Errors in the terms of a training job."""

from .. import Error

# These end a group. Any other exception is a bad argument, and harms nothing.
FINAL = (Error, TimeoutError)


def unsupported(call: str, detail: str = "") -> NotImplementedError:
    return NotImplementedError(f"the warpring backend does not support {call}{detail and ' '}{detail}")
