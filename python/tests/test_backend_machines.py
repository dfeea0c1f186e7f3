"""Between machines: exact results in chunks, each rank's share of the bytes, bounded memory, and the choice of path."""

import collections
import contextlib
import datetime
import functools
import os
import pathlib
import re
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from backend_ranks import logged_warnings, meet, on_ranks, retire_ranks, same, values  # noqa: F401

import warpring
from warpring.torch import _paths, _tensors
from warpring.torch._gloo import Gloo

Op = dist.ReduceOp
FOLDS = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
# One of each way in which a reduction is carried.
REDUCTIONS = [
    *((torch.float32, op) for op in (*FOLDS, "AVG", "PREMUL_SUM")),
    (torch.bfloat16, "SUM"), (torch.float16, "MAX"), (torch.complex64, "SUM"), (torch.int64, "MIN"),
    (torch.int64, "AVG"), (torch.int8, "AVG"), (torch.int16, "SUM"), (torch.bool, "SUM"), (torch.bool, "PRODUCT"),
]  # fmt: skip


def chunks_of(nbytes):
    return mock.patch.object(_tensors, "CHUNK_BYTES", nbytes)


class Checks:
    """Runs collectives against references that every rank computes, and keeps every failure."""

    def __init__(self, device, group=None):
        self.device, self.group, self.failures = device, group, []
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    @contextlib.contextmanager
    def of(self, name):
        try:
            yield
        except AssertionError as error:
            self.failures.append(f"{name}: {' '.join(str(error).split())}")
        except Exception:
            self.failures.append(f"{name}: {traceback.format_exc(-3)}")

    def finish(self):
        assert not self.failures, "\n".join([f"{len(self.failures)} checks failed:", *self.failures])

    def reductions(self, length, dtype, op):
        rank, size, group, label = self.rank, self.size, self.group, f"({op}) of {length} {dtype}"
        inputs, total, how = self._reduction_case(size * length, dtype, op)
        with self.of(f"all_reduce {label}"):
            dist.all_reduce(tensor := self._own(inputs[rank][:length]), how, group)
            self._same(tensor, total[:length])
        with self.of(f"reduce {label}"):
            dist.reduce(tensor := self._own(inputs[rank][:length]), size - 1, how, group)
            self._same(tensor, (total if rank == size - 1 else inputs[rank])[:length])
        with self.of(f"reduce_scatter_tensor {label}"):
            output, whole = self._blank(total[:length]), self._own(inputs[rank])
            dist.reduce_scatter_tensor(output, whole, how, group)
            self._same(output, total.view(size, length)[rank])
            self._same(whole, inputs[rank])

    def movements(self, length):
        rank, size, group, label = self.rank, self.size, self.group, f"of {length}"
        inputs = [torch.arange(length, dtype=torch.int32) * size + other for other in range(size)]
        uneven = [each[: length * other // (size - 1)] for other, each in enumerate(inputs)]
        for root in (0, size - 1):
            with self.of(f"broadcast {label} from {root}"):
                dist.broadcast(tensor := self._own(inputs[rank]), root, group)
                self._same(tensor, inputs[root])
        with self.of(f"scatter {label}"):
            parts = [*map(self._own, inputs)] if rank == 1 else None
            dist.scatter(tensor := self._blank(inputs[0]), parts, 1, group)
            self._same(tensor, inputs[rank])
        with self.of(f"gather {label}"):
            parts = [*map(self._blank, inputs)] if rank == 1 else []
            dist.gather(self._own(inputs[rank]), parts or None, 1, group)
            self._same(parts, inputs if parts else [])
        with self.of(f"all_gather_into_tensor {label}, in place"):
            whole = self._blank(torch.cat(inputs))
            dist.all_gather_into_tensor(whole, whole.view(size, length)[rank].copy_(inputs[rank]), group)
            self._same(whole, torch.cat(inputs))
        with self.of(f"uneven all_gather {label}"):
            dist.all_gather(parts := [*map(self._blank, uneven)], self._own(uneven[rank]), group)
            self._same(parts, uneven)
        with self.of(f"uneven reduce_scatter {label}"):
            parts = [self._own(part + rank) for part in uneven]
            dist.reduce_scatter(tensor := self._blank(uneven[rank]), parts, group=group)
            self._same(tensor, uneven[rank] * size + sum(range(size)))
        going, coming = [part + 100 * rank for part in uneven], [uneven[rank] + 100 * other for other in range(size)]
        with self.of(f"uneven all_to_all {label}"):
            dist.all_to_all(parts := [*map(self._blank, coming)], [*map(self._own, going)], group)
            self._same(parts, coming)
        with self.of(f"uneven all_to_all_single {label}"):
            whole, lengths = self._blank(torch.cat(coming)), ([*map(len, coming)], [*map(len, going)])
            dist.all_to_all_single(whole, self._own(torch.cat(going)), *lengths, group)
            self._same(whole, torch.cat(coming))

    def particulars(self):
        rank, size, group = self.rank, self.size, self.group
        inputs = [values(other, (6, 10), "cpu") for other in range(size)]
        with self.of("an asynchronous all_reduce of a strided tensor"):
            dist.all_reduce(tensor := self._own(inputs[rank]).t(), group=group, async_op=True).wait()
            self._same(tensor, sum(inputs).t())
        with self.of("all_gather_into_tensor of strided tensors"):
            whole = self._blank(torch.empty(10, size * 6)).t()
            dist.all_gather_into_tensor(whole, self._own(inputs[rank].t()).t(), group)
            self._same(whole, torch.cat(inputs))
        with self.of("reduce_scatter_tensor in place"):
            whole = self._own(inputs[rank].repeat(size, 1))
            dist.reduce_scatter_tensor(own := whole.chunk(size)[rank], whole, group=group)
            self._same(own, sum(inputs))
        with self.of("the same bits on every rank"):
            noise = torch.randn(5000, generator=torch.Generator().manual_seed(rank)).bfloat16()
            dist.all_reduce(tensor := self._own(noise), group=group)
            dist.all_gather_into_tensor(whole := self._blank(noise.repeat(size)), tensor, group)
            self._same(whole, tensor.cpu().repeat(size))

    def transfers(self, length):
        """Round a ring, which has links inside machines and between them."""
        before, after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        with self.of(f"isend and irecv of {length}"):
            going, coming = self._own(torch.arange(length) + self.rank), self._blank(torch.arange(length))
            for work in [dist.isend(going, after, self.group), dist.irecv(coming, before, self.group)]:
                work.wait()
            self._same(coming, torch.arange(length) + before)

    def _reduction_case(self, length, dtype, op):
        """Every rank's input, their reduction, and the argument that asks for it."""
        size = self.size
        inputs = [values(other, length, "cpu") for other in range(size)]
        if op == "PREMUL_SUM":
            factors = [2.0**-other for other in range(size)]
            total = sum(map(torch.mul, inputs, factors))
            return inputs, total, dist._make_nccl_premul_sum(factors[self.rank])
        if op == "AVG" and dtype.is_floating_point:
            # Each term is scaled first, and only a power of two scales exactly.
            assert size in (2, 4)
            return inputs, sum(inputs) / size, Op.AVG
        if op == "AVG":
            inputs = [(each * -40).to(dtype) for each in inputs]
            return inputs, sum(each.long() for each in inputs).div(size, rounding_mode="trunc").to(dtype), Op.AVG
        inputs = [each > 1 + (op == "SUM") if dtype is torch.bool else each.to(dtype) for each in inputs]
        for other, each in enumerate(inputs):
            if op in ("MIN", "MAX") and dtype.is_floating_point:
                each[other :: 2 * size + 1] = torch.nan
            elif dtype.is_complex:
                each *= 1 + other * 1j
        return inputs, functools.reduce(FOLDS[op], inputs), getattr(Op, op)

    def _own(self, tensor):
        return tensor.to(self.device, memory_format=torch.contiguous_format, copy=True)

    def _blank(self, tensor):
        return self._own(torch.full_like(tensor, 77))

    def _same(self, found, expected):
        def plain(tensors):
            listed = tensors if isinstance(tensors, list) else [tensors]
            return [each.cpu().view(torch.uint8) if each.dtype is torch.bool else each.cpu() for each in listed]

        torch.testing.assert_close(plain(found), plain(expected), rtol=0, atol=0, equal_nan=True)


def check_lengths_around_a_chunk(checks):
    """A chunk holds 240 float32s, and a rank's piece of it is a whole number of them."""
    piece = 240 // checks.size
    with chunks_of(960):
        for length in (0, 1, checks.size - 1, piece - 1, piece, piece + 1, 239, 240, 241, 733):
            checks.reductions(length, torch.float32, "SUM")
            checks.reductions(length, torch.float32, "MAX")
            checks.movements(length)


@on_ranks("aabb", "abb", "abaab", "abcbcc")
def test_lengths_around_a_chunk_are_exact():
    check_lengths_around_a_chunk(checks := Checks("cpu"))
    with chunks_of(960):
        for length in (0, 119, 120, 121, 500):
            checks.transfers(length)
    checks.finish()


@on_ranks("abbb", "abca")
def test_every_reduction_is_exact_on_unequal_machines(device):
    checks = Checks(device)
    with chunks_of(960):
        for dtype, op in REDUCTIONS:
            checks.reductions(100, dtype, op)
    checks.particulars()
    checks.finish()


def large_calls(length, group=None):
    """Each call's larger tensor has `length` elements. They use these two and no other."""
    rank, size = dist.get_rank(), dist.get_world_size()
    one, other = torch.ones(length), torch.ones(length)
    parts, share = list(one.chunk(size)), other[: length // size]
    return {
        "all_reduce": lambda: dist.all_reduce(one, group=group),
        "max": lambda: dist.all_reduce(one, Op.MAX, group),
        "int16 avg": lambda: dist.all_reduce(one.view(torch.int16), Op.AVG, group),
        "broadcast": lambda: dist.broadcast(one, 1, group),
        "reduce": lambda: dist.reduce(one, 1, Op.MAX, group),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(share, one, Op.AVG, group),
        "reduce_scatter": lambda: dist.reduce_scatter(share, parts, group=group),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(one, share, group),
        "all_gather": lambda: dist.all_gather(parts, share, group),
        "all_to_all_single": lambda: dist.all_to_all_single(other, one, group=group),
        "gather": lambda: dist.gather(share, None if rank else parts, 0, group),
        "gather_single": lambda: (group or dist.group.WORLD).gather_single(one, share).wait(),
        "scatter": lambda: dist.scatter(share, None if rank else parts, 0, group),
    }


@on_ranks("aabb", "abab", "aaabbb", "aabbcc")
def test_the_ranks_of_a_machine_carry_equal_shares(size):
    length, moved = 96_000, collections.Counter()
    machines = [None] * size
    dist.all_gather_object(machines, os.environ["WARPRING_MACHINE"])
    count, own = len(set(machines)), machines[dist.get_rank()]

    def counted(name):
        def post(gloo, data, peer, tag, real=getattr(Gloo, name)):  # noqa: B008
            assert machines[peer] != own
            moved[name] += data.nbytes
            return real(gloo, data, peer, tag)

        return mock.patch.object(Gloo, name, post)

    for name, call in large_calls(length).items():
        if name in ("gather", "gather_single", "scatter"):
            continue
        moved.clear()
        with counted("send"), counted("recv"):
            call()
        dist.all_gather_object(everyones := [None] * size, (moved["send"], moved["recv"]))
        near = torch.tensor([each for each, machine in zip(everyones, machines, strict=True) if machine == own])
        # Comparing the calls moves a few bytes too.
        assert near.sum() > 4 * length / count and (near.amax(0) - near.amin(0)).max() < 1000, (name, everyones)
        if name.startswith(("reduce_scatter", "all_gather", "all_reduce", "broadcast")):
            halves = 2 if name in ("all_reduce", "broadcast") else 1
            assert near[:, 1].sum() < halves * 4 * length * (count - 1) / count + 5000, (name, everyones)


def check_memory(group=None):
    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+) kB", pathlib.Path("/proc/self/status").read_text())[1]) << 10

    with chunks_of(1 << 20):
        # The first use of an operator loads its code.
        for call in large_calls(3 << 18, group).values():
            call()
        growth = {}
        # Even one rank's part is more than twice the limit.
        for name, call in large_calls(24 << 20, group).items():
            pathlib.Path("/proc/self/clear_refs").write_text("5")
            before = resident("VmRSS")
            call()
            growth[name] = resident("VmHWM") - before
    assert max(growth.values()) < 10 << 20, growth


@on_ranks("aabb", "abb")
def test_memory_does_not_grow_with_the_tensor():
    check_memory()


@on_ranks("ab")
def test_bad_arguments_are_refused_and_harm_nothing(rank):
    pair = torch.ones(4)
    for kind, text, call in [
        (TypeError, "needs integers", lambda: dist.all_reduce(pair, Op.BOR)),
        (TypeError, "needs floats", lambda: dist.all_reduce(pair.int(), dist._make_nccl_premul_sum(0.5))),
        (TypeError, "cannot be reduced", lambda: dist.all_reduce(pair.to(torch.uint32))),
        (ValueError, "input must have 6", lambda: dist.reduce_scatter_tensor(torch.ones(3), pair)),
        (ValueError, "overlap", lambda: dist.reduce_scatter_tensor(pair[1:3], pair)),
        (ValueError, "overlap", lambda: dist.all_gather_into_tensor(pair, pair[1:3])),
        (ValueError, "overlap", lambda: dist.all_to_all_single(pair[:2], pair[1:3])),
        (ValueError, "sends itself", lambda: dist.all_gather([torch.ones(1), torch.ones(1)], pair)),
    ]:
        with pytest.raises(kind, match=text):
            call()
    dist.all_reduce(pair)
    assert pair.tolist() == [2] * 4


@on_ranks("ab")
def test_lists_that_are_split_differently_do_not_pass_for_each_other(rank):
    parts = list(torch.ones(4).split([1, 3] if rank else [3, 1]))
    with pytest.raises(RuntimeError, match="called reduce_scatter .* a list of 4"):
        dist.reduce_scatter(torch.ones(3), parts)
    meet("raised")


@on_ranks("ab")
def test_a_transfer_that_times_out_ends_the_group(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if rank == 0:
        with pytest.raises(TimeoutError, match="a transfer with rank 1"):
            dist.recv(torch.ones(1), 1, group)
    meet("timed out")
    with pytest.raises(TimeoutError, match="a transfer with rank 1"):
        dist.all_reduce(torch.ones(1), group=group)


@on_ranks("aab")
def test_nccl_is_chosen_where_it_works_and_one_warning_says_why_not(rank):
    new, old, world = [2, 32, 3], [2, 28, 9], dist.group.WORLD
    for gpus, releases, switches, why in [
        ("xyz", [old] * 3, "000", None),
        ("xxx", [new] * 3, "111", None),
        ("xyx", [old] * 3, "111", "ranks 0 and 2 share a GPU, for which NCCL needs release 2.30"),
        ("xxy", [new] * 3, "110", "NCCL_MULTI_RANK_GPU_ENABLE=1 on every rank"),
        ("xyz", [new, [], new], "111", "rank 1 has no NCCL"),
        ("xyz", [new, new, old], "111", "ranks 0 and 2 have different releases"),
    ]:
        slow_paths, gather = _paths.SlowPaths(world._layout), functools.partial(world._cpu.all_gather, timeout=10)
        with (
            mock.patch.object(_paths, "nccl_release", return_value=releases[rank]),
            mock.patch.dict(os.environ, NCCL_MULTI_RANK_GPU_ENABLE=switches[rank]),
            logged_warnings() as warnings,
        ):
            for _ in range(2):
                assert _paths.can_all_use_nccl(gpus[rank] * 36, world._layout, gather, slow_paths) == (why is None)
        assert ["host memory and Gloo" in text and why in text for text in warnings] == [True] * bool(why), warnings


@on_ranks("ab")
def test_only_cuda_tensors_through_gloo_are_warned_of(rank, device):
    with mock.patch.dict(os.environ, NCCL_MULTI_RANK_GPU_ENABLE="0"), logged_warnings() as warnings:
        for _ in range(2):
            dist.all_reduce(tensor := torch.ones(1, device=device))
            dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
    reasons = [] if device == "cpu" else ["share a GPU", "sends and receives"]
    warnings = [text for text in warnings if "between the machines" in text]
    assert len(warnings) == len(reasons) and all(map(str.__contains__, warnings, reasons)), warnings


@pytest.mark.parametrize("expected", [1, 3])
@on_ranks("aab")
def test_a_part_of_another_length_than_its_receiver_expects_is_named_to_all(rank, expected):
    coming = [2, 2, 2 if rank else expected]
    with pytest.raises(warpring.Mismatch, match=f"rank 2 sends 8 bytes to global rank 0, which expects {4 * expected}"):
        dist.all_to_all_single(torch.zeros(sum(coming)), torch.ones(6), coming, [2, 2, 2])
    meet("done")
