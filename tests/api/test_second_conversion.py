import numpy as np
import pytest
from support.compared import unary, weights

import nbconvert_kit as nk
from nbconvert_kit.formats.tflite import write as tflite
from nbconvert_kit.lowering import pipeline


def dense(gain=1.0, shape=(1, 64)):
    return unary(lambda g, x: g.add("MatMul", x, weights(64, 64) * np.float32(gain)), shape)


def convolution():
    return unary(lambda g, x: g.add("Conv", x, weights(64, 64, 3, 3), pads=[1] * 4), (1, 64, 32, 32))


def saved_bytes(model, path):
    return model.save(path).read_bytes()


@pytest.mark.parametrize("options", [{}, {"inputs": {"x": [2, 64]}}])
def test_lower_precisions_start_from_the_float32_file(monkeypatch, options):
    model = dense(shape=("batch", 64))
    first = model.convert("tflite", **options)
    monkeypatch.setattr(pipeline, "lower", None)
    for precision in ("float16", "int8-weights"):
        comparison = model.convert("tflite", precision=precision, **options).comparison
        assert comparison.verdict == "agrees"
        assert comparison.observations.in_float32.outputs == first.comparison.observations.outputs


@pytest.mark.parametrize("build", [dense, convolution])
def test_a_result_does_not_depend_on_earlier_conversions(build, tmp_path):
    used = build()
    used.convert("tflite")
    used.convert("tflite", precision="int4-weights")
    results = [model.convert("tflite", precision="int8-weights") for model in (used, build())]
    later, fresh = (saved_bytes(result, tmp_path / "model.tflite") for result in results)
    assert later == fresh


def test_other_sizes_are_converted_anew():
    model = dense(shape=("batch", 64))
    model.convert("tflite", inputs={"x": [2, 64]})
    small = model.convert("tflite", precision="float16", inputs={"x": [3, 64]})
    assert small.inputs[0].shape == (3, 64)


def test_a_fault_in_the_earlier_float32_file_is_found_again(monkeypatch):
    write, faulty, model = tflite.write, dense(1.01).file, dense()
    monkeypatch.setattr(tflite, "write", lambda source, request: write(faulty, request))
    with pytest.raises(nk.MismatchError):
        model.convert("tflite")
    with pytest.raises(nk.MismatchError, match="already in float32"):
        model.convert("tflite", precision="int8-weights")


def test_a_budget_checks_float32_on_its_own_greater_number_of_samples():
    used = dense()
    used.convert("tflite")
    later, fresh = (model.convert("tflite", max_error=0.1).comparison for model in (used, dense()))
    assert later.observations.in_float32.samples == fresh.observations.in_float32.samples
