"""A queue's items. Tensors and large buffers stay out of the pickle, so that they are copied only once."""

import contextlib
import copy
import enum
import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._native import is_plain_tensor
from .common import optional
from .frameworks import tensors


class Sharing(enum.Enum):
    """What becomes of the tensors that PyTorch counts as shared, which are those in shared memory and those on a
    GPU."""

    # The former stay shared, and the latter are copied.
    HOST = enum.auto()
    # Both stay shared, and `torch.multiprocessing` sees to that.
    ALL_BY_TORCH = enum.auto()


def _tensor_number(number: int) -> Any:
    raise pickle.UnpicklingError("only a queue can load this")


def _storage_number(number: int) -> Any:
    raise pickle.UnpicklingError("only a queue can load this")


def _dress(tensor: Any, cls: type, requires_grad: bool) -> Any:
    return sys.modules["torch"].Tensor._make_subclass(cls, tensor, requires_grad)


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage()


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, sharing: Sharing) -> None:
        self.sharing = sharing
        self.shared: list[Any] = []
        self.tensors: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        # The base class lets connections and the like go too. It takes only positional arguments.
        super().__init__(file, 5, True, self.buffers.append)

    def reducer_override(self, item: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(item) is torch.Tensor and is_plain_tensor(item):
            return self._numbered(item)
        if type(item) is getattr(sys.modules.get("numpy"), "ndarray", None) and not item.flags.writeable:
            return item.copy(order="A").__reduce_ex__(5)
        if torch and type(item) is torch._utils.ExceptionWrapper:
            return _with_picklable_type(item).__reduce_ex__(5)
        if torch and self.sharing is Sharing.ALL_BY_TORCH and _is_shared(item, torch):
            return NotImplemented
        if torch and type(item) is torch.UntypedStorage and (descriptor := _descriptor_of(item)) != -1:
            if descriptor is None:
                return NotImplemented
            self.shared.append(item)
            return _storage_number, (len(self.shared) - 1,)
        if torch and type(item) is torch.UntypedStorage:
            return _storage_of, (torch.empty(0, dtype=torch.uint8, device=item.device).set_(item),)
        # torch.multiprocessing would move these to shared memory and serve them through this process.
        if not torch or not isinstance(item, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
            return NotImplemented
        is_plain = isinstance(item, torch.Tensor) and tensors().has_plain_memory(item)
        if is_plain and type(item) is torch.Tensor and not (item.requires_grad or vars(item)):
            if item.is_cpu and _descriptor_of(item.untyped_storage()) != -1:
                return optional("warpring._values.storages").reduce_shared(item)
            return self._numbered(item)
        if is_plain and _is_pickled_as_usual(type(item)):
            bare = item.detach().as_subclass(torch.Tensor)
            return _dress, (bare, type(item), item.requires_grad), item.__getstate__(), None, None, _set_state
        return item.__reduce_ex__(5)

    def _numbered(self, tensor: Any) -> Any:
        self.tensors.append(tensor)
        return _tensor_number, (len(self.tensors) - 1,)


def _descriptor_of(storage: Any) -> int | None:
    """None for shared memory that has a name instead, and -1 for memory that no other process can map."""
    if not storage.is_shared() or storage.device.type != "cpu":
        return -1
    with contextlib.suppress(RuntimeError):
        return int(storage._get_shared_fd())
    return None


def _with_picklable_type(wrapper: Any) -> Any:
    """A DataLoader's worker would die of an error whose class is local. The text of it has the name too."""
    wrapper = copy.copy(wrapper)
    for cls in wrapper.exc_type.__mro__:
        with contextlib.suppress(pickle.PicklingError, AttributeError):
            wrapper.exc_type = pickle.loads(pickle.dumps(cls))
            break
    return wrapper


def _is_shared(item: Any, torch: Any) -> bool:
    """In PyTorch's sense, which takes in all that is on a GPU."""
    if isinstance(item, torch.Tensor):
        return bool(item.is_cuda or (tensors().has_plain_memory(item) and item.is_shared()))
    # A typed storage's public calls warn that it is deprecated, and PyTorch's own reduction makes one.
    storage = item._untyped_storage if isinstance(item, torch.TypedStorage) else item
    return isinstance(storage, torch.UntypedStorage) and bool(storage.is_shared())


def _is_pickled_as_usual(cls: Any) -> bool:
    """False for a subclass that says itself how to pickle it, as a lazy parameter does."""
    torch = sys.modules["torch"]
    return cls.__reduce_ex__ in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def _set_state(tensor: Any, state: Any) -> None:
    if type(tensor).__setstate__ is not sys.modules["torch"].Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    attributes, slots = state if type(state) is tuple else (state, {})
    vars(tensor).update(attributes or ())
    for name, value in slots.items():
        setattr(tensor, name, value)


class _Unpickler(pickle.Unpickler):
    lists: dict[Any, list[Any]]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.lists[found].__getitem__ if found is _tensor_number or found is _storage_number else found


def dump(item: Any, sharing: Sharing) -> tuple[bytes, list[Any], list[memoryview], list[Any]]:
    """The pickle, and what it only numbers: tensors, buffers, and storages that have a descriptor."""
    if item is None or type(item) in (int, float, str, bytes):
        return pickle.dumps(item, 5), [], [], []
    pickler = _Pickler(file := io.BytesIO(), sharing)
    pickler.dump(item)
    return file.getvalue(), pickler.tensors, [buffer.raw() for buffer in pickler.buffers], pickler.shared


def serve(storages: list[Any]) -> bytes:
    return bytes(ForkingPickler.dumps(storages))


loads = pickle.loads


def load(text: bytes, found: list[Any], buffers: list[memoryview], shared: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(text), buffers=buffers)
    unpickler.lists = {_tensor_number: found, _storage_number: shared}
    return unpickler.load()
