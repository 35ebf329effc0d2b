"""The written file, opened in LiteRT without the toolkit."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lowered import converted, normal, parsed
from support.random_graphs import RandomGraph
from support.tflite_files import WITHOUT_XNNPACK, in_litert

import nbconvert_kit as nk
from nbconvert_kit.core.translation import Request
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.tflite.write import write


def test_the_signature_keeps_names_types_and_outputs_that_repeat(tmp_path):
    model = parsed(
        """g (uint8[2] zebra, double[2] "a/b:0")
        => (int64[2] z, double[2] same, double[2] twin, float[1] fixed) {
            z = Cast <to = 7> (zebra)  same = Identity("a/b:0")  twin = Identity("a/b:0")
            fixed = Constant <value = float[1] {3}> ()
        }"""
    )
    result = nk.load(model).convert("tflite")
    assert (result.inputs, result.outputs) == (nk.load(model).inputs, nk.load(model).outputs)
    runner = Interpreter(result.save(tmp_path / "model.tflite")).get_signature_runner()
    found = runner(**{"zebra": np.uint8([1, 255]), "a/b:0": np.float64([0.5, 2])})
    assert {k: v.tolist() for k, v in found.items()} == {
        "z": [1, 255],
        "same": [0.5, 2],
        "twin": [0.5, 2],
        "fixed": [3],
    }


def test_converting_imports_no_framework_into_the_users_process(tmp_path):
    onnx.save(
        parsed("g (float[2,4] x) => (float[2,3] y) { y = MatMul(x, w) }", w=normal(4, 3)), tmp_path / "m.onnx"
    )
    code = """import sys, nbconvert_kit as nk
print(nk.load(sys.argv[1]).convert("tflite").comparison.verdict)
print(*{"tensorflow", "onnx", "onnxruntime", "ai_edge_litert", "matplotlib", "pandas"} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "m.onnx"], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["agrees"], "")


def test_a_transposed_tensor_times_itself():
    converted(
        parsed(
            """g (float[3,4,4] x) => (float[4,3,3] y) {
                t = Transpose <perm = [1,0,2]> (x)  u = Transpose <perm = [0,2,1]> (t)  y = MatMul(t, u)
            }"""
        )
    )


def test_a_file_with_free_sizes_allocates_as_it_is(tmp_path):
    model = parsed(
        "g (float[n,3,h,w] x) => (float[n,3,?,?] y) { c = Conv(x, k) y = Conv(c, k) }", k=normal(3, 3, 5, 5)
    )
    interpreter = Interpreter(nk.load(model).convert("tflite").save(tmp_path / "model.tflite"))
    interpreter.allocate_tensors()
    (detail,) = interpreter.get_input_details()
    assert detail["shape_signature"].tolist() == [-1, 3, -1, -1]
    assert min(detail["shape"][2:]) >= 9


@pytest.mark.parametrize("to", ["tflite", "tensorflow"])
def test_unsigned_integers_have_no_negative_side(to):
    model = parsed("g (uint8[3] x) => (a, s) { a = Abs(x)  s = Sign(x) }")
    converted(onnx.shape_inference.infer_shapes(model), {"x": np.uint8([0, 3, 200])}, to=to)


def assert_stored_shapes_agree(file):
    """With those that LiteRT's own kernels work out from the stored shapes of the inputs."""
    interpreter = Interpreter(str(file.blob.path), experimental_op_resolver_type=WITHOUT_XNNPACK)
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], np.zeros(details["shape"], details["dtype"]))
    interpreter.invoke()
    computed = {details["index"]: tuple(details["shape"]) for details in interpreter.get_tensor_details()}
    for tensor in file.main.tensors:
        assert tensor.stored_shape == computed[tensor.index], tensor.name


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_stored_shapes_agree_with_each_other(seed):
    graph = RandomGraph(seed, 8, True)
    request = Request(example_shapes=lambda: {name: x.shape for name, x in graph.feeds.items()})
    assert_stored_shapes_agree(write(nk.load(graph.model).file, request).file)


def test_stored_shapes_agree_without_an_example_and_after_pinning(tmp_path):
    model = parsed(
        "g (float[n,3,h,w] x) => (y) { c = Conv <strides = [2,2]> (x, k)  d = Conv(c, k)  y = Flatten(d) }",
        k=normal(3, 3, 5, 5),
    )
    converted = nk.load(model).convert("tflite", check=False)
    assert_stored_shapes_agree(converted.file)
    converted.file.save(tmp_path / "model.tflite")
    pinned = nk.load(tmp_path / "model.tflite", inputs={"x": (2, 3, 21, 41)})
    assert pinned.outputs[0].shape == (2, 3 * 5 * 15)
    assert_stored_shapes_agree(pinned.file)


@pytest.mark.parametrize(
    ("shape", "rows"), [("2,5,8", 10), ("batch,5,8", 5), ("batch,length,8", None), ("1,length,8", None)]
)
def test_multiply_adds_count_a_free_batch_as_one_and_no_other_free_size(shape, rows):
    model = parsed(
        f"g (float[{shape}] x) => (y) {{ flat = Reshape(x, rows)  y = MatMul(flat, w) }}",
        rows=np.int64([-1, 8]),
        w=normal(8, 3),
    )
    assert nk.load(model).convert("tflite").summary().multiply_adds == (rows and rows * 8 * 3)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Conv(x, w)  y = HardSigmoid(c)", ["CONV_2D", "MINIMUM"]),
        (
            "y = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1], count_include_pad = 1> (x)",
            ["PAD", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D"],
        ),
        (
            "p = Pad(x, pads)  y = MaxPool <kernel_shape = [3,3]> (p)",
            ["PAD", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"],
        ),
        (
            "r = Relu(x)  p = Pad(r, pads)  y = MaxPool <kernel_shape = [3,3]> (p)",
            ["RELU", "PAD", "MAX_POOL_2D"],
        ),
        ("p = Pad(x, pads, two)  y = Conv(p, w)", ["PADV2", "MAXIMUM", "CONV_2D"]),
    ],
)
def test_forms_that_the_gpu_delegate_misreads_are_avoided(body, expected):
    constants = {"w": normal(3, 3, 3, 3), "pads": np.int64([0, 0, 1, 1] * 2), "two": np.float32(2)}
    result = converted(parsed(f"g (float[1,3,6,6] x) => (y) {{ {body} }}", **constants))
    assert [node.op for node in result.file.outline.nodes if node.op != "TRANSPOSE"] == expected


def test_a_transposed_convolution_gets_no_fused_activation():
    text = "g (float[1,3,6,6] x) => (y) { c = ConvTranspose <strides = [2,2]> (x, w)  y = Relu(c) }"
    result = nk.load(parsed(text, w=normal(3, 3, 3, 3))).convert("tflite", tune=False)
    assert {"TRANSPOSE_CONV", "RELU"} <= {node.op for node in result.file.outline.nodes}


def test_an_output_keeps_a_name_that_an_input_has_too(tmp_path):
    result = nk.load(parsed("g (float[2] x) => (float[2] x, float[2] y) { y = Neg(x) }")).convert("tflite")
    assert [spec.name for spec in result.outputs] == ["x", "y"]
    assert in_litert(result.save(tmp_path / "model.tflite"), x=normal(2)).keys() == {"x", "y"}


def test_empty_results_are_read_where_the_signature_runner_refuses_them():
    result = nk.load(parsed("g (float[n,2,3] x) => (y) { y = Flatten(x) }")).convert("tflite")
    runtime = registry.runtime(result.file)
    assert runtime.run_saved([{"x": normal(0, 2, 3)}])[0]["y"].shape == (0, 6)
    with pytest.raises(nk.ModelError, match="FLOAT64"):
        runtime.run_saved([{"x": np.zeros((0, 2, 3))}])
