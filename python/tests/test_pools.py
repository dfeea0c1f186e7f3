"""Pools, shares and loans."""

import gc
import logging
import pickle

import numpy
import pytest
import torch
from conftest import LONG, SHORT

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
