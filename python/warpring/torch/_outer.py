"""Gloo or NCCL, between islands."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .. import Error
from ._errors import unsupported
from ._tensors import bytes_of, fill, is_dense

_OPS = {
    "sum": dist.ReduceOp.SUM, "product": dist.ReduceOp.PRODUCT, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX,
    "and": dist.ReduceOp.BAND, "or": dist.ReduceOp.BOR, "xor": dist.ReduceOp.BXOR,
}  # fmt: skip
# The engines take a bool for a byte, and a sum of bytes is not 0 or 1.
_OPS_ON_BOOLS = {"sum": "max", "or": "max", "product": "min", "and": "min"}


class OuterError(Error):
    """The engine failed, and does not say which rank is to blame."""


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


class Outer:
    """Calls block with Gloo, which gets CUDA tensors through the host. With NCCL they are on the current stream."""

    def __init__(self, store: c10d.Store, rank: int, size: int, timeout: float, use_nccl: bool) -> None:
        self._uses_nccl = use_nccl
        limit = timedelta(seconds=timeout)
        if use_nccl:
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = limit
            self._engine: Any = self._attempt(lambda: c10d.ProcessGroupNCCL(store, rank, size, options))
        else:
            # Gloo does not keep the Python half of a store alive.
            self._store = _PolledStore(store, timeout)
            self._engine = self._attempt(lambda: c10d.ProcessGroupGloo(self._store, rank, size, limit))

    def wait_until_all_are_connected(self, timeout: float) -> None:
        """Gloo's constructor can return before a peer's, which fails if this rank then leaves. NCCL connects later."""
        if not self._uses_nccl:
            self.barrier(timeout)

    def barrier(self, timeout: float) -> None:
        options = c10d.BarrierOptions()
        self._finish(lambda engine: engine.barrier(options), options, timeout)

    def check_reduction(self, value: torch.Tensor, op: str) -> None:
        if self._uses_nccl and op in ("and", "or", "xor"):
            raise unsupported(f"the bitwise {op}", "of CUDA tensors between machines, because NCCL has none")
        if op in ("and", "or", "xor") and value.is_floating_point():
            raise TypeError(f"the bitwise {op} needs integers, not {value.dtype}")

    def all_reduce(self, value: torch.Tensor, op: str, timeout: float) -> None:
        staged, options = self._staged(value), c10d.AllreduceOptions()
        # Neither engine reduces 16-bit integers.
        staged = staged.int() if value.dtype is torch.int16 else staged
        options.reduceOp = _OPS[_OPS_ON_BOOLS.get(op, op) if value.dtype is torch.bool else op]
        # The engines' min and max can lose a NaN.
        is_nan = staged.isnan().to(torch.uint8) if op in ("min", "max") and value.is_floating_point() else None
        self._finish(lambda engine: engine.allreduce([staged], options), options, timeout)
        if is_nan is not None:
            self.all_reduce(is_nan, "max", timeout)
            staged.data.masked_fill_(is_nan.bool(), torch.nan)
        if staged is not value:
            value.data.copy_(staged)

    def broadcast(self, value: torch.Tensor, root: int, is_root: bool, timeout: float) -> None:
        staged, options = self._staged(value), c10d.BroadcastOptions()
        options.rootRank = root
        self._finish(lambda engine: engine.broadcast([bytes_of(staged)], options), options, timeout)
        if staged is not value and not is_root:
            value.data.copy_(staged)

    def all_gather(self, output: torch.Tensor, input: torch.Tensor, timeout: float) -> None:
        staged, sent, options = self._staged(output), bytes_of(self._staged(input)), c10d.AllgatherOptions()
        self._finish(lambda engine: engine._allgather_base(bytes_of(staged), sent, options), options, timeout)
        if staged is not output:
            output.data.copy_(staged)

    def exchange(
        self,
        outputs: list[torch.Tensor | None],
        inputs: list[torch.Tensor | None],
        device: torch.device,
        timeout: float,
    ) -> None:
        coming, going = ([0 if part is None else part.nbytes for part in parts] for parts in (outputs, inputs))
        nothing = torch.empty(0, dtype=torch.uint8, device=device)
        sent = self._staged(torch.cat([nothing if part is None else bytes_of(part) for part in inputs]))
        received, options = sent.new_empty(sum(coming)), c10d.AllToAllOptions()
        self._finish(lambda engine: engine.alltoall_base(received, sent, coming, going, options), options, timeout)
        for output, data in zip(outputs, torch.split(received, coming), strict=True):
            if output is not None:
                fill(output, data)

    def send(self, data: torch.Tensor, rank: int, tag: int) -> Any:
        return self._open_engine().send([data], rank, tag)

    def recv(self, data: torch.Tensor, rank: int, tag: int) -> Any:
        return self._open_engine().recv([data], rank, tag)

    def close(self, has_failed: bool) -> None:
        """Gloo closes its sockets when it is dropped, which is how its peers learn of a failure."""
        engine, self._engine = self._engine, None
        if engine is not None and self._uses_nccl:
            engine.abort() if has_failed else engine.shutdown()

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_dense(tensor) and tensor.is_cuda == self._uses_nccl:
            return tensor
        device = tensor.device if self._uses_nccl else "cpu"
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())

    def _open_engine(self) -> Any:
        if self._engine is None:
            raise OuterError("the group is closed")
        return self._engine

    def _finish(self, start: Callable[[Any], Any], options: Any, timeout: float) -> None:
        options.timeout = timedelta(seconds=timeout)
        self._attempt(lambda: start(self._open_engine()).wait())

    def _attempt(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except RuntimeError as error:
            text = f"{'NCCL' if self._uses_nccl else 'Gloo'} failed: {error}"
        # Raised out here, so that it does not hold the engine's frames, and with them its sockets.
        raise OuterError(text)
