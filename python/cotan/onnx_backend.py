"""The `onnx.backend` interface. It needs the onnx package."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from cotan import Error, _core

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _as_declared(output: Any, element: int) -> Any:
    """Tensors become arrays. cotan gives the types of 8 bits or fewer, which the standard added last, as numbers."""
    if isinstance(output, list):
        return [_as_declared(each, element) for each in output]
    if not isinstance(output, _core.Tensor):
        return output
    is_narrow = element > onnx.TensorProto.BFLOAT16
    return np.asarray(output).astype(onnx.helper.tensor_dtype_to_np_dtype(element)) if is_narrow else np.asarray(output)


class PreparedModel(base.BackendRep):
    """A loaded model on a device. It compiles when it first runs with inputs of a new signature."""

    def __init__(self, model: onnx.ModelProto, session: _core.Session) -> None:
        self.func = _core.load_onnx(model.SerializeToString())
        self.session = session
        stored = {tensor.name for tensor in model.graph.initializer}
        self._input_names = [entry.name for entry in model.graph.input if entry.name not in stored]
        self._outputs = base.namedtupledict("Outputs", [entry.name for entry in model.graph.output])
        self._output_types = [entry.type.tensor_type.elem_type for entry in model.graph.output]

    def run(self, inputs: Any, **_options: Any) -> tuple[Any, ...]:
        """Takes one array, or several in the model's order or by name. The result has them by position and by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self._input_names):
                raise Error(f"the model has the inputs {self._input_names}, but was given {len(arrays)} arrays")
            inputs = dict(zip(self._input_names, arrays, strict=True))
        outputs = zip(self.func.run_on(self.session, inputs), self._output_types, strict=True)
        return self._outputs(*(_as_declared(output, element) for output, element in outputs))


class Backend(base.Backend):
    """Devices are ONNX's "CPU" and "CUDA:1", or any of cotan's. The options are `policy` and `threads`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has the device."""
        try:
            return _core.is_available(device.lower())
        except Error:
            return False

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_options: Any) -> bool:
        """Whether this machine has the device, and cotan all the model's op types."""
        try:
            _core.load_onnx(model.SerializeToString())
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """Loads the model, to be run many times."""
        known = {name: options[name] for name in ("policy", "threads") if name in options}
        return PreparedModel(model, _core.Session(device.lower(), **known))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        """Loads the model and runs it once."""
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Runs one node, at the opset `opset_version` or else the newest."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = options.get("opset_version", onnx.defs.onnx_opset_version())
        opsets = [onnx.helper.make_opsetid("", version)]
        if node.domain:
            opsets.append(onnx.helper.make_opsetid(node.domain, 1))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", declared, results), opset_imports=opsets)
        return cls.run_model(model, feeds, device, **options)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
