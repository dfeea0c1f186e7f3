"""Recognises the thread in which a DataLoader pins its batches."""

import sys
import threading
from collections.abc import Callable


def of_this_thread() -> tuple[int, Callable[[], bool]] | None:
    """Its GPU, and a native test for a capture on the caller's stream. `None` in any other thread."""
    loop = getattr(sys.modules.get("torch.utils.data._utils.pin_memory"), "_pin_memory_loop", None)
    if loop is None or getattr(threading.current_thread(), "_target", None) is not loop:
        return None
    torch = sys.modules["torch"]
    return (torch.cuda.current_device(), torch._C._cuda_isCurrentStreamCapturing) if torch.cuda.is_available() else None
