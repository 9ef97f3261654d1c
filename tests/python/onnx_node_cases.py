"""Runs the onnx package's node cases through the command. As a program, it rewrites the table in docs/onnx.md."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import onnxruntime
import safetensors.numpy

CASES = Path(onnx.__file__).parent / "backend/test/data/node"
DOCS = Path(__file__).parents[2] / "docs/onnx.md"
START, END = "<!-- generated from here -->\n", "<!-- to here -->\n"
DTYPES = {"BOOL": "bool", "BF16": ml_dtypes.bfloat16}
KINDS = {"F": "float", "I": "int", "U": "uint"}

# The stored outputs of these cases contradict the standard. cotan is held to another runtime's instead, and they are
# not counted as passed.
DISPUTED = {
    "test_adam_multiple": onnx.reference.ReferenceEvaluator,  # computed with an epsilon that the node does not have
    "test_dft_inverse": onnxruntime.InferenceSession,  # rounding noise past the tolerance, where the answer is 0
    "test_qlinearmatmul_.D_int8": onnxruntime.InferenceSession,  # wrapped, where the standard saturates
}


class RefusedError(Exception):
    pass


@dataclass
class Result:
    case: str
    op: str
    status: str  # "passed", "refused", "disputed" or "wrong"
    detail: str = ""


def run_model(command: Path, model: Path, feeds: dict[str, np.ndarray], device: str) -> dict[str, np.ndarray]:
    """The only function that knows how cotan is reached."""
    with tempfile.TemporaryDirectory() as scratch:
        inputs, outputs = Path(scratch, "in.safetensors"), Path(scratch, "out.safetensors")
        safetensors.numpy.save_file(feeds, inputs)
        arguments = ["run", model, "--input", inputs, "--output", outputs, "--device", device, "--threads", "1"]
        done = subprocess.run([command, *arguments], capture_output=True, text=True, check=False, timeout=60)
        if done.returncode == 1:
            raise RefusedError(done.stderr.strip().replace(f"{model}: ", ""))
        done.check_returncode()
        results = {}
        for name, entry in safetensors.deserialize(outputs.read_bytes()):
            kind = entry["dtype"]
            dtype = DTYPES.get(kind) or KINDS[kind[0]] + kind[1:]
            results[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
        return results


def read_values(folder: Path, role: str, infos: list[onnx.ValueInfoProto]) -> dict[str, np.ndarray]:
    """The values that are tensors of a type that a file of tensors holds. cotan must refuse a model with others."""
    values = {}
    for index, info in enumerate(infos):
        path = folder / f"{role}_{index}.pb"
        if info.type.HasField("tensor_type"):
            value = onnx.numpy_helper.to_array(onnx.load_tensor(str(path)))
        elif info.type.optional_type.elem_type.HasField("tensor_type"):
            value = onnx.numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
        else:
            continue
        if (
            value is not None
            and value.dtype != object
            and (value.dtype.isbuiltin == 1 or value.dtype == DTYPES["BF16"])
        ):
            values[info.name] = value
    return values


def check_outputs(got: dict[str, np.ndarray], expected: dict[str, np.ndarray], atol: float = 1e-7) -> None:
    """By default with the tolerances of the onnx package's own runner."""
    assert got.keys() == expected.keys(), f"outputs {list(got)}"
    for name, want in expected.items():
        assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape), f"{got[name].dtype}{got[name].shape}"
        if want.dtype == ml_dtypes.bfloat16:
            np.testing.assert_allclose(got[name].astype("f"), want.astype("f"), rtol=2**-6, atol=atol)
        elif want.dtype.kind == "f":
            np.testing.assert_allclose(got[name], want, rtol=1e-3, atol=atol)
        else:
            np.testing.assert_array_equal(got[name], want)


def op_of(case: Path) -> str:
    """A case that spells an op out in smaller ones counts for that op."""
    whole = case.with_name(re.sub(r"_expanded.*", "", case.name))
    nodes = onnx.load((whole if whole.exists() else case) / "model.onnx").graph.node
    return str(nodes[-1].op_type)


def run_case(command: Path, case: Path, device: str) -> Result:
    model, data = case / "model.onnx", case / "test_data_set_0"
    graph = onnx.load(model).graph
    feeds, expected = read_values(data, "input", graph.input), read_values(data, "output", graph.output)
    try:
        got = run_model(command, model, feeds, device)
        for pattern, runtime in DISPUTED.items():
            if re.match(pattern, case.name):
                check_outputs(got, dict(zip(expected, runtime(str(model)).run(None, feeds), strict=True)), atol=1e-4)
                return Result(case.name, op_of(case), "disputed")
        check_outputs(got, expected)
    except RefusedError as refusal:
        return Result(case.name, op_of(case), "refused", str(refusal))
    except (AssertionError, subprocess.SubprocessError) as fault:
        return Result(case.name, op_of(case), "wrong", " ".join(str(fault).split()))
    return Result(case.name, op_of(case), "passed")


def run_cases(command: Path, device: str = "cpu", pattern: str = "") -> list[Result]:
    cases = [case for case in sorted(CASES.iterdir()) if re.search(pattern, case.name)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda case: run_case(command, case, device), cases))


def support_table(results: list[Result]) -> str:
    by_op = defaultdict(list)
    for result in results:
        by_op[result.op].append(result.status == "passed")
    counts = Counter(result.status for result in results)
    groups = defaultdict(list)
    for op, outcomes in sorted(by_op.items()):
        if all(outcomes):
            groups["All"].append(op)
        else:
            groups["Some" if any(outcomes) else "None"].append(f"{op} ({sum(outcomes)} of {len(outcomes)})")
    rows = "".join(f"| {share} | {', '.join(groups[share])} |\n" for share in ("All", "Some", "None"))
    return (
        f"Of the {len(results):,} node cases of onnx {onnx.__version__}, {counts['passed']:,} pass on `cpu` "
        f"({counts['passed'] / len(results):.1%}), {counts['refused']} are refused, {counts['disputed']} are disputed\n"
        f"and {counts['wrong']} give a wrong answer.\n"
        f"\n| Cases that pass | Ops |\n|---|---|\n{rows}"
    )


def main() -> None:
    results = run_cases(Path(os.environ.get("COTAN", DOCS.parents[1] / "build/bin/cotan")))
    for result in results:
        if result.status == "wrong":
            print(f"{result.case}: {result.detail}", file=sys.stderr)
    text = DOCS.read_text()
    DOCS.write_text(text[: text.index(START)] + START + support_table(results) + text[text.index(END) :])


if __name__ == "__main__":
    main()
