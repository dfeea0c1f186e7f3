"""Ending the rings and groups that a program leaves open, and failing a program that has lost messages."""

import atexit
import multiprocessing.util
import os
import sys
import traceback
import warnings
from collections.abc import Callable

from . import _native
from ._native import Closed, Error, KernelEnd, Sender

# How long a program that ends without `close` waits for a peer that has not come yet.
GRACE = 5.0

# Each is told whether the program has failed, or None if only its exit status can tell.
_endings: dict[object, Callable[[bool | None], object]] = {}
# The child of a fork must leave its parent's alone.
os.register_at_fork(after_in_child=_endings.clear)


def end_at_exit(owner: object, ending: Callable[[bool | None], object]) -> None:
    if not _endings:
        # A forked child of `multiprocessing` skips `atexit`, and starts with no finalizers.
        multiprocessing.util.Finalize(None, _end_all, exitpriority=0)
    _endings[owner] = ending


def forget(owner: object) -> None:
    _endings.pop(owner, None)


def end_unasked(producer: Sender | KernelEnd, has_sent: bool, has_failed: bool | None) -> None:
    """A program that has failed has not finished its messages, and its consumers must know."""
    try:
        if has_failed:
            producer.abort()
        else:
            (producer.close_at_exit if has_failed is None else producer.close)(GRACE if has_sent else 0)
    except (Error, TimeoutError) as error:
        if has_sent:
            report_loss(error)


def report_loss(error: Exception) -> None:
    """For messages whose loss no call can raise any more. A peer that has closed did not want them."""
    if not isinstance(error, Closed):
        _native.note_loss()
        if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
            multiprocessing.util.Finalize(None, _fail_child, exitpriority=-1000)
    warnings.warn(f"messages were not delivered: {error}", RuntimeWarning, stacklevel=1)


def _fail_child() -> None:
    multiprocessing.util._flush_std_streams()  # type: ignore[attr-defined]
    os._exit(1)


def _has_failed() -> bool | None:
    if error := sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)):
        return not isinstance(error, SystemExit) or bool(error.code)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        codes = [frame.f_locals[name] for name in ("exitcode", "code") if name in frame.f_locals]
        if codes and frame.f_globals["__name__"].startswith("multiprocessing."):
            return bool(codes[0])
    if all(child.daemon for child in multiprocessing.active_children()):
        return None
    # They are joined before the status is known, and may be waiting for a ring to end. A script that has run to its end
    # has lost its `__file__`, so one that has it has called `exit`, with a status that may be any.
    main = sys.modules["__main__"]
    return hasattr(main, "__file__") and main.__spec__ is None


@atexit.register
def _end_all() -> None:
    has_failed = _has_failed() if _endings else None
    while _endings:
        _endings.popitem()[1](has_failed)
