"""The handle of a send or a receive inside an island."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

import torch
from torch.futures import Future

from .. import _native
from .._values.tensors import current_stream
from ._errors import FINAL
from ._tensors import fill
from ._work import Tensors, ThreadWork, Work, seconds_of
from ._worker import on_stream


class Owner(Protocol):
    """What a transfer needs of the group that posted it."""

    timeout: float
    may_hold: bool

    def after_transfer(self, has_failed: bool) -> None: ...

    def run_aside(self, job: Callable[[], None]) -> None: ...


class Transfer(Work):
    """`peer` is None for a receive from any rank. A receive into a strided tensor goes through `dense`."""

    def __init__(
        self, owner: Owner, native: _native.Transfer, tensor: torch.Tensor, peer: int | None, dense: torch.Tensor | None
    ) -> None:
        super().__init__()
        self._outputs, self._gpu = [tensor], tensor.get_device()
        self._owner, self._native, self._peer, self._dense = owner, native, peer, dense
        # The caller may give its tensor other memory meanwhile.
        self._target = None if dense is None else tensor.data
        self._finishing = threading.Lock()
        self._is_finished = False
        self._error: Exception | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with NCCL, the CPU waits for the GPU only if there is a timeout."""
        seconds, native, stream = seconds_of(timeout), self._native, None
        if self._gpu >= 0 and ((self._owner.may_hold and not seconds) or native.is_captured()):
            stream = current_stream(self._gpu)
        try:
            has_finished = native.wait(stream, seconds or self._owner.timeout, not seconds)
        except FINAL as error:
            self._fail(error)
            raise
        if not has_finished:
            raise TimeoutError(f"the call has not finished after {seconds} s")
        self._finish(stream)
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        try:
            if has_run := self._native.has_run():
                self._finish(None)
        except FINAL as error:
            self._fail(error)
            return True
        return has_run

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def get_future(self) -> Future[Tensors]:
        if self._native.is_captured():
            self.wait()
            return super().get_future()
        work = ThreadWork(self._outputs)

        def settle() -> None:
            with contextlib.suppress(*FINAL):
                self._native.watch()
            work.finish(self.exception())

        settle() if self.is_completed() else self._owner.run_aside(settle)
        return work.get_future()

    def _source_rank(self) -> int:
        self.is_completed()
        if self._peer is None:
            raise RuntimeError("no message has arrived yet")
        return self._peer

    source_rank = _source_rank

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._owner.after_transfer(True)

    def _finish(self, stream: int | None) -> None:
        """Comes after the native transfer has run, or else `stream` follows it."""
        with self._finishing:
            if self._is_finished:
                return
            try:
                source = self._native.outcome()
                # A receive from any rank needs a group of one island, where a rank's two numbers are the same.
                self._peer = source if self._peer is None else self._peer
                if self._target is not None and self._dense is not None:
                    self._unpack(self._target, self._dense, stream)
            except Exception as error:
                self._error = error
            self._is_finished, self._target, self._dense = True, None, None
        self._owner.after_transfer(self._error is not None)

    def _unpack(self, target: torch.Tensor, data: torch.Tensor, stream: int | None) -> None:
        if not target.is_cuda:
            return fill(target, data)
        if stream is not None:
            fill(target, data)
            data.record_stream(torch.cuda.current_stream(target.device))
            return self._native.extend(stream)
        # The caller's stream may be waiting for another rank by now.
        aside = torch.cuda.Stream(target.device)  # type: ignore[no-untyped-call]
        with on_stream(aside, target.device):
            fill(target, data)
        aside.synchronize()
