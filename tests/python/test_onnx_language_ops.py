"""LinearAttention and GroupedMatMul at the sizes that take their fast ways, against their definitions."""

import cotan
import numpy as np
import pytest
from onnx_models import make_model, normal, run_in_cotan


def assert_matches(model, feeds, wrt, definition):
    """The first output, and its gradients under a cotangent against differences in f64 along a random direction."""
    exact = feeds | {name: feeds[name].astype(float) for name in wrt}
    expected = definition(**exact)
    cotangent = normal(*expected.shape)
    loaded = cotan.load_onnx(model.SerializeToString())
    got = loaded.value_and_grad(wrt).run_on("cpu", feeds | {"d_output": cotangent})
    np.testing.assert_allclose(got[0], expected, atol=2e-5 * np.abs(expected).max())
    for name in wrt:
        step = 1e-6 * normal(*feeds[name].shape, seed=9).astype(float)
        above, below = (definition(**exact | {name: exact[name] + side}) for side in (step, -step))
        terms = np.asarray(got[f"grad.{name}"]) * step
        assert terms.sum() == pytest.approx(np.sum((above - below) * cotangent) / 2, abs=2e-5 * np.abs(terms).sum())


def recurrence(q, k, v, past, decay=None, beta=None):
    """For one row, two states and four query heads of width 4. The last state is added to the outputs."""
    state, outputs = past[0], []
    for t in range(q.shape[1]):
        key, update = k[0, t].reshape(2, 4, 1), v[0, t].reshape(2, 1, 3)
        if decay is not None:
            state = state * np.exp(decay[0, t].reshape(2, -1, 1))
        if beta is not None:
            update = beta[0, t].reshape(2, 1, 1) * (update - (key * state).sum(1, keepdims=True))
        state = state + key * update
        outputs.append((q[0, t].reshape(2, 2, 4) @ state).ravel() / 2)
    return np.array([outputs]) + state.sum()


@pytest.mark.parametrize(
    ("rule", "decays"), [("linear", 0), ("gated", 8), ("delta", 0), ("gated_delta", 2), ("gated_delta", 8)]
)
def test_linear_attention_over_several_chunks(rule, decays):
    keys = normal(1, 75, 2, 4)
    keys[:, 10:40] = keys[:, 10:11]  # as a run of one token has them
    keys = (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).reshape(1, 75, 8)
    feeds = {"q": normal(1, 75, 16), "k": keys, "v": normal(1, 75, 6), "past": normal(1, 2, 4, 3)}
    if decays:
        feeds["decay"] = -0.1 * np.abs(normal(1, 75, decays, seed=1))
        feeds["decay"][0, [44, 50], 0] = -1e6, -np.inf
    if "delta" in rule:
        feeds["beta"] = np.abs(np.tanh(3 * normal(1, 75, 2)))
    optional = ", ".join(name if name in feeds else '""' for name in ("decay", "beta"))
    attributes = f'q_num_heads = 4, kv_num_heads = 2, update_rule = "{rule}"'
    body = f"""o, last = LinearAttention<{attributes}>(q, k, v, past, {optional})
               total = ReduceSum<keepdims = 0>(last) y = Add(o, total)"""
    assert_matches(make_model(body, feeds, opset=29), feeds, list(feeds), recurrence)


def test_linear_attention_needs_the_inputs_of_its_rule():
    feeds = {"x": normal(1, 2, 4)}
    with pytest.raises(cotan.Error, match="needs a decay"):
        run_in_cotan(
            make_model("y = LinearAttention<q_num_heads = 1, kv_num_heads = 1>(x, x, x)", feeds, opset=29), feeds
        )


def experts(rows, transposed, skewed=False):
    groups = np.random.default_rng(rows).integers(0, 8, (rows, 2))
    groups = np.where(skewed & (groups > 0), 7, groups)
    feeds = {"x": normal(rows, 40), "w": normal(8, 36, 40) if transposed else normal(8, 40, 36), "groups": groups}
    return f"y = GroupedMatMul<transB = {transposed}>(x, w, groups, bias)", feeds | {"bias": normal(8, 36)}


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(("rows", "transposed", "skewed"), [(1, 0, False), (50, 1, False), (50, 0, True)])
def test_grouped_matmul(rows, transposed, skewed, is_stored):
    body, feeds = experts(rows, transposed, skewed)
    weights = feeds["w"]
    stored = {"w": feeds.pop("w")} if is_stored else {}

    def definition(x, groups, bias, w=weights):
        return np.einsum("mk,msnk->msn" if transposed else "mk,mskn->msn", x, w[groups]) + bias[groups]

    model = make_model(body, feeds, opset=29, stored=stored)
    assert_matches(model, feeds, [name for name in feeds if name != "groups"], definition)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("rows", [1, 50])
def test_the_cpu_copies_no_experts_and_checks_their_numbers(rows, dtype):
    body, feeds = experts(rows, 1)
    feeds = {name: value if name == "groups" else value.astype(dtype) for name, value in feeds.items()}
    weights = feeds.pop("w")
    model = cotan.load_onnx(make_model(body, feeds, opset=29, stored={"w": weights}).SerializeToString())
    assert [param.trainable for param in model.params()] == [True]
    compiled = cotan.Session("cpu").compile(model.graph(feeds))
    assert "matmul (picked)" in " ".join(step.kernel for step in compiled.plan().steps)
    np.testing.assert_allclose(compiled.run(feeds)[0], model.run_on("reference", feeds)[0], atol=0.03)
    feeds["groups"][0, 0] = 8
    with pytest.raises(cotan.Error, match="out of range"):
        compiled.run(feeds)
