"""`Shard` and `assemble`. Expected values come from PyTorch's own indexing of the wholes."""

import asyncio
import gc
import itertools
import pickle
import random
import threading
import time
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist
from backend_ranks import on_ranks, retire_ranks  # noqa: F401
from conftest import LONG, SHORT

import warpring
from warpring import Mismatch, Shard, assemble, assemble_async

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
OTHERS = [torch.int8, torch.int16, torch.int64, torch.bool, torch.complex128]


@pytest.fixture
def rings(ring):
    return lambda count, *arguments, **options: zip(*(ring(*arguments, **options) for _ in range(count)), strict=True)


def part_of(whole, *box):
    box = (*box, *(slice(0, size) for size in whole.shape[len(box) :]))
    return Shard(whole[box], [side.start for side in box], whole.shape)


def share_rows(senders, whole, tag=None, key="w"):
    rows = len(whole) // len(senders)
    return [tx.share({key: part_of(whole, slice(at * rows, (at + 1) * rows))}, tag) for at, tx in enumerate(senders)]


def bits(tensor):
    return tensor.cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def random_boxes(rng, box, count):
    """They tile it, unevenly, and some are empty."""
    if count == 1 or not box:
        return [box] * count
    dim, first = rng.randrange(len(box)), rng.randrange(1, count)
    cut = rng.randint(box[dim].start, box[dim].stop)
    halves = [(*box[:dim], side, *box[dim + 1 :]) for side in (slice(box[dim].start, cut), slice(cut, box[dim].stop))]
    return random_boxes(rng, halves[0], first) + random_boxes(rng, halves[1], count - first)


def random_view(rng, shape):
    """The shape of a larger tensor, and how to find one of `shape` in that."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
    steps, starts = [rng.choice([1, 1, 1, 2]) for _ in shape], [rng.choice([0, 0, 1, 8]) for _ in shape]
    box = tuple(slice(at, at + shape[dim] * step, step) for dim, at, step in zip(order, starts, steps, strict=True))
    back = sorted(range(len(shape)), key=order.__getitem__)
    return [side.stop + rng.choice([0, 0, 8]) for side in box], lambda fused: fused[box].permute(back)


def test_random_pairs_of_layouts_are_exact(rings, device):
    all_senders, all_receivers = rings(5, device)
    pool = warpring.MemoryPool(device)
    for seed in range(10_000 if device == "cpu" else 500):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        count = rng.randint(1, 5)
        states, target, checks = [{} for _ in range(count)], {}, []
        for key in rng.sample(["a", "it's", 3, ("b", 1)], rng.randint(1, 2)):
            dims = rng.choice([0, 1, 2, 2, 3, 4, 5])
            shape = [rng.choice([0, *[1, 2, 3, 7] * 4, *[16, 40, 96] * 3 * (dims < 3)]) for _ in range(dims)]
            sent = rng.choice(FLOATS + OTHERS)
            dtype = rng.choice(FLOATS) if sent in FLOATS and rng.random() < 0.5 else sent
            whole = (torch.randn(shape, generator=generator) * 20).to(sent)
            everything = tuple(slice(0, size) for size in shape)
            # The others have a replica of some box, or lack the key.
            boxes = random_boxes(rng, everything, rng.randint(1, count))
            boxes += [rng.choice([None, everything, *boxes]) for _ in range(count - len(boxes))]
            for state, box in zip(states, rng.sample(boxes, count), strict=True):
                if box is not None:
                    part = whole[box]
                    local = pool.empty(part.shape, sent).copy_(part) if rng.random() < 0.5 else part.to(device)
                    state[key] = local if box is everything else Shard(local, [side.start for side in box], shape)
            box = rng.choice(random_boxes(rng, everything, rng.randint(1, 3)))
            size, find = random_view(rng, whole[box].shape)
            expected = torch.ones(size).to(dtype)
            fused = expected.to(device, copy=True)
            find(expected).copy_(whole[box])
            target[key] = Shard(find(fused), [side.start for side in box], shape)
            checks.append((fused, expected))
        for tx, state in zip(all_senders, states, strict=False):
            (tx.send if rng.random() < 0.1 else tx.share)(state, seed)
        assert assemble(all_receivers[:count], target, cast=True) == seed
        assert all(bits(found).equal(bits(expected)) for found, expected in checks), seed


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_cast_gives_pytorch_s_value_for_every_bfloat16(ring, device, dtype):
    (tx, rx), values = ring(device), torch.arange(1 << 16, dtype=torch.int32).short().view(torch.bfloat16)
    # PyTorch's releases differ on what is too large for a float8.
    values = values[~(values.abs() > torch.finfo(dtype).max)] if dtype.itemsize == 1 else values
    tx.share(values.to(device))
    assemble(rx, found := torch.empty(values.shape, dtype=dtype, device=device), cast=True)
    torch.testing.assert_close(found.cpu().double(), values.to(dtype).double(), rtol=0, atol=0, equal_nan=True)


def test_rows_fill_the_columns_of_a_fused_weight(rings, device):
    (senders, receivers), pool = rings(4, device), warpring.MemoryPool(device)
    wholes = {key: pool.empty((rows, 1024), torch.float32).normal_() for key, rows in {"q": 2048, "k": 512}.items()}
    for at, tx in enumerate(senders):
        rows = {key: slice(at * len(whole) // 4, (at + 1) * len(whole) // 4) for key, whole in wholes.items()}
        loan = tx.share({"layers": [{key: part_of(wholes[key], rows[key]) for key in wholes}], "unwanted": b"x"})
    fused = torch.zeros(2560, 512, dtype=torch.bfloat16, device=device)
    layer = {"q": Shard(fused[:2048], (0, 512), (2048, 1024)), "k": Shard(fused[2048:], (0, 512), (512, 1024))}
    assert assemble(receivers, {"layers": [layer], "step": 3}, cast=True) is None
    loan.wait()
    assert fused.equal(torch.cat([*wholes.values()])[:, 512:].bfloat16())


@pytest.mark.gpu
def test_an_update_takes_no_memory_on_the_gpu(rings):
    (senders, receivers), pool = rings(4, "cuda:0"), warpring.MemoryPool("cuda:0")
    whole, half = pool.empty((16384, 4096), torch.float32).normal_(), torch.zeros(16384, 2048, device="cuda").half()
    torch.cuda.reset_peak_memory_stats()
    used = lambda: torch.cuda.max_memory_reserved() + warpring._native.shared_gpu_bytes()  # noqa: E731
    share_rows(senders, whole)
    [rx.peek() for rx in receivers]
    before = used()
    assemble(receivers, {"w": Shard(half, (0, 0), whole.shape)}, cast=True)
    assert used() - before < 16 << 20 and half.equal(whole[:, :2048].half())


@pytest.mark.parametrize("sender, receiver", [("cpu", "cpu"), *itertools.product(["cpu", "cuda:0"], ["cuda:0"])])
@pytest.mark.parametrize("rows", [4, 4096])
def test_values_cross_between_the_host_and_a_gpu(rings, device, sender, receiver, rows):
    if device == "cpu" and "cuda:0" in (sender, receiver):
        pytest.skip("the ends need a GPU")
    (senders, receivers), whole = rings(2, device), torch.randn(rows, 33)
    share_rows(senders, whole.to(sender))
    share_rows(senders, whole.to(receiver))
    assemble(receivers, {"w": (there := torch.zeros(rows, 33, device=receiver).half())}, cast=True)
    assemble(receivers, {"w": (back := torch.zeros(rows, 33, device=sender))})
    assert there.cpu().equal(whole.half()) and back.cpu().equal(whole)


def test_numpy_views_with_any_strides_are_filled(rings):
    (senders, receivers), whole = rings(2), numpy.arange(24.0).reshape(4, 6)
    share_rows(senders, whole)
    room = numpy.zeros((6, 8))
    assemble(receivers, {"w": room[::-1, ::2].T})
    assert (room[::-1, ::2].T == whole).all() and not room[:, 1::2].any()


WHOLE = torch.arange(1.0, 25).view(4, 6)
TOP, BOTTOM = {"w": part_of(WHOLE, slice(0, 2))}, {"w": part_of(WHOLE, slice(2, 4))}


@pytest.mark.parametrize(
    "second, tag, text",
    [
        ({"w": part_of(WHOLE, slice(3, 4))}, 1, r"at target\['w'\]: no message has \[2:3, 0:6\] of \[4, 6\]"),
        ({"v": WHOLE}, 1, r"at target\['w'\]: no message has \[2:4, 0:6\]"),
        ({"w": Shard(WHOLE[2:], (2, 0), (5, 6))}, 1, r"`ring1`: at target\['w'\]: expected a whole of \[4, 6\]"),
        ({"w": WHOLE[2:]}, 1, r"expected a whole of \[4, 6\], .* \[2, 6\] in all"),
        ({"w": part_of(WHOLE.double(), slice(2, 4))}, 1, "expected float32, but .* float64, and `cast` is off"),
        ({"w": part_of(WHOLE.int(), slice(2, 4))}, 1, "expected float32, but the message has int32$"),
        (BOTTOM, 2, "`ring1`: its message has tag 2, and that of `ring0` has tag 1"),
        (BOTTOM, None, "has no tag"),
        (b"stop", 1, "`ring1`: expected arrays"),
    ],
)
@pytest.mark.parametrize("give", ["send", "share"])
def test_a_mismatch_changes_nothing_and_takes_nothing(rings, device, give, second, tag, text):
    senders, receivers = rings(2, device)
    target = {"early": torch.zeros(3, device=device), "w": torch.zeros(4, 6, device=device)}
    getattr(senders[0], give)({"early": torch.ones(3), **TOP}, 1)
    getattr(senders[1], give)(second, tag)
    for _ in range(2):
        with pytest.raises(Mismatch, match=text):
            assemble(receivers, target)
    assert not any(tensor.any() or tensor._version for tensor in target.values())
    assert type(receivers[1].recv()) is type(second)
    senders[1].share(BOTTOM, 1)
    assert assemble(receivers, target) == 1 and target["w"].cpu().equal(WHOLE) and target["w"]._version


def test_a_key_that_no_message_has_needs_partial(rings, device):
    (senders, receivers), target = rings(2, device), {key: torch.zeros(4, 6, device=device) for key in "wv"}
    share_rows(senders, WHOLE)
    with pytest.raises(Mismatch, match=r"target\['v'\].*none has that key"):
        assemble(receivers, target)
    assemble(receivers, target, partial=True)
    assert target["w"].cpu().equal(WHOLE) and not target["v"].any()
    senders[0].share(TOP), senders[1].share({})
    with pytest.raises(Mismatch, match="no message has"):
        assemble(receivers, target, partial=True)


def test_a_tied_weight_needs_only_one_of_its_keys(rings):
    (senders, receivers), tied = rings(2), torch.zeros(4, 6)
    share_rows(senders, WHOLE, key="embedding")
    assemble(receivers, {"embedding": tied, "head": tied})
    assert tied.equal(WHOLE)


def test_the_plan_follows_a_change_on_either_side(rings, device):
    (senders, receivers), targets = rings(2, device), [torch.zeros(4, 6, device=device) for _ in range(2)]
    for step, (order, target) in enumerate(itertools.product([senders, senders, senders[::-1]], targets + targets[:1])):
        share_rows(order, (WHOLE + step).to(device))
        assemble(receivers, {"w": target})
        assert target.cpu().equal(WHOLE + step)


def test_messages_of_one_length_are_told_apart(ring):
    (tx, rx), target = ring(), {"a": torch.zeros(4), "b": torch.zeros(4)}
    for step, keys in enumerate(["ab", "ab", "ba", "ab"]):
        tx.share({keys[0]: torch.full((4,), step + 0.5), keys[1]: torch.full((4,), -1.0)}, step)
        assert assemble(rx, target) == step and target[keys[0]].eq(step + 0.5).all() and target[keys[1]].eq(-1).all()


def test_one_thread_may_send_each_more_than_its_ring_holds(peer, device):
    sender = peer(f"""
        import torch
        ends = [warpring.Producer.create(name, device={device!r}, slots=2, slot_bytes=4096) for name in "ab"]
        whole = torch.arange(200_000.0, device={device!r}).view(2, -1)
        for at in 1, 0:
            ends[at].send(warpring.Shard(whole[at : at + 1], (at, 0), whole.shape))
        for end in ends:
            end.close()
    """)
    receivers = [warpring.Consumer.open(name, LONG) for name in "ab"]
    assemble(receivers, found := torch.zeros(2, 100_000, device=device), LONG / 3)
    assert found.cpu().flatten().equal(torch.arange(200_000.0))
    sender.finish()


def test_a_model_of_50_000_tensors_goes_through_a_default_ring(ring, device, caplog):
    (tx, rx), whole = ring(device), warpring.MemoryPool(device).empty((50_000, 8), torch.float32).normal_()
    found, key = torch.zeros(50_000, 4, device=device), "model.layers.{}.mlp.experts.down_proj.weight".format
    tx.share({key(at): row for at, row in enumerate(whole)})
    assemble(rx, {key(at): Shard(row, [4], [8]) for at, row in enumerate(found)})
    assert found.equal(whole[:, 4:]) and "in no pool" not in caplog.text


def test_a_late_sender_is_named_and_nothing_is_lost(rings, device):
    (senders, receivers), found = rings(2, device), torch.zeros(4, 6, device=device)
    senders[0].share(TOP)
    with pytest.raises(TimeoutError, match="ring1"):
        assemble(receivers, {"w": found}, SHORT)
    senders[1].share(BOTTOM)
    assemble(receivers, {"w": found})
    assert found.cpu().equal(WHOLE)


def test_a_close_on_another_thread_ends_the_wait(rings):
    _, receivers = rings(2)
    threading.Timer(SHORT, receivers[1].close).start()
    with pytest.raises(warpring.Closed):
        assemble(receivers, torch.zeros(1))


@pytest.mark.kills
@pytest.mark.parametrize("has_shared", [False, True])
def test_a_killed_sender_leaves_one_whole_version(ring, peer, device, has_shared):
    sender = peer(f"""
        import torch
        tx, rows = warpring.Producer.create("far", device={device!r}), torch.full((2, 6), 5.0, device={device!r})
        tx.wait_for_consumers(1, 60)
        if {has_shared}:
            tx.share({{"w": warpring.Shard(rows, (2, 0), (4, 6))}})
            tx.synchronize()
        print("ready")
        time.sleep(60)
    """)
    (tx, near), far, found = ring(device), warpring.Consumer.open("far", LONG), torch.zeros(4, 6, device=device)
    sender.hear(), sender.process.kill(), sender.process.wait()
    if has_shared:
        tx.share(TOP)
        assemble([near, far], {"w": found})
        assert found[:2].cpu().equal(WHOLE[:2]) and found[2:].eq(5).all()
    before = found.clone()
    # The living one may be waiting for the dead one, and so never send.
    with pytest.raises(warpring.PeerDied, match="far"):
        assemble([near, far], {"w": found})
    assert found.equal(before)


def test_bad_arguments_are_named(rings):
    (senders, receivers), frozen = rings(2), numpy.zeros((4, 6))
    frozen.flags.writeable = False
    share_rows(senders, WHOLE)
    for call, kind, text in [
        (lambda: Shard(WHOLE, (1, 0), (4, 6)), ValueError, r"\[4, 6\] at \[1, 0\] does not lie in a whole of \[4, 6\]"),
        (lambda: Shard(WHOLE, (0,), (4, 6)), ValueError, "does not lie"),
        (lambda: Shard(WHOLE, (-1, 0), (9, 9)), ValueError, "each of offsets must be from 0"),
        (lambda: Shard(WHOLE, (0, 0.5), (9, 9)), TypeError, "must be an integer"),
        (lambda: Shard(WHOLE[0], 0, 6), TypeError, "a number for each dimension"),
        (lambda: Shard([1], [0], [1]), TypeError, "not a list"),
        (lambda: Shard(TOP["w"], [0], [1]), TypeError, "not a Shard"),
        (lambda: assemble([], {}), ValueError, "no consumer"),
        (lambda: assemble(senders, {}), TypeError, "not a Producer"),
        (lambda: assemble(receivers * 2, {}), ValueError, "`ring0` is given twice"),
        (lambda: assemble(receivers, {"w": frozen}), ValueError, r"target\['w'\] .* read-only"),
        (lambda: assemble(receivers, {"w": torch.zeros(6).expand(4, 6)}), ValueError, "expanded"),
        (lambda: assemble(receivers, {"w": torch.zeros(2, dtype=torch.cfloat).conj()}), ValueError, "conjugated"),
        (lambda: assemble(receivers, torch.nn.Linear(1, 1)), TypeError, "Linear"),
        (lambda: assemble(receivers, {"step": 1}), ValueError, "no array"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assemble(receivers, {"w": (found := torch.zeros(4, 6))})
    assert found.equal(WHOLE)


def test_a_shard_is_a_plain_value_elsewhere(ring):
    (tx, rx), top = ring(), TOP["w"]
    again = pickle.loads(pickle.dumps(top))
    assert (again.offsets, again.whole_shape) == ((0, 0), (4, 6)) and again.array.equal(WHOLE[:2])
    tx.send(top), tx.send(top)
    assert rx.recv().equal(WHOLE[:2])
    with pytest.raises(Mismatch, match=r"expected \[2:4, 0:6\]"):
        rx.recv_into(Shard(torch.zeros(2, 6), (2, 0), (4, 6)))
    rx.recv_into(found := Shard(torch.zeros(2, 6), (0, 0), (4, 6)))
    assert found.array.equal(WHOLE[:2])
    found.array.resize_(5, 6)
    with pytest.raises(ValueError, match="does not lie"):
        tx.share(found)
    tensor = torch.zeros(2)
    tensor.shard, watch = Shard(tensor, [0], [2]), weakref.ref(tensor)
    del tensor
    gc.collect()
    assert watch() is None


@pytest.mark.parametrize("give", ["send_async", "share_async"])
def test_an_engine_assembles_under_asyncio(rings, device, give):
    (senders, receivers), found = rings(2, device, slots=2), torch.zeros(4, 6, device=device)

    async def trainer(at):
        for step in range(20):
            await asyncio.sleep(0.002 * (step % 3 == at))
            part = part_of((WHOLE + step).to(device), slice(2 * at, 2 * at + 2))
            loan = await getattr(senders[at], give)({"w": part}, step)
        await (loan.wait_async() if loan else senders[at].flush_async())

    async def engine():
        for step in range(20):
            assert await assemble_async(receivers, {"w": found}) == step and found.cpu().equal(WHOLE + step)

    async def main():
        await asyncio.gather(engine(), trainer(0), trainer(1))

    asyncio.run(main())


def test_asynchronous_calls_that_give_up_have_done_nothing(rings, device):
    (senders, receivers), found = rings(2, device, slots=2), torch.zeros(4, 6, device=device)

    async def main():
        loans = [await senders[0].share_async(TOP, tag) for tag in range(2)]
        for call, text in [
            (senders[0].share_async(TOP, 9, timeout=SHORT), "room"),
            (loans[0].wait_async(SHORT), "30ms"),
            (assemble_async(receivers, {"w": found}, SHORT), "ring1"),
            (asyncio.wait_for(assemble_async(receivers, {"w": found}), SHORT), None),
        ]:
            with pytest.raises(TimeoutError, match=text):
                await call
        calls = [asyncio.create_task(assemble_async(receivers, {"w": found})) for _ in range(2)]
        spent = time.thread_time()
        await asyncio.sleep(0.5)
        assert time.thread_time() - spent < 0.25 and not found.any()
        for tag in range(2):
            await senders[1].share_async(BOTTOM, tag)
        assert await asyncio.gather(*calls) == [0, 1] and found.cpu().equal(WHOLE)
        await loans[1].wait_async()
        senders[1].abort()
        with pytest.raises(warpring.PeerDied):
            await assemble_async(receivers, {"w": found})
        loan = await senders[0].share_async(TOP)
        receivers[0].close()
        with pytest.raises(warpring.Closed):
            await loan.wait_async()

    asyncio.run(main())


def broadcasts(rank, size, device):
    tx = warpring.Producer.create(f"rank{rank}", device=device, broadcast=True)
    receivers = [warpring.Consumer.open(f"rank{other}", LONG) for other in range(size)]
    tx.wait_for_consumers(size, LONG)
    return tx, receivers


@on_ranks(4, timeout=60)
def test_dtensors_go_from_any_mesh_to_any_other(rank, size, device):
    from torch.distributed import tensor as dt
    from torch.distributed.tensor.placement_types import _StridedShard

    (tx, receivers), kind = broadcasts(rank, size, device), torch.device(device).type
    line, square, pair = (dt.DeviceMesh(kind, ranks) for ranks in ([3, 1, 2, 0], [[0, 1], [2, 3]], [1, 2]))
    plain = [dt.Shard(0), dt.Shard(1), dt.Replicate()]
    layouts = [(mesh, cuts) for mesh in (line, square, pair) for cuts in itertools.product(plain, repeat=mesh.ndim)]
    strided = [(square, (_StridedShard(0, split_factor=2), dt.Shard(0))), (line, (_StridedShard(1, split_factor=3),))]
    for shape, choices in ((5, 3), layouts), ((1, 7), layouts), ((8, 24), layouts[:2] + strided):
        whole = torch.arange(1.0, shape[0] * shape[1] + 1, device=device).view(shape)
        pairs = dict(enumerate(itertools.product(choices, repeat=2)))
        place = lambda value, layout: dt.distribute_tensor(value, *layout, src_data_rank=None)  # noqa: E731
        tx.share({key: place(whole, sent) for key, (sent, _) in pairs.items()})
        target = {key: place(torch.zeros_like(whole), wanted) for key, (_, wanted) in pairs.items()}
        assemble(receivers, target, LONG)
        for key, (sent, wanted) in pairs.items():
            assert target[key].to_local().equal(place(whole, wanted).to_local()), (shape, sent, wanted)
    tx.share({"w": dt.DTensor.from_local(whole, square, [dt.Replicate(), dt.Partial()])})
    with pytest.raises(Mismatch, match=r"target\['w'\]: the message has Partial.* no box"):
        assemble(receivers, {"w": whole}, LONG)
    dist.barrier()


@on_ranks(4, timeout=60)
@pytest.mark.parametrize("rows", [8, 10, 14])
def test_fsdp_over_tensor_parallelism_gives_the_wholes(rank, size, rows):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh, parallel

    (tx, receivers), mesh = broadcasts(rank, size, "cpu"), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, rows), torch.nn.Linear(rows, 3))
    wholes = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    parallel.parallelize_module(model, mesh["tp"], {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()})
    tx.share(fully_shard(model, mesh=mesh["dp"]).state_dict())
    assemble(receivers, found := {key: torch.zeros_like(tensor) for key, tensor in wholes.items()}, LONG)
    torch.testing.assert_close(found, wholes, rtol=0, atol=0)
    dist.barrier()
