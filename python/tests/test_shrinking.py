"""Groups that outlive a rank: `Group.shrink`, PyTorch's two ways, and torchft."""

import datetime
import multiprocessing
import os
import pickle
import signal
import time

import pytest
import torch
import torch.distributed as dist
from backend_ranks import meet, on_ranks, retire_ranks, same, settle  # noqa: F401
from conftest import LONG

import warpring


def die():
    # Killing a busy MPS client can take the others down.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    os.kill(os.getpid(), signal.SIGKILL)


def total_of(value, device, group=None):
    total = torch.full((3,), float(value), device=device)
    dist.all_reduce(total, group=group)
    return total[0].item()


@on_ranks(4, killed=0)
def test_a_group_shrinks_after_a_death_and_then_drops_a_stalled_rank(rank, device):
    group, ones = warpring.Group.join("own", rank, 4, LONG, device=device), torch.ones(5, device=device)
    group.timeout = LONG
    for bad in (rank, 4):
        pytest.raises(ValueError, group.shrink, drop=[bad])
    pytest.raises(ValueError, group.shrink, -1)
    group.all_reduce(ones)
    group.barrier()
    if rank == 0:
        die()
    with pytest.raises(warpring.PeerDied) as death:
        group.all_reduce(ones.clone())
        group.synchronize()
    assert death.value.rank == pickle.loads(pickle.dumps(death.value)).rank == 0

    three = group.shrink()
    assert (three.rank, three.old_ranks, three.last_completed, three.timeout) == (rank - 1, (1, 2, 3), 2, LONG)
    pytest.raises(warpring.Closed, group.shrink)
    three.all_reduce(ones)
    three.send(ones + rank, (three.rank + 1) % 3)
    assert three.recv((three.rank - 1) % 3).tolist() == [12 + (rank + 1) % 3 + 1] * 5

    store = dist.distributed_c10d._get_default_store()
    if rank == 2:
        store.wait(["dropped"])
        with pytest.raises(warpring.Closed, match="dropped rank 1"):
            three.shrink()
        return
    with pytest.raises(TimeoutError, match="rank 1"):
        three.shrink(0.3)
    store.set(f"waited/{rank}", "")
    store.wait(["waited/1", "waited/3"])
    with three.shrink(drop=[1]) as two:
        store.set("dropped", "")
        two.all_reduce(ones)
        assert (two.old_ranks, two.last_completed, ones.tolist()) == ((0, 2), 1, [24] * 5)


def test_a_ring_s_death_has_no_rank(ring):
    tx, rx = ring()
    tx.abort()
    assert pytest.raises(warpring.PeerDied, rx.recv).value.rank is None


@on_ranks(4, "aabb", killed=0)
@pytest.mark.parametrize("flags", [0, 1])
def test_the_default_group_shrinks_twice_and_has_new_groups(rank, flags, device):
    assert total_of(rank, device) == 6
    meet("summed")
    if rank == 0:
        die()
    with pytest.raises(warpring.Error):
        total_of(rank, device)
        settle(device)
    shrunk = dist.shrink_group([0], shrink_flags=flags)
    assert shrunk is dist.group.WORLD and (dist.get_rank(), dist.get_world_size()) == (rank - 1, 3)
    assert total_of(rank, device) == 6 and dist.get_process_group_ranks(shrunk) == [0, 1, 2]
    pair = dist.new_group([0, 2])
    if rank != 2:
        assert total_of(rank, device, pair) == 4
    dist.barrier()
    if rank != 2:
        dist.shrink_group([1], shrink_flags=flags)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False, device=device))
        model(torch.full((1,), float(rank), device=device)).backward()
        assert model.module.weight.grad.item() == 2


@on_ranks(4, killed=3)
def test_a_subgroup_also_loses_a_dead_rank_that_was_not_named(rank):
    group = dist.new_group([1, 2, 3])
    meet("made")
    if rank == 3:
        die()
    if rank == 1:
        shrunk = dist.shrink_group([1], group)
        assert (dist.get_process_group_ranks(shrunk), total_of(7, "cpu", shrunk)) == ([1], 7)


@pytest.mark.skipif(not hasattr(dist.distributed_c10d, "_reconfigure"), reason="this PyTorch has no reconfigure")
@on_ranks(4, "abab", killed=1)
def test_a_replacement_joins_by_reconfigure(rank, device):
    c10d, store = dist.distributed_c10d, dist.FileStore(f"{os.environ['WARPRING_DIR']}/again")
    dist.destroy_process_group()
    dist.init_process_group("warpring", store=store, rank=0, world_size=1, enable_reconfigure=True)
    with pytest.raises(warpring.Closed):
        total_of(1, device)
    assert c10d._supports_reconfigure()
    store.set(f"handle/{rank}", c10d._get_reconfigure_handle())
    handles = [store.get(f"handle/{each}").decode() for each in range(4)]
    for bad in (handles[:rank], [*handles, "another backend's"]):
        pytest.raises(ValueError, c10d._reconfigure, 0, bad)
    if rank < 3:
        c10d._reconfigure(1, handles[:3]).wait()
        assert (dist.get_rank(), dist.get_world_size(), total_of(rank, device)) == (rank, 3, 3)
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(warpring.Error):
            total_of(rank, device)
            settle(device)
    c10d._reconfigure(2, [handles[each] for each in (3, 0, 2)]).wait()
    assert (dist.get_rank(), total_of(rank, device)) == ((3, 0, 2).index(rank), 5)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False, device=device))
    model(torch.full((1,), 3.0 * rank, device=device)).backward()
    assert model.module.weight.grad.item() == 5


def train_with_torchft(replica, lighthouse, dies_in, last_step, reports):
    from torchft import DistributedDataParallel, Manager, Optimizer
    from torchft.checkpointing.pg_transport import PGTransport

    from warpring.torchft import ProcessGroupWarpring

    torch.manual_seed(replica)
    model, limit = torch.nn.Linear(4, 1), datetime.timedelta(seconds=LONG)
    group, store = ProcessGroupWarpring(limit), dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        group,
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        hostname="127.0.0.1",
        replica_id=f"replica{replica}",
        checkpoint_transport=PGTransport(group, limit, torch.device("cpu")),
    )
    shared = DistributedDataParallel(manager, model)
    optimizer = Optimizer(manager, torch.optim.SGD(model.parameters(), 0.01))
    while not last_step.value or manager.current_step() < last_step.value:
        step = manager.current_step()
        optimizer.zero_grad()
        if step >= dies_in and manager.num_participants() == 3:
            die()
        shared(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        if manager.current_step() > step:
            reports.put((replica, manager.current_step(), manager.num_participants(), model.weight.detach()))
        time.sleep(0.02)
    manager.shutdown()
    group.shutdown()


def test_torchft_goes_on_without_a_killed_replica_and_heals_its_replacement():
    from torchft import coordination

    server = coordination.LighthouseServer(
        "127.0.0.1:0", min_replicas=2, join_timeout_ms=500, heartbeat_timeout_ms=2000
    )
    address, context = f"http://127.0.0.1:{server.address().rsplit(':', 1)[1]}", multiprocessing.get_context("spawn")
    reports, last_step, replicas, weights = warpring.Queue(), context.Value("i", 0, lock=False), [], {}

    def start(dies_in=10**9):
        arguments = (len(replicas), address, dies_in, last_step, reports)
        replicas.append(context.Process(target=train_with_torchft, args=arguments, daemon=True))
        replicas[-1].start()

    def follow_until(is_awaited):
        deadline = time.monotonic() + LONG
        while True:
            replica, step, participants, weight = reports.get(timeout=deadline - time.monotonic())
            same(weights.setdefault(step, weight), weight)
            if is_awaited(replica, step, participants):
                return step

    try:
        start(), start(), start(dies_in=3)
        follow_until(lambda *_: replicas[2].exitcode == -signal.SIGKILL)
        before = max(weights)
        follow_until(lambda _, step, participants: step > before + 2 and participants == 2)
        start()
        last_step.value = 30 + follow_until(lambda replica, _, participants: (replica, participants) == (3, 3))
        follow_until(lambda replica, step, _: (replica, step) == (3, last_step.value))
        for process in replicas:
            process.join(LONG)
        assert [process.exitcode for process in replicas] == [0, 0, -signal.SIGKILL, 0]
        assert not weights[before].equal(weights[last_step.value])
    finally:
        for process in replicas:
            process.kill()
        server.shutdown()
