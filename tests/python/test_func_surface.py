"""What a Func tells of itself, sharing a graph under prefixes, and the inputs that it supplies."""

import pickle

import cotan
import numpy as np
import onnx
import pytest
from onnx_decoders import JOINED, VOCABULARY, Spelling, Writer, empty_pasts, feeds_for
from onnx_models import make_model, normal

X = normal(5, 3)


def layer(seed):
    def build(g):
        y = g.input("x", ["batch", 3]) @ g.param("w", normal(3, 2, seed=seed))
        return {"y": y, "total": cotan.sum(y)}

    return cotan.Func("layer", build)


def test_it_lists_its_outputs_and_parameters():
    assert layer(1).outputs() == ["y", "total"]
    assert layer(1).grad("w", output="total").outputs() == ["grad.w"]
    assert [(each.name, each.type.shape, each.trainable) for each in layer(1).params()] == [("w", (3, 2), True)]


def test_an_import_that_takes_no_small_size_lists_them_too():
    stored = {"shape": np.array([-1, 37]), "w": normal(37, 2)}
    model = make_model("rows = Reshape(x, shape) y = MatMul(rows, w)", "float[n] x", stored=stored)
    func = cotan.load_onnx(model.SerializeToString())
    assert (func.outputs(), [each.name for each in func.params()]) == (["y"], ["w"])
    with pytest.raises(cotan.Error, match='no parameter "v"'):
        func.with_param("v", stored["w"])


@pytest.mark.parametrize("way", ["func", "compiled", "sharded"])
def test_results_are_read_by_name(way):
    model = layer(1).with_outputs(["total", "y"] if way != "sharded" else ["y"])
    results = {
        "func": lambda: model.run({"x": X}),
        "compiled": lambda: cotan.Session("cpu").compile(model.graph({"x": X})).run({"x": X}),
        "sharded": lambda: model.run_sharded(["cpu", "cpu"], {"x": X}, shares=[1, 1]),
    }[way]()
    np.testing.assert_allclose(results["y"], X @ normal(3, 2, seed=1), rtol=1e-5)
    assert results["y"] is results[-1]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(results))["y"], results["y"])
    with pytest.raises(KeyError, match="'y'"):
        results["z"]


def test_a_stray_name_fails_at_that_call():
    with pytest.raises(cotan.Error, match=r'"layer" has no parameter "W".*"w"'):
        layer(1).with_params({"w": normal(3, 2), "W": normal(3, 2)})


def test_a_parameter_that_only_some_sizes_have_is_no_stray():
    def build(g):
        x = g.input("x", ["steps"])
        return sum(x[i] * g.param(f"w{i}", np.float32(1)) for i in range(x.shape[0]))

    model = cotan.Func("unrolled", build).with_param("w40", np.float32(3))
    assert np.asarray(model.run({"x": np.ones(41, np.float32)})[0]) == 43


def test_nor_is_one_that_only_long_inputs_have():
    def build(g):
        x = g.input("x", ["steps"])
        return x * g.param("gain", np.float32(1)) if x.shape[0] > 512 else x

    model = cotan.Func("long", build).with_param("gain", np.float32(3))
    assert np.asarray(model.run({"x": np.ones(600, np.float32)})[0]).sum() == 1800


def test_sizes_that_reach_different_taps_share_no_packed_filters():
    def build(g):
        x = g.input("x", [1, 5, "height", "width"])
        return cotan.conv_transpose(x, g.param("w", normal(5, 6, 3, 3)), stride=2, padding=1)

    model = cotan.Func("upsampling", build)
    for size in [(1, 4), (4, 1), (1, 1), (4, 4)]:
        feeds = {"x": normal(1, 5, *size)}
        np.testing.assert_allclose(model.run_on("cpu", feeds)[0], model.run_on("reference", feeds)[0], atol=1e-5)


def test_a_student_learns_from_a_teacher_with_the_same_names():
    teacher, student = layer(1).with_prefix("teacher."), layer(2).with_prefix("student.")
    gap = cotan.Func("gap", lambda g: student.call(g)[0] - teacher.call(g)[0])
    assert [each.name for each in gap.params()] == ["student.w", "teacher.w"]
    trainer = cotan.Trainer(gap, cotan.mse_loss("zero"), cotan.SGD(lr=0.5), freeze=["teacher.*"], device="cpu")
    trainer.fit({"x": normal(64, 3), "zero": np.zeros((64, 2), np.float32)}, epochs=30)
    weights = trainer.weights()
    assert list(weights) == ["student.w"]
    np.testing.assert_allclose(student.with_params(weights).run({"x": X})["y"], X @ normal(3, 2, seed=1), atol=1e-3)


def test_a_frozen_teacher_keeps_its_statistics():
    norm = cotan.Func("norm", lambda g: cotan.batch_norm_layer(g.input("x", ["batch", 3]), "norm"))
    teacher, student = norm.with_prefix("teacher."), norm.with_prefix("student.")
    gap = cotan.Func("gap", lambda g: student.call(g)[0] - teacher.call(g)[0])
    trainer = cotan.Trainer(gap, cotan.mse_loss("x"), cotan.SGD(), freeze=["teacher.*"], device="cpu")
    trainer.step({"x": X})
    assert sorted(trainer.weights()) == [f"student.norm.{n}" for n in ("bias", "running_mean", "running_var", "weight")]


def test_a_quantized_student_takes_lora_under_its_prefix():
    codes = cotan.quantize(normal(32, 32), "q4_0")

    def build(g):
        hidden = cotan.quantized_matmul(g.input("x", ["batch", 32]), g.param("codes", codes, trainable=False), "q4_0")
        return hidden @ g.param("head", normal(32, 2))

    student = cotan.Func("small", build).with_prefix("student.")
    data = {"x": normal(8, 32), "y": normal(8, 2)}
    trainer = cotan.Trainer(student, cotan.mse_loss("y"), cotan.AdamW(lr=1e-2), lora_rank=2, device="cpu")
    before = trainer.evaluate(data).loss
    trainer.fit(data, epochs=20)
    error = np.mean((np.asarray(trainer.model().run({"x": data["x"]})[0]) - data["y"]) ** 2)
    assert error < before / 2
    assert error == pytest.approx(trainer.evaluate(data).loss, rel=0.05)


@pytest.mark.parametrize("name", [name for name, spelling in JOINED.items() if not spelling.keeps_logits])
def test_a_decoder_runs_on_its_tokens_alone(name):
    spelling = JOINED[name]
    model, tokens = cotan.load_onnx(Writer(spelling).model().SerializeToString()), np.arange(10).reshape(2, 5)
    whole = feeds_for(spelling, tokens, empty_pasts(spelling, 2))
    whole = {each.name: whole[each.name] for each in model.inputs()}
    alone = model.run_on("cpu", {"input_ids": tokens})
    assert alone.names == tuple(model.outputs())
    np.testing.assert_allclose(
        alone["logits"], model.run_on("cpu", whole)["logits"], atol=2e-2 if spelling.half else 1e-5
    )


def test_positions_follow_a_mask_that_covers_a_past():
    spelling = Spelling(positions="ids")
    model = cotan.load_onnx(Writer(spelling).model().SerializeToString())
    _, *pasts = model.run_on("cpu", {"input_ids": np.array([[1, 2, 3]])})
    feeds = feeds_for(spelling, [[4, 5]], [np.asarray(past) for past in pasts])
    expected = model.run_on("cpu", feeds)["logits"]
    del feeds["position_ids"]
    np.testing.assert_allclose(model.run_on("cpu", feeds)["logits"], expected, atol=1e-5)
    del feeds["attention_mask"]
    with pytest.raises(cotan.Error, match="attention_mask"):
        model.run_on("cpu", feeds)


def test_a_graph_keeps_the_inputs_unless_they_are_to_be_supplied():
    model = cotan.load_onnx(Writer(Spelling(positions="ids", has_past=False)).model().SerializeToString())
    tokens = {"input_ids": np.array([[1, 2, 3]])}
    assert len(model.graph(tokens, {"total": 3}).inputs()) == 3
    compiled = cotan.Session("cpu").compile(model.with_supplied_inputs().graph(tokens))
    np.testing.assert_array_equal(compiled.run(tokens)["logits"], model.run_on("cpu", tokens)["logits"])


def test_a_decoder_trains_on_its_tokens_alone():
    model = cotan.load_onnx(Writer(Spelling(positions="ids")).model().SerializeToString())
    data = {"input_ids": np.random.default_rng(0).integers(VOCABULARY, size=(4, 6))}
    trainer = cotan.Trainer(model, cotan.next_token_loss("input_ids"), cotan.AdamW(lr=1e-2), device="cpu")
    before = trainer.evaluate(data).loss
    trainer.fit(data, epochs=20)
    assert trainer.evaluate(data).loss < before / 2


def test_errors_name_the_file_and_the_way_out(tmp_path):
    model = make_model("y = MatMul(x, w)", "float[n, 3] x", stored={"w": normal(3, 2)})
    model.graph.name = "torch_jit"
    onnx.save(model, tmp_path / "birds.onnx")
    func = cotan.load_onnx(tmp_path / "birds.onnx")
    with pytest.raises(cotan.Error, match=r'"birds\.onnx" has no input "pixels"'):
        func.run({"x": X, "pixels": X})
    trainer = cotan.Trainer(func, cotan.cross_entropy_loss("labels"), cotan.SGD(), device="cpu")
    with pytest.raises(cotan.Error, match="--new-head"):
        trainer.fit({"x": X, "labels": np.arange(5)})
    with pytest.raises(cotan.Error, match=r"a folder.*load_model"):
        cotan.load_onnx(tmp_path)
    cotan.save_tensors({"w": X}, tmp_path / "weights.safetensors")
    with pytest.raises(cotan.Error, match="Weights alone have no graph"):
        cotan.load_model(tmp_path / "weights.safetensors")
