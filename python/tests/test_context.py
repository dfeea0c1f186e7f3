"""The rest of a context: its other queues, and the pools that are built on them."""

import concurrent.futures
import itertools
import multiprocessing.pool

import numpy
import pytest
import torch
from conftest import LONG
from test_queue import put_all

import warpring

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def described(tensor):
    return {"was shared": tensor.is_shared(), "twice": tensor * 2, "array": tensor.numpy()}


def add_one(tensor):
    tensor += 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_copies_tensors_but_keeps_shared_ones_shared(method):
    tensors, shared = [torch.full((1 + 3000 * n,), n) for n in range(10)], torch.zeros(3).share_memory_()
    with warpring.get_context(method).Pool(2) as pool:
        results = pool.map_async(described, tensors, 1).get(6 * LONG)
        pool.apply(add_one, (shared,))
        with pytest.raises(AttributeError, match="is_shared"):
            pool.apply(described, (numpy.ones(3),))
    assert shared.tolist() == [1, 1, 1]
    for sent, got in zip(tensors, results, strict=True):
        assert got["twice"].equal(sent * 2) and (got["array"] == sent.numpy()).all()
        assert not (got["was shared"] or sent.is_shared() or got["twice"].is_shared())


def test_a_pool_replaces_its_workers_and_ends_amid_endless_work():
    with multiprocessing.pool.Pool(2, maxtasksperchild=7, context=warpring.get_context("fork")) as pool:
        results = pool.imap(torch.neg, map(torch.tensor, itertools.count()))
        assert [results.next(LONG).item() for _ in range(50)] == [-n for n in range(50)]


def test_an_executor_s_results_come_back():
    with concurrent.futures.ProcessPoolExecutor(2, warpring.get_context("fork")) as executor:
        results = list(executor.map(torch.ones, range(20), timeout=LONG))
    assert [(result.sum(), result.is_shared()) for result in results] == [(n, False) for n in range(20)]


@pytest.mark.parametrize("kind", ["SimpleQueue", "JoinableQueue"])
def test_tensors_outlive_their_putter_and_shared_ones_stay_shared(kind):
    context = warpring.get_context("fork")
    q, shared = getattr(context, kind)(), torch.zeros(2).share_memory_()
    putter = context.Process(target=put_all, args=(q, [torch.ones(2), "text", [torch.ones(1 << 20)]]))
    putter.start()
    putter.join()
    assert (q.get().tolist(), q.get(), q.get()[0].sum(), q.empty()) == ([1, 1], "text", 1 << 20, True)
    for item in (shared, [torch.nn.Parameter(shared[1:], requires_grad=False)]):
        q.put(item)
        q.get()[-1].add_(1)
    assert shared.tolist() == [0, 2]
    q.close()


def test_an_item_whose_ticket_was_never_sent_is_passed_over():
    q = warpring.get_context("fork").SimpleQueue()
    q._writer.beside._connect().put_packed([b"interrupted", torch.zeros(1)])
    q.put(torch.ones(1))
    assert q.get().tolist() == [1]
