"""Arrays and files going into the Python package and out of it."""

import gc
import io
import pickle
import weakref

import cotan
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

DTYPES = {
    "f32": np.float32, "f16": np.float16, "f64": np.float64, "bf16": ml_dtypes.bfloat16, "bool": np.bool_,
    "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64,
    "u8": np.uint8, "u16": np.uint16, "u32": np.uint32, "u64": np.uint64,
}  # fmt: skip
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
DOUBLE = cotan.Func("double", lambda g: g.input("x", [None, None]) * 2)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize("name", DTYPES)
def test_every_type_goes_in_and_out_without_a_copy(name):
    array = GRID.astype(DTYPES[name])
    tensor = cotan.Tensor(array)
    assert (tensor.shape, tensor.dtype) == ((3, 4), cotan.Tensor.zeros([], name).dtype)
    assert tensor.dtype == cotan.Tensor.zeros([], array.dtype).dtype == cotan.Tensor.zeros([], DTYPES[name]).dtype
    assert tensor.dtype.name.lower() == name
    back = np.asarray(tensor)
    assert back.dtype == array.dtype and np.shares_memory(back, array)
    assert pickle.loads(pickle.dumps(tensor)).tolist() == array.astype(np.float64).tolist()


@pytest.mark.parametrize(
    "array",
    [
        GRID.T,
        GRID[::-1, ::2],
        np.broadcast_to(GRID[:1], (5, 4)),
        read_only(GRID),
        GRID.astype(">f4"),
        np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1).reshape(3, 4),
        GRID[:0],
        GRID.tolist(),
        jnp.asarray(GRID),
    ],
    ids=["transposed", "stepped", "broadcast", "read-only", "big-endian", "misaligned", "empty", "list", "jax"],
)
def test_any_layout_can_be_fed(array):
    (doubled,) = DOUBLE.run_on("cpu", {"x": array})
    np.testing.assert_array_equal(doubled.numpy(), np.asarray(array, np.float32) * 2, strict=True)


def test_python_numbers_take_the_declared_type_and_shape():
    func = cotan.Func("f", lambda g: [g.input("x", ["n", 2], "f64"), g.input("k", [], "u8")])
    x, k = func.run({"x": [0.1, 2, 3, 4], "k": 7})
    assert (x.tolist(), k.dtype, k.item()) == ([[0.1, 2], [3, 4]], cotan.DType.U8, 7)
    assert cotan.Tensor([0.1]).dtype == cotan.DType.F32
    assert cotan.Tensor([0.1], "f64").item() == cotan.Tensor(np.float64(0.1)).item() == 0.1


def test_results_are_shared_through_dlpack():
    (result,) = DOUBLE.run_on("cpu", {"x": GRID})
    assert np.shares_memory(np.from_dlpack(result), np.asarray(result))
    assert not np.shares_memory(np.from_dlpack(result, copy=True), np.asarray(result))
    assert not np.shares_memory(np.array(result), np.asarray(result))
    np.testing.assert_array_equal(jnp.from_dlpack(result), GRID * 2)


@pytest.mark.parametrize("view", [np.asarray, read_only])
def test_shared_memory_lives_as_long_as_its_last_user(view):
    array = GRID.copy()
    alive = weakref.ref(array)
    back = np.asarray(cotan.Tensor(view(array)).rows(1, 3))
    del array
    gc.collect()
    assert alive() is not None and back.tolist() == GRID[1:].tolist()
    del back
    assert alive() is None


def test_read_only_memory_is_shared_and_stays_read_only():
    tensor = cotan.Tensor(read_only(GRID))
    assert not tensor.is_writable
    for back in np.asarray(tensor), np.from_dlpack(tensor):
        assert np.shares_memory(back, GRID) and not back.flags.writeable
    with pytest.raises(BufferError):
        tensor.__dlpack__(copy=False)  # this version of DLPack has no way to say so


@pytest.mark.parametrize("view", [np.asarray, read_only, lambda array: cotan.Tensor(read_only(array))])
def test_parameters_and_constants_are_copies(view):
    array = GRID.copy()
    graph = cotan.Graph()
    graph.set_outputs([graph.param(name, [3, 4]) for name in "ab"] + [graph.param("c", view(array))])
    graph.add_output("constant", graph.constant(view(array)))
    graph.bind("a", view(array))
    compiled = cotan.Session("cpu").compile(graph)
    compiled.set_param("b", view(array))
    func = cotan.Func("f", lambda g: g.param("w", [3, 4])).with_param("w", view(array))
    array[:] = -1
    assert [result.tolist() for result in compiled.run() + func.run()] == [GRID.tolist()] * 5


def test_outputs_go_into_the_callers_arrays_or_are_refused():
    out = np.zeros_like(GRID)
    DOUBLE.run_on("cpu", {"x": GRID}, out=[out])
    np.testing.assert_array_equal(out, GRID * 2)
    with pytest.raises(TypeError, match="dense"):
        DOUBLE.run_on("cpu", {"x": GRID}, out=[np.zeros((4, 3), np.float32).T])
    with pytest.raises(cotan.Error, match="read-only"):
        DOUBLE.run_on("cpu", {"x": GRID}, out=[read_only(out)])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (GRID.astype(np.complex64), "not floats"),
        (np.array(["text"]), "not floats"),
        (None, '"x": .*not floats'),
        (np.zeros([1] * 9, np.float32), "rank|axes"),
        (GRID.astype(np.float64), r'"x" must be f32\[3,4\], but was given f64'),
    ],
)
def test_an_unusable_array_is_an_error(array, message):
    with pytest.raises(cotan.Error, match=message):
        DOUBLE.run({"x": array})


def test_tensor_files_agree_with_their_own_libraries(tmp_path):
    arrays = {"a": GRID.T, "b": np.arange(3)}
    cotan.save_tensors(arrays, tmp_path / "t.safetensors", metadata={"by": "test"})
    cotan.save_tensors(arrays, str(tmp_path / "t.npz"))
    cotan.save_npy(GRID, tmp_path / "t.npy")
    for loaded in (
        safetensors.numpy.load_file(tmp_path / "t.safetensors"),
        safetensors.numpy.load(cotan.to_safetensors(arrays)),
        np.load(io.BytesIO(cotan.to_npz(arrays))),
        cotan.load_tensors(tmp_path / "t.npz", map_files=True).tensors,
        cotan.load_tensors(bytearray(cotan.to_npz(arrays))).tensors,
    ):
        assert {name: loaded[name].tolist() for name in loaded} == {"a": GRID.T.tolist(), "b": [0, 1, 2]}
    assert cotan.load_tensors(tmp_path / "t.safetensors").metadata == {"by": "test"}
    assert cotan.load_npy(tmp_path / "t.npy").tolist() == cotan.load_npy(cotan.to_npy(GRID)).tolist() == GRID.tolist()


def test_a_name_that_is_not_utf8_is_escaped_and_kept():
    file = cotan.to_npz({"a?": GRID}).replace(b"a?.npy", b"a\xff.npy")
    tensors = cotan.load_tensors(file).tensors
    assert list(tensors) == ["a\udcff"] == list(cotan.load_tensors(cotan.to_npz(tensors)).tensors)
    assert cotan.to_npz(tensors).count(b"a\xff.npy") == 2  # before the entry, and in the directory
    assert tensors["a\udcff"].tolist() == GRID.tolist()
