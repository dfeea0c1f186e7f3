"""Matching messages with receives.

Between two ranks, messages of one tag meet its receives in order. A message stays in its ring until it is asked
for, unless a receive is waiting for one behind it. Only then is it stashed.
"""

import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch

from .. import Closed, Mismatch
from ._layout import Layout
from ._tensors import fill
from ._work import ThreadWork, seconds_of
from ._worker import Worker, finish_own_stream, use_own_stream

# By name, so that ranks on different releases of PyTorch agree.
DTYPE_CODES = {
    dtype: zlib.crc32(str(dtype).encode()) >> 8 for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
_SECONDS_BETWEEN_WATCHES = 0.1


@dataclass(frozen=True, slots=True)
class Envelope:
    source: int
    tag: int
    dtype_code: int
    nbytes: int


class Transfer(ThreadWork):
    """A send or a receive. `watch` is called now and then during a wait, with how long it has lasted."""

    def __init__(
        self, tensor: torch.Tensor, peer: int | None, tag: int, watch: Callable[["Transfer", float], None]
    ) -> None:
        super().__init__([tensor])
        self.tensor, self.peer, self.tag, self._watch = tensor, peer, tag, watch
        self._ready: torch.cuda.Event | None = None
        if tensor.is_cuda:
            self._ready = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            self._ready.record(torch.cuda.current_stream(tensor.device))

    def wait_for_tensor(self) -> None:
        """Until the work that the caller had queued before this call is done."""
        if self._ready:
            self._ready.synchronize()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds, started = seconds_of(timeout), time.monotonic()
        while not self._done.wait(min(seconds or 1, _SECONDS_BETWEEN_WATCHES)):
            waited = time.monotonic() - started
            if seconds and waited >= seconds:
                raise TimeoutError(f"the call has not finished after {seconds} s")
            self._watch(self, 0 if seconds else waited)
        return super().wait()

    def _source_rank(self) -> int:
        if self.peer is None:
            raise RuntimeError("no message has arrived yet")
        return self.peer

    source_rank = _source_rank

    def accepts(self, envelope: Envelope) -> bool:
        return self.tag == envelope.tag and self.peer in (None, envelope.source)


class Postbox:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._change = threading.Condition()
        self._waiting: list[Transfer] = []
        self._stash: list[tuple[Envelope, torch.Tensor]] = []
        # Why nothing more will come from a rank.
        self._ended: dict[int, Exception] = {}
        self._unstasher = Worker("stash")

    def post(self, receive: Transfer) -> None:
        with self._change:
            for index, (envelope, data) in enumerate(self._stash):
                if receive.accepts(envelope):
                    del self._stash[index]
                    receive.peer = envelope.source
                    return self._deliver(receive, envelope, data)
            if not (error := self._why_hopeless(receive)):
                self._waiting.append(receive)
                return self._change.notify_all()
        receive.finish(error)

    def wait_for_demand(self, source: int) -> None:
        with self._change:
            while not any(receive.peer in (None, source) for receive in self._waiting):
                if source in self._ended:
                    raise Closed("the group is closed")
                self._change.wait()

    def claim(self, envelope: Envelope) -> Transfer | None:
        """The receive for the message at the head of a ring, or None if it is in the way of another."""
        with self._change:
            self.wait_for_demand(envelope.source)
            return self._take_receive(envelope)

    def stash(self, envelope: Envelope, data: torch.Tensor) -> None:
        with self._change:
            # Its receive may have been posted while it was being copied.
            if receive := self._take_receive(envelope):
                self._deliver(receive, envelope, data)
            else:
                self._stash.append((envelope, data))

    def mismatch(self, tensor: torch.Tensor, envelope: Envelope) -> Mismatch | None:
        if (envelope.dtype_code, envelope.nbytes) == (DTYPE_CODES[tensor.dtype], tensor.nbytes):
            return None
        dtype = next((dtype for dtype, code in DTYPE_CODES.items() if code == envelope.dtype_code), "another dtype")
        return Mismatch(
            f"{self._layout.describe(envelope.source)} sent {envelope.nbytes} bytes of {dtype} with tag "
            f"{envelope.tag}, but the receive is for {tensor.nbytes} bytes of {tensor.dtype}"
        )

    def end(self, sources: list[int], error: Exception) -> None:
        with self._change:
            self._ended = dict.fromkeys(sources, error) | self._ended
            outcomes = [(receive, self._why_hopeless(receive)) for receive in self._waiting]
            self._waiting = [receive for receive, reason in outcomes if not reason]
            self._change.notify_all()
        for receive, reason in outcomes:
            if reason:
                receive.finish(reason)

    def stop(self) -> None:
        self._unstasher.stop()
        self._stash.clear()

    def _take_receive(self, envelope: Envelope) -> Transfer | None:
        for index, receive in enumerate(self._waiting):
            if receive.accepts(envelope):
                receive.peer = envelope.source
                return self._waiting.pop(index)
        return None

    def _why_hopeless(self, receive: Transfer) -> Exception | None:
        if receive.peer is not None:
            return self._ended.get(receive.peer)
        failures = [error for error in self._ended.values() if not isinstance(error, Closed)]
        if not failures and self._ended and len(self._ended) >= self._layout.size - 1:
            return Closed("every other rank has left the group")
        return failures[0] if failures else None

    def _deliver(self, receive: Transfer, envelope: Envelope, data: torch.Tensor) -> None:
        def copy() -> None:
            if mismatch := self.mismatch(receive.tensor, envelope):
                raise mismatch
            receive.wait_for_tensor()
            use_own_stream(receive.tensor.device)
            fill(receive.tensor, data)
            finish_own_stream(receive.tensor.device)

        self._unstasher.submit(lambda: receive.run(copy))
