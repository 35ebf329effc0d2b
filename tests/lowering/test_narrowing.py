"""Integers and float64 on a target that holds them in narrower types."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lowered import converted, lowered, parsed
from support.random_graphs import run_onnx

import nbconvert_kit as nk
from nbconvert_kit.formats.tflite.write import TARGET
from nbconvert_kit.lowering.graph import BUILDERS
from nbconvert_kit.lowering.ranges import Ranges

ONLY_INT32 = replace(TARGET, integer_types={np.dtype("int32")})
TABLE = np.ones((1000, 2), np.float32)


@pytest.mark.parametrize(
    "text",
    [
        """g (int64[4] a, int64[4] b) => (float[4,2] y) <int64 prime = {92821}, int64 n = {1000}> {
            [cause] m = Mul(a, prime)  s = Add(m, b)  bucket = Mod(s, n)  y = Gather(table, bucket) }""",
        "g (int64[4] a, int64[4] b) => (int64[4] y) { [cause] y = Mul(a, b) }",
        "g (uint32[4] a, uint32[4] b) => (uint32[4] y) { [cause] y = Sub(a, b) }",
        """g (int64[1] a, int64 count) => (float[1] y) <int64 k = {31}> {
            [cause] hash = Loop(count, , a) <
            body = b (int64 i, bool on, int64[1] h) => (bool go, int64[1] next) {
                go = Identity(on)  scaled = Mul(h, k)  next = Add(scaled, i) }>
            y = Cast <to = 1> (hash) }""",
    ],
)
def test_what_overflows_int32_on_ordinary_inputs_is_refused_by_layer(text):
    with pytest.raises(nk.ModelError, match=r"overflow.*32-bit.*cause"):
        lowered(parsed(text, table=TABLE), ONLY_INT32)


@pytest.mark.parametrize(
    "text",
    [
        """g (int64[1,n] ids) => (float[1,n,2] y) <int64 k = {2}> {
            row = Add(ids, k)  y = Gather(table, row) }""",
        """g (int64[b,n] ids) => (float[b,n,2] y) <int64 pad = {1}, int64 axis = {1}> {
            is_pad = Equal(ids, pad)  is_word = Not(is_pad)  mask = Cast <to = 7> (is_word)
            count = CumSum(mask, axis)  kept = Mul(count, mask)  row = Add(kept, pad)
            y = Gather(table, row) }""",
        """g (float[b,h,w] x) => (int64 y) <int64 two = {2}> {
            count = Size(x)  more = Add(count, two)  y = Div(more, two) }""",
    ],
)
def test_positions_and_sizes_are_proved_to_fit(text):
    assert lowered(parsed(text, table=TABLE), ONLY_INT32).notes == ()


@pytest.mark.parametrize(
    "text",
    [
        "g (float[b,n,4096] x) => (float y) { count = Size(x)  y = Cast <to = 1> (count) }",
        "g (float[b,n,4096] x, int64[3] shape) => (float[?,?,?] y) { y = Reshape(x, shape) }",
        """g (float[h,w] x) => (float y) <int64[2] two = {2, 2}, int64 first = {0}, int64 last = {1}> {
            sizes = Shape(x)  less = Sub(sizes, two)  rows = Gather(less, first)  columns = Gather(less, last)
            count = Mul(rows, columns)  y = Cast <to = 1> (count) }""",
    ],
)
def test_products_of_sizes_convert(text):
    assert lowered(parsed(text), ONLY_INT32).notes == ()


def test_a_limit_beyond_ordinary_inputs_is_stated():
    model = parsed("g (int64[4] a, int64[4] b) => (bool[4] y) { [total] s = Add(a, b)  y = Less(s, a) }")
    (note,) = lowered(model, ONLY_INT32).notes
    assert "±536,870,912" in note
    assert "total may overflow" in note


def test_a_product_that_is_wanted_as_a_float_or_a_bool_is_exact_in_core_ml():
    model = parsed(
        """g (int64[1,4] a, int64[4,1] b) => (float[16] y, bool[4,4] z)
        <int64 one = {1}, int64[1] flat = {-1}> {
            product = Mul(a, b)  row = Reshape(product, flat)  rest = Sub(one, row)
            y = Cast <to = 1> (rest)  z = Cast <to = 9> (product) }"""
    )
    values = np.int64([0, 1, 2**16, -100_000])
    feeds = {"a": values[None], "b": values[:, None]}
    y, z = nk.load(model).convert("coreml", check=False).run(feeds).values()
    expected_y, expected_z = run_onnx(model, feeds)
    np.testing.assert_allclose(y, expected_y, rtol=1e-6)
    np.testing.assert_array_equal(z, expected_z)


def test_a_position_wraps_around_in_its_own_type_before_it_is_used():
    model = parsed(
        """g (uint8[3] x) => (float[3] y) {
            next = Add(x, one)  row = Cast <to = 7> (next)  y = Gather(w, row) }""",
        one=np.uint8(1),
        w=np.arange(200, dtype=np.float32),
    )
    converted(model, {"x": np.uint8([0, 198, 255])}, to="coreml")


def test_the_total_of_a_mask_converts():
    model = parsed("g (int64[b,n] mask) => (float[1,1] y) { s = ReduceSum(mask)  y = Cast <to = 1> (s) }")
    assert "totals" in lowered(model, ONLY_INT32).notes[0]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"]), st.integers(-9, 9))
    ),
)
def test_ranges_hold_every_value_that_onnxruntime_computes(steps):
    steps = [(op, number or 3) for op, number in steps[:5]]
    lines = " ".join(f"v{i + 1} = {op}(v{i}, k{i})" for i, (op, _) in enumerate(steps))
    last = f"v{len(steps)}"
    model = parsed(
        f"g (int8[256] x) => (int64[256] y) {{ v0 = Cast <to = 7> (x)  {lines}  y = Identity({last}) }}",
        **{f"k{i}": np.int64(number) for i, (_, number) in enumerate(steps)},
    )
    graph = lowered(model)
    (values,) = run_onnx(model, {"x": np.arange(-128, 128, dtype=np.int8)})
    low, high = Ranges(graph)[graph.outputs[0]]
    assert low <= values.min() <= values.max() <= high < 2**31


def test_float64_stays_where_the_target_has_the_operators():
    model = parsed(
        "g (double[4] start) => (double[4] y) <double end = {1760000010.25}> { y = Sub(end, start) }"
    )
    graph = lowered(model, replace(TARGET, float64_operators=BUILDERS.keys()))
    (node,) = graph.nodes
    assert node.inputs[0].item() == 1760000010.25
    assert (graph.inputs[0].dtype, node.output.dtype, graph.notes) == (np.float64, np.float64, ())


def test_float64_that_is_computed_in_float32_shows_in_the_interface():
    model = parsed("g (double[4] time) => (double[4] y) { y = Sin(time) }")
    result = nk.load(model).convert("tflite", check=False)
    assert [spec.dtype for spec in result.inputs + result.outputs] == [np.float32, np.float32]
    assert any("float32 now: time" in finding.message for finding in nk.load(model).diagnose("tflite"))


def test_a_float64_input_that_the_source_itself_rounds_keeps_its_type():
    model = parsed("g (double[4] x) => (float[4] y) { rounded = Cast <to = 1> (x)  y = Sin(rounded) }")
    assert converted(model, {"x": np.arange(4.0)}).inputs[0].dtype == np.float64


@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape"),
    [("MatMulInteger", (2, 9001), (9001, 3)), ("ConvInteger", (1, 1001, 4, 4), (3, 1001, 3, 3))],
)
@pytest.mark.parametrize("is_weight_fed", [False, True])
def test_integer_sums_beyond_the_digits_of_float32_are_exact(op, x_shape, w_shape, is_weight_fed):
    random = np.random.default_rng(0)
    x, w = (random.integers(200, 256, shape, np.uint8) for shape in (x_shape, w_shape))
    x[0, :500] = 0  # below the zero point
    feeds = {"x": x, "w": w} if is_weight_fed else {"x": x}
    inputs = ", ".join(f"uint8{list(array.shape)} {name}" for name, array in feeds.items())
    stored = {"zero": np.uint8(3)} | ({} if is_weight_fed else {"w": w})
    model = parsed(f"g ({inputs}) => (y) {{ y = {op}(x, w, zero) }}", **stored)
    result = nk.load(model).convert("tflite", check=False)
    np.testing.assert_array_equal(result.run(feeds)["y"], run_onnx(model, feeds)[0])
