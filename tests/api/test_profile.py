"""Only which layer is which is asserted, and never a time."""

import numpy as np
import pytest
from support.onnx_text import normal, parsed

import nbconvert_kit as nk
from nbconvert_kit.core.outline import Node
from nbconvert_kit.formats.tflite.profiling.kernel_matching import Event, operators_behind

BLOCK = """g (float[1, 16, size, size] image) => (float[1, 10] scores) {
    [first] a = Conv <pads = [1, 1, 1, 1]> (image, kernel)
    [first_relu] b = Relu (a)
    ["<b>$second$"] c = Conv (b, pointwise)
    [pool] d = GlobalAveragePool (c)
    [flatten] e = Flatten (d)
    [dense] scores = Gemm (e, matrix)
}"""


@pytest.fixture(scope="module")
def model():
    weights = {"kernel": normal(32, 16, 3, 3), "pointwise": normal(16, 32, 1, 1), "matrix": normal(16, 10)}
    return nk.load(parsed(BLOCK, **weights))


@pytest.mark.parametrize("target", ["onnx", "tflite"])
def test_layers_have_the_sources_names(model, target):
    converted = model.convert(target, check=False)
    profile = converted.profile(np.full((1, 16, 24, 24), 0.4375, np.float32))
    layers = {layer.name: layer for layer in profile.layers}
    assert [name for name in layers if layers[name].op in ("Conv", "Gemm")] == [
        "first",
        "<b>$second$",
        "dense",
    ]
    assert "first_relu" in layers["first"].fused
    assert sum(layer.share for layer in profile.layers) == pytest.approx(1)
    assert set(profile.times) <= {node.name for node in converted.file.outline.nodes}
    assert "[1, 16, 24, 24]" in profile.notes[0]
    assert list(profile.to_pandas()["name"]) == list(layers)

    page = profile._repr_html_()
    assert "<table" in page and "<b>$second" not in page and "0.4375" not in page
    assert profile.plot()._repr_png_() and profile.view().page


def test_memory_grows_with_what_the_model_holds():
    text = "g (float[1, 1] x) => (float[1, 1] y) { e = Expand (x, shape)  y = ReduceMax (e) }"
    profile = nk.load(parsed(text, shape=np.int64([1000, 10_000]))).profile()
    assert 40e6 < profile.peak_memory < 400e6


def test_a_second_signature_with_a_scalar_input_and_a_constant_output(model):
    text = """g (float[1, 8] x, float gain) => (float[1, 8] y, float[2] k) {
        [scaled] y = Mul (x, gain)  k = Neg (c) }"""
    both = nk.combine(first=model, second=nk.load(parsed(text, c=normal(2)))).convert("tflite", check=False)
    assert both.signatures["second"].profile().layers[0].name == "scaled"


def test_a_branch_is_one_layer():
    text = """g (float[1, 8] x, bool flag) => (float[1, n] y) {
        [choice] y = If (flag) <then_branch = a () => (float[1, 16] t) { t = Concat <axis = 1> (x, x) },
                                else_branch = b () => (float[1, 8] e) { e = Exp (x) }> }"""
    model = nk.load(parsed(text))
    for profiled in (model, model.convert("tflite", check=False)):
        assert [layer.name for layer in profiled.profile().layers] == ["choice"]


def test_other_formats_are_refused_with_a_way_on(model):
    with pytest.raises(nk.ModelError, match=r"convert\('tflite'\).profile"):
        model.convert("tensorflow", check=False).profile()


def test_kernels_are_matched_across_fusions_additions_and_partitions():
    ops = ["PAD", "CONV_2D", "RELU", "GATHER", "FULLY_CONNECTED", "MUL", "MEAN", "SPLIT"]
    nodes = [Node(f"n{index}", op, (f"t{index}",), (f"t{index + 1}",)) for index, op in enumerate(ops)]
    second = ["Convert (NC)", "Fully Connected (NC, QD8) GEMM", "Mean Squared (ND)", "Copy (NC)", "Copy (NC)"]
    events = [Event("Convolution (NHWC, F32) IGEMM", 0, 0, True), Event("GATHER", 3, 0, False)]
    events += [Event(tag, position, 0, True) for position, tag in enumerate(second)]
    found = [[node.op for node in group] for group in operators_behind(events, nodes)]
    assert found == [["CONV_2D", "RELU"], ["GATHER"], *[["FULLY_CONNECTED"]] * 2, ["MEAN"], *[["SPLIT"]] * 2]
