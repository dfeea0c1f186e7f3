"""Recognises the thread in which a DataLoader pins its batches."""

import sys
import threading


def of_this_thread() -> int | None:
    """Its GPU, or `None` in any other thread."""
    loop = getattr(sys.modules.get("torch.utils.data._utils.pin_memory"), "_pin_memory_loop", None)
    if loop is None or getattr(threading.current_thread(), "_target", None) is not loop:
        return None
    torch = sys.modules["torch"]
    return torch.cuda.current_device() if torch.cuda.is_available() else None
