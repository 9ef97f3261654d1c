"""The examples in the README and the manual run, on small stand-ins for the files that they name."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import cotan
import numpy as np
import pytest
import tiny_jobs
from scripted_model import scripted_folder
from test_ranks import LAUNCH

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RANDOM = np.random.default_rng(0)
PRINTED = {  # by a page's Python; the other pages' saves tuned.onnx
    "command.md": "kinds of step",
    "data.md": "accuracy=",
    "fine-tuning.md": "precision=",
    "language-models.md": "Yes!",
    "loops.md": "the run was stopped",
    "science.md": "fitted in",
    "tokenizers.md": "Why is the sea salty?",
}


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


def publish(folder, name, write):
    """Writes a model under its name in a cache of the hub, and links a folder of that name to it."""
    commit, cache = "0" * 40, folder / f"hub/models--{name.replace('/', '--')}"
    (folder / name.partition("/")[2]).symlink_to(write(cache / "snapshots" / commit).relative_to(folder))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)


@pytest.fixture(scope="module")
def models_and_raw_data(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("docs"), {"max_position_embeddings": 256}
    publish(folder, "HuggingFaceTB/SmolLM2-360M-Instruct", lambda at: scripted_folder(at, "\nYes!", True, config))
    publish(folder, "sentence-transformers/all-MiniLM-L6-v2", tiny_jobs.write_text_encoder)
    publish(folder, "facebook/dinov2-small", tiny_jobs.write_picture_encoder)
    cotan.convert_model(folder / "SmolLM2-360M-Instruct", folder / "smol-q4_0.gguf", quantize="q4_0")
    tiny_jobs.write_chats(folder / "chats.jsonl", repeats=1)
    tiny_jobs.write_reviews(folder / "reviews.csv", 24)
    tiny_jobs.write_photos(folder / "photos", 4)
    return folder


@pytest.fixture(autouse=True)
def files(models_and_raw_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(models_and_raw_data, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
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
    printed = PRINTED.get(page.name)
    assert printed in capsys.readouterr().out if printed else Path("tuned.onnx").exists()


COMMANDS = [lines for block in blocks("sh") if (lines := re.findall(r"^(?:cotan|mpirun) .*", block, re.MULTILINE))]


@pytest.mark.parametrize("lines", COMMANDS, ids=lambda lines: lines[0])
def test_the_commands_of_a_block_run_in_turn(command, lines):
    environment = os.environ | {"PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}"}
    for line in lines:
        line = on_this_machine(line.partition(" | ")[0]).replace("mpirun", " ".join(LAUNCH))
        subprocess.run(line, shell=True, env=environment, check=True, timeout=120)


def test_every_make_target_and_link_exists():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    for page in PAGES:
        text = page.read_text()
        assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)) <= targets, page
        assert [
            link for link in re.findall(r"\w\]\(([^:#) ]+)[#)]", text) if not (page.parent / link).exists()
        ] == [], page
