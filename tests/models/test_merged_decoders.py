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


def sources(name, folder):
    if name == "whisper":
        return [{"input_features": np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)}]
    tokenizer = cotan.load_tokenizer(folder / "tokenizer.json")
    texts = [np.array([tokenizer.encode(text)], np.int64) for text in TEXTS]
    return [{"input_ids": tokens, "attention_mask": np.ones_like(tokens)} for tokens in texts]


@pytest.mark.parametrize("name", optimum_models.MODELS)
def test_the_logits_match_and_the_steps_share_a_program(name):
    files, cache_sizes = optimum_models.files(name), []
    sessions = [onnxruntime.InferenceSession(path) for path in files]
    encoder, decoder = (optimum_models.in_cotan(path, cotan.Session("cpu")) for path in files)

    def watched(feeds):
        cache_sizes.append(cotan.cache_bytes())
        return decoder(feeds)

    for source in sources(name, files[0].parent):
        call = (sessions[1].get_inputs(), source, optimum_models.PROMPTS[name], 24)
        expected = optimum_models.decode(list(map(optimum_models.in_onnx_runtime, sessions)), *call)
        got = optimum_models.decode([encoder, watched], *call)
        np.testing.assert_allclose(got, expected, 0, 1e-4 * np.abs(expected).max())
        assert len(set(cache_sizes[-22:])) == 1
