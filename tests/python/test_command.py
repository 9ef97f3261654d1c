"""The verbs devices, inspect, run, grad, check and bench, as a user meets them."""

import io
import json
import os
import pickle
import pty
import re
import resource
import subprocess
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, 3), dtype=np.float32)
W = RANDOM.standard_normal((3, 4), dtype=np.float32)
B = RANDOM.standard_normal(4, dtype=np.float32)
Y = np.tanh(X @ W + B)


def write_model(path, text, **weights):
    """Names each node after its output."""
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + text)
    for node in model.graph.node:
        node.name = f"/{node.output[0]}"
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = "layer (float[batch, 3] x) => (float[batch, 4] y) { h = MatMul(x, w) z = Add(h, b) y = Tanh(z) }"
    write_model("model.onnx", layer, w=W, b=B)
    write_model("lookup.onnx", "lookup (int32[n] ids) => (float[n, 4] y) { y = Gather(w, ids) }", w=W)
    write_model("image.onnx", "image (float[1, 3, 4, 4] x) => (float[1, 3, 4, 4] y) { y = Relu(x) }")
    np.save("x.npy", X)
    np.savez("in.npz", x=X)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_every_verb_has_help_with_an_example(cotan):
    verbs = re.findall(r"^  (\w+)", cotan("--help").stdout.partition("Verbs:")[2], re.MULTILINE)
    assert {"devices", "inspect", "run", "grad", "check", "bench"} <= set(verbs)
    for verb in verbs:
        assert f"Example:\n  cotan {verb}" in cotan(verb, "--help").stdout


def test_devices_says_why_one_is_unavailable(cotan):
    devices = {entry["device"]: entry for entry in json.loads(cotan("devices", "--json").stdout)["devices"]}
    assert devices["cpu"]["available"] and devices["reference"]["available"]
    assert all(entry["detail"] in cotan("devices").stdout != "" for entry in devices.values())


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "x=x.npy", "x.npy", "x=é f64=.npy"])
def test_run_reads_each_form_of_input(cotan, source):
    safetensors.numpy.save_file({"x": X}, "in.safetensors", metadata={"format": "np"})
    np.save("é f64=.npy", X.astype(np.float64))
    cotan("run", "--input", source, "model.onnx", "--output", "out.npz", env=os.environ | {"LC_ALL": "C"})
    assert np.load("out.npz")["y"].dtype == np.float32
    assert_close(np.load("out.npz")["y"], Y)


def test_a_later_input_replaces_an_earlier_one(cotan):
    np.save("one.npy", X[:1])
    cotan("run", "model.onnx", "--input", "in.npz", "--input", "x=one.npy", "--output", "out.safetensors")
    assert_close(safetensors.numpy.load_file("out.safetensors")["y"], Y[:1])


def test_run_converts_integers_that_fit(cotan):
    np.save("ids.npy", np.array([2, -1, 0], np.int64))
    cotan("run", "lookup.onnx", "--input", "ids.npy", "--output", "out.npz")
    assert_close(np.load("out.npz")["y"], W[[2, -1, 0]])


def test_f64_precision_keeps_f64_inputs_whole(cotan):
    x = RANDOM.standard_normal((2, 3))
    np.save("x.npy", x)
    cotan("run", "model.onnx", "--input", "x.npy", "--precision", "f64", "--output", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], np.tanh(x @ W + B), rtol=1e-12)


def test_run_summarises_without_an_output_file(cotan):
    assert cotan("run", "model.onnx", "--input", "in.npz").stdout.startswith(f"y  f32[5,4]  {Y[0, 0]:.6g}"[:-2])
    (y,) = json.loads(cotan("run", "model.onnx", "--input", "in.npz", "--json").stdout)["outputs"]
    assert (y["name"], y["shape"], y["not_finite"]) == ("y", [5, 4], 0)
    assert_close([y["min"], y["mean"], y["max"]], [Y.min(), Y.mean(), Y.max()])


@pytest.mark.parametrize("cotangent", [None, RANDOM.standard_normal(Y.shape)])
def test_grad_weighs_by_the_cotangent_or_says_that_it_summed(cotan, cotangent):
    np.savez("in.npz", x=X, **({} if cotangent is None else {"d_output": cotangent}))
    done = cotan("grad", "model.onnx", "--input", "in.npz", "--wrt", "x,w", "--wrt", "b", "--output", "out.npz")
    assert ("summed" in done.stderr) == (cotangent is None)
    dz = (1 - Y**2) * (1 if cotangent is None else cotangent)
    for name, expected in {"y": Y, "grad.x": dz @ W.T, "grad.w": X.T @ dz, "grad.b": dz.sum(0)}.items():
        assert_close(np.load("out.npz")[name], expected)


def test_the_jacobian_has_the_outputs_axes_first(cotan):
    cotan("grad", "model.onnx", "--input", "in.npz", "--wrt", "b", "--jacobian", "--output", "out.npz")
    assert_close(np.load("out.npz")["grad.b"], (1 - Y**2)[:, :, None] * np.eye(4))


def test_inspect_shows_the_model_and_its_plan(cotan):
    shown = json.loads(cotan("inspect", "model.onnx", "--shape", "batch=7", "--device", "cpu", "--json").stdout)
    assert shown["inputs"][0]["shape"] == ["batch", 3] and shown["outputs"][0]["shape"] == [7, 4]
    assert (shown["parameter_count"], shown["trainable_count"], shown["flops"]) == (16, 16, 2 * 7 * 3 * 4)
    assert {"/h", "/y"} <= {node for step in shown["plan"]["steps"] for node in step["nodes"]}
    done = cotan("inspect", "model.onnx", "--device", "cpu")
    assert "f32[batch,3]" in done.stdout and "Plan on cpu" in done.stdout and "batch = 1" in done.stderr
    assert cotan("inspect", "model.onnx", "--dot").stdout.startswith("digraph")


def test_inspect_tells_weights_from_statistics(cotan):
    text = "norm (float[2, 4] x) => (float[2, 4] y) { y = BatchNormalization(x, gamma, beta, mean, variance) }"
    write_model("norm.onnx", text, gamma=B, beta=B + 1, mean=B + 2, variance=B * B)
    parameters = {
        entry["name"]: entry for entry in json.loads(cotan("inspect", "norm.onnx", "--json").stdout)["parameters"]
    }
    assert {name for name, entry in parameters.items() if entry["trainable"]} == {"gamma", "beta"}
    (line,) = (line for line in cotan("inspect", "norm.onnx").stdout.splitlines() if line.startswith("  mean "))
    assert "frozen" in line and parameters["mean"]["note"] in line and parameters["mean"]["note"]


def test_names_cannot_drive_the_terminal_or_break_json(cotan):
    name = 'y"\x1b[2J\u009b\\\né'
    model = onnx.load("model.onnx")
    model.graph.output[0].name = model.graph.node[-1].output[0] = name
    onnx.save(model, "model.onnx")
    assert 'y"\\x1b[2J\\u009b\\\\x0aé' in cotan("inspect", "model.onnx").stdout
    assert json.loads(cotan("inspect", "model.onnx", "--json").stdout)["outputs"][0]["name"] == name


def test_a_name_that_is_not_utf8_is_escaped_and_spoils_no_file(cotan, tmp_path):
    write_model("odd.onnx", "odd (float[batch, 3] x) => (float[batch, 3] aQb) { aQb = Neg(x) }")
    (tmp_path / "odd.onnx").write_bytes((tmp_path / "odd.onnx").read_bytes().replace(b"aQb", b"a\x9bb"))
    assert "a\\x9bb" in cotan("inspect", "odd.onnx").stdout
    words = ["run", "odd.onnx", "--input", "x.npy", "--output"]
    assert "UTF-8" in cotan(*words, "out.safetensors", status=1).stderr
    cotan(*words, "out.npz")
    assert_close(*np.load("out.npz").values(), -X)


def test_a_profile_cannot_replace_the_model(cotan):
    assert "must end in .json" in cotan("bench", "model.onnx", "--profile", "model.onnx", status=2).stderr
    cotan("inspect", "model.onnx")


def test_a_weight_given_as_an_input_is_named_for_what_it_is(cotan):
    np.savez("both.npz", x=X, w=W)
    assert '"w" is a parameter' in cotan("run", "model.onnx", "--input", "both.npz", status=1).stderr


def test_check_passes_a_sound_device(cotan):
    verdicts = json.loads(cotan("check", "model.onnx", "--grad", "--shape", "x=9x3", "--json").stdout)["devices"]
    (cpu,) = (verdict for verdict in verdicts if verdict["device"] == "cpu")
    assert cpu["status"] == "ok" and cpu["error"] < 1e-5


def test_check_allows_for_a_kink_that_rounding_decides(cotan):
    # Each row sums to zero but for rounding, which f32 and reference's f64 sums do differently.
    x = RANDOM.standard_normal((200, 64), dtype=np.float32)
    np.save("x.npy", x - x.mean(1, keepdims=True))
    text = "kink (float[200, 64] x) => (float[200, 2] y) { h = MatMul(x, w) r = Relu(h) y = Add(r, b) }"
    write_model("kink.onnx", text, w=np.ones((64, 2), np.float32), b=B[:2])
    words = ["check", "kink.onnx", "--input", "x.npy", "--grad", "--device", "cpu"]
    assert "which rounding explains" in cotan(*words).stdout
    assert "diverges" in cotan(*words, "--tolerance", 0.001, status=1).stdout


def test_check_allows_for_a_kink_that_16_bits_decide(cotan):
    # The product is 1 + 2^-20, which reference rounds to 1 and the CPU does not.
    np.save("x.npy", np.tile(np.float16([1, 2**-10]), (4, 1)))
    text = "kink (float16[4, 2] x) => (float16[4, 2] y) { h = MatMul(x, w) s = Add(h, b) y = Relu(s) }"
    write_model("kink.onnx", text, w=np.float16([[1, 2], [2**-10, 0]]), b=np.float16([-1, -1]))
    words = ["check", "kink.onnx", "--input", "x.npy", "--grad", "--device", "cpu"]
    assert "which rounding explains" in cotan(*words).stdout
    assert "diverges" in cotan(*words, "--tolerance", 0.05, status=1).stdout


def test_check_names_the_first_node_that_diverges(cotan):
    chain = "a = Tanh(x) b = MatMul(a, w) c = Abs(b) d = MatMul(c, huge) e = Neg(d) f = MatMul(e, w) y = Abs(f)"
    huge = np.full((3, 3), 6e4, np.float32)  # fits in f16, but its products do not
    write_model("chain.onnx", f"chain (float[5, 3] x) => (float[5, 3] y) {{ {chain} }}", w=W[:, :3] * 9, huge=huge)
    done = cotan("check", "chain.onnx", "--device", "cpu", "--precision", "mixed", "--json", status=1)
    (cpu,) = json.loads(done.stdout)["devices"]
    assert (cpu["status"], cpu["node"], cpu["op"]) == ("diverges", "/d", "matmul")
    assert 'node "/d"' in done.stderr


@pytest.mark.parametrize("mode", [[], ["--train"]])
def test_bench_reports_times_and_writes_a_trace(cotan, mode):
    flags = ["--device", "cpu", "--threads", 1, "--seconds", 0.01, "--shape", "x=8x3", "--profile", "trace.json"]
    report = json.loads(cotan("bench", "model.onnx", *mode, *flags, "--json").stdout)
    assert (report["device"], report["threads"]) == ("cpu", 1)
    assert 0 < report["min_ms"] <= report["median_ms"] and report["compile_ms"] > 0 and report["peak_bytes"] > 2**20
    with open("trace.json") as trace:
        events = json.load(trace)["traceEvents"]
    assert any("/h" in event["args"]["nodes"] and event["dur"] > 0 and event["ph"] == "X" for event in events)
    profile = report["profile"]
    assert len(profile["steps"]) == len(events) and any(step["flops"] > 0 for step in profile["steps"])
    assert profile["bound_ms"] == pytest.approx(sum(step["bound_ms"] for step in profile["steps"]))
    assert all(cliff["ms"] > cliff["bound_ms"] for cliff in profile["cliffs"]) and report["peaks"]["launch_ms"] > 0
    shown = cotan("bench", "model.onnx", *mode, *flags).stdout
    assert "median" in shown and "their bounds add up to" in shown


def test_bench_trains_a_fixed_batch_model_at_another_batch(cotan):
    write_model("one.onnx", "one (float[1, 3] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=W)
    assert "median" in cotan("bench", "one.onnx", "--train", "--shape", "x=8x3", "--seconds", 0.01).stdout


def test_progress_is_a_bar_only_on_a_terminal(command, cotan):
    write_model("big.onnx", "big (float[99, 99] x) => (float[99, 99] y) { y = MatMul(x, x) }")
    words = ["bench", "big.onnx", "--seconds", "0.3"]
    reader, writer = pty.openpty()
    subprocess.run(
        [command, *words], stdout=subprocess.DEVNULL, stderr=writer, env=os.environ | {"TERM": "xterm"}, check=True
    )
    os.close(writer)
    assert "█" in os.read(reader, 1000).decode(errors="replace")
    os.close(reader)
    assert "\r" not in cotan(*words).stderr


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("", ["give one of the verbs"]),
        ("rnu model.onnx", ["rnu", "cotan --help"]),
        ("run", ["MODEL", "cotan run --help"]),
        ("run model.onnx --inptu in.npz", ["--inptu"]),
        ("run model.onnx --device tpu", ["tpu"]),
        ("run model.onnx --device cpu,reference", ["one device"]),
        ("run model.onnx --precision f8", ["f8", "mixed-bf16"]),
        ("run model.onnx --threads -2", ["--threads", "-2"]),
        ("run model.onnx --threads 9999", ["threads", "9999"]),
        ("run model.onnx --threads many", ["--threads", "many"]),
        ("run model.onnx --input in.npz --output out.txt", [".npz or .safetensors"]),
        ("grad model.onnx --input in.npz", ["--wrt"]),
        ("bench model.onnx --shape x=2,3", ["NAME=1x128"]),
        ("inspect model.onnx --dot --json", ["--dot"]),
    ],
)
def test_wrong_usage_exits_with_2(cotan, words, parts):
    (message,) = cotan(*words.split(), status=2).stderr.splitlines()
    assert all(part in message for part in parts), message


@pytest.fixture
def bad_files(tmp_path):
    write_model("unknown.onnx", "unknown (float[3] x) => (float[3] y) { y = Frobnicate(x) }")
    write_model("clash.onnx", "clash (float[5, 3] x) => (float[5, 3] y) { y = MatMul(x, w) }", w=W.T.copy())
    write_model("nan.onnx", "root (float[9] x) => (float y) { r = Sqrt(x) y = ReduceSum<keepdims = 0>(r) }")
    np.save("wide.npy", np.zeros((5, 4), np.float32))
    np.save("pixels.npy", np.zeros((1, 3, 4, 4), np.uint8))
    np.save("nhwc.npy", np.zeros((1, 4, 4, 3), np.float32))
    np.save("floats.npy", np.zeros(2, np.float32))
    np.save("far.npy", np.array([0, 3]))
    np.save("vast.npy", np.array([2**40]))
    np.save("1e99.npy", np.full((1, 3), 1e99))
    np.save("objects.npy", np.array([[1], [2, 3]], object))
    for whole in "model.onnx", "in.npz", "x.npy":
        (tmp_path / f"cut-{whole}").write_bytes((tmp_path / whole).read_bytes()[:-30])
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("run unknown.onnx --input in.npz", ["unknown.onnx", "Frobnicate"]),
        ("run clash.onnx --input in.npz", ["/y", "[5,3]", "[4,3]"]),
        ("run model.onnx --input wide.npy", ['"x"', "[5,4]"]),
        ("run model.onnx", ['"x"']),
        ("run lookup.onnx --input idz=far.npy", ['"idz"', '"ids"']),
        ("run lookup.onnx --input far.npy", ["/y", "3"]),
        ("run lookup.onnx --input vast.npy", ['"ids"', "1099511627776", "i32"]),
        ("run lookup.onnx --input floats.npy", ['"ids"', "f32"]),
        ("run model.onnx --input 1e99.npy", ['"x"', "1e+99"]),
        ("run image.onnx --input pixels.npy", ['"x"', "normalise"]),
        ("run image.onnx --input nhwc.npy", ['"x"', "channels last"]),
        ("run absent.onnx", ["absent.onnx", "No such file"]),
        ("run cut-model.onnx", ["cut-model.onnx", "truncated"]),
        ("run lfs", ["lfs", "Git LFS"]),
        ("run model.pt", ["model.pt", "PyTorch"]),
        ("run model.onnx --input cut-in.npz", ["cut-in.npz", "truncated"]),
        ("run model.onnx --input cut-x.npy", ["cut-x.npy", "truncated"]),
        ("run model.onnx --input lfs", ["lfs", "Git LFS"]),
        ("run model.onnx --input model.pt", ["model.pt", "PyTorch"]),
        ("run model.onnx --input objects.npy", ["objects.npy", "Python objects"]),
        ("run model.onnx --input in.npz --output absent/out.npz", ["absent/out.npz", "No such file"]),
        ("run model.onnx --input in.npz --shape batch=2", ["batch=2", "5"]),
        ("run model.onnx --input in.npz --device cuda:99", ["cuda"]),
        ("grad model.onnx --input in.npz --wrt ww", ['"ww"', '"w"']),
        ("grad model.onnx --input in.npz --input d_output=x.npy --wrt w", ['"d_output"', "[5,4]"]),
        ("grad lookup.onnx --input far.npy --wrt ids", ['"ids"']),
        ("check nan.onnx", ['"y"', "all NaN", "--input"]),
        ("bench model.onnx --shape y=2x3", ["y=2x3", "x [batch,3]"]),
    ],
)
def test_bad_input_is_one_message_and_exits_with_1(cotan, bad_files, words, parts):
    done = cotan(*words.split(), status=1)
    (message,) = done.stderr.splitlines()
    assert done.stdout == "" and all(part in message for part in parts), message


def test_a_full_disk_leaves_the_old_output(cotan, tmp_path):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    words = ["run", "model.onnx", "--input", "in.npz", "--output", "out.npz"]
    cotan(*words)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = cotan(*words, status=1, preexec_fn=fill_disk)
    assert "out.npz: cannot write" in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


TYPES = ["f2", "f4", "f8", "b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_layout_that_numpy_writes_is_read(cotan, compression, version):
    values = np.arange(24).reshape(2, 3, 4) % 5 * 25
    arrays = {"scalar": np.array(1.5, "f4"), "empty": np.zeros((0, 2), "f4")}
    for code in TYPES:
        arrays |= {code: values.astype(code), f"{code}_é": np.asfortranarray(values.astype(f">{code}"))}
    native = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in arrays.items()}

    def described(prefix):
        element_type = onnx.helper.np_dtype_to_tensor_dtype
        return [
            onnx.helper.make_tensor_value_info(prefix + name, element_type(a.dtype), a.shape)
            for name, a in native.items()
        ]

    nodes = [onnx.helper.make_node("Identity", [name], [f"/{name}"]) for name in arrays]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "copy", described(""), described("/"))), "copy.onnx")
    with zipfile.ZipFile("in.npz", "w", compression) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=version > 1) as entry:
                np.lib.format.write_array(entry, array, (version, 0))
    for output, load in ("out.npz", np.load), ("out.safetensors", safetensors.numpy.load_file):
        cotan("run", "copy.onnx", "--input", "in.npz", "--output", output)
        found = load(output)
        for name, array in native.items():
            np.testing.assert_array_equal(found[f"/{name}"], array, strict=True)


def test_an_archive_with_a_zip64_directory_is_read(cotan, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)  # as if every size and offset were past 4 GiB
    np.savez("in.npz", d_output=np.ones_like(Y), x=X)
    cotan("grad", "model.onnx", "--input", "in.npz", "--wrt", "x", "--output", "out.npz")
    assert_close(np.load("out.npz")["y"], Y)


def test_an_input_may_come_through_a_pipe(command):
    contents = io.BytesIO()
    np.save(contents, np.tile(X, (9999, 1)))
    words = [command, "run", "model.onnx", "--input", "x=/dev/stdin", "--output", "out.npz"]
    subprocess.run(words, input=contents.getvalue(), check=True)
    assert_close(np.load("out.npz")["y"][-5:], Y)
