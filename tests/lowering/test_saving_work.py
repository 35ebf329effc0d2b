"""The passes that compute the same with less work, each held against onnxruntime."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lowered import converted, normal, parsed
from support.random_graphs import run_onnx

import nbconvert_kit as nk


def result_shapes(result, *operators):
    found = [operator for operator in result.file.main.operators if operator.op in operators]
    return [operator.outputs[0].spec.shape for operator in found]


def block_then(tail, sizes="2,8", **constants):
    """A transformer's block with two heads, whose result is `block`."""
    return parsed(
        f"""g (float[{sizes},6] x) => (y) {{
            q = MatMul(x, wq)  q2 = Reshape(q, heads)  q3 = Transpose <perm = [0,2,1,3]> (q2)
            k = MatMul(x, wk)  k2 = Reshape(k, heads)  k3 = Transpose <perm = [0,2,3,1]> (k2)
            v = Transpose <perm = [0,2,1,3]> (k2)
            s = MatMul(q3, k3)  p = Softmax(s)  a = MatMul(p, v)
            a2 = Transpose <perm = [0,2,1,3]> (a)  a3 = Reshape(a2, merged)  r = Add(a3, x)
            n = LayerNormalization(r, gain)  h = MatMul(n, wh)  block = Tanh(h)
            {tail}
        }}""",
        **{name: normal(6, 6, seed=seed) for seed, name in enumerate(("wq", "wk", "wh"))},
        heads=[0, 0, 2, 3],
        merged=[0, 0, 6],
        gain=normal(6),
        **constants,
    )


@settings(max_examples=12)
@given(st.sampled_from(["2,8", "n,8", "2,m", "n,m"]), st.integers(0, 7), st.booleans())
def test_only_the_kept_token_goes_through_the_last_block(sizes, token, keeps_axis):
    model = block_then("y = Gather <axis = 1> (block, token)", sizes, token=[token] if keeps_axis else token)
    result = converted(model, {"x": normal(2, 8, 6)})
    assert result_shapes(result, "SOFTMAX")[0][2] == 1


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5), st.integers(1, 3)), min_size=2, max_size=2))
def test_two_slices_of_one_tensor_each_get_their_own_part(cuts):
    constants = {}
    for number, (axis, start, length) in enumerate(cuts):
        start %= (2, 8, 6)[axis]
        constants |= {f"start{number}": [start], f"end{number}": [start + length], f"axis{number}": [axis]}
    tail = """first = Slice(block, start0, end0, axis0)  second = Slice(block, start1, end1, axis1)
        row = Flatten <axis = 0> (first)  other = Flatten <axis = 0> (second)
        y = Concat <axis = 1> (row, other)"""
    converted(block_then(tail, **constants))


@settings(max_examples=25)
@given(
    st.permutations([3, 2, 16]),
    st.permutations(range(5)),
    st.sampled_from(["2,5", "n,5"]),
    st.booleans(),
)
def test_a_layer_that_is_read_in_slices_is_split(channel_shape, perm, sizes, bias):
    axis = perm.index(2 + channel_shape.index(3))
    model = parsed(
        f"""g (float[{sizes},4] x) => (y) {{
            m = MatMul(x, w)  h = {"Add(m, b)" if bias else "Identity(m)"}
            r = Reshape(h, shape)  t = Transpose <perm = {perm}> (r)
            q, k, v = Split <axis = {axis}, num_outputs = 3> (t)
            scaled = Mul(q, scale)  difference = Sub(scaled, k)  y = Max(difference, v)
        }}""",
        w=normal(4, 96),
        b=normal(96),
        shape=[0, 0, *channel_shape],
        scale=np.float32(0.3),
    )
    result = converted(model, {"x": normal(2, 5, 4)})
    assert [shape[-1] for shape in result_shapes(result, "FULLY_CONNECTED")] == [32] * 3


@pytest.mark.parametrize(
    ("first", "second", "outputs", "layers"),
    [
        ((0, 32), (32, 96), "a, b", 2),
        ((0, 32), (32, 96), "a, b, h", 1),
        ((0, 64), (32, 96), "a, b", 1),
        ((0, 4), (4, 96), "a, b", 1),
    ],
    ids=["apart", "also read whole", "overlapping", "narrow"],
)
def test_a_convolution_is_split_only_where_no_work_is_added(first, second, outputs, layers):
    model = parsed(
        f"""g (float[1,3,5,5] x) => ({outputs}) {{
            h = Conv(x, w)  a = Slice(h, start0, end0, axis)  b = Slice(h, start1, end1, axis)
        }}""",
        w=normal(96, 3, 3, 3),
        axis=[1],
        start0=first[:1],
        end0=first[1:],
        start1=second[:1],
        end1=second[1:],
    )
    assert len(result_shapes(converted(model), "CONV_2D")) == layers


def test_a_tensor_that_is_also_read_whole_is_computed_once():
    model = block_then("first = Gather <axis = 1> (block, token)  y = Add(block, first)", token=[0])
    assert result_shapes(converted(model), "TANH") == [(2, 8, 6)]


@settings(max_examples=20)
@given(
    st.sampled_from(['mode = "nearest"', 'mode = "linear"']),
    st.permutations(["large", "x", "other"]),
    st.sampled_from([1, "n"]),
    st.booleans(),
)
def test_channels_are_mixed_before_an_upsampling(mode, parts, batch, bias):
    model = parsed(
        f"""g (float[{batch},40,6,6] x) => (y) {{
            pooled = MaxPool <kernel_shape = [2,2], strides = [2,2]> (x)  other = Tanh(x)
            large = Resize <{mode}> (pooled, , scales)
            joined = Concat <axis = 1> ({", ".join(parts)})
            y = Conv(joined, w{", b" * bias})
        }}""",
        scales=np.float32([1, 1, 2, 2]),
        w=normal(5, 120, 1, 1),
        b=normal(5),
    )
    result = converted(model, {"x": normal(1, 40, 6, 6)})
    [shape] = result_shapes(result, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    assert shape[-1] == 5


@settings(max_examples=20)
@given(st.integers(1, 12), st.sampled_from([1, 3]), st.booleans(), st.booleans())
def test_two_linear_layers_become_one_where_that_is_less_work(middle, taps, first_bias, second_bias):
    model = parsed(
        f"""g (float[1,4,5,5] x) => (y) {{
            h = Conv <pads = [1,1,1,1]> (x, w{", b" * first_bias})
            rows = Reshape(h, shape)  t = Transpose <perm = [0,2,1]> (rows)  m = MatMul(t, v)
            y = {"Add(m, c)" if second_bias else "Identity(m)"}
        }}""",
        w=normal(middle, 4, taps, taps),
        b=normal(middle),
        v=normal(middle, 6),
        c=normal(6),
        shape=[1, middle, -1],
    )
    terms = 4 * taps * taps
    is_less_work = terms * 6 < middle * (terms + 6)
    assert len(result_shapes(converted(model), "CONV_2D", "FULLY_CONNECTED")) == (1 if is_less_work else 2)


@pytest.mark.parametrize(
    ("pool", "positions"),
    [
        ("AveragePool <kernel_shape = [2,2], strides = [2,2]>", 9),
        ("AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]>", None),
        ("AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], count_include_pad = 1>", 36),
        ("GlobalAveragePool", 1),
        ("MaxPool <kernel_shape = [2,2], strides = [2,2]>", 36),
    ],
)
def test_channels_are_mixed_after_an_average(pool, positions):
    model = parsed(
        f"g (float[1,4,6,6] x) => (y) {{ h = Conv(x, w, b)  y = {pool} (h) }}",
        w=normal(3, 4, 1, 1),
        b=normal(3),
    )
    [shape] = result_shapes(converted(model), "CONV_2D")
    assert math.prod(shape[:-1]) == (positions or 9)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(["Add", "Mul"]), st.sampled_from("abcrxz1")), min_size=2, max_size=5)
)
def test_any_run_of_scales_and_shifts_keeps_its_values(steps):
    lines = [f"v{n + 1} = {op}(v{n}, t{operand})" for n, (op, operand) in enumerate(steps)]
    model = parsed(
        f"""g (float[2,3,16] v0) => (y) {{
            tx = Identity(v0)  tr = ReduceMax(v0, last)  {" ".join(lines)}  y = Neg(v{len(steps)})
        }}""",
        last=[2],
        ta=normal(3, 1),
        tb=normal(3, 1, seed=1),
        tc=normal(16),
        tz=np.zeros((3, 16), np.float32),
        t1=np.ones((4, 1, 1, 1), np.float32),
    )
    converted(model)


@pytest.mark.parametrize(
    ("steps", "numbers", "magnitude"),
    [
        ("Mul Mul", (1e20, 1e20), 1e-20),
        ("Mul Mul", (1e-25, 1e-25), 1e30),
        ("Mul Add Mul", (-2, 2, 3e38), 1),
        ("Mul Add Mul", (-2, 3, np.inf), 1),
        ("Mul Add Add Sub", (1.3, 0.3, 1.5 * 2**23, 1.5 * 2**23), 1),
    ],
    ids=["overflow", "underflow", "a mask's number", "infinity", "rounding by a large sum"],
)
def test_extreme_scales_and_shifts_stay_apart(steps, numbers, magnitude):
    lines = [f"v{n + 1} = {op}(v{n}, c{n})" for n, op in enumerate(steps.split())]
    model = parsed(
        f"g (float[2,16] v0) => (v{len(lines)}) {{ {' '.join(lines)} }}",
        **{f"c{n}": np.full((2, 1), number, np.float32) for n, number in enumerate(numbers)},
    )
    feeds = {"v0": np.full((2, 16), magnitude, np.float32)}
    [found] = nk.load(model).convert("tflite", check=False).run(feeds).values()
    np.testing.assert_allclose(found, run_onnx(model, feeds)[0], rtol=1e-6)


def test_a_norm_and_the_scales_behind_it_read_the_tensor_twice():
    model = parsed(
        """g (float[1,3,16] x) => (y) {
            n = InstanceNormalization(x, gain, bias)  s = Mul(n, scale)  t = Add(s, shift)  y = Add(t, zeros)
        }""",
        gain=normal(3),
        bias=normal(3, seed=1),
        scale=normal(3, 1),
        shift=normal(3, 1, seed=1),
        zeros=np.zeros((3, 16), np.float32),
    )
    shapes = result_shapes(converted(model), "ADD", "MUL")
    assert shapes.count((1, 3, 16)) == 3  # one of them is the square for the variance


@pytest.mark.parametrize("body", ["y = Mish(x)", "s = Softplus(x)  t = Tanh(s)  y = Mul(x, t)"])
def test_mish_takes_few_operators_and_keeps_its_small_values(body):
    x = np.linspace(-60, 60, 241, dtype=np.float32)
    result = converted(parsed(f"g (float[241] x) => (y) {{ {body} }}"), {"x": x})
    exact = x * np.tanh(np.logaddexp(x.astype(np.float64), 0))
    np.testing.assert_allclose(result.run({"x": x})["y"], exact, rtol=1e-5)
    assert len(result.file.main.operators) == 8
