import datetime
import os
import signal
import subprocess
import sys
import textwrap
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from backend_ranks import meet, on_ranks, retire_ranks, settle  # noqa: F401

import warpring
from warpring.torch import _hierarchy


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@on_ranks(3, "aab")
def test_a_different_collective_is_named(rank, device):
    dist.all_reduce(tensor := torch.ones(64, device=device))
    with pytest.raises(warpring.Mismatch, match="rank 2" if rank != 2 else "rank"):
        dist.broadcast(tensor, 0) if rank == 2 else dist.all_reduce(tensor)
        settle(device)
    meet("raised")


@on_ranks("abb")
def test_a_different_length_is_named_on_the_other_machine(rank):
    with pytest.raises(warpring.Mismatch, match="global rank 2 called .* 5 of torch.float32"):
        dist.all_reduce(torch.ones(5 if rank == 2 else 4))
    meet("raised")


@on_ranks(3)
def test_a_sub_group_s_errors_give_global_ranks(rank):
    group = dist.new_group([0, 2])
    if rank != 1:
        with pytest.raises(warpring.Mismatch, match=r"rank 1 \(global rank 2\)" if rank == 0 else "rank 0"):
            dist.all_reduce(torch.ones(4 + rank), group=group)
    meet("raised")


@on_ranks(2)
def test_a_collective_times_out(rank, device):
    dist.all_reduce(tensor := torch.ones(4, device=device))
    dist.barrier()
    if rank == 0:
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.2))
        with pytest.raises(TimeoutError, match="rank 1"):
            dist.all_reduce(tensor, async_op=True).wait(datetime.timedelta(seconds=10))
    meet("timed out")


@on_ranks(2)
def test_a_receive_times_out_and_ends_the_group(rank):
    if rank == 0:
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.2))
        with pytest.raises(TimeoutError, match="rank 1 with tag 7"):
            dist.recv(torch.ones(4), 1, tag=7)
    else:
        with pytest.raises(warpring.PeerDied, match="rank 0"):
            dist.barrier()


@on_ranks(3)
def test_a_sub_group_s_transfers_give_global_ranks(rank):
    group = dist.new_group([0, 2])
    if rank == 2:
        dist.send(torch.ones(2), 0, group)
        dist.destroy_process_group(group)
    elif rank == 0:
        with pytest.raises(warpring.Mismatch, match=r"rank 1 \(global rank 2\) sent"):
            dist.recv(torch.ones(1), 2, group)
        dist.recv(torch.ones(2), 2, group)
        with pytest.raises(warpring.Closed, match=r"rank 1 \(global rank 2\)"):
            dist.recv(torch.ones(1), 2, group)
    meet("raised")


@on_ranks(2)
def test_bad_and_unsupported_calls_harm_nothing():
    with pytest.raises(NotImplementedError, match="warpring.*monitored_barrier"):
        dist.group.WORLD.monitored_barrier(datetime.timedelta(seconds=1))
    with pytest.raises(NotImplementedError, match="send.*sparse"):
        dist.isend(torch.ones(2).to_sparse(), 0)
    with pytest.raises(ValueError):
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
    with pytest.raises(ValueError, match="each of 2 ranks"):
        dist.all_gather([torch.ones(2)], torch.ones(2))
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor.item() == 2


@on_ranks(2)
def test_destroying_the_group_ends_transfers_that_nobody_wants(rank):
    works = [dist.isend(torch.ones(1 << 20), 1 - rank)]
    meet("sent")
    dist.group.WORLD.shutdown()
    works.append(dist.irecv(torch.ones(1), 1 - rank))
    for work in works:
        with pytest.raises(warpring.Closed):
            work.wait()


def after_connecting(engine, action):
    """Runs `action` once this rank has made the hierarchy's engine number `engine`. The last is 2."""
    made, make = [], _hierarchy.Gloo

    def make_and_act(*arguments):
        outer = make(*arguments)
        made.append(None)
        if len(made) == engine:
            action()
        return outer

    return mock.patch.object(_hierarchy, "Gloo", make_and_act)


@on_ranks("aba", "abc")
def test_no_rank_can_leave_a_group_while_another_is_connecting(rank):
    store = dist.distributed_c10d._get_default_store()

    def finish_late():
        time.sleep(0.3)
        store.set("connected", "")

    with after_connecting(2 if rank == 1 else None, finish_late):
        group = dist.new_group()
    assert store.check(["connected"])
    dist.destroy_process_group(group)


@pytest.mark.kills
@on_ranks("aba", killed=1)
def test_a_death_while_connecting_fails_the_others(rank):
    with after_connecting(2 if rank == 1 else None, die), pytest.raises(warpring.Error, match="Gloo failed"):
        dist.new_group()


@pytest.mark.kills
@on_ranks(3, killed=2)
def test_a_death_in_a_ddp_step_is_named(rank, device):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
    with pytest.raises(RuntimeError, match="rank 2"):
        for step in range(1000):
            loss = model(torch.ones(2, 8, device=device)).sum()
            if rank == 2 and step == 3:
                die()
            loss.backward()


@pytest.mark.kills
@on_ranks(4, killed=3)
def test_a_death_is_named_to_ranks_that_wait_for_someone_else(rank):
    meet("joined")
    if rank == 3:
        die()
    with pytest.raises(warpring.PeerDied, match="rank 3"):
        dist.send(torch.ones(1 << 20), 3) if rank == 2 else dist.recv(torch.ones(1), 1 - rank)


@pytest.mark.kills
@on_ranks("aabb", "abab", killed=3)
def test_a_death_is_named_on_the_other_machine(rank):
    dist.barrier()
    meet("joined")
    if rank == 3:
        die()
    with pytest.raises(warpring.PeerDied, match="global rank 3"):
        dist.all_reduce(torch.ones(4))
    # Nobody has learned of it from another's exit.
    store = dist.distributed_c10d._get_default_store()
    store.set(f"raised/{rank}", "")
    store.wait([f"raised/{other}" for other in range(3)])


@pytest.mark.kills
@pytest.mark.parametrize("call", ["recv", "all_reduce"])
@on_ranks("abb", killed=2)
def test_a_death_that_a_transfer_finds_is_named_on_the_other_machine(rank, call):
    meet("joined")
    if rank == 2:
        die()
    with pytest.raises(warpring.PeerDied, match="global rank 2"):
        dist.recv(torch.ones(1), rank + 1) if rank == 1 or call == "recv" else dist.all_reduce(torch.ones(1))


@pytest.mark.gpu
@pytest.mark.kills
@pytest.mark.parametrize("device", ["cuda:0"])
@on_ranks(2, killed=1)
def test_a_death_while_a_group_is_set_up_on_the_gpu_is_named(rank, device):
    tensor = torch.ones(1, device=device)
    meet("joined")
    if rank == 1:
        time.sleep(0.3)
        die()
    with pytest.raises(warpring.PeerDied, match="rank 1"):
        dist.all_reduce(tensor)


def run_script(tmp_path, launcher, source):
    header = "import os, sys, time, torch, torch.distributed as dist, warpring.torch\n"
    (script := tmp_path / "script.py").write_text(header + textwrap.dedent(source))
    done = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_torchrun_with_a_second_group_and_no_destroy(tmp_path):
    source = """
        for _ in range(2):
            dist.is_initialized() and dist.destroy_process_group()
            dist.init_process_group("warpring")
            dist.all_reduce(tensor := torch.ones(1))
        unanswered = dist.irecv(torch.ones(1), tag=9)
        os.write(1, b"sum %d;" % tensor.item())
    """
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    assert run_script(tmp_path, launcher, source).count("sum 2;") == 2


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_completed_send_outlives_its_process(tmp_path, method):
    source = f"""
        def main(rank):
            dist.init_process_group("warpring", "file://{tmp_path}/store", rank=rank, world_size=2)
            if rank == 0:
                return dist.send(torch.tensor([os.getpid()]), 1), dist.send(torch.tensor([7]), 1)
            dist.recv(tensor := torch.tensor([0]), 0)
            while os.path.exists(f"/proc/{{tensor.item()}}"):
                time.sleep(0.01)
            dist.recv(tensor, 0)
            try:
                dist.recv(tensor, 0)
            except warpring.Closed:
                print("got", tensor.item(), flush=True)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method="{method}")
    """
    assert "got 7" in run_script(tmp_path, [], source)


@pytest.mark.parametrize("odd", ["all_to_all", "scatter", "root", "reduce_scatter"])
@on_ranks(2, "ab")
def test_calls_that_move_the_same_bytes_do_not_pass_for_each_other(rank, odd):
    one, pair = torch.ones(2), [torch.ones(2), torch.ones(2)]
    calls = {
        "all_to_all": [lambda: dist.all_gather(pair, one), lambda: dist.all_to_all(pair, [one, one])],
        "scatter": [lambda: dist.gather(one, pair, 0), lambda: dist.scatter(one, pair, 1)],
        "root": [lambda: dist.reduce(one, 1), lambda: dist.reduce(one, 0)],
        "reduce_scatter": [lambda: dist.all_reduce(torch.ones(4)), lambda: dist.reduce_scatter(one, pair)],
    }
    with pytest.raises(warpring.Mismatch, match=odd.replace("root", "reduce")):
        calls[odd][rank]()
    meet("raised")


@pytest.mark.parametrize("call", ["isend(torch.ones(1 << 22), 1)", "all_reduce(torch.ones(1), async_op=True)"])
@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group()"])
def test_a_call_that_is_cut_short_by_the_end_fails_its_process(peer, tmp_path, call, ending):
    start = f"""
        import datetime, torch, torch.distributed as dist, warpring.torch
        warpring._exit.GRACE, limit = 0.2, datetime.timedelta(seconds=60)
        dist.init_process_group("warpring", "file://{tmp_path}/store", limit, 2, int(os.environ["RANK"]))
    """
    peer(start + "    sys.stdin.read()", RANK="1")
    early = peer(start + f"    work = dist.{call}; dist.group.WORLD._timeout = 0.2; {ending}", RANK="0")
    assert "after 0.2 s, and was" in early.finish(1)
