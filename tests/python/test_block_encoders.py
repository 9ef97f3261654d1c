"""Block formats decode as PyPI's `gguf` decodes them, bit for bit, and encode at least as well."""

import cotan
import gguf
import numpy as np
import pytest

FORMATS = list(cotan.BlockFormat.__members__)
# The root of the mean squared error that llama.cpp's quantizers leave on `normal(256, 256)`.
LLAMA_CPP = {"Q2_K": 0.2966, "Q3_K": 0.1499, "Q4_K": 0.0710, "Q5_K": 0.0359, "Q6_K": 0.0176}
LLAMA_CPP |= {"IQ4_NL": 0.0756, "IQ4_XS": 0.0762}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def round_trip(weights, name):
    return gguf.dequantize(np.asarray(cotan.quantize(weights, name)), gguf.GGMLQuantizationType[name])


def error(decoded, weights):
    return np.sqrt(np.mean((decoded.astype(np.float64) - weights) ** 2))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("device", [None, "reference", "cpu"])
def test_random_bytes_decode_to_the_same_bits(name, device):
    kind = gguf.GGMLQuantizationType[name]
    stored = np.random.default_rng(1).integers(0, 256, (2, 24, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored, kind)
    if device:
        model = cotan.Func("decode", lambda g: cotan.dequantize(g.input("bytes", stored.shape, "u8"), name))
        got = np.asarray(model.run_on(device, {"bytes": stored})[0])
    else:
        got = np.asarray(cotan.dequantize(stored, name))
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(got[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in LLAMA_CPP])
@pytest.mark.parametrize(
    "weights",
    [normal(16, 256), normal(16, 256) ** 3, normal(16, 256) * 1e-5, normal(16, 256) * 1e4, normal(16, 256) + 5],
    ids=["normal", "outliers", "tiny", "huge", "shifted"],
)
def test_the_error_is_less_than_that_of_gguf(name, weights):
    kind = gguf.GGMLQuantizationType[name]
    assert error(round_trip(weights, name), weights) < error(
        gguf.dequantize(gguf.quantize(weights, kind), kind), weights
    )


@pytest.mark.parametrize("name", LLAMA_CPP)
@pytest.mark.parametrize("scale", [0.02, 1, 1e4])
def test_the_error_is_no_more_than_that_of_llama_cpp(name, scale):
    weights = normal(256, 256) * np.float32(scale)
    assert error(round_trip(weights, name), weights) / scale < LLAMA_CPP[name]


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_and_constants_are_close(name):
    weights = np.repeat(np.float32([[0], [1e-42], [3], [-3]]), 256, axis=1)
    decoded = round_trip(weights, name)
    assert not decoded[0].any()
    np.testing.assert_allclose(decoded, weights, rtol=0.01, atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_any_float_type_and_any_rank_are_taken(dtype):
    weights = normal(3, 2, 64).astype(np.float16)
    expected = np.asarray(cotan.quantize(weights.astype(np.float32).ravel(), "q4_0"))
    np.testing.assert_array_equal(cotan.quantize(weights.astype(dtype), "q4_0"), expected.reshape(3, 2, 36))
    assert cotan.quantize(np.zeros((0, 32), dtype), "q8_0").shape == (0, 34)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "finite"), (-np.inf, "finite"), (1e10, "too large for f16"), (-3e38, "too large")]
)
def test_weights_that_cannot_be_stored_are_refused(name, value, message):
    weights = normal(160, 256)
    weights[-1, 7] = value
    with pytest.raises(cotan.Error, match=message):
        cotan.quantize(weights[-1:] if name != "Q8_0" else weights, name)


def test_rows_must_be_whole_blocks_of_floats():
    with pytest.raises(cotan.Error, match=r"q4_k needs rows of whole blocks of 256 weights.*\[8,32\]"):
        cotan.quantize(normal(8, 32), "q4_k")
    with pytest.raises(cotan.Error, match="i32"):
        cotan.quantize(np.zeros(32, np.int32), "q4_0")
