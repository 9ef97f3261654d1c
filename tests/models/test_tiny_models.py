"""The tiny models against Transformers itself, element by element."""

import numpy as np
import pytest
from tiny_models import write_folder
from transformers_digest import CASES, assert_as_recorded, run_in_cotan, run_in_transformers


@pytest.mark.parametrize("name", CASES)
def test_every_element_matches_and_the_digest_is_current(name, tmp_path):
    expected, got = run_in_transformers(name, write_folder(CASES[name], tmp_path)), run_in_cotan(name, tmp_path)
    assert_as_recorded(name, expected)
    # Some gradients are zero but for rounding, such as that of a key's bias, so the scale has a floor.
    scale = max(np.abs(values).max() for key, values in expected.items() if key != CASES[name].output)
    for key, values in expected.items():
        np.testing.assert_allclose(got[key], values, 0, 2e-5 * max(np.abs(values).max(), 0.01 * scale), err_msg=key)
