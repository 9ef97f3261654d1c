"""The onnx package's node cases: each passes or is refused, and docs/onnx.md says which."""

import onnx
import pytest
from onnx_node_cases import DOCS, run_cases, support_table


@pytest.fixture(scope="module")
def results():
    return run_cases()


def test_no_case_gives_a_wrong_answer(results):
    assert {result.case: result.detail for result in results if result.status == "wrong"} == {}


def test_at_least_98_percent_pass(results):
    assert sum(result.status == "passed" for result in results) >= 0.98 * len(results)


def test_the_manual_has_the_table_of_this_run(results):
    if f"onnx {onnx.__version__}," not in DOCS.read_text():
        pytest.skip("the table was made with another version of onnx")
    assert support_table(results) in DOCS.read_text(), "docs/onnx.md says how to rewrite it"
