import gc
import os
import time

import numpy
import pytest
import torch
from conftest import LONG
from test_queue import FORK
from test_queue_faults import bytes_held
from torch.utils.data import DataLoader, Dataset, default_collate

import warpring

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


class Squares(Dataset):
    def __len__(self):
        return 202

    def __getitem__(self, index):
        image = torch.full((100 + index // 4 % 7 * 30, 100), index * index)
        nested = [image, {"small": torch.full((3,), index), "array": image.numpy().astype("f4")}]
        return {"nested": nested, "name": str(index), "y": numpy.float32(index)}


def loader_of(data, method="fork", **options):
    context = warpring.get_context(method)
    return DataLoader(data, 4, num_workers=2, timeout=LONG, multiprocessing_context=context, **options)


def lies_in_a_queue(tensor):
    with open("/proc/self/maps") as maps:
        ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "warpring-queue" in line]
    return any(start <= tensor.data_ptr() < end for start, end in ranges)


def own_collate(samples):
    return default_collate(samples)


@pytest.mark.parametrize(
    ("method", "options"),
    [("fork", {}), ("fork", {"collate_fn": own_collate}), ("spawn", {"persistent_workers": True})],
)
def test_the_batches_are_the_same_and_may_be_kept(method, options):
    loader = loader_of(Squares(), method, **options)
    kept = list(loader)
    assert sum(1 for _ in loader) == len(kept)
    del loader
    gc.collect()
    for ours, stock in zip(kept, DataLoader(Squares(), 4), strict=True):
        assert ours.pop("name") == stock.pop("name") and lies_in_a_queue(ours["nested"][0])
        torch.testing.assert_close(ours, stock)


class Mixed(Squares):
    def __getitem__(self, index):
        return torch.full((50_000,), index + 0.5, dtype=torch.float64 if index % 4 else torch.float32)


def test_samples_of_several_types_are_promoted():
    batch = next(iter(loader_of(Mixed())))
    assert batch.dtype == torch.float64 and batch[:, -1].tolist() == [0.5, 1.5, 2.5, 3.5]


class Images(Squares):
    def __getitem__(self, index):
        return torch.full((1 << 18,), float(index))


def test_the_memory_of_dropped_batches_is_reused_and_in_the_end_given_back():
    batches = iter(loader_of(Images()))
    results, kept = batches._worker_result_queue, next(batches)
    for _ in range(40):
        next(batches)
    assert bytes_held(results) < 12 * kept.nbytes
    file = os.dup(results._files.numbers()[0])
    del batches, results
    gc.collect()
    assert os.fstat(file).st_blocks * 512 < kept.nbytes + (1 << 20) and kept[:, -1].tolist() == [0, 1, 2, 3]
    del kept
    assert os.fstat(file).st_blocks * 512 < 1 << 20
    os.close(file)


def test_a_forked_child_keeps_a_batch_that_its_parent_drops():
    batches, go, answer = iter(loader_of(Images())), FORK.Event(), FORK.SimpleQueue()
    held = [next(batches)]
    child = FORK.Process(target=lambda: answer.put(go.wait(LONG) and held[0].numpy()[:, ::1000].mean(1).tolist()))
    child.start()
    held.clear()
    for number, _ in enumerate(batches):
        time.sleep(1.2 * (number == 20))
    go.set()
    assert answer.get() == [0, 1, 2, 3]
    child.join()


def test_a_worker_costs_the_trainer_no_more_descriptors_than_the_stock_one():
    def descriptors(context, workers):
        gc.collect()
        before = len(os.listdir("/proc/self/fd"))
        batches = iter(DataLoader(range(100), 4, num_workers=workers, multiprocessing_context=context))
        for _ in range(8):
            next(batches)
        return len(os.listdir("/proc/self/fd")) - before

    ours, stock = (descriptors(context, 2) - descriptors(context, 1) for context in (warpring.get_context(), FORK))
    assert 0 < ours <= max(stock, 5)


class Broken(Squares):
    def __getitem__(self, index):
        raise KeyError("no such sample")


def test_a_worker_s_exception_reaches_the_trainer():
    with pytest.raises(KeyError, match="no such sample"):
        next(iter(loader_of(Broken())))


def test_an_error_that_cannot_be_pickled_keeps_its_text_and_its_base():
    def fail(_):
        raise type("Local", (ValueError,), {})("the shard is corrupt")

    with pytest.raises(ValueError, match="Local: the shard is corrupt"):
        list(DataLoader(range(4), num_workers=1, collate_fn=fail, multiprocessing_context=warpring.get_context("fork")))
