"""NumPy and CuPy arrays."""

import ast
import functools
import sys
from typing import Any

import numpy
from numpy.lib import format as npy

from .leaf import CUPY, ITEM_BYTES, NUMPY, NUMPY_SCALAR, Leaf, optional, refuse_overlap

# Followed by the type as a .npy file gives it.
_DESCRIBED = "numpy:"
NATIVE = {name: numpy.dtype(name) for name in ITEM_BYTES if "float8" not in name and name != "bfloat16"}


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


def leaf_of(array: Any, gpu: int, is_target: bool) -> Leaf:
    kind = NUMPY_SCALAR if isinstance(array, numpy.generic) else NUMPY
    if type(array) is not numpy.ndarray and isinstance(array, numpy.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; send its data and its mask")
    if is_target and (kind == NUMPY_SCALAR or not array.flags.writeable):
        raise ValueError("cannot receive into a read-only NumPy array")
    array = numpy.asarray(array)
    dense, write_back = array, None
    if not array.flags.c_contiguous:
        dense = array.copy(order="C")
        if is_target:
            refuse_overlap(array.shape, array.strides)
            write_back = functools.partial(numpy.copyto, array, dense)
    return Leaf(kind, name_of(array.dtype), array.shape, array.nbytes, dense, dense, False, write_back)


def cupy_leaf_of(array: Any, gpu: int, is_target: bool) -> Leaf:
    if array.device.id != gpu:
        raise ValueError(f"the array is on cuda:{array.device.id}; give its end that device")
    dense, write_back = array, None
    if not array.flags.c_contiguous:
        dense = array.copy(order="C")
        if is_target:
            refuse_overlap(array.shape, array.strides)
            write_back = functools.partial(sys.modules["cupy"].copyto, array, dense)
    part = (dense.data.ptr, dense.nbytes, True)
    return Leaf(CUPY, name_of(array.dtype), array.shape, array.nbytes, part, dense, True, write_back)
