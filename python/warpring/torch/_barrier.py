"""Barriers.

Beside NCCL, a barrier has no place in the order of Gloo's calls, so one thread may make it while another saves a
checkpoint. A group that has a GPU keeps its barriers apart in the same way. The ranks agree on that when the group is
made, since they may first use the GPU at different times.
"""

import functools
import time

import torch

from .. import _native
from ._collectives import CpuCollectives, Engine, GpuCollectives
from ._hierarchy import Hierarchy
from ._work import ThreadWork, Work, finished
from ._worker import Worker


class Barriers:
    def __init__(self, cpu: CpuCollectives, roster: _native.Roster, is_apart: bool) -> None:
        self._cpu, self._roster, self._is_apart = cpu, roster, is_apart
        # On the collectives' thread, a barrier could come ahead of another thread's call on only some ranks.
        self.worker = Worker("barriers")

    def run(self, gpu: GpuCollectives | None, is_async: bool, timeout: float) -> Work:
        # The group does not see the replays of a graph.
        replayed = torch.cuda.current_stream(gpu.device).record_event() if gpu else None

        def wait_for_all(engine: Engine, limit: float) -> None:
            self._cpu.matcher.synchronize(limit)
            if gpu and replayed:
                _finish(gpu.engine, replayed, limit)
            if not self._is_apart:
                engine.barrier(limit)
            elif isinstance(engine, Hierarchy):
                engine.barrier_apart(lambda: self._roster.barrier(limit), limit)
            else:
                self._roster.barrier(limit)

        if not self._is_apart:
            return self._cpu.run(wait_for_all, [], is_async, timeout)
        # It finishes after the calls that are queued on the CPU, unless one of their callbacks is the caller.
        queued = self._cpu.run(lambda engine, limit: None, [], False, timeout)

        def wait_in_turn() -> None:
            queued.wait()
            wait_for_all(self._cpu.engine, timeout)

        if not (is_async or self.worker.unfinished):
            wait_in_turn()
            return finished([])
        work = ThreadWork([], self.worker)
        job = functools.partial(work.run, wait_in_turn)
        # A future's callback may wait for a barrier of its own.
        job() if self.worker.is_this_thread() else self.worker.submit(job)
        return work


def _finish(engine: Engine, replayed: torch.cuda.Event, timeout: float) -> None:
    engine.synchronize(timeout)
    # Ctrl-C cannot end the driver's own wait.
    started = time.monotonic()
    while not replayed.query():  # type: ignore[no-untyped-call]
        engine.check()
        if (waited := time.monotonic() - started) > 1e-4:
            time.sleep(min(waited / 8, 0.025))
    engine.check()
