"""Ending the groups that a program leaves open."""

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Callable

# Each is told whether the program has failed.
_endings: dict[object, Callable[[bool], object]] = {}
# The child of a fork must leave its parent's groups alone.
os.register_at_fork(after_in_child=_endings.clear)


def end_at_exit(group: object, ending: Callable[[bool], object]) -> None:
    if not _endings:
        # A forked child of `multiprocessing` skips `atexit`, and starts with no finalizers.
        multiprocessing.util.Finalize(None, _end_all, exitpriority=0)
    _endings[group] = ending


def forget(group: object) -> None:
    _endings.pop(group, None)


@atexit.register
def _end_all() -> None:
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    for ending in reversed(list(_endings.values())):
        ending(has_failed)
