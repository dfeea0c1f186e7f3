import multiprocessing
import os
import pickle
import queue
import threading

import numpy
import pytest
import torch
from conftest import LONG, SHORT

import warpring

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def run(target, *arguments, context=FORK):
    process = context.Process(target=target, args=arguments)
    process.start()
    process.join(LONG)
    assert process.exitcode == 0


def put_all(q, items):
    for item in items:
        q.put(item)


class Labelled(torch.Tensor):
    pass


def test_any_picklable_value_goes_as_it_was_at_the_put():
    q, shared, labelled = warpring.Queue(), torch.arange(6.0).view(2, 3).T, torch.ones(2).as_subclass(Labelled)
    labelled.label = "kept"
    plain = [None, b"raw", [1, 2], {3}, ValueError, "x" * 100_000]
    put_all(q, plain)
    q.put(shared)
    q.put({"twice": (shared, shared), "array": numpy.arange(6).reshape(2, 3).T, "objects": numpy.array([None])})
    q.put([torch.nn.Linear(2, 2), labelled, torch.eye(2).to_sparse(), torch.ones(1, requires_grad=True)])
    shared.zero_()
    assert q.qsize() == 9
    assert [q.get() for _ in plain] == plain
    assert q.get().tolist() == [[0, 3], [1, 4], [2, 5]]
    got = q.get()
    assert got["twice"][0] is got["twice"][1] and got["twice"][0].tolist() == got["array"].tolist()
    assert got["array"].flags.writeable and got["objects"].tolist() == [None]
    layer, labelled, sparse, leaf = q.get()
    assert type(layer.weight) is torch.nn.Parameter and layer.weight.requires_grad and leaf.requires_grad
    assert (type(labelled), labelled.label, sparse.to_dense().tolist()) == (Labelled, "kept", [[1, 0], [0, 1]])
    assert q.empty()


def test_tensors_stay_out_of_the_pickle():
    pickling = warpring._values.pickling
    text, tensors, *_ = pickling.dump({"k": torch.nn.Parameter(torch.zeros(10_000))}, pickling.Sharing.HOST)
    assert len(text) < 500 and [tensor.numel() for tensor in tensors] == [10_000]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_items_outlive_their_putter_however_many_they_are(method):
    q, items = warpring.Queue(), [*range(3000), bytes(20 << 20), "last"]
    run(put_all, q, items, context=multiprocessing.get_context(method))
    q.put("sentinel")
    assert [q.get_nowait() for _ in items] == items
    assert q.get_nowait() == "sentinel"


def test_items_come_in_the_order_of_their_puts_across_processes():
    q = warpring.Queue()
    for step in range(0, 40, 2):
        q.put(step)
        run(put_all, q, [step + 1])
    assert [q.get(timeout=LONG) for _ in range(40)] == list(range(40))


def test_many_processes_put_at_once_under_a_limit():
    q = warpring.Queue(3)
    putters = [FORK.Process(target=put_all, args=(q, [(who, n) for n in range(300)])) for who in range(4)]
    for putter in putters:
        putter.start()
    got = [q.get(timeout=LONG) for _ in range(1200)]
    for who, putter in enumerate(putters):
        putter.join()
        assert [n for sender, n in got if sender == who] == list(range(300))


def test_put_blocks_only_at_maxsize():
    q = warpring.Queue(2)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        q.put(lambda: 0)
    put_all(q, [1, 2])
    assert q.full()
    for call in (lambda: q.put_nowait(3), lambda: q.put(3, timeout=SHORT)):
        with pytest.raises(queue.Full):
            call()
    threading.Timer(0.05, q.get).start()
    q.put(3, timeout=LONG)
    assert [q.get(), q.get()] == [2, 3]
    for call in (q.get_nowait, lambda: q.get(timeout=SHORT), lambda: q.get(timeout=-1)):
        with pytest.raises(queue.Empty):
            call()
    q.close()
    with pytest.raises(ValueError, match="closed"):
        q.put(1)


def test_a_getter_takes_over_from_one_that_ended():
    q, answers = warpring.Queue(), warpring.Queue()
    put_all(q, range(5))
    for _ in range(2):
        run(lambda: answers.put([q.get_nowait(), q.get_nowait()]))
    assert [answers.get_nowait(), answers.get_nowait(), q.get_nowait()] == [[0, 1], [2, 3], 4]


def test_a_full_queue_whose_getters_have_all_gone_says_so():
    q = warpring.Queue(1)
    q.put("early")
    run(q.get)
    q.put("for nobody")
    for timeout in (0, SHORT):
        with pytest.raises(queue.Full):
            q.put("no room", timeout=timeout)
    with pytest.raises(warpring.PeerDied, match="getter has gone"):
        q.put("would wait for ever")
    threading.Timer(1, q.get).start()
    q.put("a getter came in time")


def test_each_item_goes_to_one_of_many_getters():
    jobs, done = warpring.Queue(7), warpring.Queue()

    def work():
        for job in iter(jobs.get, None):
            done.put((job["number"], numpy.unique(job["values"]).tolist()))

    workers = [FORK.Process(target=work) for _ in range(3)] + [threading.Thread(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    put_all(jobs, ({"number": n, "values": numpy.full(1 + n**3 % 40_000, n)} for n in range(1500)))
    put_all(jobs, [None] * len(workers))
    assert sorted(done.get(timeout=LONG) for _ in range(1500)) == [(n, [n]) for n in range(1500)]
    for worker in workers:
        worker.join()


def test_large_and_small_parts_mix_in_any_order():
    q, sizes = warpring.Queue(), [0, 1, (64 << 10) - 1, 64 << 10, 17, 0, (16 << 20) + 5, 65 << 10, *[30_000] * 20]
    item = [torch.randint(0, 256, (size,), dtype=torch.uint8) for size in sizes]
    for sent in (item, item[::-1], [torch.tensor([n]) for n in range(20_000)]):
        q.put(sent)
        assert all(a.equal(b) for a, b in zip(q.get(), sent, strict=True))


def test_join_waits_for_every_task():
    q, results = warpring.get_context("fork").JoinableQueue(), warpring.Queue()

    def work():
        for _ in range(3):
            results.put(q.get().sum().item())
            q.task_done()

    put_all(q, [torch.ones(size) for size in (1, 2, 3)])
    FORK.Process(target=work).start()
    q.join()
    assert [results.get_nowait() for _ in range(3)] == [1, 2, 3]
    with pytest.raises(ValueError, match="too many times"):
        q.task_done()


def test_a_queue_outlives_its_creator_s_reference():
    answers = warpring.Queue()
    lonely = warpring.Queue()
    lonely.put(5)
    child = FORK.Process(target=lambda q: answers.put(q.get(timeout=LONG)), args=(lonely,))
    child.start()
    del lonely
    assert answers.get(timeout=LONG) == 5
    child.join()


def test_a_killed_putter_leaves_whole_items_only():
    q = warpring.Queue(4)
    child = FORK.Process(target=put_all, args=(q, (numpy.full(1 << 20, n) for n in range(10**6))))
    child.start()
    got = [q.get(timeout=LONG) for _ in range(20)]
    os.kill(child.pid, 9)
    child.join()
    with pytest.raises(queue.Empty):
        while True:
            got.append(q.get_nowait())
    assert [numpy.unique(item).tolist() for item in got] == [[n] for n in range(len(got))]


def test_storages_lazy_parameters_and_read_only_arrays_go():
    q = warpring.Queue()
    q.put([torch.ones(2, dtype=torch.uint8).untyped_storage(), torch.nn.LazyLinear(2), numpy.frombuffer(b"ab", "u1")])
    storage, lazy, array = q.get()
    array += 1
    assert (list(storage), lazy(torch.ones(3)).shape, array.tobytes()) == ([1, 1], (2,), b"bc")


VIEWS = {
    "channels last": lambda t: t.view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "one channel, last": lambda t: t.view(6, 1, 4, 5).to(memory_format=torch.channels_last),
    "transposed": lambda t: t.view(10, 12).T,
    "expanded": lambda t: t[3:6].expand(1000, 3),
    "windows": lambda t: t.unfold(0, 7, 2),
    "a column": lambda t: t.view(10, 12)[:, 5],
    "an expanded column": lambda t: t.view(10, 12)[:, 5].expand(3, 10),
    "conjugate": lambda t: torch.complex(t, t).view(10, 12).T.conj(),
    "empty": lambda t: t.view(10, 12).T[:0],
    "of no DLPack type": lambda t: t.view(torch.int32).view(torch.complex32).view(10, 12).T,
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("view", VIEWS)
def test_a_tensor_keeps_its_strides(device, view):
    q, sent = warpring.Queue(), VIEWS[view](torch.arange(120.0, device=device))
    q.put(sent)
    got = q.get()
    assert (got.stride(), got.dtype, got.device, got.tolist()) == (
        sent.stride(),
        sent.dtype,
        sent.device,
        sent.tolist(),
    )


def test_views_that_overlap_still_do_and_only_their_memory_travels(device):
    q, whole = warpring.Queue(), torch.arange(1e6, device=device)
    part = whole[1001:1025]
    weight = torch.nn.Parameter(part.view(4, 6))
    q.put([part, whole[:0], weight, part[3::2], part.view(torch.uint8)[1:9], whole[1024:1030], whole[5000:5002]])
    part, _, weight, odd, raw, tail, apart = q.get()
    assert part.tolist() == list(range(1001, 1025)) and apart.tolist() == [5000, 5001]
    assert part.untyped_storage().nbytes() < 200
    part.zero_()
    assert not (weight.any() or odd.any() or raw.any()) and tail.tolist() == [0, *range(1025, 1030)]


def test_a_thin_view_of_a_huge_tensor_arrives_dense():
    q = warpring.Queue()
    q.put(torch.zeros(8, 1 << 22)[:, 1].add_(2))
    got = q.get()
    assert got.tolist() == [2] * 8 and got.untyped_storage().nbytes() == 32


class Boxes(torch.Tensor):
    __slots__ = ("canvas",)


class Calibrated(torch.Tensor):
    def __getstate__(self):
        return self.scale * 2

    def __setstate__(self, state):
        self.scale = state + 1


def test_a_subclass_keeps_its_slots_and_its_own_idea_of_its_state():
    q, boxes, calibrated = warpring.Queue(), torch.ones(2).as_subclass(Boxes), torch.ones(2).as_subclass(Calibrated)
    boxes.canvas, boxes.note, calibrated.scale = (480, 640), "kept", 3
    q.put([boxes, calibrated])
    boxes, calibrated = q.get()
    assert (type(boxes), boxes.canvas, boxes.note, calibrated.scale) == (Boxes, (480, 640), "kept", 7)


def put_shared(q, count):
    put_all(q, ([torch.full((3,), number).share_memory_()[1:]] for number in range(count)))


def test_a_tensor_in_shared_memory_stays_shared_and_outlives_its_putter():
    q, weights = warpring.Queue(), torch.nn.Parameter(torch.zeros(2, 3)).share_memory_()
    for item, tensor_of in (weights.data, lambda got: got), ({"w": weights}, lambda got: got["w"]):
        q.put(item)
        run(lambda: tensor_of(q.get()).data[1].add_(1))  # noqa: B023
    assert weights.tolist() == [[0] * 3, [2] * 3]
    run(put_shared, q, 20)
    got = [q.get_nowait()[0] for _ in range(20)]
    assert [tensor.tolist() for tensor in got] == [[number] * 2 for number in range(20)] and got[0].is_shared()


def test_more_shared_tensors_than_the_queue_can_keep_are_served_by_their_putter():
    q = warpring.Queue()
    put_shared(q, 270)
    assert [(tensor[0].item(), tensor.is_shared()) for (tensor,) in map(q.get, [False] * 270)] == [
        (number, True) for number in range(270)
    ]


def test_tensors_of_one_numpy_array_and_many_windows_of_one_tensor_go():
    q, tokens, series = warpring.Queue(), numpy.arange(100), torch.arange(20_010)
    q.put([torch.from_numpy(tokens[:10]), torch.from_numpy(tokens)])
    assert [tensor.tolist() for tensor in q.get()] == [list(range(10)), list(range(100))]
    q.put([series[at : at + 10] for at in range(20_000)])
    assert torch.stack(q.get()).equal(series.unfold(0, 10, 1)[:-1])


def test_columns_cost_their_getter_their_own_size_unless_they_share_elements():
    q, matrix = warpring.Queue(), torch.arange(512.0 * 512).view(512, 512)
    for sent, shares in (
        ([matrix[:, 3]], False),
        ([matrix[:, 3], matrix[:, 4]], False),
        ([matrix[:, 3], matrix[1]], True),
    ):
        q.put(sent)
        got = q.get()
        assert all(map(torch.equal, got, sent)) and (got[0].untyped_storage().nbytes() > 2048) == shares


@pytest.mark.parametrize("share", ["_share_fd_cpu_", "_share_filename_cpu_"])
@pytest.mark.parametrize("part", [slice(None), slice(37, 50), slice(1500, None)])
def test_any_part_of_a_tensor_in_either_kind_of_shared_memory_stays_shared(share, part):
    q, whole = warpring.Queue(), torch.zeros(2000)
    getattr(whole.untyped_storage(), share)()
    q.put(whole[part]), q.put([whole[part]])
    lone, (listed,) = q.get(), q.get()
    whole.fill_(3)
    assert lone.equal(whole[part]) and listed.equal(whole[part])
