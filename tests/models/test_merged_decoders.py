"""T5 and Whisper decode through Optimum's merged exports as they do in ONNX Runtime."""

import cotan
import numpy as np
import onnxruntime
import optimum_models
import pytest

TEXTS = [
    "translate English to German: The house is wonderful.",
    "summarize: " + "The keeper lit the lamp at dusk. " * 9,
]


def calls(name, folder):
    if name == "t5":
        tokenizer = cotan.load_tokenizer(folder / "tokenizer.json")
        for text in TEXTS:
            tokens = np.array([tokenizer.encode(text)], np.int64)
            yield {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}, [0]
    else:
        features = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
        yield {"input_features": features}, [50258, 50259, 50359, 50363]


def in_onnx_runtime(session):
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def in_cotan(path, sizes):
    func = cotan.load_onnx(path)

    def run(feeds):
        results = func.run_on("cpu", feeds)
        sizes.append(cotan.cache_bytes())
        return dict(zip(func.outputs(), map(np.asarray, results), strict=True))

    return run


@pytest.mark.parametrize("name", optimum_models.MODELS)
def test_the_logits_match_and_the_steps_share_a_program(name):
    files, sizes = optimum_models.files(name), []
    sessions = [onnxruntime.InferenceSession(path) for path in files]
    ours, inputs = [in_cotan(path, sizes) for path in files], sessions[1].get_inputs()
    for source, prompt in calls(name, files[0].parent):
        expected = optimum_models.decode(*map(in_onnx_runtime, sessions), inputs, source, prompt, 24)
        got = optimum_models.decode(*ours, inputs, source, prompt, 24)
        np.testing.assert_allclose(got, expected, 0, 1e-4 * np.abs(expected).max())
        assert len(set(sizes[-20:])) == 1
