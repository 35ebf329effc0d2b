"""An output that is a constant, such as a model's end tokens."""

import numpy as np
import pytest
from support.lowered import converted, parsed


@pytest.mark.parametrize(("kind", "dtype"), [("int32", np.int32), ("int64", np.int64), ("float", np.float32)])
def test_is_given_by_an_operator_that_litert_does_not_fold(kind, dtype):
    text = f"g (float[2] x) => (float[2] y, {kind}[3] ends) {{ y = Neg (x) ends = Identity (tokens) }}"
    result = converted(parsed(text, tokens=np.array([7, -1, 50257], dtype)))
    assert len(result.find(op="MAXIMUM")) == 1 and not result.find(op="RESHAPE")
