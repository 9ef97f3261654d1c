"""Fourier transforms agree with NumPy at any length, keep their derivatives whole, and go to ONNX and back."""

import cotan
import numpy as np
import pytest
from onnx_models import normal
from saved_models import assert_saved_alike, load

KINDS = ["fft", "ifft", "rfft", "irfft"]
RANDOM = np.random.default_rng(0)


def func_of(build, x, shape=None):
    return cotan.Func("model", lambda g: build(g.input("x", shape or x.shape, x.dtype)))


def run(build, x, device="cpu"):
    return np.asarray(func_of(build, x).run_on(device, {"x": x})[0])


def pairs(z):
    return np.stack([z.real, z.imag], -1)


def operand(kind, shape, dtype=np.float64):
    return RANDOM.standard_normal(shape if kind == "rfft" else (*shape, 2)).astype(dtype)


def by_numpy(kind, x, *arguments):
    x = x.astype(np.float64)
    y = getattr(np.fft, kind)(x if kind == "rfft" else x[..., 0] + 1j * x[..., 1], *arguments)
    return y if kind == "irfft" else pairs(y)


def assert_within_roundings(got, expected, roundings=6):
    assert got.shape == expected.shape
    assert np.linalg.norm(got - expected) <= roundings * np.finfo(got.dtype).eps * np.linalg.norm(expected)


def check_lengths(kind, lengths, dtype, device, rows):
    for n in lengths:
        x = operand(kind, (rows, n // 2 + 1 if kind == "irfft" else n), dtype)
        assert_within_roundings(run(lambda x, n=n: getattr(cotan, kind)(x, n), x, device), by_numpy(kind, x, n))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_is_within_a_few_roundings_at_any_length(kind, dtype):
    check_lengths(kind, [*range(1, 34), 89, 97, 101, 128, 202, 400, 512, 89 * 97], dtype, "cpu", rows=11)
    check_lengths(kind, [1000, 4096, 44100, 3**9, 2**17, 100_003], dtype, "cpu", rows=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_so_is_the_decomposition(kind, dtype):
    check_lengths(kind, [1, 2, 3, 20, 64, 65, 67, 134, 400, 1009], dtype, "reference", rows=2)


def test_the_decomposition_takes_n_log_n_operations():
    for n in 2**16, 65_537, 2 * 32_771:
        graph = func_of(cotan.fft, x := np.zeros((n, 2), np.float32)).graph({"x": x})
        assert (
            0
            < sum(step.flops for step in cotan.Session("reference").compile(graph).plan().steps)
            < 1000 * n * np.log2(n)
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("arguments", [(None, 0), (4, -2, "ortho"), (13, 1, "forward"), (None, -1, None)])
def test_n_axis_and_norm_are_numpys(kind, arguments):
    x = operand(kind, (5, 6, 7))
    assert_within_roundings(run(lambda x: getattr(cotan, kind)(x, *arguments), x), by_numpy(kind, x, *arguments))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("n", [1, 8, 9, 1024, 1025, 214])
def test_the_ends_of_a_real_spectrum_have_no_imaginary_part(device, n):
    ends = [0, n // 2] if n % 2 == 0 else [0]
    bins = run(cotan.rfft, x := operand("rfft", (2, n)), device)
    assert not bins[:, ends, 1].any()
    bins = bins.copy()
    bins[:, ends, 1] = np.nan
    assert_within_roundings(run(lambda bins: cotan.irfft(bins, n), bins, device), x)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_no_rows_give_no_rows(device):
    assert run(cotan.rfft, np.zeros((0, 202)), device).shape == (0, 102, 2)


def test_a_mixed_policy_leaves_a_transform_in_f32():
    x = operand("rfft", (3, 400), np.float32)
    for device in "cpu", "reference":
        assert_within_roundings(run(cotan.rfft, x, cotan.Session(device, policy="mixed")), by_numpy("rfft", x))


@pytest.mark.parametrize(
    ("length", "step"),
    [(1, 1), (20, 5), (64, 64), (40, 90), (100, 33), (99, 1), (150, 7), (290, 1), (301, 4), (9, 2**50)],
)
def test_stft_transforms_frames_and_its_gradient_adds_them_up(length, step):
    x, window = RANDOM.standard_normal((2, 301, 3)), RANDOM.standard_normal(length)
    places = np.arange(0, 301 - length + 1, step)[:, None] + np.arange(length)
    func = func_of(lambda x: cotan.stft(x, length, step, window, axis=1), x)
    expected = pairs(np.fft.rfft(x[:, places] * window[:, None], axis=2))
    cotangent = RANDOM.standard_normal(expected.shape)
    got, gradient = map(np.asarray, func.value_and_grad("x").run_on("cpu", {"x": x, "d_output": cotangent}))
    assert_within_roundings(got, expected)

    frames = np.fft.ifft(cotangent[..., 0] + 1j * cotangent[..., 1], length, 2, "forward").real * window[:, None]
    added = np.zeros_like(x)
    np.add.at(added, (slice(None), places), frames)
    assert_within_roundings(gradient, added)


def test_a_transform_stays_whole_in_every_derivative():
    x = operand("rfft", (2, 1000))
    graph = func_of(lambda x: cotan.sum(cotan.sin(cotan.rfft(x))), x).graph({"x": x})
    for derived, count in (cotan.jvp(graph, ["x"]), 2), (cotan.hvp(graph, ["x"]), 4):
        kernels = [step.kernel for step in cotan.Session("cpu").compile(derived).plan().steps]
        assert sum(kernel.startswith("fourier") for kernel in kernels) == count


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (cotan.fft, r"fft: needs complex numbers.* \[3,8\].*rfft"),
        (lambda x: cotan.ifft(x[0, :2]), "needs complex numbers"),
        (lambda x: cotan.fft(x[:, :2], axis=1), r"axis 1 is out of range for \[3,2\].*not counted"),
        (lambda x: cotan.irfft(x[:1, :2]), "too short for a signal, unless n is given"),
        (lambda x: cotan.rfft(x, 0), "the length is 0"),
        (lambda x: cotan.rfft(x, 2**62), "must be from 1 to"),
        (lambda x: cotan.rfft(cotan.cast(x, "i32")), "needs floats"),
        (lambda x: cotan.stft(x, 9, 1), "frames, of 9, are longer than axis 1"),
        (lambda x: cotan.stft(x, 4, 0), "must be positive"),
        (lambda x: cotan.stft(x, 4, 2, x[0]), r"the window must be f32\[4\]"),
    ],
)
def test_a_mistake_is_named(build, message):
    with pytest.raises(cotan.Error, match=message):
        run(build, normal(3, 8))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("n", [2**39, 2**39 - 7])
def test_a_length_beyond_memory_is_refused_at_once(device, n):
    with pytest.raises(cotan.Error) as error:
        run(lambda x: cotan.rfft(x, n), normal(8), device)
    assert error.value.kind == cotan.ErrorKind.OutOfMemory


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "dfts"), [(128, 1), (400, 0), (67, 3)])
def test_a_file_has_dft_only_for_powers_of_two(kind, n, dfts):
    trials = [{"x": operand(kind, (rows, 50), np.float32)} for rows in (1, 3)]
    func = func_of(lambda x: getattr(cotan, kind)(x, n), x := trials[0]["x"], ["batch", *x.shape[1:]])
    model = assert_saved_alike(func, *trials)
    assert sum(node.op_type == "DFT" for node in model.graph.node) == dfts
    assert_within_roundings(np.asarray(load(model).run_on("cpu", {"x": x})[0]), by_numpy(kind, x, n))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: cotan.irfft(cotan.sin(cotan.rfft(x, norm="ortho")), x.shape[-1]),
        lambda x: cotan.ifft(cotan.stack([x, cotan.sin(x)], -1), norm="forward"),
        lambda x: cotan.stft(x, 20, 5),
        lambda x: cotan.stft(x, 48, 32),
        lambda x: cotan.stft(x, 70, 3),
        lambda x: cotan.stft(x, 260, 32),
    ],
)
def test_a_signals_length_may_be_dynamic_in_a_file(build):
    trials = [{"x": normal(rows, samples)} for rows, samples in [(1, 300), (2, 512), (3, 351)]]
    func = func_of(build, trials[0]["x"], ["batch", "samples"])
    assert_saved_alike(func, *trials)
    assert_saved_alike(func.value_and_grad("x"), *trials)
