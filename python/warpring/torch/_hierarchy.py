"""A `Group`'s collectives over several islands: warpring inside each, and an outer engine between them."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch._C._distributed_c10d import PrefixStore

from .. import Group, Mismatch
from .._group import Op
from ._errors import FINAL, from_report, report_of
from ._layout import Layout
from ._outer import Outer, OuterError
from ._tensors import bytes_of, fill
from ._watch import aside, check_watch

Tensor = torch.Tensor
# How long a rank that has only the outer engine's word waits for one that knows who failed.
_PATIENCE_FOR_A_REPORT = 0.3
# Room for the longest description of a call.
_CALL_BYTES = 96


class Hierarchy:
    def __init__(self, inner: Group, layout: Layout, timeout: float, use_nccl: bool) -> None:
        self._inner, self._layout, self._device = inner, layout, torch.device(inner.device)
        self._store = PrefixStore(self._device.type, layout.store)
        self._uses_nccl = use_nccl
        self._failure: Exception | None = None
        self._last_on_gpu: torch.cuda.Event | None = None
        self._engines: list[Outer] = []
        try:
            self.everyone = self._connect("everyone", layout.rank, layout.size, timeout)
            # A transfer's payload goes apart from its description, whose tag is the user's.
            is_on_cpu = inner.device == "cpu"
            self.payloads = self._connect("payloads", layout.rank, layout.size, timeout) if is_on_cpu else None
            place = layout.islands.index(layout.island)
            self._leaders = self._connect("leaders", place, len(layout.islands), timeout) if inner.rank == 0 else None
            aside(lambda: self.everyone.wait_until_all_are_connected(timeout))
        except OuterError as error:
            raise self._fail(error) from None
        except BaseException:
            self.abort()
            raise

    def barrier(self, timeout: float) -> None:
        with self._step("barrier", timeout):
            # Comparing calls has waited for every rank. Only the CPU's group, which always compares, is asked for this.
            pass

    def barrier_apart(self, meet_inside: Callable[[], None], timeout: float) -> None:
        """Other threads may run collectives meanwhile, since none of them uses the engine for payloads."""
        if self._failure:
            raise self._failure
        assert self.payloads
        try:
            meet_inside()
            self.payloads.barrier(timeout)
        except FINAL as error:
            raise self._fail(error) from None

    def broadcast(self, value: Tensor, root: int, *, timeout: float) -> None:
        island = self._layout.island
        source = next(place for place, ranks in enumerate(self._layout.islands) if root in ranks)
        with self._step(f"broadcast of {_describe(value)} from global rank {self._layout.global_ranks[root]}", timeout):
            if root in island:
                self._inner.broadcast(value, island.index(root), timeout=timeout)
            if self._leaders:
                self._hold_back_failures(timeout)
                self._leaders.broadcast(value, source, root in island, timeout)
            if root not in island:
                self._inner.broadcast(value, 0, timeout=timeout)

    def all_reduce(
        self, value: Tensor, op: Op, *, scale: float | None, timeout: float, call: str = "all_reduce"
    ) -> None:
        self.everyone.check_reduction(value, op)
        size = self._layout.size
        with self._step(f"{call} ({op}) of {_describe(value)}", timeout):
            if op != "avg":
                self._all_reduce(value, op, scale, timeout)
            elif value.is_floating_point():
                # Scaling first keeps a sum of 16-bit floats in range.
                self._all_reduce(value, "sum", 1 / size, timeout)
            else:
                total = value.clone() if value.is_complex() else value.to(torch.int64, copy=True)
                self._all_reduce(total, "sum", None, timeout)
                value.data.copy_(total.div_(size, rounding_mode=None if value.is_complex() else "trunc"))

    def reduce(self, value: Tensor, root: int, op: Op, *, scale: float | None, timeout: float) -> None:
        target = value if root == self._layout.rank else value.detach().clone()
        self.all_reduce(target, op, scale=scale, timeout=timeout, call=f"reduce to rank {root}")

    def reduce_scatter(self, output: Tensor, input: Tensor, op: Op, *, scale: float | None, timeout: float) -> None:
        self.reduce_scatter_parts(output, self._split(input, None), op, scale=scale, timeout=timeout)

    def reduce_scatter_parts(
        self, output: Tensor, inputs: Sequence[Tensor], op: Op, *, scale: float | None, timeout: float
    ) -> None:
        rank = self._layout.rank
        _require_fit(output, inputs[rank], 1)
        whole = torch.cat([part.detach().reshape(-1) for part in inputs])
        self.all_reduce(whole, op, scale=scale, timeout=timeout, call="reduce_scatter")
        fill(output, bytes_of(torch.split(whole, [part.numel() for part in inputs])[rank]))

    def all_gather(self, output: Tensor, input: Tensor, *, timeout: float, call: str = "all_gather") -> None:
        _require_fit(output, input, self._layout.size)
        with self._step(f"{call} of {_describe(input)}", timeout):
            self.everyone.all_gather(output, input, timeout)

    def gather(self, output: Tensor | None, input: Tensor, root: int, *, timeout: float) -> None:
        output = input.new_empty(self._layout.size * input.numel()) if output is None else output
        self.all_gather(output, input, timeout=timeout, call=f"gather to rank {root}")

    def all_to_all(
        self,
        output: Tensor,
        input: Tensor,
        output_counts: list[int] | None,
        input_counts: list[int] | None,
        *,
        timeout: float,
    ) -> None:
        dense = output.detach().contiguous()
        self._exchange("all_to_all", 0, self._split(dense, output_counts), self._split(input, input_counts), timeout)
        if not output.is_contiguous():
            fill(output, bytes_of(dense))

    def _exchange(
        self, call: str, root: int, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None], timeout: float
    ) -> None:
        with self._step(f"{call} with root {root}" if call in ("gather", "scatter") else call, timeout):
            self.everyone.exchange(list(outputs), list(inputs), self._device, timeout)

    def check(self) -> None:
        if self._failure:
            raise self._failure
        try:
            self._inner.check()
        except FINAL as error:
            raise self._fail(error) from None

    def synchronize(self, timeout: float) -> None:
        try:
            self._inner.synchronize(timeout)
        except FINAL as error:
            raise self._failure or self._fail(error) from None
        if self._last_on_gpu:
            self._last_on_gpu.synchronize()
        self.check()

    def close(self, timeout: float) -> None:
        try:
            self._inner.close(timeout)
        finally:
            self._close_engines(False)

    def abort(self) -> None:
        self._inner.abort()
        self._close_engines(True)

    def report(self, error: Exception) -> Exception:
        """The first report in the store is everyone's error, since the rest follow from it."""
        report = report_of(error)
        # The store may have gone with the rank that failed.
        with contextlib.suppress(RuntimeError):
            report = self._store.compare_set("failure", "", report).decode()
        return from_report(report)

    def await_report(self) -> Exception | None:
        """For a rank that has only the outer engine's word."""
        deadline = time.monotonic() + _PATIENCE_FOR_A_REPORT
        try:
            while not self._store.check(["failure"]):
                check_watch()
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.01)
            return from_report(self._store.get("failure").decode())
        except FINAL as cause:
            return cause
        except RuntimeError:
            return None

    def _connect(self, purpose: str, rank: int, size: int, timeout: float) -> Outer:
        make = functools.partial(Outer, PrefixStore(purpose, self._store), rank, size, timeout, self._uses_nccl)
        # NCCL connects later.
        self._engines.append(make() if self._uses_nccl else aside(make))
        return self._engines[-1]

    def _all_reduce(self, value: Tensor, op: Op, scale: float | None, timeout: float) -> None:
        self._inner.reduce(value, 0, op, scale=scale, timeout=timeout)
        if self._leaders:
            self._hold_back_failures(timeout)
            self._leaders.all_reduce(value, op, timeout)
        self._inner.broadcast(value, 0, timeout=timeout)

    def _compare_calls(self, call: str, timeout: float) -> None:
        """Given different calls, Gloo hangs, aborts the process or gives wrong numbers."""
        table = torch.zeros(self._layout.size, _CALL_BYTES, dtype=torch.uint8, device="cpu")
        table[self._layout.rank] = torch.frombuffer(bytearray(call.ljust(_CALL_BYTES), "ascii"), dtype=torch.uint8)
        table = table.to(self._device)
        self._all_reduce(table, "max", None, timeout)
        self._hold_back_failures(timeout)
        calls = [bytes(row).decode().rstrip() for row in table.tolist()]
        usual = max(calls, key=calls.count)
        for rank, other in zip(self._layout.global_ranks, calls, strict=True):
            if other != usual:
                witness = self._layout.global_ranks[calls.index(usual)]
                raise Mismatch(f"global rank {rank} called {other}, but global rank {witness} called {usual}")

    def _hold_back_failures(self, timeout: float) -> None:
        """A spoiled CUDA tensor should not leave the island. Only Gloo waits for the GPU anyway."""
        if self._device.type == "cuda" and not self._uses_nccl:
            self._inner.synchronize(timeout)

    def _close_engines(self, has_failed: bool) -> None:
        for engine in reversed(self._engines):
            engine.close(has_failed)

    def _split(self, whole: Tensor, counts: list[int] | None) -> Sequence[Tensor]:
        size = self._layout.size
        counts = [whole.numel() // size] * size if counts is None else counts
        if len(counts) != size or sum(counts) != whole.numel():
            raise ValueError(f"cannot split {whole.numel()} elements among {size} ranks as {counts}")
        return torch.split(whole.detach().reshape(-1), counts)

    @contextlib.contextmanager
    def _step(self, call: str, timeout: float) -> Iterator[None]:
        self.check()
        # The engines have streams of their own, which know nothing of a call made on another stream.
        is_eager_on_gpu = self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        if is_eager_on_gpu and self._last_on_gpu:
            torch.cuda.current_stream(self._device).wait_event(self._last_on_gpu)
        try:
            with torch.inference_mode():
                # With NCCL this would make the CPU wait for the GPU.
                if not self._uses_nccl:
                    self._compare_calls(call, timeout)
                yield
        except FINAL as error:
            raise self._fail(error) from None
        if is_eager_on_gpu:
            self._last_on_gpu = torch.cuda.current_stream(self._device).record_event()

    def _fail(self, error: Exception) -> Exception:
        """Passes the failure on."""
        if isinstance(error, OuterError):
            error = self.await_report() or (TimeoutError(error) if "Timed out" in str(error) else error)
        self._failure = self.report(error)
        self.abort()
        return self._failure


def _describe(value: Tensor) -> str:
    return f"{value.numel()} of {value.dtype}"


def _require_fit(output: Tensor, input: Tensor, times: int) -> None:
    if output.dtype != input.dtype or output.numel() != times * input.numel():
        expected = f"{times * input.numel()} of {input.dtype}"
        raise ValueError(f"the output must have {expected}, not {output.numel()} of {output.dtype}")
