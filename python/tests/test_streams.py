"""An array may be deleted right after any call, whatever its strides, its owner and its stream."""

import numpy
import pytest
import torch
from conftest import LONG

import warpring

pytestmark = pytest.mark.gpu
# The first round loads every kernel, since a first launch would wait for the stream.
DELAYS = (1, 200_000_000)


def table(value):
    made = torch.full((512, 512), value, device="cuda")
    torch.cuda.synchronize()
    return made


@pytest.fixture
def alone():
    with warpring.Group.join("alone", 0, 1, LONG, device="cuda:0") as group:
        yield group


@pytest.mark.parametrize("call", ["send", "send a container", "all_gather"])
@pytest.mark.parametrize("cut", [lambda t: t[:, ::2], lambda t: t[:256]], ids=["strided", "dense"])
def test_a_source_that_is_deleted_arrives_with_its_own_values(ring, alone, call, cut):
    (tx, rx), side, got = ring("cuda:0"), torch.cuda.Stream(), torch.zeros(512 * 256, device="cuda")
    for delay in DELAYS:
        source = table(1.0)
        with torch.cuda.stream(side):
            torch.cuda._sleep(delay)
            if call == "all_gather":
                alone.all_gather(got, cut(source))
            else:
                tx.send(cut(source) if call == "send" else [torch.ones(1), cut(source), *source[:9]])
        del source
        other = torch.full((512, 512), 7.0, device="cuda")
        side.synchronize()
        assert (got if call == "all_gather" else rx.recv() if call == "send" else rx.recv()[1]).eq(1).all()
        del other


@pytest.mark.parametrize("call", ["recv_into", "all_gather", "all_reduce"])
def test_a_strided_target_that_is_deleted_harms_no_other_tensor(ring, alone, call):
    (tx, rx), side, ones = ring("cuda:0"), torch.cuda.Stream(), torch.ones(512, 256, device="cuda")
    calls = {"recv_into": rx.recv_into, "all_gather": lambda to: alone.all_gather(to, ones)}
    calls["all_reduce"] = lambda to: alone.all_reduce(to, scale=2)
    for delay in DELAYS:
        tx.send(ones)
        target = table(1.0)
        with torch.cuda.stream(side):
            torch.cuda._sleep(delay)
            calls[call](target[:, ::2])
        del target
        other = torch.full((512, 512), 7.0, device="cuda")
        torch.cuda.synchronize()
        assert other.eq(7).all()
        del other


@pytest.mark.parametrize("wrap", ["as it is", "strided", "as a tensor"])
def test_an_array_that_pytorch_does_not_own_is_held_until_it_has_been_read(ring, wrap):
    cupy = pytest.importorskip("cupy")
    (tx, rx), side = ring("cuda:0"), torch.cuda.Stream()
    wrap = {"as it is": lambda a: a, "strided": lambda a: a[::2], "as a tensor": torch.from_dlpack}[wrap]
    for delay in DELAYS:
        source = cupy.ones(1 << 16, "f4")
        torch.cuda.synchronize()
        with torch.cuda.stream(side), cupy.cuda.Stream.from_external(side):
            torch.cuda._sleep(delay)
            tx.send(wrap(source))
        del source
        other = cupy.full(1 << 16, 7, "f4")
        assert (rx.recv() == 1).all()
        del other
    tx.synchronize()
    rx.synchronize()
    assert cupy.get_default_memory_pool().used_bytes() < 1 << 16


def test_each_framework_s_arrays_follow_its_own_stream(ring):
    cupy = pytest.importorskip("cupy")
    (tx, rx), side = ring("cuda:0"), torch.cuda.Stream()
    for number, delay in enumerate(DELAYS, 1):
        array, tensor = cupy.zeros(100, "f4"), torch.ones(3, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(delay)
        with cupy.cuda.Stream.from_external(side):
            array += number
            tx.send([tensor, array])
        assert rx.recv()[1].tolist() == [number] * 100


def test_a_tensor_that_is_sent_twice_is_read_afresh(ring):
    (tx, rx), signal = ring("cuda:0"), torch.full((4,), 1 + 2j, device="cuda")
    tx.send(signal)
    signal.data = signal.conj()
    tx.send(signal)
    assert [rx.recv()[0].item() for _ in range(2)] == [1 + 2j, 1 - 2j]


def test_reserve_gives_the_framework_of_its_dtype(ring):
    cupy = pytest.importorskip("cupy")
    tx, rx = ring("cuda:0")
    with tx.reserve((2, 2), cupy.float32) as slot:
        assert isinstance(slot, cupy.ndarray)
        slot[...] = 3
    got = rx.recv()
    assert isinstance(got, cupy.ndarray) and got.tolist() == [[3, 3], [3, 3]]


def test_a_jax_tracer_is_told_what_to_do(peer):
    pytest.importorskip("jaxlib")
    code = """
        import jax
        tx = warpring.Producer.create("r")
        try:
            jax.jit(lambda x: tx.send({"x": x}))(1.0)
        except TypeError as error:
            print(error)
    """
    assert "io_callback" in peer(code, JAX_PLATFORMS="cpu").hear()


def test_messages_of_every_sort_are_described_rightly_lap_after_lap(ring):
    """Each is looked at in host memory once the first has been asked for, and the ring is reused many times."""
    tx, rx = ring("cuda:0", slots=8, slot_bytes=512)
    for step in range(60):
        tensor = torch.full((step % 5, 2, step), step, dtype=torch.int16, device="cuda")
        raw = torch.full((step % 17,), step, dtype=torch.uint8, device="cuda")
        for sent in tensor, bytes([step]) * (9 * step), {"n" * 7 * step: numpy.full(step, step), "t": raw}:
            tx.send(sent, step)
            assert rx.peek().tag == step
            assert repr(rx.recv()) == repr(sent)
        with tx.reserve(step, torch.uint8) as slot:
            slot.fill_(step)
        rx.recv_into(target := bytearray(step))
        assert target == bytes([step]) * step
