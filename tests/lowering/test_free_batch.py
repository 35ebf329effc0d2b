"""A freed batch must give, for each sample, what the source gives for that sample alone."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compared import model_of, spec, weights

from nbconvert_kit.formats import registry
from nbconvert_kit.formats.keras.write import TARGET
from nbconvert_kit.lowering.free_batch import with_free_batch
from nbconvert_kit.lowering.pipeline import lower

SHAPE = (1, 2, 2, 2)


def step(graph, x, shape, kind, axis):
    """One operator along `axis`, which may well be the one that looks like a batch."""
    add, axis = graph.add, axis % len(shape)

    def resized(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    match kind:
        case "transpose":
            order = np.roll(range(len(shape)), axis + 1).tolist()
            return add("Transpose", x, perm=order), tuple(shape[a] for a in order)
        case "flatten":
            return add("Flatten", x, axis=axis), (int(np.prod(shape[:axis])), int(np.prod(shape[axis:])))
        case "softmax":
            return add("Softmax", x, axis=axis), shape
        case "centre":
            return add("Sub", x, add("ReduceMax", x, keepdims=0)), shape
        case "sum":
            return add("Add", x, add("ReduceSum", x, [axis])), shape
        case "token":
            return add("Concat", weights(*resized(1)), x, axis=axis), resized(shape[axis] + 1)
        case "pad":
            return add("Pad", x, [1, 0], None, [axis]), resized(shape[axis] + 1)
        case "slice":
            return add("Slice", x, [-1], [9], [axis]), resized(1)
        case "best":
            return add("GatherElements", x, add("ArgMax", x, axis=axis), axis=axis), resized(1)
        case "conv" if len(shape) == 4:
            return add("Conv", x, weights(2, shape[1], 3, 3), pads=[1] * 4), (shape[0], 2, *shape[2:])
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return add("Tanh", add("MatMul", x, add("Transpose", x, perm=order))), (*shape[:-1], shape[-2])


KINDS = ["transpose", "flatten", "softmax", "centre", "sum", "token", "pad", "slice", "best", "conv", "gram"]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 3)), min_size=2, max_size=5))
def test_each_sample_is_computed_alone(steps):
    def body(graph, x):
        y, shape = x, SHAPE
        for kind, axis in steps:
            y, shape = step(graph, y, shape, kind, axis)
        return graph.add("Reshape", y, [1, -1])

    source, batch = model_of(body, [spec("x", SHAPE)], [spec("y", (1, None))]), weights(3, *SHAPE[1:], seed=3)
    result = source.convert("keras", check=False).run({"x": batch})["y"]
    expected = [
        result["y"][0] for result in registry.runtime(source.file).run([{"x": row[None]} for row in batch])
    ]
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


def test_a_result_without_a_batch_axis_keeps_the_size():
    source = model_of(
        lambda graph, x: graph.add("Flatten", x, axis=2), [spec("x", SHAPE)], [spec("y", (2, 4))]
    )
    assert with_free_batch(lower(source.file, TARGET)) is None
