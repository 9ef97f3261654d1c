"""An ML compiler and runtime that trains.

model = cotan.load_onnx("model.onnx")
(y,) = model.run_on("cpu", {"x": x})
numpy.asarray(y)
"""

import importlib as _importlib
from typing import Any as _Any

from cotan import _core
from cotan._core import *  # noqa: F403
from cotan.records import *  # noqa: F403

__version__ = _core.version()


class Error(RuntimeError):
    """Whatever the library refuses or fails at. The message names the op, node, input or file, and the cause."""

    def __init__(self, message: str, kind: _core.ErrorKind = _core.ErrorKind.InvalidArgument) -> None:
        super().__init__(message)
        self.kind = kind


class JobError(Error):
    """An error that every rank of a job raises at once."""


def __getattr__(name: str) -> _Any:
    """Imports the modules that need an optional package when they are first used."""
    if name in ("onnx_backend", "torch"):
        return _importlib.import_module(f"cotan.{name}")
    raise AttributeError(f"module 'cotan' has no attribute {name!r}")
