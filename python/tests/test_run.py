"""`warpring run` gets between real programs and their real NCCL. No GPU is needed for that."""

import os
import pathlib
import re
import subprocess
import sys

import pytest
import torch

ENGINES = os.environ.get("WARPRING_TEST_ENGINES")
needs_engines = pytest.mark.skipif(not ENGINES, reason="scripts/test installs vLLM and JAX's plug-in")
pytestmark = pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="this PyTorch has no NCCL")

# With no communicator NCCL refuses it, but it counts.
CALL = "(None, None, ctypes.c_size_t(1), 7, 0, None, None)"


def calls_seen(code):
    command = [sys.executable, "-m", "warpring", "run", "--", sys.executable, "-c", f"import ctypes\n{code}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pathlib.Path(__file__).parent, timeout=200)
    assert done.returncode == 0, done.stderr
    assert f"in front of NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}, {sys.prefix}" in done.stderr
    return int(re.search(r"warpring served 0 of (\d+) NCCL calls", done.stderr)[1])


def test_every_function_that_pytorch_links_is_ours_if_we_have_it_and_else_nccl_s(tmp_path):
    # The loader says where it binds each symbol.
    watched = {**os.environ, "LD_BIND_NOW": "1", "LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(tmp_path / "log")}
    variables = [f"{name}={watched[name]}" for name in watched.keys() - os.environ.keys()]
    command = [sys.executable, "-m", "warpring", "run", "--", "env", *variables, sys.executable, "-c", "import torch"]
    subprocess.run(command, check=True, timeout=200)
    pattern = r"libtorch_cuda.so \[0\] to \S*/(\S+) \[0\]: normal symbol `(nccl\w+)'"
    homes = {name: home for log in tmp_path.glob("log.*") for home, name in re.findall(pattern, log.read_text())}
    ours = {name for name, home in homes.items() if home == "libwarpring_nccl.so"}
    assert {"ncclCommInitRankConfig", "ncclGroupEnd", "ncclCommAbort"} < ours
    assert homes["ncclGetUniqueId"] == homes["ncclCommRegister"] == "libnccl.so.2"
    # A release that makes its collectives through other names would pass us by.
    assert {name for name in homes if re.match("nccl(All|Reduce|Broadcast|Bcast|CommInit|CommSplit)", name)} < ours


@needs_engines
def test_vllm_s_wrapper_calls_us():
    if torch.cuda.nccl.version() < (2, 30):
        pytest.skip("vLLM needs a later NCCL")
    code = f"""
import vllm_parts
library = vllm_parts.load("pynccl_wrapper").NCCLLibrary()
assert library.ncclGetRawVersion() > 22000 and library._funcs["ncclAllReduce"]{CALL} == 4
"""
    assert calls_seen(code) == 1


@needs_engines
def test_jax_s_plug_in_calls_us():
    # It calls NCCL only on a GPU, through stubs that it does not export.
    plug_in = next(pathlib.Path(ENGINES).glob("jax_plugins/*/xla_cuda_plugin.so"))
    symbols = subprocess.run(["nm", plug_in], capture_output=True, text=True, check=True).stdout
    at = {name: int(at, 16) for at, name in re.findall(r"^(\w+) \w (GetPjrtApi|ncclAllReduce)$", symbols, re.M)}
    code = f"""
known = ctypes.cast(ctypes.CDLL({str(plug_in)!r}).GetPjrtApi, ctypes.c_void_p).value
assert ctypes.CFUNCTYPE(ctypes.c_int)(known + {at["ncclAllReduce"] - at["GetPjrtApi"]}){CALL} == 4
"""
    assert calls_seen(code) == 1
