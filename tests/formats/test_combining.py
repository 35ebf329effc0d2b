"""Several signatures in one file, each run by the format's own loader."""

import pickle
from operator import methodcaller

import numpy as np
import pytest
from support.onnx_text import normal, parsed

import nbconvert_kit as nk
from nbconvert_kit.core.equal_weights import EqualWeights
from nbconvert_kit.formats import registry

WEIGHT = normal(96, 96)
X = normal(2, 96, seed=1)
LOOP = """(float[2, 96] x) => (float[2, 96] z) {
    steps = Constant <value = int64 {200}> ()
    z = Loop (steps, , x) <body = step (int64 i, bool go, float[2, 96] v) => (bool on, float[2, 96] w) {
        on = Identity (go)
        w = %s (v)
    }>
}"""
SOURCES = {
    "first": "(float[2, 96] x) => (float[2, 96] y) { [dense] h = MatMul (x, weight) [act] y = Abs (h) }",
    "second": "(float[batch, 96] x) => (float[batch, 96] y) { h = MatMul (x, weight) y = Neg (h) }",
    "third": LOOP % "Sin",
    "another": LOOP % "Cos",
}


def repeated(function):
    value = X
    for _ in range(200):
        value = function(value)
    return value


EXPECTED = {
    "first": np.abs(X @ WEIGHT),
    "second": -X @ WEIGHT,
    "third": repeated(np.sin),
    "another": repeated(np.cos),
}


def combined(target, names=SOURCES, **options):
    files = {}
    for name in names:
        source = nk.load(parsed(f"{name} {SOURCES[name]}", weight=WEIGHT))
        files[name] = source.convert(target, check=False, **options).file
    return registry.FORMATS[target].combiner.combine(files), files


def result_of(file):
    [results] = registry.runtime(file).run_saved([{"x": X}])
    return results[file.outputs[0].name]


@pytest.mark.parametrize("target", ["tflite", "coreml", "tensorflow"])
def test_each_signature_keeps_its_results_and_weights_are_stored_once(target, tmp_path):
    file, parts = combined(target)
    assert list(file.signatures) == list(SOURCES)
    assert file.size < 1.8 * WEIGHT.nbytes
    path = tmp_path / {"tflite": "all.tflite", "coreml": "all.mlpackage", "tensorflow": "all"}[target]
    file.save(path)
    reopened = pickle.loads(pickle.dumps(nk.load(path).file))
    assert list(reopened.signatures) == list(SOURCES)
    for name, expected in EXPECTED.items():
        part = file.with_signature(name)
        assert (list(part.signatures), part.inputs) == ([name], parts[name].inputs)
        driven = registry.runtime(part).drive(methodcaller("__call__", {"x": X}))
        np.testing.assert_allclose(*driven.values(), expected, atol=1e-4)
        np.testing.assert_allclose(result_of(reopened.with_signature(name)), expected, atol=1e-4)

    first_layer = next(node for node in file.outline.nodes if "x" in node.inputs)
    cut = registry.editor(file).select(file, {}, first_layer.outputs)
    assert list(cut.signatures) == list(SOURCES)
    np.testing.assert_allclose(result_of(cut.with_signature("second")), EXPECTED["second"], atol=1e-4)

    file.with_signature("second").save(tmp_path / f"one{path.suffix}")
    alone = nk.load(tmp_path / f"one{path.suffix}").file
    assert len(alone.signatures) == 1
    np.testing.assert_allclose(result_of(alone), EXPECTED["second"], atol=1e-4)


@pytest.mark.parametrize("target", ["tflite", "coreml"])
def test_quantized_weights_are_stored_once(target):
    file, parts = combined(target, ["first", "second"], precision="int8-weights")
    assert file.size < 1.8 * WEIGHT.size
    np.testing.assert_array_equal(result_of(file.with_signature("second")), result_of(parts["second"]))


def test_weights_that_differ_only_in_the_middle_are_two():
    changed = WEIGHT.copy()
    changed[48, 48] += 1
    weights, places = EqualWeights(), iter(range(9))
    found = [weights.place_of(weight, None, lambda: next(places)) for weight in (WEIGHT, changed) * 2]
    assert found == [0, 1, 0, 1]
