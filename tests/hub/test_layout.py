"""`layout=`. Every axis has the same size, so only the graph can tell which holds the channels."""

import numpy as np
import pytest
from support.compared import model_of, spec, weights

import nbconvert_kit as nk

CUBE = (1, 4, 4, 4)
X = weights(*CUBE, seed=1)


def conv(graph, x, channels=4):
    return graph.add("Conv", x, weights(4, channels, 1, 1))


def channels_first():
    def body(graph, x, tokens):
        return [graph.add("Relu", conv(graph, graph.add("Sub", x, 0.5))), graph.add("Neg", tokens)]

    tokens = (1, 4, 4)
    return model_of(body, [spec("x", CUBE), spec("t", tokens)], [spec("y", CUBE), spec("u", tokens)])


def channels_last():
    def body(graph, x):
        y = conv(graph, graph.add("Transpose", x, perm=[0, 3, 1, 2]))
        return graph.add("Transpose", y, perm=[0, 2, 3, 1], output="y")

    return model_of(body, [spec("x", CUBE)], [spec("y", CUBE)])


def test_moves_only_tensors_that_have_channels():
    source = channels_first()
    moved = source.convert("onnx", layout="channels_last")
    expected = source.run({"x": X, "t": X[0, :1]})
    actual = moved.run({"x": X.transpose(0, 2, 3, 1), "t": X[0, :1]})
    np.testing.assert_array_equal(actual["y"], expected["y"].transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(actual["u"], expected["u"])
    assert any("t keeps its layout" in note for note in moved.history[-1].notes)
    assert nk.compare(source, moved, {"x": X, "t": X[0, :1]}).verdict == "agrees"


@pytest.mark.parametrize("layout", ["channels_last", {"x": "channels_last", "h_next": "channels_last"}])
def test_state_moves_with_its_next_value(layout):
    def body(graph, x, h):
        h_next = graph.add("Add", x, h, output="h_next")
        return [conv(graph, h_next), h_next]

    source = model_of(body, [spec("x", CUBE), spec("h", CUBE)], [spec("y", CUBE), spec("h_next", CUBE)])
    moved = source.convert("onnx", layout=layout)
    x = X.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(moved.run({"x": x, "h": x})["h_next"], 2 * x)
    with pytest.raises(nk.ModelError, match="give both the same layout"):
        source.convert("onnx", layout={"h": "channels_last", "h_next": "channels_first"})


def test_by_name():
    source = channels_first()
    moved = source.convert("onnx", layout={"x": "channels_last"})
    actual = moved.run({"x": X.transpose(0, 2, 3, 1), "t": X[0, :1]})
    np.testing.assert_array_equal(actual["y"], source.run({"x": X, "t": X[0, :1]})["y"])


def test_a_layout_that_the_model_has_changes_nothing():
    source = channels_last()
    np.testing.assert_array_equal(
        source.convert("onnx", layout="channels_last").run({"x": X})["y"], source.run({"x": X})["y"]
    )


def test_cancels_the_transposes_of_a_channels_last_source():
    source = channels_last()
    moved = source.convert("onnx", layout="channels_first")
    assert "Transpose" not in moved.summary().op_counts
    actual = moved.run({"x": X.transpose(0, 3, 1, 2)})["y"]
    np.testing.assert_array_equal(actual, source.run({"x": X})["y"].transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("shape", "prepare", "channels", "expected"),
    [
        ((1, 5, 6, 1), lambda g, x: g.add("Reshape", x, [1, 1, 5, 6]), 1, (1, 1, 5, 6)),
        (
            (5, 6, 3),
            lambda g, x: g.add("Unsqueeze", g.add("Transpose", x, perm=[2, 0, 1]), [0]),
            3,
            (3, 5, 6),
        ),
    ],
)
def test_follows_reshapes_that_only_move_unit_axes(shape, prepare, channels, expected):
    source = model_of(
        lambda g, x: conv(g, prepare(g, x), channels), [spec("x", shape)], [spec("y", (1, 4, 5, 6))]
    )
    assert source.convert("onnx", layout="channels_first").inputs[0].shape == expected


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("NHWC", "channels_last"),
        ({"z": "channels_last"}, "no input or output"),
        ({"t": "channels_last"}, "which axis"),
    ],
)
def test_refusals(layout, words):
    with pytest.raises(nk.ModelError, match=words):
        channels_first().convert("onnx", layout=layout)
