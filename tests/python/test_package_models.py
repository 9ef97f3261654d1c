"""Graphs, Funcs and Trainers from Python: callbacks, errors, threads, forks and exit."""

import gc
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import cotan
import numpy as np
import onnx
import pytest

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((40, 3), np.float32)
W = RANDOM.standard_normal((3, 2), np.float32)
DATA = {"x": X, "labels": (X[:, 0] > X[:, 1]).astype(np.int64)}


def linear():
    return cotan.Func("linear", lambda g: {"y": g.input("x", ["batch", 3]) @ g.param("w", [3, 2])}).with_param("w", W)


def cubes(graph):
    graph.set_outputs([cotan.sum(graph.input("x", [3]) ** 3)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("transform", "feeds", "expected"),
    [
        ("grad_with_loss", {"d_output": 2}, 6 * X[0] ** 2),
        ("jacobian", {}, 3 * X[0] ** 2),
        ("jvp", {"tangent.x": X[1]}, 3 * X[0] ** 2 @ X[1]),
        ("hvp", {"tangent.x": X[1]}, 6 * X[0] * X[1]),
    ],
)
def test_graphs_and_funcs_have_the_same_transforms(transform, feeds, expected):
    graph = cotan.Graph()
    cubes(graph)
    derived = cotan.decompose_backward_ops_except(getattr(cotan, transform)(graph, graph.find("x")))
    func = getattr(cotan.Func("cubes", cubes), transform.replace("grad_with_loss", "grad"))("x")
    for run in cotan.Session("cpu").compile(derived).run, func.run:
        assert_close(run({"x": X[0], **feeds})[-1], expected)


def test_vmap_composes_with_grad():
    func = cotan.Func("cubes", cubes).grad("x")
    assert_close(func.vmap("x").run({"x": X})[0], 3 * X**2)
    assert_close(cotan.Session().compile(cotan.vmap(func.graph(), ["x"], 40)).run({"x": X})[0], 3 * X**2)


def test_builders_nest_and_use_values_and_rules_of_their_own():
    inner = linear()

    def outer(g):
        rows = int(cotan.known_value(g.input("rows", [], "i64")))
        (y,) = inner.call(g, {"x": g.input("a", ["n", 3])[:rows]})
        return cotan.custom_gradient(cotan.round(y), [y], lambda operands, result, dy: [dy * 2])

    y, gradient = cotan.Func("outer", outer).value_and_grad("w").run({"a": X, "rows": 5})
    assert_close(y, np.round(X[:5] @ W))
    assert_close(gradient, 2 * X[:5].T @ np.ones((5, 2)))


def test_a_graph_can_be_read_updated_and_planned():
    graph = cotan.Graph("counter")
    count = graph.param("count", np.zeros(2, np.float32), trainable=False, note="state")
    with cotan.NameScope(graph, "next"):
        after = count + graph.input("by", [2], fill=1)
    graph.update(count, after)
    graph.add_output("after", after)
    assert (list(graph.inputs()), list(graph.outputs()), graph.find("nothing")) == (["by"], ["after"], None)
    assert graph.params()["count"][2:] == (False, [], "state")
    assert {name: value.name for name, value in graph.updates().items()} == {"count": "next"}
    last = graph.nodes()[-1]
    assert (last.kind, last.name, [value.name for value in last.operands]) == (
        cotan.OpKind.Add,
        "next",
        ["count", "by"],
    )
    assert {count: 1, graph.find("count"): 2}[count] == 1
    assert cotan.supports("cpu", cotan.OpKind.MatMul) and cotan.first_unsupported_op("cpu", graph) is None

    compiled = cotan.Session(cotan.Device.Cpu, threads=1).compile(graph)
    compiled.run()
    assert compiled.run({"by": [2, 3]})[0].tolist() == compiled.param(count).tolist() == [3, 4]
    assert compiled.output_types() == [((2,), cotan.DType.F32)]
    assert any("next" in step.nodes for step in compiled.profile().steps)


def test_objects_have_a_useful_repr():
    func = linear()
    graph = func.graph(axes={"batch": 5})
    session = cotan.Session("cpu", policy="mixed-bf16", threads=1)
    shown = [func, graph, graph.find("x"), session, session.compile(graph), session.device, cotan.Tensor([1, 2])]
    assert list(map(repr, shown)) == [
        "<Func 'linear' (x: f32[batch,3])>",
        "<Graph 'linear' (x: f32[5,3]) -> (y: f32[5,2]), 1 params, 3 nodes>",
        "<Value input 'x' f32[5,3]>",
        "Session('cpu', policy='mixed-bf16', threads=1)",
        "<CompiledGraph on cpu -> (y: f32[5,2])>",
        "Device('cpu')",
        "<Tensor i64[2] {1, 2}>",
    ]
    assert repr(pickle.loads(pickle.dumps(session))) == repr(session)
    assert func.inputs() == [("x", ("batch", 3), cotan.DType.F32, False)]


def test_errors_have_a_kind_and_survive_pickling():
    with pytest.raises(cotan.Error) as caught:
        cotan.load_onnx(b"\xff not a model")
    assert pickle.loads(pickle.dumps(caught.value)).kind == cotan.ErrorKind.BadFile
    with pytest.raises(cotan.Error, match="cdua"):
        linear().run_on("cdua", {"x": X})
    with pytest.raises(cotan.Error, match='no input "z"'):  # the builder itself fails first, for want of a batch size
        linear().run({"z": X})


def test_an_error_shows_a_nul_in_a_name_and_goes_on():
    with pytest.raises(cotan.Error, match=r'no input "x\\x00y"; .*"x"'):
        linear().run({"x\0y": X})


def test_an_image_with_its_channels_last_is_named_as_that():
    image = cotan.Func("image", lambda g: g.input("x", [None, 3, 4, 5]) * 2)
    with pytest.raises(cotan.Error, match="with its channels last; move them to axis 1"):
        image.run({"x": np.zeros((2, 4, 5, 3), np.float32)})
    with pytest.raises(cotan.Error, match=r"but was given \[2,5,4,3\]$"):
        image.run({"x": np.zeros((2, 5, 4, 3), np.float32)})


def test_a_builders_exception_comes_back_as_it_was_raised():
    mistake = KeyError("mine")

    def builder(g):
        if g.input("x", ["batch", 3]).shape[0] < 2:
            raise mistake
        return g.find("x")

    func = cotan.Func("picky", builder).grad("x")
    with pytest.raises(KeyError) as caught:
        func.run({"x": X[:1]})
    assert caught.value is mistake and caught.traceback[-1].name == "builder"
    assert func.inputs()[0].name == "x" and func.run({"x": X})[0].shape == X.shape


def test_what_a_builder_kept_is_safe_to_touch():
    kept = []
    func = cotan.Func("leaky", lambda g: kept.extend([g, g.input("x", [3])]) or kept[1])
    func.run({"x": X[0]})
    with pytest.raises(cotan.Error):
        kept[0].nodes()
    with pytest.raises(cotan.Error, match="outlived"):
        kept[1] + 1


def test_a_builder_lives_as_long_as_what_may_call_it_and_no_longer():
    class Model:
        def __init__(self):
            self.func = cotan.Func("model", self.build)  # a cycle

        def build(self, g):
            return g.input("x", ["batch", 3]) @ g.param("w", W)

    model = Model()
    alive = weakref.ref(model)
    derived = cotan.Trainer(model.func.with_param("w", W), cotan.mse_loss("y"), cotan.SGD()).model().grad("w")
    del model
    gc.collect()
    assert derived.run({"x": X})[0].shape == W.shape
    del derived
    gc.collect()
    assert alive() is None


def test_threads_share_a_func_while_the_cache_is_cleared():
    func = linear()

    def work(rows):
        if rows % 7 == 0:
            cotan.clear_cache()
        assert_close(func.with_param("w", W * rows).run_on("cpu", {"x": X[:rows]})[0], X[:rows] @ W * rows)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, list(range(40)) * 3))


def test_other_threads_run_during_a_call():
    graph = cotan.Graph()
    graph.set_outputs([graph.input("x", [200, 200]) @ graph.find("x")])
    feeds = {"x": cotan.Tensor.zeros([200, 200])}
    session = cotan.Session("reference")
    compiled = session.compile(graph)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a call which releases the GIL lets the other thread in
    try:
        for call in lambda: compiled.run(feeds), lambda: session.compile(graph):
            go, seen = threading.Event(), []
            other = threading.Thread(target=lambda go=go, seen=seen: go.wait() and seen.append(True))
            other.start()
            go.set()
            assert any(call() and seen for _ in range(100_000))
            other.join()
    finally:
        sys.setswitchinterval(interval)


SQUARE = cotan.Func("square", lambda g: g.input("x", ["n", "n"]) @ g.find("x"))


def square_ones(size):
    return SQUARE.run_on(cotan.Session("cpu", threads=2), {"x": np.ones((size, size), np.float32)})[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_and_compiles():
    square_ones(300)  # starts the thread pool
    with multiprocessing.get_context("fork").Pool(1) as pool:
        results = pool.map_async(square_ones, [300, 400]).get(timeout=60)
    assert [np.unique(result).tolist() for result in results] == [[300], [400]]


@pytest.mark.parametrize("call", ["func.run_on('cpu', {'x': Endless()})", "cotan.Graph().full([], Endless())"])
def test_exit_is_quiet_while_a_daemon_thread_is_in_python_code_that_cotan_called(call):
    script = f"""
import sys, threading, time, cotan
func = cotan.Func("f", lambda g: g.input("x", [None]) * 2)
started = threading.Event()
class Endless:
    def __index__(self, *arguments, **options):
        while True:
            started.set()
    __array__ = __index__
class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
sys.modules["slow"] = SlowToGo()
threading.Thread(target=lambda: {call}, daemon=True).start()
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_exit_is_quiet_while_a_daemon_thread_runs():
    script = """
import threading, numpy, cotan
func = cotan.Func("f", lambda g: g.input("x", [None]) * 2)
started = threading.Event()
def spin():
    for size in range(10**9):
        func.run_on("cpu", {"x": numpy.ones(size % 500, "f4")})
        started.set()
threading.Thread(target=spin, daemon=True).start()
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "AdamW", "Lion", "Muon"])
def test_a_trainer_learns_and_its_model_saves(optimizer, tmp_path):
    schedule = cotan.Schedule(warmup_steps=2, decay="cosine")
    loss = cotan.cross_entropy_loss("labels")
    trainer = cotan.Trainer(linear(), loss, getattr(cotan, optimizer)(0.3), device="cpu", schedule=schedule)
    epochs = []
    assert trainer.fit(DATA, epochs=20, batch=16, on_epoch=lambda at: epochs.append((at.step, trainer.evaluate(DATA))))
    assert (trainer.steps, epochs[0][0]) == (60, 3) and epochs[-1][1].accuracy > 0.9
    cotan.save_onnx(trainer.model(), tmp_path / "tuned.onnx")
    assert_close(cotan.load_onnx(tmp_path / "tuned.onnx").run({"x": X})[0], X @ trainer.weights()["w"].numpy())


def test_a_loss_and_an_optimizer_can_be_written_in_python():
    def squares(g, outputs):
        return (outputs[0] - g.input("y", ["batch", 2])) ** 2

    def terms(g, outputs):
        return cotan.LossTerms(cotan.sum(squares(g, outputs)), g.full([], 2 * outputs[0].shape[0]))

    def momentum(step):
        return step.param - step.lr * step.keep("velocity", 0.5 * step.state("velocity") + step.gradient)

    def losses(loss, optimizer):
        trainer = cotan.Trainer(linear(), loss, optimizer)
        return [trainer.step({"x": X, "y": X[:, :2]}).loss() for _ in range(4)]

    expected = losses(cotan.mse_loss("y"), cotan.SGD(0.1, momentum=0.5))
    assert expected[-1] < expected[0]
    assert_close(losses(cotan.Loss("squares", squares), cotan.Optimizer("momentum", 0.1, momentum)), expected)
    assert_close(losses(cotan.Loss("squares", terms=terms), cotan.SGD(0.1, momentum=0.5)), expected)


@pytest.mark.parametrize("cause", ["signal", "exception", "event"])
def test_a_stopped_fit_resumes_from_its_checkpoint(cause, tmp_path):
    def trainer():
        return cotan.Trainer(linear(), cotan.cross_entropy_loss("labels"), cotan.Adam(0.1), device="cpu")

    stop = threading.Event()
    actions = {"signal": lambda: signal.raise_signal(signal.SIGINT), "exception": lambda: 1 / 0, "event": stop.set}
    first, second, unbroken = trainer(), trainer(), trainer()
    options = {"epochs": 2, "batch": 8, "checkpoint": tmp_path}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        outcome = first.fit(DATA, **options, stop=stop, on_step=lambda at: at.step == 3 and actions[cause]())
    except (KeyboardInterrupt, ZeroDivisionError) as error:
        outcome = type(error)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert outcome is {"signal": KeyboardInterrupt, "exception": ZeroDivisionError, "event": False}[cause]
    assert first.steps == 3

    steps = []
    second.fit(DATA, **options, on_step=lambda at: steps.append(at.step))
    unbroken.fit(DATA, epochs=2, batch=8)
    assert steps == list(range(4, 11)) and second.weights()["w"].tolist() == unbroken.weights()["w"].tolist()
    first.load_checkpoint(second.save_checkpoint())
    assert first.steps == 10


def test_the_onnx_backend():
    backend = cotan.onnx_backend
    model = onnx.load_from_string(cotan.to_onnx(linear()))
    assert backend.supports_device("CPU") and not backend.supports_device("TPU") and backend.is_compatible(model)
    prepared = backend.prepare(model, threads=1)
    for outputs in prepared.run(X), prepared.run({"x": X}), backend.run_model(model, [X]):
        assert_close(outputs["y"], X @ W)
    with pytest.raises(cotan.Error, match="given 2 arrays"):
        prepared.run([X, X])
    assert_close(
        backend.run_node(onnx.helper.make_node("Clip", ["x", "", "high"], ["y"]), [X, np.float32(0)])[0], X.clip(max=0)
    )


def test_statistics_stay_untrained_through_a_saved_file():
    model = cotan.Func("norm", lambda g: cotan.batch_norm_layer(g.input("x", [2, 3]), "norm"))
    params = cotan.load_onnx(cotan.to_onnx(model)).graph().params()
    untrained = {name: param.note for name, param in params.items() if not param.trainable}
    assert untrained == dict.fromkeys(["norm.running_mean", "norm.running_var"], "batch-norm statistic")
