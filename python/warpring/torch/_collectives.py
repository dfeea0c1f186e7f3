"""When and where a collective runs: inline or on a thread for the CPU, and on which stream for a GPU."""

import functools
import logging
from collections.abc import Callable, Iterable
from threading import get_ident, main_thread

import torch

from .. import Group, _native
from ._errors import FINAL
from ._hierarchy import Hierarchy
from ._layout import Layout
from ._paths import SlowPaths, can_all_use_nccl
from ._side_stream import SideStream
from ._work import Tensors, ThreadWork, Work, finished
from ._worker import Worker

Engine = Group | Hierarchy
# A collective, given its engine and its timeout in seconds.
Call = Callable[[Engine, float], object]

log = logging.getLogger("warpring.torch")


class _Collectives:
    def __init__(self, group: Group, layout: Layout, timeout: float, slow_paths: SlowPaths, use_nccl: bool) -> None:
        self.group, self.slow_paths = group, slow_paths
        self.engine: Engine = self.group
        path = "warpring alone"
        if len(layout.islands) > 1:
            self.engine = Hierarchy(self.group, layout, timeout, slow_paths, use_nccl)
            islands = [[layout.global_ranks[rank] for rank in island] for island in layout.islands]
            path = "NCCL alone" if use_nccl else f"warpring inside each of {islands}, and Gloo between them"
        log.info("%s tensors of ranks %s go through %s", group.device, layout.global_ranks, path)

    def close(self, timeout: float) -> Exception | None:
        """A failure must not stop the rest from closing."""
        try:
            self.engine.close(timeout)
        except FINAL as error:
            return error
        return None


class CpuCollectives(_Collectives):
    def __init__(self, layout: Layout, timeout: float, group: Group | None) -> None:
        """Without the island's `group`, it joins one."""
        place, size, ranks = layout.island.index(layout.rank), len(layout.island), layout.island_global_ranks
        group = group or Group(_native.NativeGroup.join(layout.name, (place, size), ranks, -1, timeout))
        super().__init__(group, layout, timeout, SlowPaths(layout), False)
        self.roster, self.matcher = group._native.roster(), _native.Matcher(group._native)
        self.worker = Worker("collectives")

    def run(self, call: Call, outputs: Tensors, is_async: bool, timeout: float) -> Work:
        if not (is_async or self.worker.unfinished):
            call(self.engine, timeout)
            return finished(outputs)
        work = ThreadWork(outputs, self.worker)
        job = functools.partial(work.run, functools.partial(call, self.engine, timeout))
        # A future's callback may wait for a collective of its own, which must not queue behind that callback.
        job() if self.worker.is_this_thread() else self.worker.submit(job)
        return work

    def all_gather(self, output: torch.Tensor, input: torch.Tensor, timeout: float) -> None:
        self.run(lambda engine, limit: engine.all_gather(output, input, timeout=limit), [], False, timeout).wait()


class GpuCollectives(_Collectives):
    def __init__(
        self, cpu: CpuCollectives, layout: Layout, device: torch.device, may_hold: bool, timeout: float
    ) -> None:
        # On one machine this makes no CPU collective, since another thread may be making those.
        use_nccl = len(layout.islands) > 1 and can_all_use_nccl(
            str(torch.cuda.get_device_properties(device).uuid),
            layout,
            functools.partial(cpu.all_gather, timeout=timeout),
            cpu.slow_paths,
        )
        group = Group(_native.NativeGroup.join_beside(cpu.roster, device.index, may_hold, timeout))
        super().__init__(group, layout, timeout, cpu.slow_paths, use_nccl)
        self.device, self.ordinal = device, device.index
        self._main_thread = main_thread().ident
        self._side = SideStream(self.group, device, self.engine.check)

    def run(self, call: Call, outputs: Tensors, inputs: Iterable[torch.Tensor], is_async: bool, timeout: float) -> Work:
        if is_async:
            # The caller may give its own tensors other memory while the call runs.
            used = [tensor.data for tensor in (*outputs, *inputs)]
            return self._side.run(functools.partial(call, self.engine, timeout), outputs, used)
        if get_ident() == self._main_thread or not self._must_keep_step():
            call(self.engine, timeout)
        else:
            self.group._native.keep_step(True)
            call(self.engine, timeout)
            self.group._native.keep_step(False)
        return finished(outputs)

    def _must_keep_step(self) -> bool:
        """Whether this thread may be one of several that each have a group. Autograd's acts for its caller."""
        has_others = len(torch.distributed.distributed_c10d._world.pg_map) > 1
        is_eager = torch._C._current_graph_task_id() < 0 and not torch.cuda.is_current_stream_capturing()
        return has_others and is_eager and self.engine is self.group

    def close(self, timeout: float) -> Exception | None:
        """Gives only a failure that no call has raised."""
        is_unreported = self.group._native.is_unreported()
        failure = super().close(timeout)
        self._side.close()
        return failure if is_unreported else None
