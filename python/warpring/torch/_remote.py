"""Tensors between ranks of different islands, through Gloo and host memory."""

import threading
from datetime import timedelta

import torch
from torch.futures import Future

from .. import Error
from ._outer import Outer
from ._tensors import bytes_of, fill, is_dense
from ._work import Tensors, ThreadWork, seconds_of


class RemoteTransfer(ThreadWork):
    """Gloo moves the bytes by itself, but says that it has done so only to a thread that waits."""

    def __init__(self, outer: Outer, tensor: torch.Tensor, peer: int, tag: int, is_send: bool, who: str) -> None:
        super().__init__([tensor])
        self._peer, self._who = peer, who
        self._waiting = threading.Lock()
        self._is_staged = not is_send and not (tensor.is_cpu and is_dense(tensor))
        if self._is_staged:
            self._data = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
        else:
            self._data = bytes_of(tensor).cpu()
        try:
            self._pending = (outer.send if is_send else outer.recv)(self._data, peer, tag)
        except RuntimeError as error:
            raise self._explain(error) from None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._conclude(timeout)
        return super().wait()

    def is_completed(self) -> bool:
        if not super().is_completed() and not self._waiting.locked():
            threading.Thread(target=self._conclude, args=(None,), name="warpring remote", daemon=True).start()
        return super().is_completed()

    def get_future(self) -> Future[Tensors]:
        self.is_completed()
        return super().get_future()

    def _source_rank(self) -> int:
        return self._peer

    source_rank = _source_rank

    def _conclude(self, timeout: timedelta | None) -> None:
        def complete() -> None:
            try:
                self._pending.wait(timeout) if seconds_of(timeout) else self._pending.wait()
            except RuntimeError as error:
                raise self._explain(error) from None
            finally:
                self._pending = None
            if self._is_staged:
                fill(self._outputs[0], self._data)

        with self._waiting:
            if not self._done.is_set():
                self.run(complete)

    def _explain(self, error: RuntimeError) -> Exception:
        kind = TimeoutError if "Timed out" in str(error) else Error
        return kind(f"a transfer with {self._who} failed in Gloo: {error}")
