"""Silero's voice detector, from its makers' package, against ONNX Runtime, and an exported LSTM against PyTorch."""

from importlib.resources import files

import cotan
import numpy as np
import onnxruntime
import pytest
import torch
import zoo

RATE, FRAME, CONTEXT = 16000, 512, 64


def silero(name):
    path = str(files("silero_vad") / "data" / name)
    return cotan.load_onnx(path), onnxruntime.InferenceSession(path)


def recording(frames):
    """Frames of a second of vowels and a second of faint noise in turn, each with the end of the one before."""
    time = np.arange(4 * RATE) / RATE
    pitch = 120 + 25 * np.sin(2 * np.pi * 1.3 * time)
    phase, sweep = 2 * np.pi * np.cumsum(pitch) / RATE, np.sin(2 * np.pi * 2.5 * time)
    formants = 550 + 200 * sweep, 1500 - 500 * sweep, 2500
    voice = sum(np.sin(k * phase) / (1 + ((k * pitch - at) / 90) ** 2) for k in range(1, 30) for at in formants)
    speech = 0.1 * voice * np.sin(2 * np.pi * 2 * time) ** 2 * (time % 2 < 1)
    samples = np.resize(speech.astype(np.float32), CONTEXT + frames * FRAME)
    samples += 1e-3 * np.random.default_rng(0).standard_normal(len(samples), np.float32)
    return np.lib.stride_tricks.sliding_window_view(samples, CONTEXT + FRAME)[::FRAME].copy()


@pytest.mark.parametrize("frames", [1, 313, 40000])  # the last is 21 minutes
def test_silero_matches_on_a_whole_recording(frames):
    model, session = silero("silero_vad_16k_sequence.onnx")
    feeds = {"input": recording(frames)} | {name: np.zeros((1, 1, 128), np.float32) for name in "hc"}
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
    for frame in recording(100)[:, None, :: RATE // rate]:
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
