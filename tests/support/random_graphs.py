"""Random small ONNX graphs in which most sizes are equal, so that shapes can't reveal a layout mistake."""

import math
import random

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

OPSET = 20


def run_onnx(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def _model(nodes, inputs, outputs, weights, free=()):
    def info(name, value):
        shape = [None if (name, axis) in free else size for axis, size in enumerate(value.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)

    graph = helper.make_graph(
        nodes,
        "random",
        [info(*item) for item in inputs.items()],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9)


class RandomGraph:
    """Each node is run as it is added, and is dropped if onnxruntime rejects it or its values are wild."""

    def __init__(self, seed, steps=10, free_sizes=False):
        self.dice, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights = [], {}
        self.size = self.dice.choice([2, 3, 4, 4, 6])
        self.feeds = {name: self.normal(*self.some_shape()) for name in ("x", "y")}
        self.values = dict(self.feeds)
        makers = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        makers += [self.add_transpose, self.add_conv, self.add_reshape, self.add_binary, self.add_scale] * 2
        last = "x"
        for _ in range(steps):
            x = last if self.dice.random() < 0.8 else self.dice.choice(list(self.values))
            if self.values[x].ndim:
                last = self.dice.choice(makers)(x, self.values[x].shape) or last
        outputs = list(dict.fromkeys([last, self.dice.choice(list(self.values))]))
        self.nodes += [helper.make_node("Identity", [name], [f"out{i}"]) for i, name in enumerate(outputs)]
        axes = [(name, axis) for name, value in self.feeds.items() for axis in range(value.ndim)]
        free = [axis for axis in axes if free_sizes and axis[1] != 1 and self.dice.random() < 0.6]
        self.model = _model(
            self.nodes, self.feeds, [f"out{i}" for i in range(len(outputs))], self.weights, free
        )
        self.expected = [self.values[name] for name in outputs]

    def some_shape(self):
        return [
            self.dice.choice([self.size] * 5 + [1, self.size + 1])
            for _ in range(self.dice.choice([3, 4, 4, 4, 5]))
        ]

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def node(self, op, *inputs, **attributes):
        if any(value is None for value in inputs):
            return None
        name = f"{op}{len(self.nodes)}"
        weights = {f"{name}_{i}": np.asarray(v) for i, v in enumerate(inputs) if not isinstance(v, str)}
        names = [v if isinstance(v, str) else f"{name}_{i}" for i, v in enumerate(inputs)]
        node, feeds = (
            helper.make_node(op, names, [name], name, **attributes),
            {n: self.values[n] for n in names if n in self.values},
        )
        try:
            (value,) = run_onnx(_model([node], feeds, [name], weights), feeds)
        except Exception:
            return None
        if not (0 < value.size < 20_000 and value.ndim <= 7 and 1e-2 < np.abs(value).max() < 50):
            return None
        self.nodes.append(node)
        self.weights |= weights
        self.values[name] = value
        return name

    def axis(self, shape):
        return self.dice.randrange(-len(shape), len(shape))

    def each(self, count, *choices):
        return [self.dice.choice(choices) for _ in range(count)]

    def add_unary(self, x, shape):
        ops = "Relu Sigmoid Tanh Erf Gelu HardSwish HardSigmoid LeakyRelu Elu Softplus Abs Neg Sin Atan Selu"
        return self.node(self.dice.choice(ops.split()), x)

    def add_clip(self, x, shape):
        low, high = self.dice.choice([(0, 6), (-1, 1), (0, 1), (-0.5, 0.7)])
        return self.node("Clip", x, np.float32(low), np.float32(high))

    def add_binary(self, x, shape):
        other = self.dice.choice([name for name, v in self.values.items() if v.ndim == len(shape)] + ["y"])
        return self.node(
            self.dice.choice(["Add", "Sub", "Mul", "Max", "Min"]), *self.dice.sample([x, other], 2)
        )

    def add_scale(self, x, shape):
        axis = self.dice.choice([1 % len(shape), len(shape) - 1, self.axis(shape) % len(shape)])
        sizes = self.dice.choice([(), (shape[axis], *[1] * (len(shape) - 1 - axis)), shape[axis:]])
        constant = np.float32(1 + np.abs(self.normal(*sizes))) * np.float32(self.dice.choice([1, -1]))
        return self.node(self.dice.choice(["Add", "Sub", "Mul", "Mul", "Div", "PRelu"]), x, constant)

    def add_transpose(self, x, shape):
        return self.node("Transpose", x, perm=self.dice.sample(range(len(shape)), len(shape)))

    def add_reshape(self, x, shape):
        at, sizes = self.axis(shape) % len(shape), list(shape)
        match self.dice.choice(["merge", "split", "split", "unit", "shuffle"]):
            case "merge":
                sizes[at : at + 2] = [-1]
            case "split":
                sizes[at : at + 1] = self.dice.sample([self.dice.choice([2, 3, self.size]), -1], 2)
            case "unit":
                return self.node("Unsqueeze", x, np.array([at]))
            case _:
                self.dice.shuffle(sizes)
        return self.node("Reshape", x, np.array(sizes))

    def window(self, count):
        padding = self.dice.choice([{}, {"pads": self.each(2 * count, 0, 1)}, {"pads": [1] * 2 * count}])
        if self.dice.random() < 0.2:
            padding = {"auto_pad": self.dice.choice(["SAME_UPPER", "SAME_LOWER"])}
        return {"kernel_shape": self.each(count, 1, 2, 3, 3), "strides": self.each(count, 1, 1, 2), **padding}

    def add_conv(self, x, shape):
        if not 3 <= len(shape) <= 5:
            return None
        window, group = self.window(len(shape) - 2), self.dice.choice([1, 1, 2, shape[1]])
        if "auto_pad" not in window:
            window["dilations"] = self.each(len(shape) - 2, 1, 1, 1, 2)
        count, op = shape[1] * self.dice.choice([1, 1, 2]), self.dice.choice(["Conv"] * 3 + ["ConvTranspose"])
        sizes = (count, shape[1] // group) if op == "Conv" else (shape[1], count // group)
        weight = self.normal(*sizes, *window["kernel_shape"]) / np.float32(math.prod(window["kernel_shape"]))
        return self.node(
            op, x, weight, *[self.normal(count)] * self.dice.randint(0, 1), group=group, **window
        )

    def add_pool(self, x, shape):
        if not 3 <= len(shape) <= 5:
            return None
        window = self.window(len(shape) - 2)
        if "auto_pad" in window:  # onnxruntime crops where the standard pads by nothing
            window["kernel_shape"] = [
                max(pair) for pair in zip(window["kernel_shape"], window["strides"], strict=True)
            ]
        else:
            window["ceil_mode"] = self.dice.randint(0, 1) or any(
                map(int.__gt__, window["kernel_shape"], shape[2:])
            )
        if self.dice.random() < 0.5:
            return self.node("MaxPool", x, **window)
        return self.node("AveragePool", x, count_include_pad=self.dice.randint(0, 1), **window)

    def add_resize(self, x, shape):
        if len(shape) < 3:
            return None
        coordinates = self.dice.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
        rounding = self.dice.choice(["floor", "round_prefer_floor", "round_prefer_ceil"])
        mode = self.dice.choice(["nearest", "linear", "linear", "cubic"])
        modes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        if self.dice.random() < 0.5:
            return self.node(
                "Resize", x, "", np.float32([1, 1, *self.each(len(shape) - 2, 2, 2, 1.5, 0.5)]), **modes
            )
        return self.node(
            "Resize", x, "", "", np.array([*shape[:2], *self.each(len(shape) - 2, 2, 4, 5, 8)]), **modes
        )

    def add_product(self, x, shape):
        if self.dice.random() < 0.5:
            return self.node("MatMul", x, self.normal(shape[-1], self.size) / np.float32(2))
        return self.node("MatMul", x, self.dice.choice(list(self.values)))

    def add_reduction(self, x, shape):
        op = self.dice.choice(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"])
        axes = self.dice.sample(range(len(shape)), self.dice.randint(1, min(2, len(shape))))
        return self.node(op, x, np.array(axes), keepdims=self.dice.randint(0, 1))

    def add_along_axis(self, x, shape):
        axis = self.axis(shape)
        match self.dice.choice(["Softmax", "LogSoftmax", "CumSum", "Gather", "Concat"]):
            case "CumSum":
                return self.node("CumSum", x, np.array(axis), reverse=self.dice.randint(0, 1))
            case "Gather":
                return self.node(
                    "Gather",
                    x,
                    self.rng.integers(-shape[axis], shape[axis], self.dice.choice([(), 3, (2, 2)])),
                    axis=axis,
                )
            case "Concat":
                return self.node("Concat", x, self.dice.choice([x, *self.values]), axis=axis)
            case op:
                return self.node(op, x, axis=axis)

    def add_norm(self, x, shape):
        if len(shape) < 2 or self.dice.random() < 0.4:
            return self.node(
                "LayerNormalization", x, self.normal(shape[-1]), self.normal(shape[-1]), epsilon=0.05
            )
        scale, bias, mean = (self.normal(shape[1]) for _ in range(3))
        if self.dice.random() < 0.3:
            return self.node("InstanceNormalization", x, scale, bias, epsilon=0.05)
        return self.node("BatchNormalization", x, scale, bias, mean, 0.5 + np.abs(self.normal(shape[1])))

    def add_slice(self, x, shape):
        start, end, step = self.dice.choice(
            [(1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (-2, 0, -1), (-2, 2**63 - 1, 1)]
        )
        return self.node("Slice", x, *(np.array([n]) for n in (start, end, self.axis(shape), step)))

    def add_pad(self, x, shape):
        mode = self.dice.choice(["constant", "constant", "reflect", "edge"])
        amounts = np.array([*self.each(len(shape), 0, 0, 1), *self.each(len(shape), 0, 0, 1)]).reshape(2, -1)
        amounts[:, :2] *= self.dice.randint(0, 1)
        if mode == "reflect" and min(shape) < 2:
            return None
        return self.node("Pad", x, amounts.ravel(), np.float32(self.dice.choice([0, 0, 1.5])), mode=mode)

    def add_repeat(self, x, shape):
        if self.dice.random() < 0.5:
            return self.node("Tile", x, np.array(self.each(len(shape), 1, 1, 1, 2)))
        return self.node("Expand", x, np.array([self.size if size == 1 else 1 for size in shape]))


def assert_agree(actual, expected, tolerance=2e-4):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        assert np.shape(found) == np.shape(wanted)
        scale = np.abs(np.asarray(wanted, float)).max(initial=1e-12)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale)
