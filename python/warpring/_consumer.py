from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from ._end import End, Handles, Name, ordinal_of, spec_of, whole_number
from ._native import Closed, Error, Mismatch, Receiver
from ._values import kinds, message, tree
from ._values.leaf import DTYPES, TREE

if TYPE_CHECKING:
    from ._native import _Form


@dataclass(frozen=True, kw_only=True)
class Header:
    """What `peek` finds. Plain bytes and containers have no dtype and no shape."""

    nbytes: int
    tag: int | None
    dtype: str | None
    shape: tuple[int, ...] | None


class Consumer(End[Receiver]):
    """The receiving end of a ring. Iterating over it receives until the producer closes."""

    def __init__(self, native: Receiver) -> None:
        super().__init__(native)
        # A receive is a look and then a take, and no other thread may come between them.
        self._turn = threading.RLock()

    @classmethod
    def create(
        cls,
        name: Name,
        *,
        slots: int | None = None,
        slot_bytes: int | None = None,
        device: Any = "cpu",
        handles: Handles | None = None,
        allow_other_users: bool = False,
    ) -> Self:
        """Creates a ring on `device`, and takes its receiving end there. It does not wait for a producer."""
        spec = spec_of(slots, slot_bytes, device, handles, False, allow_other_users)
        return cls(Receiver.create(os.fspath(name), spec))

    @classmethod
    def open(cls, name: Name, timeout: float | None = None, *, device: Any = None) -> Self:
        """Waits for a producer to create `name`. The end runs where the ring is, unless `device` is given."""
        return cls(Receiver.open(os.fspath(name), None if device is None else ordinal_of(device), timeout))

    def recv(self, timeout: float | None = None, *, tag: int | None = None, newest: bool = False) -> Any:
        """The next message as a new value. It must have `tag`, if one is given. `newest` drops older ones."""
        timeout = self._take_turn(timeout)
        try:
            if newest:
                self._native.skip_to_newest(self._streams.current(), timeout)
            form = self._peek(tag, timeout)
            if form[0] != TREE:
                return self._finish(message.take_leaf, form, timeout)
            return self._finish(message.take_tree, form, timeout, self._manifest(form, timeout))
        finally:
            self._turn.release()

    def recv_into(self, target: Any, timeout: float | None = None, *, tag: int | None = None) -> None:
        """Overwrites `target`, which must match the message. One GPU array is filled on the current stream,
        with no wait on the CPU; a failure then comes from a later call or from `synchronize`."""
        timeout = self._take_turn(timeout)
        try:
            if repeated := self._last_call.arguments_for(target, tag):
                kinds.tensors().mark_overwritten(target)
                return self._native.recv(repeated[0], repeated[1], repeated[2], timeout)
            leaf = message.single_leaf(target, self._streams.gpu, True)
            if leaf is None:
                form = self._peek(tag, timeout)
                self._finish(message.fill_tree, form, timeout, self._manifest(form, timeout), target)
                return
            form = message.form_of(leaf, None if tag is None else whole_number("a tag", tag))
            if leaf.nbytes > self._room and not leaf.is_on_gpu:
                self._peek(tag, timeout)
                self._finish(message.fill_leaves, form, timeout, 0, [leaf])
            else:
                stream = self._streams.claim((leaf,))
                self._last_call.keep(target, leaf, form, stream)
                self._native.recv(form, [leaf.part], stream, timeout)
            kinds.deliver(leaf)
        finally:
            self._turn.release()

    @contextlib.contextmanager
    def borrow(self, timeout: float | None = None, *, tag: int | None = None) -> Iterator[Any]:
        """The next message in place, which must fit one slot. Read it only, and only inside the block."""
        if not self._sees_slots:
            yield self.recv(timeout, tag=tag)
            return
        timeout, gpu = self._take_turn(timeout), self._streams.gpu
        try:
            form = self._peek(tag, timeout)
            manifest = self._manifest(form, timeout)
            slot = self._native.borrow(form[3], self._streams.current(), None)
        finally:
            self._turn.release()
        try:
            places = zip(manifest.offsets(), manifest.entries, strict=True)
            yield tree.build(manifest.root, [kinds.view(slot, offset, *entry, gpu) for offset, entry in places])
        finally:
            self._native.release() if slot.is_on_gpu else slot.release()

    def peek(self, timeout: float | None = None) -> Header:
        """Waits for the next message and describes it without taking it."""
        kind, code, shape, nbytes, tag = self._peek(None, self._limit(timeout))
        dtype = None if kind == TREE else DTYPES[code]
        return Header(nbytes=nbytes, tag=tag, dtype=dtype, shape=None if shape is None else tuple(shape))

    def skip_to_newest(self) -> int:
        """Drops every waiting message but the newest, and says how many."""
        timeout = self._take_turn(None)
        try:
            return self._native.skip_to_newest(self._streams.current(), timeout)
        finally:
            self._turn.release()

    def close(self) -> None:
        """Leaves the ring. A receive that waits on another thread ends with `Closed`."""
        self._native.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except Closed:
            raise StopIteration from None

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            # Closing would cut queued receives short, and hide their failures.
            if kind is None and self._streams.gpu >= 0 and not self._native.is_closed():
                self.synchronize()
        finally:
            self.close()

    def _take_turn(self, timeout: float | None) -> float | None:
        timeout = self.timeout if timeout is None else timeout
        if not self._turn.acquire(False):
            self._native.refuse_forked()
            if not self._turn.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)):
                raise TimeoutError("timed out waiting for another thread's receive")
        return timeout

    def _finish(self, take: Callable[..., Any], form: _Form, timeout: float | None, *details: Any) -> Any:
        """Takes a message whose start has arrived. Where it cannot be put back, its rest gets some patience."""
        is_on_gpu = self._streams.gpu >= 0
        if not is_on_gpu and form[3] <= self._room:
            return take(self._native, form, *details, self._streams, timeout)
        try:
            value = take(self._native, form, *details, self._streams, None if timeout is None else max(timeout, 1.0))
            # The producer can still die inside a message of several slots.
            if is_on_gpu and form[3] > self.slot_bytes:
                self._native.synchronize(None)
        except TimeoutError as error:
            raise Error(f"the producer stopped inside a message, so this end is over: {error}") from error
        return value

    def _peek(self, tag: int | None, timeout: float | None) -> _Form:
        form = self._native.peek(self._streams.current(), timeout)
        if tag is not None and form[4] != whole_number("a tag", tag):
            found = "no tag" if form[4] is None else f"tag {form[4]}"
            raise Mismatch(f"ring `{self.name}`: expected tag {tag}, but the message has {found}")
        return form

    def _manifest(self, form: _Form, timeout: float | None) -> tree.Manifest:
        return message.read_manifest(self._native, form, self._streams.current(), self._room, timeout)
