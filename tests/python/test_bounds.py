"""A plan's operations and bytes, and the bounds that follow from them."""

import math

import cotan
import numpy as np
import pytest

DEVICES = [status.device for status in cotan.devices() if status.available]
F32 = cotan.DType.F32
PEAKS = cotan.Peaks(
    1e-6, [cotan.PeakProduct(F32, 1e9)], [cotan.PeakBandwidth(1000, 1e10), cotan.PeakBandwidth(100_000, 1e9)]
)


def graph_of(build):
    graph = cotan.Graph()
    graph.set_outputs([build(graph)])
    return graph


def work_of(build, device="cpu"):
    steps = cotan.Session(device).with_threads(1).compile(graph_of(build)).plan().steps
    return sum(step.flops for step in steps), sum(step.bytes for step in steps)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_every_device_counts_products_broadcasts_and_lookups(device):
    if device == cotan.Device.Ane:
        pytest.skip("its last step stands for all the others")
    assert work_of(lambda g: g.input("x", [8, 32]) @ g.param("w", ones(32, 64)), device)[0] == 2 * 8 * 32 * 64
    convolved = work_of(
        lambda g: cotan.conv(g.input("x", [2, 8, 6, 6]), g.param("w", ones(16, 4, 3, 3)), groups=2), device
    )
    assert convolved[0] == 2 * (2 * 16 * 4 * 4) * (4 * 3 * 3)
    assert work_of(lambda g: g.input("x", [50, 20]) + g.input("b", [20]), device) == (0, 4 * (1000 + 20 + 1000))
    looked_up = work_of(lambda g: cotan.gather(g.input("table", [5000, 16]), g.input("rows", [3], "i32")), device)[1]
    assert 2 * 3 * 16 * 4 + 3 * 4 <= looked_up < 1000


def test_an_epilogue_moves_its_product_once_and_quantized_weights_count_as_stored():
    fused = work_of(lambda g: cotan.relu(g.input("x", [8, 32]) @ g.input("w", [32, 64]) + g.input("b", [64])))
    assert fused == (2 * 8 * 32 * 64, 4 * (8 * 32 + 32 * 64 + 64 + 8 * 64))
    codes = cotan.quantize(ones(256, 512), "q4_0")
    flops, moved = work_of(lambda g: cotan.quantized_matmul(g.input("x", [1, 512]), g.param("w", codes), "q4_0"))
    assert flops == 2 * 256 * 512 and 256 * 512 / 2 < moved < 256 * 512


@pytest.mark.parametrize(("queries", "keys", "window"), [(40, 40, None), (7, 40, None), (40, 40, 5)])
def test_attention_counts_only_visible_scores(queries, keys, window):
    def build(g):
        q, k = g.input("q", [1, queries, 2, 8]), g.input("k", [1, keys, 2, 8])
        return cotan.attention(q, k, k, "BSHD", causal=True, window=window, query_offset=keys - queries)

    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
    visible = np.sum((ahead <= 0) & (ahead > -(window or keys)))
    assert work_of(build)[0] == pytest.approx(2 * 2 * visible * (8 + 8))


def step(kernel, seconds, operand, result, flops=0):
    types = [cotan.TensorType((count,), F32) for count in (operand, result)]
    return cotan.PlanStep(kernel, [], types[:1], types[1:], 0, seconds, flops, 4 * (operand + result))


def test_a_bound_is_a_launch_and_the_longer_of_arithmetic_and_traffic():
    steps = [step("tiny", 2e-6, 1, 1), step("product", 3e-3, 1, 1, 1e6), step("fill", 1e-5, 1, 2499)]
    steps += [step("slow", 1.5e-3, 1, 24_999), step("slow", 1.5e-3, 1, 24_999), step("winograd", 5e-4, 1, 1, 1e6)]
    bounds = cotan.find_bounds(cotan.Plan(steps, 0, 0), PEAKS)
    between = 10_000 * (1e-10 + 1e-9) / 2
    expected = [1e-6 + work for work in (8e-10, 1e-3, between, 1e-4, 1e-4, 1e-3)]
    assert [bound.seconds for bound in bounds.steps] == pytest.approx(expected)
    assert [bound.bottleneck.name for bound in bounds.steps[:3]] == ["Launch", "Arithmetic", "Memory"]
    assert [cliff.steps for cliff in bounds.cliffs] == [[3, 4], [1], [2], [0]]
    assert bounds.bound_seconds == pytest.approx(sum(expected))


def test_weights_are_in_no_cache_that_does_not_hold_them_all():
    def bound_of_last(steps):
        return cotan.find_bounds(cotan.Plan(steps, 0, 0), PEAKS).steps[-1].seconds - 1e-6

    layer = step("layer", 1, 249, 1)
    assert bound_of_last([layer]) == pytest.approx(1000 / 1e10)
    assert bound_of_last([layer] * 200) == pytest.approx(996 / 1e9 + 4 / 1e10)
    assert bound_of_last([step("maker", 1, 1, 249), *[layer] * 200]) == pytest.approx(1000 / 1e10)


def test_peaks_are_measured_for_what_the_plan_has():
    session = cotan.Session("cpu").with_threads(1)
    graph = graph_of(lambda g: g.input("x", [8, 32]) @ g.param("w", ones(32, 64)))
    profile = session.compile(graph).profile({"x": ones(8, 32)})
    peaks = cotan.measure_peaks(session, profile)
    assert [product.dtype for product in peaks.products] == [F32] and len(peaks.bandwidths) == 1
    assert 0 < cotan.find_bounds(profile, peaks).bound_seconds < math.inf
    with pytest.raises(cotan.Error, match="no rate for the products"):
        cotan.find_bounds(profile, peaks._replace(products=[]))
    with pytest.raises(cotan.Error, match="positive bandwidths"):
        cotan.find_bounds(profile, peaks._replace(bandwidths=[]))
    with pytest.raises(TypeError, match="a Plan"):
        cotan.find_bounds(peaks, peaks)
