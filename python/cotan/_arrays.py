"""The arrays and types that the extension cannot take as they are."""

import functools
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotan import Error
from cotan._core import ErrorKind

_LEGACY_DEFAULT_STREAM = 1  # DLPack's number for the CUDA stream that the library's is ordered with


def dense(data: Any, wide_floats: bool) -> tuple[Any, bool]:
    """`data` as a row-major, aligned array in the machine's byte order, and whether that holds the bits of bf16.

    The array is None if the library has no type for the elements.
    """
    if isinstance(data, (np.float32, np.float64)):  # a fitted number, for which all below would outlast a small model
        return np.asarray(data), False
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        if hasattr(data, "contiguous"):  # PyTorch
            return data.contiguous(), False
        if hasattr(data, "__cuda_array_interface__"):  # CuPy
            return data.copy(), False
        data = np.asarray(data) if hasattr(data, "__array__") else np.from_dlpack(data)
    array = np.asarray(data)
    if array.dtype.name == "bfloat16":
        return np.require(array.view(np.uint16), requirements=["C", "A"]), True
    if narrow := re.fullmatch(r"float[468]_\w+|(u?int)[24]", array.dtype.name):  # ml_dtypes', held as their numbers
        return array.astype(f"{narrow[1]}8" if narrow[1] else np.float32, order="C"), False
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        return None, False
    has_own_floats = array.dtype == np.float64 and not hasattr(data, "dtype") and not isinstance(data, memoryview)
    dtype = np.float32 if has_own_floats and not wide_floats else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["C", "A"]), False


def torch_capsule(tensor: Any) -> Any:
    """For a PyTorch that has no table of C functions yet: a DLPack capsule, or the tensor if it has none."""
    try:
        return sys.modules["torch"].utils.dlpack.to_dlpack(tensor)
    except (BufferError, RuntimeError):
        return tensor


class _Loan:
    """While it lives, the default stream has a tensor that PyTorch is using on another."""

    def __init__(self, own: Any, default: Any) -> None:
        self._own, self._default = own, default
        default.wait_stream(own)

    def __del__(self) -> None:
        self._own.wait_stream(self._default)


@functools.cache
def _torch_default_stream(card: int) -> Any:
    return sys.modules["torch"].cuda.default_stream(card)


def borrow(array: Any, card: int, is_on_default_stream: bool) -> _Loan | None:
    """Makes the library's CUDA stream wait for whatever is still computing `array`. Drop the result to give it back."""
    if not hasattr(array, "record_stream"):
        if not is_on_default_stream:
            array.__dlpack__(stream=_LEGACY_DEFAULT_STREAM)
        return None
    default = _torch_default_stream(card)
    array.record_stream(default)  # or PyTorch could reuse memory that it allocated on another before it has been read
    own = default if is_on_default_stream else sys.modules["torch"].cuda.current_stream(card)
    return None if own is default or own == default else _Loan(own, default)


def dtype_name(dtype: Any) -> str:
    """Our name for a type of NumPy or PyTorch, or for its name."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    sized = re.fullmatch(r"(bf|f|i|u)(?:loat|nt|int)(\d+)", name)
    return sized[1] + sized[2] if sized else name


def as_bfloat16(bits: Any) -> NDArray[Any]:
    try:
        import ml_dtypes
    except ImportError:
        message = 'NumPy has no bf16: install ml_dtypes, or convert the tensor with cast("f32")'
        raise Error(message, ErrorKind.Unsupported) from None
    return np.asarray(bits).view(ml_dtypes.bfloat16)
