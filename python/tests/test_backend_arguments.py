"""What PyTorch's dispatcher does for a backend in C++, and arguments that only the other backends expect."""

import datetime
import gc
import json
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from backend_ranks import meet, on_ranks, retire_ranks, same, values  # noqa: F401
from torch._C._distributed_c10d import _get_work_registry_size as registry_size

import warpring

wait_tensor = torch.ops._c10d_functional.wait_tensor


@on_ranks(2, "ab")
def test_a_pending_result_may_be_any_argument(rank, device):
    other_group = dist.new_group()

    def pending(*numbers):
        """It reads as half of each number until it has been waited for."""
        result = functional.all_reduce(torch.tensor(numbers, device=device) / 2, "sum", other_group)
        assert type(result) is functional.AsyncCollectiveTensor
        return result

    def read(*tensors):
        return [number for tensor in tensors for number in tensor.tolist()]

    dist.all_reduce(one := pending(3))
    dist.all_reduce_coalesced(pair := [pending(1), pending(2)])
    assert read(one, *pair) == [6, 2, 4]
    dist.broadcast(one := pending(5), 1)
    dist.reduce(other := pending(5), 0)
    assert read(one, other) == [5, 5 if rank else 10]
    dist.all_gather(pair := [pending(9), pending(9)], pending(4))
    dist.all_gather_into_tensor(whole := pending(9, 9), pending(3))
    assert read(*pair, whole) == [4, 4, 3, 3]
    dist.reduce_scatter(one := pending(9), [pending(1), pending(2)])
    dist.reduce_scatter_tensor(other := pending(9), pending(3, 4))
    assert read(one, other) == [2 + 2 * rank, 6 + 2 * rank]
    dist.all_to_all(pair := [pending(9), pending(9)], [pending(1), pending(2)])
    dist.all_to_all_single(whole := pending(9, 9), pending(3, 4))
    assert read(*pair, whole) == [1 + rank] * 2 + [3 + rank] * 2
    one, pair = pending(9), [pending(1), pending(2)]
    dist.scatter(one, None if rank else pair, 0)
    dist.gather(pending(7), None if rank else pair, 0)
    assert read(one, *pair) == ([2, 1, 2] if rank else [1, 7, 7])
    going, coming = pending(1, 2, 3)[1:], pending(9, 9)
    transfers = [dist.P2POp(dist.isend, going, 1 - rank), dist.P2POp(dist.irecv, coming, 1 - rank)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    assert read(coming) == [2, 3]


@on_ranks(2)
def test_wait_tensor_waits_for_eager_calls(rank, device):
    total, received = torch.ones(4, device=device), torch.zeros(2, device=device)
    # Joining waits for the peer, and so does a kernel's first launch behind a pending collective.
    for half in total.clone().chunk(2):
        dist.all_reduce(half, async_op=True).wait()
    before = registry_size()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        if rank == 1:
            meet("queued")
        works = [dist.all_reduce(half, async_op=True) for half in total.chunk(2)]
        if rank == 0:
            assert registry_size() == before + 1 and not works[0].is_completed()
            meet("queued")
        # The second half's call outlives the first's in the registry.
        works[0].wait()
        assert wait_tensor(total).tolist() == [2] * 4
        if rank == 0:
            dist.irecv(received, 1)
            meet("posted")
            assert wait_tensor(received).tolist() == [2, 2]
        else:
            meet("posted")
            dist.send(total[:2], 0)
    assert registry_size() == before


@on_ranks(2)
def test_the_registry_keeps_no_finished_call(device):
    before = registry_size()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(tensor := torch.ones(4, device=device), async_op=True).wait()
        dist.all_reduce(tensor)
        assert functional.all_reduce(tensor, "sum", dist.group.WORLD).tolist() == [8] * 4
        assert registry_size() == before
        for _ in range(20):
            dist.all_reduce(tensor := torch.ones(4, device=device), async_op=True).get_future().wait()
            assert tensor.tolist() == [2] * 4
        assert registry_size() <= before + 2
        wait_tensor(tensor)
        dist.all_reduce(tensor := torch.ones(4, device=device), async_op=True).wait()
    dist.barrier()
    reference = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert registry_size() == before and (device != "cpu" or reference() is None)


@pytest.mark.parametrize("record_shapes", [False, True])
@on_ranks(2)
def test_the_profiler_shows_each_call_with_its_size_and_group(rank, device, record_shapes, tmp_path):
    group, ones = dist.new_group(group_desc="pair"), torch.ones(8, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=record_shapes) as run:
        dist.all_reduce(ones, group=group, async_op=True).wait()
        dist.all_gather(list(torch.zeros(2, 8, device=device)), ones, group)
        dist.recv(ones, 0, group) if rank else dist.send(ones, 1, group)
        dist.barrier(group)
    transfer = "recv of 8 float32 from rank 0" if rank else "send of 8 float32 to rank 1"
    names = [event.name for event in run.events()]
    for call in ("all_reduce of 8 float32", "all_gather of 16 float32", transfer, "barrier"):
        assert names.count(f"warpring:{call.split()[0]}") == 1 and f"{call} in group {group.group_name} (pair)" in names
    if record_shapes:
        run.export_chrome_trace(str(path := tmp_path / f"{rank}.json"))
        events = json.loads(path.read_text())["traceEvents"]
        facts = next(event["args"] for event in events if event["name"] == "warpring:all_gather")
        keys = ("In msg nelems", "Out msg nelems", "Group size", "Process Group Description", "Process Group Ranks")
        assert [facts[key] for key in keys] == [8, 16, 2, "pair", "[0, 1]"]


@on_ranks(3, "abb")
def test_sparse_tensors_are_reduced(rank, size, device):
    def sparse(rank):
        """Rank 0 has no entries, and the others have one row twice."""
        rows = torch.tensor([[rank, 4, rank][: 3 * bool(rank)]], dtype=torch.int64, device=device)
        return torch.sparse_coo_tensor(rows, values(rank, (rows.shape[1], 2), device), (6, 2), check_invariants=True)

    total = sum(sparse(other).to_dense() for other in range(size))
    dist.all_reduce(tensor := sparse(rank))
    same(tensor.to_dense(), total)
    (mean,) = dist.all_reduce(sparse(rank), dist.ReduceOp.AVG, async_op=True).get_future().wait()
    torch.testing.assert_close(mean.to_dense(), total / size)
    dist.all_reduce(tensor := sparse(0))
    assert tensor._nnz() == 0
    with pytest.raises(NotImplementedError, match="max of sparse"):
        dist.all_reduce(sparse(rank), dist.ReduceOp.MAX)
    with pytest.raises(warpring.Mismatch, match="rank 2.* another shape" if rank < 2 else "rank 0"):
        dist.all_reduce(torch.ones(3 + (rank == 2), device=device).to_sparse())


@on_ranks(2)
def test_ddp_trains_a_sparse_embedding(rank, device):
    layers = torch.nn.Sequential(torch.nn.Embedding(4, 1, sparse=True), torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.ones_(layers[1].weight)
    model = torch.nn.parallel.DistributedDataParallel(layers.to(device))
    for _ in range(3):
        model.zero_grad()
        model(torch.tensor([rank, 3], device=device)).sum().backward()
        assert layers[0].weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0, 1]


@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(3, "abb")
def test_one_tensor_may_be_listed_many_times(rank, size, device, is_async):
    def after(call):
        """Long enough to move in several pieces."""
        tensor = torch.full((300_000,), rank + 1.0, device=device)
        if work := call(tensor, async_op=is_async):
            work.wait()
        assert tensor.min() == tensor.max()
        return tensor[0].item()

    # Where it is several outputs, the last one wins.
    assert after(lambda x, **how: dist.all_gather([x] * size, x, **how)) == size
    assert after(lambda x, **how: dist.all_gather([x] * size, x * 2, **how)) == 2 * size
    assert after(lambda x, **how: dist.all_to_all([x] * size, [x] * size, **how)) == size
    assert after(lambda x, **how: dist.gather(x, None if rank else [x] * size, 0, **how)) == (
        rank + 1 if rank else size
    )
    assert after(lambda x, **how: dist.scatter(x, None if rank else [x] * size, 0, **how)) == 1
    assert after(lambda x, **how: dist.reduce_scatter(x, [x] * size, **how)) == 6
    assert after(lambda x, **how: dist.all_reduce_coalesced([x, x if rank else x.clone()], **how)) == 6
    parts = torch.arange(size, device=device) + 10 * rank
    dist.all_to_all(list(parts.split(1)), list(parts.split(1)))
    assert parts.tolist() == [rank + 10 * other for other in range(size)]
    dist.all_to_all_single(parts, parts)
    assert parts.tolist() == [other + 10 * rank for other in range(size)]


@on_ranks(2)
def test_splits_may_be_any_integers(rank):
    counts = [[1, 3], [0, 2]]
    for kind in numpy.array, torch.tensor, lambda rows: tuple(map(numpy.int32, rows)):
        coming, going = [row[rank] for row in counts], counts[rank]
        got = torch.empty(sum(coming), 8)
        dist.all_to_all_single(got, torch.full((sum(going), 8), float(rank)), kind(coming), kind(going))
        assert got[:, 0].tolist() == [0] * coming[0] + [1] * coming[1]


@on_ranks(2)
def test_a_group_s_own_methods_have_their_short_forms(rank):
    group, limit, MAX = dist.group.WORLD, datetime.timedelta(seconds=20), dist.ReduceOp.MAX

    def own():
        return torch.tensor([rank + 1.0])

    def after(call, *tensors):
        call(*tensors).wait()
        return torch.cat(tensors[0] if isinstance(tensors[0], list) else tensors[:1]).tolist()

    assert after(lambda x: group.broadcast(x, root=1), own()) == [2]
    assert after(lambda x: group.broadcast(x, 0, limit), own()) == [1]
    assert after(group.allreduce, own()) == [3]
    assert after(lambda x: group.allreduce(tensor=x, op=MAX, timeout=limit), own()) == [2]
    assert after(lambda x: group.allreduce(x, MAX), [own()]) == [2]
    assert after(lambda x: group.reduce(x, 0, MAX), own()) == [2]
    assert after(group.allgather, [own(), own()], own()) == [1, 2]
    assert after(lambda to, x: group.gather(to, x, 1), [own(), own()], own()) == [[1, 1], [1, 2]][rank]
    assert after(lambda to, xs: group.scatter(to, xs, root=1), own(), [own(), -own()]) == [[2], [-2]][rank]
    assert after(lambda to, xs: group.reduce_scatter(to, xs, op=MAX), own(), [own(), -own()]) == [[2], [-1]][rank]
    assert after(lambda to, x: group.alltoall_base(to, x, [], [], limit), torch.zeros(2), own().repeat(2)) == [1, 2]
    assert group.barrier(limit).wait() and group.barrier().wait()
    with pytest.raises(TypeError, match="takes options, or root, timeout"):
        group.broadcast(own(), source=1)


@on_ranks(2)
def test_a_sharded_tensor_on_the_cpu_is_gathered(rank):
    from torch.distributed._shard import _shard_tensor, sharding_spec

    whole = values(0, (4, 4), "cpu")
    sharded = _shard_tensor(whole, sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]))
    sharded.gather(out=(gathered := None if rank else torch.zeros(4, 4)))
    assert rank or gathered.equal(whole)
