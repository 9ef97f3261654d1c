"""Silero's voice detector, from its makers' package, against ONNX Runtime, and an exported LSTM against PyTorch."""

import cotan
import numpy as np
import onnxruntime
import pytest
import staged_models
import torch
import zoo


def silero(name):
    path = staged_models.silero_file(name)
    return cotan.load_onnx(path), onnxruntime.InferenceSession(path)


@pytest.mark.parametrize("frames", [1, 313, 40000])  # the last is 21 minutes
def test_silero_matches_on_a_whole_recording(frames):
    model, session = silero("silero_vad_16k_sequence.onnx")
    feeds = staged_models.inputs("silero", frames)
    expected = session.run(None, feeds)
    assert frames == 1 or (expected[0].min() < 0.1 and expected[0].max() > 0.9)
    for found, wanted in zip(model.run_on("cpu", feeds), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rate"), [("silero_vad.onnx", 16000), ("silero_vad.onnx", 8000), ("silero_vad_16k_op15.onnx", 16000)]
)
def test_silero_matches_chunk_by_chunk(name, rate):
    model, session = silero(name)
    ours = theirs = np.zeros((2, 1, 128), np.float32)
    for frame in staged_models.recording(100)[:, None, :: staged_models.RATE // rate]:
        feeds = {"input": frame.copy(), "sr": np.array(rate)}
        found, ours = model.run_on("cpu", feeds | {"state": ours})
        expected, theirs = session.run(None, feeds | {"state": theirs})
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_exported_lstm_has_pytorchs_outputs_and_gradients():
    model, network, feeds = cotan.load_onnx(zoo.onnx_file("lstm")), zoo.module("lstm"), zoo.inputs("lstm", 3, 21)
    features = torch.tensor(feeds["features"], requires_grad=True)
    logits = network(features)
    logits.sum().backward()
    np.testing.assert_allclose(model.run_on("cpu", feeds)[0], logits.detach(), atol=1e-5)
    np.testing.assert_allclose(model.grad("features").run_on("cpu", feeds)[0], features.grad, atol=1e-5)
