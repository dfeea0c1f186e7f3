"""Calls that `warpring run` serves, among ranks that share a GPU. NCCL must take those, and needs MPS for it:

LD_PRELOAD=libnccl.so.2 benches/with-mps pytest python/tests/test_run_on_gpu.py
"""

import os
import pathlib
import re
import subprocess
import sys

import pytest
from test_backend_nccl import CANNOT_SHARE
from test_run import needs_engines

needs_mps = pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" not in os.environ, reason="needs MPS")
pytestmark = [pytest.mark.gpu, CANNOT_SHARE, needs_mps]

SHARING = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_MAX_CTAS": "4",
    "CUDA_DEVICE_MAX_CONNECTIONS": "4",
}


@pytest.fixture
def play(monkeypatch):
    # Tests that run at once must count the GPU's SMs together.
    monkeypatch.delenv("WARPRING_DIR")

    def play(scene, ranks, serve="auto", **variables):
        program = [sys.executable, pathlib.Path(__file__).with_name("nccl_ranks.py"), scene, str(ranks)]
        command = [sys.executable, "-m", "warpring", "run", "--serve", serve, "--", *program]
        variables = {**os.environ, **SHARING, **variables}
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(done.stdout)
        assert done.returncode == 0 and "NCCL keeps" not in done.stdout
        return done.stdout

    return play


@pytest.mark.parametrize(("ranks", "serve", "path"), [(4, "auto", "auto"), (3, "all", "auto"), (2, "all", "host")])
def test_random_calls_and_groups_give_what_nccl_gives(play, ranks, serve, path):
    play("random_calls", ranks, serve, WARPRING_PATH=path)


def test_a_communicator_is_served_however_it_was_made(play):
    play("ways_of_making", 4, "all")


def test_one_thread_may_drive_every_rank(play):
    play("one_thread", 1, "all", CUDA_DEVICE_MAX_CONNECTIONS="8")


def test_replays_and_eager_calls_need_no_order_between_their_streams(play):
    play("unordered_graphs", 2, "all")


def test_ranks_route_alike_whatever_their_own_addresses_and_streams(play):
    play("awkward_calls", 2, "all")


def test_serving_all_gives_the_same_sums_for_every_batch(play):
    play("any_batch", 3, "all")


def test_a_later_run_goes_by_the_cache_and_leaves_a_call_that_failed_its_check_to_nccl(play):
    assert play("one_sum", 2).count("served 1 of 1") == 2
    (costs,) = pathlib.Path(os.environ["XDG_CACHE_HOME"]).glob("warpring/costs-*")
    costs.write_text(re.sub(r"(?<=all_reduce 65536 )\S+", "inf", costs.read_text()))
    assert play("one_sum", 2, "all").count("served 0 of 1") == 2


def test_a_slow_rank_is_waited_for_and_a_dead_one_holds_the_stream_until_an_abort(play):
    play("slow_and_dead", 3, "all")


def test_another_thread_s_abort_ends_a_wait(play):
    play("aborted", 2, "all")


@needs_engines
def test_vllm_s_communicator_replays(play):
    play("vllm_graph", 2)
