"""Pools, shares and loans."""

import contextlib
import gc
import logging
import multiprocessing
import pickle
import weakref

import numpy
import pytest
import torch
from conftest import LONG, SHORT, eventually

import warpring

SMALL = {"slots": 8, "slot_bytes": 1024}


def pooled(pool, value, shape=(512, 1024), dtype=torch.float32):
    return pool.empty(shape, dtype).fill_(value)


def test_a_pool_makes_arrays_and_gives_memory_back(device):
    pool = warpring.MemoryPool(device)
    tensors = [pooled(pool, value, dtype=torch.bfloat16) for value in range(20)]
    assert all(tensor.eq(value).all() and str(tensor.device) == device for value, tensor in enumerate(tensors))
    assert pool.empty((0, 3), torch.int8).shape == (0, 3) and pool.reserved_bytes >= 20 << 20
    with pytest.raises(MemoryError, match="bytes"):
        pool.empty(1 << 41, torch.uint8)
    with pytest.raises(ValueError, match="a dimension"):
        pool.empty((2, -1), torch.uint8)
    with pytest.raises(TypeError, match="belongs to its process"):
        pickle.dumps(pool)
    del tensors
    gc.collect()
    pool.trim()
    assert pool.reserved_bytes == 0


def test_a_host_pool_has_numpy_arrays_and_no_with_block():
    pool = warpring.MemoryPool()
    assert isinstance(pool.empty((2, 3), numpy.int16), numpy.ndarray)
    with pytest.raises(TypeError, match="use `empty`"), pool:
        pass


@pytest.mark.parametrize("receive", ["recv", "recv_into", "borrow"])
def test_every_receive_takes_a_shared_container(ring, device, receive):
    (tx, rx), pool = ring(device, **SMALL), warpring.MemoryPool(device)
    weight, loose = pooled(pool, 2), torch.arange(70_000, device=device)
    value = {
        "w": weight,
        "tied": weight,
        "t": pooled(pool, 3, (4, 6)).t(),
        "loose": loose,
        "cpu": torch.ones(3),
        "n": 7,
    }
    loan = tx.share(value, tag=5)
    assert rx.peek().tag == 5
    with pytest.raises(TimeoutError, match="a loan"):
        loan.wait(SHORT)

    def check(got):
        assert got["n"] == 7 and all(got[key].cpu().equal(value[key].cpu()) for key in value.keys() - {"n"})

    if receive == "recv":
        check(got := rx.recv())
        assert got["w"] is got["tied"]
    elif receive == "recv_into":
        target = {key: torch.zeros_like(item) if key != "n" else 0 for key, item in value.items()}
        rx.recv_into(target)
        check(target)
    else:
        with rx.borrow() as views:
            check(views)
            weight.add_(1)
            assert views["w"].eq(3).all()
            with pytest.raises(TimeoutError):
                loan.wait(SHORT)
    loan.wait(LONG)


def test_one_shared_array_arrives_as_a_sent_one_would(ring, device):
    (tx, rx), pool = ring(device, **SMALL), warpring.MemoryPool(device)
    loans, target = [tx.share(pooled(pool, value)) for value in (1, 2, 3)], torch.empty(512, 1024, device=device)
    assert rx.peek().shape == (512, 1024) and rx.recv().eq(1).all()
    with pytest.raises(warpring.Mismatch):
        rx.recv_into(target[1:])
    rx.recv_into(target)
    with rx.borrow() as view:
        assert target.eq(2).all() and view.eq(3).all()
    for loan in loans:
        loan.wait(LONG)


def test_a_view_outlives_its_loan_its_end_and_its_pool(ring, device):
    (tx, rx), pool = ring(device, **SMALL), warpring.MemoryPool(device)
    loan = tx.share(pooled(pool, 4))
    with rx.borrow() as view:
        pass
    loan.wait(LONG)
    tx.close(), rx.close()
    del pool, loan
    gc.collect()
    assert view.eq(4).all()


def test_a_dropped_value_is_kept_for_a_late_receiver_and_no_longer(ring, device):
    (tx, rx), pool = ring(device, **SMALL), warpring.MemoryPool(device)
    for value in range(3):
        tx.share(pooled(pool, value))
    pooled(pool, 9)
    assert [rx.recv().unique().item() for _ in range(3)] == [0, 1, 2]
    rx.synchronize()
    pool.trim()
    assert pool.reserved_bytes == 0


def test_a_large_value_outside_every_pool_is_copied_with_one_warning(ring, device, caplog):
    tx, rx = ring(device, **SMALL)
    with caplog.at_level(logging.WARNING, "warpring"):
        for value in 1, 2:
            tx.share(sent := torch.full((1 << 20,), value, device=device))
            sent.zero_()
        assert [rx.recv().unique().item() for _ in range(2)] == [1, 2]
    assert sum("are in no pool" in record.getMessage() for record in caplog.records) == 1


def test_channels_of_a_group_share(peer):
    code = """
        with warpring.Group.join("g", 1, 2, 60) as group:
            value = warpring.MemoryPool().empty(3 << 20, "uint8")
            value[:] = 9
            group.channel(0).share(value).wait(60)
    """
    other = peer(code)
    with warpring.Group.join("g", 0, 2, LONG) as group:
        assert (group.recv(1, timeout=LONG) == 9).all()
        other.finish()


@pytest.mark.kills
def test_an_update_arrives_whole_after_its_sender_was_killed(peer, device):
    code = f"""
        import torch
        tx, pool = warpring.Producer.open("r", 60), warpring.MemoryPool("{device}")
        tx.share({{key: pool.empty(1 << 22, torch.float32).fill_(key) for key in range(3)}})
        tx.synchronize()
        os.kill(os.getpid(), 9)
    """
    with warpring.Consumer.create("r", device=device, **SMALL) as rx:
        peer(code).finish(-9)
        rx.recv_into(target := {key: torch.empty(1 << 22, device=device) for key in range(3)}, LONG)
        assert all(tensor.eq(key).all() for key, tensor in target.items())


@pytest.mark.gpu
def test_a_model_that_is_made_in_a_pool_is_shared_with_no_copy(ring, caplog):
    (tx, rx), pool = ring("cuda:0"), warpring.MemoryPool("cuda:0")
    with pool:
        model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.BatchNorm1d(2048)).cuda()
    reserved, replica = pool.reserved_bytes, {key: torch.empty_like(it) for key, it in model.state_dict().items()}
    assert reserved > 16 << 20 and torch.empty(1 << 28, device="cuda").numel() and pool.reserved_bytes == reserved
    with caplog.at_level(logging.WARNING, "warpring"):
        loan = tx.share(model.state_dict())
        rx.recv_into(replica)
        loan.wait(LONG)
    assert not caplog.records and all(tensor.equal(replica[key]) for key, tensor in model.state_dict().items())
    del model
    gc.collect()
    pool.trim()
    assert pool.reserved_bytes == 0


@pytest.mark.parametrize("length", [4, 1 << 16])
@pytest.mark.parametrize("kind", [torch.float32, numpy.float32])
def test_a_borrower_s_writes_reach_neither_another_consumer_nor_the_sender(ring, kind, length):
    (tx, rx), lent = ring(broadcast=True, slot_bytes=1 << 20), warpring.MemoryPool().empty(length, kind)
    lent[:] = 1
    with warpring.Consumer.open(tx.name, LONG) as other:
        for call in tx.send, tx.share:
            call(lent)
            with rx.borrow() as view:
                view *= 2
            assert (other.recv(LONG) == 1).all() and (lent == 1).all()


@pytest.mark.gpu
@pytest.mark.kills
@pytest.mark.parametrize("call", ["send", "share"])
def test_a_borrower_that_writes_on_a_gpu_harms_only_itself(ring, peer, call):
    (tx, rx), lent = ring("cuda:0", broadcast=True), pooled(warpring.MemoryPool("cuda:0"), 1, 1024)
    code = f"""
        with warpring.Consumer.open("{tx.name}", 60).borrow() as view:
            print(view.sum().item())
            view.mul_(2).cpu()
    """
    borrower = peer(code)
    tx.wait_for_consumers(2, LONG)
    getattr(tx, call)(lent)
    assert borrower.hear() == "1024.0" and "illegal" in borrower.process.communicate(timeout=LONG)[1]
    assert rx.recv().eq(1).all() and lent.eq(1).all()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_keeps_its_own_view_of_a_pool_s_array():
    fork, pool = multiprocessing.get_context("fork"), warpring.MemoryPool()
    arrays, go, answer = [pooled(pool, value, 1000) for value in (1, 2)], fork.Event(), fork.SimpleQueue()
    address = arrays[0].data_ptr()
    child = fork.Process(target=lambda: answer.put((go.wait(LONG), arrays[1].zero_(), arrays[0].tolist())[2]))
    child.start()
    del arrays[0]
    others = [pooled(pool, 7, 1000) for _ in range(4)]
    go.set()
    assert answer.get() == [1] * 1000 and arrays[0].eq(2).all()
    child.join()
    eventually(lambda: pool.empty(1000, torch.float32).data_ptr() == address)
    assert all(other.eq(7).all() for other in others)


def test_a_loan_keeps_the_storage_and_lets_it_go_with_no_further_call(ring, device):
    (tx, rx), pool = ring(device), warpring.MemoryPool(device)
    with pool if device != "cpu" else contextlib.nullcontext():
        weight = torch.nn.Parameter(pooled(pool, 1) if device == "cpu" else torch.ones(512, 1024, device=device))
    storage = weakref.ref(weight.untyped_storage())
    tx.share({"weight": weight})
    weight.data = torch.empty(1, device=device)
    with pool if device != "cpu" else contextlib.nullcontext():
        others = [pooled(pool, 7), torch.full((512, 1024), 7.0, device=device)]
    assert storage() is not None and rx.recv()["weight"].eq(1).all() and others
    eventually(lambda: storage() is None)


@pytest.mark.gpu
def test_a_pool_reuses_its_memory_beside_a_captured_group_and_spoils_no_capture():
    pool, graph, ones = warpring.MemoryPool("cuda:0"), torch.cuda.CUDAGraph(), torch.ones(1024, device="cuda")
    with warpring.Group.join("alone", 0, 1, LONG, device="cuda:0") as group:
        group.all_reduce(ones)
        dropped = pooled(pool, 1)
        with torch.cuda.graph(graph):
            group.all_reduce(ones, scale=2)
            del dropped
        graph.replay()
        for _ in range(40):
            pooled(pool, 1, 64 << 20, torch.uint8)
        assert ones.eq(2).all() and pool.reserved_bytes <= 320 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["old.trim(); assert old.reserved_bytes == 0", "del old"])
def test_a_pool_may_end_inside_another_s_block(peer, ending):
    code = f"""
        import torch
        old, new = warpring.MemoryPool("cuda:0"), warpring.MemoryPool("cuda:0")
        with old:
            torch.ones(1 << 22, device="cuda")
        with new:
            {ending}
            assert torch.ones(1 << 22, device="cuda").all() and new.reserved_bytes
    """
    peer(code).finish()
