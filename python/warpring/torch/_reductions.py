"""What a reduction means between islands, whichever engine carries it."""

from dataclasses import dataclass

import torch

from .._group import Op

BITWISE = ("and", "or", "xor")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BYTE_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2)
_COMPLEX = (torch.complex64, torch.complex128)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Reduction:
    """Each rank's values become `dtype` and are multiplied by `scale`. Then `op` combines them."""

    op: Op
    dtype: torch.dtype
    scale: float | None = None
    # An average of floats is scaled first, which keeps a sum of 16-bit ones in range. One of integers is divided last.
    is_average: bool = False
    divisor: int | None = None
    # A greater result becomes a NaN, where PyTorch's cast would give the largest finite number.
    limit: float | None = None

    def finish(self, total: torch.Tensor) -> torch.Tensor:
        if self.limit:
            total.masked_fill_(total.abs() > self.limit, torch.nan)
        return total.div_(self.divisor, rounding_mode="trunc") if self.divisor else total


def reduction_for(dtype: torch.dtype, op: Op, scale: float | None, ranks: int) -> Reduction:
    """Refuses what cannot be reduced, before anything moves."""
    if dtype not in (*_FLOATS, *_BYTE_FLOATS, *_COMPLEX, *_INTEGERS):
        raise TypeError(f"{dtype} cannot be reduced between machines")
    if dtype in _INTEGERS:
        if scale is not None:
            raise TypeError(f"a pre-multiplied sum needs floats, not {dtype}")
        return Reduction("sum", torch.int64, None, True, ranks) if op == "avg" else Reduction(op, dtype)
    if op in BITWISE:
        raise TypeError(f"the bitwise {op} needs integers, not {dtype}")
    if dtype in _COMPLEX and op not in ("sum", "avg"):
        raise TypeError(f"the {op} needs real numbers, not {dtype}")
    if dtype in _BYTE_FLOATS and scale is not None:
        raise TypeError(f"a pre-multiplied sum needs wider floats than {dtype}")
    real = torch.float32 if dtype in _BYTE_FLOATS else dtype.to_real()
    # Half a step above the largest, in the type that has no infinity.
    limit = 464 if dtype is torch.float8_e4m3fn else None
    return (
        Reduction("sum", real, 1 / ranks, True, limit=limit) if op == "avg" else Reduction(op, real, scale, limit=limit)
    )
