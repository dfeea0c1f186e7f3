"""Tensors between two ranks of an island, driven by a thread for each direction.

A pending wait on a GPU stalls first launches and other streams in its process. So a CUDA tensor goes in pieces that
fit a GPU ring, and every wait is on the CPU: the sender queues a piece once there is room for it, and tells the
receiver through the channel once it is in the ring.
"""

import contextlib
import enum
import math
import threading
from collections.abc import Callable

import torch

from .. import Channel, Closed, Consumer, Error, Producer
from ._collectives import log
from ._errors import FINAL
from ._postbox import DTYPE_CODES, Envelope, Postbox, Transfer
from ._tensors import bytes_of, fill, is_dense
from ._worker import Worker, finish_own_stream, join, use_own_stream

# Half of a GPU ring, so that one piece can be written while another is read.
_PIECE_BYTES = 16 << 20
_SLOT_BYTES = 16 << 10
# An offered ring exists already, so this runs out only if its creator has died since.
_SECONDS_TO_OPEN = 10.0


class _Kind(enum.IntEnum):
    """What a message on the channel is. Its tag has this in the top byte, then a dtype's code and the user's tag."""

    WHOLE = 0
    # The length of a CUDA tensor. A message follows for each piece: the piece, or nothing if it is in the GPU ring.
    PIECES = 1
    # There is a GPU ring. The receiver says whether it has opened it, and only then takes this message.
    OFFER = 2


# Turns the error of a ring into that of the group.
Explain = Callable[[Exception], Exception]


class Outbound:
    def __init__(self, channel: Channel, ring_name: str, explain: Explain) -> None:
        self.worker = Worker("send")
        self._channel, self._ring_name, self._explain = channel.producer, ring_name, explain
        self._has_offered = False
        self._ring: Producer | None = None
        # Since the ring was last seen empty. It can only make the ring look fuller than it is.
        self._slots_used = 0
        self._failure: Exception | None = None

    def send(self, send: Transfer) -> None:
        self.worker.submit(lambda: send.run(lambda: self._send(send)))

    def close(self, has_failed: bool) -> None:
        """A send is complete only in a ring that the peer has open, so closing loses none."""
        for producer in filter(None, (self._channel, self._ring)):
            with contextlib.suppress(*FINAL):
                producer.abort() if has_failed else producer.close()

    def _send(self, send: Transfer) -> None:
        if self._failure:
            raise self._failure
        label = DTYPE_CODES[send.tensor.dtype] << 32 | send.tag & 0xFFFFFFFF
        send.wait_for_tensor()
        use_own_stream(send.tensor.device)
        data = bytes_of(send.tensor)
        try:
            if data.is_cuda:
                self._send_pieces(data, label)
            else:
                self._channel.send(data, _Kind.WHOLE << 56 | label)
        except Exception as error:
            self._failure = self._explain(error)
            # The peer may be waiting for the rest.
            self.close(has_failed=True)
            raise self._failure from None

    def _send_pieces(self, data: torch.Tensor, label: int) -> None:
        if not self._has_offered:
            self._offer_ring(data.device)
        self._channel.send(len(data).to_bytes(8), _Kind.PIECES << 56 | label)
        for piece in _pieces_of(data):
            if ring := self._ring:
                slots = math.ceil(len(piece) / ring.slot_bytes)
                if self._slots_used + slots > ring.slots:
                    ring.flush()
                    self._slots_used = 0
                self._slots_used += slots
                ring.send(piece)
                ring.synchronize()
            self._channel.send(b"" if ring else piece)

    def _offer_ring(self, device: torch.device) -> None:
        self._has_offered = True
        slots = 2 * _PIECE_BYTES // _SLOT_BYTES
        self._ring = Producer.create(self._ring_name, slots=slots, slot_bytes=_SLOT_BYTES, device=device)
        with Consumer.create(f"{self._ring_name}-answer", slots=1, slot_bytes=4096) as answer:
            self._channel.send(b"", _Kind.OFFER << 56)
            # Unlike a wait for the answer, this ends if the peer dies.
            self._channel.flush()
            if answer.recv() != b"yes":
                self._ring.abort()
                self._ring = None


class Inbound:
    def __init__(self, channel: Channel, ring_name: str, source: int, postbox: Postbox, explain: Explain) -> None:
        self._channel, self._ring_name, self._explain = channel.consumer, ring_name, explain
        self._source, self._postbox = source, postbox
        self._ring: Consumer | None = None
        self._gpu: torch.device | None = None
        self._starting = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="warpring receive", daemon=True)

    def expect(self, gpu: torch.device | None) -> None:
        """Comes before each receive is posted. `gpu` is this rank's, if it is known to have one."""
        self._gpu = gpu or self._gpu
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()

    def close(self) -> None:
        for consumer in filter(None, (self._channel, self._ring)):
            consumer.close()
        join(self._thread)

    def _serve(self) -> None:
        try:
            while True:
                self._postbox.wait_for_demand(self._source)
                self._take_message()
        except Exception as error:
            self._postbox.end([self._source], self._explain(error))
            if not isinstance(error, Closed):
                self.close()

    def _take_message(self) -> None:
        header = self._channel.peek()
        label, nbytes = header.tag or 0, header.nbytes
        kind = _Kind(label >> 56)
        if kind is _Kind.OFFER:
            return self._answer_offer()
        if kind is _Kind.PIECES:
            nbytes = int.from_bytes(self._channel.recv())
        tag = int.from_bytes((label & 0xFFFFFFFF).to_bytes(4), signed=True)
        envelope = Envelope(self._source, tag, label >> 32 & 0xFFFFFF, nbytes)
        receive = self._postbox.claim(envelope)
        if receive is None:
            return self._postbox.stash(envelope, self._read_to_host(kind, nbytes))
        if mismatch := self._postbox.mismatch(receive.tensor, envelope):
            receive.finish(mismatch)
            self._read_to_host(kind, nbytes)
            return
        try:
            self._read_into(kind, receive)
        except Exception as error:
            receive.finish(self._explain(error))
            raise
        receive.finish()

    def _read_to_host(self, kind: _Kind, nbytes: int) -> torch.Tensor:
        data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self._read(kind, data)
        return data

    def _read_into(self, kind: _Kind, receive: Transfer) -> None:
        target = receive.tensor
        receive.wait_for_tensor()
        use_own_stream(target.device)
        if is_dense(target):
            self._read(kind, bytes_of(target))
        else:
            data = torch.empty(target.nbytes, dtype=torch.uint8, device=target.device)
            self._read(kind, data)
            fill(target, data)
        finish_own_stream(target.device)

    def _read(self, kind: _Kind, data: torch.Tensor) -> None:
        if kind is _Kind.WHOLE:
            return self._channel.recv_into(data)
        for piece in _pieces_of(data):
            if self._ring:
                self._channel.recv()
                self._ring.recv_into(piece)
                self._ring.synchronize()
            else:
                self._channel.recv_into(piece)

    def _answer_offer(self) -> None:
        self._postbox.wait_for_demand(self._source)
        with Producer.open(f"{self._ring_name}-answer", _SECONDS_TO_OPEN) as answer:
            try:
                if self._gpu is None:
                    raise Error("this rank has not used a GPU")
                use_own_stream(self._gpu)
                self._ring = Consumer.open(self._ring_name, _SECONDS_TO_OPEN, device=self._gpu)
            except (Error, OSError) as error:
                log.warning("CUDA tensors from rank %d will come through host memory: %s", self._source, error)
            answer.send(b"yes" if self._ring else b"no")
        self._channel.recv()


def _pieces_of(data: torch.Tensor) -> list[torch.Tensor]:
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
