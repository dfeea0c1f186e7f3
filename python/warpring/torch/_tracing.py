"""When one of the package's own operators has to go through PyTorch's dispatcher."""

import torch
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling

_PLAIN_CLASSES = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether a tracer or a subclass has to see a call. The dispatcher costs as much as a small one."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or not _PLAIN_CLASSES.issuperset(map(type, tensors))
