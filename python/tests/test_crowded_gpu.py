"""Groups and rings of eight processes wait on one GPU at once, for ranks that are late behind a matmul."""

import os

import pytest

RANK = """
import random, torch

rank, mixes, groups = int(os.environ["RANK"]), int(os.environ["MIXES"]), {}
square, streams = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
everyone = warpring.Group.join("everyone", rank, 8, 100)
# A kernel's first launch stalls behind a pending wait.
for stream in streams:
    with torch.cuda.stream(stream):
        square @ square, torch.empty(1 << 24, device="cuda").fill_(1).mul_(2).eq(2).all().item()


def parts(draw):
    ranks, size = draw.sample(range(8), 8), draw.choice([2, 2, 3, 4, 8])
    return [tuple(sorted(ranks[at : at + size])) for at in range(0, 9 - size, size)]


def group_of(members, lane, mix):
    if lane not in groups:
        place = members.index(rank), len(members)
        groups[lane] = warpring.Group.join(f"g{mix}-{lane}-{members[0]}", *place, device="cuda:0")
        groups[lane].timeout = 10
    return groups[lane]


def ring_of(pair, lane, mix):
    name, sends = f"r{mix}-{lane}-{pair[0]}", rank == pair[0]
    end = (warpring.Producer.create if sends else warpring.Consumer.open)(name, device="cuda:0")
    end.timeout = 10
    retired.append(end)
    return end


layouts = [[], [], []]
for mix in range(mixes):
    draw, results, retired = random.Random(mix), [], []
    late = draw.sample(range(8), draw.randint(1, 5))
    for lane, stream in enumerate(streams):
        if not layouts[lane] or draw.random() < 0.25:
            layouts[lane] = parts(draw)
            retired.append(groups.pop(lane, None))
        count, is_ring, is_captured = draw.choice([1 << 12, 1 << 16, 1 << 18, 1 << 22]), lane == 2, draw.random() < 0.2
        members = next((members for members in layouts[lane] if rank in members), None)
        if members is None or (is_ring and rank not in members[:2]):
            continue
        with torch.cuda.stream(stream):
            peer = ring_of(members, lane, mix) if is_ring else group_of(members, lane, mix)
            values = torch.empty(count, device="cuda").fill_(mix + rank)

            def calls():
                for _ in range(3):
                    if not is_ring:
                        peer.all_reduce(values, "max")
                    else:
                        peer.send(values) if rank == members[0] else peer.recv_into(values)

            if is_captured and not is_ring:
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local"), calls(), graph.capture_end()
                retired.append(graph)
                calls = graph.replay
            if rank in late:
                time.sleep(0.01), square @ square
            calls()
            results.append(values.eq(mix + (members[0] if is_ring else members[-1])).all())
    torch.cuda.synchronize()
    assert all(result.item() for result in results), f"mix {mix}"
    everyone.barrier()
"""


@pytest.mark.gpu
def test_a_late_rank_finds_room_in_every_mix_of_groups_and_rings(peer):
    mixes = os.environ.get("WARPRING_MIXES", "10")
    ranks = [peer(RANK, RANK=str(rank), MIXES=mixes, CUDA_DEVICE_MAX_CONNECTIONS="8") for rank in range(8)]
    for rank in ranks:
        rank.finish()


STARVED = """
import torch

rank, values, graphs = int(os.environ["RANK"]), torch.ones(1 << 23, device="cuda"), []
groups = [warpring.Group.join(name, rank, 2, device="cuda:0") for name in ("first", "second")]
for group in groups:
    if os.environ["KEEPS"] == "False":
        graphs.clear()
    with torch.cuda.stream(torch.cuda.Stream()):
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(capture_error_mode="thread_local"), group.all_reduce(values), graphs[-1].capture_end()
    graphs[-1].replay(), torch.cuda.synchronize()
    print("captured", file=sys.stderr)
assert values.eq(4).all()
"""


@pytest.mark.gpu
@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" not in os.environ, reason="ranks that take turns hold no SMs")
@pytest.mark.parametrize("keeps", [True, False])
def test_a_capture_is_right_and_says_that_it_will_be_slow_if_a_living_graph_has_the_sms(peer, keeps):
    ranks = [peer(STARVED, RANK=str(rank), KEEPS=str(keeps)) for rank in range(2)]
    logs = [rank.finish().split("captured\n") for rank in ranks]
    assert not any("replays will be slow" in log[0] for log in logs), logs
    assert any("replays will be slow" in log[1] for log in logs) == keeps, logs


CROSSED = """
import torch

rank, jobs = int(os.environ["RANK"]), []
for name in "first", "second":
    group, values = warpring.Group.join(name, rank, 2, device="cuda:0"), torch.ones(1024, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        group.all_reduce(values), torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
            group.all_reduce(values, timeout=10)
    jobs.append((group, values, stream, graph))
for _ in range(4):
    for _, _, stream, graph in jobs[:: 1 - 2 * rank]:
        with torch.cuda.stream(stream):
            graph.replay(), time.sleep(0.05)
    torch.cuda.synchronize()
assert all(values.eq(32).all() for _, values, _, _ in jobs)
"""


@pytest.mark.gpu
def test_two_groups_graphs_may_be_replayed_in_opposite_orders(peer):
    for rank in [peer(CROSSED, RANK=str(rank), CUDA_DEVICE_MAX_CONNECTIONS="8") for rank in range(2)]:
        rank.finish()
