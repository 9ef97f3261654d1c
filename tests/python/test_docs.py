"""The examples in the README and the manual run, on small stand-ins for the files that they name."""

import os
import re
import subprocess
from pathlib import Path

import cotan
import numpy as np
import pytest
from scripted_model import scripted_folder
from test_ranks import LAUNCH

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RANDOM = np.random.default_rng(0)


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def linear(g, x, name):
    return x @ g.param(f"{name}.weight", cotan.Tensor.normal([x.shape[-1], 3], seed=1)) + g.param(
        f"{name}.bias", np.zeros(3, "f")
    )


def pooled(g, name):
    return cotan.mean(g.input(name, ["batch", 3, 224, 224]), [2, 3])


def save_model(path, build):
    cotan.save_onnx(cotan.Func("model", build), path)


def save_text_model(path):
    def build(g):
        table = g.param("table", cotan.Tensor.normal([9, 4], seed=2))
        return linear(g, cotan.mean(cotan.gather(table, g.input("input_ids", ["batch", "length"], "i64")), [1]), "fc")

    save_model(path, build)


def save_language_model(folder, monkeypatch):
    """As a folder, and under its name in a cache of the hub."""
    name, commit = "SmolLM2-360M-Instruct", "0" * 40
    cache = folder / f"hub/models--HuggingFaceTB--{name}"
    (folder / name).symlink_to(
        scripted_folder(cache / "snapshots" / commit, "\nYes!", True, {"max_position_embeddings": 256})
    )
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_language_model(tmp_path, monkeypatch)
    images = RANDOM.standard_normal((4, 3, 224, 224), np.float32)
    for path in "classifier.onnx", "model.onnx":
        save_model(path, lambda g: linear(g, pooled(g, "x"), "fc"))
    save_text_model("bert.onnx")
    features = "/global_pool/flatten/Flatten_output_0"
    save_model("resnet18.onnx", lambda g: {features: linear(g, pooled(g, "pixel_values"), "fc")})
    for path in "train.npz", "test.npz":
        np.savez(path, x=images, labels=np.arange(4) % 3)
    np.savez("pairs.npz", left=images, right=images[::-1], same=np.float32([0, 1, 1, 0]))
    np.save("images.npy", images)
    np.save("weights.npy", np.ones((4, 3), np.float32))


def test_the_cpp_examples_run(run_cpp):
    """Each is a function's body, in which these few things are there already."""
    given = """
        Feeds data = load_tensors("pairs.npz").feeds(), tuned{{"fc.bias", {1, 2, 3}}};
        std::vector<Feeds> batches{load_tensors("train.npz").feeds()};
        Tensor ids = Tensor::zeros({1, 5}, DType::I64);
    """
    assert len(blocks("cpp")) >= 8
    body = given + "".join(f"{{\n{block}}}\n" for block in blocks("cpp"))
    Path("docs.cpp").write_text(
        f"#include <cotan/cotan.h>\n#include <iostream>\nusing namespace cotan;\nint main() {{\n{body}}}\n"
    )
    run_cpp("docs.cpp")
    assert Path("tuned.onnx").exists() and Path("features.onnx").exists()


def on_this_machine(example):
    return example if cotan.is_available("cuda") else example.replace("cuda", "reference")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", [page])], ids=lambda page: page.name)
def test_the_python_examples_of_a_page_run_as_one_program(page, capsys):
    scope = {}
    for example in blocks("python", [page]):
        if "import torch" not in example:  # tests/models runs that one
            exec(on_this_machine(example), scope)
    printed = {"language-models.md": "Yes!", "tokenizers.md": "Why is the sea salty?"}.get(page.name)
    assert printed in capsys.readouterr().out if printed else Path("tuned.onnx").exists()


@pytest.mark.parametrize("line", re.findall(r"^(?:cotan|mpirun) .*", "".join(blocks("sh")), re.MULTILINE))
def test_a_command_runs(command, line):
    line = on_this_machine(line.partition(" | ")[0]).replace("mpirun", " ".join(LAUNCH))
    environment = os.environ | {"PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(line, shell=True, env=environment, check=True, timeout=120)


def test_every_make_target_and_link_exists():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    for page in PAGES:
        text = page.read_text()
        assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)) <= targets, page
        assert [
            link for link in re.findall(r"\w\]\(([^:#) ]+)[#)]", text) if not (page.parent / link).exists()
        ] == [], page
