"""Python's values as GGUF's typed metadata, and back."""

from typing import Any

import numpy as np

from cotan._core import DType, Tensor
from cotan.records import GgufFloat, GgufInt


def number(scalar: Tensor) -> bool | GgufInt | GgufFloat:
    if scalar.dtype == DType.Bool:
        return bool(scalar)
    typed = GgufFloat(float(scalar)) if scalar.dtype in (DType.F32, DType.F64) else GgufInt(int(scalar))
    typed.dtype = scalar.dtype
    return typed


def typed(value: Any) -> Any:
    """Numbers as an array of their type. Python's own get the one that llama.cpp mostly asks for, if they fit it."""
    if isinstance(value, GgufInt | GgufFloat):
        return Tensor.full([], value, value.dtype)
    if hasattr(value, "dtype"):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    for dtype in (np.int32,) if array.ndim else (np.uint32, np.int32):
        if array.dtype.kind == "i" and np.array_equal(array.astype(dtype), array):
            return array.astype(dtype)
    return array
