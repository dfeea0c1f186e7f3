"""Gloo's connections between all the ranks of a group. They only move bytes."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from ._errors import OuterError, in_engine
from ._tensors import rounds_of

# Another rank, and the bytes that go to it or come from it.
Message = tuple[int, torch.Tensor]
# The payloads of transfers have the other tags.
COLLECTIVE_TAG = 0


class _PolledStore(c10d.Store):
    """A TCP store serves one call at a time, so Gloo's wait for a dead rank's key would hide the report of it."""

    def __init__(self, store: c10d.Store, timeout: float) -> None:
        super().__init__()
        self._store, self._timeout = store, timeout

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        started = time.monotonic()
        while not self._store.check(keys):
            if (waited := time.monotonic() - started) > self._timeout:
                raise RuntimeError(f"Timed out waiting for {keys} in the store")
            time.sleep(min(waited / 8, 0.1))


class Gloo:
    def __init__(self, store: c10d.Store, rank: int, size: int, timeout: float) -> None:
        # Gloo does not keep the Python half of a store alive.
        self._store, self._size, limit = _PolledStore(store, timeout), size, timedelta(seconds=timeout)
        self._engine: Any = in_engine("Gloo", lambda: c10d.ProcessGroupGloo(self._store, rank, size, limit))

    def barrier(self, timeout: float) -> None:
        options = c10d.BarrierOptions()
        options.timeout = timedelta(seconds=timeout)
        in_engine("Gloo", lambda: self._open_engine().barrier(options).wait())

    def move(self, going: Sequence[Message], coming: Sequence[Message], timeout: float) -> None:
        """Waits until all have moved. They go in pieces, since a CUDA tensor needs a copy on the host."""
        peers = [peer for peer, _ in (*going, *coming)]
        for pieces in rounds_of([data for _, data in (*going, *coming)], self._size):
            messages = [*zip(peers, pieces, strict=True)]
            self._move_pieces(messages[: len(going)], messages[len(going) :], timedelta(seconds=timeout))

    def send(self, data: torch.Tensor, rank: int, tag: int) -> Any:
        return self._open_engine().send([data], rank, tag)

    def recv(self, data: torch.Tensor, rank: int, tag: int) -> Any:
        return self._open_engine().recv([data], rank, tag)

    def close(self) -> None:
        """Gloo closes its sockets when it is dropped, which is how its peers learn of a failure."""
        self._engine = None

    def _move_pieces(self, going: list[Message], coming: list[Message], limit: timedelta) -> None:
        # Outside `in_engine`, since a failed call on the GPU raises here and names the rank.
        sent = [(peer, data.cpu()) for peer, data in going if len(data)]
        received = [
            (peer, data, data.new_empty(len(data), device="cpu") if data.is_cuda else data)
            for peer, data in coming
            if len(data)
        ]

        def run() -> None:
            works = [self.recv(on_host, peer, COLLECTIVE_TAG) for peer, _, on_host in received]
            works += [self.send(on_host, peer, COLLECTIVE_TAG) for peer, on_host in sent]
            for work in works:
                work.wait(limit)

        in_engine("Gloo", run)
        for _, data, on_host in received:
            if data.is_cuda:
                data.copy_(on_host)

    def _open_engine(self) -> Any:
        if self._engine is None:
            raise OuterError("the group is closed")
        return self._engine
