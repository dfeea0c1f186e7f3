"""Making groups: on an old store, beside a death, and up to the limit of descriptors. And their barriers."""

import contextlib
import datetime
import os
import resource
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from backend_ranks import meet, on_ranks, retire_ranks  # noqa: F401

import warpring
from warpring.torch import _hierarchy, _layout, _process_group

# Past the harness's deadline, so a test that waits for it fails.
FOR_EVER = datetime.timedelta(minutes=10)
BRIEF = datetime.timedelta(seconds=0.2)
STEPS = {
    "roll call": (_layout._RollCall, "_sign"),
    "joining": (warpring._native.NativeGroup, "join"),
    "gloo": (_hierarchy, "Gloo"),
}


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def start_world(rank, size, timeout=FOR_EVER):
    """As torchrun's next attempt does: on the same store, and with the same names."""
    dist.distributed_c10d._world.group_count = 0
    kept = dist.FileStore(f"{os.environ['WARPRING_DIR']}/kept", -1)
    dist.init_process_group("warpring", store=kept, rank=rank, world_size=size, timeout=timeout)


def meet_without_a_world(name, rank, size):
    store = dist.FileStore(f"{os.environ['WARPRING_DIR']}/meetings", -1)
    store.set(f"{name}/{rank}", "")
    store.wait([f"{name}/{other}" for other in range(size)])


@pytest.mark.parametrize("late", [0, 2])
@on_ranks(3, "aab")
def test_a_restarted_job_may_reuse_its_store(rank, size, late):
    dist.destroy_process_group()
    for attempt in range(2):
        # One rank never came, which left the others' entries and their reports.
        if rank != late:
            with pytest.raises(TimeoutError, match=f"rank {late}"):
                start_world(rank, size, BRIEF)
        meet_without_a_world(f"failed {attempt}", rank, size)
        time.sleep(0.1 * (rank == late))
        start_world(rank, size)
        time.sleep(0.1 * (rank == late))
        for group in (dist.group.WORLD, dist.new_group([0, 2], FOR_EVER)):
            if rank != 1 or group is dist.group.WORLD:
                dist.all_reduce(one := torch.ones(1), group=group)
                assert one.item() == group.size()
        if rank == 2 - late:
            with pytest.raises(TimeoutError, match=f"rank {late}"):
                dist.new_group([0, 2], BRIEF)
        meet_without_a_world(f"ran {attempt}", rank, size)
        if attempt == 0:
            dist.destroy_process_group()


@pytest.mark.kills
@on_ranks(3, "aab", "baa", killed=1)
def test_a_rank_that_died_earlier_is_named_by_new_group(rank):
    meet("joined")
    if rank == 1:
        die()
    time.sleep(0.2 * (os.environ.get("WARPRING_MACHINE") == "b"))
    with pytest.raises(warpring.PeerDied, match="rank 1.* died"):
        dist.new_group(timeout=FOR_EVER)
    dist.all_reduce(one := torch.ones(1), group=dist.new_group([0, 2], FOR_EVER))
    assert one.item() == 2


@pytest.mark.kills
@pytest.mark.parametrize("is_world", [False, True])
@pytest.mark.parametrize("step", STEPS)
@on_ranks("aab", "baa", killed=1)
def test_a_death_at_any_step_of_making_a_group_is_named(rank, size, step, is_world):
    if is_world:
        dist.destroy_process_group()

    def die_once_seen(*_, **__):
        # Before its neighbour has seen it alive, a rank's entry could be an earlier attempt's.
        meet_without_a_world("seen", 1, 2)
        die()

    note = _process_group.Watch.note

    def note_and_tell(watch, other, token, is_near):
        note(watch, other, token, is_near)
        if other == 1 and is_near:
            dist.FileStore(f"{os.environ['WARPRING_DIR']}/meetings", -1).set("seen/0", "")

    patch = (*STEPS[step], die_once_seen) if rank == 1 else (_process_group.Watch, "note", note_and_tell)
    with mock.patch.object(*patch), pytest.raises(warpring.PeerDied, match="rank 1.* died"):
        start_world(rank, size) if is_world else dist.new_group(timeout=FOR_EVER)
    if is_world:
        dist.init_process_group("warpring", store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.parametrize("step", STEPS)
@on_ranks("aab", "aba")
def test_a_rank_that_fails_while_a_group_is_made_gives_the_others_its_reason(rank, step):
    failing = mock.patch.object(*STEPS[step], side_effect=MemoryError("no room"))
    expected = (MemoryError, "^no room") if rank == 1 else (warpring.PeerDied, "global rank 1 failed .* no room")
    with failing if rank == 1 else contextlib.nullcontext(), pytest.raises(expected[0], match=expected[1]):
        dist.new_group(timeout=FOR_EVER)
    dist.all_reduce(one := torch.ones(1), group=dist.new_group())
    meet("made")
    assert one.item() == 3 and not [name for name in os.listdir(os.environ["WARPRING_DIR"]) if name.endswith("badge")]


@on_ranks(8)
def test_at_the_limit_of_descriptors_every_rank_is_told_and_nothing_is_lost(rank, size):
    def count():
        return len(os.listdir("/proc/self/fd"))

    groups, before, usual = [], count(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 80, usual[1]))
    try:
        with pytest.raises((OSError, warpring.PeerDied), match="run out of file descriptors"):
            while True:
                groups.append(dist.new_group(timeout=FOR_EVER))
                dist.barrier(groups[-1])
        # At this rate 1,024 are enough for well over 89 groups.
        assert len(groups) >= 6 and count() <= before + 7 * len(groups)
        for index in range(len(groups)):
            dist.all_reduce(one := torch.ones(1), group=groups[index])
            assert one.item() == size
        for _ in range(3):
            dist.destroy_process_group(groups.pop())
        dist.barrier(dist.new_group())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def group_with_a_gpu(rank, **options):
    """One rank that sees a GPU is enough."""
    with mock.patch.object(_layout, "sees_a_gpu", lambda: rank == 1):
        return dist.new_group(**options)


@on_ranks(2, "aab")
def test_a_barrier_and_another_thread_s_collective_may_come_in_either_order(rank, size, device):
    group = group_with_a_gpu(rank)
    dist.all_reduce(torch.ones(1, device=device), group=group)
    thread = threading.Thread(target=dist.all_reduce, args=(one := torch.ones(1),), kwargs={"group": group})
    # Rank 0's thread is in its collective throughout the barriers, and the others' start afterwards.
    if rank == 0:
        thread.start()
        time.sleep(0.1)
    dist.barrier(group)
    dist.barrier(group, async_op=True).wait()
    if rank != 0:
        thread.start()
    thread.join()
    assert one.item() == size


@on_ranks(2)
def test_barriers_may_run_beside_a_checkpoint_that_is_saved_in_the_background(rank, device, tmp_path):
    from torch.distributed import checkpoint

    group, state = group_with_a_gpu(rank), {f"of {rank}": torch.full((3,), rank + 1.0, device=device)}
    saving = checkpoint.async_save(state, checkpoint_id=tmp_path / "saved", process_group=group)
    for _ in range(200):
        dist.barrier(group)
    saving.result()
    checkpoint.load(state := {f"of {1 - rank}": torch.zeros(3)}, checkpoint_id=tmp_path / "saved")
    assert state[f"of {1 - rank}"].tolist() == [2 - rank] * 3


@on_ranks(2, "ab")
def test_a_barrier_waits_for_every_rank_and_for_this_one_s_queued_calls(rank, device):
    group, store = group_with_a_gpu(rank), dist.distributed_c10d._get_default_store()
    dist.all_reduce(tensor := torch.ones(1, device=device), group=group)
    time.sleep(0.1 * rank)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier(group)
    assert work.is_completed()
    time.sleep(0.1 * rank)
    store.set(f"came/{rank}", "")
    dist.barrier(group)
    assert store.check(["came/0", "came/1"])


@pytest.mark.parametrize("ending", ["timeout", "interrupt", "abort"])
@on_ranks(3)
def test_a_barrier_apart_ends_with_the_first_cause(rank, ending):
    group = group_with_a_gpu(rank, timeout=FOR_EVER)
    kind, text = (
        (TimeoutError, "rank 0's barrier, waiting for") if ending == "timeout" else (warpring.PeerDied, "rank 0")
    )
    if rank == 2:
        meet("ended")
    elif rank == 0 and ending == "timeout":
        group.set_timeout(BRIEF)
    elif rank == 0 and ending == "interrupt":
        kind, text = KeyboardInterrupt, None
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    elif rank == 0:
        kind, text = warpring.Error, None
        threading.Timer(0.2, group.abort).start()
    with pytest.raises(kind, match=text):
        dist.barrier(group)
    if rank != 2:
        meet("ended")


@on_ranks(3)
def test_a_group_between_jobs_does_not_take_its_ranks_for_the_default_group_s(rank):
    """Its rank 1 is the default group's rank 2. The default group's rank 1 has nothing to do with it, and gives up."""
    c10d, store = dist.distributed_c10d, dist.PrefixStore("side", dist.distributed_c10d._get_default_store())
    if rank == 1:
        dist.group.WORLD.abort()
    meet("gave up")
    if rank != 1:
        time.sleep(0.2 * rank)
        limit = datetime.timedelta(seconds=20)
        group, _ = c10d._new_process_group_helper(2, rank // 2, [], "warpring", store, "side", timeout=limit)
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        dist.all_reduce(tensor := torch.ones(4), group=group)
        assert tensor.eq(2).all()
    meet("done")
