"""The Python that version 0.1's manual shows. It leaves a model and data for the other programs."""

import cotan
import cotan.onnx_backend
import numpy as np
import onnx


def same(tensor, expected):
    np.testing.assert_allclose(np.from_dlpack(tensor), expected, rtol=1e-5, atol=1e-6)


x = np.array([[1, -2, 3, 0.5], [0, 1, -1, 2], [2, 2, 0, 1], [-1, 0, 1, 1]], np.float32)
data = {"x": x, "y": np.array([0, 1, 2, 0])}

g = cotan.Graph("layer")
value, w = g.input("x", [4, 4], "f32"), g.param("w", [4])
g.set_outputs([cotan.sum(cotan.where(value > 0, value**2, -value)[1:, ::2] * w[:2], [1])])
compiled = cotan.Session("cpu", threads=1).compile(cotan.grad_with_loss(g, ["w"]))
compiled.set_param("w", [1, 2, 3, 4])
y, dw = compiled.run({"x": x})
same(y, [2, 4, 3])
same(dw, [5, 2, 0, 0])
assert (y.shape, y.dtype, y.device) == ((3,), cotan.DType.F32, cotan.Device.Cpu)
assert compiled.plan().steps[0].kernel and cotan.devices()[0].available

square = cotan.Func("square", lambda g: g.input("x", ["batch", None]) ** 2)
same(square.grad("x").run({"x": x})[0], 2 * x)
same(square.vmap("x").run_on("reference", {"x": x[None]})[0], x[None] ** 2)
same(square.run_sharded(["cpu", "reference"], {"x": x}, shares=[1, 1])[0], x**2)
out = np.empty_like(x)
square.run({"x": x}, out=[out])
same(out, x**2)
try:
    square.run({"z": x})
except cotan.Error as error:
    assert error.kind is not None
else:
    raise AssertionError("a wrong name was taken")


def network(g):
    hidden = g.input("x", ["batch", 4]) @ g.param("w", cotan.Tensor.normal([4, 4], seed=1))
    hidden = cotan.dropout_layer(cotan.batch_norm_layer(hidden, "norm"), 0.1, "dropout")
    return {"logits": cotan.gelu(hidden) @ g.param("head", np.zeros((4, 3), np.float32))}


trainer = cotan.Trainer(cotan.Func("network", network), cotan.cross_entropy_loss("y"), cotan.AdamW(lr=0.1), seed=1)
first, seen = trainer.step(data).loss(), []
trainer.fit(data, epochs=20, batch=4, on_epoch=lambda progress: seen.append(progress.result.loss()))
assert len(seen) == 20 and trainer.evaluate(data).loss < first

cotan.save_onnx(trainer.model(), "model.onnx")
(logits,) = cotan.load_onnx("model.onnx").run({"x": x})
same(logits, cotan.onnx_backend.prepare(onnx.load("model.onnx"), "CPU").run([x])["logits"])
assert cotan.onnx_backend.supports_device("CPU") and cotan.onnx_backend.is_compatible(onnx.load("model.onnx"))
same(logits, cotan.onnx_backend.run_model(onnx.load("model.onnx"), [x])[0])
same(cotan.onnx_backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x])[0], -x)
np.savez("data.npz", **data)
np.save("x.npy", x)
same(cotan.load_tensors("data.npz").tensors["x"], x)
