"""Weights that ONNX files store in blocks of a few bits, beside ONNX Runtime."""

import cotan
import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_models import assert_close, make_model, normal, run_in_cotan, run_in_onnx_runtime
from saved_models import assert_saved_alike, load, saved

INT4, UINT4 = map(onnx.helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4))


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def nibbles(dtype, *shape):
    return (random_bytes(*shape).astype(np.int32) % 16 - (8 if dtype == INT4 else 0)).astype(dtype)


def blocks_in(length, block):
    return -(-length // block)


def ops_of(model, feeds):
    """The ops that are left once the model is raised, as a gradient is."""
    return str(cotan.load_onnx(model.SerializeToString()).jvp([]).graph(feeds))


def assert_as_in_onnx_runtime(model, feeds, tolerance=1e-4):
    expected = run_in_onnx_runtime(model, feeds)
    for device in ("reference", "cpu"):
        assert_close(run_in_cotan(model, feeds, device), expected, tolerance)
    saved = onnx.load_from_string(cotan.to_onnx(cotan.load_onnx(model.SerializeToString())))
    assert saved.graph.node == model.graph.node
    assert saved.graph.initializer == model.graph.initializer


def n_bits(bits=4, depth=64, block=16, zeros=None, level=1, dtype=np.float32, rows=5, **more):
    blocks = blocks_in(depth, block)
    stored = {"w": random_bytes(rows, blocks, block * bits // 8), "s": (normal(rows * blocks) / 2**bits).astype(dtype)}
    if zeros == "packed":
        stored["z"] = random_bytes(rows * blocks_in(blocks * bits, 8))
    elif zeros == "float":
        stored["z"] = (normal(rows, blocks) + 2 ** (bits - 1)).astype(dtype)
    stored |= more
    inputs = ", ".join(name if name in stored else '""' for name in "wszgb")
    attributes = f"K = {depth}, N = {rows}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    feeds = {"x": normal(2, 3, depth).astype(dtype)}
    return make_model(f"y = com.microsoft.MatMulNBits<{attributes}>(x, {inputs})", feeds, stored=stored), feeds


@pytest.mark.parametrize("depth", [64, 40])
@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")]
)
def test_matmul_n_bits(bits, zeros, depth):
    assert_as_in_onnx_runtime(*n_bits(bits, depth, zeros=zeros, b=normal(5)))


def test_matmul_n_bits_in_f16():
    assert_as_in_onnx_runtime(*n_bits(block=32, zeros="packed", dtype=np.float16), tolerance=4e-3)


@pytest.mark.parametrize(
    ("level", "rows", "bits"), [(0, 1024, 32), (0, 1025, 16), (1, 1025, 32), (2, 5, 16), (3, 5, 16), (4, 5, 8)]
)
def test_the_accuracy_level_says_how_activations_may_be_rounded(level, rows, bits):
    model, feeds = n_bits(level=level, rows=rows)
    assert f"activation_bits={bits}" in str(load(model).graph(feeds))


def test_activations_in_sixteen_bits_stay_near_the_exact_product():
    model, feeds = n_bits(depth=256, block=32, rows=300, level=0)
    got, want = (run(model, feeds)["y"] for run in (run_in_cotan, run_in_onnx_runtime))
    assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_g_idx_names_the_block_of_each_place(is_shuffled):
    blocks = np.arange(64, dtype=np.int32) // 16
    blocks = np.random.default_rng(0).permutation(blocks) if is_shuffled else blocks
    # With packed zero points, ONNX Runtime changes its answer even for a g_idx that names the usual blocks.
    assert_as_in_onnx_runtime(*n_bits(zeros="float", g=blocks))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": np.zeros(64, np.int32)}, "a g_idx that gives blocks unequal sizes"),
        ({"s": normal(19)}, r'"s" must have the elements of \[5,4\]'),
        ({"bits": 3}, "bits 3 is not supported"),
    ],
)
def test_matmul_n_bits_names_what_is_wrong(change, message):
    with pytest.raises(cotan.Error, match=message):
        run_in_cotan(*n_bits(**change))


def bnb4(kind, depth, x, transposes=1):
    stored = {"w": random_bytes(blocks_in(5 * depth, 2)), "s": abs(normal(blocks_in(5 * depth, 32)))}
    attributes = f"K = {depth}, N = 5, block_size = 32, quant_type = {kind}, transB = {transposes}"
    return make_model(f"y = com.microsoft.MatMulBnb4<{attributes}>(x, w, s)", {"x": x}, stored=stored), {"x": x}


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
@pytest.mark.parametrize("depth", [64, 48, 22, 21])
def test_matmul_bnb4(kind, depth):
    assert_as_in_onnx_runtime(*bnb4(kind, depth, normal(2, 3, depth)))
    # ONNX Runtime's CPU kernel does not heed transB, so it only gives the weights.
    weights = run_in_onnx_runtime(*bnb4(kind, depth, np.eye(depth, dtype=np.float32)))["y"].T
    assert_close(run_in_cotan(*bnb4(kind, depth, normal(3, 5), transposes=0)), {"y": normal(3, 5) @ weights})


def gather_model(stored, attributes):
    feeds = {"ids": np.array([[0, 3, -1], [2, 2, 1]])}
    inputs = "w, ids, s, z" if "z" in stored else "w, ids, s"
    body = f"y = com.microsoft.GatherBlockQuantized<block_size = 16, {attributes}>({inputs})"
    return make_model(body, feeds, stored=stored), feeds


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [INT4, UINT4], ids=["int4", "uint4"])
@pytest.mark.parametrize(
    ("shape", "gather_axis", "block_axis"),
    [((6, 64), 0, 1), ((5, 40), 0, 1), ((5, 33), 0, -1), ((20, 6), 0, 0), ((4, 20, 6), 2, 1), ((4, 5, 32), 1, 2)],
)
def test_gather_from_four_bit_integers(shape, gather_axis, block_axis, dtype, has_zeros):
    per_block = list(shape)
    per_block[block_axis] = blocks_in(shape[block_axis], 16)
    stored = {"w": nibbles(dtype, *shape), "s": normal(*per_block)}
    stored |= {"z": nibbles(dtype, *per_block)} if has_zeros else {}
    assert_as_in_onnx_runtime(*gather_model(stored, f"gather_axis = {gather_axis}, quantize_axis = {block_axis}"))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_bytes(bits, has_zeros):
    stored = {"w": random_bytes(6, 48 * bits // 8), "s": normal(6, 3)}
    stored |= {"z": random_bytes(6, blocks_in(3 * bits, 8))} if has_zeros else {}
    assert_as_in_onnx_runtime(*gather_model(stored, f"bits = {bits}"))


def test_four_bit_integers_stay_in_pairs_and_scales_are_not_trained():
    model, feeds = gather_model({"w": nibbles(INT4, 6, 64), "s": normal(6, 4)}, "gather_axis = 0")
    codes, scales = cotan.load_onnx(model.SerializeToString()).graph(feeds).params().values()
    assert np.asarray(codes.tensor).nbytes == 6 * 32
    assert (scales.trainable, scales.note) == (False, "a quantization scale")


@pytest.mark.parametrize("dtype", [INT4, UINT4, np.int8], ids=["int4", "uint4", "int8"])
@pytest.mark.parametrize(
    ("use", "axis", "op"),
    [
        ("MatMul(x, d)", 0, "quantized_matmul "),
        ("MatMul(x, d)", 1, "quantized_matmul_backward "),
        ("Gather(d, ids)", 1, "quantized_gather "),
    ],
)
def test_what_reads_dequantized_blocks_reads_their_codes(use, axis, op, dtype):
    per_block = (3, 34) if axis == 0 else (40, 3)
    stored = {"w": nibbles(dtype, 40, 34), "s": normal(*per_block) / 8, "z": nibbles(dtype, *per_block)}
    feeds = {"x": normal(2, 3, 40), "ids": np.array([[0, -1], [7, 3]])}
    body = f"d = DequantizeLinear<axis = {axis}, block_size = 16>(w, s, z) y = {use}"
    model = make_model(body, feeds, stored=stored)
    steps = stored["w"].astype(np.float32) - stored["z"].astype(np.float32).repeat(16, axis)[:40, :34]
    weights = steps * stored["s"].repeat(16, axis)[:40, :34]
    expected = {"y": weights[feeds["ids"]] if "ids" in use else feeds["x"] @ weights}
    assert_close(run_in_cotan(model, feeds), expected)
    assert op in ops_of(model, feeds)
    assert "decode_weights" not in ops_of(model, feeds)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q2_k", "q3_k", "q4_k", "q6_k", "iq4_nl", "iq4_xs"])
def test_a_model_that_is_built_on_blocks_saves_them_compactly(name):
    blocks = cotan.quantize(normal(200, 256), name)

    def build(g):
        table = g.param("table", blocks)
        return cotan.quantized_matmul(
            cotan.quantized_gather(table, g.input("ids", ["n", "m"], "int64"), name), table, name
        )

    model = saved(cotan.Func("tied", build))
    is_runtimes_own = {"MatMulNBits", "GatherBlockQuantized"} <= {node.op_type for node in model.graph.node}
    assert is_runtimes_own == (name in ("q8_0", "q4_0"))
    assert sum(len(tensor.raw_data) for tensor in model.graph.initializer) < 1.15 * np.asarray(blocks).nbytes
    weights = np.asarray(cotan.dequantize(blocks, name))
    for ids in (np.array([[3]]), np.arange(-7, 8).reshape(3, 5)):
        want = weights[ids] @ weights.T
        # Both runtimes may round the activations of MatMulNBits to 8 bits.
        allowed = (5e-3 if is_runtimes_own else 1e-5) * abs(want).max()
        for run in (run_in_onnx_runtime, run_in_cotan):
            np.testing.assert_allclose(run(model, {"ids": ids})["output0"], want, 0, allowed)


@pytest.mark.parametrize(("bits", "zeros"), [(2, None), (2, "packed"), (4, "packed"), (4, "float"), (8, "packed")])
def test_a_transformed_model_is_saved_on_its_codes(bits, zeros):
    model, feeds = n_bits(bits, 40, zeros=zeros)
    transformed = assert_saved_alike(load(model).value_and_grad(["x"]), feeds)
    assert ("MatMulNBits" in {node.op_type for node in transformed.graph.node}) == ((bits, zeros) != (2, "packed"))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_shifts_of_signed_integers_are_saved(dtype):
    feeds = {"x": np.array([-128, -7, -1, 0, 5, 127], dtype), "by": np.array([[0], [2], [7]], dtype)}

    def build(g):
        x, by = (g.input(name, value.shape, dtype) for name, value in feeds.items())
        return [x >> by, x << by]

    got = run_in_onnx_runtime(saved(cotan.Func("shifts", build)), feeds)
    assert_close(got, {"output0": feeds["x"] >> feeds["by"], "output1": feeds["x"] << feeds["by"]})


def test_the_ops_that_decode_blocks_read_every_f16():
    blocks = np.zeros((1 << 16, 34), np.uint8)
    scales = np.arange(1 << 16, dtype=np.uint16)
    blocks[:, :2], blocks[:, 2] = scales.view(np.uint8).reshape(-1, 2), 1
    decoding = cotan.Func("decoding", lambda g: cotan.dequantize(g.input("blocks", blocks.shape, "uint8"), "q8_0"))
    got = run_in_onnx_runtime(saved(decoding), {"blocks": blocks})["output0"][:, 0]
    np.testing.assert_array_equal(got, scales.view(np.float16).astype(np.float32))


def test_a_checkpoint_from_when_four_bit_integers_took_a_byte_each_resumes():
    stored = {"w": nibbles(INT4, 32, 4), "s": normal(2, 4), "z": nibbles(UINT4, 7, 3), "b": normal(4)}
    body = """d = DequantizeLinear<axis = 0, block_size = 16>(w, s) h = MatMul(x, d) y = Add(h, b)
              e = DequantizeLinear(z, one) other = MatMul(v, e)"""
    batch = {"x": normal(3, 32), "v": normal(3, 7)}
    model = load(make_model(body, batch, "y, other", stored=stored | {"one": np.float32(1)}))
    first, second = (cotan.Trainer(model, cotan.mse_loss("t"), cotan.SGD(), device="cpu") for _ in range(2))
    first.step(batch | {"t": normal(3, 4)})
    checkpoint = first.save_checkpoint()
    assert b"u8[32,2] with" in checkpoint and b"i8[7,3] with" in checkpoint
    second.load_checkpoint(
        checkpoint.replace(b"u8[32,2] with", b"i8[32,4] with").replace(b"i8[7,3] with", b"u8[7,3] with")
    )
    np.testing.assert_array_equal(second.weights()["b"], first.weights()["b"])
