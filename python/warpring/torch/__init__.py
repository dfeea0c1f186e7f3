"""Importing this registers the `torch.distributed` backend "warpring". docs/torch.md is the manual."""

import torch.distributed as dist

from ._process_group import NAME, create

__all__: list[str] = []

dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
