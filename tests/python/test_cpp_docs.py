"""The C++ in the README and in docs/cpp.md builds against the shared library, and runs."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The files that the README's example opens.
PREPARE = """
save_onnx(Func("classifier", [](Graph& g) {
  return matmul(g.input("x", {Dim("batch"), 4}), g.param("w", Tensor::normal({4, 3}, 1)));
}), "classifier.onnx");
save_tensors({{{"x", Tensor::normal({8, 4}, 2)}, {"labels", Tensor::zeros({8}, DType::I64)}}}, "train.npz");
"""


def test_the_examples_run(command, tmp_path):
    text = (ROOT / "README.md").read_text() + (ROOT / "docs/cpp.md").read_text()
    blocks = re.findall(r"```cpp\n(.*?)```", text, re.DOTALL)
    assert len(blocks) >= 3
    body = "".join(f"{{\n{block}}}\n" for block in [PREPARE, *blocks])
    (tmp_path / "docs.cpp").write_text(f"#include <cotan/cotan.h>\nusing namespace cotan;\nint main() {{\n{body}}}\n")
    library = command.parents[1] / "lib"
    flags = ["-std=c++20", f"-I{ROOT / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lcotan"]
    subprocess.run(["c++", "docs.cpp", *flags], cwd=tmp_path, check=True)
    subprocess.run(["./a.out"], cwd=tmp_path, check=True)
    assert (tmp_path / "tuned.onnx").read_bytes() != (tmp_path / "classifier.onnx").read_bytes()
