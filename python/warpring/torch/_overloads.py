"""The short forms of a group's methods, which take bare tensors, and a root, an op or a timeout for options."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

Method = TypeVar("Method", bound=Callable[..., Any])
# By method: its operands, with all the names that each has, and then what stands for its options.
_FORMS = {
    "allreduce": (["tensors tensor"], ["op"]),
    "broadcast": (["tensors tensor"], ["root"]),
    "reduce": (["tensors tensor"], ["root", "op"]),
    "allgather": (["output_tensors", "input_tensors input_tensor"], []),
    "gather": (["output_tensors", "input_tensors input_tensor"], ["root"]),
    "scatter": (["output_tensors output_tensor", "input_tensors"], ["root"]),
    "reduce_scatter": (["output_tensors output", "input_tensors input"], ["op"]),
    "all_to_all_single": (["output", "input", "output_split_sizes", "input_split_sizes"], []),
    "barrier": ([], []),
}


def long_form(method: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
    """The operands, and then the options."""
    names, settings = _FORMS[method]
    operands, rest = list(arguments[: len(names)]), arguments[len(names) :]
    for aliases in names[len(operands) :]:
        if not (found := [named.pop(name) for name in aliases.split() if name in named]):
            raise TypeError(f"{method} needs the argument `{aliases.split()[0]}`")
        operands.append(found[0])
    if method != "all_to_all_single" and any(isinstance(operand, torch.Tensor) for operand in operands):
        operands = [[operand] for operand in operands]
    given = [*rest, *named.values()]
    if len(given) == 1 and hasattr(given[0], "asyncOp"):
        return [*operands, *given]
    if len(rest) > len(settings) + 1 or named.keys() - {*settings, "timeout"}:
        raise TypeError(f"after its tensors, {method} takes options, or {', '.join([*settings, 'timeout'])}")
    return [*operands, _options(**dict(zip([*settings, "timeout"], rest, strict=False)), **named)]


def _options(root: int = 0, op: Any = dist.ReduceOp.SUM, timeout: timedelta | None = None) -> Any:
    options = c10d.ReduceOptions()
    options.rootRank, options.reduceOp, options.timeout = root, op, timeout or options.timeout
    return options


def overloaded(method: Method) -> Method:
    name = method.__name__
    count, wraps = len(_FORMS[name][0]) + 1, name not in ("all_to_all_single", "barrier")

    @functools.wraps(method)
    def either(self: Any, *arguments: Any, **named: Any) -> Any:
        is_long = len(arguments) == count and not named and hasattr(type(arguments[-1]), "asyncOp")
        if is_long and (not wraps or type(arguments[0]) is list):
            return method(self, *arguments)
        return method(self, *long_form(name, arguments, named))

    return either  # type: ignore[return-value]
