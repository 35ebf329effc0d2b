import numpy as np
import pytest
from support.lowered import converted, normal, parsed

IMAGES = [{"x": normal(*shape)} for shape in ((1, 3, 9, 12), (2, 3, 14, 7))]


@pytest.mark.parametrize(
    "body",
    [
        'y = Conv <strides = [2,2], auto_pad = "SAME_UPPER"> (x, w)',
        'y = Conv <strides = [2,2], auto_pad = "SAME_LOWER"> (x, w)',
        "y = Conv <strides = [2,2], pads = [1,1,1,1]> (x, w)",
        "y = ConvTranspose <strides = [2,2], pads = [1,1,1,1], output_padding = [1,1]> (x, w)",
        "y = MaxPool <kernel_shape = [3,3], strides = [2,2], ceil_mode = 1> (x)",
        "y = AveragePool <kernel_shape = [3,3], strides = [2,2], ceil_mode = 1, pads = [1,1,1,1]> (x)",
        'y = Resize <mode = "nearest"> (x, , twice)',
        'y = Resize <mode = "linear"> (x, , uneven)',
        'y = Resize <mode = "cubic"> (x, , uneven)',
        's = Shape(x) c = Conv <strides = [2,2]> (x, w) y = Resize <mode = "linear"> (c, , , s)',
        "s = Shape(x) f = Flatten <axis = 2> (x) m = Softmax(f) y = Reshape(m, s)",
        "s = Shape(x) m = GlobalAveragePool(x) y = Expand(m, s)",
        "y = Trilu(x)",
    ],
)
def test_batch_height_and_width_stay_free(body):
    model = parsed(
        f"g (float[n,3,h,w] x) => (float[?,?,?,?] y) {{ {body} }}",
        w=normal(3, 3, 3, 3),
        twice=np.float32([1, 1, 2, 2]),
        uneven=np.float32([1, 1, 1.5, 0.75]),
    )
    assert converted(model, *IMAGES).inputs[0].shape == (None, 3, None, None)


def test_a_sequence_length_reaches_positions_and_heads():
    model = parsed(
        """g (int64[b,t] ids) => (float[b,2,t,4] y)
        <int64 zero = {0}, int64 one = {1}, int64[2] heads = {2, -1}> {
            s = Shape(ids)  length = Gather(s, one)  steps = Range(zero, length, one)
            words = Gather(table, ids)  places = Gather(table, steps)  sum = Add(words, places)
            shape = Concat <axis = 0> (s, heads)  split = Reshape(sum, shape)
            y = Transpose <perm = [0,2,1,3]> (split)
        }""",
        table=normal(20, 8),
    )
    result = converted(model, {"ids": np.array([[3, 1, -4]])}, {"ids": np.arange(14).reshape(2, 7)})
    assert result.outputs[0].shape == (None, 2, None, 4)


def test_a_shape_that_arrives_as_an_input_may_hold_zero_and_minus_one():
    model = parsed("g (float[2,3,4] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }")
    converted(model, *({"x": normal(2, 3, 4), "shape": np.array(s)} for s in ([0, -1], [-1, 3], [4, 6])))


def test_sizes_that_depend_on_the_data():
    model = parsed(
        """g (float[n] x) => (float[?] y, int64[1,?] at) <float zero = {0}> {
            mask = Greater(x, zero)  y = Compress(x, mask)  at = NonZero(mask)
        }"""
    )
    converted(model, {"x": normal(9)}, {"x": normal(20)}, {"x": -np.ones(3, np.float32)})
