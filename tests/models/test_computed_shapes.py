"""Real models whose shapes depend on their data, against ONNX Runtime."""

import cotan
import numpy as np
import onnx
import onnxruntime
import pytest
import staged_models


def session_for(model):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its 8-bit products saturate on AVX2
    return onnxruntime.InferenceSession(model, options)


def results(name, calls):
    """For each call, cotan's outputs and ONNX Runtime's."""
    path = staged_models.onnx_file(name)
    model, session = cotan.load_onnx(path), session_for(path)
    for feeds in calls:
        yield [np.asarray(output) for output in model.run_on("cpu", feeds)], session.run(None, feeds)


def test_a_detector_finds_the_same_boxes():
    for (boxes, labels, scores), expected in results(
        "detector", [staged_models.inputs("detector", n) for n in (320, 301)]
    ):
        assert len(boxes) > 10
        np.testing.assert_allclose(boxes, expected[0], atol=0.02)
        np.testing.assert_array_equal(labels, expected[1])
        np.testing.assert_allclose(scores, expected[2], atol=1e-4)


def test_piper_gives_the_same_samples_without_noise():
    for (found,), (expected,) in results("piper", [staged_models.inputs("piper", n) for n in (17, 40)]):
        assert found.shape == expected.shape
        assert np.abs(found - expected).max() < 1e-3 * np.abs(expected).max()


def band_levels(waveform):
    """The power of each of 16 bands in each frame of 1,024 samples, in decibels. Silence has a fixed level."""
    frames = np.lib.stride_tricks.sliding_window_view(waveform[0], 1024)[::512] * np.hanning(1024)
    power = (np.abs(np.fft.rfft(frames)[:, :512]) ** 2).reshape(-1, 16, 32).sum(2)
    return 10 * np.log10(power + 0.1)


def loudness(waveform):
    """The mean level of the frames, in decibels. The whole's power is mostly a few clicks, which rounding decides."""
    return 20 * np.log10(waveform.reshape(-1, 600).std(1)).mean()


HELLO = staged_models.inputs("kokoro", 2) | {"input_ids": np.int64([[0, 50, 83, 54, 156, 57, 135, 4, 0]])}
BABBLE = staged_models.inputs("kokoro", 4)


@pytest.mark.parametrize("name", ["kokoro", "kokoro-int8"])
def test_kokoro_gives_the_same_durations_and_a_like_sound(name):
    """It takes the phase of rounding noise, so samples cannot be compared. Nor can the loudness of `BABBLE`: ONNX
    Runtime 1.32's own moves by 2.9 dB without its optimisations, and by 4.3 to 4.8 dB if `style` moves by an ulp."""
    for (found,), (expected,) in results(name, [HELLO | {"speed": np.float32([speed])} for speed in (1.3, 1)]):
        assert found.shape == expected.shape
        assert abs(loudness(found) - loudness(expected)) < 1
        assert np.abs(band_levels(found) - band_levels(expected)).mean() < 2


def test_kokoro_gives_the_same_samples_from_the_same_phases():
    phases = onnx.helper.make_tensor_value_info(
        "/decoder/decoder/generator/Where_1_output_0", onnx.TensorProto.FLOAT, None
    )
    model = onnx.load(staged_models.onnx_file("kokoro"))
    model.graph.output.append(phases)
    session = session_for(model.SerializeToString())
    model.graph.input.append(model.graph.output.pop())
    model.graph.node.remove(next(node for node in model.graph.node if phases.name in node.output))
    given_phases = cotan.load_onnx(model.SerializeToString())
    for feeds in HELLO, BABBLE:
        expected, their_phases = session.run(None, feeds)
        (found,) = given_phases.run_on("cpu", feeds | {phases.name: their_phases})
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
