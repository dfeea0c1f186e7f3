"""Makes a job of overlapping meshes hang in many ways, and asks `warpring inspect` who is to blame.

The job then runs with one rank 5% slower than the rest, which should lead `kept_waiting_s`. It prints one line of JSON.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

import warpring.torch  # noqa: F401

PATIENCE = 10.0
STEP_S, SLOW_STEPS = 0.01, 100
# What the sentence must say of each fault, eager and replayed.
SAYS = {
    "asleep": ("has not made the call", "has not replayed the call"),
    "stopped": ("is stopped", "is stopped"),
    "skipping": ("has probably skipped", "has probably skipped"),
    "in a long kernel": ("its GPU has not reached it", "its GPU has not reached it"),
}


@dataclass(frozen=True)
class Hang:
    fault: str
    culprit: int
    # The place in a step of the call at which it happens.
    call: int
    is_replayed: bool
    # How long it may take to find. A long kernel lasts just that long.
    seconds: float


class Job:
    """One rank. A step is a call in each mesh. On a GPU each has a stream, so that a skipped one can be made up."""

    def __init__(self, rank: int, size: int, meshes: int, device: str) -> None:
        rows = [list(range(first, first + size // 2)) for first in (0, size // 2)]
        columns = [list(column) for column in zip(*rows, strict=True)]
        cuts = [("tensor", rows), ("data", columns)][: meshes - 1]
        self.groups: list[Any] = [dist.new_subgroups_by_enumeration(cut, group_desc=name)[0] for name, cut in cuts]
        self.groups.append(dist.group.WORLD)
        self.rank, self.is_on_gpu = rank, device != "cpu"
        self.values = [torch.zeros(1024, device=device) for _ in self.groups]
        self.streams = [torch.cuda.Stream() for _ in self.groups if self.is_on_gpu]  # type: ignore[no-untyped-call]
        self.cycles_a_second = 1e3 * torch.cuda.get_device_properties(0).clock_rate if self.is_on_gpu else 0.0
        self.step()
        self.graphs = [self.capture(call) for call in range(len(self.streams))]

    def capture(self, call: int) -> torch.cuda.CUDAGraph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=self.streams[call]):
            dist.all_reduce(self.values[call], group=self.groups[call])
        return graph

    def work(self, seconds: float) -> None:
        if self.is_on_gpu:
            torch.cuda._sleep(int(seconds * self.cycles_a_second))  # type: ignore[no-untyped-call]
        else:
            time.sleep(seconds)

    def make(self, call: int, is_replayed: bool) -> None:
        with torch.cuda.stream(self.streams[call] if self.is_on_gpu else None):
            self.graphs[call].replay() if is_replayed else dist.all_reduce(self.values[call], group=self.groups[call])

    def step(
        self, is_replayed: bool = False, hang: Hang | None = None, parent: Connection | None = None, slowness: float = 1
    ) -> None:
        making_up = None
        self.work(STEP_S * slowness)
        for call in range(len(self.groups)):
            fault = hang.fault if hang and (hang.culprit, hang.call) == (self.rank, call) else ""
            if parent and fault == "skipping":
                making_up = threading.Thread(target=self.make_up, args=(call, is_replayed, parent))
                making_up.start()
                continue
            if parent and fault == "asleep":
                parent.recv()
            elif fault == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            elif hang and fault:
                self.work(hang.seconds)
            if self.is_on_gpu:
                self.streams[call].wait_stream(torch.cuda.current_stream())
            self.make(call, is_replayed)
            if self.is_on_gpu:
                torch.cuda.current_stream().wait_stream(self.streams[call])
        if making_up:
            making_up.join()
        if self.is_on_gpu:
            torch.cuda.synchronize()

    def make_up(self, call: int, is_replayed: bool, parent: Connection) -> None:
        parent.recv()
        self.make(call, is_replayed)


def serve(rank: int, arguments: argparse.Namespace, store: str, parent: Connection) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("warpring", f"file://{store}", rank=rank, world_size=arguments.ranks)
    job = Job(rank, arguments.ranks, arguments.meshes, arguments.device)
    while (order := parent.recv()) is not None:
        if isinstance(order, Hang):
            for _ in range(4):
                job.step(order.is_replayed)
            parent.send(None)
            parent.recv()
            job.step(order.is_replayed, order, parent)
        for _ in range(0 if isinstance(order, Hang) else SLOW_STEPS):
            job.step(slowness=1.05 if rank == order else 1)
        parent.send(None)
    dist.destroy_process_group()


def inspect() -> Any:
    command = [sys.executable, "-m", "warpring", "inspect", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def hear(pipes: list[Connection]) -> None:
    for pipe in pipes:
        if not pipe.poll(12 * PATIENCE):
            raise TimeoutError("a rank has not finished its step")
        pipe.recv()


def try_hang(hang: Hang, pipes: list[Connection], pid: int) -> tuple[float | None, bool]:
    """The seconds until the right answer, and whether a wrong one came before it."""
    for order in (hang, None):
        for pipe in pipes:
            pipe.send(order)
        if order:
            hear(pipes)
    started, was_wrong, took = time.monotonic(), False, None
    while took is None and time.monotonic() - started < hang.seconds:
        found = inspect()
        named = found["culprits"][:1] if hang.fault == "skipping" else found["culprits"]
        if named == [pid] and SAYS[hang.fault][hang.is_replayed] in found["verdict"]:
            took = time.monotonic() - started
        elif named and not was_wrong:
            print(hang, pid, found["verdict"], file=sys.stderr)
            was_wrong = True
    if hang.fault == "stopped":
        os.kill(pid, signal.SIGCONT)
    elif "kernel" not in hang.fault:
        pipes[hang.culprit].send(None)
    hear(pipes)
    return took, was_wrong


def kept_waiting(pids: list[int]) -> list[float]:
    ranks = [rank for group in inspect()["groups"] for rank in group["ranks"]]
    return [sum(rank["kept_waiting_s"] for rank in ranks if rank["pid"] == pid) for pid in pids]


def run(arguments: argparse.Namespace, pipes: list[Connection], pids: list[int]) -> dict[str, Any]:
    choose, is_on_gpu = random.Random(arguments.seed), arguments.device != "cpu"
    faults, outcomes = [fault for fault in SAYS if is_on_gpu or "kernel" not in fault], []
    for index in range(arguments.hangs):
        fault = faults[index % len(faults)]
        # To skip the last call of a step is only to be late for it.
        call = choose.randrange(arguments.meshes - (fault == "skipping"))
        is_replayed, seconds = (
            is_on_gpu and index // len(faults) % 2 == 1,
            arguments.kernel if "kernel" in fault else PATIENCE,
        )
        hang = Hang(fault, choose.randrange(len(pids)), call, is_replayed, seconds)
        outcomes.append(try_hang(hang, pipes, pids[hang.culprit]))
    before, slow = kept_waiting(pids), choose.randrange(len(pids))
    for pipe in pipes:
        pipe.send(slow)
    hear(pipes)
    kept = [round(now - earlier, 4) for now, earlier in zip(kept_waiting(pids), before, strict=True)]
    times = [took for took, _ in outcomes if took is not None]
    return {
        "hangs": len(outcomes),
        "named": len(times),
        "wrong_at_first": sum(was_wrong for _, was_wrong in outcomes),
        "longest_s": round(max(times, default=0), 3),
        "slow_rank": slow,
        "kept_waiting_s": kept,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--ranks", type=int, default=8, choices=[4, 6, 8])
    parser.add_argument("--meshes", type=int, default=3, choices=[2, 3])
    parser.add_argument("--hangs", type=int, default=200)
    parser.add_argument("--kernel", type=float, default=1.2, help="the seconds of a long kernel")
    parser.add_argument("--seed", type=int, default=0)
    arguments, fork = parser.parse_args(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WARPRING_DIR"] = folder
        pipes = [fork.Pipe() for _ in range(arguments.ranks)]
        ranks = [
            fork.Process(target=serve, args=(rank, arguments, f"{folder}/store", pipe), daemon=True)
            for rank, (_, pipe) in enumerate(pipes)
        ]
        for rank in ranks:
            rank.start()
        print(json.dumps(run(arguments, [pipe for pipe, _ in pipes], [rank.pid or 0 for rank in ranks])))
        for pipe, _ in pipes:
            pipe.send(None)
        for rank in ranks:
            rank.join()


if __name__ == "__main__":
    main()
