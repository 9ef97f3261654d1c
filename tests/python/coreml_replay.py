"""Checks a Core ML package with Apple's own loader, and runs it op by op through coremltools' value rules.

JAX computes the few ops that have no such rule. As a program, this serves the C++ tests: see replay_runner.cpp.
"""

import functools
import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

logging.getLogger("coremltools").setLevel(logging.ERROR)  # it warns of each framework that is missing

from coremltools.converters.mil.frontend.milproto.load import load  # noqa: E402
from coremltools.converters.mil.mil import types  # noqa: E402
from coremltools.proto import FeatureTypes_pb2, Model_pb2  # noqa: E402

ARRAY = FeatureTypes_pb2.ArrayFeatureType
FEATURE_TYPES = {ARRAY.FLOAT32: np.float32, ARRAY.FLOAT16: np.float16, ARRAY.INT32: np.int32}


def window_padding(pad_type, pad):
    assert pad_type == "custom" or (pad_type == "valid" and not pad.any())
    return pad.reshape(-1, 2).tolist()


def conv(x, weight, strides, pad_type, pad, dilations, groups):
    padding = window_padding(pad_type, pad)
    x, weight = jnp.float32(x), jnp.float32(weight)
    return jax.lax.conv_general_dilated(x, weight, strides.tolist(), padding, None, dilations.tolist(), None, groups)


def conv_transpose(output_shape, x, **window):
    forward = functools.partial(conv, **window)
    return jax.linear_transpose(forward, jnp.zeros(output_shape, jnp.float32))(jnp.float32(x))[0]


def max_pool(x, kernel_sizes, strides, pad_type, pad, ceil_mode):
    assert not ceil_mode
    sizes, steps = (1, 1, *kernel_sizes.tolist()), (1, 1, *strides.tolist())
    padding = [(0, 0), (0, 0), *window_padding(pad_type, pad)]
    return jax.lax.reduce_window(jnp.float32(x), -np.inf, jax.lax.max, sizes, steps, padding)


def scatter_at(data, place, updates, mode):
    """Core ML promises no order, so the updates go last to first: the order that cotan does not have."""
    result, place = data.copy(), tuple(np.broadcast_to(index, updates.shape).ravel()[::-1] for index in place)
    if mode == "update":
        result[place] = updates.ravel()[::-1]
    else:
        combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[mode]
        combine.at(result, place, updates.ravel()[::-1])
    return result


def scatter_along_axis(data, indices, updates, axis, mode, validate_indices):
    place = list(np.indices(updates.shape, sparse=True))
    place[axis] = indices
    return scatter_at(data, place, updates, mode)


def scatter(indices, updates, axis, **rest):
    along = indices.reshape([-1 if each == axis else 1 for each in range(updates.ndim)])
    return scatter_along_axis(indices=along, updates=updates, axis=axis, **rest)


def silu(x):
    return jax.nn.silu(x)


OUTSIDE_RULES = {rule.__name__: rule for rule in (conv, conv_transpose, max_pool, scatter, scatter_along_axis, silu)}


def model_file(package):
    manifest = json.loads((package / "Manifest.json").read_text())
    return package / "Data" / manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]


def read_spec(package):
    return Model_pb2.Model.FromString(model_file(package).read_bytes())


def operations_of(spec):
    return spec.mlProgram.functions["main"].block_specializations["CoreML7"].operations


def give(variable, value):
    """Has the value rules see a value where the program has a variable."""
    value = np.asarray(value).astype(types.nptype_from_builtin(variable.dtype))
    assert value.shape == variable.shape, f"{variable.name} is {variable.shape}, and its value {value.shape}"
    scalar = None if value.ndim else value.item() if value.dtype == bool else value[()]  # NumPy takes only plain flags
    variable._sym_val = SimpleNamespace(val=value if scalar is None else scalar)


class Package:
    """Loading fails for what macOS is known to refuse and coremltools' loader lets pass, too."""

    def __init__(self, path):
        self.spec = read_spec(path)
        program = load(self.spec, 8, str(model_file(path).with_name("weights")))
        program._check_early_error_out_for_invalid_program()
        self.function = program.functions["main"]
        self.inputs = {feature.shortDescription: feature for feature in self.spec.description.input}
        self.outputs = {feature.shortDescription: feature for feature in self.spec.description.output}
        self.check_arguments()
        self.check_features(self.spec.description.input, self.function.inputs.values())
        self.check_features(self.spec.description.output, self.function.outputs)
        self.steps = [op for op in self.function.operations if op.op_type != "const"]
        for op in self.function.find_ops(op_type="const"):
            if op.outputs[0].sym_type == types.bool:
                give(op.outputs[0], op.outputs[0].val)

    def check_arguments(self):
        written = {op.outputs[0].name: set(op.inputs) for op in operations_of(self.spec)}
        for op in self.function.operations:
            if op.op_type != "const":
                missing = {name for name, value in op.inputs.items() if value is not None} - written[op.name]
                assert not missing, f"{op.op_type} {op.name} lacks {sorted(missing)}"

    @staticmethod
    def check_features(features, variables):
        assert features, "Core ML needs an input and an output"
        for feature, variable in zip(features, variables, strict=True):
            array = feature.type.multiArrayType
            described = feature.name, tuple(array.shape), FEATURE_TYPES[array.dataType]
            assert described == (variable.name, variable.shape, types.nptype_from_builtin(variable.dtype))
            assert 1 <= len(array.shape) <= 5

    @np.errstate(all="ignore")
    def predict(self, inputs):
        """From and to arrays by the package's names."""
        assert set(inputs) == set(self.function.inputs)
        for name, variable in self.function.inputs.items():
            assert inputs[name].dtype == types.nptype_from_builtin(variable.dtype)
            give(variable, inputs[name])
        for op in self.steps:
            if "validate_indices" in op.inputs:
                size = (op.x if op.op_type.startswith("gather") else op.data).shape[op.axis.val]
                assert ((op.indices.val >= 0) & (op.indices.val < size)).all(), f"{op.name}: an index is out of range"
            if rule := OUTSIDE_RULES.get(op.op_type):
                result = rule(**{name: value.val for name, value in op.inputs.items() if value is not None})
            else:
                result = op.value_inference()
            give(op.outputs[0], result)
        return {variable.name: variable.val for variable in self.function.outputs}

    def run(self, inputs):
        """From and to arrays by the graph's names. An optional input takes its default."""
        given = {}
        for name, feature in self.inputs.items():
            array = feature.type.multiArrayType
            value = inputs.get(name, array.floatDefaultValue) if feature.type.isOptional else inputs[name]
            given[feature.name] = np.broadcast_to(value, array.shape).astype(FEATURE_TYPES[array.dataType])
        results = self.predict(given)
        return {name: results[feature.name] for name, feature in self.outputs.items()}


def serve():
    """A request is a line with a package and an npz file, whose inputs become outputs. The answer is "" or a fault."""
    cached = functools.lru_cache(maxsize=8)(Package)
    for line in sys.stdin:
        package, tensors = map(Path, line.rstrip("\n").split("\t"))
        try:
            np.savez(tensors, **cached(package).predict(dict(np.load(tensors))))
            print(flush=True)
        except Exception as fault:
            print(repr(fault), flush=True)


if __name__ == "__main__":
    serve()
