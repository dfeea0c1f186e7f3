"""Memory that other processes can map, and the loans of what lies in it."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, NoReturn, Self

from . import _native
from ._end import dims_of, ordinal_of
from ._values.frameworks import parse_dtype
from ._waiting import poll


class MemoryPool:
    """Memory from which a producer can `share` a value with no copy on its side.

    A receiver maps whole regions of it, so it must be trusted with more than it was sent.
    """

    def __init__(self, device: Any = "cpu") -> None:
        self._gpu = ordinal_of(device)
        self._native = _native.Pool(self._gpu)
        self._pid = os.getpid()
        self._torch_pool: Any = None
        self._blocks: dict[int, list[contextlib.ExitStack]] = {}

    @property
    def device(self) -> str:
        return "cpu" if self._gpu < 0 else f"cuda:{self._gpu}"

    @property
    def reserved_bytes(self) -> int:
        """The memory that the pool holds, in use or not."""
        return self._native.reserved_bytes()

    def empty(self, shape: int | Iterable[int], dtype: Any) -> Any:
        """A new array with unspecified contents. `dtype` chooses the framework, as it does for `reserve`."""
        kind, name = parse_dtype(dtype, self._gpu)
        return self._native.empty(kind, name, dims_of(shape))

    def trim(self) -> None:
        """Gives back all the memory that holds no array."""
        self._native.settle_loans()
        if self._blocks:
            self._release_torch_pool()
        self._native.trim()

    def _release_torch_pool(self) -> None:
        """PyTorch keeps what it has freed for as long as its own pool is in use, and after that until it is asked."""
        torch, pool, self._torch_pool = sys.modules["torch"], self._torch_pool, None
        if pool is not None:
            # Its destructor would do this, but ends the process if any thread is allocating from another pool.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
            torch._C._cuda_releasePool(self._gpu, pool.id)
        torch.cuda.empty_cache()

    def __del__(self) -> None:
        if getattr(self, "_torch_pool", None) is not None and self._pid == os.getpid() and not sys.is_finalizing():
            self._release_torch_pool()

    def __enter__(self) -> Self:
        """Until the block ends, this thread's new CUDA tensors on the pool's device come from the pool."""
        if self._gpu < 0:
            raise TypeError("only PyTorch's CUDA tensors can be redirected; on the CPU, use `empty`")
        import torch

        from ._values import captures  # noqa: F401

        if self._torch_pool is None:
            with torch.cuda.device(self._gpu):
                self._torch_pool = torch.cuda.MemPool(_torch_allocator().allocator())
        with contextlib.ExitStack() as stack:
            self._native.enter()
            stack.callback(self._native.exit)
            stack.enter_context(torch.cuda.use_mem_pool(self._torch_pool, self._gpu))
            self._blocks.setdefault(threading.get_ident(), []).append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks[threading.get_ident()].pop().close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MemoryPool belongs to its process; `share` what lies in it")

    def __repr__(self) -> str:
        return f"<warpring.MemoryPool of {self.reserved_bytes} bytes on {self.device}>"


@functools.cache
def _torch_allocator() -> Any:
    """It must outlive every tensor that it has made."""
    import torch

    return torch.cuda.memory.CUDAPluggableAllocator(_native.__file__, "warpring_torch_alloc", "warpring_torch_free")


class Loan:
    """The time for which receivers may read a shared value. Dropping it does not end that."""

    def __init__(self, native: _native.Loan, timeout: float | None) -> None:
        self._native, self._timeout = native, timeout

    def wait(self, timeout: float | None = None) -> None:
        """Waits until every receiver is done, after which the value may be written again. So it may after `PeerDied`
        or `Closed`, which say that a receiver went away without it."""
        self._native.wait(self._timeout if timeout is None else timeout)

    async def wait_async(self, timeout: float | None = None) -> None:
        """As `wait`, under asyncio."""
        limit = self._timeout if timeout is None else timeout
        await poll(self._native.has_ended, limit)
        self._native.conclude(limit)
