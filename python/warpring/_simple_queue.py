"""A context's `SimpleQueue`, on which process pools are built.

Pools poll its pipe, and rely on a full one to hold them back. So it keeps the standard one's pipe and locks. An item
with arrays goes through a `Queue`, and the pipe gets a ticket for it.
"""

import os
from multiprocessing import queues
from multiprocessing.connection import Connection
from typing import Any

from ._queue import Queue
from ._values.pickling import Sharing

# No pickle starts so. With its padding, a ticket fills the pipe about as one of PyTorch's tensors does.
_TICKET_START = bytes(256)


class _PipeEnd:
    """A `Connection` whose objects may go beside it. Its callers take turns, as they must with any."""

    def __init__(self, pipe: Connection, beside: Queue[Any]) -> None:
        self.pipe, self.beside = pipe, beside

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pipe, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PipeEnd, (self.pipe, self.beside)

    def send(self, item: Any) -> None:
        self.send_packed(self.pack(item))

    def recv(self) -> Any:
        return self.unpack(self.recv_packed())

    def pack(self, item: Any) -> Any:
        return self.beside._connect().pack(item, Sharing.ALL_BY_TORCH)

    def unpack(self, packed: Any) -> Any:
        return self.beside._connect().unpack(packed)

    def send_packed(self, packed: Any) -> None:
        if type(packed) is not bytes:
            ticket = _TICKET_START + os.urandom(16)
            self.beside._connect().put_packed([ticket, packed])
            packed = ticket
        self.pipe.send_bytes(packed)

    def recv_packed(self) -> Any:
        text = self.pipe.recv_bytes()
        if not text.startswith(_TICKET_START):
            return text
        while True:
            # An interrupted call may have left an earlier item behind.
            ticket, packed = self.beside._connect().get_packed()
            if ticket == text:
                return packed


class SimpleQueue(queues.SimpleQueue[Any]):
    _reader: Any
    _writer: Any
    _rlock: Any
    _wlock: Any

    def __init__(self, *, ctx: Any) -> None:
        super().__init__(ctx=ctx)
        beside = Queue[Any]()
        self._reader, self._writer = _PipeEnd(self._reader, beside), _PipeEnd(self._writer, beside)

    def put(self, obj: Any) -> None:
        packed = self._writer.pack(obj)
        with self._wlock:
            self._writer.send_packed(packed)

    def get(self) -> Any:
        with self._rlock:
            packed = self._reader.recv_packed()
        return self._reader.unpack(packed)

    def close(self) -> None:
        super().close()
        self._reader.beside.close()
