"""The rewrites for XNNPACK's speed, each held against onnxruntime."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lowered import converted, normal, parsed

import nbconvert_kit as nk
from nbconvert_kit import cli


def written(result):
    return Counter(node.op for node in result.file.outline.nodes)


def kernels(result, op):
    return [operator.inputs[1].spec.shape for operator in result.file.main.operators if operator.op == op]


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@st.composite
def windows(draw, *, dilated=True):
    """The settings of a window, as ONNX text."""
    strides = draw(pairs(1, 2))
    if draw(st.booleans()):
        return f'strides = {strides}, auto_pad = "SAME_UPPER"'
    dilations = draw(pairs(1, 1 + dilated))
    return f"strides = {strides}, pads = {draw(pairs(0, 4)) + draw(pairs(0, 4))}, dilations = {dilations}"


@settings(max_examples=40)
@given(pairs(1, 13), windows(), st.integers(1, 2), st.sampled_from(["2,9,27,26", "n,9,27,26"]), st.booleans())
def test_depthwise_layers_get_one_small_filter_for_each_channel(kernel, window, filters, sizes, bias):
    model = parsed(
        f"""g (float[{sizes}] x) => (y) {{ y = Conv <group = 9, {window}> (x, w{", b" * bias}) }}""",
        w=normal(9 * filters, 1, *kernel),
        b=normal(9 * filters),
    )
    shapes = kernels(converted(model, {"x": normal(2, 9, 27, 26)}), "DEPTHWISE_CONV_2D")
    assert shapes
    assert all(height * width <= 25 and channels == 9 for _, height, width, channels in shapes)


@pytest.mark.parametrize("pads", [[15, 15], [30, 0], [0, 30]], ids=["centred", "causal", "ahead"])
def test_a_long_depthwise_kernel_is_split_for_any_length(pads):
    model = parsed(
        f"g (float[1,8,n] x) => (y) {{ h = Conv <group = 8, pads = {pads}> (x, w)  y = Add(h, x) }}",
        w=normal(8, 1, 31),
    )
    result = converted(model, *({"x": normal(1, 8, length)} for length in (1, 2, 40)))
    assert sorted(kernels(result, "DEPTHWISE_CONV_2D")) == [(1, 1, 15, 8), (1, 1, 16, 8)]


@settings(max_examples=25)
@given(pairs(2, 5), windows(), st.integers(1, 2), st.sampled_from(["2,48,11,10", "n,48,h,w"]), st.booleans())
def test_a_convolution_with_few_outputs_goes_by_rows(kernel, window, outputs, sizes, bias):
    model = parsed(
        f"""g (float[{sizes}] x) => (y) {{ y = Conv <{window}> (x, w{", b" * bias}) }}""",
        w=normal(outputs, 48, *kernel),
        b=normal(outputs),
    )
    result = converted(model, {"x": normal(2, 48, 11, 10)})
    assert written(result)["CONV_2D"] == (2 if "strides = [1" in window else 1)


@settings(max_examples=25)
@given(st.sampled_from(["MaxPool", "AveragePool"]), pairs(9, 13), windows(dilated=False))
def test_a_large_pool_goes_by_rows_and_then_columns(op, kernel, window):
    model = parsed(f"g (float[2,3,30,21] x) => (y) {{ y = {op} <kernel_shape = {kernel}, {window}> (x) }}")
    found = written(converted(model))
    assert found["MAX_POOL_2D"] + found["AVERAGE_POOL_2D"] == 2


def test_a_pool_that_does_not_overlap_stays_whole():
    model = parsed(
        "g (float[1,3,16,16] x) => (y) { y = MaxPool <kernel_shape = [8,8], strides = [8,8]> (x) }"
    )
    assert written(converted(model))["MAX_POOL_2D"] == 1


@settings(max_examples=25)
@given(st.lists(st.integers(1, 5), min_size=4, max_size=4), st.integers(0, 1), st.booleans())
def test_a_transposed_convolution_becomes_plain_ones(sizes, margin, bias):
    model = parsed(
        f"""g (float[2,3,3,4] x) => (y) {{
            y = ConvTranspose <strides = {sizes[2:]}, pads = [{margin},0,0,{margin}]> (x, w{", b" * bias})
        }}""",
        w=normal(3, 2, *sizes[:2]),
        b=normal(2),
    )
    assert "TRANSPOSE_CONV" not in written(converted(model))


@settings(max_examples=15)
@given(st.lists(st.integers(0, 4), min_size=4, max_size=4))
def test_mirrored_edges_are_slices(amounts):
    model = parsed(
        'g (float[1,2,5,6] x) => (y) { y = Pad <mode = "reflect"> (x, pads) }',
        pads=[0, 0, *amounts[:2], 0, 0, *amounts[2:]],
    )
    assert "MIRROR_PAD" not in written(converted(model))


@settings(max_examples=20)
@given(st.lists(st.integers(-9, 5), min_size=1, max_size=7), st.integers(2, 4), st.integers(-1, 1))
def test_shifted_copies_are_slices(starts, length, axis):
    positions = [list(range(start, start + length)) for start in starts]
    model = parsed(f"g (float[9,9,9] x) => (y) {{ y = Gather <axis = {axis}> (x, at) }}", at=positions)
    found = written(converted(model))
    assert min(starts) < 0 or "GATHER" not in found


def test_windows_are_gathered_with_their_channels_last():
    model = parsed(
        """g (float[1,6,8] x) => (y) {
            t = Transpose <perm = [0,2,1]> (x)
            windows = Gather <axis = 2> (t, positions)
            y = Transpose <perm = [0,2,3,1]> (windows)
        }""",
        positions=[[0, 1, 2], [1, 2, 3], [3, 4, 5]],
    )
    assert "TRANSPOSE" not in written(converted(model))


@pytest.mark.parametrize("mask", [(1, 1, 1, 1100), (1, 3, 1100, 1)])
def test_long_attention_runs_one_head_at_a_time(mask):
    model = parsed(
        """g (float[1,3,1100,4] q, float[1,3,4,1100] k, float[1,3,1100,4] v) => (float[1,3,1100,4] y) {
            s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, v)
        }""",
        mask=normal(*mask),
    )
    assert written(converted(model))["SOFTMAX"] == 3


@pytest.mark.parametrize("count", [5, 6, 27])
def test_a_wide_concatenation_stays_in_one_partition(count):
    steps = " ".join(f"p{n + 1} = Tanh(p{n})" for n in range(count - 1))
    parts = ", ".join(f"p{n}" for n in range(count))
    result = converted(parsed(f"g (float[2,3] p0) => (y) {{ {steps} y = Concat <axis = 1> ({parts}) }}"))
    interpreter = result.native
    interpreter.allocate_tensors()
    (partition,) = (op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE")
    assert list(partition["outputs"]) == [interpreter.get_output_details()[0]["index"]]


def convolution(sizes, kernel, padding="", *, batch=1, channels=96, bias=True, head=4096):
    """The dense head is there for its weights, of which the convolution's growth must be a small share."""
    last = "g = GlobalAveragePool(y)  f = Flatten(g)  z = MatMul(f, head)" if head else "z = Neg(y)"
    return parsed(
        f"""g (float[{batch},{channels},{",".join(map(str, sizes))}] x) => (y, z) {{
            y = Conv <group = 1{padding}> (x, w{", b" * bias})  {last}
        }}""",
        w=normal(channels, channels, *kernel),
        b=normal(channels),
        head=normal(channels, head),
    )


@settings(max_examples=25)
@given(
    st.integers(3, 7),
    st.sampled_from([3, 4]),
    st.integers(46, 49),
    st.lists(st.integers(0, 2), min_size=4, max_size=4),
    st.sampled_from([1, "n"]),
    st.booleans(),
    st.booleans(),
)
def test_winograd_gives_the_same_rows(taps, width, rows, pads, batch, bias, room):
    """It takes four rows at a time where the weights have room to grow, and two where they haven't."""
    head = 8192 if room else 1024
    model = convolution((rows, 8), (taps, width), f", pads = {pads}", batch=batch, bias=bias, head=head)
    result = converted(model, {"x": normal(1 if batch == 1 else 2, 96, rows, 8)})
    assert written(result)["CONV_2D"] == taps + (3 if room and taps <= 5 else 1)


@pytest.mark.parametrize("taps", [5, 6, 7])
def test_winograd_runs_along_a_sequence(taps):
    result = converted(convolution((201,), (taps,), ', auto_pad = "SAME_UPPER"', channels=256))
    assert written(result)["CONV_2D"] == taps + (3 if taps == 5 else 1)
    assert written(result)["TRANSPOSE"] == 2  # those of the input and the output


def test_winograd_is_announced_and_its_layer_still_compares():
    source = nk.load(convolution((20, 20), (3, 3)))
    result = source.convert("tflite")
    assert "tune=False" in " ".join(result.history[-1].notes)
    assert nk.compare(source, result, layers=True).verdict == "agrees"


def test_the_command_can_leave_tuning_out(tmp_path):
    source, result = nk.load(convolution((20, 20), (3, 3))).save(tmp_path / "m.onnx"), tmp_path / "m.tflite"
    assert cli.main(["convert", str(source), str(result), "--no-tune"]) == 0
    assert written(nk.load(result))["CONV_2D"] == 1


@pytest.mark.parametrize(
    "options", [{"tune": False}, {"precision": "float16"}, {"precision": "int8-weights"}]
)
def test_winograd_is_left_out_on_request_and_at_lower_precisions(options):
    result = nk.load(convolution((20, 20), (3, 3))).convert("tflite", **options)
    assert written(result)["CONV_2D"] == 1


@pytest.mark.parametrize(
    "model",
    [
        convolution((20, 20), (3, 3), head=0),
        convolution((20, 20), (3, 3), channels=8),
        convolution((8, 8), (3, 3)),
        convolution((40, 40), (3, 3), ", strides = [2,2]"),
    ],
    ids=["the file would grow by a third", "few channels", "few positions", "strided"],
)
def test_winograd_is_left_out_where_it_would_not_pay(model):
    assert written(converted(model))["CONV_2D"] == 1
