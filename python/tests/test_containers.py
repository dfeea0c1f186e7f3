"""Containers keep their classes, their attributes and the ties between their arrays."""

import collections
import functools
import os
import sys
import types

import numpy
import pytest
import torch
from conftest import LONG

import warpring

Step = collections.namedtuple("Step", "observation reward")


class Gain(torch.nn.Module):
    """Version 1 stored percentages."""

    _version = 2

    def __init__(self, level):
        super().__init__()
        self.level = torch.nn.Parameter(torch.tensor(level))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "level"] = state[prefix + "level"] / 100
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_state_dict_keeps_its_modules_versions(ring, device):
    (tx, rx), replica = ring(device), Gain(0.0)
    tx.send(Gain(0.5).state_dict())
    replica.load_state_dict(rx.recv())
    assert replica.level.item() == 0.5
    old = Gain(25.0).state_dict()
    old._metadata[""]["version"] = 1
    tx.send(old)
    rx.recv_into(state := replica.state_dict())
    replica.load_state_dict(state)
    assert replica.level.item() == 0.25


class Named(dict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.name, self.dtype, self.device = name, torch.float16, torch.device("cpu")


class Frozen(collections.abc.Mapping):
    __slots__ = ("_items",)

    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Outer:
    class Pair(tuple):
        pass


CONTAINERS = [
    Step(1, [Step(2, 3)]),
    torch.Size([2, 3]),
    os.terminal_size((80, 24)),
    Outer.Pair([1, 2]),
    collections.Counter("abca"),
    collections.defaultdict(list, k=[1]),
    collections.UserDict(k=1),
    collections.ChainMap({"a": 1}, {"b": 2}),
    Named("batch", k=1),
    Frozen({"k": 1}),
]


@pytest.mark.parametrize("sent", CONTAINERS, ids=lambda sent: type(sent).__name__)
def test_a_tuple_or_a_mapping_keeps_its_class(ring, sent):
    tx, rx = ring()
    tx.send([sent])
    (got,) = rx.recv()
    assert type(got) is type(sent) and got == sent
    for attribute in "name", "dtype", "device", "default_factory", "maps":
        assert getattr(got, attribute, None) == getattr(sent, attribute, None)


class Tagged(list):
    pass


class Boxes(torch.Tensor):
    pass


def with_attribute(value, attribute):
    value.extra = attribute
    return value


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (with_attribute(Named("batch"), print), "attribute `extra` of a Named cannot travel"),
        (collections.defaultdict(lambda: 1), "attribute `default_factory`"),
        (with_attribute(Tagged([1]), 2), "would lose its attribute `extra`"),
        (with_attribute(torch.ones(4).as_subclass(Boxes), "xywh"), "would lose its attribute `extra`"),
        (numpy.ones(2, [("x", "f4")]).view(numpy.recarray), "would arrive as a plain array"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_value_that_would_lose_some_of_its_meaning_is_refused(ring, sent, cause):
    tx, rx = ring()
    with pytest.raises(TypeError, match=cause):
        tx.send([sent])
    tx.send([Tagged([1]), torch.ones(1).as_subclass(Boxes)])
    assert rx.recv() == [[1], 1]


def test_a_receiver_that_could_not_keep_an_attribute_leaves_the_message(ring, monkeypatch):
    tx, rx = ring()
    tx.send(Named("batch", k=1))
    with monkeypatch.context() as patch:
        patch.delitem(globals(), "Named")
        for receive in rx.recv, lambda: rx.borrow().__enter__():
            with pytest.raises(TypeError, match="Named, which would lose its attribute `name`"):
                receive()
    assert rx.recv().name == "batch"


def test_recv_into_fills_attributes_too_or_refuses(ring, device):
    (tx, rx), sent, target = ring(device), Named("new", x=torch.ones(2)), Named("old", x=torch.zeros(2))
    sent.dtype = torch.int8
    tx.send(with_attribute(sent, torch.ones(3)))
    for wrong, cause in (dict(target), "no attribute `name`"), (target, "no attribute `extra`"):
        with pytest.raises(warpring.Mismatch, match=cause):
            rx.recv_into(wrong)
    assert target.name == "old" and not target["x"].any()
    rx.recv_into(with_attribute(target, mask := torch.zeros(3)))
    assert (target.name, target.dtype, mask.tolist(), target["x"].tolist()) == ("new", torch.int8, [1] * 3, [1] * 2)
    tx.send(Step(torch.ones(1), torch.zeros(1)))
    with pytest.raises(warpring.Mismatch, match="the fields reward,observation"):
        rx.recv_into(collections.namedtuple("Step", "reward observation")(torch.ones(1), torch.ones(1)))


class Mirrored(dict):
    """Its items are its attributes too."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self)[key] = value

    __setattr__ = __setitem__


def test_a_container_that_is_in_several_places_travels_once_and_stays_one(ring):
    (tx, rx), config, nested, twice = ring(slots=4, slot_bytes=1024), Mirrored(), torch.ones(1), [1]
    config.optimizer = Mirrored()
    config.optimizer.rate = 1
    for _ in range(30):
        nested = collections.UserDict(inner=nested)
    tx.send([config, nested, twice, twice, [1]])
    config, target, first, second, other = rx.recv()
    assert config.optimizer is config["optimizer"] and first is second and first is not other
    (innermost := functools.reduce(lambda outer, _: outer["inner"], range(30), target)).zero_()
    tx.send(nested)
    rx.recv_into(target)
    assert innermost.item() == 1


def test_a_model_s_output_keeps_its_fields(ring):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    tx, rx = ring()
    tx.send(outputs.CausalLMOutput(logits=torch.ones(2)))
    got = rx.recv()
    assert type(got) is outputs.CausalLMOutput and got.logits is got["logits"] and got.loss is None


def test_a_class_that_the_receiver_lacks_is_not_imported(ring, tmp_path, monkeypatch):
    (tmp_path / "unseen.py").write_text("import collections\nPoint = collections.namedtuple('Point', 'x y')")
    monkeypatch.syspath_prepend(tmp_path)
    tx, rx = ring()
    point = __import__("unseen").Point(1, 2)
    other = types.SimpleNamespace(Point=collections.namedtuple("Point", "y x", module="unseen"))
    for stand_in in None, other, types.SimpleNamespace(Point=print):
        tx.send(point)
        sys.modules.pop("unseen", None)
        if stand_in:
            monkeypatch.setitem(sys.modules, "unseen", stand_in)
        got = rx.recv()
        assert (type(got), got, sys.modules.get("unseen")) == (tuple, (1, 2), stand_in)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to become another user")
@pytest.mark.parametrize("creator", ["Consumer", "Producer", "Channel"])
def test_another_user_s_process_names_no_class(peer, creator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    folder.chmod(0o777)
    make = {
        "Consumer": 'warpring.Producer.open("./r", 60)',
        "Producer": 'warpring.Producer.create("./r", allow_other_users=True)',
        "Channel": 'warpring.Channel.open("./r", 60)',
    }
    child = peer(f"""
        import collections
        from warpring._values import classes
        # Its folder may lie in one that only root can enter.
        os.chroot({str(folder)!r})
        os.chdir("/")
        os.setuid(65534)
        with {make[creator]} as tx:
            tx.send([collections.Counter("a"), collections.OrderedDict(k=1), os.terminal_size((1, 2))])
            tx.producer.flush() if hasattr(tx, "producer") else tx.flush()
    """)
    if creator == "Producer":
        rx = warpring.Consumer.open(folder / "r", LONG)
    else:
        rx = getattr(warpring, creator).create(folder / "r", *[LONG] * (creator == "Channel"), allow_other_users=True)
    assert [type(each) for each in rx.recv(LONG)] == [dict, collections.OrderedDict, tuple]
    child.finish()


def tied_model(device, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50, bias=False)).to(device)
    model[1].weight = model[0].weight
    return model


def test_tied_tensors_travel_once_and_fill_every_target(ring, device):
    (tx, rx), state = ring(device), tied_model(device, 0).state_dict()
    for _ in range(4):
        tx.send(state)
    assert rx.peek().nbytes < 2 * state["0.weight"].nbytes
    got = rx.recv()
    assert got["0.weight"].data_ptr() == got["1.weight"].data_ptr()
    apart = {"0.weight": torch.zeros(8, 50, device=device).T, "1.weight": torch.zeros(50, 8, device=device)}
    mixed = {"0.weight": torch.zeros(50, 8, device=device), "1.weight": torch.zeros(50, 8)}
    for target in tied_model(device, 1).state_dict(), apart, mixed:
        rx.recv_into(target)
        assert [each.tolist() for each in target.values()] == [state["0.weight"].tolist()] * 2


def test_only_the_same_elements_are_tied_and_a_tied_target_takes_the_last_value(ring, device):
    (tx, rx), square = ring(device), torch.arange(4.0, device=device).view(2, 2)
    tx.send([square, square.T, square.view(torch.int32), square.T])
    got = rx.recv()
    assert got[1].tolist() == [[0, 2], [1, 3]] and got[2].dtype == torch.int32 and got[3] is got[1]
    tx.send([torch.ones(2, 2), torch.full((2, 2), 2.0)])
    rx.recv_into([square, square])
    assert square.eq(2).all()
    tx.send([ones := torch.ones(2, 2), torch.zeros(2, 2), ones])
    rx.recv_into([torch.empty(2, 2), square, square])
    assert square.eq(1).all()


def test_thousands_of_views_of_odd_lengths_go_as_one_message(ring, device):
    tx, rx = ring(device)
    source = torch.randint(255, (3000, 64), dtype=torch.uint8, device=device)
    target = torch.zeros_like(source)
    cut = lambda table: [row[at % 7 : 9 + at % 50] for at, row in enumerate(table)]  # noqa: E731
    for _ in range(2):
        tx.send([*cut(source), numpy.arange(500), b"end"])
    rx.recv_into([*cut(target), numbers := numpy.zeros(500, int), bytearray(3)])
    *new, _, end = rx.recv()
    assert torch.equal(torch.cat(cut(target)), torch.cat(cut(source))) and not target[:, 58:].any()
    assert torch.equal(torch.cat(new), torch.cat(cut(source))) and (numbers[-1], end) == (499, b"end")


def test_every_scalar_keeps_its_value(ring):
    tx, rx = ring()
    sent = [2**63 - 1, 2**63, -(2**63) - 1, -(2**200), -0.0, float("inf"), True, "\udc80 lone", "", {(1, ("a",)): 0}]
    tx.send(sent)
    assert repr(rx.recv()) == repr(sent)


def test_a_container_that_holds_itself_is_refused_and_a_deep_one_goes(ring):
    (tx, rx), circle, deep = ring(), [], 0
    circle.append(circle)
    for call in tx.send, rx.recv_into:
        with pytest.raises(RecursionError, match="contains itself"):
            call(circle)
    for _ in range(500):
        deep = [deep]
    tx.send(deep)
    assert rx.recv() == deep
    with pytest.raises(RecursionError):
        tx.send([deep])


def test_a_form_that_repeats_and_then_changes_gets_fresh_arrays_of_the_right_form(ring, device):
    tx, rx = ring(device)
    forms = [((4,), torch.float32)] * 4 + [((4,), torch.int32)] * 3 + [((2, 2), torch.int32), ((4,), torch.float32)]
    sent = [{"x": torch.full(shape, at, dtype=dtype, device=device)} for at, (shape, dtype) in enumerate(forms)]
    got = []
    for value in sent:
        with pytest.raises(TimeoutError):
            rx.recv(0)
        tx.send(value)
        got.append(rx.recv())
    torch.testing.assert_close(got, sent)
