import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.onnx_text import convnet, normal, parsed, run

import nbconvert_kit as nk


def command(converted):
    return shlex.split(converted.history[-1].notes[-1])


def test_a_plain_model_has_no_documented_blocker():
    model = nk.load(convnet(batch=1))
    assert "no documented blocker" in str(model.diagnose("tensorrt"))
    converted = model.convert("tensorrt")
    assert (converted.format, converted.comparison.verdict) == ("onnx", "agrees")
    assert command(converted) == [
        "trtexec",
        "--onnx=model.onnx",
        "--saveEngine=model.engine",
        "--stronglyTyped",
    ]


def test_free_sizes_get_a_profile_and_names_stay_text():
    model = nk.load(convnet()).patch(nk.fixes.rename("image", "a b;$(x):0"))
    assert command(model.convert("tensorrt"))[-3:] == [
        "--minShapes='a b;$(x):0':1x3x8x8",
        "--optShapes='a b;$(x):0':1x3x8x8",
        "--maxShapes='a b;$(x):0':8x3x8x8",
    ]


def test_one_refusal_lists_every_blocker():
    text = """g (float[1, 1, 4, 4] x, int64[1] axes, uint16[2] small, bool c) => (d, r, p, s, i) {
        [det] d = Det (x)
        [cubic] r = Resize <mode = "cubic"> (x, , scales)
        [holes] p = MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (x)
        [sum] s = ReduceSum (x, axes)
        [fork] i = If (c) <then_branch = t () => (a) { a = Flatten (x) },
                           else_branch = e () => (b) { b = Neg (x) }>
    }"""
    model = nk.load(parsed(text, scales=np.float32([1, 1, 2, 2])))
    with pytest.raises(nk.ModelError) as caught:
        model.convert("tensorrt")
    assert [finding.nodes for finding in model.diagnose("tensorrt")] == [
        (name,) for name in ("det", "cubic", "holes", "sum", "fork", "small")
    ]
    assert all(finding.message in str(caught.value) for finding in model.diagnose("tensorrt"))


@pytest.mark.parametrize(("opset", "expected"), [(7, 13), (11, 11), (17, 17), (26, 24)])
def test_the_opset_is_brought_into_range_and_pooling_gets_two_axes(opset, expected):
    text = """g (float[1, 2, 9] x) => (float[1, 2, 4] y) {
        y = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 0]> (x)
    }"""
    source = parsed(text, opset)
    converted = nk.load(source).convert("tensorrt")
    assert converted.native.opset_import[0].version == expected
    assert converted.find("AveragePool")[0].attributes["kernel_shape"] == [3, 1]
    np.testing.assert_allclose(
        run(converted.native, x=normal(1, 2, 9)), run(source, x=normal(1, 2, 9)), atol=1e-6
    )


def test_an_absent_operator_on_constants_is_worked_out():
    text = "g (float[2] x) => (float[2] y) { d = Det (w) y = Mul (x, d) }"
    converted = nk.load(parsed(text, w=np.float32([[1, 2], [3, 4]]))).convert("tensorrt")
    np.testing.assert_allclose(run(converted.native, x=np.float32([1, 2]))[0], [-2, -4], 1e-6)
    assert not converted.find("Det")


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sampled_from([np.int8, np.uint8]), st.integers(1, 100), st.booleans())
def test_zero_points_are_written_out(dtype, zero, per_channel):
    text = f"""g (float[2, 3, 4] x) => (float[2, 3, 4] y, {np.dtype(dtype)}[2, 3, 4] q) {{
        q = QuantizeLinear (x, scale, zero)
        real = DequantizeLinear (q, scale, zero)
        offset = DequantizeLinear (stored, scale, zero)
        y = Add (real, offset)
    }}"""
    scale = np.float32([0.01, 0.02, 0.05] if per_channel else 0.02)
    stored = np.arange(24, dtype=dtype).reshape(2, 3, 4)
    source = parsed(text, scale=scale, zero=np.full(scale.shape, zero, dtype), stored=stored)
    converted = nk.load(source).convert("tensorrt", check=False)
    for ours, theirs in zip(*(run(m, x=normal(2, 3, 4)) for m in (converted.native, source)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert not converted.find("DequantizeLinear")
