"""Tensors between ranks of different islands, through Gloo and host memory.

Gloo aborts the process on a receive that is too short. So a description goes first, under the user's tag, and names
the tag under which the payload follows, a chunk at a time.
"""

import contextlib
import itertools
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch

from .. import Error, Mismatch, _native
from ._gloo import COLLECTIVE_TAG
from ._hierarchy import Hierarchy
from ._tensors import DTYPE_NAMES, bytes_of, fill, is_dense, rounds_of
from ._work import ThreadWork
from ._worker import finish_own_stream, use_own_stream

_DTYPE_CODES = {dtype: zlib.crc32(name.encode()) >> 8 for dtype, name in DTYPE_NAMES.items()}
_sends = itertools.count()


class _Line:
    """The receives from one rank with one tag, which meet their messages in turn."""

    def __init__(self) -> None:
        self.waiting: deque[object] = deque()
        # That of a message which a receive has found not to fit, and which is still to come.
        self.description: list[int] | None = None


class Lines:
    def __init__(self) -> None:
        self._lines: dict[tuple[int, int], _Line] = {}
        self._moved = threading.Condition()

    def join(self, key: tuple[int, int], receive: object) -> None:
        with self._moved:
            self._lines.setdefault(key, _Line()).waiting.append(receive)

    @contextlib.contextmanager
    def turn(self, key: tuple[int, int], receive: object) -> Iterator[_Line]:
        with self._moved:
            line = self._lines[key]
            self._moved.wait_for(lambda: line.waiting[0] is receive)
        try:
            yield line
        finally:
            with self._moved:
                line.waiting.popleft()
                if not (line.waiting or line.description):
                    del self._lines[key]
                self._moved.notify_all()


class RemoteTransfer(ThreadWork):
    """Gloo says that it has moved the bytes only to a thread that waits, so each transfer has one."""

    def __init__(
        self, engine: Hierarchy, tensor: torch.Tensor, peer: int, who: str, logged: _native.RemoteCall
    ) -> None:
        super().__init__([tensor])
        assert engine.descriptions
        self._engine, self._descriptions, self._payloads = engine, engine.descriptions, engine.payloads
        # The caller may give its tensor other memory meanwhile.
        self._tensor, self._peer, self._who = tensor.data, peer, who
        self._logged = logged

    def wait(self, timeout: timedelta | None = None) -> bool:
        with self._logged:
            return super().wait(timeout)

    def send(self, tag: int) -> None:
        data, payload_tag = bytes_of(self._tensor), COLLECTIVE_TAG + 1 + next(_sends) % (1 << 30)
        chunks = (chunk.cpu() for (chunk,) in rounds_of([data], 1))
        # In the caller's thread and stream, so that a failed collective raises before a spoiled value leaves.
        first = next(chunks)
        description = torch.tensor([payload_tag, _DTYPE_CODES[self._tensor.dtype], len(data)], device="cpu")
        pending = [
            self._in_gloo(lambda: self._descriptions.send(description, self._peer, tag)),
            self._in_gloo(lambda: self._payloads.send(first, self._peer, payload_tag)),
        ]

        def send() -> None:
            while pending:
                self._in_gloo(pending.pop(0).wait)
            use_own_stream(data.device)
            for chunk in chunks:
                self._move(self._payloads.send, chunk, payload_tag)

        self._finish_aside(send)

    def recv(self, tag: int, lines: Lines) -> None:
        tensor, key = self._tensor, (self._peer, tag)
        ready = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        lines.join(key, self)

        def receive() -> None:
            with lines.turn(key, self) as line:
                if line.description is None:
                    self._move(self._descriptions.recv, found := torch.empty(3, dtype=torch.int64, device="cpu"), tag)
                    line.description = found.tolist()
                payload_tag, dtype_code, nbytes = line.description
                if mismatch := self._mismatch(tag, dtype_code, nbytes):
                    raise mismatch
                line.description = None
            use_own_stream(tensor.device)
            data = bytes_of(tensor) if is_dense(tensor) else torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            for (chunk,) in rounds_of([data], 1):
                on_host = torch.empty_like(chunk, device="cpu") if chunk.is_cuda else chunk
                self._move(self._payloads.recv, on_host, payload_tag)
                if ready and chunk.is_cuda:
                    ready.synchronize()
                    fill(chunk, on_host)
            if not is_dense(tensor):
                if ready:
                    ready.synchronize()
                fill(tensor, data)
            finish_own_stream(tensor.device)

        self._finish_aside(receive)

    def has_finished_by(self, deadline: float) -> bool:
        return self._done.wait(max(deadline - time.monotonic(), 0))

    def _source_rank(self) -> int:
        return self._peer

    source_rank = _source_rank

    def _mismatch(self, tag: int, dtype_code: int, nbytes: int) -> Mismatch | None:
        tensor = self._tensor
        if (dtype_code, nbytes) == (_DTYPE_CODES[tensor.dtype], tensor.nbytes):
            return None
        dtype = next((dtype for dtype, code in _DTYPE_CODES.items() if code == dtype_code), "another dtype")
        return Mismatch(
            f"{self._who} sent {nbytes} bytes of {dtype} with tag {tag}, "
            f"but the receive is for {tensor.nbytes} bytes of {tensor.dtype}"
        )

    def _move(self, post: Callable[[torch.Tensor, int, int], Any], chunk: torch.Tensor, tag: int) -> None:
        self._in_gloo(lambda: post(chunk, self._peer, tag).wait())

    def _finish_aside(self, action: Callable[[], object]) -> None:
        def run() -> None:
            self.run(action)
            self._logged.finish()

        threading.Thread(target=run, name="warpring remote", daemon=True).start()

    def _in_gloo(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except RuntimeError as error:
            kind = TimeoutError if "Timed out" in str(error) else Error
            failure = kind(f"a transfer with {self._who} failed in Gloo: {error}")
        # That rank may only have given up because of another.
        cause = self._engine.await_report() or failure
        # As inside an island, a transfer that outlasts the group's timeout ends the group.
        raise self._engine.fail(cause) if isinstance(failure, TimeoutError) else cause
