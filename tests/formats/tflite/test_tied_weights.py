"""A TFLite file's embedding and head stay one weight when it is read."""

import numpy as np
import pytest
from support.onnx_text import normal, parsed, run

import nbconvert_kit as nk


@pytest.mark.parametrize("target", ["tflite", "onnx"])
def test_a_tied_table_is_stored_once(target):
    text = """net (int32[1, 8] ids) => (float[1, 8, 512] y) {
        a = Gather (table, ids) b = Tanh (a) c = Mul (b, gains) head = Transpose (table) y = MatMul (c, head)
    }"""
    table, ids = normal(512, 64), np.arange(0, 512, 64, np.int32)[None]
    source = parsed(text, table=table, gains=normal(64, seed=1))
    again = nk.load(source).convert("tflite", check=False).convert(target, check=False)
    assert again.file.size < 1.1 * table.nbytes
    np.testing.assert_allclose(again.run({"ids": ids})["y"], run(source, ids=ids)[0], atol=1e-4)
