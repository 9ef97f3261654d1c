"""Makes small ONNX models for the tests, and runs them in cotan and in ONNX Runtime."""

import cotan
import numpy as np
import onnx
import onnx.parser
import onnxruntime


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def make_model(body, inputs, outputs="y", opset=21, stored=None, functions=""):
    """`body` is in ONNX's text syntax. `inputs` is a declaration, or arrays by name. Outputs' types may be left out."""
    declared = inputs if isinstance(inputs, str) else ""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 1, "local": 1]>'
        f"model ({declared}) => ({outputs}) {{ {body} }} {functions}"
    )
    for name, value in ({} if declared else dict(inputs)).items():
        element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, value.shape))
    for name, value in (stored or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def run_in_onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def run_in_cotan(model, feeds, device="cpu", policy="f32"):
    outputs = cotan.load_onnx(model.SerializeToString()).run_on(cotan.Session(device, policy=policy), feeds)
    return {info.name: np.asarray(output) for info, output in zip(model.graph.output, outputs, strict=True)}


class Runner:
    """The command, on models and arrays in memory."""

    def __init__(self, cotan, folder):
        self.cotan, self.folder = cotan, folder

    def save(self, model):
        onnx.save(model, self.folder / "model.onnx")
        return self.folder / "model.onnx"

    def call(self, verb, model, feeds, *flags, status=0):
        np.savez(self.folder / "in.npz", **feeds)
        path = self.save(model) if isinstance(model, onnx.ModelProto) else model
        files = ["--input", self.folder / "in.npz", "--output", self.folder / "out.npz"]
        done = self.cotan(verb, path, *files, *flags, status=status)
        return done.stderr if status else dict(np.load(self.folder / "out.npz"))

    def run(self, model, feeds, device="cpu"):
        return self.call("run", model, feeds, "--device", device)

    def grad(self, model, feeds, wrt, device="cpu"):
        return self.call("grad", model, feeds, "--wrt", ",".join(wrt), "--device", device)

    def error(self, model, feeds=None):
        return self.call("run", model, feeds or {}, "--device", "cpu", status=1)


def assert_close(got, expected, tolerance=1e-4):
    for name, want in expected.items():
        want = np.asarray(want)
        assert got[name].shape == want.shape, name
        if got[name].dtype.kind == "f":
            scale = min(1.0, np.abs(want[np.isfinite(want)]).max(initial=0) or 1.0)
            np.testing.assert_allclose(got[name], want, tolerance, tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], want, err_msg=name)
