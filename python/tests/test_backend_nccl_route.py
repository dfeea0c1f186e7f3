"""What warpring does around NCCL, on the CPU. A model takes NCCL's place, with the gaps that NCCL has."""

import datetime
import functools
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from backend_ranks import logged_warnings, meet, on_ranks, retire_ranks  # noqa: F401
from test_backend_machines import REDUCTIONS, Checks, check_lengths_around_a_chunk, check_memory, chunks_of
from torch._C import _distributed_c10d as c10d

import warpring
from warpring.torch._hierarchy import Hierarchy

Op = dist.ReduceOp
# Its min and max lose a NaN.
FOLDS = [(Op.SUM, torch.add), (Op.AVG, torch.add), (Op.PRODUCT, torch.mul), (Op.MIN, torch.fmin), (Op.MAX, torch.fmax)]


class ModelNccl:
    """It moves a little at a time, so that its own memory stays small."""

    Options = mock.Mock

    def __init__(self, store, rank, size, options):
        self._rank, self._size = rank, size
        self._gloo = c10d.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=10))

    def allreduce(self, tensors, options):
        self._reduce(tensors[0], tensors[0], options)

    def reduce(self, tensors, options):
        self._reduce(tensors[0] if self._rank == options.rootRank else None, tensors[0], options)

    def _reduce_scatter_base(self, output, whole, options):
        assert len(whole) == self._size * len(output)
        for rank, part in enumerate(whole.view(self._size, len(output))):
            self._reduce(output if rank == self._rank else None, part, options)

    def broadcast(self, tensors, options):
        self._gloo.broadcast(tensors[0], options.rootRank).wait()

    def _allgather_base(self, whole, own, options):
        self.alltoall(list(whole.view(self._size, len(own))), [own] * self._size, options)

    def alltoall(self, outputs, inputs, options):
        assert all(part.is_contiguous() for part in (*outputs, *inputs))
        outputs[self._rank].copy_(inputs[self._rank])
        peers = [peer for peer in range(self._size) if peer != self._rank]
        works = [self._gloo.recv([outputs[peer]], peer, 0) for peer in peers]
        for work in works + [self._gloo.send([inputs[peer]], peer, 0) for peer in peers]:
            work.wait()

    def shutdown(self):
        self._gloo = None

    abort = shutdown

    def _reduce(self, output, input, options):
        assert input.dtype is not torch.int16 and not input.is_complex()
        op, input = options.reduceOp.op, input.view(torch.uint8) if input.dtype is torch.bool else input
        for start in range(0, len(input), 1 << 16):
            piece = input[start : start + (1 << 16)]
            self._allgather_base(terms := piece.new_empty(self._size * len(piece)), piece, None)
            terms = terms.view(self._size, -1) * (1 / self._size if op == Op.AVG else 1)
            if output is not None:
                fold = next(fold for known, fold in FOLDS if known == op)
                output.view(input.dtype)[start : start + len(piece)] = functools.reduce(fold, terms)


class StuckNccl:
    """As with NCCL, a call that is aborted ends as if it had succeeded."""

    Options = mock.Mock

    def __init__(self, *_):
        self._is_aborted = threading.Event()
        self.abort = self._is_aborted.set

    def allreduce(self, tensors, options):
        assert self._is_aborted.wait(10)


def group_through(nccl):
    group = dist.new_group()
    cpu = group._cpu
    with mock.patch.object(c10d, "ProcessGroupNCCL", nccl, create=True):
        cpu.engine = Hierarchy(cpu.group, group._layout, 10, cpu.slow_paths, use_nccl=True)
    return group


@on_ranks("aabb")
def test_results_are_exact():
    checks = Checks("cpu", group_through(ModelNccl))
    check_lengths_around_a_chunk(checks)
    with chunks_of(960):
        for dtype, op in REDUCTIONS:
            checks.reductions(100, dtype, op)
    checks.particulars()
    checks.finish()


@on_ranks("ab")
def test_memory_does_not_grow_with_the_tensor():
    check_memory(group_through(ModelNccl))


@on_ranks("ab")
def test_a_reduction_is_one_call_or_is_warned_of_once():
    group = group_through(ModelNccl)
    with (
        mock.patch.object(ModelNccl, "allreduce", autospec=True, side_effect=ModelNccl.allreduce) as calls,
        chunks_of(960),
        logged_warnings() as warnings,
    ):
        for op in (Op.SUM, Op.AVG):
            dist.all_reduce(torch.ones(1000), op, group)
        assert [len(call.args[1][0]) for call in calls.call_args_list] == [1000, 2] * 2 and not warnings
        for _ in range(2):
            dist.all_reduce(torch.ones(1000), Op.MAX, group)
    (warning,) = warnings
    assert "the max of torch.float32 goes through NCCL in chunks" in warning and "can lose a NaN" in warning
    with pytest.raises(NotImplementedError, match="NCCL has none"):
        dist.all_reduce(torch.ones(1, dtype=torch.int32), Op.BXOR, group)


@pytest.mark.parametrize("difference", ["op", "length"])
@on_ranks("aab")
def test_calls_that_nccl_lets_pass_for_each_other_fail_everywhere(rank, difference):
    group = group_through(ModelNccl)
    with pytest.raises(warpring.Error, match="different calls, or gave different lengths"):
        if difference == "op":
            dist.all_reduce(torch.ones(4), Op.SUM if rank else Op.PRODUCT, group)
        else:
            coming = [1, 1, 1 if rank else 2]
            dist.all_to_all_single(torch.zeros(sum(coming)), torch.ones(3), coming, [1, 1, 1], group)
    meet("done")


@on_ranks("ab")
def test_a_call_that_went_out_behind_a_failure_fails_on_the_other_machine(rank):
    group = group_through(ModelNccl)
    # As on a GPU, where a failed call fills its output, and what was queued behind it runs all the same.
    spoil = mock.patch.object(group._cpu.group, "all_reduce", lambda flag, *_, **__: flag.fill_(-rank))
    with spoil, pytest.raises(warpring.PeerDied, match="a rank on another machine failed"):
        dist.all_reduce(torch.ones(4), group=group)
    meet("done")


@pytest.mark.kills
@pytest.mark.parametrize("is_waiting", [False, True])
@on_ranks("abb", killed=2)
def test_a_neighbour_s_death_ends_the_call_and_is_named(rank, is_waiting):
    group, store = group_through(StuckNccl), dist.distributed_c10d._get_default_store()
    meet("joined")
    time.sleep(0.2 * (rank == (2 if is_waiting else 1)))
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1:
        with pytest.raises(warpring.PeerDied, match="global rank 2"):
            dist.all_reduce(torch.ones(1), group=group)
        store.set("told", "")
    store.wait(["told"])
    group.abort()


@on_ranks("abb")
def test_nccl_is_aborted_once_this_rank_has_given_up_and_not_for_a_living_neighbour(rank):
    group = group_through(StuckNccl)
    is_aborted = group._cpu.engine._nccl._engine._is_aborted
    meet("joined")
    if rank == 1:
        with mock.patch("warpring.torch._nccl._VERDICT_WITHIN", 0.1):
            group._cpu.group.abort()
            assert is_aborted.wait(30)
    meet("gave up")
    assert rank == 1 or not is_aborted.wait(0.2)
    group.abort()
