"""The classes of tuples and mappings. A message only names them: it makes nothing be imported or unpickled."""

import contextlib
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

from .common import optional

__all__ = ["MutableMapping", "OrderedDict", "attributes_of", "describe", "has_class", "rebuild"]

set_attribute = object.__setattr__
_FACTORIES = {factory.__name__: factory for factory in (bool, dict, float, int, list, set, str, tuple)}


def attributes_of(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value) if hasattr(value, "__slots__") else getattr(value, "__dict__", None)
    attributes: dict[str, Any] = {}
    for part in state if type(state) is tuple else [state]:
        attributes.update(part or ())
    return attributes


def describe(container: Any) -> tuple[str | None, bool, dict[str, Any]]:
    """Its class unless it is a bare `OrderedDict`, whether it is one at all, and its attributes."""
    attributes = attributes_of(container)
    if isinstance(container, defaultdict) and (factory := container.default_factory):
        attributes["default_factory"] = factory.__name__ if factory in _FACTORIES.values() else factory
    is_bare = type(container) is OrderedDict and not attributes
    return None if is_bare else _name_of(type(container)), isinstance(container, OrderedDict), attributes


def _name_of(cls: type) -> str:
    """With a named tuple's fields, so that another of the same name does not pass for it."""
    # The main module of a spawned process has this other name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    fields = getattr(cls, "_fields", ()) if issubclass(cls, tuple) else ()
    return f"{module}:{cls.__qualname__}:{','.join(map(str, fields))}"


def _find(name: str) -> type | None:
    module, path, *_ = [*name.split(":"), ""]
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        # Unlike `getattr`, this cannot make a lazy module import something.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and _name_of(found) == name else None


def has_class(name: str, is_trusted: bool) -> type | None:
    return _find(name) if is_trusted or name == _name_of(OrderedDict) else None


def rebuild(name: str, items: Any, attributes: dict[str, Any], is_trusted: bool) -> Any:
    """`items` as the named class if this process has it and it can hold them, and otherwise as they are."""
    if type(items) is str and (torch := optional("torch")):
        found = torch.device(items) if name == "torch:device:" else vars(torch).get(items.removeprefix("torch."))
        return found if isinstance(found, torch.dtype | torch.device) else items
    cls = has_class(name, is_trusted)
    if cls is None or not issubclass(cls, tuple if isinstance(items, tuple) else Mapping):
        return items
    for make in (_new_tuple, _call) if isinstance(items, tuple) else (_fill, _call, _fill_new, _restore):
        with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError, RuntimeError):
            made = make(cls, items, attributes)
            if _holds(made, items):
                return made
    return items


def _holds(made: Any, items: Any) -> bool:
    return len(made) == len(items) and (isinstance(items, tuple) or all(key in made for key in items))


def _new_tuple(cls: Any, items: Any, attributes: dict[str, Any]) -> Any:
    return _with(tuple.__new__(cls, items), attributes)


def _call(cls: Any, items: Any, attributes: dict[str, Any]) -> Any:
    return _with(cls(items), attributes)


def _fill(cls: Any, items: Any, attributes: dict[str, Any]) -> Any:
    return _set_items(cls(), items, attributes)


def _fill_new(cls: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """For a class whose constructor needs arguments."""
    return _set_items(_with(cls.__new__(cls), attributes), items, attributes)


def _restore(cls: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """For a class that takes no items once it has been made."""
    made = _with(cls.__new__(cls), attributes)
    if isinstance(made, dict):
        for key, value in items.items():
            (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, value)
    return made


def _set_items(made: Any, items: Any, attributes: dict[str, Any]) -> Any:
    for key, value in items.items():
        made[key] = value
    return _with(made, attributes)


def _with(made: Any, attributes: dict[str, Any]) -> Any:
    for name, value in attributes.items():
        is_factory = name == "default_factory" and isinstance(made, defaultdict)
        set_attribute(made, name, _FACTORIES[value] if is_factory else value)
    return made
