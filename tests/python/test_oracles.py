"""Holds the Reference device against JAX and ONNX Runtime, on every row of the conformance table."""

import subprocess

import fourier_twins
import jax
import jax_twins
import linalg_twins
import numerics_twins
import numpy as np
import onnx
import onnxruntime
import pytest

SAVABLE = jax_twins.TWINS | fourier_twins.TWINS | numerics_twins.TWINS
TWINS = SAVABLE | linalg_twins.TWINS
COMPOSED = [
    "matmul_epilogue",
    "conv_strided",
    "layer_norm",
    "attention_bias",
    *fourier_twins.TWINS,
    *linalg_twins.TWINS,
]
COMPOSED += [name for name in numerics_twins.TWINS if name != "searchsorted"]  # which has no derivative


@pytest.fixture(scope="module")
def folder(command, tmp_path_factory):
    path = tmp_path_factory.mktemp("conformance")
    subprocess.run([command.with_name("export_conformance"), path], check=True)
    return path


def load(folder, name, kind):
    record = dict(np.load(folder / f"{name}.{kind}.npz"))
    return record, [record[key] for key in sorted(filter(str.isdigit, record), key=int)]


def compute(function, *arguments):
    """Compiled as one program with no optimisation, which is far quicker than op by op."""
    options = {
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_use_fusion_emitters": False,  # which double the time to compile
    }
    return jax.jit(function, compiler_options=options)(*arguments)


def assert_same(got, expected, tolerance=1e-9):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, expected)


def gradients(twin, cotangent):
    return lambda *operands: jax.vjp(twin, *operands)[1](cotangent)


def float_places(operands):
    return [i for i, operand in enumerate(operands) if operand.dtype == np.float64]


def test_every_row_has_a_twin(folder):
    assert {path.name.split(".")[0] for path in folder.glob("*.f64.npz")} == set(TWINS)
    assert {path.name.split(".")[0] for path in folder.glob("*.hvp.npz")} == set(COMPOSED)


@pytest.mark.parametrize("name", TWINS)
def test_values_and_gradients_match_jax(folder, name):
    record, operands = load(folder, name, "f64")

    def outputs(*operands):
        if "d_output" not in record:
            return {"output0": TWINS[name](*operands)}
        y, pull_back = jax.vjp(TWINS[name], *operands)
        cotangents = pull_back(record["d_output"])
        return {"output0": y} | {f"grad.{i}": cotangents[i] for i in float_places(operands)}

    for key, expected in compute(outputs, *operands).items():
        assert_same(record[key], expected)


@pytest.mark.parametrize("name", COMPOSED)
def test_grad_of_grad_matches_jax(folder, name):
    record, operands = load(folder, name, "grad_of_grad")
    first = gradients(TWINS[name], record["d_output"])
    floats = float_places(operands)
    second = compute(gradients(lambda *x: first(*x)[floats[-1]], record["d_output2"]), *operands)
    for i in floats:
        assert_same(record[f"grad2.{i}"], second[i])


@pytest.mark.parametrize("name", COMPOSED)
def test_per_sample_gradients_match_jax(folder, name):
    record, operands = load(folder, name, "vmap_of_grad")
    per_sample = jax.vmap(gradients(TWINS[name], record["d_output"]), (0, *[None] * (len(operands) - 1)))
    expected = compute(per_sample, *operands)
    for i in float_places(operands):
        assert_same(record[f"grad.{i}"], expected[i])


@pytest.mark.parametrize("name", COMPOSED)
def test_hessian_vector_products_match_jax(folder, name):
    record, (x, *rest) = load(folder, name, "hvp")
    gradient = gradients(lambda x: TWINS[name](x, *rest), record["d_output"])
    (expected,) = compute(lambda x: jax.jvp(gradient, [x], [record["tangent.0"]])[1], x)
    assert_same(record["tangent.grad.0"], expected)


@pytest.mark.parametrize("name", SAVABLE)
def test_the_saved_gradient_graph_matches_in_onnx_runtime(folder, name):
    record, _ = load(folder, name, "f32")
    onnx.checker.check_model(folder / f"{name}.onnx", full_check=True)
    session = onnxruntime.InferenceSession(folder / f"{name}.onnx")
    feeds = {x.name: record[x.name] for x in session.get_inputs() + session.get_overridable_initializers()}
    for output, got in zip(session.get_outputs(), session.run(None, feeds), strict=True):
        assert_same(got, record[output.name], 1e-4)
