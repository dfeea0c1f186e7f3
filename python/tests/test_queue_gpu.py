"""CUDA tensors in a queue, and a DataLoader's pinned batches."""

import gc
import logging
import multiprocessing
import os
import queue
import select
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from conftest import LONG, eventually
from test_dataloader import Images, Squares, lies_in_a_queue, loader_of
from test_queue import put_all, run
from test_queue_faults import bytes_held, let_idle_memory_go, no_descriptors
from torch.utils.data import DataLoader

import warpring
from warpring._native import shared_gpu_bytes

SPAWN = multiprocessing.get_context("spawn")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")]
LARGE = 1 << 18
CYCLES_IN_A_SECOND = 1_500_000_000


def filled(number, size=LARGE):
    return torch.full((size,), number, dtype=torch.int32, device="cuda")


def put_cuda_tensors(q):
    for step in range(300):
        q.put({"step": torch.tensor(step), "on gpu": torch.full((step, 3), step, device="cuda").T})
    q.put([filled(1, 8 << 20), filled(2, 3), filled(3, 0), filled(4, 777)])


def test_cuda_tensors_outlive_their_putter():
    q = warpring.Queue()
    run(put_cuda_tensors, q, context=SPAWN)
    for step in range(300):
        item = q.get_nowait()
        assert (item["step"].is_cpu, item["on gpu"].is_cuda) == (True, True)
        assert item["step"] == step and item["on gpu"].tolist() == [[step] * step] * 3
    filled(0, 16 << 20)
    with no_descriptors(), pytest.raises(OSError, match="open files"):
        q.get_nowait()
    assert [tensor.sum().item() for tensor in q.get_nowait()] == [8 << 20, 6, 0, 4 * 777]


def size_of(number):
    return [5, 1024, LARGE, 3 * LARGE + 1][number % 4]


def put_some(jobs, numbers):
    put_all(jobs, (filled(number, size_of(number)) for number in numbers))


def get_until_none(jobs, done):
    while (tensor := jobs.get(timeout=LONG)) is not None:
        done.put((tensor.min().item(), tensor.max().item(), tensor.numel()))


def test_each_cuda_item_goes_whole_to_one_of_many_getters():
    jobs, done, count = warpring.Queue(6), warpring.Queue(), 600
    work = [(put_some, (jobs, range(start, count, 2))) for start in (0, 1)] + [(get_until_none, (jobs, done))] * 3
    processes = [SPAWN.Process(target=target, args=arguments) for target, arguments in work]
    for process in processes:
        process.start()
    assert sorted(done.get(timeout=LONG) for _ in range(count)) == [(n, n, size_of(n)) for n in range(count)]
    put_all(jobs, [None] * 3)
    for process in processes:
        process.join(LONG)
        assert process.exitcode == 0


def test_a_get_does_not_wait_for_its_stream_and_later_puts_leave_its_copy_alone():
    q, slow = warpring.Queue(), torch.cuda.Stream()
    put_all(q, [filled(0), filled(1)])
    with torch.cuda.stream(slow):
        q.get()
        torch.cuda._sleep(CYCLES_IN_A_SECOND)
        late = q.get()
    assert not slow.query()
    for number in range(2, 6):
        q.put(filled(number))
        assert q.get()[-1].item() == number
    slow.synchronize()
    assert late.eq(1).all()


def test_a_get_that_fails_on_the_gpu_leaves_its_item():
    q = warpring.Queue()
    q.put(filled(7))
    with mock.patch("warpring._values.tensors.maker", side_effect=torch.OutOfMemoryError):
        pytest.raises(torch.OutOfMemoryError, q.get)
    assert q.get_nowait().eq(7).all()


def descriptors_of_the_driver():
    return sum("nvidia" in os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))


def has_stored_descriptors(q):
    """They keep GPU memory that no process has mapped."""
    return bool(select.select(q._files.numbers()[2:], [], [], 0)[0])


def test_gpu_memory_is_given_back():
    q, item = warpring.Queue(), filled(1, 1 << 29)
    descriptors, before = descriptors_of_the_driver(), shared_gpu_bytes()
    put_all(q, [item] * 4)
    assert all(q.get()[-1].item() == 1 for _ in range(4))
    assert descriptors_of_the_driver() == descriptors
    assert shared_gpu_bytes() - before > 3 * item.nbytes and has_stored_descriptors(q)
    let_idle_memory_go(q)
    eventually(lambda: shared_gpu_bytes() <= before and not has_stored_descriptors(q))


def put_and_idle(q):
    q.put(filled(1, 1 << 28))
    assert shared_gpu_bytes() > 0
    eventually(lambda: shared_gpu_bytes() == 0)


def test_idle_processes_give_back_the_gpu_memory_of_an_item():
    q, before = warpring.Queue(), shared_gpu_bytes()
    putter = SPAWN.Process(target=put_and_idle, args=(q,))
    putter.start()
    assert q.get(timeout=LONG)[-1].item() == 1
    eventually(lambda: shared_gpu_bytes() <= before and not has_stored_descriptors(q))
    putter.join()
    assert putter.exitcode == 0


def test_more_large_items_than_there_are_slabs_go_through_the_host(caplog):
    q = warpring.Queue()
    with caplog.at_level(logging.WARNING, "warpring"):
        put_all(q, map(filled, range(140)))
        assert [q.get_nowait().unique().item() for _ in range(140)] == list(range(140))
    assert "through host memory" in caplog.text
    pytest.raises(queue.Empty, q.get_nowait)


def test_pinned_batches_are_views_and_may_be_kept():
    loader = loader_of(Squares(), pin_memory=True)
    kept = list(loader)
    del loader
    gc.collect()
    for ours, stock in zip(kept, DataLoader(Squares(), 4), strict=True):
        image, small = ours["nested"][0], ours["nested"][1]["small"]
        assert image.is_pinned() and lies_in_a_queue(image) and small.is_pinned()
        assert image.cuda(non_blocking=True).cpu().equal(stock["nested"][0])


def upload_and_drop(batches, stream):
    uploads = []
    with torch.cuda.stream(stream):
        for number, batch in enumerate(batches):
            if number % 20 == 8:
                torch.cuda._sleep(CYCLES_IN_A_SECOND // 2)
            uploads.append(batch.to("cuda", non_blocking=True))
    stream.synchronize()
    every = torch.cat(uploads)
    return every.amin(1).tolist(), every.amax(1).tolist()


def test_a_batch_may_be_dropped_before_its_upload_has_run_and_after_its_memory_was_given_back():
    loader, stream = loader_of(Images(), pin_memory=True, persistent_workers=True), torch.cuda.Stream()
    for _ in range(2):
        assert upload_and_drop(loader, stream) == (list(range(202)),) * 2
        results = loader._iterator._worker_result_queue
        eventually(lambda results=results: bytes_held(results) < 16 << 20)
    file = os.dup(results._files.numbers()[0])
    assert sum(1 for _ in loader) == 51
    del loader, results
    gc.collect()
    assert os.fstat(file).st_blocks * 512 < 2 << 20
    os.close(file)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_batch_that_another_thread_drops_does_not_spoil_a_capture(mode):
    batches, graph, total = iter(loader_of(Images(), pin_memory=True)), torch.cuda.CUDAGraph(), filled(0, 1)
    kept = [next(batches)]
    time.sleep(0.5)
    with torch.cuda.graph(graph, capture_error_mode=mode), ThreadPoolExecutor(1) as other:
        total.add_(1)
        other.submit(kept.clear).result()
        time.sleep(0.3)
        total.add_(1)
    graph.replay()
    assert total.item() == 2


def test_a_batch_that_is_dropped_in_a_capture_does_not_spoil_it():
    batches, graph, total = iter(loader_of(Images(), pin_memory=True)), torch.cuda.CUDAGraph(), filled(0, 1)
    batch = next(batches)
    time.sleep(0.5)
    with torch.cuda.graph(graph):
        total.add_(1)
        del batch
        total.add_(1)
    graph.replay()
    assert total.item() == 2 and next(batches)[:, 0].tolist() == [4, 5, 6, 7]
