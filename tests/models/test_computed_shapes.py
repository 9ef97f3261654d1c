"""Real models whose shapes depend on their data, against ONNX Runtime, each at several lengths."""

import cotan
import numpy as np
import onnxruntime
import pytest
import staged_models


def results(name, lengths):
    """For each length, cotan's outputs and ONNX Runtime's."""
    path = staged_models.onnx_file(name)
    model, session = cotan.load_onnx(path), onnxruntime.InferenceSession(path)
    for length in lengths:
        feeds = staged_models.inputs(name, length)
        yield [np.asarray(output) for output in model.run_on("cpu", feeds)], session.run(None, feeds)


def test_a_detector_finds_the_same_boxes():
    for (boxes, labels, scores), expected in results("detector", [320, 301]):
        assert len(boxes) > 10
        np.testing.assert_allclose(boxes, expected[0], atol=0.02)
        np.testing.assert_array_equal(labels, expected[1])
        np.testing.assert_allclose(scores, expected[2], atol=1e-4)


def test_piper_gives_the_same_samples_without_noise():
    for (found,), (expected,) in results("piper", [17, 40]):
        assert found.shape == expected.shape
        assert np.abs(found - expected).max() < 1e-3 * np.abs(expected).max()


def band_levels(waveform):
    """The power of each of 16 bands in each frame of 1,024 samples, in decibels."""
    frames = np.lib.stride_tricks.sliding_window_view(waveform[0], 1024)[::512] * np.hanning(1024)
    power = (np.abs(np.fft.rfft(frames)[:, :512]) ** 2).reshape(-1, 16, 32).sum(2)
    return 10 * np.log10(power + 1e-6 * power.max())


@pytest.mark.parametrize("name", ["kokoro", "kokoro-int8"])
def test_kokoro_gives_the_same_durations_loudness_and_spectrum(name):
    """It takes the phase of rounding noise, so not even ONNX Runtime's own optimisations keep its samples."""
    for (found,), (expected,) in results(name, [12, 25]):
        assert found.shape == expected.shape
        assert found.std() == pytest.approx(expected.std(), rel=0.1)
        assert np.abs(band_levels(found) - band_levels(expected)).mean() < 2
