"""Ends that the user's own kernels drive. docs/python-kernels.md is the manual."""

import pathlib
from typing import Any, NoReturn, Self

from ._end import ordinal_of
from ._exit import end_at_exit, end_unasked
from ._native import KernelEnd, Receiver, Sender, Slot, whole_number


def get_include() -> str:
    """The folder that holds `warpring.cuh`, for a compiler's `-I`."""
    return str(pathlib.Path(__file__).with_name("include"))


class _KernelEnd:
    timeout: float | None
    """Seconds for each of a kernel's waits, in configs taken from now on. None is 10 minutes."""

    def __init__(self, end: Sender | Receiver, device: Any, timeout: float | None) -> None:
        if not isinstance(end, (Sender, Receiver)):
            raise TypeError("use an end's `for_kernels`")
        self._info = end.info
        self._gpu = (
            self._info.gpu
            if device is None and self._info.gpu >= 0
            else ordinal_of("cuda" if device is None else device)
        )
        if self._gpu < 0:
            raise ValueError("kernels run on a GPU, not on 'cpu'")
        self._native: KernelEnd = end.for_kernels(self._gpu)
        self.timeout = timeout
        _open.add(self)
        end_at_exit(_KernelEnd, _end_open_ends)

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def slots(self) -> int:
        return self._info.slots

    @property
    def slot_bytes(self) -> int:
        return self._info.slot_bytes

    @property
    def device(self) -> str:
        return f"cuda:{self._gpu}"

    @property
    def config(self) -> Any:
        """The argument for a kernel's `warpring::RingConfig` parameter: a NumPy array of one element."""
        import numpy

        return numpy.frombuffer(memoryview(self._config_bytes()), [("words", "u8", 10)])

    def _config_bytes(self) -> Slot:
        return self._native.config(self.timeout)

    def check(self) -> None:
        """Raises the first failure of a kernel so far. It does not wait for the GPU."""
        self._native.check()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for all that this process has queued on the GPU, on any stream, and then does as `check`."""
        self._native.synchronize(timeout)

    def __enter__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} belongs to its process; pass the ring's name")

    def __repr__(self) -> str:
        return f"<warpring.{type(self).__name__} on {self.device} of {self._info.description}>"


class KernelProducer(_KernelEnd):
    """The sending end of a ring, from `Producer.for_kernels`. It lives until it is closed or the program ends."""

    @property
    def consumers(self) -> int:
        """How many consumers will see the next message."""
        return self._native.consumers()

    def wait_for_consumers(self, count: int = 1, timeout: float | None = None) -> None:
        self._native.wait_for_consumers(whole_number("count", count), self.timeout if timeout is None else timeout)

    def close(self, timeout: float | None = None) -> None:
        """Does as `synchronize`, and then as `Producer.close`."""
        _open.discard(self)
        self._native.close(timeout)

    def abort(self) -> None:
        """Ends the ring as a failure. The waits of its kernels fail."""
        _open.discard(self)
        self._native.abort()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None or kind is GeneratorExit else self.abort()


class KernelConsumer(_KernelEnd):
    """The receiving end of a ring, from `Consumer.for_kernels`. It lives until it is closed or the program ends."""

    def close(self) -> None:
        """Leaves the ring. The waits of its kernels fail."""
        _open.discard(self)
        self._native.close(None)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self in _open:
                self.synchronize()
        finally:
            self.close()


# Nothing says when a kernel that has an end's config is done, so the garbage collector must not end it.
_open: set[_KernelEnd] = set()


def _end_open_ends(has_failed: bool | None) -> None:
    # Producers first: a kernel that passes messages on must not be cut short, and its ring then closed in good order.
    for end in [end for end in _open if isinstance(end, KernelProducer)]:
        end_unasked(end._native, True, has_failed)
    for consumer in [end for end in _open if isinstance(end, KernelConsumer)]:
        consumer.close()
