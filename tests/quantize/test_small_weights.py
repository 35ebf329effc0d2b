"""Weights in four and eight bits beside float inputs, in a language model's shape."""

import numpy as np
import pytest
from support.apple import computed_by_apple, loaded_by_apple
from support.onnx_text import normal, parsed, run
from support.tflite_files import in_litert

import nbconvert_kit as nk

WORDS, WIDTH = 512, 128
SUFFIXES = {"tflite": ".tflite", "onnx": ".onnx", "tensorrt": ".onnx", "coreml": ".mlpackage"}


def tied(ids="n, m"):
    text = f"""net (int64[{ids}] ids) => (float[{ids}, {WORDS}] y) {{
        a = Gather (table, ids) b = MatMul (a, w) c = Add (b, bias) d = Tanh (c)
        head = Transpose (table) y = MatMul (d, head)
    }}"""
    weights = {"table": normal(WORDS, WIDTH), "w": normal(WIDTH, WIDTH, seed=1) / 16, "bias": normal(WIDTH)}
    return parsed(text, **weights)


def result_of(model, folder, ids):
    ids = ids.astype(model.inputs[0].dtype)
    if model.format == "tflite":
        return in_litert(model.save(folder / "m.tflite"), ids=ids)["y"]
    if model.format == "onnx":
        return run(model.native, ids=ids)[0]
    return model.run({"ids": ids})["y"]


def rms_error(expected, actual):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("target", ["tflite", "onnx", "tensorrt", "coreml"])
@pytest.mark.parametrize(
    ("precision", "bits", "loss"),
    [("int4-weights", 5.5, 0.14), ("int8-weights", 9.7, 0.02), ("int8-weights-only", 9.7, 0.02)],
)
def test_a_tied_table_is_stored_once_and_converts_again(tmp_path, target, precision, bits, loss):
    source, ids = tied(), np.arange(0, WORDS, 37).reshape(2, 7)
    small = nk.load(source).convert(target, precision=precision)
    assert 8 * small.file.size / ((WORDS + WIDTH) * WIDTH) < bits
    found = result_of(small, tmp_path, ids)
    assert 0 < rms_error(run(source, ids=ids)[0], found) < loss
    assert nk.compare(nk.load(source), small).precision == precision[:4]
    other = "coreml" if target == "tflite" else "tflite"
    again = nk.load(small.save(tmp_path / f"saved{SUFFIXES[target]}")).convert(other)
    assert again.comparison.verdict == ("unchecked" if target == "coreml" else "agrees")
    assert again.file.size < 1.2 * small.file.size
    assert rms_error(found, result_of(again, tmp_path, ids)) < 0.015


@pytest.mark.parametrize("shape", ["6", "2, 3", "2, m"])
def test_tflite_expands_only_the_rows_that_it_looks_up(tmp_path, shape):
    source = tied(shape)
    ids = np.arange(6).reshape(source.graph.input[0].type.tensor_type.shape.dim[0].dim_value, -1).squeeze()
    small = nk.load(source).convert("tflite", precision="int8-weights", check=False)
    assert "DEQUANTIZE" not in small.summary().op_counts
    assert rms_error(run(source, ids=ids)[0], result_of(small, tmp_path, ids)) < 0.02


def test_apple_reads_four_bits_as_the_simulation_does():
    source = nk.load(
        parsed("net (float[2, 64] x) => (float[2, 48] y) { y = MatMul (x, w) }", w=normal(64, 48))
    )
    package, feeds = source.convert("coreml", precision="int4-weights", check=False), {"x": normal(2, 64)}
    by_apple = computed_by_apple(loaded_by_apple(package)[1], feeds)["y"]
    assert 0.03 < rms_error(source.run(feeds)["y"], by_apple) < 0.12
    np.testing.assert_allclose(package.run(feeds)["y"], by_apple, atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "lookup"), [("int8-weights", "Gather"), ("int4-weights", "GatherBlockQuantized")]
)
def test_a_tflite_table_is_not_dequantized_on_every_call_in_onnx(tmp_path, precision, lookup):
    small, ids = (
        nk.load(tied("2, 7")).convert("tflite", precision=precision, check=False),
        np.arange(14).reshape(2, 7),
    )
    again = small.convert("onnx")
    outline = again.file.outline
    [table] = [node.inputs[0] for node in outline.nodes if node.op.endswith(lookup)]
    assert table in outline.weights or outline.producers[table].op == "Mul"
    assert again.comparison.verdict == "agrees"
    assert rms_error(result_of(small, tmp_path, ids), result_of(again, tmp_path, ids)) < 0.015
