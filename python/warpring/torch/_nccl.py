"""A NCCL communicator of all the ranks of a group, and what keeps it from outwaiting a dead neighbour.

NCCL's kernels wait for a dead rank until the communicator is aborted, and then end as if they had succeeded. So a
thread aborts it once a rank of this island has died, and warpring's barriers follow every call. They then fail, name
that rank, and hold the stream until the program has been told.

NCCL also sends whatever is queued, even behind a call that has failed, and never compares the ranks' calls. So each
call ends with a *verdict*: two words that all ranks add up, and that are zero unless one of those has happened.
"""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from .. import Closed, Group, _native
from ._errors import FINAL, OuterError, in_engine
from ._worker import join

# Shorter than the 0.1 s of PyTorch's watchdog, which ends the process if it finds a broken connection first.
_WATCH_EVERY = 0.025
# A rank whose own call has failed leaves NCCL this long to tell the other machines.
_VERDICT_WITHIN = 5.0


class Nccl:
    """It connects in its first call. Calls go on the current stream."""

    def __init__(self, store: c10d.Store, rank: int, size: int, timeout: float, inner: Group) -> None:
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        self._engine: Any = in_engine("NCCL", lambda: c10d.ProcessGroupNCCL(store, rank, size, options))
        self._inner = inner
        self._cause: Exception | None = None
        self._closing, self._is_closed = threading.Lock(), threading.Event()
        roster = inner._native.roster()
        self._watcher = threading.Thread(target=self._watch, args=(roster,), name="warpring nccl", daemon=True)
        self._watcher.start()

    def run(self, call: str, options: Any, timeout: float, *arguments: object) -> None:
        """`call` is a method of PyTorch's backend."""
        options.timeout, options.asyncOp = timedelta(seconds=timeout), False

        def start() -> None:
            if (engine := self._engine) is None:
                raise OuterError("the group is closed")
            # Some releases give no work for a synchronous call.
            if (work := getattr(engine, call)(*arguments, options)) is not None:
                work.wait()

        try:
            in_engine("NCCL", start)
        except OuterError as error:
            raise self._cause or error from None

    def guard(self, checksum: int, timeout: float) -> None:
        """Keeps the output of a call that has gone wrong from the work behind it. All ranks' `checksum`s add up to
        0."""
        verdict = torch.full((2,), checksum, dtype=torch.int64, device=self._inner.device)
        # A call that fails fills its output with ones.
        self._inner.all_reduce(verdict[:1].zero_(), "max", timeout=timeout)
        self.run("allreduce", c10d.AllreduceOptions(), timeout, [verdict])
        # A neighbour can reach the first and die while this rank's call still runs. It cannot have reached the second.
        self._inner.barrier(timeout)
        self._inner.barrier(timeout)
        self._inner._native.accept_verdict(verdict)

    def close(self, has_failed: bool) -> None:
        self._is_closed.set()
        self._end(has_failed)
        join(self._watcher)

    def _end(self, has_failed: bool) -> None:
        with self._closing:
            engine, self._engine = self._engine, None
        if engine is not None:
            engine.abort() if has_failed else engine.shutdown()

    def _watch(self, roster: _native.Roster) -> None:
        place, sound_at = self._inner.rank, time.monotonic()
        # Once this rank has given up, its barriers fail too. A neighbour's may pass for as long as its process lives.
        neighbours = [other for other in range(self._inner.size) if other != place]
        while not self._is_closed.wait(_WATCH_EVERY):
            if not (own := _failure_of(roster.check_member, place)):
                sound_at = time.monotonic()
            deaths = filter(None, (_failure_of(roster.check_process, other) for other in neighbours))
            if cause := next(deaths, own if time.monotonic() - sound_at > _VERDICT_WITHIN else None):
                self._cause = cause
                self._end(has_failed=True)
                return


def _failure_of(check: Callable[[int], None], place: int) -> Exception | None:
    try:
        check(place)
    except Closed:
        # A rank that leaves in good order has finished its calls.
        return None
    except FINAL as error:
        return error.with_traceback(None)
    return None
