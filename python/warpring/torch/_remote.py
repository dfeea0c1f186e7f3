"""Tensors between ranks of different islands, through Gloo and host memory.

Gloo aborts the process on a receive that is too short. So a description goes first, under the user's tag, and names
the tag under which the payload follows.
"""

import itertools
import threading
import zlib
from collections.abc import Callable
from typing import Any

import torch

from .. import Error, Mismatch
from ._hierarchy import Hierarchy
from ._tensors import DTYPE_NAMES, bytes_of, fill, is_dense
from ._work import ThreadWork
from ._worker import finish_own_stream, use_own_stream

_DTYPE_CODES = {dtype: zlib.crc32(name.encode()) >> 8 for dtype, name in DTYPE_NAMES.items()}
_payload_tags = itertools.count()


class RemoteTransfer(ThreadWork):
    """Gloo says that it has moved the bytes only to a thread that waits, so each transfer has one."""

    def __init__(self, engine: Hierarchy, tensor: torch.Tensor, peer: int, who: str) -> None:
        super().__init__([tensor])
        assert engine.payloads
        self._engine, self._descriptions, self._payloads = engine, engine.everyone, engine.payloads
        self._tensor, self._peer, self._who = tensor, peer, who

    def send(self, tag: int) -> None:
        data, payload_tag = bytes_of(self._tensor).cpu(), next(_payload_tags) % (1 << 31)
        description = torch.tensor([payload_tag, _DTYPE_CODES[self._tensor.dtype], len(data)], device="cpu")
        pending = [
            self._in_gloo(lambda: self._descriptions.send(description, self._peer, tag)),
            self._in_gloo(lambda: self._payloads.send(data, self._peer, payload_tag)),
        ]
        self._finish_aside(lambda: [self._in_gloo(pending.pop(0).wait) for _ in range(2)])

    def recv(self, tag: int) -> None:
        tensor, description = self._tensor, torch.empty(3, dtype=torch.int64, device="cpu")
        pending = [self._in_gloo(lambda: self._descriptions.recv(description, self._peer, tag))]
        ready = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

        def receive() -> None:
            self._in_gloo(pending.pop().wait)
            payload_tag, dtype_code, nbytes = description.tolist()
            mismatch = self._mismatch(tag, dtype_code, nbytes)
            is_direct = not mismatch and tensor.is_cpu and is_dense(tensor)
            data = bytes_of(tensor) if is_direct else torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            self._in_gloo(lambda: self._payloads.recv(data, self._peer, payload_tag).wait())
            if mismatch:
                raise mismatch
            if ready:
                ready.synchronize()
            if not is_direct:
                use_own_stream(tensor.device)
                fill(tensor, data)
                finish_own_stream(tensor.device)

        self._finish_aside(receive)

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

    def _finish_aside(self, action: Callable[[], object]) -> None:
        threading.Thread(target=self.run, args=(action,), name="warpring remote", daemon=True).start()

    def _in_gloo(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except RuntimeError as error:
            kind = TimeoutError if "Timed out" in str(error) else Error
            failure = kind(f"a transfer with {self._who} failed in Gloo: {error}")
        # That rank may only have given up because of another.
        raise self._engine.await_report() or failure
