"""Sends and receives. The calls only queue them."""

import functools
import time
from collections.abc import Callable

import torch

from .. import Closed, PeerDied
from .._values.tensors import has_plain_memory
from ._collectives import CpuCollectives
from ._errors import FINAL, unsupported
from ._hierarchy import Hierarchy
from ._layout import Layout
from ._link import Inbound, Outbound
from ._postbox import DTYPE_CODES, Envelope, Postbox, Transfer
from ._remote import RemoteTransfer
from ._tensors import bytes_of
from ._work import Work


class PointToPoint:
    def __init__(self, cpu: CpuCollectives, layout: Layout, timeout: float, abort_group: Callable[[], None]) -> None:
        self.timeout = timeout
        self._cpu, self._layout, self._abort_group = cpu, layout, abort_group
        self._postbox = Postbox(layout)
        self._outbound: dict[int, Outbound] = {}
        self._inbound: dict[int, Inbound] = {}
        self._failure: Exception | None = None
        self._deaths: dict[int, Exception] = {}
        self._channels = {peer: cpu.group.channel(at) for at, peer in enumerate(layout.island) if peer != layout.rank}
        for peer, channel in self._channels.items():
            explain = functools.partial(self._explain, peer)
            self._outbound[peer] = Outbound(channel, f"{layout.name}-{layout.rank}-to-{peer}", explain)
            self._inbound[peer] = Inbound(
                channel, f"{layout.name}-{peer}-to-{layout.rank}", peer, self._postbox, explain
            )

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        self._check("send", tensor, peer, tag)
        if peer == self._layout.rank:
            envelope = Envelope(peer, tag, DTYPE_CODES[tensor.dtype], tensor.nbytes)
            self._postbox.stash(envelope, bytes_of(tensor).to("cpu", copy=True))
            return Work([tensor])
        if peer not in self._outbound:
            return self._remote(tensor, peer, tag, True)
        send = Transfer(tensor, peer, tag, self._watch)
        self._outbound[peer].send(send)
        return send

    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Work:
        self._check("recv", tensor, peer, tag)
        if peer is None and len(self._layout.islands) > 1:
            raise unsupported("recv from any source", "across machines, or among more than 8 ranks")
        if peer is not None and peer not in self._layout.island:
            return self._remote(tensor, peer, tag, False)
        gpu = tensor.device if tensor.is_cuda else None
        if gpu is None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            gpu = torch.device("cuda", torch.cuda.current_device())
        for source, inbound in self._inbound.items():
            if peer in (None, source):
                inbound.expect(gpu)
        receive = Transfer(tensor, peer, tag, self._watch)
        self._postbox.post(receive)
        return receive

    def close(self, timeout: float, has_failed: bool) -> None:
        """Gives queued sends `timeout` to finish."""
        deadline = time.monotonic() + timeout
        # Receiving ends first, or two ranks whose sends nobody wants would wait for each other.
        self._postbox.end(self._layout.island, self._failure or Closed("the group is closed"))
        for inbound in self._inbound.values():
            inbound.close()
        for outbound in self._outbound.values():
            is_drained = outbound.worker.drain(max(deadline - time.monotonic(), 0))
            outbound.close(has_failed or not is_drained)
            outbound.worker.stop()
        self._postbox.stop()

    def _check(self, call: str, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        if self._failure:
            raise self._failure
        if not has_plain_memory(tensor):
            raise unsupported(call, f"of a {type(tensor).__name__} on {tensor.device} with layout {tensor.layout}")
        if peer is not None and not 0 <= peer < self._layout.size:
            raise ValueError(f"{call}: there is no rank {peer} in a group of {self._layout.size}")
        if not -(1 << 31) <= tag < 1 << 31:
            raise ValueError(f"{call}: a tag must fit 32 bits, and {tag} does not")
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise unsupported(call, "in a CUDA graph")

    def _remote(self, tensor: torch.Tensor, peer: int, tag: int, is_send: bool) -> Work:
        engine = self._cpu.engine
        assert isinstance(engine, Hierarchy) and engine.payloads
        transfer = RemoteTransfer(engine.everyone, engine.payloads, tensor, peer, self._layout.describe(peer))
        transfer.send(tag) if is_send else transfer.recv(tag, functools.partial(self._postbox.mismatch, tensor))
        return transfer

    def _watch(self, transfer: Transfer, waited: float) -> None:
        """The peer may itself be waiting for a rank that has died."""
        failure = self._failure or self._find_death()
        if not failure and waited >= self.timeout:
            peer = "any rank" if transfer.peer is None else self._layout.describe(transfer.peer)
            failure = TimeoutError(f"timed out after {self.timeout} s waiting for {peer} with tag {transfer.tag}")
        if failure and not transfer.is_completed():
            self._failure = failure
            # This ends the transfer, so nothing touches its tensor once the wait has raised.
            self._abort_group()
            raise failure

    def _find_death(self) -> Exception | None:
        """Prefers a rank that died to one that gave up, most likely because of it."""
        for peer, channel in self._channels.items():
            # Unread messages can hide a death from either end.
            for look in (channel.consumer.peek, channel.producer.flush):
                try:
                    look(0)
                except PeerDied as error:
                    self._deaths.setdefault(peer, self._naming(peer, error))
                except FINAL:
                    # It is slow, or has left in good order, or its thread is waiting and will find out.
                    pass
        deaths = list(self._deaths.values())
        return next((death for death in deaths if str(death).endswith("died")), deaths[0] if deaths else None)

    def _explain(self, peer: int, error: Exception) -> Exception:
        if self._failure:
            return self._failure
        if isinstance(error, PeerDied):
            self._deaths.setdefault(peer, self._naming(peer, error))
            return self._find_death() or error
        return self._naming(peer, error) if isinstance(error, FINAL) else error

    def _naming(self, peer: int, error: Exception) -> Exception:
        return type(error)(f"{self._layout.describe(peer)}: {error}")
