"""What the writer emits, proven without our reader, whose mistakes could cancel the writer's.

Apple's value inference computes each program that it can. An operator that has no value inference must get
the parameters that Apple's own converter gives it for the same TensorFlow or PyTorch operator.
"""

import ast
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import tensorflow as tf
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry
from support.apple import accepted_operators, apple_convert, computed_by_apple, inferred, loaded_by_apple
from support.coreml import from_text

from nbconvert_kit.formats.coreml import from_graph, op_names
from nbconvert_kit.formats.coreml.from_graph.neural import SAMPLING_MODES
from nbconvert_kit.formats.coreml.from_graph.program import LATER_PARAMETERS
from nbconvert_kit.formats.coreml.from_graph.walk import TARGET
from nbconvert_kit.lowering import pipeline

pytestmark = pytest.mark.filterwarnings("ignore")  # of the converter, about itself
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


EDGES = np.float32([-30, -2.5, -1.5, -1, -0.5, -1e-7, 0, 1e-30, 1e-13, 0.3, 0.5, 1, 1.5, 2.5, 7, 30])
INTEGERS = np.int32([-(2**31), -(2**24) - 1, -7, -3, 0, 2, 3, 2**24 + 1, 2**31 - 1])
TRUTHS = np.array([False, True])
IMAGE = floats(1, 4, 7, 6)
ONNX_TYPES = {"float32": "float", "float64": "double"}


def source_of(body, feeds, weights=None, free=False):
    """An ONNX model whose output is `y`. With `free`, all sizes are free."""
    inputs = []
    for name, value in feeds.items():
        sizes = [f"{name}{axis}" if free else str(size) for axis, size in enumerate(value.shape)]
        shape = f"[{','.join(sizes)}]" if sizes else ""
        inputs.append(f"{ONNX_TYPES.get(value.dtype.name, value.dtype.name)}{shape} {name}")
    return from_text(f"({', '.join(inputs)}) => (y) {{ {body} }}", **(weights or {}))


def assert_same(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == expected.shape
    if expected.dtype.kind == "f":
        defined = ~np.isnan(expected)
        np.testing.assert_allclose(np.asarray(actual)[defined], expected[defined], rtol=tolerance, atol=1e-6)
    else:
        np.testing.assert_array_equal(actual, expected)


# The tables that the reader and the writer share. A new entry is tested without further ado.


@pytest.mark.parametrize(("op", "kind"), op_names.UNARY.items())
def test_a_shared_unary_name_means_the_same_to_apple(op, kind):
    x = TRUTHS if op == "Not" else EDGES
    with np.errstate(all="ignore"):
        assert_same(*inferred(kind, {"x": x}), source_of(f"y = {op}(x)", {"x": x}).run(x)["y"])


@pytest.mark.parametrize(("op", "kind"), op_names.BINARY.items())
def test_a_shared_binary_name_means_the_same_to_apple(op, kind):
    operands = TRUTHS if kind.startswith("logical") else EDGES
    feeds = {"a": operands[:, None], "b": operands[None]}
    with np.errstate(all="ignore"):
        (actual,) = inferred(kind, {"x": feeds["a"], "y": feeds["b"]})
    assert_same(actual, source_of(f"y = {op}(a, b)", feeds).run(feeds)["y"])


@pytest.mark.parametrize(("op", "kind"), op_names.REDUCTIONS.items())
def test_a_shared_reduction_means_the_same_to_apple(op, kind):
    x = IMAGE + 1
    expected = source_of(f"y = {op}(x, axes)", {"x": x}, {"axes": [1, 3]}).run(x)["y"]
    assert_same(*inferred(kind, {"x": x, "axes": [1, 3], "keep_dims": True}), expected)


# Programs that Apple's value inference computes.


def case(kinds, body, weights=None, *, free=False, **feeds):
    """`kinds` are the MIL operators that the package must hold."""
    return pytest.param(set(kinds.split()), body, weights, free, feeds, id=kinds.replace(" ", "-"))


def on_edges(kinds, body, **weights):
    return case(kinds, body, {name: np.float32(value) for name, value in weights.items()}, x=EDGES)


def pairs(kinds, body, operands):
    return case(kinds, body, a=operands[:, None], b=operands[None])


LOOP = """y = Loop(n, , x) <body = step (int64 i, bool go, float[16] v) => (on, u) {
    on = Identity(go)
    first = Gather(v, i)
    is_negative = Less(first, zero)
    u = If(is_negative) <
        then_branch = a () => (float[16] p) { p = Add(v, one) },
        else_branch = b () => (float[16] q) { q = Mul(v, x) }
    >
}>"""
MATRIX, DIVISORS = IMAGE[0, 0], np.int32([[3], [-3], [1], [2**24 + 1]])
INFERRED = [
    *[
        on_edges(op_names.UNARY[op], f"y = {op}(x)")
        for op in (
            *("Abs", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Relu", "Sigmoid", "Sign", "Sin"),
            *("Softplus", "Sqrt", "Tanh"),
        )
    ],
    *[
        pairs(op_names.BINARY[op], f"y = {op}(a, b)", EDGES)
        for op in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")
    ],
    *[pairs(op_names.BINARY[op], f"y = {op}(a, b)", INTEGERS) for op in ("Equal", "Less", "LessOrEqual")],
    *[pairs(op_names.BINARY[op], f"y = {op}(a, b)", TRUTHS) for op in ("And", "Or")],
    *[
        case(op_names.REDUCTIONS[op], f"y = {op}(x, axes)", {"axes": [1, 3]}, x=IMAGE)
        for op in ("ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd", "ReduceSum")
    ],
    *[
        case(f"reduce_{op.lower()}", f"y = {op}<axis=1>(x)", x=np.float32([[1, 3, 3, 0, 0]]))
        for op in ("ArgMax", "ArgMin")
    ],
    case("logical_not cast", "y = Not(x)", x=TRUTHS),
    on_edges("log", "y = Log(x)"),
    on_edges("rsqrt", "root = Sqrt(x) y = Reciprocal(root)"),
    on_edges("real_div", "y = Reciprocal(x)"),
    on_edges("mul", "y = Neg(x)"),
    on_edges("floor", "y = Round(x)"),
    on_edges("cast", "y = Cast<to=6>(x)"),
    on_edges("cast", "half = Cast<to=10>(x) y = Cast<to=1>(half)"),
    on_edges("sub", "y = Mod<fmod=1>(x, d)", d=-0.75),
    on_edges("elu", "y = Elu(x)"),
    on_edges("leaky_relu", "y = LeakyRelu<alpha=0.3>(x)"),
    on_edges("gelu", "y = Gelu(x)"),
    on_edges("gelu", 'y = Gelu<approximate="tanh">(x)'),
    on_edges("sigmoid_hard", "y = HardSwish(x)"),
    on_edges("relu6", "y = Clip(x, low, high)", low=0, high=6),
    on_edges("clip", "y = Clip(x, low, high)", low=-1, high=2),
    on_edges("maximum", "y = Clip(x, low)", low=-1),
    on_edges("minimum", "y = Clip(x, , high)", high=2),
    on_edges("minimum", "y = Clip(x, low, high)", low=2, high=-1),
    on_edges("select fill", "below = Less(x, a) y = Where(below, a, b)", a=0.5, b=2),
    case("floor_div", "y = Div(x, d)", {"d": DIVISORS}, x=INTEGERS[1:]),
    case("floor_div", "y = Mod(x, d)", {"d": DIVISORS}, x=INTEGERS),
    *[pairs("sub", "y = Sub(a, b)", np.array([0, 1, 200], dtype)) for dtype in (np.uint8, np.uint16)],
    pairs("mul", "y = Mul(a, b)", np.int8([-128, -3, 100])),
    case("prelu", "y = PRelu(x, slope)", {"slope": floats(4, 1, 1)}, x=IMAGE),
    case("softmax", "y = Softmax<axis=1>(x)", x=IMAGE),
    case("cumsum", "y = CumSum(x, axis)", {"axis": 2}, x=IMAGE),
    case("topk", "best, y = TopK(x, k)", {"k": [2]}, x=IMAGE),
    case("argsort slice_by_size gather_along_axis", "y, places = TopK(x, k)", x=MATRIX, k=np.int64([2])),
    case("matmul", "y = MatMul(a, b)", a=MATRIX, b=floats(6, 2)),
    case("matmul", "y = Gemm<transB=1>(a, b)", a=MATRIX, b=floats(2, 6)),
    case("linear", "y = Gemm(x, w, b)", {"w": floats(6, 2), "b": floats(2)}, x=MATRIX),
    case(
        "layer_norm",
        "y = LayerNormalization<epsilon=1e-7>(x, w, b)",
        {"w": floats(6), "b": floats(6)},
        x=IMAGE * 1e-3,
    ),
    case("reshape shape gather concat", "y = Flatten<axis=2>(x)", free=True, x=IMAGE),
    case("concat", "y = Shape(x)", free=True, x=IMAGE),
    case("squeeze", "y = ReduceSum<keepdims=0>(x)", x=MATRIX),
    case("concat", "y = Concat<axis=1>(a, b)", a=MATRIX, b=floats(7, 2)),
    case("transpose", "y = Transpose<perm=[1,3,0,2]>(x)", x=IMAGE),
    case(
        "slice_by_index",
        "y = Slice(x, a, b, axes, steps)",
        {"a": [1, -5], "b": [99, -1], "axes": [2, 3], "steps": [2, 1]},
        x=IMAGE,
    ),
    case("reverse", "y = Slice(x, a, b, axes, a)", {"a": [-1], "b": [-99], "axes": [2]}, x=IMAGE),
    case(
        "pad", "y = Pad(x, pads, value)", {"pads": [0, 1, 2, 0, 3, 0, 1, 2], "value": np.float32(3)}, x=IMAGE
    ),
    case("pad", 'y = Pad<mode="reflect">(x, pads)', {"pads": [0, 0, 2, 0, 0, 0, 1, 3]}, x=IMAGE),
    case("concat", "y = Pad(x, pads, value)", {"pads": [1, 2], "value": INTEGERS[1]}, x=INTEGERS),
    case("tile", "y = Tile(x, repeats)", {"repeats": [2, 3]}, x=MATRIX),
    case("tile floor_div", "y = Expand(x, shape)", {"shape": [2, 1, 3]}, free=True, x=MATRIX[:, :1]),
    case("range_1d", "y = Range(start, x, step)", {"start": 1, "step": 2}, x=np.array(8)),
    case("gather", "y = Gather<axis=1>(x, i)", x=MATRIX, i=np.int64([[-1, 0], [2, -6]])),
    case("non_zero", "y = NonZero(x)", x=EDGES),
    case("identity", "y = Identity(x)", x=EDGES),
    case("while_loop cond", LOOP, {"zero": np.float32(0), "one": np.float32(1)}, x=EDGES, n=np.array(4)),
]


@pytest.mark.parametrize(("kinds", "body", "weights", "free", "feeds"), INFERRED)
def test_apple_computes_from_the_package_what_onnxruntime_does_from_the_source(
    kinds, body, weights, free, feeds
):
    source = source_of(body, feeds, weights, free)
    expected = source.run(feeds)["y"]
    for system in ("iOS15", "iOS18") if kinds & LATER_PARAMETERS.keys() else ("iOS15",):
        package = source.convert("coreml", check=False, minimum_deployment_target=system)
        assert kinds <= set(accepted_operators(package))
        declared = {spec.name: np.atleast_1d(feeds[spec.name]).astype(spec.dtype) for spec in package.inputs}
        assert_same(computed_by_apple(loaded_by_apple(package)[1], declared)["y"], expected)
        assert_same(package.run(feeds)["y"], expected)


INT8_OPERATORS = {"constexpr_affine_dequantize", "quantize", "dequantize"}


def test_apple_computes_from_an_int8_package_what_the_simulation_does():
    feeds = {"x": floats(8, 64)}
    source = source_of("y = MatMul(x, w)", feeds, {"w": floats(64, 64)})
    package = source.convert("coreml", precision="int8", samples=[feeds], check=False)
    assert set(accepted_operators(package)) >= INT8_OPERATORS
    by_apple = computed_by_apple(loaded_by_apple(package)[1], feeds)["y"]
    expected = source.run(feeds)["y"]
    assert 0 < abs(by_apple - expected).max() < 0.02 * abs(expected).max()
    # Apple divides by the scale in float16, so a few values near a tie get the next code.
    assert np.median(abs(by_apple - package.run(feeds)["y"])) == 0


def test_apple_rounds_a_quantized_source_to_the_same_steps():
    feeds = {"x": floats(8, 64)}
    steps = {"scale": np.float32(2**-5), "zero": np.uint8(100)}
    source = source_of(
        "q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero)", feeds, steps
    )
    package = source.convert("coreml", check=False)
    assert {"quantize", "dequantize"} <= set(accepted_operators(package))
    assert_same(computed_by_apple(loaded_by_apple(package)[1], feeds)["y"], source.run(feeds)["y"])


# Operators without value inference.


AS_PROGRAM = {"convert_to": "milinternal", "compute_precision": ct.precision.FLOAT32}


def in_tensorflow(function):
    def twin(x):
        def channels_first(x):
            return tf.transpose(function(tf.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2])

        traced = tf.function(channels_first, autograph=False).get_concrete_function(tf.TensorSpec(x.shape))
        return channels_first(x).numpy(), apple_convert([traced], source="tensorflow", **AS_PROGRAM)

    return twin


def in_torch(function):
    def twin(x):
        torch = pytest.importorskip("torch")

        class Call(torch.nn.Module):
            def forward(self, x):
                return function(torch, x)

        traced = torch.jit.trace(Call().eval(), torch.from_numpy(x), check_trace=False)
        program = apple_convert(traced, inputs=[ct.TensorType(shape=x.shape)], **AS_PROGRAM)
        return traced(torch.from_numpy(x)).numpy(), program

    return twin


def resized(mode, coordinates, sizes, rounding="floor"):
    attributes = f'mode="{mode}", coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    return f"y = Resize<{attributes}>(x, , , sizes)", {"sizes": [1, 4, *sizes]}


FILTERS, VECTORS = floats(4, 2, 3, 2), abs(floats(4, 4))
WHOLE_FILTERS = floats(3, 4, 2, 4)
LEGACY = tf.compat.v1.image
TWINS = [
    (
        "conv",
        "y = Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,2,1,2]>(x, w, b)",
        {"w": FILTERS, "b": VECTORS[0]},
        in_torch(
            lambda torch, x: torch.conv2d(
                x, torch.tensor(FILTERS), torch.tensor(VECTORS[0]), (2, 1), (1, 2), (1, 2), 2
            )
        ),
    ),
    (
        "conv",
        "y = Conv<strides=[2,2], pads=[0,1,2,3]>(x, w)",
        {"w": WHOLE_FILTERS},
        in_tensorflow(
            lambda x: tf.nn.conv2d(
                x, WHOLE_FILTERS.transpose(2, 3, 1, 0), 2, [[0, 0], [0, 2], [1, 3], [0, 0]]
            )
        ),
    ),
    *[
        (
            "conv",
            f'y = Conv<strides=[2,2], auto_pad="{onnx_padding}">(x, w)',
            {"w": WHOLE_FILTERS},
            in_tensorflow(
                lambda x, padding=padding: tf.nn.conv2d(x, WHOLE_FILTERS.transpose(2, 3, 1, 0), 2, padding)
            ),
        )
        for onnx_padding, padding in (("SAME_UPPER", "SAME"), ("VALID", "VALID"))
    ],
    (
        "conv_transpose",
        "y = ConvTranspose<strides=[2,1]>(x, w)",
        {"w": FILTERS},
        in_torch(lambda torch, x: torch.conv_transpose2d(x, torch.tensor(FILTERS), stride=(2, 1))),
    ),
    (
        "max_pool",
        "y = MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[0,1,0,1]>(x)",
        None,
        in_torch(lambda torch, x: torch.max_pool2d(x, (3, 2), (2, 1), (0, 1))),
    ),
    (
        "avg_pool",
        "y = AveragePool<kernel_shape=[3,2], strides=[2,1], pads=[1,1,1,1]>(x)",
        None,
        in_torch(
            lambda torch, x: torch.nn.functional.avg_pool2d(x, (3, 2), (2, 1), 1, count_include_pad=False)
        ),
    ),
    *[
        (
            kind,
            f'y = {op}<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)',
            None,
            in_tensorflow(lambda x, pool=pool: pool(x, 3, 2, "SAME")),
        )
        for kind, op, pool in (
            ("max_pool", "MaxPool", tf.nn.max_pool2d),
            ("avg_pool", "AveragePool", tf.nn.avg_pool2d),
        )
    ],
    (
        "batch_norm",
        "y = BatchNormalization<epsilon=0.25>(x, scale, bias, mean, variance)",
        dict(zip(("scale", "bias", "mean", "variance"), VECTORS, strict=True)),
        in_torch(
            lambda torch, x: torch.nn.functional.batch_norm(
                x, *map(torch.tensor, VECTORS[[2, 3, 0, 1]]), eps=0.25
            )
        ),
    ),
    (
        "upsample_nearest_neighbor",
        *resized("nearest", "asymmetric", (14, 18)),
        in_tensorflow(lambda x: LEGACY.resize_nearest_neighbor(x, (14, 18))),
    ),
    (
        "resize_nearest_neighbor",
        *resized("nearest", "half_pixel", (10, 8), "round_prefer_ceil"),
        in_tensorflow(lambda x: tf.image.resize(x, (10, 8), "nearest")),
    ),
    (
        "resize_bilinear",
        *resized("linear", "asymmetric", (10, 4)),
        in_tensorflow(lambda x: LEGACY.resize_bilinear(x, (10, 4))),
    ),
    (
        "resize_bilinear",
        *resized("linear", "align_corners", (10, 4)),
        in_tensorflow(lambda x: LEGACY.resize_bilinear(x, (10, 4), align_corners=True)),
    ),
    *[
        (
            "upsample_bilinear",
            *resized("linear", "align_corners" if corners else "half_pixel", (14, 18)),
            in_torch(
                lambda torch, x, corners=corners: torch.nn.functional.interpolate(
                    x, None, (2, 3), "bilinear", corners
                )
            ),
        )
        for corners in (False, True)
    ],
]


def parameters_of(program, kind):
    (op,) = program.find_ops(op_type=kind)
    given = {key: var.val for key, var in op.inputs.items() if var.val is not None}
    if "pad_type" in given and not (given["pad_type"] == "custom" and given["pad"].any()):
        del given["pad"]
        given["pad_type"] = given["pad_type"].replace("custom", "valid")
    if "output_shape" in given:  # it must only repeat what follows from the rest
        assert tuple(given.pop("output_shape")) == op.outputs[0].shape
    return given


def assert_same_parameters(package, apples_program, kind):
    written, expected = parameters_of(loaded_by_apple(package)[1], kind), parameters_of(apples_program, kind)
    assert written.keys() == expected.keys()
    for key, value in expected.items():
        is_float = np.asarray(value).dtype.kind == "f"
        assert np.allclose(written[key], value) if is_float else np.array_equal(written[key], value), key


@pytest.mark.parametrize(("kind", "body", "weights", "twin"), TWINS, ids=[twin[0] for twin in TWINS])
def test_parameters_are_those_that_apples_converter_writes(kind, body, weights, twin):
    # At fixed sizes, "same" padding would be written as its amounts.
    source = source_of(body, {"x": IMAGE}, weights, free="SAME" in body)
    expected, apples_program = twin(IMAGE)
    assert_same(source.run(IMAGE)["y"], expected, 1e-3)
    package = source.convert("coreml", check=False)
    assert accepted_operators(package) == [kind]
    assert_same_parameters(package, apples_program, kind)


def test_half_pixel_resizing_samples_where_apple_documents_it():
    """Apple's converter never writes this form. The formula is from its documentation of the operator."""
    x = np.arange(6, dtype=np.float32) + np.zeros_like(IMAGE)
    body, weights = resized("linear", "half_pixel", (7, 10))
    source = source_of(body, {"x": x}, weights)
    written = parameters_of(loaded_by_apple(source.convert("coreml", check=False))[1], "resize_bilinear")
    assert written == {"target_size_height": 7, "target_size_width": 10, "sampling_mode": "UNALIGN_CORNERS"}
    spacing = 6 / 10
    assert_same(source.run(x)["y"][0, 0, 0], np.clip(np.arange(10) * spacing + 0.5 * spacing - 0.5, 0, 5))


def as_layer(package, kind):
    """The layer that Apple makes of an operation for a neural network, which names every gate and mode."""
    (op,) = loaded_by_apple(package)[1].find_ops(op_type=kind)
    constants = {key: var.val for key, var in op.inputs.items() if var.val is not None}
    first = next(key for key in ("x", "data") if key in op.inputs)
    others = {
        key: np.zeros(var.shape, "i4" if key == "indices" else "f4")
        for key, var in op.inputs.items()
        if key != first and key not in constants
    }
    program = mb.program([mb.TensorSpec(op.inputs[first].shape)])(
        lambda x: getattr(mb, kind)(**{first: x}, **others, **constants)
    )
    network = apple_convert(program, convert_to="neuralnetwork").get_spec().neuralNetwork
    wanted = {"lstm": "uniDirectionalLSTM", "rnn": "simpleRecurrent"}.get(kind, kind)
    return next(getattr(layer, wanted) for layer in network.layers if layer.HasField(wanted))


# Apple's names for the gates, in the order that ONNX specifies.
GATES = {
    "LSTM": ["inputGate", "outputGate", "forgetGate", "blockInput"],
    "GRU": ["updateGate", "resetGate", "outputGate"],
    "RNN": [""],
}


@pytest.mark.parametrize("cell", op_names.GATE_ORDERS)
def test_apple_takes_each_gate_for_the_one_that_it_is(cell):
    gates = GATES[cell]
    weights = {
        "w": floats(1, 4 * len(gates), 3),
        "r": floats(1, 4 * len(gates), 4),
        "b": floats(1, 8 * len(gates)),
    }
    source = source_of(f"y = {cell}<hidden_size=4>(x, w, r, b)", {"x": floats(5, 2, 3)}, weights)
    layer = as_layer(source.convert("coreml", check=False), cell.lower())
    stored = layer.weightParams if cell == "LSTM" else layer
    expected = {
        "WeightMatrix": weights["w"],
        "RecursionMatrix": weights["r"],
        "BiasVector": weights["b"].reshape(2, -1).sum(0),
    }
    for part, values in expected.items():
        fields = [gate + part if gate else part[0].lower() + part[1:] for gate in gates]
        found = np.concatenate([getattr(stored, field).floatValue for field in fields])
        np.testing.assert_allclose(found, values.ravel(), rtol=1e-6)
    activations = [layer.activation] if cell == "RNN" else layer.activations
    onnx_defaults = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
    assert [activation.WhichOneof("NonlinearityType") for activation in activations] == onnx_defaults[cell]
    assert not layer.reverseInput


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_apple_takes_a_scatter_for_the_kind_that_it_is(reduction):
    feeds = {"x": MATRIX, "i": np.int64([[1], [4]]), "u": floats(2, 6)}
    source = source_of(f'y = ScatterND<reduction="{reduction}">(x, i, u)', feeds)
    layer = as_layer(source.convert("coreml", check=False), "scatter")
    mode = ct.proto.NeuralNetwork_pb2.ScatterMode.Name(layer.mode)
    assert (layer.axis, mode) == (0, f"SCATTER_{reduction.replace('none', 'update').upper()}")


def test_a_classifier_has_the_operation_that_apples_converter_writes():
    labels = ["cat", "dog", "owl"]
    program = mb.program([mb.TensorSpec((1, 3))])(lambda x: mb.softmax(x=x))
    apples = apple_convert(program, classifier_config=ct.ClassifierConfig(labels)).get_spec()
    package = source_of("y = Softmax(x)", {"x": floats(1, 3)}).convert("coreml", labels=labels, check=False)
    written, expected = (
        spec.mlProgram.functions["main"].block_specializations["CoreML5"].operations[-1]
        for spec in (package.file.proto, apples)
    )
    assert written.type == expected.type == "classify"
    assert written.inputs["classes"] == expected.inputs["classes"]
    assert [result.type for result in written.outputs] == [result.type for result in expected.outputs]


# Nothing is left without a proof.


def test_every_core_operator_that_is_written_has_a_proof():
    sources = [
        source_of(body, feeds, weights, free)
        for _, body, weights, free, feeds in (case.values for case in INFERRED)
    ]
    sources += [source_of(body, {"x": IMAGE}, weights) for _, body, weights, _ in TWINS]
    proven = {"Recurrent", "Rounded", "Scatter"}
    for source in sources:
        proven.update(node.op for node in pipeline.lower(source.file, TARGET).walk())
    assert set(TARGET.operators) - proven == set()


def test_every_mil_operator_that_the_writer_names_has_a_proof():
    named = set()
    for path in Path(from_graph.__file__).parent.glob("*.py"):
        constants = (
            node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Constant)
        )
        named.update(node.value for node in constants if node.value in SSAOpRegistry.core_ops)
    proven = {"const", "classify", "scatter", *map(str.lower, GATES), *INT8_OPERATORS}
    proven.add("constexpr_blockwise_shift_scale")  # in tests/quantize/test_small_weights.py
    proven.update(*(case.values[0] for case in INFERRED), (twin[0] for twin in TWINS))
    assert named - proven == set()


def test_every_sampling_mode_has_a_proof():
    bodies = " ".join(body for kind, body, _, _ in TWINS if kind == "resize_bilinear")
    assert {coordinates for coordinates in SAMPLING_MODES if coordinates not in bodies} == {"half_pixel"}
