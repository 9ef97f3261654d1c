"""LoRA over quantized weights: the loss falls, and the saved file gives the trained outputs in ONNX Runtime."""

import json

import cotan
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto
from onnx_models import make_model, normal, run_in_onnx_runtime
from onnxruntime import quantization
from saved_models import load, saved

X = normal(64, 32)
DATA = {"x": X, "labels": X[:, :4].argmax(1)}
WEIGHTS = {"first": normal(32, 64) / 6, "second": normal(64, 32) / 8, "head": normal(32, 4) / 3}
HIDDEN = ["first", "second"]
INT4 = onnx.helper.tensor_dtype_to_np_dtype(TensorProto.INT4)


def network(layer, element="float"):
    """`layer(name, x, weights)` gives the nodes that compute `name_y`, and the tensors that they read."""
    body, stored, x = "", {}, "x"
    for name, weights in WEIGHTS.items():
        nodes, tensors = layer(name, x, weights)
        x = "y" if name == "head" else f"{name}_a"
        body += f"{nodes} {x} = {'Identity' if name == 'head' else 'Tanh'}({name}_y) "
        stored |= tensors
    model = make_model(body, f"{element}[n, 32] x", f"{element}[n, 4] y", stored=stored)
    for node in model.graph.node:
        node.name = f"/{node.output[0].split('_')[0]}/{node.output[0]}"
    return model


def in_floats(name, x, weights):
    if name == "second":
        stored = {name: weights.T, "bias": normal(32) / 9}
        return f"{name}_y = Gemm<transB = 1>({x}, {name}, bias)", stored
    return f"{name}_y = MatMul({x}, {name})", {name: weights}


def steps_of(weights, bits):
    """Signed codes [N, G, 16] and scales [N, G]."""
    blocks = weights.T.reshape(weights.shape[1], -1, 16)
    scales = abs(blocks).max(2) / (2 ** (bits - 1) - 1)
    return np.rint(blocks / scales[..., None]).astype(np.int32), scales


def n_bits(bits, has_zeros=False, dtype=np.float32):
    def layer(name, x, weights):
        steps, scales = steps_of(weights, bits)
        codes = (steps + 2 ** (bits - 1)).astype(np.uint8)
        stored = {
            name: codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4,
            f"{name}_s": scales.astype(dtype),
        }
        if has_zeros:
            stored[f"{name}_z"] = np.full(scales.size * bits // 8, 128 if bits == 8 else 0x88, np.uint8)
        sizes = f"K = {weights.shape[0]}, N = {weights.shape[1]}, bits = {bits}, block_size = 16, accuracy_level = 1"
        return f"{name}_y = com.microsoft.MatMulNBits<{sizes}>({x}, {', '.join(stored)})", stored

    return layer


def in_bnb4(name, x, weights):
    """The codes of NF4 are quantiles of a normal distribution, so these only roughly follow the weights."""
    blocks = weights.T.reshape(-1, 64)
    ranks = (blocks.argsort(1).argsort(1) // 4).astype(np.uint8).ravel()
    sizes = f"K = {weights.shape[0]}, N = {weights.shape[1]}, block_size = 64, quant_type = 1"
    stored = {name: ranks[::2] << 4 | ranks[1::2], f"{name}_s": abs(blocks).max(1)}
    return f"{name}_y = com.microsoft.MatMulBnb4<{sizes}>({x}, {name}, {name}_s)", stored


def in_dequantized_blocks(name, x, weights):
    steps, scales = steps_of(weights, 4)
    nodes = f"{name}_w = DequantizeLinear<axis = 0, block_size = 16>({name}, {name}_s) {name}_y = MatMul({x}, {name}_w)"
    return nodes, {name: steps.reshape(weights.T.shape).T.astype(INT4), f"{name}_s": scales.T}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}, {"x": X * 3}])

    def get_next(self):
        return next(self.batches, None)


def in_int8(form, folder):
    """As ONNX Runtime's quantizer writes them. Unsigned weights keep its AVX2 kernels from saturating."""
    source, target = folder / "float.onnx", folder / "int8.onnx"
    onnx.save(onnx.shape_inference.infer_shapes(network(in_floats)), source)
    options = {"weight_type": quantization.QuantType.QUInt8, "per_channel": form != "dynamic"}
    if form in ("dynamic", "fused"):
        quantization.quantize_dynamic(source, target, **options)
    else:
        options |= {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["MatMul", "Gemm"]}
        quantization.quantize_static(source, target, Samples(), quantization.QuantFormat[form], **options)
    if form == "fused":
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(folder / "fused.onnx")
        onnxruntime.InferenceSession(target, settings)
        target = folder / "fused.onnx"
    return onnx.load(target)


BLOCKS = {
    "4 bits": lambda: network(n_bits(4)),
    "4 bits with zero points": lambda: network(n_bits(4, has_zeros=True)),
    "4 bits in f16": lambda: network(n_bits(4, dtype=np.float16), "float16"),
    "8 bits": lambda: network(n_bits(8)),
    "8 bits with zero points": lambda: network(n_bits(8, has_zeros=True)),
    "nf4": lambda: network(in_bnb4),
    "dequantized blocks": lambda: network(in_dequantized_blocks),
}
INT8 = ["dynamic", "fused", "QDQ", "QOperator"]


def model_of(kind, folder):
    return BLOCKS[kind]() if kind in BLOCKS else in_int8(kind, folder)


def loss_in_onnx_runtime(model):
    element = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    (logits,) = run_in_onnx_runtime(model, {"x": X.astype(element)}).values()
    logits = logits.astype(np.float64)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(X)), DATA["labels"]])


def trainer_of(model, lr=0.01, steps=10, **options):
    optimizer = cotan.AdamW(lr)
    trainer = cotan.Trainer(
        model, cotan.cross_entropy_loss("labels"), optimizer, device="cpu", **{"lora_rank": 4} | options
    )
    for _ in range(steps):
        trainer.step(DATA)
    return trainer


def names_of(trainer):
    return [param.name for param in trainer.trained()]


@pytest.fixture
def train(cotan, tmp_path):
    def run(model, flags):
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "data.npz", **DATA)
        usual = "--data data.npz --eval data.npz --target labels --loss cross-entropy --batch 64 --device cpu --json"
        done = cotan("train", "model.onnx", *f"{usual} --output tuned.onnx {flags}".split(), cwd=tmp_path)
        onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
        return json.loads(done.stdout), done.stderr, onnx.load(tmp_path / "tuned.onnx")

    return run


@pytest.mark.parametrize("kind", [*BLOCKS, *INT8])
def test_a_small_update_is_saved_beside_the_untouched_weight(kind, train, tmp_path):
    model = model_of(kind, tmp_path)
    summary, told, tuned = train(model, "--lora 4 --lora-alpha 8 --lr 2e-3 --epochs 8")
    assert [name.split("_")[0].split(".")[0] for name in summary["trained"][::2]] == HIDDEN
    assert (len(summary["updates_apart"]), summary["requantized"]) == (2, [])
    assert "kept the updates of 2 quantized weights beside them" in told
    before, after = summary["before"]["eval_loss"], summary["epochs"][-1]["eval_loss"]
    assert after < 0.95 * before
    assert abs(loss_in_onnx_runtime(tuned) - after) < 0.05 * (before - after)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tuned.graph.initializer}
    for tensor in model.graph.initializer:
        np.testing.assert_array_equal(stored[tensor.name], onnx.numpy_helper.to_array(tensor), strict=True)


@pytest.mark.parametrize("kind", ["8 bits", "8 bits with zero points", *INT8])
def test_a_large_update_is_merged_into_eight_bits(kind, train, tmp_path):
    model = model_of(kind, tmp_path)
    summary, told, tuned = train(model, "--lora 8 --lr 5e-3 --epochs 30")
    assert summary["requantized"]
    assert f"merged the updates of {len(summary['requantized'])} quantized weights" in told
    assert not any(tensor.name.startswith(f"{summary['requantized'][0]}#") for tensor in tuned.graph.initializer)
    before, after = summary["before"]["eval_loss"], summary["epochs"][-1]["eval_loss"]
    assert abs(loss_in_onnx_runtime(tuned) - after) < 0.02 * (before - after)


@pytest.mark.parametrize("kind", ["4 bits", "dynamic", "QOperator"])
def test_patterns_choose_quantized_weights_by_their_modules(kind, tmp_path):
    model = load(model_of(kind, tmp_path))
    assert [name[:5] for name in names_of(trainer_of(model, steps=1, train_only="first"))] == ["first"] * 2
    assert [name[:6] for name in names_of(trainer_of(model, steps=1, freeze="first"))] == ["second"] * 2
    with pytest.raises(cotan.Error, match="matches nothing that LoRA can adapt"):
        trainer_of(model, steps=1, train_only="head")


@pytest.mark.parametrize("kind", ["4 bits", "nf4", "dequantized blocks", *INT8])
def test_a_step_multiplies_by_the_codes_and_not_by_a_float_copy(kind, tmp_path):
    plan = trainer_of(load(model_of(kind, tmp_path)), steps=0).prepare(DATA)
    # Three layers forward, and two backward.
    assert sum(step.kernel.startswith(("quantized_matmul", "integer_matmul")) for step in plan.steps) == 5
    assert not any("(plain)" in step.kernel for step in plan.steps)


@pytest.mark.parametrize(
    "options", [{"policy": "mixed"}, {"policy": "mixed-bf16"}, {"policy": "f64"}, {"recompute": True}], ids=str
)
@pytest.mark.parametrize("kind", ["4 bits", "dynamic"])
def test_other_precisions_and_recomputing_learn_the_same(kind, options, tmp_path):
    model = load(model_of(kind, tmp_path))
    usual, other = (loss_in_onnx_runtime(saved(trainer_of(model, steps=4, **each).model())) for each in ({}, options))
    assert other == pytest.approx(usual, rel=0.02)


def test_a_model_of_one_row_trains_on_batches():
    model = BLOCKS["4 bits"]()
    usual = trainer_of(load(model), steps=3).weights()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    for name, value in trainer_of(load(model), steps=3).weights().items():
        np.testing.assert_allclose(value, usual[name], 0, 1e-4)


def test_without_lora_the_error_names_it():
    with pytest.raises(cotan.Error, match=r"nothing to train.*LoRA \(--lora RANK\)"):
        trainer_of(load(BLOCKS["4 bits"]()), lora_rank=0)


@pytest.mark.parametrize("kind", ["4 bits", "dequantized blocks", *INT8])
def test_a_new_head_replaces_a_quantized_one(kind, train, tmp_path):
    summary, _, tuned = train(model_of(kind, tmp_path), "--lora 4 --new-head 5 --lr 2e-3 --epochs 8")
    assert len(summary["trained"]) == 6
    assert not any(tensor.name in ("head", "head_quantized") for tensor in tuned.graph.initializer)
    before, after = summary["before"]["eval_loss"], summary["epochs"][-1]["eval_loss"]
    assert abs(loss_in_onnx_runtime(tuned) - after) < 0.05 * (before - after)


def test_a_model_that_has_updates_trains_those_further():
    first = trainer_of(load(BLOCKS["4 bits"]()), steps=5)
    for model in (first.model(), load(saved(first.model()))):
        second = trainer_of(model, steps=5)
        assert names_of(second) == [f"{name}#lora_{side}" for name in HIDDEN for side in "ab"]
        assert loss_in_onnx_runtime(saved(second.model())) < 0.8 * first.evaluate(DATA).loss
        assert len(names_of(trainer_of(model, steps=1, train_only="second"))) == 2


def test_transforms_of_a_tuned_model_keep_its_updates():
    tuned = trainer_of(load(BLOCKS["4 bits"]())).model()
    np.testing.assert_allclose(
        tuned.vmap(["x"]).run({"x": X[None]})[0], np.asarray(tuned.run({"x": X})[0])[None], 0, 1e-5
    )
    got, want = (model.grad(["x"]).run({"x": X})[0] for model in (tuned, load(saved(tuned))))
    np.testing.assert_allclose(got, want, 0, 1e-5)


def test_checkpoints_and_workers_give_the_same_updates(tmp_path):
    model = load(BLOCKS["4 bits"]())
    unbroken, broken, resumed = (trainer_of(model, steps=0) for _ in range(3))
    together = cotan.Trainer(
        model, cotan.cross_entropy_loss("labels"), cotan.AdamW(0.01), devices=["cpu", "cpu"], lora_rank=4
    )
    broken.fit(DATA, epochs=1, checkpoint=tmp_path)
    resumed.fit(DATA, epochs=2, checkpoint=tmp_path)
    for trainer in (unbroken, together):
        trainer.fit(DATA, epochs=2)
    for name, value in unbroken.weights().items():
        np.testing.assert_array_equal(resumed.weights()[name], value)
        np.testing.assert_allclose(together.weights()[name], value, 0, 1e-4)


def test_both_branches_of_a_merged_decoder_get_the_update():
    nodes, stored = n_bits(4)("first", "x", WEIGHTS["first"])
    branch = f"() => (float[n, 64] first_y) {{ {nodes} }}"
    body = f"h = If(flag) <then_branch = a {branch}, else_branch = b {branch}> y = MatMul(h, head)"
    model = make_model(body, "float[n, 32] x, bool flag", "float[n, 4] y", stored=stored | {"head": normal(64, 4)})
    trainer = trainer_of(load(model), steps=0)
    for _ in range(3):
        trainer.step(DATA | {"flag": np.array(False)})
    want = trainer.model().run({"x": X, "flag": np.array(False)})[0]
    for flag in (False, True):
        got = run_in_onnx_runtime(saved(trainer.model()), {"x": X, "flag": np.array(flag)})["y"]
        np.testing.assert_allclose(got, want, 0, 1e-4)


def built_in(block_format):
    """Its embedding is tied to its head."""

    def build(g):
        def weight(name, rows):
            return g.param(name, cotan.quantize(normal(rows, 256, seed=len(name)) / 16, block_format))

        table = weight("table", 12)
        h = cotan.quantized_gather(table, g.input("tokens", ["n", "length"], "int64"), block_format) * 16
        h = cotan.tanh(cotan.quantized_matmul(h, weight("hidden", 256), block_format))
        return cotan.quantized_matmul(h, table, block_format)

    return cotan.Func("built", build)


@pytest.mark.parametrize(("block_format", "lr", "is_merged"), [("q4_k", 0.004, False), ("q8_0", 0.01, True)])
def test_a_model_that_is_built_on_blocks_learns_the_next_token(block_format, lr, is_merged):
    tokens = np.arange(24).reshape(3, 8) % 12
    trainer = cotan.Trainer(
        built_in(block_format), cotan.next_token_loss("tokens"), cotan.AdamW(lr), device="cpu", lora_rank=4
    )
    before = trainer.evaluate({"tokens": tokens}).loss
    trainer.fit({"tokens": tokens}, epochs=15)
    after = trainer.evaluate({"tokens": tokens}).loss
    assert after < 0.7 * before
    assert list(trainer.weights()) == (["hidden"] if is_merged else ["hidden#lora_a", "hidden#lora_b"])
    logits = run_in_onnx_runtime(saved(trainer.model()), {"tokens": tokens})["output0"][:, :-1]
    picked = np.take_along_axis(logits, tokens[:, 1:, None], 2)[..., 0]
    assert abs(np.mean(np.log(np.exp(logits).sum(2)) - picked) - after) < 0.02 * (before - after)
