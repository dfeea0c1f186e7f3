"""Two machines of two ranks on one GPU, with real NCCL between them. On the CPU, the same with Gloo.

NCCL must take ranks that share a GPU. If PyTorch's own does not, name one in the environment:

    LD_PRELOAD=libnccl.so.2 pytest python/tests/test_backend_nccl.py -m gpu
"""

import contextlib
import os
import pathlib
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from backend_ranks import logged_warnings, meet, on_ranks, retire_ranks  # noqa: F401
from test_backend_machines import REDUCTIONS, Checks, chunks_of
from test_backend_training import STEPS, check_data_parallel, new_model

import warpring
from warpring.torch._gloo import Gloo
from warpring.torch._paths import SHARING_RELEASE, nccl_release

CANNOT_SHARE = pytest.mark.skipif(
    tuple(nccl_release()) < SHARING_RELEASE,
    reason=f"NCCL {nccl_release()} refuses ranks that share a GPU; put {list(SHARING_RELEASE)} or later in LD_PRELOAD",
)
GPU = pytest.param("cuda:0", marks=[pytest.mark.gpu, CANNOT_SHARE])


@contextlib.contextmanager
def as_separate_hosts():
    """Gives the path of NCCL's log. NCCL reads these variables once, when a process first uses it."""
    log = pathlib.Path(os.environ["WARPRING_DIR"], f"nccl-{dist.get_rank()}.log")
    variables = {
        "NCCL_HOSTID": f"machine-{os.environ['WARPRING_MACHINE']}",
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
        # Under MPS, every rank's blocks must fit the GPU at once.
        "NCCL_MAX_CTAS": "4",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": str(log),
    }
    with mock.patch.dict(os.environ, variables):
        yield log


def calls_in_nccl():
    """By the count of PyTorch's own backend."""
    gpu = dist.group.WORLD._gpu
    return gpu.engine._nccl._engine._get_sequence_number_for_group() if gpu and gpu.engine._nccl else 0


@contextlib.contextmanager
def carried(checks, name, least):
    """At least `least` calls must be NCCL's and none Gloo's. On the CPU they must be Gloo's."""
    before = calls_in_nccl()
    with mock.patch.object(Gloo, "move", autospec=True, side_effect=Gloo.move) as move, checks.of(name):
        yield
    with checks.of(f"the carrier of {name}"):
        by_nccl, by_gloo = calls_in_nccl() - before, move.call_count
        wanted, other = (by_gloo, by_nccl) if checks.device == "cpu" else (by_nccl, by_gloo)
        assert wanted >= least and not other, f"NCCL made {by_nccl} calls, and Gloo {by_gloo}"


@pytest.mark.parametrize("device", ["cpu", GPU])
@on_ranks("aabb", timeout=45)
def test_every_call_is_exact_and_ddp_matches_one_process(rank, size, device):
    checks = Checks(device)
    with as_separate_hosts() as log, logged_warnings() as warnings:
        # The ranks choose their path through Gloo.
        with checks.of("the first call"):
            dist.all_reduce(one := torch.ones(1, device=device))
            assert one.item() == size
        with carried(checks, "the reductions", 3 * len(REDUCTIONS)):
            for dtype, op in REDUCTIONS:
                checks.reductions(1001, dtype, op)
        with carried(checks, "calls of several chunks", 15), chunks_of(1 << 20):
            checks.reductions(300_001, torch.float32, "SUM")
            checks.reductions(300_001, torch.float32, "MAX")
            checks.movements(300_001)
        with carried(checks, "small, empty and strided calls", 15):
            for length in (0, 3):
                checks.reductions(length, torch.float32, "SUM")
                checks.movements(length)
            checks.particulars()
        with chunks_of(1 << 20):
            for length in (0, 5, 300_001):
                checks.transfers(length)
        with carried(checks, "DDP", 2 * STEPS):
            model = torch.nn.parallel.DistributedDataParallel(new_model(device), bucket_cap_mb=0.002)
            check_data_parallel(model, rank, size, device)
        with checks.of("barrier"):
            dist.barrier()
    with checks.of("the warnings"):
        paths = ["the max of torch.float32", "the sum of torch.int16", "sends and receives"]
        assert [sum(path in text for text in warnings) for path in paths] == [device != "cpu"] * 3, warnings
        assert not [text for text in warnings if "collectives of CUDA" in text], warnings
    if device != "cpu":
        with checks.of("NCCL's log"):
            lines = log.read_text().splitlines()
            checks.failures += [line for line in lines if checks.failures and "WARN" in line][:10]
            assert any("nRanks 4 nNodes 2" in line for line in lines), "NCCL did not see two machines"
    checks.finish()


@pytest.mark.kills
@pytest.mark.parametrize("device", [GPU])
@on_ranks("aabb", killed=3, timeout=20)
def test_a_rank_that_waits_for_nccl_is_told_of_its_neighbour_s_death(rank, device):
    with as_separate_hosts():
        dist.all_reduce(tensor := torch.ones(1, device=device))
        assert tensor.item() == 4 and calls_in_nccl()
    meet("joined")
    if rank == 3:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    store = dist.distributed_c10d._get_default_store()
    # The other machine makes no call, since PyTorch's watchdog would end its ranks.
    if rank == 2:
        with pytest.raises(warpring.PeerDied, match="global rank 3"):
            dist.all_reduce(tensor)
            pytest.fail(f"{tensor.item()} was served")
        store.set("told", "")
    store.wait(["told"])
    dist.group.WORLD.abort()


@pytest.mark.parametrize("device", [GPU])
@pytest.mark.parametrize("fault", ["a short part", "a failure ahead"])
@on_ranks("aabb", timeout=25)
def test_no_rank_uses_a_call_that_nccl_carried_wrongly(rank, device, fault):
    pair = dist.new_group([0, 1])
    with as_separate_hosts():
        group = dist.new_group()
        dist.all_to_all_single(tensor := torch.ones(4, device=device), torch.ones(4, device=device), group=group)
        dist.all_reduce(tensor, group=group)
        if rank < 2:
            dist.all_reduce(tensor, group=pair)
        torch.cuda.synchronize()
    meet("joined")
    with pytest.raises(warpring.Error):
        if fault == "a short part":
            coming = [1, 1, 1, 1 if rank else 2]
            dist.all_to_all_single(
                tensor := torch.zeros(sum(coming), device=device), tensor.new_ones(4), coming, [1] * 4, group
            )
        else:
            if rank < 2:
                dist.all_reduce(tensor[: 3 + rank], group=pair)
            dist.all_reduce(tensor, group=group)
        pytest.fail(f"{tensor.tolist()} was served")
    meet("told")
    group.abort()
    dist.group.WORLD.abort()
