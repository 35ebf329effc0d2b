"""Signatures that share weights still do so after calibration."""

import pytest
from support.onnx_text import normal, parsed

import nbconvert_kit as nk


def with_rows(rows):
    text = f"""net (float[{rows}, 256] x) => (float[{rows}, 256] y) {{
        a = MatMul (x, first) b = Relu (a) y = MatMul (b, second)
    }}"""
    return nk.load(parsed(text, first=normal(256, 256), second=normal(256, 256, seed=1)))


@pytest.mark.parametrize(
    ("precision", "sampled", "bits"),
    [("int8", ("many", "one"), 8), ("int4-weights", ("many",), 4.5), ("int4-weights", ("one",), 4.5)],
)
def test_common_weights_are_stored_once(precision, sampled, bits):
    rows = {"many": 8, "one": 1}
    model = nk.combine(**{name: with_rows(count) for name, count in rows.items()})
    samples = {name: list(normal(8, rows[name], 256, seed=rows[name])) for name in sampled}
    small = model.convert("tflite", precision=precision, samples=samples, check=False)
    assert 8 * small.file.size / (2 * 256 * 256) < 1.35 * bits
