"""A routing, a dispatch and a combine through `TokenSwitch`, among ranks that share GPU 0. Run it under `with-mps`.

The rows are those of floors/experts_floor.cu. Each line is JSON, with the median µs of all three, replayed and eager.
`ok` says whether the results were right.
"""

import argparse
import json
import os
import tempfile

import torch
import torch.distributed as dist
from collectives import DEADLINE, ENVIRONMENT, timed

from warpring.torch import TokenSwitch

WIDTH, EXPERTS, PICKS = 7168, 256, 8


def measure(count: int, layout: str, meeting: object) -> dict[str, object]:
    ranks = dist.get_world_size()
    weights, picks = torch.rand(count, EXPERTS, device="cuda").topk(PICKS)
    rows = torch.randint(8, (count, WIDTH), device="cuda").bfloat16()
    copies = torch.nn.functional.one_hot(picks * ranks // EXPERTS, ranks).sum(1)
    switch = TokenSwitch(None, EXPERTS, count, count * ranks if layout == "flat" else PICKS * (count + count // 4 + 8))

    def once() -> torch.Tensor:
        routing = switch.create_routing(picks, layout=layout)
        return switch.combine(routing, switch.dispatch(routing, rows, weights)[0])

    calls, graph = 2 if count > 128 else 50, torch.cuda.CUDAGraph()
    once()
    eager = timed(lambda: [once() for _ in range(calls)], calls, meeting)[0]
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(calls):
            result = once()
    replayed = timed(graph.replay, calls, meeting)[0]
    is_right = result.float().equal(rows.float() * (copies.sign() if layout == "flat" else copies).sum(1, keepdim=True))
    return {"ranks": ranks, "rows": count, "layout": layout, "graph": replayed, "eager": eager, "ok": is_right}


@torch.no_grad()
def worker(rank: int, ranks: int, counts: list[int], store: str) -> None:
    torch.manual_seed(rank)
    dist.init_process_group("warpring", f"file://{store}", DEADLINE, ranks, rank)
    meeting = dist.new_group(backend="gloo")
    for count in counts:
        for layout in "flat", "expert_major":
            if not (row := measure(count, layout, meeting))["ok"] or rank == 0:
                print(json.dumps(row), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8], default=[2, 4, 8])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32, 128, 4096], help="of each rank")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as folder:
            options = (ranks, arguments.rows, f"{folder}/store")
            torch.multiprocessing.start_processes(worker, options, ranks, start_method="fork")  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
