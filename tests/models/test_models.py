"""Real models, from each exporter: outputs against ONNX Runtime, gradients against PyTorch, and what is raised."""

import functools
import json
import tempfile
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch
import zoo

BOTH = ["script", "dynamo"]
EXPORTERS = {
    "minilm": ["hub", "dynamo"],
    "resnet18": BOTH,
    "resnet50": BOTH,
    "mobilenetv2": BOTH,
    "vit": BOTH,
    "distilbert": BOTH,
    "distilgpt2": [*BOTH, "eager"],
    "t5": ["script", "eager"],  # PyTorch's dynamo exporter fails on T5
    "whisper": BOTH,
    "llama": [*BOTH, "eager"],
}
FILES = [(name, exporter) for name, exporters in EXPORTERS.items() for exporter in exporters]


@pytest.fixture
def compute(cotan, tmp_path):
    def compute(verb, model, inputs, *flags):
        np.savez(tmp_path / "in.npz", **inputs)
        cotan(verb, model, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz", *flags)
        results = dict(np.load(tmp_path / "out.npz"))
        (tmp_path / "out.npz").unlink()
        return results

    return compute


def error_of(found, expected):
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(("name", "exporter"), FILES)
def test_outputs_match_onnx_runtime_at_two_sizes(compute, name, exporter):
    path = zoo.onnx_file(name, exporter)
    session = onnxruntime.InferenceSession(path)
    for batch, length in (1, 128), (3, 21):
        inputs = zoo.inputs(name, batch, length)
        found = compute("run", path, inputs)[zoo.MODELS[name].output]
        assert error_of(found, session.run(None, inputs)[0]) < 1e-4


@pytest.mark.parametrize("device", ["cuda", "gpu", "mlx"])
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_other_devices_match_the_cpu(cotan, compute, name, device):
    status = next(row for row in json.loads(cotan("devices", "--json").stdout)["devices"] if row["device"] == device)
    if not status["available"]:
        pytest.skip(status["detail"])
    path, inputs, output = zoo.onnx_file(name), zoo.inputs(name, 2, 21), zoo.MODELS[name].output
    found, expected = (compute("run", path, inputs, "--device", where)[output] for where in (device, "cpu"))
    assert error_of(found, expected) < 1e-4


def fold_batch_norms(network):
    """As the exporters do, so that the network's weights are the file's."""
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(conv, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d):
                setattr(parent, conv_name, torch.nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, torch.nn.Identity())
    return network


def differentiate(network, inputs):
    """The inputs with a cotangent, the output, the float inputs' gradients, and each weight with its gradient."""
    arguments = {key: torch.tensor(array, requires_grad=array.dtype.kind == "f") for key, array in inputs.items()}
    output = network.requires_grad_()(*arguments.values())
    cotangent = np.random.default_rng(1).standard_normal(output.shape, dtype=np.float32)
    output.backward(torch.tensor(cotangent, dtype=output.dtype))
    gradients = {key: argument.grad.numpy() for key, argument in arguments.items() if argument.requires_grad}
    weights = [(w.detach().numpy(), w.grad.numpy()) for w in network.parameters() if w.grad is not None]
    return inputs | {"d_output": cotangent}, output.detach().numpy(), gradients, weights


@functools.lru_cache(maxsize=1)
def pytorch_results(name):
    return differentiate(fold_batch_norms(zoo.module(name)), zoo.inputs(name, 1 if name == "whisper" else 2, 13))


def stored_tensors(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def parameters_of(cotan, path):
    """Not the file's tensors: a tied weight is one parameter, and vectors that an exporter merged are several."""
    names = {parameter["name"] for parameter in json.loads(cotan("inspect", path, "--json").stdout)["parameters"]}
    with tempfile.TemporaryDirectory() as folder:
        cotan("convert", path, f"{folder}/weights.safetensors")
        values = safetensors.numpy.load_file(f"{folder}/weights.safetensors")
    return {name: values[name] for name in names}


def looks_like(stored, weight):
    return stored.shape == weight.shape and np.allclose(stored.flat[:256], weight.flat[:256], 1e-4, 1e-6)


def match_weights(cotan, path, weights):
    """Pairs the file's tensors with PyTorch's by value, since exporters rename, transpose, copy and merge them.

    Gives, for each distinct weight, the file's names for it with whether each is transposed, and its gradient.
    """
    distinct = []
    for weight, gradient in weights:
        twin = next((entry for entry in distinct if np.array_equal(entry[0], weight)), None)
        if twin:
            twin[1] = twin[1] + gradient
        else:
            distinct.append([weight, gradient])
    stored = parameters_of(cotan, path)
    for weight, gradient in distinct:
        names = {name: False for name, array in stored.items() if looks_like(array, weight)}
        names = {name: True for name, array in stored.items() if looks_like(array.T, weight)} | names
        if names:
            yield names, gradient


def assert_gradients_match(cotan, compute, path, results, tolerance, *flags):
    inputs, output, input_gradients, weights = results
    expected = [({key: False}, gradient) for key, gradient in input_gradients.items()]
    expected += match_weights(cotan, path, weights)
    assert len(expected) > 0.75 * len(weights)

    found = compute("grad", path, inputs, "--wrt", ",".join(key for names, _ in expected for key in names), *flags)
    (found_output,) = (array for key, array in found.items() if not key.startswith("grad."))
    assert error_of(found_output, output) < min(tolerance, 1e-4)
    # Some gradients, such as those of the keys' biases, are zero but for rounding, and have no scale of their own.
    smallest_scale = 1e-2 * np.median([np.linalg.norm(gradient) for _, gradient in expected])
    for names, gradient in expected:
        total = sum(found[f"grad.{key}"].T if flipped else found[f"grad.{key}"] for key, flipped in names.items())
        assert np.linalg.norm(total - gradient) / max(np.linalg.norm(gradient), smallest_scale) < tolerance, names


@pytest.mark.parametrize(("name", "exporter"), FILES)
def test_outputs_and_gradients_match_pytorch(cotan, compute, name, exporter):
    # Among millions of ReLUs, rounding puts a few on the other side of the kink: in these three, PyTorch's own f32
    # gradients are up to 1e-2 from its f64 ones. The next test is free of that.
    tolerance = 3e-2 if name in ("resnet18", "resnet50", "mobilenetv2") else 1e-3
    assert_gradients_match(cotan, compute, zoo.onnx_file(name, exporter), pytorch_results(name), tolerance)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2"])
def test_gradients_through_relus_match_pytorch_closely_in_f64(cotan, compute, name):
    path, network = zoo.onnx_file(name), fold_batch_norms(zoo.module(name))
    stored = stored_tensors(path).values()
    for weight in network.parameters():  # the exporter rounded its folding in another way
        weight.data = torch.tensor(next(array for array in stored if looks_like(array, weight.detach().numpy())))
    results = differentiate(network.double(), {key: x.astype(np.float64) for key, x in zoo.inputs(name).items()})
    assert_gradients_match(cotan, compute, path, results, 1e-10, "--precision", "f64")


FUSED = {
    "minilm": {"attention": 6, "layer_norm": 13},
    "vit": {"attention": 12, "layer_norm": 25},
    "distilbert": {"attention": 6, "layer_norm": 13},
    "distilgpt2": {"attention": 6, "layer_norm": 13},
    "t5": {"attention": 18, "rms_norm": 32},
    "whisper": {"attention": 12, "layer_norm": 22},
    "llama": {"attention": 2, "rms_norm": 5},
}


@pytest.mark.parametrize(("name", "exporter"), [file for file in FILES if file[0] in FUSED])
def test_attention_and_norms_run_as_fused_kernels(cotan, tmp_path, name, exporter):
    np.savez(tmp_path / "in.npz", **zoo.inputs(name, batch=2))
    shown = cotan("inspect", zoo.onnx_file(name, exporter), "--input", tmp_path / "in.npz", "--device", "cpu", "--json")
    kernels = Counter(step["kernel"].split()[0] for step in json.loads(shown.stdout)["plan"]["steps"])
    assert {kernel: kernels[kernel] for kernel in FUSED[name]} == FUSED[name]
