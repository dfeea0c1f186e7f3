"""Errors in the terms of a training job."""

import re
from collections.abc import Sequence

from .. import Error

# These end a group. Any other exception is a bad argument, and harms nothing.
FINAL = (Error, TimeoutError)


def with_global_ranks(error: Exception, global_ranks: Sequence[int]) -> Exception:
    """A `Group` knows its ranks only by their places in it, which are the indices of `global_ranks`."""

    def annotate(found: re.Match[str]) -> str:
        rank = int(found[1])
        is_renumbered = rank < len(global_ranks) and global_ranks[rank] != rank
        return f"{found[0]} (global rank {global_ranks[rank]})" if is_renumbered else found[0]

    text = re.sub(r"(?<!global )\brank (\d+)", annotate, str(error))
    return type(error)(text) if isinstance(error, FINAL) and text != str(error) else error


def unsupported(call: str, detail: str = "") -> NotImplementedError:
    return NotImplementedError(f"the warpring backend does not support {call}{detail and ' '}{detail}")
