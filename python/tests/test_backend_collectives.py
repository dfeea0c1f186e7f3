"""Each collective against a reference that every rank computes for itself."""

import datetime
import functools
import logging
import queue

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from backend_ranks import meet, on_ranks, retire_ranks, same, values  # noqa: F401

import warpring
from warpring.torch._layout import islands_of, machine_identity

# One machine, and two with uneven shares of the ranks.
WORLDS = (3, "abb")
Op = dist.ReduceOp
FOLDS = [(Op.SUM, torch.add), (Op.PRODUCT, torch.mul), (Op.MIN, torch.minimum), (Op.MAX, torch.maximum)]
BITWISE_FOLDS = [(Op.BAND, torch.bitwise_and), (Op.BOR, torch.bitwise_or), (Op.BXOR, torch.bitwise_xor)]


def everyones(size, shape, device, dtype=torch.float32):
    return [values(rank, shape, device, dtype) for rank in range(size)]


@on_ranks(1, *WORLDS)
def test_all_reduce(rank, size, device):
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        inputs = everyones(size, 1001, device, dtype)
        for op, fold in FOLDS + (BITWISE_FOLDS if dtype is torch.int64 else []):
            dist.all_reduce(tensor := inputs[rank].clone(), op)
            same(tensor, functools.reduce(fold, inputs))
    inputs = everyones(size, (700, 1000), device)
    dist.all_reduce(tensor := inputs[rank].clone(), Op.AVG)
    torch.testing.assert_close(tensor, sum(inputs) / size)
    dist.all_reduce(tensor := inputs[rank].clone(), dist._make_nccl_premul_sum(0.25))
    same(tensor, sum(inputs) / 4)
    dist.all_reduce(tensor := torch.tensor([7 * (rank == 0)], device=device), Op.AVG)
    assert tensor.item() == 7 // size
    dist.all_reduce(flags := torch.tensor([rank == 0, True, False], device=device))
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]


@on_ranks(*WORLDS)
def test_strided_empty_and_trainable_tensors(rank, size, device):
    inputs = everyones(size, (6, 10), device)
    tensor, expected = inputs[rank].clone(), inputs[rank].clone()
    dist.all_reduce(tensor[:, ::2])
    expected[:, ::2] = sum(inputs)[:, ::2]
    same(tensor, expected)
    dist.all_reduce(torch.empty(0, device=device))
    dist.broadcast(parameter := torch.nn.Parameter(inputs[rank].clone().t()), size - 1)
    same(parameter.data, inputs[-1].t())
    dist.all_gather_into_tensor(whole := torch.zeros(10, size * 6, device=device).t(), inputs[rank])
    same(whole, torch.cat(inputs))
    with torch.inference_mode():
        dist.all_reduce(tensor := inputs[rank].short().t(), async_op=True).wait()
    same(tensor, sum(inputs).short().t())


@on_ranks(*WORLDS)
def test_collectives_with_a_root(rank, size, device):
    inputs = everyones(size, (5, 7), device)
    for root in (0, size - 1):
        dist.broadcast(tensor := inputs[rank].clone(), root)
        same(tensor, inputs[root])
        dist.reduce(tensor := inputs[rank].clone(), root)
        same(tensor, sum(inputs) if rank == root else inputs[rank])
        dist.scatter(tensor := torch.zeros_like(tensor), inputs if rank == root else None, root)
        same(tensor, inputs[rank])
        parts = [torch.zeros_like(tensor) for _ in inputs] if rank == root else None
        dist.gather(inputs[rank], parts, root)
        same(parts, inputs if rank == root else None)
        if hasattr(dist, "gather_single"):
            whole = torch.zeros(size * 5, 7, device=device) if rank == root else None
            dist.gather_single(inputs[rank], whole, root)
            same(whole, torch.cat(inputs) if rank == root else None)


@on_ranks(*WORLDS)
def test_all_gather(rank, size, device):
    uneven = [values(other, 3 * other + 1, device) for other in range(size)]
    dist.all_gather(parts := [torch.zeros_like(part) for part in uneven], uneven[rank])
    same(parts, uneven)
    parts = [part * (other == rank) for other, part in enumerate(uneven)]
    dist.all_gather(parts, parts[rank])
    same(parts, uneven)
    inputs, whole = everyones(size, 9, device), torch.zeros(size * 9, device=device)
    dist.all_gather_into_tensor(whole, whole.chunk(size)[rank].copy_(inputs[rank]))
    same(whole, torch.cat(inputs))
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": other} for other in range(size)]


@on_ranks(*WORLDS)
def test_reduce_scatter(rank, size, device):
    inputs = everyones(size, size * (size + 1) * 2, device)
    dist.reduce_scatter_tensor(output := torch.zeros((size + 1) * 2, device=device), inputs[rank], Op.AVG)
    torch.testing.assert_close(output, (sum(inputs) / size).chunk(size)[rank])
    lengths = [4 * (other + 1) for other in range(size)]
    dist.reduce_scatter(output := torch.zeros(lengths[rank], device=device), list(inputs[rank].split(lengths)))
    same(output, sum(inputs).split(lengths)[rank])


@on_ranks(*WORLDS)
def test_all_to_all(rank, size, device):
    def part(source, destination):
        return values(source * size + destination, ((source + 2 * destination) % 4, 3), device)

    going, coming = [part(rank, other) for other in range(size)], [part(other, rank) for other in range(size)]
    dist.all_to_all(parts := [torch.zeros_like(each) for each in coming], going)
    same(parts, coming)
    whole = torch.zeros_like(torch.cat(coming))
    dist.all_to_all_single(whole, torch.cat(going), [*map(len, coming)], [*map(len, going)])
    same(whole, torch.cat(coming))
    inputs = everyones(size, (size, 4), device)
    dist.all_to_all_single(whole := torch.zeros(size, 4, device=device), inputs[rank])
    same(whole, torch.stack([each[rank] for each in inputs]))


@on_ranks(2)
def test_coalesced_and_functional_collectives(rank, size, device):
    inputs, world = everyones(size, 8, device), dist.group.WORLD
    tensors = [inputs[rank].clone(), inputs[rank].long()]
    with dist._coalescing_manager(device=torch.device(device), async_ops=True) as block:
        for tensor in tensors:
            dist.all_reduce(tensor)
    block.wait()
    same(tensors, [sum(inputs), sum(inputs).long()])
    lists = [[torch.zeros(length, device=device) for length in (8, 3)] for _ in inputs]
    dist.all_gather_coalesced(lists, [inputs[rank], inputs[rank][:3]])
    same(lists, [[each, each[:3]] for each in inputs])
    same(functional.all_reduce(inputs[rank], "sum", world) + 0, sum(inputs))
    same(functional.all_gather_tensor(inputs[rank], 0, world) + 0, torch.cat(inputs))
    same(functional.reduce_scatter_tensor(inputs[rank], "sum", 0, world) + 0, sum(inputs).chunk(size)[rank])
    swapped = torch.cat([each.chunk(size)[rank] for each in inputs])
    same(functional.all_to_all_single(inputs[rank], None, None, world) + 0, swapped)


@on_ranks(2)
def test_async_calls_return_before_the_peer_comes_and_run_in_order(rank, size, device):
    inputs = everyones(size, 100, device)
    first, second, total = inputs[rank].clone(), inputs[rank].clone(), sum(inputs)
    # Joining waits for the peer, and so does a kernel's first launch behind a pending collective.
    dist.all_reduce(inputs[rank].clone(), async_op=True).wait()
    dist.broadcast(inputs[rank].clone(), 1)
    if rank == 1:
        meet("queued")
    works = [dist.all_reduce(first, async_op=True), dist.broadcast(second, 1, async_op=True)]
    if rank == 0:
        assert not works[0].is_completed()
        with pytest.raises(TimeoutError):
            works[0].wait(datetime.timedelta(milliseconds=20))
        meet("queued")
    doubled = works[0].get_future().then(lambda future: future.value()[0] * 2)
    same(doubled.wait(), total * 2)
    dist.all_reduce(third := inputs[rank].clone())
    assert works[1].wait()
    same([first, second, third], [total, inputs[1], total])
    dist.barrier(async_op=True).wait()
    assert all(work.is_completed() for work in works)


@on_ranks(2)
def test_callbacks_take_their_turns_in_the_order_of_attachment(rank):
    attachments = [
        lambda future, start: future.then(start),
        lambda future, start: future.add_done_callback(start),
        lambda future, start: future.then(lambda _: None).then(start),
        lambda future, start: torch.futures.collect_all([future]).then(start),
    ]
    for number, attach in enumerate(attachments):
        tensors, chained = [torch.full((4,), 10.0**power) for power in range(4)], queue.SimpleQueue()
        # Rank 0 attaches before the first call can finish, and rank 1 after both have.
        if rank == 1:
            meet(f"attached {number}")
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:2]]
        if rank == 1:
            works[1].wait()
        attach(works[0].get_future(), lambda _: chained.put(dist.all_reduce(tensors[2], async_op=True)))  # noqa: B023
        last = dist.all_reduce(tensors[3], async_op=True)
        if rank == 0:
            meet(f"attached {number}")
        last.wait(), chained.get().wait()
        assert [tensor[0].item() for tensor in tensors] == [2, 20, 200, 2000]


@on_ranks(2)
def test_a_queued_call_s_tensors_may_be_given_other_memory(rank, device):
    dist.all_reduce(torch.ones(1, device=device))
    if rank == 1:
        meet("swapped")
    source, target = torch.full((1 << 20,), rank + 1.0, device=device), torch.zeros(1 << 21, device=device)
    gathered, work = target.detach(), dist.all_gather_into_tensor(target, source, async_op=True)
    source.data = target.data = torch.empty(1, device=device)
    others = [torch.full((1 << 20,), 7.0, device=device) for _ in range(3)]
    if rank == 0:
        meet("swapped")
    work.wait()
    assert gathered.view(2, -1).unique(dim=1).tolist() == [[1], [2]] and others


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@on_ranks(2, "ab")
def test_every_pair_of_byte_floats_is_reduced_in_f32_and_rounded_once(rank, device, dtype):
    codes = torch.cartesian_prod(*[torch.arange(256, dtype=torch.uint8)] * 2).T.contiguous().view(dtype)
    (a, b), largest = codes.float(), torch.finfo(dtype).max
    Op = dist.ReduceOp
    for op, wide in (Op.SUM, a + b), (Op.AVG, (a + b) / 2), (Op.PRODUCT, a * b), (Op.MAX, torch.maximum(a, b)):
        dist.all_reduce(tensor := codes[rank].to(device, copy=True), op)
        found, fits = tensor.cpu().float(), wide.abs() <= largest
        same(found[fits], wide.to(dtype).float()[fits])
        assert not found[~(wide.abs() < 1.25 * largest)].isfinite().any()


@on_ranks(2)
def test_a_callback_may_wait_for_a_collective_of_its_own(rank):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if rank == 1:
        meet("chained")
    future = dist.all_reduce(torch.ones(3), async_op=True).get_future().then(again)
    if rank == 0:
        meet("chained")
    same(future.wait(), torch.full((3,), 4.0))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"])
@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(2)
def test_a_graph_replays_a_collective(rank, device, is_async):
    dist.all_reduce(tensor := torch.zeros(1000, device=device))
    dist.barrier()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        if work := dist.all_reduce(tensor, async_op=is_async):
            work.wait()
    for step in range(3):
        tensor.fill_(step + rank)
        graph.replay()
        assert tensor.tolist() == [2 * step + 1] * 1000


@on_ranks(4, "aabb")
def test_sub_groups(rank, device):
    members = [[0, 2], [1, 2, 3]]
    for ranks, group in zip(members, [dist.new_group(ranks) for ranks in members], strict=True):
        if rank in ranks:
            dist.all_reduce(tensor := torch.tensor([rank], device=device), group=group)
            assert tensor.item() == sum(ranks)
            dist.broadcast(tensor.fill_(rank), ranks[-1], group)
            assert tensor.item() == ranks[-1]
            dist.destroy_process_group(group)


@on_ranks(9)
def test_more_ranks_than_one_group_holds(rank, size):
    dist.all_reduce(tensor := torch.tensor([1 << rank]))
    assert tensor.item() == (1 << size) - 1


@on_ranks("aba")
def test_the_path_is_logged():
    records, logger = [], logging.getLogger("warpring.torch")
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    dist.new_group()
    logger.removeHandler(handler)
    assert "warpring inside each of [[0, 2], [1]], and Gloo between them" in records[0].getMessage()


def test_a_crowded_machine_is_split_evenly():
    assert islands_of([*"a" * 9, "b"]) == [[0, 1, 2, 3], [4, 5, 6, 7, 8], [9]]


def test_processes_with_different_folders_of_names_are_on_different_machines(tmp_path, monkeypatch):
    first = machine_identity()
    (tmp_path / "alias").symlink_to(tmp_path)
    monkeypatch.setenv("WARPRING_DIR", str(tmp_path / "alias"))
    assert machine_identity() == first
    monkeypatch.setenv("WARPRING_DIR", str(tmp_path / "other"))
    assert machine_identity() != first


@on_ranks(2)
def test_a_saved_tensor_may_be_reduced_and_received_as_with_the_other_backends(rank):
    saved = torch.ones(2, 2, requires_grad=True).exp()
    dist.all_reduce(saved.detach())
    dist.broadcast(saved.detach().t(), 0)
    dist.recv(saved.detach(), 0) if rank else dist.send(saved.detach(), 1)
    saved.sum().backward()


@on_ranks(2, "ab")
def test_averages_do_not_wrap_and_a_nan_wins(rank, device):
    dist.all_reduce(small := torch.tensor([100], dtype=torch.int8, device=device), dist.ReduceOp.AVG)
    dist.all_reduce(most := torch.tensor([torch.nan, 1.0, 2.0], device=device).roll(rank), dist.ReduceOp.MAX)
    assert small.item() == 100 and most.isnan().tolist() == [True, True, False] and most[2] == 2


@on_ranks(2)
def test_the_group_s_short_forms_work_and_rows_are_not_cut(rank):
    dist.group.WORLD.allreduce(total := torch.ones(3)).wait()
    dist.group.WORLD.allreduce([most := torch.tensor([rank])], dist.ReduceOp.MAX).wait()
    assert total.tolist() == [2] * 3 and most.item() == 1
    with pytest.raises(ValueError, match="3 rows do not divide"):
        dist.all_to_all_single(torch.zeros(3, 2), torch.zeros(3, 2))


@on_ranks(2)
def test_a_coalesced_call_with_one_bad_argument_moves_nothing(rank, device):
    tensors = [torch.full((3,), rank + 1.0, device=device), torch.ones(6, device=device)[::2]]
    with pytest.raises(ValueError, match="expanded"):
        dist.all_reduce_coalesced([*tensors, torch.ones(1, device=device).expand(3)])
    dist.all_reduce_coalesced(tensors)
    assert [tensor.tolist() for tensor in tensors] == [[3] * 3, [2] * 3]


@pytest.mark.parametrize("longest", [40, 700_001])
@on_ranks(2, 3)
def test_coalesced_calls_of_ragged_tensors_are_exact(rank, size, device, longest):
    lengths = [1, 0, 7, longest, 8, 1025, longest // 3] + ([2] * 300 if longest < 100 else [])

    def ragged(owner, times=1, dtype=torch.bfloat16):
        return [
            values(owner + at, times * length + at % 3, device, dtype)[at % 3 :] for at, length in enumerate(lengths)
        ]

    def coalesced(call, *lists):
        with dist._coalescing_manager():
            for arguments in zip(*lists, strict=True):
                call(*arguments)

    everyone = range(size)
    for dtype in torch.bfloat16, torch.int8:
        coalesced(dist.all_reduce, sums := ragged(rank, 1, dtype))
        same(sums, [sum(parts) for parts in zip(*(ragged(owner, 1, dtype) for owner in everyone), strict=True)])
    coalesced(dist.all_gather_into_tensor, wholes := ragged(99, size), ragged(rank))
    same(wholes, [torch.cat(parts) for parts in zip(*map(ragged, everyone), strict=True)])
    coalesced(dist.reduce_scatter_tensor, own := ragged(99), ragged(rank, size))
    totals = [sum(parts) for parts in zip(*(ragged(owner, size) for owner in everyone), strict=True)]
    same(own, [total.view(size, length)[rank] for total, length in zip(totals, lengths, strict=True)])


@on_ranks(2)
def test_coalesced_tensors_may_overlap(rank, device):
    whole = torch.ones(8, device=device)
    with dist._coalescing_manager():
        for part in (whole[:5], whole[3:]) if rank else (whole[:5], whole[3:].clone()):
            dist.all_reduce(part)
    assert whole.tolist() == [2] * 5 + [1 + rank] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"])
@on_ranks(2)
def test_coalesced_lists_that_differ_are_a_mismatch(rank, device):
    with pytest.raises(warpring.Mismatch, match="2 coalesced all_reduce"):
        with dist._coalescing_manager():
            for length in (4, 8)[:: 1 - 2 * rank]:
                dist.all_reduce(tensor := torch.ones(length, device=device))
        tensor.tolist()
