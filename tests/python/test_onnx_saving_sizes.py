"""A file with dynamic axes gives its builder's numbers in ONNX Runtime at every size that it accepts."""

import itertools

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import assert_close, make_model, normal, run_in_onnx_runtime
from saved_models import assert_saved_alike, load, saved


def of_sequence(body):
    return cotan.Func("model", lambda g: body(g, g.input("x", ["batch", "n", 2])))


def offsets(g, x):
    square = [x.shape[1]] * 2
    return g.iota(square, 1) - g.iota(square, 0)


def masked(x, mask):
    return cotan.tanh(cotan.cast(mask, "f32") @ x)


def band_table(g, x):
    return g.constant(np.triu(np.tril(np.ones([x.shape[1]] * 2, bool)), -150))


def pad_to_eights(x):
    return cotan.pad(x, [0, 0, 0], [0, -x.shape[1] % 8, 0], value=1)


# A builder, and lengths that it treats differently.
BUILDERS = {
    "a band": (lambda g, x: masked(x, (offsets(g, x) <= 0) & (offsets(g, x) > -300)), [1, 40, 301, 400]),
    "a band from NumPy": (lambda g, x: masked(x, band_table(g, x)), [1, 150, 152, 200]),
    "capped positions": (lambda g, x: x * cotan.cast(cotan.minimum(g.iota(x.shape, 1), 7000), "f32"), [1, 9, 7010]),
    "a capped factor": (lambda g, x: cotan.sin(x) / min(x.shape[1], 20000), [1, 19999, 20001]),
    "a long slice": (lambda g, x: cotan.mean(cotan.sin(x[:, :70000]), 1), [1, 69999, 70003]),
    "the last few": (lambda g, x: cotan.sin(x[:, -6:]), [1, 3, 6, 7, 90]),
    "a late slice": (lambda g, x: cotan.sum(cotan.sin(x[:, 5000:5200]), 1) + x[:, 0], [2, 5000, 5100, 5300]),
    "every third": (lambda g, x: cotan.mean(cotan.sin(x[:, :-1:3]), 1), [2, 4, 5, 6, 100]),
    "backwards": (lambda g, x: cotan.sin(x[:, ::-2]), [1, 2, 9, 10]),
    "half": (lambda g, x: cotan.sin(x[:, x.shape[1] // 2 :]), [1, 2, 9, 10]),
    "all but a ninth": (lambda g, x: x * (x.shape[1] - x.shape[1] // 9), [1, 8, 9, 100]),
    "padding to a multiple": (lambda g, x: cotan.cumsum(pad_to_eights(x), 1), [1, 8, 9, 23]),
    "an unbiased variance": (lambda g, x: cotan.sum(x * x, 1) / max(x.shape[1] - 1, 1), [1, 2, 3, 50]),
    "a step": (lambda g, x: cotan.sin(x) * (2 if x.shape[1] > 777 else 3), [777, 778]),
    "a shortcut for one place": (lambda g, x: x * x if x.shape[1] == 1 else cotan.cumsum(x * x, 1), [1, 5]),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_builder_and_its_gradient_are_right_on_both_sides_of_a_threshold(name):
    body, lengths = BUILDERS[name]
    feeds = [{"x": normal(1 + length % 2, length, 2)} for length in lengths]
    assert_saved_alike(of_sequence(body).value_and_grad("x"), *feeds)
    assert_saved_alike(of_sequence(body), *feeds)


@pytest.mark.parametrize("size", [1, 2, 64, 150, 100000])
def test_a_branch_on_a_size_is_refused_with_the_way_out(size):
    is_odd_one = (lambda n: n == size) if size < 100 else (lambda n: size <= n < 2 * size or n > 10 * size)
    with pytest.raises(cotan.Error, match=r"other sizes.* x \[\d+,\d+,2\].*graph\(feeds\)"):
        cotan.to_onnx(of_sequence(lambda g, x: cotan.sin(x) if is_odd_one(x.shape[1]) else cotan.cos(x)))


JOINT_BRANCHES = {
    "one long row": lambda b, n: b == 1 and n > 512,
    "one very long row": lambda b, n: b == 1 and n > 100000,
    "a few long rows": lambda b, n: 1 < b < 4 and n > 100,
    "many short rows": lambda b, n: b > 64 and n < 8,
    "a few short rows": lambda b, n: b < 16 and n < 16,
    "what looks like a difference": lambda b, n: b > 4096 and n < 4096,
    "many long rows": lambda b, n: b > 64 and n > 512,
    "very many very long rows": lambda b, n: b > 100000 and n > 100000,
}


@pytest.mark.parametrize("name", JOINT_BRANCHES)
@pytest.mark.parametrize("other", [cotan.cos, lambda x: cotan.sin(x) * 3], ids=["another op", "another number"])
def test_a_branch_on_two_axes_together_is_refused(name, other):
    model = of_sequence(lambda g, x: other(x) if JOINT_BRANCHES[name](*x.shape[:2]) else cotan.sin(x) * 2)
    for func in [model, model.value_and_grad("x")]:
        with pytest.raises(cotan.Error, match=r"graph\(feeds\)"):
            cotan.to_onnx(func)


@pytest.mark.parametrize("is_long", list(itertools.product([False, True], repeat=3)), ids=str)
def test_a_branch_in_any_corner_of_three_axes_is_refused(is_long):
    def build(g):
        x = g.input("x", ["batch", "height", "width"])
        in_corner = all(size > 2000 if long else size < 3 for size, long in zip(x.shape, is_long, strict=True))
        return cotan.sin(x) if in_corner else cotan.cos(x)

    with pytest.raises(cotan.Error, match=r"graph\(feeds\)"):
        cotan.to_onnx(cotan.Func("corner", build))


def test_a_branch_on_a_long_prompt_with_an_empty_cache_is_refused():
    def build(g):
        x, past = g.input("x", ["n", 2]), g.input("past", ["cached", 2])
        return cotan.concat([past, x], 0) * (2 if past.shape[0] == 0 and x.shape[0] > 512 else 3)

    with pytest.raises(cotan.Error, match=r"graph\(feeds\)"):
        cotan.to_onnx(cotan.Func("prefill", build))


def test_a_branch_near_the_limits_of_two_axes_is_not_taken_for_a_step_in_their_product():
    def body(g, x):
        b, n, _ = x.shape
        limit = g.param("limit", normal(512, 512, 2))
        return (x + limit[:b, :n]) * (2 if b > 300 and n > 300 else 3)

    with pytest.raises(cotan.Error, match=r"long together.*graph\(feeds\)"):
        cotan.to_onnx(of_sequence(body))


def test_a_step_in_the_product_of_two_axes_is_saved():
    model = of_sequence(lambda g, x: cotan.sin(x) * (2 if x.shape[0] * x.shape[1] > 5000 else 3))
    assert_saved_alike(model, *[{"x": normal(b, n, 2)} for b, n in [(1, 5000), (1, 5001), (50, 100), (1667, 3)]])


def test_a_table_over_two_axes_is_not_made_with_both_far():
    largest = 0

    def body(g, x):
        nonlocal largest
        largest = max(largest, x.shape[0] * x.shape[1])
        assert largest < 1 << 28
        return x * g.constant(np.full([*x.shape[:2], 1], 2, np.float32))

    assert_saved_alike(of_sequence(body), {"x": normal(70, 600, 2)})


@pytest.mark.parametrize("axes", [["batch", "n"], ["batch", "height", "width"]])
def test_the_gradient_of_a_wide_layer_does_not_overflow_a_shape_at_far_sizes(axes):
    weight = normal(32, 50000) / 200
    model = cotan.Func("wide", lambda g: cotan.sin(g.input("x", [*axes, 32])) @ g.param("w", weight))
    assert_saved_alike(model.grad("x"), {"x": normal(*[2] * len(axes), 32)})


def test_a_table_is_trusted_only_as_far_as_it_was_seen():
    model = saved(of_sequence(lambda g, x: masked(x, g.constant(np.tri(x.shape[1], dtype=np.float32)))))
    with pytest.raises(Exception, match="must_be_at_most"):
        run_in_onnx_runtime(model, {"x": normal(1, 10000, 2)})


def test_axes_without_names_are_told_apart():
    def masked_mean(g):
        return cotan.mean(cotan.sin(g.input("x", ["batch", None, None])) * g.input("mask", ["batch", None, None]), 1)

    model = cotan.Func("masked_mean", masked_mean)
    feeds = {"x": normal(2, 5, 9), "mask": normal(2, 5, 9, seed=1)}
    broadcast = {"x": normal(2, 1, 9), "mask": normal(2, 5, 1)}
    assert_saved_alike(model, feeds, broadcast)
    assert_saved_alike(model.grad("x"), feeds)
    with pytest.raises(Exception, match="must_be_that_of"):
        run_in_onnx_runtime(saved(model.grad("x")), broadcast | {"d_output": normal(2, 9)})


def test_the_gradient_of_trilu_keeps_its_diagonal():
    model = load(make_model("y = Trilu<upper = 0>(x, k)", "float[n, 9] x", stored={"k": np.int64(-9)}))
    assert_saved_alike(model.grad("x"), {"x": normal(3, 9)}, {"x": normal(20, 9)})


def test_a_gradient_tells_a_map_of_patches_from_one_of_pixels():
    body = """a = Conv<strides = [16, 16]>(x, patch) b = Tanh(a) c = GlobalAveragePool(b)
              d = Conv(x, k) e = Sigmoid(d) f = GlobalAveragePool(e) y = Mul(c, f)"""
    stored = {"k": normal(2, 3, 3, 3) / 5, "patch": normal(2, 3, 16, 16) / 28}
    model = load(make_model(body, "float[1, 3, h, w] x", stored=stored))
    assert_saved_alike(model.grad(["k", "patch", "x"]), {"x": normal(1, 3, 50, 70)}, {"x": normal(1, 3, 16, 33)})


def test_a_fully_masked_row_has_a_finite_gradient():
    body = """t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) m = Where(mask, s, lowest) p = Softmax(m)
              bad = IsNaN(p) q = Where(bad, zero, p) y = MatMul(q, x)"""
    stored = {"lowest": np.float32(-np.inf), "zero": np.float32(0)}
    model = load(make_model(body, "float[batch, n, 2] x, bool[batch, n, n] mask", stored=stored))
    assert_saved_alike(model.grad("x"), {"x": normal(1, 4, 2), "mask": np.tri(4, k=-1, dtype=bool)[None]})


DECODER = """e = Gather(words, input_ids) k = Concat<axis = 1>(past, e) t = Transpose<perm = [0, 2, 1]>(k)
             s = MatMul(e, t) one = Constant<value_ints = [1]>() f = Cast<to = 1>(attention_mask) m = Unsqueeze(f, one)
             b = Mul(s, m) p = Softmax(b) h = MatMul(p, k) logits = MatMul(h, out) present = Identity(k)"""


def decoder():
    inputs = "int64[batch, length] input_ids, int64[batch, total] attention_mask, float[batch, cached, 4] past"
    outputs = "float[batch, length, 9] logits, float[batch, total, 4] present"
    return load(make_model(DECODER, inputs, outputs, stored={"words": normal(9, 4), "out": normal(4, 9)}))


def decoder_feeds(length, cached):
    ids = np.arange(2 * length).reshape(2, length) % 9
    return {"input_ids": ids, "attention_mask": np.ones((2, length + cached), np.int64), "past": normal(2, cached, 4)}


@pytest.mark.parametrize("change", ["cut", "head", "gradient"])
def test_a_language_model_keeps_its_cache(change):
    model = {
        "cut": lambda m: m.with_outputs("h"),
        "head": lambda m: cotan.with_new_head(m, 3),
        "gradient": lambda m: m.grad(["words", "past"]),
    }[change](decoder())
    assert_saved_alike(model, decoder_feeds(5, 0), decoder_feeds(1, 7), decoder_feeds(3, 11))


def dims(info):
    return [dim.dim_param or dim.dim_value or None for dim in info.type.tensor_type.shape.dim]


def test_a_head_on_raw_audio_needs_no_sizes():
    body = "a = Conv<strides = [700]>(x, k) y = Tanh(a)"
    source = make_model(body, "float[batch, 1, samples] x", stored={"k": normal(4, 1, 9000) / 99})
    model = cotan.with_new_head(load(source), 3, pooling="mean")
    assert_saved_alike(model, {"x": normal(2, 1, 9000)}, {"x": normal(1, 1, 31111)})
    assert "Shape" not in [node.op_type for node in saved(model).graph.node]


def one_size_only(height, width):
    """It declares dynamic sides, but its last layer takes one number of pixels."""
    body = "a = Conv(x, k) features = Relu(a) f = Flatten(features) g = MatMul(f, w) h = Tanh(g) y = MatMul(h, out)"
    stored = {"k": normal(2, 1, 1, 1), "w": normal(2 * height * width, 4) / 99, "out": normal(4, 3)}
    return make_model(body, "float[batch, 1, height, width] x", stored=stored)


@pytest.mark.parametrize("sides", [(224, 224), (99, 99), (31, 1201)])
def test_a_model_of_one_size_keeps_its_declared_axes(sides):
    source = one_size_only(*sides)
    model, feeds = load(source), {"x": normal(2, 1, *sides)}
    if sides[0] != sides[1]:
        model.run(feeds)  # as training does, which shows a size that no search would find
    for changed in [model.with_outputs("h"), cotan.with_new_head(cotan.with_new_head(model, 5), 2)]:
        assert saved(changed).graph.input == source.graph.input
        assert_saved_alike(changed, feeds)
    assert dims(saved(changed).graph.output[0]) == ["batch", 2]

    # Without the last layers the file takes any size, and must be right there too.
    head = cotan.with_new_head(model.with_outputs("features"), 3, pooling="mean")
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in saved(head).graph.initializer}
    x = normal(1, 1, 5, 12)
    pooled = np.maximum(x * stored["k"].reshape(1, 2, 1, 1), 0).mean((2, 3))
    assert_close(run_in_onnx_runtime(saved(head), {"x": x}), {"logits": pooled @ stored["new_head.weight"]})


def test_a_builder_around_a_model_and_a_head_is_still_checked():
    body = load(make_model("y = Tanh(x)", "float[batch, n, 2] x"))
    other = cotan.with_new_head(cotan.Func("other", lambda g: g.input("z", ["batch", 2])), 1)

    def build(g):
        y = body.call(g)[0]
        return cotan.sum(y, 1) / y.shape[1] + other.call(g)[0]

    assert_saved_alike(cotan.Func("both", build), {"x": normal(2, 11, 2), "z": normal(2, 2)})


def test_a_cut_is_saved_even_if_no_size_is_known():
    source, feeds = one_size_only(31, 1201), {"x": normal(1, 1, 31, 1201)}
    cut = onnx.load_from_string(cotan.to_onnx(load(source).with_outputs("h")))
    assert_close(run_in_onnx_runtime(cut, feeds), {"h": load(source).with_outputs("h").run(feeds)[0]})


def test_a_builder_that_takes_one_size_is_declared_with_it():
    model = cotan.Func("table", lambda g: g.input("x", ["batch", "n"]) * g.param("table", normal(1, 197)))
    assert dims(saved(model).graph.input[0]) == ["batch", 197]
