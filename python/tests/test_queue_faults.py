"""A queue among kills, stops, signals and scarcity."""

import contextlib
import ctypes
import faulthandler
import gc
import itertools
import multiprocessing
import os
import queue
import random
import resource
import signal
import sys
import time

import numpy
import pytest
import torch
from conftest import LONG, eventually
from test_queue import FORK, put_all, run

import warpring

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
FAULTS = int(os.environ.get("WARPRING_QUEUE_FAULTS", "400"))
PR_SET_PDEATHSIG = 1


def bytes_held(q):
    return os.fstat(q._files.numbers()[0]).st_blocks * 512


def let_idle_memory_go(q):
    time.sleep(1.2)
    for _ in range(2):
        q.put(0)
        q.get()
    time.sleep(0.6)
    with pytest.raises(queue.Empty):
        q.get_nowait()


def test_memory_follows_what_waits():
    q = warpring.Queue()
    run(put_all, q, [bytes(64 << 20), *[bytes(3000)] * 10_000])
    assert bytes_held(q) > 90 << 20
    assert sum(len(q.get()) for _ in range(10_001)) == (64 << 20) + 30_000_000
    let_idle_memory_go(q)
    assert bytes_held(q) < 1 << 20


def test_processes_that_make_no_more_calls_give_memory_back():
    q = warpring.Queue()
    run(put_all, q, [bytes(64 << 20)])
    assert len(q.get()) == 64 << 20
    eventually(lambda: bytes_held(q) < 1 << 20)


def test_segments_are_reused_after_a_backlog_and_by_other_putters():
    q, tensor, lengths = warpring.Queue(), torch.ones(16 << 10), []
    for _ in range(5):
        run(put_all, q, [tensor] * 500)
        assert all(q.get().equal(tensor) for _ in range(500))
        lengths.append(os.fstat(q._files.numbers()[0]).st_size)
    assert lengths[-1] - lengths[0] < 50 * tensor.nbytes


def get_under_rising_caps(q, length):
    torch.set_num_threads(1)
    for room in range(1 << 20, 1 << 30, 8 << 20):
        with open("/proc/self/statm") as sizes:
            resource.setrlimit(resource.RLIMIT_AS, (int(sizes.read().split()[0]) * resource.getpagesize() + room, -1))
        with contextlib.suppress(MemoryError, OSError, RuntimeError):
            got = q.get_nowait()
            break
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert room > 1 << 20 and len(got) == length


@pytest.mark.parametrize("make", [bytes, lambda count: "x" * count, lambda count: torch.ones(count // 16, 4)[:, 0]])
def test_a_get_that_runs_out_of_memory_keeps_its_item(make):
    q, item = warpring.Queue(), make(40 << 20)
    q.put(item)
    run(get_under_rising_caps, q, len(item), context=multiprocessing.get_context("spawn"))
    assert q.empty()


def variable(name):
    return os.environ[name]


class Unready:
    """It can be unpickled only once there is a variable."""

    def __reduce__(self):
        return variable, ("READY",)


def test_an_item_that_cannot_be_unpickled_goes_to_the_back(monkeypatch):
    q = warpring.get_context("fork").JoinableQueue(2)
    put_all(q, [[torch.ones(1), Unready()], "next"])
    with pytest.raises(KeyError, match="READY"):
        q.get()
    monkeypatch.setenv("READY", "yes")
    assert [q.get(), q.get()] == ["next", [1, "yes"]]
    q.task_done(), q.task_done(), q.join()


def test_an_interrupt_during_a_long_copy_leaves_the_item():
    q, before = warpring.Queue(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    q.put(torch.ones(64 << 20))
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            q.get()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert q.get_nowait().sum() == 64 << 20


@contextlib.contextmanager
def no_descriptors():
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 8, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in held:
            os.close(descriptor)


def test_a_getter_with_no_descriptors_loses_nothing():
    q = warpring.Queue()
    run(put_all, q, [0])
    with no_descriptors(), pytest.raises(OSError, match="open files"):
        q.get_nowait()
    assert q.get_nowait() == 0
    run(put_all, q, [1, bytes(1 << 20)])
    with no_descriptors():
        got = [q.get_nowait(), q.get_nowait()]
    assert got == [1, bytes(1 << 20)]


@pytest.mark.parametrize("call", ["get", "put"])
def test_an_interrupt_at_any_point_leaves_the_queue_usable(call):
    def interrupt_often():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        q = warpring.Queue(50)
        for _ in range(500):
            put_all(q, range(50 if call == "get" else 0))
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, random.uniform(10e-6, 200e-6))
                for number in itertools.count():
                    q.get(timeout=0.001) if call == "get" and number < 50 else None
                    q.put(number) if call == "put" and number < 50 else None
            left = [q.get_nowait() for _ in range(q.qsize())]
            assert left == list(range(50 - len(left), 50) if call == "get" else range(len(left)))
            q.put_nowait("more")
            assert q.get_nowait() == "more"

    run(interrupt_often)


def test_a_signal_handler_and_a_finaliser_may_put_in_the_middle_of_a_call():
    def put_from_everywhere():
        q, full, signals = warpring.Queue(), warpring.Queue(1), itertools.count()

        class Cycle:
            def __init__(self):
                self.me = self

            def __del__(self):
                q.put("finaliser")

        signal.signal(signal.SIGALRM, lambda *_: (q.put("handler"), next(signals)))
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 5e-4)
        assert q.get(timeout=LONG) == "handler"
        for number in range(5000):
            Cycle()
            q.put([number, numpy.ones(3)])
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.collect()
        got = [q.get_nowait() for _ in range(q.qsize())]
        assert [item[0] for item in got if type(item) is list] == list(range(5000))
        assert (got.count("finaliser"), got.count("handler")) == (5000, next(signals) - 1)

        full.put("old")
        signal.signal(signal.SIGALRM, lambda *_: (full.get(), full.put("handler"), full.get()))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        full.put("waited", timeout=LONG)
        assert full.get_nowait() == "waited"

    run(put_from_everywhere)


@pytest.mark.parametrize("view", [lambda t: t[:, ::2], lambda t: t[:, ::5], lambda t: t.view(1, 2, -1)[..., ::3]])
def test_a_forked_child_copies_strided_tensors_after_its_parent_used_openmp(view):
    threads, there, back = torch.get_num_threads(), warpring.Queue(), warpring.Queue()
    torch.set_num_threads(2)
    there.put(sent := view(torch.rand(2000, 2000) + 1))
    child = FORK.Process(target=lambda: back.put(there.get()), daemon=True)
    child.start()
    torch.set_num_threads(threads)
    assert back.get(timeout=LONG).equal(sent)
    child.join()


def test_kills_and_stops_among_putters_and_getters(tmp_path):
    """Each process logs an item's name after its call. So a kill can leave one put, or one get, out of the logs."""
    faulthandler.dump_traceback_later(300 + FAULTS / 5, exit=True, file=sys.__stderr__)
    q, names, log = (
        warpring.Queue(16),
        itertools.count(1),
        os.open(tmp_path / "log", os.O_CREAT | os.O_WRONLY | os.O_APPEND),
    )

    def putter(name):
        for number in itertools.count(name << 32):
            size = random.choice([1, 100, 5000, 40_000, 200_000])
            with contextlib.suppress(warpring.PeerDied):
                q.put(numpy.full(size, number))
                os.write(log, numpy.array([0, number]).tobytes())

    def getter(_):
        while True:
            item = q.get()
            os.write(log, numpy.array([1 if (item == item[0]).all() else 2, item[0]]).tobytes())

    def start(role):
        name, pid = next(names), os.fork()
        if pid == 0:
            try:
                # Or a test that is killed would leave them spinning.
                ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
                role(name)
            finally:
                os._exit(1)
        return pid

    def kill(pid):
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL

    def await_progress():
        size, deadline = os.fstat(log).st_size, time.monotonic() + LONG
        # More than the queue holds, so there must be both puts and gets.
        while os.fstat(log).st_size < size + 16 * 40:
            assert time.monotonic() < deadline, "the others are stuck"
            time.sleep(0.0005)

    roles = [putter] * 4 + [getter] * 4
    pids, dead_getters = [start(role) for role in roles], 4
    try:
        for _ in range(FAULTS):
            at = random.randrange(8)
            if random.random() < 0.5:
                os.kill(pids[at], signal.SIGSTOP)
                await_progress()
                os.kill(pids[at], signal.SIGCONT)
            else:
                kill(pids[at])
                pids[at], dead_getters = start(roles[at]), dead_getters + (roles[at] is getter)
                await_progress()
    finally:
        for pid in pids:
            kill(pid)
        os.close(log)
    kinds, numbers = numpy.fromfile(tmp_path / "log", numpy.int64).reshape(-1, 2).T
    got = [*numbers[kinds == 1].tolist(), *(int(q.get_nowait()[0]) for _ in range(q.qsize()))]
    assert 2 not in kinds, "an item was torn"
    assert len(got) == len(set(got)), "an item came twice"
    assert len(set(numbers[kinds == 0].tolist()) - set(got)) <= dead_getters
    for number in range(16):
        q.put_nowait(number)
    assert [q.get_nowait() for _ in range(16)] == list(range(16))
    let_idle_memory_go(q)
    assert bytes_held(q) < 1 << 20
