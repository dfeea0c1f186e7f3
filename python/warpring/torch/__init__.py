"""Importing this registers the `torch.distributed` backend "warpring". docs/torch.md is the manual."""

import os

import torch.distributed as dist

from . import _shrinking
from ._creation import create
from ._process_group import NAME
from ._rms_norm import all_reduce_rms_norm
from ._settings import register, set_max_blocks, use_pool
from ._token_switch import TokenSwitch

__all__ = ["TokenSwitch", "all_reduce_rms_norm", "register", "set_max_blocks", "use_pool"]


def _register() -> None:
    """Also the package's entry point, through which newer releases of PyTorch find the backend with no import."""
    if NAME.upper() not in dist.Backend._plugins:
        # PyTorch moves some tensors to the GPU for a backend that lists one. Asking CUDA would start it.
        has_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"] if has_gpu else ["cpu"])
        _shrinking.install()


_register()
