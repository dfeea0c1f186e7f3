"""Ending the rings and groups that a program leaves open, and failing a program that has lost messages."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from types import FrameType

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


class EndsUnasked:
    """What a peer takes for complete when it ends in good order. So if its program neither closes nor aborts it, it
    must end as that program does."""

    _is_watched = False

    def _watch_for_the_end(self) -> None:
        self._is_watched = True
        _living.add(self)
        end_at_exit(EndsUnasked, _end_the_living)

    def _end_unasked(self, has_failed: bool | None) -> None:
        raise NotImplementedError

    def __del__(self) -> None:
        if not self._is_watched or sys.is_finalizing():
            return
        frame = sys._getframe().f_back
        if frame is None and threading.current_thread() is threading.main_thread() and not hasattr(sys, "ps1"):
            # The program is over, and a `SystemExit` may have carried this here.
            end_at_exit(self, self._end_unasked)
        else:
            self._end_unasked(_is_cleaning_up_after_a_crash(frame))


_living: weakref.WeakSet[EndsUnasked] = weakref.WeakSet()


def _end_the_living(has_failed: bool | None) -> None:
    for each in list(_living):
        each._end_unasked(has_failed)


def _is_cleaning_up_after_a_crash(frame: FrameType | None) -> bool:
    """A process's or thread's own values die in its bootstrap code only if an exception carried them there."""
    if frame is None or frame.f_code.co_name not in ("_bootstrap", "_bootstrap_inner"):
        return False
    return bool(frame.f_locals.get("exitcode", 1))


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
