"""What `recv_into` allows on request, and `DTensor`s."""

import numpy
import pytest
import torch
import torch.distributed as dist
from backend_ranks import on_ranks, retire_ranks  # noqa: F401

import warpring


@pytest.fixture(params=["send", "share"])
def give(request):
    return lambda tx, value: getattr(tx, request.param)(value)


def test_floats_are_cast_only_on_request(ring, device, give):
    (tx, rx), master = ring(device), torch.randn(5, 7, device=device)
    half = torch.zeros(5, 7, dtype=torch.bfloat16, device=device)
    target = {"a": half, "b": half, "t": torch.zeros(7, 5, dtype=torch.float64, device=device).t(), "n": numpy.zeros(3)}
    give(tx, {"a": master, "b": master, "t": master, "n": numpy.ones(3, numpy.float16)})
    with pytest.raises(warpring.Mismatch, match="bfloat16"):
        rx.recv_into(target)
    rx.recv_into(target, cast=True)
    assert half.equal(master.bfloat16()) and target["t"].equal(master.double()) and target["n"].tolist() == [1] * 3
    give(tx, 2 * master)
    rx.recv_into(half, cast=True)
    assert half.equal((2 * master).bfloat16())


@pytest.mark.parametrize(
    "sent, target",
    [
        (torch.ones(4), torch.zeros(4, dtype=torch.int32)),
        (torch.ones(4, dtype=torch.int64), torch.zeros(4, dtype=torch.int8)),
        (torch.ones(4, dtype=torch.complex64), torch.zeros(4)),
        (torch.ones(4), torch.zeros(2, 2, dtype=torch.float16)),
    ],
)
def test_a_cast_changes_no_kind_of_number_and_no_shape(ring, sent, target):
    tx, rx = ring()
    tx.send([sent])
    with pytest.raises(warpring.Mismatch, match=r"at target\[0\]"):
        rx.recv_into([target], cast=True)
    assert not target.any() and rx.recv()[0].equal(sent)


def test_a_partial_message_fills_only_its_own_keys(ring, device, give):
    tx, rx = ring(device)
    state = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).to(device).state_dict()
    before, versions = {key: tensor.clone() for key, tensor in state.items()}, dict(state._metadata)
    give(tx, {"model": {"0.bias": torch.full((3,), 9.0, device=device)}})
    with pytest.raises(warpring.Mismatch, match="the keys"):
        rx.recv_into({"model": state})
    rx.recv_into({"model": state, "other": 1}, partial=True)
    assert state.pop("0.bias").eq(9).all() and all(tensor.equal(before[key]) for key, tensor in state.items())
    assert state._metadata == versions
    give(tx, {"typo": torch.ones(3)})
    with pytest.raises(warpring.Mismatch, match=r"\['typo'\] too"):
        rx.recv_into(state, partial=True)


@on_ranks("aa")
def test_a_dtensor_goes_as_its_shard_and_only_to_the_same_place(rank):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    mesh, local = DeviceMesh("cpu", [0, 1]), torch.full((2, 2), rank + 1.0)
    placed = lambda placement, value=0: DTensor.from_local(local * value, mesh, [placement])  # noqa: E731
    with warpring.Producer.create(f"shards{rank}") as tx, warpring.Producer.create(f"swapped{rank}") as to_other:
        rx, from_other = warpring.Consumer.open(tx.name, 60), warpring.Consumer.open(f"swapped{1 - rank}", 60)
        for end in tx, tx, tx, to_other:
            end.send({"w": placed(Shard(0), 1)})
        for wrong, source in (Shard(1), rx), (Replicate(), rx), (Shard(0), from_other):
            with pytest.raises(warpring.Mismatch, match=r"the message has \[(0:2|2:4), 0:2\] of \[4, 2\]"):
                source.recv_into({"w": placed(wrong)}, 60)
        rx.recv_into(target := {"w": placed(Shard(0))})
        rx.recv_into(plain := {"w": torch.zeros(2, 2)})
        assert target["w"].to_local().equal(local) and plain["w"].equal(local) and rx.recv()["w"].equal(local)
        tx.send(torch.ones(2, 2))
        with pytest.raises(warpring.Mismatch, match="a whole tensor"):
            rx.recv_into(placed(Shard(0)))
        rx.recv_into(whole := placed(Replicate()))
        assert whole.to_local().eq(1).all()
        from_other.recv()
        dist.barrier()
