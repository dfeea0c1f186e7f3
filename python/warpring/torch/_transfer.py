"""The handle of a send or a receive inside an island."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

import torch
from torch.futures import Future

from .. import _native
from ._tensors import fill
from ._work import Tensors, ThreadWork, Work, seconds_of


class Owner(Protocol):
    """What a transfer needs of the group that posted it."""

    timeout: float

    def after_transfer(self, has_failed: bool) -> None: ...

    def run_aside(self, job: Callable[[], None]) -> None: ...


class Transfer(Work):
    """`peer` is None for a receive from any rank. A receive into a strided tensor goes through `dense`."""

    def __init__(
        self, owner: Owner, native: _native.Transfer, tensor: torch.Tensor, peer: int | None, dense: torch.Tensor | None
    ) -> None:
        super().__init__()
        self._outputs = [tensor]
        self._owner, self._native, self._peer, self._dense = owner, native, peer, dense
        # The caller may give its tensor other memory meanwhile.
        self._target = None if dense is None else tensor.data
        self._finishing = threading.Lock()
        self._is_finished = False
        self._error: Exception | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = seconds_of(timeout)
        if not self._native.wait(seconds or self._owner.timeout, not seconds):
            raise TimeoutError(f"the call has not finished after {seconds} s")
        self._raise_failure()
        return True

    def is_completed(self) -> bool:
        if is_finished := self._native.is_finished():
            self._finish()
        return is_finished

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def get_future(self) -> Future[Tensors]:
        work = ThreadWork(self._outputs)

        def settle() -> None:
            self._native.watch()
            work.run(self._raise_failure)

        settle() if self._native.is_finished() else self._owner.run_aside(settle)
        return work.get_future()

    def _source_rank(self) -> int:
        self.is_completed()
        if self._peer is None:
            raise RuntimeError("no message has arrived yet")
        return self._peer

    source_rank = _source_rank

    def _raise_failure(self) -> None:
        self._finish()
        if self._error:
            raise self._error

    def _finish(self) -> None:
        """Comes after the native transfer has finished."""
        with self._finishing:
            if self._is_finished:
                return
            try:
                source = self._native.outcome()
                # A receive from any rank needs a group of one island, where a rank's two numbers are the same.
                self._peer = source if self._peer is None else self._peer
                if self._target is not None and self._dense is not None:
                    _fill_aside(self._target, self._dense)
            except Exception as error:
                self._error = error
            self._is_finished, self._target, self._dense = True, None, None
        self._owner.after_transfer(self._error is not None)


def _fill_aside(target: torch.Tensor, data: torch.Tensor) -> None:
    if not target.is_cuda:
        return fill(target, data)
    # The caller's stream may be waiting for another rank by now.
    stream = torch.cuda.Stream(target.device)  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):
        fill(target, data)
    stream.synchronize()
