"""hf: names, against a hub of our own on loopback that can be told to misbehave."""

import fcntl
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import numpy as np
import onnx
import pytest

COMMIT = "c0ffee" * 6 + "0123"
TOKEN = "hf_secret"
LARGE = 4096  # from here on a file is listed with its SHA-256


def make_model(scale=1.0):
    text = '<ir_version: 9, opset_import: ["": 18]> m (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(scale * np.eye(64, dtype=np.float32), "w"))
    return model


MODEL = make_model().SerializeToString()


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def entry_of(path, data):
    large = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}} if len(data) >= LARGE else {}
    return {"type": "file", "path": path, "size": len(data), "oid": git_hash(b"pointer" if large else data)} | large


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def send_file(self, data):
        start = int(re.findall(r"\d+", self.headers.get("Range", "0"))[0])
        span = {"Content_Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        self.answer(206 if start else 200, data[start:], **span)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append((unquote(url.path), self.headers.get("Authorization"), self.headers.get("Range")))
        if hub.is_gated and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401)
        if url.path.startswith("/api/models/own/net/revision/"):
            commit = hub.revisions.get(unquote(url.path.rpartition("/")[2]))
            return self.answer(200, json.dumps({"sha": commit}).encode()) if commit else self.answer(404)
        if url.path.startswith("/api/models/own/net/tree/"):  # in pages of two
            entries = [hub.edit(entry_of(*item)) for item in hub.files.items()] + [{"type": "directory", "path": "d"}]
            start = int(url.query.partition("cursor=")[2] or 0)
            link = {"Link": f'<{hub.url}{url.path}?cursor={start + 2}>; rel="next"'} if start + 2 < len(entries) else {}
            return self.answer(200, json.dumps(entries[start : start + 2]).encode(), **link)
        found = re.fullmatch(r"/(own/net/resolve/\w{40}|store)/(.+)", unquote(url.path))
        if not found:
            return self.answer(404)
        serve = hub.serve if found[1] != "store" else Handler.send_file
        return serve(self, hub.files[found[2]])


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.revisions, self.requests = {"model.onnx": MODEL}, {"main": COMMIT}, []
        self.is_gated, self.edit, self.serve = False, lambda entry: entry, Handler.send_file
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        pass  # a client that hangs up

    def stop(self):
        self.shutdown()
        self.server_close()

    def downloads(self):
        return sorted(path.split("/", 5)[5] for path, *_ in self.requests if "/resolve/" in path)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = Hub()
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def other_host(hub):
    server = Hub()
    server.files = hub.files
    yield server
    server.stop()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home/hub/models--own--net"


@pytest.fixture
def blob(cache):
    return cache / "blobs" / hashlib.sha256(MODEL).hexdigest()


@pytest.fixture
def scale_of(cotan):
    """What the model of that name multiplies by."""
    np.save("x.npy", np.ones((1, 64), np.float32))
    return lambda name: json.loads(cotan("run", name, "--input", "x=x.npy", "--json").stdout)["outputs"][0]["max"]


def test_a_model_lands_in_the_layout_of_hugging_face_and_is_downloaded_once(hub, cache, blob, scale_of):
    hub.files["config.json"] = b"{}"
    assert scale_of("hf:own/net") == scale_of("hf:own/net/model.onnx@main") == 1
    assert hub.downloads() == ["config.json", "model.onnx"]
    assert (cache / "refs/main").read_text() == COMMIT
    assert os.readlink(cache / "snapshots" / COMMIT / "model.onnx") == f"../../blobs/{blob.name}"
    assert sorted(path.name for path in blob.parent.iterdir()) == sorted([blob.name, git_hash(b"{}")])
    assert json.loads((cache / f"trees/{COMMIT}.json").read_text())["files"]["model.onnx"]["lfs_sha256"] == blob.name


def test_revisions_are_followed_and_a_cached_commit_needs_no_request(hub, scale_of):
    assert scale_of("hf:own/net") == 1
    hub.files["model.onnx"], hub.revisions = make_model(2).SerializeToString(), {"main": "a" * 40, "refs/pr/1": COMMIT}
    assert (scale_of("hf:own/net"), scale_of("hf:own/net@refs/pr/1")) == (2, 1)
    hub.requests.clear()
    assert scale_of(f"hf:own/net@{COMMIT}") == 1
    assert hub.requests == []


INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}).encode()
CLUTTER = "README.md modeling.py pytorch_model.bin training_args.bin original/consolidated.safetensors"


@pytest.mark.parametrize(
    ("name", "needed", "others"),
    [
        (
            "",
            "config.json generation_config.json model.safetensors tokenizer.json",
            "vocab.json onnx/model.onnx a.gguf",
        ),
        ("", "model.safetensors.index.json model-1.safetensors model-2.safetensors", "consolidated.safetensors"),
        ("", "1_Pooling/config.json model.safetensors modules.json vocab.txt", "openvino/config.json"),
        ("", "config.json cotan_inputs.json cotan_labels.json model.safetensors", "adapter_config.json"),
        ("", "config.json onnx/model.onnx", "onnx/model_q4.onnx"),
        ("/onnx/model_q4.onnx", "config.json onnx/model_q4.onnx tokenizer.json", "onnx/model.onnx model.safetensors"),
        ("/cpu", "cpu/genai_config.json cpu/phi.onnx", "cuda/genai_config.json cuda/phi.onnx"),
        ("", "m-00001-of-00002.gguf m-00002-of-00002.gguf", "config.json"),
        ("/with space#1.gguf", "with space#1.gguf", "other.gguf"),
    ],
)
def test_only_the_needed_files_are_downloaded(cotan, hub, name, needed, others):
    contents = {"model.safetensors.index.json": INDEX, "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}]'}
    needed = [needed] if "#" in needed else needed.split()
    hub.files = {path: contents.get(path, path.encode()) for path in needed + f"{others} {CLUTTER}".split()}
    cotan("inspect", f"hf:own/net{name}", status=1)  # the files hold only their names
    assert hub.downloads() == sorted(needed)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mixtral"}, 'config.json: "model_type" is "mixtral"'),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, '"awq"'),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, '"relative_key"'),
    ],
)
def test_a_model_that_cotan_lacks_is_refused_before_its_weights_come(cotan, hub, config, message):
    hub.files = {"config.json": json.dumps(config).encode(), "onnx/model.onnx": MODEL}
    hub.files |= dict.fromkeys(["model.safetensors", "tokenizer.json"], b"")
    error = cotan("inspect", "hf:own/net", status=1).stderr
    assert message in error and "hf:OWNER/NAME/FILE: onnx/model.onnx" in error and "snapshots" not in error
    assert hub.downloads() == ["config.json"]
    cotan("inspect", "hf:own/net/onnx/model.onnx")


def test_a_name_without_its_prefix_is_explained_and_not_downloaded(cotan, hub):
    assert "is named hf:own/net-0.5B" in cotan("inspect", "own/net-0.5B", status=1).stderr
    assert "hf:" not in cotan("inspect", "own/net.onnx", status=1).stderr
    assert hub.requests == []


def test_external_data_comes_with_its_model_whatever_it_is_called(hub, scale_of, tmp_path):
    onnx.save(make_model(3), "saved.onnx", save_as_external_data=True, location="weights.pb")
    hub.files = {f"onnx/{name}": (tmp_path / name).read_bytes() for name in ("saved.onnx", "weights.pb")}
    assert scale_of("hf:own/net") == scale_of("hf:own/net") == 3


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("own/net", "a.gguf b.gguf", "several models; name one as hf:OWNER/NAME/FILE: a.gguf, b.gguf"),
        ("own/net/c.gguf", "a.gguf", "has no model c.gguf; name one as hf:OWNER/NAME/FILE: a.gguf"),
        ("own/net", "pytorch_model.bin config.json", "a pickle"),
        ("own/net", "m-00001-of-00002.gguf", "lacks m-00002-of-00002.gguf"),
        ("own/net@v2", "", "no such model or revision"),
        ("own/other", "", "no such model or revision"),
        *(
            (name, "", "hf:OWNER/NAME")
            for name in ["", "net", "../net", "own/net/../x", "own/net@../x", "o--w/n", "a/b?c"]
        ),
    ],
)
def test_a_name_that_settles_no_model_is_explained(cotan, hub, name, files, message):
    hub.files = dict.fromkeys(files.split(), b"")
    error = cotan("inspect", f"hf:{name}", status=1).stderr
    assert f"hf:{name}: " in error and message in error


@pytest.mark.parametrize(
    "change",
    [
        *({"path": path} for path in ["../../../../x.onnx", "a/../../x.onnx", "/x.onnx", "..\\x.onnx", "x\n.onnx"]),
        {"lfs": {"oid": "../../../x.onnx"}},
        {"oid": "../../../x.onnx", "lfs": None},
        {"size": -1},
        {"size": "large"},
    ],
)
def test_a_listing_cannot_lead_out_of_the_cache(cotan, hub, tmp_path, change):
    hub.edit = lambda entry: entry | change
    assert "list of files" in cotan("inspect", "hf:own/net", status=1).stderr
    assert hub.downloads() == list(tmp_path.iterdir()) == []


def test_neither_can_a_commit_an_index_or_external_data(cotan, hub, tmp_path):
    hub.revisions["odd"] = "../../x"
    assert "names no commit" in cotan("inspect", "hf:own/net@odd", status=1).stderr
    model = make_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../../x")
    hub.files = {"model.safetensors.index.json": b'{"weight_map": {"a": "../x"}}', "m.onnx": model.SerializeToString()}
    for name in ("hf:own/net", "hf:own/net/m.onnx"):
        assert "the repository lacks ../" in cotan("inspect", name, status=1).stderr
    assert list(tmp_path.rglob("x")) == []


def test_a_download_that_keeps_breaking_goes_on_where_it_was(hub, scale_of):
    def a_fifth(handler, data):
        start = int(re.findall(r"\d+", handler.headers.get("Range", "0"))[0])
        handler.answer(206 if start else 200, data[start : start + 3500], length=len(data) - start)

    hub.serve = a_fifth
    assert scale_of("hf:own/net") == 1
    assert [span for path, _, span in hub.requests if "/resolve/" in path][1:] == [
        f"bytes={start}-" for start in range(3500, len(MODEL), 3500)
    ]


@pytest.mark.parametrize("left", [MODEL[:5000], MODEL, b"wrong" * 1000, MODEL + b"more"])
@pytest.mark.parametrize("heeds_ranges", [True, False])
def test_what_an_earlier_run_left_is_used_if_it_is_right(hub, blob, scale_of, left, heeds_ranges):
    blob.parent.mkdir(parents=True)
    blob.with_suffix(".incomplete").write_bytes(left)
    if not heeds_ranges:
        hub.serve = lambda handler, data: handler.answer(200, data)
    assert scale_of("hf:own/net") == 1
    assert blob.read_bytes() == MODEL
    if left == MODEL[:5000]:
        assert [span for path, _, span in hub.requests if "/resolve/" in path] == ["bytes=5000-"]


@pytest.mark.parametrize("file", ["model.onnx", "config.json"])
@pytest.mark.parametrize(
    ("alter", "message"), [(lambda data: data[:-1] + b"?", "hash"), (lambda data: 2 * data, "more")]
)
def test_altered_contents_are_never_kept(cotan, hub, cache, scale_of, file, alter, message):
    hub.files["config.json"] = b"{}"
    hub.serve = lambda handler, data: handler.answer(200, alter(data) if data == hub.files[file] else data)
    assert message in cotan("inspect", "hf:own/net", status=1).stderr
    assert not (cache / "snapshots" / COMMIT / file).is_symlink() and not (cache / "refs").exists()
    hub.serve = Handler.send_file
    assert scale_of("hf:own/net") == 1


def test_a_failed_update_leaves_the_cached_model_in_use(cotan, hub, scale_of):
    assert scale_of("hf:own/net") == 1
    hub.files["model.onnx"], hub.revisions["main"] = make_model(2).SerializeToString(), "a" * 40
    hub.serve = lambda handler, _: handler.answer(503)
    done = cotan("run", "hf:own/net", "--input", "x=x.npy", "--json")
    assert "answered 503" in done.stderr and "from the cache" in done.stderr
    assert json.loads(done.stdout)["outputs"][0]["max"] == 1


def test_the_cache_serves_without_the_hub(cotan, hub, cache, scale_of, monkeypatch):
    hub.files["second.onnx"] = make_model(2).SerializeToString()
    assert scale_of("hf:own/net") == 1
    hub.requests.clear()
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "True")
        assert scale_of("hf:own/net") == 1
        for name in ("hf:own/net/second.onnx", "hf:own/other"):
            assert "not in the cache, and HF_HUB_OFFLINE is set" in cotan("inspect", name, status=1).stderr
        (cache / f"trees/{COMMIT}.json").unlink()  # as older clients leave it
        assert scale_of("hf:own/net") == 1
    assert hub.requests == []
    hub.stop()
    assert scale_of("hf:own/net") == 1
    assert hub.url in cotan("inspect", "hf:own/other", status=1).stderr


def redirect_to(prefix):
    return lambda handler, _: handler.answer(
        302, Location=f"{prefix}/store/{quote(handler.path.split('/')[-1])}?key=k3y"
    )


def test_the_token_goes_to_the_endpoint_alone(hub, other_host, scale_of, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.is_gated, hub.serve = True, redirect_to(other_host.url)
    assert scale_of("hf:own/net") == 1
    assert other_host.requests == [("/store/model.onnx", None, None)]


def test_another_host_that_asks_for_the_token_gets_none(cotan, hub, other_host, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    other_host.is_gated, hub.serve = True, redirect_to(other_host.url)
    error = cotan("inspect", "hf:own/net", status=1).stderr
    assert "401" in error and TOKEN not in error and "k3y" not in error
    assert other_host.requests == [("/store/model.onnx", None, None)]


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_redirect_within_the_endpoint_gets_the_token_only_by_asking(hub, scale_of, tmp_path, is_gated):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(TOKEN + "\n")
    hub.is_gated, hub.serve = is_gated, redirect_to("")
    assert scale_of("hf:own/net") == 1
    assert [token for path, token, _ in hub.requests if "/store/" in path] == [None] + is_gated * [f"Bearer {TOKEN}"]


def test_bad_tokens_and_redirects_are_refused(cotan, hub, tmp_path, monkeypatch):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/model.onnx").write_bytes(MODEL)
    hub.serve = redirect_to(tmp_path.as_uri())
    assert "less safe" in cotan("inspect", "hf:own/net", status=1).stderr
    hub.serve = lambda handler, _: handler.answer(307, Location=handler.path)
    assert "redirects without end" in cotan("inspect", "hf:own/net", status=1).stderr
    hub.is_gated = True
    assert "HF_TOKEN gives a token" in cotan("inspect", "hf:own/net", status=1).stderr
    monkeypatch.setenv("HF_TOKEN", "a\r\nX-More: b")
    assert "a character that no token has" in cotan("inspect", "hf:own/net", status=1).stderr


def test_a_file_that_another_process_is_downloading_is_waited_for(command, hub, cache, blob):
    lock = cache.parent / ".locks" / cache.name / f"{blob.name}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        waiting = subprocess.Popen([command, "inspect", "hf:own/net"], stdout=subprocess.DEVNULL)
        while not (cache / "trees").exists():
            assert waiting.poll() is None
            time.sleep(0.01)
        blob.parent.mkdir()
        blob.write_bytes(MODEL)
    assert waiting.wait() == 0
    assert hub.downloads() == []


def test_python_takes_the_same_names_and_can_be_interrupted(hub, blob):
    stalls, ends = threading.Event(), threading.Event()

    def stall(handler, data):
        handler.answer(200, data[:9000], length=len(data))
        stalls.set()
        ends.wait(30)

    hub.serve = stall
    script = [sys.executable, "-c", "import cotan; print(cotan.load_model('hf:own/net').inputs()[0].name)"]
    process = subprocess.Popen(script, stderr=subprocess.PIPE, text=True)
    assert stalls.wait(30)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=10)[1]
    ends.set()
    assert not blob.exists()
    hub.serve = Handler.send_file
    assert subprocess.check_output(script, text=True) == "x\n"
