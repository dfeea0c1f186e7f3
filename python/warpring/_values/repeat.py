"""A loop usually sends or fills the same tensor each time, and describing it anew costs more than the launch."""

import weakref
from typing import Any

from . import kinds
from .leaf import TORCH, Leaf


class LastCall:
    """The native arguments of an end's last call on a dense GPU tensor."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._last: tuple[Any, Any, Any] = (None, None, None)
        self._current_stream: Any = None

    def keep(self, value: Any, leaf: Leaf, form: Any, stream: int) -> None:
        if leaf.value is value and leaf.kind == TORCH and leaf.is_on_gpu:
            self._current_stream = self._current_stream or kinds.tensors().current_stream
            facts = (leaf.part[0], leaf.shape, value.dtype, form[4], stream)
            self._last = (weakref.ref(value), facts, (form, [leaf.part], stream))

    def arguments_for(self, value: Any, tag: int | None) -> Any:
        """None unless it is the same tensor, unchanged but for its values, on the same stream."""
        tensor, facts, arguments = self._last
        if tensor is None or value is None or tensor() is not value or not value.is_contiguous():
            return None
        now = (value.data_ptr(), value.shape, value.dtype, tag, self._current_stream(self._gpu))
        return arguments if now == facts else None
