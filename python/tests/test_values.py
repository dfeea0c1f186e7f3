"""What goes in comes out, of the same kind, type and shape."""

import array
import collections
import ctypes
import pickle

import numpy
import pytest
import torch

import warpring

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.bool, torch.complex64, torch.complex128, torch.float8_e4m3fnuz),
]


def bits(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_torch_dtype_arrives_bit_for_bit(ring, device, dtype):
    tx, rx = ring(device)
    sent = torch.randint(2, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype).to(device)
    tx.send(sent)
    got = rx.recv()
    assert (type(got), got.dtype, got.shape, got.device) == (torch.Tensor, dtype, (3, 5), sent.device)
    assert torch.equal(bits(got), bits(sent))


LAYOUTS = {
    "transposed": lambda t: t.T,
    "sliced": lambda t: t[1::2, 3:8],
    "expanded": lambda t: t[:1].expand(4, -1),
    "zero-dim": lambda t: t[2, 3],
    "empty": lambda t: t[:0],
    "parameter": torch.nn.Parameter,
    "conjugate": lambda t: torch.complex(t, t).conj(),
    "negated": lambda t: torch.complex(t, t)[0, 1].conj().imag,
    "twenty dims": lambda t: t.view(*[1] * 18, 7, 9),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_arrives_logically_equal(ring, device, layout):
    tx, rx = ring(device, slots=16, slot_bytes=64)
    sent = LAYOUTS[layout](torch.arange(63.0, device=device).view(7, 9))
    tx.send(sent)
    got = rx.recv()
    assert got.shape == sent.shape and torch.equal(got, sent)
    if layout != "expanded":
        target = LAYOUTS[layout](torch.zeros(7, 9, device=device))
        tx.send(sent)
        rx.recv_into(target)
        assert torch.equal(target, sent)


def test_odd_lengths_at_every_alignment_leave_their_neighbours_alone(ring, device):
    tx, rx = ring(device, slots=8, slot_bytes=48)
    source = torch.arange(1, 201, dtype=torch.uint8, device=device)
    for length in (1, 15, 17, 131):
        for offset in range(17):
            target = torch.zeros(200, dtype=torch.uint8, device=device)
            tx.send(source[16 - offset :][:length])
            rx.recv_into(target[offset:][:length])
            expected = [0] * offset + list(range(17 - offset, 17 - offset + length)) + [0] * (200 - offset - length)
            assert target.tolist() == expected


ARRAYS = [
    numpy.arange(12, dtype=numpy.float32).reshape(3, 4).T,
    numpy.arange(12)[::-2],
    numpy.broadcast_to(numpy.arange(3), (2, 3)),
    numpy.array(2.5),
    numpy.zeros((0, 3), numpy.int16),
    numpy.arange(4, dtype=">i4"),
    numpy.array(["2026-01-02", "1999-12-31"], "datetime64[D]"),
    numpy.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "f4", 2)]),
    numpy.array(["ab", "çd"]),
    numpy.arange(1 << 18, dtype=numpy.complex64),
    numpy.float64(1.5),
    numpy.int8(-3),
]


@pytest.mark.parametrize("sent", ARRAYS, ids=lambda sent: f"{sent.dtype}{sent.shape}")
def test_numpy_values_arrive_as_owned_numpy_values(ring, device, sent):
    tx, rx = ring(device)
    tx.send(sent)
    got = rx.recv()
    assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
    assert numpy.array_equal(got, sent) and (got.flags.owndata or isinstance(got, numpy.generic))


@pytest.mark.parametrize(
    "sent",
    [b"", b"x", b"y" * 100_000, bytearray(b"abc"), memoryview(b"abcdef")[::2], array.array("f", [1, 2])]
    + [array.array("B"), memoryview(bytes(range(24))).cast("i", (2, 3)), "text", 3, None]
    + [memoryview(b"abcd").cast("i", ())],
    ids=lambda sent: type(sent).__name__,
)
def test_buffers_and_scalars_keep_their_type(ring, device, sent):
    tx, rx = ring(device)
    tx.send(sent)
    got = rx.recv()
    assert type(got) is type(sent) and got == sent


def test_any_writable_buffer_is_a_target(ring, device):
    tx, rx = ring(device)
    backing, doubles, strided = bytearray(6), (ctypes.c_double * 2)(), numpy.zeros((2, 4), numpy.int32)
    for value, target in [(b"abc", memoryview(backing)[::2]), (numpy.array([1.0, 2.0]), doubles)]:
        tx.send(value)
        rx.recv_into(target)
    tx.send(torch.ones(2, 2, dtype=torch.int32, device=device))
    rx.recv_into(strided[:, ::2])
    assert (backing, list(doubles), strided.tolist()) == (b"a\0b\0c\0", [1, 2], [[1, 0, 1, 0]] * 2)


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack_device__, self._tensor = tensor.__dlpack_device__, tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)


@pytest.mark.parametrize("layout", [lambda t: t, lambda t: t.T, lambda t: t[1]])
def test_a_bare_dlpack_array_is_sent_and_filled(ring, device, layout):
    tx, rx = ring(device)
    sent, target = (layout(t.view(2, 3)) for t in (torch.arange(6.0, device=device), torch.zeros(6, device=device)))
    tx.send(OnlyDLPack(sent))
    tx.send(OnlyDLPack(sent))
    assert rx.recv().tolist() == sent.tolist()
    rx.recv_into(OnlyDLPack(target))
    assert torch.equal(target, sent)


@pytest.mark.gpu
def test_cupy_arrays_go_on_cupy_s_stream(ring):
    cupy = pytest.importorskip("cupy")
    tx, rx = ring("cuda:0")
    with cupy.cuda.Stream(non_blocking=True):
        sent, target = cupy.arange(6, dtype="f4").reshape(2, 3).T, cupy.zeros((3, 2), "f4")
        tx.send(sent)
        tx.send(sent)
        got = rx.recv()
        rx.recv_into(target)
        assert isinstance(got, cupy.ndarray) and got.tolist() == target.tolist() == sent.tolist()


@pytest.mark.gpu
def test_jax_arrays_come_back_as_jax_arrays(peer):
    pytest.importorskip("jaxlib")
    code = """
        import jax
        tx = warpring.Producer.create("r", device="cuda:0")
        rx = warpring.Consumer.open("r")
        tx.send(jax.numpy.arange(6.0).reshape(2, 3))
        got = rx.recv(10)
        assert isinstance(got, jax.Array) and got.tolist() == [[0, 1, 2], [3, 4, 5]], got
    """
    peer(code, XLA_PYTHON_CLIENT_PREALLOCATE="false").finish()


def test_containers_are_one_message_and_nothing_is_unpickled(ring, device, monkeypatch):
    monkeypatch.setattr(pickle, "loads", None)
    monkeypatch.setattr(pickle, "Unpickler", None)
    tx, rx = ring(device, slots=64, slot_bytes=32)
    inner = collections.OrderedDict(z=torch.arange(3, dtype=torch.int8, device=device), a=torch.ones(2))
    tx.send({"w": inner, 4: (b"abc", [numpy.arange(3), None, 1.5, "é"]), (1, "k"): [], "big": 2**70}, tag=9)
    assert rx.peek().tag == 9
    got = rx.recv()
    assert type(got["w"]) is collections.OrderedDict and list(got["w"]) == ["z", "a"]
    assert [(t.tolist(), str(t.device)) for t in got["w"].values()] == [([0, 1, 2], device), ([1, 1], device)]
    assert got[4][0] == b"abc" and got[4][1][0].tolist() == [0, 1, 2] and got[4][1][1:] == [None, 1.5, "é"]
    assert (type(got[4]), got[1, "k"], got["big"]) == (tuple, [], 2**70)


def test_a_state_dict_and_an_optimizer_s_state_overwrite_a_replica(ring, device):
    def trained(seed, lr):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(5, 5) for _ in range(120)]
        model = torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(5)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr)
        model(torch.randn(3, 5, device=device)).square().sum().backward()
        optimizer.step()
        return model, optimizer

    tx, rx = ring(device)
    (model, optimizer), (replica, its_optimizer) = trained(0, 0.1), trained(1, 0.2)
    tx.send(model.state_dict())
    tx.send(optimizer.state_dict())
    rx.recv_into(dict(reversed(replica.state_dict().items())))
    rx.recv_into(state := its_optimizer.state_dict())
    torch.testing.assert_close(replica.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(state["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert state["param_groups"][0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ({"a": torch.zeros(3), "n": (1,)}, r"target\['a'\]: expected float32\[3\], but the message has float32\[2\]"),
        ({"a": torch.zeros(2, dtype=torch.int32), "n": (1,)}, r"expected int32\[2\]"),
        ({"b": torch.zeros(2), "n": (1,)}, r"keys \['b'\].*keys \['a'\]"),
        ({"a": torch.zeros(2), "n": (2,)}, "cannot be replaced"),
        ({"a": torch.zeros(2), "n": (1, 1)}, "2 items"),
        ([torch.zeros(2)], "expected a list, but the message has a dict"),
    ],
)
def test_a_container_that_does_not_match_is_named_and_stays(ring, device, target, text):
    tx, rx = ring(device)
    tx.send({"a": torch.ones(2), "n": (1,)})
    with pytest.raises(warpring.Mismatch, match=text):
        rx.recv_into(target)
    assert rx.recv()["a"].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_go_is_refused_and_the_ring_goes_on(ring, device):
    tx, rx = ring(device, slots=4, slot_bytes=64)
    (freed := torch.ones(2)).untyped_storage().resize_(0)
    for value, error, text in [
        (object(), TypeError, "object cannot go"),
        ([{1}], TypeError, "set cannot go"),
        ({b"k": 1}, TypeError, "key"),
        (numpy.array([None]), TypeError, "Python objects"),
        (numpy.ma.array([1], mask=[1]), TypeError, "mask"),
        (torch.eye(2).to_sparse(), TypeError, "sparse"),
        (torch.empty(2, device="meta"), TypeError, "meta"),
        (torch.eye(2).to_sparse_csr(), TypeError, "sparse"),
        (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), TypeError, "only dense"),
        (torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), TypeError, "qint8"),
        (freed, ValueError, "no memory"),
        (["long" * 100], ValueError, "the ring holds 256"),
    ]:
        with pytest.raises(error, match=text):
            tx.send(value)
    tx.send(torch.ones(2, 2))
    for target in (bytes(16), torch.zeros(1, 2).expand(2, 2), numpy.broadcast_to(numpy.float32(0), (2, 2))):
        with pytest.raises(ValueError, match="cannot receive into"):
            rx.recv_into(target)
    with pytest.raises(warpring.Mismatch, match=r"f32\[4\].*f32\[2, 2\]"):
        rx.recv_into(torch.zeros(4))
    assert rx.recv().tolist() == [[1, 1], [1, 1]]


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "consumer"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
def test_tensors_arrive_on_the_consumer_s_device(ring, device, consumer):
    tx, rx = ring(device, consumer)
    pinned = torch.arange(5.0).pin_memory()
    for sent in (torch.arange(5.0).cuda(), pinned, torch.arange(5.0).cuda()):
        tx.send(sent)
    pinned.zero_()
    got, target = rx.recv(), torch.zeros(5, device=device)
    rx.recv_into(target)
    with rx.borrow() as last:
        assert (str(got.device), str(last.device)) == (consumer, consumer)
        assert got.tolist() == target.tolist() == last.tolist() == [0, 1, 2, 3, 4]


def test_autograd_refuses_a_saved_tensor_that_a_receive_overwrote(ring):
    tx, rx = ring()
    saved = torch.ones(2)
    loss = (saved * torch.ones(2, requires_grad=True)).sum()
    tx.send(torch.zeros(2))
    rx.recv_into(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_immutable_leaves_of_a_target_are_replaced(ring):
    tx, rx = ring()
    tx.send({"loss": numpy.float64(1), "name": b"xyz"})
    rx.recv_into(target := {"loss": numpy.float64(0), "name": b""})
    assert target == {"loss": 1, "name": b"xyz"} and type(target["loss"]) is numpy.float64


def test_a_tensor_that_is_used_again_goes_as_it_is_now(ring, device):
    tx, rx = ring(device)
    tensor, target = torch.arange(6.0, device=device), torch.zeros(6, device=device)
    changes = [
        lambda t: t.add_(1),
        lambda t: t.resize_(2, 3),
        lambda t: t.t_(),
        lambda t: t.set_(t.contiguous()),
        lambda t: setattr(t, "data", t.view(torch.int32)),
    ]
    for change in changes:
        for tag in None, None, 7:
            tx.send(tensor, tag)
            assert rx.peek().tag == tag
            rx.recv_into(target.zero_(), tag=tag)
            assert torch.equal(target, tensor)
        change(tensor), change(target)


def test_a_view_that_pytorch_has_copied_is_refused(monkeypatch):
    class Slot:
        address, nbytes = 1 << 20, 16

    monkeypatch.setattr(torch, "as_tensor", lambda *_, **__: torch.zeros(16, dtype=torch.uint8))
    monkeypatch.setattr(warpring._values.frameworks, "_choose_on_gpu", lambda *_: "torch")
    with pytest.raises(RuntimeError, match="copies memory that lies on another GPU"):
        warpring._values.frameworks.view(Slot(), 0, "torch", "float32", (4,), 16, 0)
