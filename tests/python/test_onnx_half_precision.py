"""Imported ops in f16 whose sums or squares leave its range on the way to a result that fits, against those in f32."""

import cotan
import numpy as np
import pytest
from onnx_models import make_model, normal, run_in_cotan, run_in_onnx_runtime

DEVICES = [device for device in ("cpu", "reference", "gpu", "mlx") if cotan.is_available(device)]

IMAGE = normal(2, 4, 6, 8) * 1000
NEAR_THE_LIMIT = 50000 + normal(2, 3, 8) * 3000
PAIR = {"x": NEAR_THE_LIMIT, "z": NEAR_THE_LIMIT[::-1], "g": normal(8)}
CHANNELS = {"x": IMAGE, "g": normal(4), "b": normal(4, seed=1)}
MATRICES = {"a": 200 + normal(3, 16), "b": 200 + normal(16, 2)}
HEADS = {"q": 100 + normal(1, 2, 3, 16), "k": np.full((1, 2, 3, 16), 200.0), "v": normal(1, 2, 3, 16)}
LABELS = {"x": normal(70000, 2), "labels": np.arange(70000) % 2}

CASES = {
    "y = ReduceL2(x)": {"x": IMAGE},
    "y = ReduceMean(x)": {"x": NEAR_THE_LIMIT},
    "y = ReduceLogSum(x)": {"x": NEAR_THE_LIMIT},
    "y = ReduceLogSumExp(x)": {"x": np.zeros(70000)},
    "y = ReduceSumSquare(x)": {"x": np.full(4096, 1e-4)},
    "y = ReduceSum(x)": {"x": np.array([6e4] * 40 + [-6e4] * 39)},
    "y = ReduceL1(x)": {"x": np.ones(5000)},
    "y = ReduceProd(x)": {"x": np.array([1e3] * 4 + [1e-3] * 4)},
    "axis = Constant<value_int = 0>() y = CumSum(x, axis)": {"x": np.ones(5000)},
    "y = Mean(x, z, x)": PAIR,
    "n = Neg(z) y = Sum(x, z, n)": PAIR,
    "y = LpNormalization(x)": {"x": IMAGE},
    "y = MeanVarianceNormalization(x)": {"x": IMAGE},
    "y = LRN<size = 3>(x)": {"x": IMAGE},
    "y = LpPool<kernel_shape = [2, 2]>(x)": {"x": IMAGE},
    "y = GlobalLpPool(x)": {"x": IMAGE},
    "y = AveragePool<kernel_shape = [4]>(x)": {"x": NEAR_THE_LIMIT},
    "y = GlobalAveragePool(x)": {"x": NEAR_THE_LIMIT},
    "y = LayerNormalization(x, g)": PAIR,
    "y = SimplifiedLayerNormalization<axis = -1>(x, g)": PAIR,
    "y = InstanceNormalization(x, g, b)": CHANNELS,
    "y = GroupNormalization<num_groups = 2>(x, g, b)": CHANNELS,
    "y = com.microsoft.SkipLayerNormalization(x, z, g, g, g)": PAIR,
    "y = com.microsoft.SkipSimplifiedLayerNormalization(x, z, g, g)": PAIR,
    'y, n = com.microsoft.EmbedLayerNormalization(ids, "", x, z, "", g, g)': {
        "ids": np.int32([[2, 0]]),
        "x": NEAR_THE_LIMIT[0],
        "z": NEAR_THE_LIMIT[1],
        "g": normal(8),
    },
    "y = Gemm<alpha = 0.01>(a, b)": MATRICES,
    "y = com.microsoft.FusedMatMul<alpha = 0.01>(a, b)": MATRICES,
    'y = Einsum<equation = "ij,jk,k->i">(a, b, c)': MATRICES | {"c": np.full(2, 0.01)},
    'y = Einsum<equation = "bij,j->j">(x, g)': PAIR | {"g": np.full(8, 0.01)},
    "y = Attention(q, k, v)": HEADS,
    "y = Attention<softcap = 30.0>(q, k, v)": HEADS,
    "y = SoftmaxCrossEntropyLoss(x, labels)": LABELS,
    "y = NegativeLogLikelihoodLoss(x, labels)": LABELS | {"x": LABELS["x"] - 3},
}


def in_type(feeds, dtype):
    return {name: value.astype(dtype) if value.dtype.kind == "f" else value for name, value in feeds.items()}


@pytest.mark.parametrize("body", CASES)
def test_only_the_result_must_fit(body):
    halves = in_type(CASES[body], np.float16)
    wide, opset = in_type(halves, np.float32), 23 if "Attention" in body else 21
    want = run_in_onnx_runtime(make_model(body, wide, opset=opset), wide)["y"]
    for device in DEVICES:
        got = run_in_cotan(make_model(body, halves, opset=opset), halves, device)["y"]
        assert got.dtype == np.float16
        np.testing.assert_allclose(got, want, 2e-3, 2e-3 * np.abs(want).max(), err_msg=device)
