"""Whatever we write, we can read."""

import ast
from pathlib import Path

import numpy as np
import pytest
from support.onnx_text import normal, parsed, run

import nbconvert_kit as nk
from nbconvert_kit.formats import tflite
from nbconvert_kit.formats.tflite.schema import OPERATOR_NAMES
from nbconvert_kit.formats.tflite.to_onnx import shapes  # noqa: F401  (it adds the rules)
from nbconvert_kit.formats.tflite.to_onnx.as_tensorflow import restates


def test_the_reader_has_every_operator_that_the_writer_names():
    folder = Path(tflite.__file__).parent
    words = set()
    for path in [*folder.glob("from_graph/*.py"), *folder.glob("quantiz*.py"), folder / "versions.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                words.update(node.value.split())
    written = words & set(OPERATOR_NAMES.values())
    assert {"CONV_2D", "BITCAST", "UNSORTED_SEGMENT_MAX"} <= written
    assert [op for op in written if op not in restates] == []


def read_back(model, **feeds):
    return run(nk.load(model).convert("tflite", check=False).convert("onnx", check=False).native, **feeds)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(reduction):
    text = f"""scatter (float[5, 2] x, int64[3, 1] rows, float[3, 2] new) => (float[5, 2] y) {{
        y = ScatterND <reduction = "{reduction}"> (x, rows, new)
    }}"""
    rows = np.array([[4], [0], [2 if reduction == "none" else 4]])
    model, feeds = parsed(text, 18), {"x": normal(5, 2), "rows": rows, "new": normal(3, 2, seed=1)}
    np.testing.assert_allclose(read_back(model, **feeds), run(model, **feeds), 1e-6, 1e-6)


def test_float64_that_is_moved_as_int64():
    text = """moves (double[2, 3] x, int64[4] rows) => (double[3, 4] y, double[4] z) {
        both = Concat <axis = 0> (x, more)
        chosen = Gather (both, rows)
        y = Transpose (chosen)
        z = Gather (table, rows)
    }"""
    model = parsed(text, more=np.full((1, 3), np.pi), table=np.array([1e-300, -np.e, 1e300]))
    feeds = {"x": np.arange(6.0).reshape(2, 3) / 7, "rows": np.array([2, 0, 1, 2])}
    assert nk.load(model).convert("tflite", check=False).find(op="BITCAST")
    for actual, expected in zip(read_back(model, **feeds), run(model, **feeds), strict=True):
        np.testing.assert_array_equal(actual, expected)
