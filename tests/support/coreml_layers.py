"""Neural network layers that Apple's converter doesn't write for the MIL operators in the tests.

Apple's builder makes each, and the expected value follows the formula in its documentation of the layer.
"""

import numpy as np
from coremltools.models import datatypes
from coremltools.models.neural_network import NeuralNetworkBuilder

import nbconvert_kit as nk

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 2, 3, 4, 5)).astype(np.float32)
ROW, CHANNELS = X[0, 0, 0], Y[0, :, 0, 0]
PLANES = CHANNELS.reshape(3, 1, 1)


def normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def reduced(axis, mode, function):
    axes = tuple("CHW".index(letter) + 1 for letter in axis)
    expected = function(abs(X), axis=axes if len(axes) > 1 else axes[0], keepdims=True)
    return "reduce", [abs(X)], {"axis": axis, "mode": mode}, expected


def deconvolved(asymmetry, kept):
    """A kernel of 1 by 2 covers one column more than "same" keeps."""
    arguments = {"kernel_channels": 1, "output_channels": 1, "groups": 1, "height": 1, "width": 2}
    arguments |= {"stride_height": 1, "stride_width": 1, "border_mode": "same", "is_deconv": True}
    arguments |= {"W": np.float32([2, 3]).reshape(1, 2, 1, 1), "b": None, "has_bias": False}
    arguments["same_padding_asymmetry_mode"] = asymmetry
    return (
        "convolution",
        [ROW.reshape(1, 1, 1, 5)],
        arguments,
        np.convolve(ROW, [2, 3])[None, None, None, kept],
    )


# The name of the builder's method, the inputs, its other arguments, and the result.
LAYER_CASES = [
    ("acosh", [abs(X) + 1], {}, np.arccosh(abs(X) + 1)),
    ("tanh", [X], {}, np.tanh(X)),
    ("reshape", [X], {"target_shape": (6, 2, 5), "mode": 0}, X.reshape(2, 6, 2, 5)),
    (
        "reshape",
        [X],
        {"target_shape": (6, 2, 5), "mode": 1},
        np.moveaxis(np.moveaxis(X, 1, 3).reshape(2, 2, 5, 6), 3, 1),
    ),
    ("split", [X], {"output_names": ["first", "y", "last"]}, X[:, 1:2]),
    ("asinh", [X], {}, np.arcsinh(X)),
    ("pow_broadcastable", [abs(X), ROW], {}, abs(X) ** ROW),
    ("elementwise", [X, Y], {"mode": "AVE"}, (X + Y) / 2),
    ("elementwise", [X, Y], {"mode": "MAX"}, np.maximum(X, Y)),
    ("elementwise", [X, Y], {"mode": "MIN"}, np.minimum(X, Y)),
    (
        "elementwise",
        [X[..., :1, :1], Y[..., :1, :1]],
        {"mode": "DOT"},
        (X * Y)[..., :1, :1].sum(1, keepdims=True),
    ),
    ("bias", [X], {"b": CHANNELS, "shape_bias": [3]}, X + PLANES),
    (
        "scale",
        [X],
        {"W": CHANNELS, "b": Y[0], "has_bias": True, "shape_scale": [3], "shape_bias": [3, 4, 5]},
        X * PLANES + Y[0],
    ),
    ("broadcast_to_dynamic", [ROW, np.float32([2, 5])], {}, np.stack([ROW, ROW])),
    ("broadcast_to_like", [ROW, X], {}, np.broadcast_to(ROW, X.shape)),
    ("broadcast_to_static", [ROW], {"output_shape": [2, 5]}, np.stack([ROW, ROW])),
    ("fill_like", [X], {"value": 2}, np.full_like(X, 2)),
    ("fill_static", [], {"output_shape": [2, 3], "value": 2}, np.full((2, 3), 2)),
    ("range_static", [], {"start": 1, "end": 8, "step": 3}, np.array([1, 4, 7])),
    ("load_constant", [], {"constant_value": X[0], "shape": [3, 4, 5]}, X[None, :1]),
    (
        "embedding",
        [np.float32([4, 0]).reshape(2, 1, 1, 1)],
        {"W": X[0, 0], "b": None, "input_dim": 5, "output_channels": 4, "has_bias": False},
        X[0, 0].T[[4, 0]].reshape(2, 4, 1, 1),
    ),
    ("global_pooling3d", [X[None]], {"pooling_type": "MAX"}, X[None].max((2, 3, 4), keepdims=True)),
    ("global_pooling3d", [X[None]], {"pooling_type": "AVERAGE"}, X[None].mean((2, 3, 4), keepdims=True)),
    (
        "layer_normalization",
        [X],
        {"normalized_shape": [5], "gamma": ROW, "beta": -ROW},
        normalised(X, -1) * ROW - ROW,
    ),
    ("mvn", [X], {"across_channels": True}, normalised(X, (1, 2, 3))),
    ("mvn", [X], {"across_channels": False}, normalised(X, (2, 3))),
    ("softmax_nd", [X], {"axis": 2}, np.exp(X) / np.exp(X).sum(2, keepdims=True)),
    ("lower_triangular", [X], {"k": 1}, np.tril(X, 1)),
    ("upper_triangular", [X], {"k": 1}, np.triu(X, 1)),
    ("permute", [X], {"dim": (0, 3, 1, 2)}, X.transpose(0, 3, 1, 2)),
    ("sequence_repeat", [X], {"nrep": 2}, np.concatenate([X, X])),
    ("rank_preserving_reshape", [X], {"output_shape": [0, -1, 2, 0]}, X.reshape(2, 6, 2, 5)),
    ("reshape_dynamic", [X, np.float32([6, 20])], {}, X.reshape(6, 20)),
    ("reshape_like", [X, Y.reshape(6, 20)], {}, X.reshape(6, 20)),
    ("slice_by_size", [X, np.float32([1])], {"axis": 2, "size": 2}, X[:, :, 1:3]),
    (
        "slice_dynamic",
        [ROW, np.float32([1]), np.float32([4])],
        {
            "end_ids": [0],
            "strides": [2],
            "begin_masks": [False],
            "end_masks": [False],
            "squeeze_masks": [False],
        },
        ROW[1:4:2],
    ),
    deconvolved("BOTTOM_RIGHT_HEAVY", slice(0, 5)),
    deconvolved("TOP_LEFT_HEAVY", slice(1, 6)),
    reduced("C", "sum", np.sum),
    reduced("HW", "avg", np.mean),
    reduced("W", "prod", np.prod),
    reduced("H", "max", np.max),
    reduced("CHW", "min", np.min),
    reduced("C", "argmax", np.argmax),
    reduced("C", "L1", np.sum),
    reduced("C", "L2", np.linalg.norm),
    reduced("C", "sumsquare", lambda x, **axes: np.sum(x * x, **axes)),
    reduced("C", "logsum", lambda x, **axes: np.sum(np.log(x + 1e-6), **axes)),
]


def check_layer(method, inputs, arguments, expected):
    """The model of this one layer, which must compute `expected`."""
    feeds = {f"x{index}": x for index, x in enumerate(inputs or [ROW])}
    features = [(name, datatypes.Array(*x.shape)) for name, x in feeds.items()]
    builder = NeuralNetworkBuilder(features, [("y", None)], disable_rank5_shape_mapping=True)
    if inputs:
        arguments = arguments | ({"input_names": list(feeds)} if len(inputs) > 1 else {"input_name": "x0"})
    if "output_names" not in arguments:
        arguments = arguments | {"output_name": "y"}
    getattr(builder, f"add_{method}")(name=method, **arguments)
    model = nk.load(builder.spec)
    (result,) = model.run(feeds).values()
    assert result.shape == expected.shape, method
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5, err_msg=method)
    return model
