"""A `Group`'s collectives over several islands: their arguments, their order and their failures.

A *route* moves the data: NCCL alone, or warpring inside each island and Gloo between them.
"""

import contextlib
import functools
import hashlib
import itertools
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch._C._distributed_c10d import PrefixStore

from .. import Group, Mismatch
from .._group import Op
from ._arguments import each_once
from ._errors import FINAL, OuterError, from_report, report_of, unsupported
from ._gloo import Gloo
from ._gloo_route import GlooRoute
from ._layout import Layout
from ._nccl import Nccl
from ._nccl_route import NcclRoute
from ._parts import Staging, lengths_of, require_apart, require_fit, split
from ._paths import SlowPaths
from ._reductions import BITWISE, Reduction, reduction_for
from ._watch import aside, check_watch

Tensor = torch.Tensor
Tensors = list[Tensor]
# How long a rank that has only the outer engine's word waits for one that knows who failed.
_PATIENCE_FOR_A_REPORT = 0.3
# Room for the longest description of a call.
_CALL_BYTES = 96
# The bytes that come from each rank, and those that go to each.
_Lengths = tuple[Sequence[int], Sequence[int]]


class Hierarchy:
    def __init__(self, inner: Group, layout: Layout, timeout: float, slow_paths: SlowPaths, use_nccl: bool) -> None:
        self._inner, self._layout, self._device = inner, layout, torch.device(inner.device)
        self._store = PrefixStore(self._device.type, layout.store)
        self.roster = inner._native.roster()
        self._failure: Exception | None = None
        self._last_on_gpu: torch.cuda.Event | None = None
        self._gloos: list[Gloo] = []
        self._nccl: Nccl | None = None
        self._route: GlooRoute | NcclRoute
        try:
            if use_nccl:
                self._nccl = Nccl(PrefixStore("nccl", self._store), layout.rank, layout.size, timeout, inner)
                self._route = NcclRoute(self._nccl, layout, slow_paths)
                return
            self.payloads = self._connect("payloads", timeout)
            # A transfer's description goes apart from all payloads, since its tag is the user's.
            self.descriptions = self._connect("descriptions", timeout) if inner.device == "cpu" else None
            self._route = GlooRoute(inner, self.payloads, layout)
            # Gloo's constructor can return before a peer's, which fails if this rank then leaves.
            aside(lambda: self.payloads.barrier(timeout))
        except OuterError as error:
            raise self.fail(error) from None
        except BaseException:
            self.abort()
            raise

    def barrier(self, timeout: float) -> None:
        with self._step("barrier", (), timeout):
            # Comparing calls has waited for every rank. Only the CPU's group, which always compares, is asked for this.
            pass

    def barrier_apart(self, meet_inside: Callable[[], None], timeout: float) -> None:
        """Other threads may run collectives meanwhile, since none of them uses the connections for descriptions."""
        if self._failure:
            raise self._failure
        assert self.descriptions
        try:
            meet_inside()
            with self.roster.remote_collective("barrier", 0):
                self.descriptions.barrier(timeout)
        except FINAL as error:
            raise self.fail(error) from None

    def broadcast(self, value: Tensor, root: int, *, timeout: float) -> None:
        call = f"broadcast of {_describe(value)} from global rank {self._layout.global_ranks[root]}"
        with self._step(call, [value], timeout) as staging:
            self._route.broadcast(staging.bytes(value, is_written=root != self._layout.rank), root, timeout)

    def all_reduce(self, value: Tensor, op: Op, *, scale: float | None, timeout: float) -> None:
        reduction = self._reduction(value, op, scale)
        with self._step(f"all_reduce ({op}) of {_describe(value)}", [value], timeout) as staging:
            self._route.all_reduce(staging.numbers(value, is_written=True), reduction, timeout)

    def reduce(self, value: Tensor, root: int, op: Op, *, scale: float | None, timeout: float) -> None:
        reduction = self._reduction(value, op, scale)
        with self._step(f"reduce to rank {root} ({op}) of {_describe(value)}", [value], timeout) as staging:
            self._route.reduce(staging.numbers(value, is_written=root == self._layout.rank), root, reduction, timeout)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: Op, *, scale: float | None, timeout: float) -> None:
        size, reduction = self._layout.size, self._reduction(input, op, scale)
        require_fit(input, output, size, "input")
        require_apart([output], [input], output.nbytes * self._layout.rank)
        with self._step(f"reduce_scatter ({op}) of {_describe(input)}", [input], timeout) as staging:
            whole, target = staging.numbers(input), staging.numbers(output, is_written=True)
            self._route.reduce_scatter(target, split(whole, size), whole, reduction, timeout)

    def reduce_scatter_parts(
        self, output: Tensor, inputs: Sequence[Tensor], op: Op, *, scale: float | None, timeout: float
    ) -> None:
        rank, reduction = self._layout.rank, self._reduction(output, op, scale)
        require_fit(output, inputs[rank], 1)
        if any(part.dtype != output.dtype for part in inputs):
            raise ValueError(f"every input must be of {output.dtype}, as the output is")
        require_apart([output], [inputs[rank]], 0)
        require_apart([output], [*inputs[:rank], *inputs[rank + 1 :]])
        with self._step(f"reduce_scatter ({op}) of {_describe_list(inputs)}", inputs, timeout) as staging:
            parts, target = [*map(staging.numbers, inputs)], staging.numbers(output, is_written=True)
            self._route.reduce_scatter(target, parts, None, reduction, timeout)

    def all_gather(self, output: Tensor, input: Tensor, *, timeout: float) -> None:
        require_fit(output, input, self._layout.size)
        require_apart([input], [output], input.nbytes * self._layout.rank)
        with self._step(f"all_gather of {_describe(input)}", [output], timeout) as staging:
            whole = staging.bytes(output, is_written=True)
            self._route.all_gather(split(whole, self._layout.size), whole, staging.bytes(input), timeout)

    def gather(self, output: Tensor | None, input: Tensor, root: int, *, timeout: float) -> None:
        size = self._layout.size
        if output is not None:
            require_fit(output, input, size)
            require_apart([input], [output], input.nbytes * root)
        with self._step(f"gather to rank {root} of {_describe(input)}", [input], timeout) as staging:
            own = staging.bytes(input)
            going, coming = [own if rank == root else own[:0] for rank in range(size)], [own[:0]] * size
            if output is not None:
                coming = split(staging.bytes(output, is_written=True), size)
                coming[root].copy_(own)
                coming[root] = going[root] = own[:0]
            self._route.exchange(coming, going, timeout)

    def all_to_all(
        self,
        output: Tensor,
        input: Tensor,
        output_counts: list[int] | None,
        input_counts: list[int] | None,
        *,
        timeout: float,
    ) -> None:
        rank, size = self._layout.rank, self._layout.size
        coming, going = lengths_of(output, output_counts, size), lengths_of(input, input_counts, size)
        _require_own_length(coming[rank], going[rank])
        require_apart([output], [input])
        with self._step("all_to_all", [input], timeout, (coming, going)) as staging:
            target, source = staging.bytes(output, is_written=True), staging.bytes(input)
            self._route.exchange(target.split_with_sizes(coming), source.split_with_sizes(going), timeout)

    def _exchange(
        self, call: str, root: int, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None], timeout: float
    ) -> None:
        """None is an empty part. In place, this rank's own is None on both sides."""
        rank = self._layout.rank
        _require_own_length(*(0 if part is None else part.nbytes for part in (outputs[rank], inputs[rank])))
        require_apart(outputs, inputs)
        if call == "all_gather":
            self._all_gather_list(outputs, next(part for part in inputs if part is not None), timeout)
            return
        coming, going = ([0 if part is None else part.nbytes for part in side] for side in (outputs, inputs))
        with self._step(
            call if call == "all_to_all" else f"{call} with root {root}", inputs, timeout, (coming, going)
        ) as staging:
            nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
            targets = [nothing if part is None else staging.bytes(part, is_written=True) for part in outputs]
            self._route.exchange(
                targets, [nothing if part is None else staging.bytes(part) for part in inputs], timeout
            )

    def _exchange_if_apart(self, *_: object) -> bool:
        """It leaves the looking to its caller."""
        return False

    def _run_if_independent(
        self, call: tuple[str, Op, float | None, int], outputs: Tensors, inputs: Tensors | None, timeout: float
    ) -> bool:
        """They run one after another, so only repeats matter."""
        name, op, scale, _ = call
        for output, input in list(zip(outputs, each_once(outputs) if inputs is None else inputs, strict=True)):
            if inputs is None:
                self.all_reduce(input, op, scale=scale, timeout=timeout)
            elif name == "all_gather":
                self.all_gather(output, input, timeout=timeout)
            else:
                self.reduce_scatter(output, input, op, scale=scale, timeout=timeout)
        return True

    def _all_gather_list(self, outputs: Sequence[Tensor | None], input: Tensor, timeout: float) -> None:
        listed = [input if part is None else part for part in outputs]
        with self._step(f"all_gather into {_describe_list(listed)}", listed, timeout) as staging:
            own = staging.bytes(input)
            parts = [own if part is None else staging.bytes(part, is_written=True) for part in outputs]
            self._route.all_gather(parts, None, own, timeout)

    def check(self) -> None:
        if self._failure:
            raise self._failure
        try:
            self._inner.check()
        except FINAL as error:
            raise self.fail(error) from None

    def synchronize(self, timeout: float) -> None:
        try:
            self._inner.synchronize(timeout)
        except FINAL as error:
            raise self._failure or self.fail(error) from None
        if self._last_on_gpu:
            self._last_on_gpu.synchronize()
        self.check()

    def close(self, timeout: float) -> None:
        try:
            self._inner.close(timeout)
        except BaseException:
            self._close_engines(True)
            raise
        self._close_engines(False)

    def abort(self) -> None:
        self._inner.abort()
        self._close_engines(True)

    def fail(self, error: Exception) -> Exception:
        """Ends the group, and passes the failure on."""
        if isinstance(error, OuterError):
            error = self.await_report() or (TimeoutError(error) if "Timed out" in str(error) else error)
        self._failure = self.report(error)
        self.abort()
        return self._failure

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

    def _connect(self, purpose: str, timeout: float) -> Gloo:
        store = PrefixStore(purpose, self._store)
        self._gloos.append(aside(functools.partial(Gloo, store, self._layout.rank, self._layout.size, timeout)))
        return self._gloos[-1]

    def _close_engines(self, has_failed: bool) -> None:
        for gloo in self._gloos:
            gloo.close()
        if self._nccl:
            self._nccl.close(has_failed)

    def _reduction(self, value: Tensor, op: Op, scale: float | None) -> Reduction:
        if self._nccl and op in BITWISE:
            raise unsupported(f"the bitwise {op}", "of CUDA tensors between machines, because NCCL has none")
        return reduction_for(value.dtype, op, scale, self._layout.size)

    def _compare_calls(self, call: str, lengths: _Lengths | None, timeout: float) -> None:
        """Given different calls or lengths, Gloo hangs, aborts the process or gives wrong numbers."""
        rows = self._gather(
            call.ljust(_CALL_BYTES).encode() + self._imbalance(lengths).to_bytes(8, signed=True), timeout
        )
        calls, names = [row[:_CALL_BYTES].decode().rstrip() for row in rows], self._layout.global_ranks
        usual = max(calls, key=calls.count)
        for rank, other in zip(names, calls, strict=True):
            if other != usual:
                raise Mismatch(
                    f"global rank {rank} called {other}, but global rank {names[calls.index(usual)]} called {usual}"
                )
        if lengths and sum(int.from_bytes(row[_CALL_BYTES:], signed=True) for row in rows):
            form = struct.Struct(f"{len(names)}q")
            expected = [form.unpack(row) for row in self._gather(form.pack(*lengths[0]), timeout)]
            sent = [form.unpack(row) for row in self._gather(form.pack(*lengths[1]), timeout)]
            pairs = itertools.product(range(len(names)), repeat=2)
            source, to = next((source, to) for source, to in pairs if sent[source][to] != expected[to][source])
            raise Mismatch(
                f"in {call}, global rank {names[source]} sends {sent[source][to]} bytes "
                f"to global rank {names[to]}, which expects {expected[to][source]}"
            )

    def _gather(self, own: bytes, timeout: float) -> list[bytes]:
        row = torch.frombuffer(bytearray(own), dtype=torch.uint8).to(self._device)
        table = row.new_empty(self._layout.size, len(row))
        self._route.all_gather(table.unbind(), None, row, timeout)
        if table.is_cuda:
            self._inner.synchronize(timeout)
        return [*map(bytes, table.tolist())]

    def _imbalance(self, lengths: _Lengths | None) -> int:
        """Those of all ranks add up to 0 if each expects what is sent to it."""
        rank, (coming, going) = self._layout.rank, lengths or ((), ())
        sent = sum(_hash(f"{rank} {peer} {length}") for peer, length in enumerate(going) if length)
        return sent - sum(_hash(f"{peer} {rank} {length}") for peer, length in enumerate(coming) if length)

    @contextlib.contextmanager
    def _step(
        self, call: str, moved: Sequence[Tensor | None], timeout: float, lengths: _Lengths | None = None
    ) -> Iterator[Staging]:
        self.check()
        # NCCL and the copies know nothing of a call made on another stream.
        is_eager_on_gpu = self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        if is_eager_on_gpu and self._last_on_gpu:
            torch.cuda.current_stream(self._device).wait_event(self._last_on_gpu)
        logged = self.roster.remote_collective(call.split()[0], sum(part.nbytes for part in moved if part is not None))
        try:
            with logged, torch.inference_mode():
                # With NCCL this would make the CPU wait for the GPU.
                if not self._nccl:
                    self._compare_calls(call, lengths, timeout)
                yield (staging := Staging())
                if self._nccl:
                    weight = 1 if self._layout.rank else 1 - self._layout.size
                    self._nccl.guard(weight * _hash(call) + self._imbalance(lengths), timeout)
                staging.write_back()
        except FINAL as error:
            raise self.fail(error) from None
        finally:
            logged.finish()
        if is_eager_on_gpu:
            self._last_on_gpu = torch.cuda.current_stream(self._device).record_event()


def _hash(text: str) -> int:
    """It is short enough that no sum over the ranks overflows 64 bits."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=5).digest())


def _describe(value: Tensor) -> str:
    return f"{value.numel()} of {value.dtype}"


def _describe_list(parts: Sequence[Tensor]) -> str:
    """The lengths themselves could outgrow a description."""
    lengths = [part.numel() for part in parts]
    return f"a list of {sum(lengths)} of {parts[0].dtype} (split {zlib.crc32(str(lengths).encode()):08x})"


def _require_own_length(coming: int, going: int) -> None:
    if coming != going:
        raise ValueError(f"this rank sends itself {going} bytes, and expects {coming}")
