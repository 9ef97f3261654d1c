"""Reading ONNX files: the ordinary variations, external data, and clear errors for all that is wrong."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import Runner, assert_close, make_model, normal

X, W = normal(2, 20), normal(20, 30)


@pytest.fixture
def runner(cotan, tmp_path):
    return Runner(cotan, tmp_path)


def layer(inputs="float[batch, 20] x"):
    return make_model('["first"] h = MatMul(x, w) y = Relu(h)', inputs, stored={"w": W})


def check_layer(runner, model):
    assert_close(runner.run(model, {"x": X}), {"y": np.maximum(X @ W, 0)})


def with_external_data(folder, location, **entries):
    model = layer()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])
def test_typed_data_reads_like_raw_data(runner, dtype):
    values = np.array([-3, 0, 1, 100]).astype(dtype)
    model = make_model("y = Identity(c)", {})
    model.graph.initializer.append(helper.make_tensor("c", helper.np_dtype_to_tensor_dtype(values.dtype), [4], values))
    got = runner.run(model, {})["y"]
    assert (got.dtype, got.tolist()) == (values.dtype, values.tolist())


def test_raw_data_reads_right_at_every_alignment(runner):
    stored = {"c" * length: np.arange(3, dtype="f8") + length for length in range(1, 10)}
    model = make_model(f"y = Concat<axis = 0>({', '.join(stored)})", {}, stored=stored)
    assert runner.run(model, {})["y"].tolist() == np.concatenate(list(stored.values())).tolist()


def test_initializers_may_be_listed_as_inputs(runner):
    check_layer(runner, layer("float[2, 20] x, float[20, 30] w"))


def test_nodes_may_be_unsorted(runner):
    check_layer(runner, make_model("y = Relu(h) h = MatMul(x, w)", {"x": X}, stored={"w": W}))


@pytest.mark.parametrize("shape", [[-1, 20], [None, None], ["?", "?"], None])
def test_axes_may_be_dynamic_without_a_name(runner, shape):
    model = layer()
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    check_layer(runner, model)


def test_external_data_is_read_at_its_offset(runner, tmp_path):
    path = with_external_data(tmp_path / "modèle un", "data/w.bin", offset=3, length=W.nbytes)
    (path.parent / "data").mkdir()
    (path.parent / "data/w.bin").write_bytes(b"abc" + W.tobytes() + b"z")
    check_layer(runner, path)


def test_a_cache_of_symbolic_links_opens(runner, tmp_path):
    blob = with_external_data(tmp_path / "blobs", "model.onnx_data")
    (tmp_path / "blobs/0123").write_bytes(W.tobytes())
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "model.onnx_data").symlink_to("../../blobs/0123")
    check_layer(runner, snapshot / "model.onnx")


@pytest.mark.parametrize("location", ["../outside.bin", "inner/../../outside.bin", "link.bin", "{}/outside.bin"])
def test_external_data_cannot_leave_the_folder(runner, tmp_path, location):
    (tmp_path / "outside.bin").write_bytes(W.tobytes())
    path = with_external_data(tmp_path / "model", location.format(tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    assert "outside the model's folder" in runner.error(path, {"x": X})


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent.bin", {}, 'no file "absent.bin"'),
        ("pointer.bin", {}, "a Git LFS pointer"),
        ("w.bin", {"offset": 4}, "truncated"),
        ("w.bin", {"offset": 2**64 - 1}, "truncated"),
        ("w.bin", {"offset": -1}, "not a size"),
        ("w.bin", {"length": 8}, "takes 2400 bytes"),
    ],
)
def test_faulty_external_data_is_named(runner, tmp_path, location, entries, message):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n".ljust(W.nbytes))
    error = runner.error(with_external_data(tmp_path, location, **entries), {"x": X})
    assert 'tensor "w"' in error
    assert message in error


@pytest.mark.parametrize("dims", [[2**20, 2**20], [2**62, 2**62], [-1, 600], [1] * 9])
def test_sizes_are_checked_before_anything_is_allocated(runner, dims):
    model = layer()
    model.graph.initializer[0].dims[:] = dims
    assert 'model.onnx: tensor "w"' in runner.error(model, {"x": X})


def test_a_truncated_file_is_named(runner, tmp_path):
    whole = make_model("y = MatMul(x, w)", {"x": X}, stored={"w": W}).SerializeToString()
    for length in [0, 1, 2, 5, 30, 100, len(whole) // 2, len(whole) - 1]:
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        assert "cut.onnx: " in runner.error(tmp_path / "cut.onnx", {"x": X})


def test_a_damaged_file_never_crashes(cotan, tmp_path):
    feeds = {"x": normal(1, 2, 4, 4)}
    body = """c = Conv<pads = [1, 1, 1, 1]>(x, w) p = MaxPool<kernel_shape = [2, 2]>(c) s = Shape<end = 1>(p)
              rest = Constant<value_ints = [-1]>() sizes = Concat<axis = 0>(s, rest) y = Reshape(p, sizes)"""
    whole = make_model(body, feeds, stored={"w": normal(1, 2, 1, 1)}).SerializeToString()
    np.savez(tmp_path / "in.npz", **feeds)
    generator = np.random.default_rng(0)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[generator.integers(len(whole))] = generator.choice([0, 1, 2, 3, 7, 127, 128, 255])
        (tmp_path / "model.onnx").write_bytes(damaged)
        arguments = ["run", tmp_path / "model.onnx", "--input", tmp_path / "in.npz", "--device", "cpu"]
        assert cotan(*arguments, status=None, errors="replace").returncode in (0, 1), bytes(damaged)


def test_a_near_miss_is_named_for_what_it_is(runner, tmp_path):
    (tmp_path / "lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "Git LFS" in runner.error(tmp_path / "lfs.onnx")


def test_one_message_lists_every_missing_op(runner):
    body = """["odd"] a = Frobnicate(x) b = local.Twist(a) c = Frobnicate(b)
              y = If(x) <then_branch = t () => (u) { u = Mangle(c) }, else_branch = e () => (c) {}>"""
    error = runner.error(make_model(body, {"x": X}), {"x": X})
    assert all(part in error for part in ['Frobnicate (node "odd")', "local.Twist", "Mangle"])
    assert error.count("Frobnicate") == 1


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ('p = MatMul(x, w) n = ArgMax(p) m = Neg(n) ["fill"] y = ConstantOfShape(m)', ['"fill"']),
        ('["product"] y = MatMul(w, x)', ['"product"', "[20,30]", "[2,20]"]),
        ('["sum"] y = Add(x, nowhere)', ['"sum"', '"nowhere"']),
        ('["sum"] y = Add(x)', ['"sum"', "input 1 is missing"]),
        ('["fit"] y = Expand(x)', ['"fit"', "input 1 is missing"]),
        ('["sum"] y = Add(x, x, x)', ['"sum"', "input 2 of Add"]),
        ("y = Softmax<axes = [0]>(x)", ['the attribute "axes" of Softmax']),
        ('["join"] y = Concat(x, x)', ['"join"', '"axis"']),
        ("a = Relu(y) y = Relu(a)", ["cycle"]),
        ("y = Relu(x) y = Abs(x)", ['two nodes compute "y"']),
        ("z = Relu(x)", ['output "y"']),
    ],
)
def test_a_faulty_node_is_named(runner, body, parts):
    error = runner.error(make_model(body, {"x": X}, stored={"w": W}), {"x": X})
    assert all(part in error for part in ["model.onnx", *parts]), error


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = ReduceMean<axes = [1]>(x)", 18),
        ("y = ReduceMean(x, axes)", 17),
        ("y = Clip<min = 0.0>(x)", 13),
        ("y = Squeeze<axes = [0]>(x)", 13),
        ('y = Resize(x, "", x)', 10),
    ],
)
def test_the_spelling_of_another_opset_is_an_error(runner, body, opset):
    model = make_model(body, {"x": X}, opset=opset, stored={"axes": [1]})
    assert f"the model has opset {opset}" in runner.error(model, {"x": X})


def test_a_newer_opset_is_refused(runner):
    assert "opset 99" in runner.error(make_model("y = Relu(x)", {"x": X}, opset=99), {"x": X})


def test_paths_may_have_spaces_and_accents_in_any_locale(cotan, tmp_path):
    folder = tmp_path / "mod\u00e8les et donn\u00e9es"
    folder.mkdir()
    model = make_model("y = Add(x, w)", {"x": X}, stored={"w": X})
    onnx.save(model, folder / "caf\u00e9 1.onnx", save_as_external_data=True, location="p\u00f6ids 1", size_threshold=0)
    np.save(folder / "\u00e9 x.npy", X)
    for locale in "C", "C.UTF-8", "no_SUCH.locale":
        files = ["--input", folder / "\u00e9 x.npy", "--output", folder / "r\u00e9sultat 1.npz"]
        cotan("run", folder / "caf\u00e9 1.onnx", *files, env={"LC_ALL": locale})
        np.testing.assert_array_equal(np.load(files[-1])["y"], X + X)
