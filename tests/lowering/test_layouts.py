import dataclasses

import numpy as np
from support.lowered import converted, lowered, normal, operators, parsed

from nbconvert_kit.formats.tflite.write import TARGET


def moved_elements(model, target=TARGET):
    return sum(np.prod(node.output.shape) for node in lowered(model, target).nodes if node.op == "Transpose")


def test_transposes_around_channels_last_layers_cancel():
    model = parsed(
        """g (float[1,4,4,4] x) => (float[1,4,4,4] y) {
            a = Transpose <perm = [0,3,1,2]> (x)  b = Conv <pads = [1,1,1,1]> (a, w)
            c = Transpose <perm = [0,2,3,1]> (b)  d = MatMul(c, m)  e = Transpose <perm = [0,3,1,2]> (d)
            f = Add(e, a)  g = Conv <pads = [1,1,1,1]> (f, w)  y = Transpose <perm = [0,2,3,1]> (g)
        }""",
        w=normal(4, 4, 3, 3),
        m=normal(4, 4),
    )
    assert moved_elements(model) == 0
    converted(model)


def test_a_transpose_moves_to_where_the_tensor_is_smallest():
    model = parsed(
        """g (float[1,4,4,4] x) => (float[1,16,40,40] y) <int64[4] repeats = {1,4,10,10}> {
            c = Conv(x, w)  t = Tile(c, repeats)  y = Sigmoid(t)
        }""",
        w=normal(4, 4, 1, 1),
    )
    assert moved_elements(model) == 2 * 4**3
    converted(model)


def test_flatten_before_a_dense_layer_reorders_the_weights_instead():
    model = parsed(
        "g (float[2,1,5,5] x) => (float[2,7] y) { c = Conv(x, w) f = Flatten(c) y = MatMul(f, m) }",
        w=normal(3, 1, 3, 3),
        m=normal(27, 7),
    )
    assert moved_elements(model) == 0
    converted(model)


def test_a_channels_first_target_needs_no_transposes():
    model = parsed("g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Conv(x, w) }", w=normal(4, 4, 1, 1))
    assert operators(model, dataclasses.replace(TARGET, channels_last=False)) == {"Conv": 1}


def test_no_tensor_is_left_above_the_targets_rank():
    model = parsed(
        """g (float[128] x) => (float[128] y) <int64[7] deep = {2,2,2,2,2,2,2}, int64[1] flat = {-1}> {
            a = Reshape(x, deep)  b = Transpose <perm = [6,4,2,0,5,3,1]> (a)
            c = Mul(b, w)  d = Softmax <axis = 3> (c)  y = Reshape(d, flat)
        }""",
        w=normal(2, 1, 2, 1, 2, 1, 2),
    )
    graph = lowered(model, dataclasses.replace(TARGET, max_rank=4, max_ranks={}))
    assert max(node.output.rank for node in graph.nodes) <= 4
    converted(model)
