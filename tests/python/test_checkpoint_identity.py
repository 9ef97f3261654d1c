"""A checkpoint resumes on its own model however that is run, and on no other."""

import json

import cotan
import numpy as np
import pytest
import safetensors.numpy
from onnx_models import make_model, normal

BODY = """c = Conv<pads = [1, 1], strides = [1]>(x, w) n = LayerNormalization<epsilon = 1e-5>(c, g) r = Relu(n)
          d = Dropout(r) y = GlobalAveragePool(d)"""
STORED = {"w": normal(3, 2, 3), "g": 20 * normal(1, 1, 1), "low": np.float32(0), "high": np.float32(6)}
BATCH = {"x": normal(4, 2, 6), "t": normal(4, 3, 1)}


def trainer_of(body, **options):
    model = make_model(body, "float[n, 2, 6] x", stored=STORED)
    return cotan.Trainer(cotan.load_onnx(model.SerializeToString()), cotan.mse_loss("t"), cotan.SGD(), **options)


@pytest.fixture(scope="module")
def checkpoint():
    trainer = trainer_of(BODY, device="cpu")
    trainer.step(BATCH)
    return trainer.save_checkpoint()


def from_another_cotan(checkpoint):
    metadata = json.loads(checkpoint[8 : 8 + int.from_bytes(checkpoint[:8], "little")])["__metadata__"]
    metadata["graph"] = json.dumps(json.loads(metadata["graph"]) | {"library": "other", "hash": "other"})
    return safetensors.numpy.save(safetensors.numpy.load(checkpoint), metadata)


VISIBLE = [
    ("Relu(n)", "Clip(n, low, high)"),
    ("strides = [1]", "strides = [2]"),
    ("GlobalAveragePool", "GlobalMaxPool"),
    ("1e-5", "1e-6"),
]


@pytest.mark.parametrize("change", [*VISIBLE, ("1e-5", "1.001e-5"), ("Dropout", "Identity")], ids=str)
def test_another_graph_is_refused(checkpoint, change):
    with pytest.raises(cotan.Error, match="the model differs"):
        trainer_of(BODY.replace(*change)).load_checkpoint(checkpoint)


@pytest.mark.parametrize("change", VISIBLE, ids=str)
def test_another_cotan_tells_it_by_what_it_computes(checkpoint, change):
    with pytest.raises(cotan.Error, match="the model differs"):
        trainer_of(BODY.replace(*change)).load_checkpoint(from_another_cotan(checkpoint))


@pytest.mark.parametrize("convert", [bytes, from_another_cotan])
def test_the_same_graph_resumes_on_another_device_and_batch_and_under_other_names(checkpoint, convert):
    renamed = BODY.replace("c = Conv", '["first"] k = Conv').replace("(c, g)", "(k, g)")
    trainer = trainer_of(renamed, device="reference")
    trainer.step({name: value[:3] for name, value in BATCH.items()})
    trainer.load_checkpoint(convert(checkpoint))
    assert trainer.steps == 1
    assert safetensors.numpy.load(checkpoint)["w"].tolist() == np.asarray(trainer.weights()["w"]).tolist()
