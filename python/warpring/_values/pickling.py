"""A queue's items. Tensors and large buffers stay out of the pickle, so that they are copied only once."""

import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .leaf import optional


def _tensor_number(number: int) -> Any:
    raise pickle.UnpicklingError("only a queue can load this")


def _dress(tensor: Any, cls: type, requires_grad: bool) -> Any:
    return sys.modules["torch"].Tensor._make_subclass(cls, tensor, requires_grad)


def _has_plain_memory(tensor: Any) -> bool:
    return bool(optional(f"{__package__}.tensors").has_plain_memory(tensor))


def is_bare_tensor(item: Any) -> bool:
    """Whether its dtype, shape and values are all there is to it."""
    torch = sys.modules.get("torch")
    return bool(
        torch and type(item) is torch.Tensor and not (item.requires_grad or vars(item)) and _has_plain_memory(item)
    )


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        self.tensors: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        pickle.Pickler.__init__(self, file, 5, buffer_callback=self.buffers.append)
        # So that connections and the like still go. Making this table is the slow part of the base class.
        self.dispatch_table = {**self._copyreg_dispatch_table, **self._extra_reducers}  # type: ignore[attr-defined]

    def reducer_override(self, item: Any) -> Any:
        torch = sys.modules.get("torch")
        # torch.multiprocessing would share these through this process, and they must outlive it.
        if not torch or not isinstance(item, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
            return NotImplemented
        if is_bare_tensor(item):
            self.tensors.append(item)
            return _tensor_number, (len(self.tensors) - 1,)
        if isinstance(item, torch.Tensor) and _has_plain_memory(item):
            bare = item.detach().as_subclass(torch.Tensor)
            return _dress, (bare, type(item), item.requires_grad), vars(item) or None, None, None, _set_attributes
        return item.__reduce_ex__(5)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class _Unpickler(pickle.Unpickler):
    tensors: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.tensors.__getitem__ if found is _tensor_number else found


def dump(item: Any) -> tuple[bytes, list[Any], list[memoryview]]:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(item)
    return file.getvalue(), pickler.tensors, [buffer.raw() for buffer in pickler.buffers]


def load(text: bytes, tensors: list[Any], buffers: list[memoryview]) -> Any:
    unpickler = _Unpickler(io.BytesIO(text), buffers=buffers)
    unpickler.tensors = tensors
    return unpickler.load()
