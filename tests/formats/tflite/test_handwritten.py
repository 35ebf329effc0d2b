"""Operators and files that today's converters rarely write."""

import math
import pickle
import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from support.onnx_text import normal, run
from support.tflite_files import WITHOUT_XNNPACK, Sketch, in_litert, lstm_file, options

import nbconvert_kit as nk
from nbconvert_kit.core.errors import InternalError, UnavailableError
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.tflite.schema import fb


def both_results(path, xnnpack=True, **feeds):
    interpreter = Interpreter(
        str(path), **({} if xnnpack else {"experimental_op_resolver_type": WITHOUT_XNNPACK})
    )
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], feeds[details["name"]])
    interpreter.invoke()
    expected = [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]
    return expected, run(registry.to_onnx(nk.load(path).file).file.native(), **feeds)


def assert_same(path, **feeds):
    for expected, actual in zip(*both_results(path, **feeds), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"time_major": True, "clip": 10.0},
        {"coupled": True, "peepholes": True},
        {"clip": 0.5, "peepholes": True},
        {"width": 2},
    ],
    ids=str,
)
def test_fused_lstm(tmp_path, variant):
    assert_same(lstm_file(tmp_path / "lstm", **variant), x=normal(2, 12, 3))


def test_every_sample_starts_from_the_initial_state(tmp_path):
    file = nk.load(lstm_file(tmp_path / "lstm")).file
    assert [spec.name for spec in file.state] == ["lstm_state_0", "lstm_state_1"]
    first, second = registry.runtime(file).run([{"x": normal(2, 12, 3)}] * 2)
    np.testing.assert_array_equal(first["y"], second["y"])


@pytest.mark.parametrize("regular", [False, True])
def test_detection_post_processing(tmp_path, regular):
    sketch, random = Sketch(), np.random.default_rng(0)
    settings = {
        "max_detections": 30,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "use_regular_nms": regular,
    }
    settings |= {"nms_score_threshold": 0.7, "nms_iou_threshold": 0.4, "detections_per_class": 4}
    settings |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    anchors = random.uniform(0.3, 0.7, (20, 4)).astype(np.float32)
    inputs = [sketch.input("offsets", (1, 20, 4)), sketch.input("scores", (1, 20, 4)), anchors]
    outputs = [sketch.tensor(name, ()) for name in ("boxes", "classes", "best", "count")]
    sketch.add("TFLite_Detection_PostProcess", inputs, outputs, custom=bytes(flexbuffers.Dumps(settings)))
    feeds = {"offsets": normal(1, 20, 4), "scores": random.random((1, 20, 4), np.float32)}
    expected, actual = both_results(sketch.save(tmp_path / "ssd", *outputs), **feeds)
    count = int(expected[3].item())
    assert 2 < count == actual[3].item() < 20
    for found, wanted in zip(actual[:3], expected[:3], strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found[:, :count], wanted[:, :count], atol=1e-5)


def test_rare_builtins(tmp_path):
    sketch = Sketch()
    x = sketch.input("x", (1, 4, 4, 2))
    window = options("Pool2D", padding=1, strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    layer = [x, normal(3, 2, 2, 2), normal(3)]
    outputs = [
        sketch.add("GELU", [x], [sketch.tensor("exact", (1, 4, 4, 2))], options("Gelu")),
        sketch.add("GELU", [x], [sketch.tensor("rough", (1, 4, 4, 2))], options("Gelu", approximate=True)),
        sketch.add("L2_POOL_2D", [x], [sketch.tensor("pooled", (1, 2, 2, 2))], window),
        sketch.add("SOFTMAX", [x], [sketch.tensor("sharp", (1, 4, 4, 2))], options("Softmax", beta=3.0)),
        sketch.add("RESHAPE", [x], [sketch.tensor("flat", (2, 16))], options("Reshape", newShape=[2, -1])),
        sketch.add(
            "FULLY_CONNECTED",
            [x, normal(3, 8), None],
            [sketch.tensor("rows", (4, 3))],
            options("FullyConnected"),
        ),
        sketch.add(
            "Convolution2DTransposeBias",
            layer,
            [sketch.tensor("up", (1, 8, 8, 3))],
            custom=struct.pack("<3i", 1, 2, 2),
        ),
    ]
    assert_same(sketch.save(tmp_path / "model", *outputs), x=normal(1, 4, 4, 2))


def with_tanh_subgraph():
    sketch = Sketch()
    inner = sketch.subgraph()
    inner.graph.outputs = [inner.add("TANH", [inner.input("u", (4,))], [inner.tensor("v", (4,))])]
    return sketch


def test_a_composite_is_written_out(tmp_path):
    sketch = with_tanh_subgraph()
    y = sketch.add("STABLEHLO_COMPOSITE", [sketch.input("x", (4,))], [sketch.tensor("y", (4,))])
    [operator] = sketch.graph.operators
    operator.builtinOptions2Type = fb.BuiltinOptions2.StableHLOCompositeOptions
    operator.builtinOptions2 = fb.StableHLOCompositeOptionsT("ours", 1, [0])
    assert_same(sketch.save(tmp_path / "model", y), x=normal(4))


def test_a_second_signature(tmp_path):
    sketch = with_tanh_subgraph()
    y = sketch.add("NEG", [sketch.input("x", (4,))], [sketch.tensor("y", (4,))])
    ends = [[fb.TensorMapT("a", 0)], [fb.TensorMapT("b", 1)]]
    sketch.model.signatureDefs = [
        fb.SignatureDefT(*ends, signatureKey=key, subgraphIndex=n)
        for n, key in enumerate(("negate", "squash"))
    ]
    sketch.model.signatureDefs.append(fb.SignatureDefT(*ends, signatureKey="alias"))
    assert list(nk.load(sketch.save(tmp_path / "model", y)).file.signatures) == ["negate", "squash"]
    converted = nk.load(tmp_path / "model", signature="squash").convert("onnx")
    assert converted.comparison.verdict == "agrees"
    np.testing.assert_allclose(converted.run({"a": normal(4)})["b"], np.tanh(normal(4)), 1e-5)


@pytest.mark.parametrize("remembers", [False, True])
def test_variables(tmp_path, remembers):
    def handle(graph):
        made = graph.tensor("handle", (), type=fb.TensorType.RESOURCE)
        return graph.add("VAR_HANDLE", [], [made], options("VarHandle", container="", sharedName="total"))

    sketch = Sketch()
    start = sketch.subgraph()
    start.add("ASSIGN_VARIABLE", [handle(start), normal(4)], [])
    sketch.add("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    total = sketch.add("READ_VARIABLE", [variable := handle(sketch)], [sketch.tensor("total", (4,))])
    y = sketch.add("ADD", [sketch.input("x", (4,)), total], [sketch.tensor("y", (4,))], options("Add"))
    if not remembers:
        assert nk.load(sketch.save(tmp_path / "model", y)).file.state == ()
        assert_same(sketch.save(tmp_path / "model", y), x=normal(4))
        return
    sketch.add("ASSIGN_VARIABLE", [variable, y], [])
    model = nk.load(sketch.save(tmp_path / "model", y))
    assert list(map(str, model.file.state)) == ["total: float32[4]"]
    for result in registry.runtime(model.file).run_saved([{"x": normal(4)}] * 2):
        np.testing.assert_array_equal(result["y"], 2 * normal(4))
    with pytest.raises(nk.ModelError, match="keeps state between calls"):
        model.convert("onnx")


def test_one_refusal_lists_every_unsupported_operator(tmp_path):
    sketch = Sketch()
    x = sketch.input("x", (4,))
    for op, name in (
        ("FlexDigamma", "first"),
        ("TANH", "fine"),
        ("MATRIX_DIAG", "second"),
        ("FlexDigamma", "third"),
    ):
        x = sketch.add(op, [x], [sketch.tensor(name, (4,))])
    model = nk.load(sketch.save(tmp_path / "model", x))
    assert [finding.nodes for finding in model.diagnose("onnx")] == [("first", "third"), ("second",)]
    with pytest.raises(
        nk.ModelError, match=r"(?s)custom operator FlexDigamma.*first, third.*MATRIX_DIAG.*second"
    ):
        model.convert("onnx")
    between = nk.load(tmp_path / "model", inputs=["first"], outputs=["fine"]).convert("onnx")
    np.testing.assert_allclose(between.run({"first": normal(4)})["fine"], np.tanh(normal(4)), 1e-5)


def test_a_flex_operator_converts_unchecked(tmp_path):
    sketch = Sketch()
    y = sketch.add("FlexErfc", [sketch.input("x", (4,))], [sketch.tensor("y", (4,))])
    source = nk.load(sketch.save(tmp_path / "model", y))
    with pytest.raises(UnavailableError, match="no kernel for FlexErfc"):
        source.run({"x": normal(4)})
    converted = source.convert("onnx")
    assert converted.comparison.verdict == "unchecked"
    np.testing.assert_allclose(converted.run({"x": normal(4)})["y"], list(map(math.erfc, normal(4))), 1e-5)


@pytest.fixture
def signed(tmp_path):
    """Its signature is sorted by name, and its subgraph is not."""
    sketch = Sketch()
    z, a = sketch.input("serving_z:0", (-1, 3)), sketch.input("serving_a:0", (-1, 3))
    gap = sketch.add("SUB", [z, a], [sketch.tensor("gap", (-1, 3))], options("Sub"))
    y = sketch.add("MUL", [gap, normal(3)], [sketch.tensor("Call:0", (-1, 3))], options("Mul"))
    ends = [[fb.TensorMapT("a", a), fb.TensorMapT("z", z)], [fb.TensorMapT("y", y)]]
    sketch.model.signatureDefs = [fb.SignatureDefT(*ends, signatureKey="predict")]
    return sketch.save(tmp_path / "no suffix", y)


def test_interface_has_the_signatures_names_in_the_subgraphs_order(signed):
    model = pickle.loads(pickle.dumps(nk.load(signed)))
    assert list(map(str, model.inputs + model.outputs)) == [f"{name}: float32[?, 3]" for name in "zay"]
    samples = [{"z": normal(size, 3), "a": normal(size, 3, seed=1)} for size in (2, 5)]
    for sample, found in zip(samples, registry.runtime(model.file).run(samples, ["gap", "y"]), strict=True):
        np.testing.assert_array_equal(found["y"], in_litert(signed, **sample)["y"])
        np.testing.assert_array_equal(found["gap"], sample["z"] - sample["a"])
    with pytest.raises(nk.ModelError, match=r"no signature 'train'.*predict"):
        nk.load(signed, signature="train")


def test_sizes_are_pinned_in_the_file(signed, tmp_path):
    path = nk.load(signed, inputs={"z": (4, 3), "a": (4, None)}).save(tmp_path / "pinned.tflite")
    assert [
        details["shape_signature"].tolist() for details in Interpreter(str(path)).get_input_details()
    ] == [[4, 3]] * 2
    assert nk.load(path).convert("onnx").outputs[0].shape == (4, 3)
    with pytest.raises(nk.ModelError, match="Only free sizes"):
        nk.load(signed, inputs={"z": (4, 5)})


def test_damaged_files_give_a_model_or_a_model_error(signed):
    content, random, refused = signed.read_bytes(), np.random.default_rng(0), 0
    for trial in range(400):
        damaged = bytearray(content if trial % 4 else content[: random.integers(8, len(content))])
        damaged[random.integers(len(damaged))] = random.integers(256)
        signed.write_bytes(damaged)
        try:
            model = nk.load(signed)
            model.summary()
            model.convert("onnx", check=False)
        except InternalError:
            raise
        except nk.ModelError:
            refused += 1
    assert 100 <= refused < 400


def grouped_convolution(sketch, features):
    settings = options("Conv2D", strideW=1, strideH=1)
    inputs = [features, normal(12, 3, 3, 2), normal(12)]
    return sketch.add("CONV_2D", inputs, [sketch.tensor("y", (1, -1, 5, 12))], settings)


def test_a_convolution_with_a_free_channel_count_takes_any_number_of_groups(tmp_path):
    sketch = Sketch()
    y = grouped_convolution(sketch, sketch.input("x", (1, 5, 5, -1)))
    model = nk.load(sketch.save(tmp_path / "m.tflite", y))
    converted = model.convert("onnx", check=False).native
    for channels in (2, 4, 6, 12):
        x = normal(1, 5, 5, channels)
        np.testing.assert_allclose(run(converted, x=x)[0], model.run({"x": x})["y"], 1e-4, 1e-5)
    pinned = model.convert("onnx", inputs={"x": (1, 5, 5, 6)})
    assert [node.attributes["group"] for node in pinned.file.outline.nodes if node.op == "Conv"] == [3]


def test_a_channel_count_that_only_seems_free_gives_a_plain_grouped_convolution(tmp_path):
    sketch = Sketch()
    x = sketch.input("x", (1, -1, 30))
    sizes = sketch.add("SHAPE", [x], [sketch.tensor("shape", (3,), "int32")], options("Shape", outType=2))
    first = sketch.add("SLICE", [sizes, np.int32([0]), np.int32([2])], [sketch.tensor("two", (2,), "int32")])
    new = sketch.tensor("new", (4,), "int32")
    sketch.add("CONCATENATION", [first, np.int32([5, -1])], [new], options("Concatenation"))
    features = sketch.add("RESHAPE", [x, new], [sketch.tensor("features", (1, -1, 5, -1))])
    model = nk.load(sketch.save(tmp_path / "m.tflite", grouped_convolution(sketch, features)))
    converted = model.convert("onnx")
    assert converted.comparison.verdict == "agrees"
    assert [node.attributes["group"] for node in converted.file.outline.nodes if node.op == "Conv"] == [3]


def test_without_a_signature_the_names_are_the_tensors_own(tmp_path):
    sketch = Sketch()
    y = sketch.add("NEG", [sketch.input("in:0", (4,))], [sketch.tensor("out:0", (4,))])
    model = nk.load(sketch.save(tmp_path / "model", y))
    assert [spec.name for spec in model.inputs + model.outputs] == ["in:0", "out:0"]
    assert list(model.run({"in:0": normal(4)})) == ["out:0"]
    assert model.convert("onnx").comparison.verdict == "agrees"


def test_a_signature_that_names_an_input_and_an_output_alike(tmp_path):
    sketch = Sketch()
    x = sketch.input("before", (4,))
    y = sketch.add(
        "TANH", [sketch.add("NEG", [x], [sketch.tensor("n", (4,))])], [sketch.tensor("after", (4,))]
    )
    ends = [[fb.TensorMapT("cache", x)], [fb.TensorMapT("cache", y), fb.TensorMapT("again", y)]]
    sketch.model.signatureDefs = [fb.SignatureDefT(*ends, signatureKey="step")]
    model = nk.load(sketch.save(tmp_path / "model", y))
    assert [spec.name for spec in model.outputs] == ["cache", "again"]
    np.testing.assert_allclose(model.run({"cache": normal(4)})["cache"], np.tanh(-normal(4)), 1e-5)
    converted = model.convert("onnx")
    assert converted.comparison.verdict == "agrees"
    assert "new: cache_1" in str(converted.history)
    assert "n" in [layer.name for layer in nk.compare(model, converted, layers=True).layers]


def test_casts_of_floats_saturate(tmp_path):
    sketch = Sketch()
    y = sketch.add("CAST", [sketch.input("x", (4,))], [sketch.tensor("y", (4,), "uint8")])
    _, [actual] = both_results(sketch.save(tmp_path / "model", y), x=np.float32([-3, 7.9, 255.5, 300]))
    assert actual.tolist() == [0, 7, 255, 255]


def test_suppression_drops_a_box_whose_overlap_equals_the_threshold(tmp_path):
    sketch = Sketch()
    inputs = [sketch.input("boxes", (3, 4)), sketch.input("scores", (3,))]
    limits = [np.array(3, np.int32), np.array(0.5, np.float32), np.array(0, np.float32)]
    outputs = [sketch.tensor("kept", (3,), "int32"), sketch.tensor("count", (), "int32")]
    sketch.add("NON_MAX_SUPPRESSION_V4", inputs + limits, outputs)
    boxes = np.float32([[0, 0, 2, 2], [0, 0, 2, 1], [0, 0, 2, 0.9]])
    assert_same(sketch.save(tmp_path / "model", *outputs), boxes=boxes, scores=np.float32([3, 2, 1]))


EDGE_VALUES = {
    "float32": [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, 200, 1e7, -1e7, np.inf, -np.inf],
    "int32": [1, -1, 2, -2, 7, -7, 2**24 + 1, 2**31 - 1, 1 - 2**31],
    "int64": [1, -1, 7, -7, 2**31, -(2**31) - 1, 2**53 + 1, -(2**62)],
}
EDGE_OPERATORS = {
    "float32": (
        "ABS CEIL ELU EXP FLOOR HARD_SWISH LOG LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT "
        "SIGN SQRT SQUARE TANH",
        "ATAN2 DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW PRELU SQUARED_DIFFERENCE",
    ),
    "int32": ("ABS NEG SIGN", "ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL SUB"),
    "int64": ("NEG", "ADD FLOOR_MOD MAXIMUM MINIMUM MUL SUB"),
}


@pytest.mark.parametrize("dtype", EDGE_VALUES)
def test_elementwise_operators_on_edge_values(tmp_path, dtype):
    """Against LiteRT's own kernels, since XNNPACK's approximations stray at some of these."""
    values, sketch = np.array(EDGE_VALUES[dtype], dtype), Sketch()
    feeds = {"a": np.repeat(values, len(values)), "b": np.tile(values, len(values))}
    feeds["divisor"] = np.where(feeds["b"], feeds["b"], 1)
    a, b, divisor = (sketch.input(name, value.shape, dtype) for name, value in feeds.items())
    outputs = {}
    for count, names in enumerate(EDGE_OPERATORS[dtype], 1):
        for op in names.split():
            operands = [a, divisor if op == "FLOOR_DIV" else b]  # which refuses 0
            outputs[op] = sketch.add(op, operands[:count], [sketch.tensor(op, feeds["a"].shape, dtype)])
    results = both_results(sketch.save(tmp_path / "model", *outputs.values()), xnnpack=False, **feeds)
    wrong = {}
    for op, expected, actual in zip(outputs, *results, strict=True):
        if op == "DIV" and dtype == "float32":  # without XNNPACK, LiteRT's infinity is the largest float
            actual = np.nan_to_num(actual, nan=np.nan)
        is_right = np.isclose(actual, expected, 1e-5, 1e-6) if dtype == "float32" else actual == expected
        is_right |= np.isnan(expected)
        if not is_right.all():
            wrong[op] = np.stack([*feeds.values(), expected, actual], 1)[~is_right][:4].tolist()
    assert not wrong
