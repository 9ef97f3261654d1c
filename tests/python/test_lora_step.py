"""What makes a LoRA step small and quick on the CPU changes none of its results."""

import cotan
import numpy as np
import pytest

ROWS, WIDTH, HIDDEN, LAYERS = 101, 192, 256, 2
BATCH = {name: np.random.default_rng(seed).normal(size=(ROWS, WIDTH)).astype("f") for seed, name in enumerate("xy")}


def gated_network(form, activation=cotan.silu):
    def linear(g, name, x, outputs):
        weights = np.random.default_rng(list(name.encode())).normal(0, 0.07, (outputs, x.shape[-1])).astype("f")
        if form == "q4_0":
            return cotan.quantized_matmul(x, g.param(name, cotan.quantize(weights, form), trainable=False), form)
        return cotan.matmul(x, cotan.transpose(cotan.cast(g.param(name, cotan.Tensor(weights).cast(form)), "f32")))

    def build(g):
        x = g.input("x", ["rows", WIDTH])
        for layer in range(LAYERS):
            normed = cotan.rms_norm(x, g.param(f"norm{layer}", np.ones(WIDTH, "f")))
            hidden = activation(linear(g, f"gate{layer}", normed, HIDDEN)) * linear(g, f"up{layer}", normed, HIDDEN)
            x = x + linear(g, f"down{layer}", hidden, WIDTH)
        return cotan.matmul(x, g.param("head", np.eye(WIDTH, dtype="f")))

    return cotan.Func("network", build)


def trainer_of(model, device="cpu"):
    return cotan.Trainer(model, cotan.mse_loss("y"), cotan.SGD(5), device=device, lora_rank=3)


@pytest.mark.parametrize(("form", "activation"), [("f32", cotan.relu), ("bf16", cotan.silu), ("q4_0", cotan.silu)])
def test_losses_follow_the_reference(form, activation):
    model = gated_network(form, activation)
    losses, expected = (
        [t.step(BATCH).loss() for _ in range(3)] for t in (trainer_of(model), trainer_of(model, "reference"))
    )
    assert expected[2] < 0.99 * expected[0]
    assert losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("form", ["bf16", "q4_0"])
def test_updates_join_their_products_and_norms_are_computed_again(form):
    kernels = [step.kernel for step in trainer_of(gated_network(form)).prepare(BATCH).steps]
    # The first layer's input has no gradient.
    assert sum("with update" in kernel for kernel in kernels) == 2 * 3 * LAYERS - 2
    assert kernels.count("rms_norm") == 2 * LAYERS


def test_a_short_batch_packs_no_weight_twice():
    short = {name: values[:20] for name, values in BATCH.items()}
    wide = np.ones((WIDTH, 2 * WIDTH), "f")

    def build(g):
        x = cotan.matmul(g.input("x", ["rows", WIDTH]), g.param("first", np.eye(WIDTH, dtype="f")))
        return cotan.matmul(cotan.relu(cotan.matmul(x, g.param("second", wide))), g.param("third", wide.T.copy()))

    plan = trainer_of(cotan.Func("network", build)).prepare(short)
    assert plan.hoisted_bytes < 1.5 * 2 * wide.nbytes
