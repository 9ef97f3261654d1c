"""A Trainer takes its batches from PyTorch's DataLoader."""

import cotan
import numpy as np
import pytest
import torch

X = np.random.default_rng(0).standard_normal((37, 5))  # in f64, which is converted
ROWS = [{"x": x, "y": int(x[:3].argmax())} for x in X]


def make_trainer():
    model = cotan.Func("linear", lambda g: g.input("x", ["batch", 5]) @ g.param("w", np.zeros((5, 3), "f")))
    schedule = cotan.Schedule(decay="linear")  # which needs the loader's length
    return cotan.Trainer(model, cotan.cross_entropy_loss("y"), cotan.SGD(0.5), schedule=schedule, device="cpu")


@pytest.mark.parametrize("workers", [0, 2])
def test_fit_takes_the_steps_of_a_loop_over_the_loader(workers):
    def make_loader():
        order = torch.Generator().manual_seed(1)
        return torch.utils.data.DataLoader(ROWS, batch_size=8, shuffle=True, generator=order, num_workers=workers)

    fitted, loader = make_trainer(), make_loader()
    assert fitted.fit(make_loader(), epochs=2)
    looped = make_trainer()
    looped.fit([*loader, *loader])
    assert fitted.steps == 10
    np.testing.assert_array_equal(fitted.weights()["w"], looped.weights()["w"])
    assert fitted.evaluate(loader).accuracy > 0.8
