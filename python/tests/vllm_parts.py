"""Imports vLLM's own NCCL wrapper and communicator, with stand-ins for the rest of vLLM."""

import importlib
import os
import sys
import types
from unittest import mock

import torch


def load(name):
    home = os.environ["WARPRING_TEST_ENGINES"]
    for package in ("vllm", "vllm.utils", "vllm.distributed", "vllm.distributed.device_communicators"):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [os.path.join(home, *package.split("."))]
    others = {
        "envs": mock.Mock(VLLM_NCCL_SO_PATH=None, VLLM_DISABLE_PYNCCL=False, VLLM_USE_NCCL_SYMM_MEM=False),
        "logger": mock.Mock(),
        "platforms": mock.Mock(**{"current_platform.is_rocm.return_value": False}),
        "distributed.utils": mock.Mock(StatelessProcessGroup=type("Group", (), {})),
        "utils.torch_utils": mock.Mock(current_stream=torch.accelerator.current_stream),
    }
    sys.modules.update({f"vllm.{name}": module for name, module in others.items()})
    return importlib.import_module(f"vllm.distributed.device_communicators.{name}")
