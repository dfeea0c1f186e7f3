"""NumPy and CuPy arrays."""

import ast
import functools
from typing import Any

import numpy
from numpy.lib import format as npy

from .._native import DTYPES
from .common import Description, optional

# Followed by the type as a .npy file gives it.
_DESCRIBED = "numpy:"
NATIVE = {name: numpy.dtype(name) for name in DTYPES if "float8" not in name and name != "bfloat16"}


@functools.cache
def name_of(dtype: numpy.dtype[Any]) -> str:
    if dtype.hasobject:
        raise TypeError(f"an array of {dtype} holds Python objects, which only a `Queue` pickles")
    if dtype.isnative and (dtype.name in NATIVE or dtype.type.__module__ == "ml_dtypes"):
        return dtype.name
    return _DESCRIBED + repr(npy.dtype_to_descr(dtype))


def dtype_of(name: str) -> numpy.dtype[Any] | None:
    if name in NATIVE:
        return NATIVE[name]
    if name.startswith(_DESCRIBED):
        dtype = npy.descr_to_dtype(ast.literal_eval(name.removeprefix(_DESCRIBED)))
        return None if dtype.hasobject else dtype
    scalar = getattr(optional("ml_dtypes"), name, None)
    return numpy.dtype(scalar) if isinstance(scalar, type) and issubclass(scalar, numpy.generic) else None


def describe(array: Any) -> Description:
    """For the arrays that the buffer protocol does not describe."""
    address, is_read_only = array.__array_interface__["data"]
    return address, -1, name_of(array.dtype), array.shape, array.nbytes, _strides_of(array), is_read_only


def describe_cupy(array: Any) -> Description:
    return array.data.ptr, array.device.id, name_of(array.dtype), array.shape, array.nbytes, _strides_of(array), False


def _strides_of(array: Any) -> Any:
    return None if array.flags.c_contiguous else array.strides


def of_scalar(scalar: numpy.generic) -> Any:
    array = numpy.array(scalar)
    array.flags.writeable = False
    return array


def knows(dtype: str) -> bool:
    return dtype_of(dtype) is not None


def stand_in(array: Any, dtype: str | None) -> Any:
    """With a `dtype`, it is only written."""
    return numpy.empty_like(array, dtype_of(dtype), "C") if dtype else array.copy(order="C")


def write_back(target: Any, dense: Any) -> None:
    target[...] = dense
