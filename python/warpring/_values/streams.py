"""Which stream a call goes on, and keeping its arrays until that stream is done with them."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from .leaf import CUPY, TORCH, Leaf

# The native end never lets a caller get further ahead of the GPU than this.
_MOST_CALLS_AHEAD = 130


def _cupy_stream(gpu: int) -> Any:
    return sys.modules["cupy"].cuda.get_current_stream(gpu)


def current_stream(gpu: int) -> int:
    """PyTorch's if it uses CUDA, else CuPy's, else the default stream."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        from .tensors import current_stream

        return int(current_stream(gpu))
    return int(_cupy_stream(gpu).ptr) if sys.modules.get("cupy") else 0


class Streams:
    """One end's use of its GPU's streams. For an end on the CPU, every stream is 0."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self._torch_current: Any = None
        self._torch_streams: dict[int, Any] = {}
        # A CuPy stream goes with its last reference, and the native end may come back to it.
        self._cupy_streams: dict[int, Any] = {}
        self._held: deque[list[Any]] = deque(maxlen=_MOST_CALLS_AHEAD)

    def current(self) -> int:
        if self.gpu < 0:
            return 0
        if sys.modules.get("cupy"):
            self._keep_cupy_stream()
        return current_stream(self.gpu)

    def claim(self, leaves: Sequence[Leaf]) -> int:
        """The stream for a call on these leaves. Their memory is not reused before that call has run."""
        if self.gpu < 0:
            return 0
        if len(leaves) == 1 and leaves[0].kind == TORCH and leaves[0].is_on_gpu:
            return self._claim_tensors(leaves)
        tensors = [leaf for leaf in leaves if leaf.is_on_gpu and leaf.kind == TORCH]
        others = [leaf for leaf in leaves if leaf.is_on_gpu and leaf.kind != TORCH]
        if others:
            self._held.append([leaf.value for leaf in others])
        if tensors:
            return self._claim_tensors(tensors)
        return self._keep_cupy_stream() if any(leaf.kind == CUPY for leaf in others) else self.current()

    def let_go(self) -> None:
        """Every call so far has run."""
        self._held.clear()

    def _claim_tensors(self, leaves: Sequence[Leaf]) -> int:
        if self._torch_current is None:
            from .tensors import current_stream

            self._torch_current = current_stream
        handle: int = self._torch_current(self.gpu)
        stream = self._torch_streams.get(handle)
        if stream is None:
            stream = self._torch_streams[handle] = sys.modules["torch"].cuda.current_stream(self.gpu)
        for leaf in leaves:
            leaf.value.record_stream(stream)
        return handle

    def _keep_cupy_stream(self) -> int:
        stream = _cupy_stream(self.gpu)
        self._cupy_streams[stream.ptr] = stream
        return int(stream.ptr)
