"""The values at which LiteRT's own kernels differ from the source's, or that it has no kernel for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lowered import normal, parsed
from support.random_graphs import run_onnx
from support.tflite_files import in_litert

import nbconvert_kit as nk
from nbconvert_kit.formats import registry


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    def write(model):
        converted = nk.load(model).convert("tflite", check=False)
        path = tmp_path_factory.mktemp("tflite") / "model.tflite"
        converted.file.save(path)
        return path

    return write


def operators(path):
    return nk.load(path).summary().op_counts


def integers(dtype):
    limits = np.iinfo(dtype)
    return st.one_of(st.integers(int(limits.min), int(limits.max)), st.integers(max(limits.min, -9), 9))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32"])
def test_wide_integers_are_exact(written, dtype):
    path = written(
        parsed(
            f"""g ({dtype}[n] a, {dtype}[n] b) => (quotient, rest, is_less, larger, best, rounded) {{
                quotient = Div(a, b)  rest = Mod(a, b)  is_less = Less(a, b)  larger = Max(a, b)
                best = ArgMax(a)  rounded = Cast <to = 1> (a)
            }}"""
        )
    )
    least = np.iinfo(dtype).min

    @settings(max_examples=60)
    @given(st.lists(st.tuples(integers(dtype), integers(dtype).filter(bool)), min_size=1, max_size=8))
    def check(pairs):
        pairs = [(a, b) for a, b in pairs if (a, b) != (least, -1)] or [(1, 1)]
        a, b = (np.array(column, dtype) for column in zip(*pairs, strict=True))
        found = in_litert(path, a=a, b=b)
        towards_zero = [abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in pairs]
        assert found["quotient"].tolist() == towards_zero
        assert found["rest"].tolist() == [a % b for a, b in pairs]
        assert found["is_less"].tolist() == [a < b for a, b in pairs]
        assert found["larger"].tolist() == [max(pair) for pair in pairs]
        assert found["best"].tolist() == [a.argmax()]
        np.testing.assert_allclose(found["rounded"], a.astype(np.float32), 2e-7)

    check()


def test_sizes_are_divided_in_one_operator(written):
    model = parsed("g (float[n] x) => (y) { s = Shape(x)  y = Div(s, two) }", two=np.int64([2]))
    assert operators(written(model))["FLOOR_DIV"] == 1


def test_integer_powers(written):
    path = written(parsed("g (int64[7] a, int64[7] b) => (y) { y = Pow(a, b) }"))
    found = in_litert(path, a=np.int64([3, -2, 0, 1, -1, -1, 7]), b=np.int64([39, 63, 0, -5, -3, 1000, -1]))
    assert found["y"].tolist() == [3**39, -(2**63), 1, 1, -1, 1, 0]


@pytest.mark.parametrize(("reduction", "merge"), [("add", np.add), ("max", np.maximum)])
def test_scattered_int64(written, reduction, merge):
    model = parsed(
        f"""g (int64[4] x, int64[5,1] at, int64[5] updates) => (y) {{
            y = ScatterND <reduction = "{reduction}"> (x, at, updates)
        }}"""
    )
    x, rows = np.int64([1, 2**40, 3, 4]), np.int64([3, 0, 3, 1, 0])
    updates = np.int64([2**50, -7, 2**50 + 1, 2**33, 2**61])
    found = in_litert(written(model), x=x, at=rows[:, None], updates=updates)["y"]
    merge.at(x, rows, updates)
    np.testing.assert_array_equal(found, x)


def test_floats_become_uint64_beyond_int64(written):
    path = written(parsed("g (float[3] x) => (y) { y = Cast <to = 13> (x) }"))
    assert in_litert(path, x=np.float32([5.7, 2**63, 3 * 2**62]))["y"].tolist() == [5, 2**63, 3 * 2**62]


def test_float64_timestamps_keep_their_seconds(written):
    model = parsed(
        """g (double[n,2] end, double[m,1] start) => (y) {
            gap = Sub(end, start)  turned = Transpose(gap)  y = Abs(turned)
        }"""
    )
    end, start = 1.76e9 + np.float64([[10, 0.25], [1, 7]]), np.full((1, 1), 1.76e9 + 2)
    assert in_litert(written(model), end=end, start=start)["y"].tolist() == [[8, 1], [1.75, 5]]


def test_roots_and_logarithms_at_zero_and_infinity(written):
    model = parsed(
        "g (float[3] x) => (inverse, power, log) { r = Sqrt(x)  inverse = Reciprocal(r)"
        "  power = Pow(x, half)  log = Log(x) }",
        half=np.float32(-0.5),
    )
    found = in_litert(written(model), x=np.float32([0, 4, np.inf]))
    np.testing.assert_allclose([found["inverse"], found["power"]], [[np.inf, 0.5, 0]] * 2, 1e-6)
    np.testing.assert_allclose(found["log"], [-np.inf, np.log(4), np.inf], 1e-6)


def test_powers_of_negative_and_infinite_numbers(written):
    model = parsed(
        "g (float[6] x, float[6] n) => (y, z) { y = Pow(x, n)  z = Pow(x, four) }", four=np.float32(4)
    )
    x, n = np.float32([-0.5, -2, -np.inf, -np.inf, -2, -2]), np.float32([np.inf, np.inf, 0.5, 3, 3, 0.5])
    found = in_litert(written(model), x=x, n=n)
    np.testing.assert_allclose(found["y"], [0, np.inf, np.inf, -np.inf, -8, np.nan], 1e-6)
    np.testing.assert_allclose(found["z"], x**4, 1e-6)


def test_a_norm_keeps_its_one_operator_for_the_root(written):
    model = parsed("g (float[2,8] x) => (y) { y = LayerNormalization(x, scale) }", scale=normal(8))
    assert operators(written(model))["RSQRT"] == 1


def test_suppression_with_ties_and_flat_boxes(written):
    model = parsed(
        """g (float[1,n,4] boxes, float[1,1,n] scores, float[1] iou) => (int64[k,3] y) {
            y = NonMaxSuppression(boxes, scores, most, iou, least)
        }""",
        most=np.int64([9]),
        least=np.float32([0]),
    )
    converted = nk.load(model).convert("tflite", check=False)
    random = np.random.default_rng(0)
    calls = [
        {
            "boxes": random.integers(0, 4, (1, count, 4)).astype(np.float32),
            "scores": random.integers(0, 3, (1, 1, count)).astype(np.float32),
            "iou": np.float32([iou]),
        }
        for count in (1, 1, 5, 12, 40)
        for iou in (0, 0.25, 1 / 3, 0.5, 1)
    ]
    for feeds, found in zip(calls, registry.runtime(converted.file).run_saved(calls), strict=True):
        np.testing.assert_array_equal(found["y"], run_onnx(model, feeds)[0])


def test_a_slice_that_ends_at_the_start_is_empty(written):
    text = "g (float[n] x) => (y) { s = Slice(x, zero, zero)  y = Concat <axis = 0> (s, x) }"
    model = parsed(text, zero=np.int64([0]))
    assert in_litert(written(model), x=normal(3))["y"].shape == (3,)


def test_a_branch_need_only_fit_the_sizes_that_take_it(written):
    model = parsed(
        """g (float[n,4] x) => (float[?,2] y) <int64 zero = {0}, int64 three = {3}, int64[2] rows = {-1, 6}> {
            shape = Shape(x)  n = Gather(shape, zero)  rest = Mod(n, three)  fits = Equal(rest, zero)
            y = If(fits) <then_branch = t () => (float[?,2] a) { r = Reshape(x, rows)  a = MatMul(r, w) },
                          else_branch = e () => (float[?,2] b) { b = MatMul(x, v) }>
        }""",
        w=normal(6, 2),
        v=normal(4, 2),
    )
    path = written(model)
    for x in (normal(3, 4), normal(2, 4)):
        np.testing.assert_allclose(in_litert(path, x=x)["y"], run_onnx(model, {"x": x})[0], 1e-5)


@pytest.mark.parametrize("sizes", [(40_000,), (200, 200)])
def test_a_norm_over_many_positions_stays_precise(written, sizes):
    free, ones = ",".join("?" * len(sizes)), (1,) * len(sizes)
    model = parsed(
        f"""g (float[1,8,{free}] x) => (y) {{
            c = Conv(x, w)  n = InstanceNormalization(c, scale, shift)  y = Conv(n, w)
        }}""",
        w=np.eye(8, dtype=np.float32).reshape(8, 8, *ones),
        scale=np.ones(8, np.float32),
        shift=np.zeros(8, np.float32),
    )
    x = normal(1, 8, *sizes) * (normal(*sizes, seed=1) > 1) + np.float32(0.3)  # mostly silence
    axes, exact = tuple(range(2, x.ndim)), np.float64(x)
    expected = (exact - exact.mean(axes, keepdims=True)) / np.sqrt(exact.var(axes, keepdims=True) + 1e-5)
    found = in_litert(written(model), x=x)["y"]
    assert abs(found - expected).max() < 2e-6 * abs(expected).max()


def test_a_pool_over_a_flat_picture_stays_precise(written):
    model = parsed(
        "g (float[1,8,300,300] x) => (y) { c = Conv(x, w)  r = Relu(c)  y = GlobalAveragePool(r) }",
        w=np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1),
    )
    colour = abs(normal(1, 8, 1, 1))
    found = in_litert(written(model), x=np.tile(colour, (300, 300)))["y"]
    np.testing.assert_allclose(found, colour, 1e-5)
