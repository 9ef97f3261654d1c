"""ONNX's ops with sizes that depend on data, against ONNX Runtime."""

import json

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import Runner, assert_close, make_model, normal, run_in_cotan, run_in_onnx_runtime

CPU = cotan.Session("cpu", threads=1)
W = normal(6, 6)
NUMBERS = {f"n{name}": np.int64([value]) for name, value in [("0", 0), ("1", 1), ("2", 2), ("back", -1), ("back2", -2)]}
# `h` follows from a weight, and `count`, [1], from 1 to 4, from `h`.
PRELUDE = """h = MatMul(x, w) row = Gather(h, n0) first = Slice(row, n0, four, n1)
    best = ArgMax<axis = 1, keepdims = 0>(first) count = Add(best, n1) scalar = Squeeze(count)
    pair = Concat<axis = 0>(count, n1) zero = Constant<value_float = 0.0>()"""
STORED = NUMBERS | {"w": W, "four": np.int64([4])}
BODIES = {
    "nonzero": "r = Relu(h) y = NonZero(r)",
    "compress": "c = Greater(h, zero) flags = Reshape(c, nback) y = Compress(h, flags)",
    "compress_axis": "c = Greater(row, zero) flags = Reshape(c, nback) y = Compress<axis = -1>(h, flags)",
    "range": "start = Squeeze(n0) step = Squeeze(n1) y = Range(start, scalar, step)",
    "top_k": "y, i = TopK(h, count)",
    "reshape": "shape = Concat<axis = 0>(count, nback) y = Reshape(h, shape)",
    "slice_end": "y = Slice(h, n0, count, n1)",
    "slice_start": "end = Add(count, four) y = Slice(h, count, end, n1, n2)",
    "slice_backwards": "start = Neg(count) y = Slice(h, start, n1, n1, nback2)",
    "expand": "y = Expand(row, pair)",
    "tile": "y = Tile(h, pair)",
    "pad": "pads = Concat<axis = 0>(pair, pair) y = Pad(h, pads)",
    "split": "rest = Sub(four, count) sizes = Concat<axis = 0>(count, rest) y, z = Split(h, sizes)",
    "constant_of_shape": "y = ConstantOfShape(pair)",
    "one_hot": "values = Concat<axis = 0>(n0, n1) y = OneHot(best, count, values)",
    "resize": 'y = Resize<mode = "linear">(h, , , pair)',
}


@pytest.mark.parametrize("name", BODIES)
def test_one_model_follows_its_data(name):
    model = make_model(f"{PRELUDE} {BODIES[name]}", "float[4, 6] x", stored=STORED)
    func, shapes = cotan.load_onnx(model.SerializeToString()), set()
    for seed in range(6):
        feeds = {"x": normal(4, 6, seed=seed)}
        (y,) = func.run_on(CPU, feeds)
        shapes.add(y.shape)
        assert_close({"y": np.asarray(y)}, run_in_onnx_runtime(model, feeds))
    assert len(shapes) > 1


@pytest.mark.parametrize("attributes", ["", "<sorted = 0>", "<axis = 0>", "<axis = -2, sorted = 0>"])
def test_unique(attributes):
    feeds = {"x": np.random.default_rng(0).integers(0, 2, (9, 7, 1)).astype(np.float32)[:, [0, 1, 0, 0, 1, 2, 1]]}
    model = make_model(f"y, first, inverse, counts = Unique{attributes}(x)", feeds, "y, first, inverse, counts")
    assert_close(run_in_cotan(model, feeds), run_in_onnx_runtime(model, feeds))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(("centred", "most", "least_score"), [(0, 1000, 0.3), (1, 40, -9), (0, 5, 9), (0, 0, 0)])
def test_non_max_suppression(device, centred, most, least_score):
    random = np.random.default_rng(0)
    feeds = {"boxes": random.random((2, 150, 4), np.float32), "scores": random.random((2, 3, 150), np.float32).round(2)}
    stored = {"most": np.int64([most]), "overlap": np.float32([0.3]), "least": np.float32([least_score])}
    body = f"y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, overlap, least)"
    model = make_model(body, feeds, stored=stored)
    assert_close(run_in_cotan(model, feeds, device), run_in_onnx_runtime(model, feeds))


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
def test_roi_align_samples_each_box_by_its_size(ratio, transformation):
    boxes = np.float32([[0, 0, 11, 8], [2.2, 1, 3, 7.5], [4, 4, 4, 4], [-3, 5, 6, 14]])
    feeds = {"x": normal(2, 3, 9, 12), "boxes": boxes, "owners": np.int64([1, 0, 1, 0])}
    settings = f'output_height = 2, output_width = 3, coordinate_transformation_mode = "{transformation}"'
    model = make_model(f"y = RoiAlign<{settings}, sampling_ratio = {ratio}>(x, boxes, owners)", feeds)
    assert_close(run_in_cotan(model, feeds), run_in_onnx_runtime(model, feeds))


def test_scatter_and_gather_take_expanded_indices():
    body = "at = Expand(rows, shape) y = ScatterElements(x, at, updates) z = GatherElements(x, at)"
    for count in 2, 0:
        feeds = {"x": W, "rows": np.int64([[4], [1]])[:count], "updates": normal(count, 5)}
        model = make_model(body, feeds, "y, z", stored={"shape": np.int64([1, 5])})
        assert_close(run_in_cotan(model, feeds), run_in_onnx_runtime(model, feeds))


def test_the_ends_of_a_spectrum_lie_off_the_cut():
    model = make_model(
        "y = STFT(x, step, , length)", "float[1, 8, 1] x", stored={"step": np.int64(4), "length": np.int64(4)}
    )
    spectrum = run_in_cotan(model, {"x": np.full((1, 8, 1), -1, np.float32)})["y"]
    assert_close({"y": spectrum[0, 0]}, {"y": np.float32([[-4, 0], [0, 0], [0, 0]])})
    assert (spectrum[..., 0, 1] > 0).all() and (spectrum[..., 2, 1] < 0).all()


def test_a_moving_window_keeps_its_program():
    model = make_model("end = Add(start, n2) y = Slice(x, start, end)", "float[6, 6] x, int64[1] start", stored=NUMBERS)
    func, sizes = cotan.load_onnx(model.SerializeToString()), []
    for start in 0, 3, -4, 1, 5:
        assert_close({"y": np.asarray(func.run_on(CPU, {"x": W, "start": [start]})[0])}, {"y": W[start : start + 2]})
        sizes.append(cotan.cache_bytes())
    assert sizes[0] == sizes[3] < sizes[4]


BRANCHES = """h = MatMul(x, w) zero = Constant<value_float = 0.0>()
    above = Greater(h, zero) a = NonZero(above) at = Transpose(a) highs = GatherND(h, at)
    g = MatMul(h, w) below = Less(g, zero) b = NonZero(below) bt = Transpose(b) lows = GatherND(g, bt)
    apart = MatMul(g, w) total = ReduceSum<keepdims = 0>(apart)
    both = Concat<axis = 0>(highs, lows) y = Add(both, total)"""


def test_independent_counts_share_a_stage_and_no_product_runs_twice():
    func = cotan.load_onnx(make_model(BRANCHES, "float[4, 6] x", stored={"w": W}).SerializeToString())
    kernels = [step.kernel for step in cotan.profile(func, CPU, {"x": normal(4, 6)}).steps]
    assert sum("matmul" in kernel for kernel in kernels) == 3
    last_count = max(place for place, kernel in enumerate(kernels) if "cumsum" in kernel)
    assert not any("gather" in kernel for kernel in kernels[:last_count])


def test_all_stages_of_a_call_draw_the_same_noise():
    body = """noise = RandomNormalLike(x) positive = Relu(noise) where = NonZero(positive) at = Transpose(where)
              y = GatherND(noise, at)"""
    func = cotan.load_onnx(make_model(body, "float[64] x").SerializeToString())
    for model in func, func.value_and_grad("x"):
        draws = [np.asarray(model.run_on(CPU, {"x": normal(64)})[0]) for _ in range(4)]
        assert all((draw > 0).all() for draw in draws) and len({draw[0] for draw in draws}) == 4


def test_a_tuned_model_is_saved_with_its_own_ops():
    model, feeds = make_model(BRANCHES, "float[rows, 6] x", "float[count] y", stored={"w": W}), {"x": normal(4, 6)}
    loss = cotan.Loss("squares", lambda graph, outputs: outputs[0] ** 2)
    trainer = cotan.Trainer(cotan.load_onnx(model.SerializeToString()), loss, cotan.AdamW(lr=0.05), device="cpu")
    losses = [trainer.step(feeds).loss() for _ in range(5)]
    assert losses[-1] < losses[0]
    other = {"x": normal(7, 6)}
    saved = run_in_onnx_runtime(onnx.load_from_string(cotan.to_onnx(trainer.model())), other)
    assert_close({"y": np.asarray(trainer.model().run_on(CPU, other)[0])}, saved)


@pytest.fixture
def runner(cotan, tmp_path):
    return Runner(cotan, tmp_path)


def test_the_verbs_take_such_a_model(runner, tmp_path):
    model, feeds = make_model(BRANCHES, "float[rows, 6] x", stored={"w": W}), {"x": normal(4, 6)}
    assert_close(runner.run(model, feeds), run_in_onnx_runtime(model, feeds))
    assert runner.grad(model, feeds, ["w"])["grad.w"].any()
    path, given = runner.save(model), ["--input", tmp_path / "in.npz", "--device", "cpu"]
    assert "ok" in runner.cotan("check", path, "--grad", *given).stdout
    assert "depend on its data" in runner.cotan("inspect", path, "--device", "cpu").stderr
    runner.cotan("bench", path, *given, "--seconds", 0.01, "--profile", tmp_path / "trace.json")
    trace = json.dumps(json.loads((tmp_path / "trace.json").read_text()))
    assert "cumsum" in trace and "gather" in trace


def test_a_branch_that_is_not_taken_counts_nothing():
    """Its index is out of range just when the other one is taken."""
    body = """top = ReduceMax<keepdims = 0>(x) index = Cast<to = 7>(top)
        size = Constant<value_int = 6>() is_inside = Less(index, size) h = MatMul(x, w) y = If(is_inside) <
        then_branch = inside () => (total) {
            row = Gather(h, index) positive = Relu(row) at = NonZero(positive) total = ReduceSum<keepdims = 0>(at) },
        else_branch = outside () => (none) { none = Constant<value_int = -1>() }>"""
    model = make_model(body, "float[6, 6] x", stored={"w": W})
    func = cotan.load_onnx(model.SerializeToString())
    for scale in 1, 9, 1.5:
        feeds = {"x": W * np.float32(scale)}
        assert_close({"y": np.asarray(func.run_on(CPU, feeds)[0])}, run_in_onnx_runtime(model, feeds))


def test_a_new_head_is_saved_and_a_gradient_is_refused_with_the_cause():
    body = """h = MatMul(x, w) total = ReduceSum<keepdims = 0>(h, rows) best = ArgMax(total) count = Add(best, n1)
        some = Slice(h, n0, count, n1) y = MatMul(some, w)"""
    stored = STORED | {"rows": np.int64([0, 1])}
    model = cotan.load_onnx(make_model(body, "float[n, m, 6] x", stored=stored).SerializeToString())
    headed = cotan.with_new_head(model, 3, pooling="mean")
    saved = onnx.load_from_string(cotan.to_onnx(headed))
    for seed in range(4):
        feeds = {"x": normal(2, 7, 6, seed=seed)}
        assert_close(run_in_onnx_runtime(saved, feeds), {headed.outputs()[0]: headed.run_on(CPU, feeds)[0]})
    with pytest.raises(cotan.Error, match="its shapes or branches depend on its data"):
        cotan.to_onnx(model.grad("x"))
