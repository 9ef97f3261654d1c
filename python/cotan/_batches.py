"""Python's ways of holding batches, each as a `BatchSource`."""

import inspect
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cotan import Error
from cotan._core import BatchSource, DType, Tensor
from cotan.records import EpochStart

_AFRESH = "give a function of the epoch that makes a new one, such as `lambda epoch: batches()`"


def source_of(data: Any, epochs: int, is_training: bool) -> BatchSource:
    if isinstance(data, BatchSource):
        return data
    if isinstance(data, list | tuple):
        identity = {"list of batches": _describe(data)} if is_training else {}
        return BatchSource(lambda start: data[start.skip :], count=len(data), identity=identity)
    if isinstance(data, Iterator):
        return _once(data, epochs)
    if isinstance(data, Iterable):
        return BatchSource(lambda start: _from(start, data), count=_length(data))
    if callable(data):
        return BatchSource(lambda start: _from(start, data(start.epoch)))
    raise TypeError(
        "expected a mapping from names to arrays, an iterable of such batches, a function from the epoch to one, or a "
        f"BatchSource, but was given {type(data).__name__}"
    )


def _from(start: EpochStart, batches: Iterable[Any]) -> Iterator[Any]:
    return itertools.islice(batches, start.skip, None)


def _once(batches: Iterator[Any], epochs: int) -> BatchSource:
    if epochs > 1:
        raise Error(f"a generator or an iterator gives its batches once, and so not {epochs} epochs; {_AFRESH}")

    def start_pass(start: EpochStart) -> Iterator[Any]:
        has_begun = inspect.isgenerator(batches) and inspect.getgeneratorstate(batches) != inspect.GEN_CREATED
        if start.skip > 0 and has_begun:
            raise Error(f"the run cannot find its place again in a generator that has been read from; {_AFRESH}")
        return _from(start, batches)

    return BatchSource(start_pass, count=_length(batches))


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:  # also from a DataLoader whose dataset has none
        return None


def _describe(batches: Iterable[Any]) -> str:
    """A checksum, by which a run knows its own data. What is no batch is left for the step to refuse."""
    checksum = 0
    for batch in batches:
        for name in sorted(batch, key=str) if hasattr(batch, "keys") else ():
            try:
                tensor = Tensor(batch[name])
            except (Error, TypeError):
                continue
            checksum = zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(errors="replace"), checksum)
            numbers = np.asarray(tensor.cast(DType.F32) if tensor.dtype == DType.BF16 else tensor)
            checksum = zlib.crc32(numbers.data, checksum)
    return f"checksum {checksum:08x}"
