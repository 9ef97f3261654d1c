"""A checkpoint of format 1, as written before there were several workers, keeps opening."""

from pathlib import Path

import cotan
import numpy as np
import pytest
import safetensors.numpy

# Written by `fit(DATA, epochs=1, batch=4, checkpoint=...)` of `make_trainer()`. Never write it again.
CHECKPOINT = Path(__file__).with_name("checkpoint_format_1.safetensors")
LOSSES = [0.6227818, 0.8459797, 0.5875807]  # of the second epoch, from the same build


def ramp(*shape):
    return ((np.arange(np.prod(shape)) * 7 % 11 - 5) / 8).astype(np.float32).reshape(shape)


DATA = {"x": ramp(10, 3), "y": np.arange(10) % 2}


def make_trainer(**options):
    def build(g):
        hidden = cotan.tanh(g.input("x", ["batch", 3]) @ g.param("w1", ramp(3, 4)))
        return hidden @ g.param("w2", ramp(4, 2))

    model = cotan.Func("small", build)
    return cotan.Trainer(model, cotan.cross_entropy_loss("y"), cotan.AdamW(0.05), seed=3, **options)


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"devices": ["cpu", "cpu"]}])
def test_a_run_goes_on_as_it_did(options, tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes(CHECKPOINT.read_bytes())
    losses = []
    trainer = make_trainer(**options)
    trainer.fit(DATA, epochs=2, batch=4, checkpoint=tmp_path, on_step=lambda step: losses.append(step.result.loss()))
    assert trainer.steps == 6
    assert losses == pytest.approx(LOSSES, abs=1e-5)


def test_it_is_saved_again_with_the_same_contents():
    trainer = make_trainer(device="cpu")
    trainer.load_checkpoint(CHECKPOINT)
    np.testing.assert_equal(safetensors.numpy.load(trainer.save_checkpoint()), safetensors.numpy.load_file(CHECKPOINT))
