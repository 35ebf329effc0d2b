import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from support.onnx_text import normal, parsed

import nbconvert_kit as nk
from nbconvert_kit.formats.tflite import write

WEIGHTS = normal(64, 32)


@pytest.fixture(scope="module")
def model():
    return nk.load(parsed("g (float[1, 64] x) => (float[1, 32] y) { y = MatMul (x, w) }", w=WEIGHTS))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_pool_hands_back_models_that_outlive_it(model):
    samples = normal(8, 64)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        sweep = nk.tradeoffs(model, "onnx", ["float32", "int8"], samples=samples, executor=executor)
    assert [option.verdict for option in sweep] == ["agrees", "agrees"]
    np.testing.assert_allclose(sweep[0].model.run(samples[0])["y"], samples[:1] @ WEIGHTS, atol=1e-4)
    assert len(sweep[1].model.history.code) < 200


def test_a_fault_of_the_converter_does_not_pass_as_rounding(model, monkeypatch):
    def faulty(source, *arguments, real=write.pipeline.lower):
        return real(model.patch(nk.fixes.set_weight("w", WEIGHTS * 1.002), check=False).file, *arguments)

    monkeypatch.setattr(write.pipeline, "lower", faulty)
    sweep = nk.tradeoffs(model, "tflite", ["float32", "int8-weights"])
    assert [(option.verdict, option.model) for option in sweep] == [("differs", None)] * 2


def test_an_unchecked_source_gives_unchecked_options(model):
    [option] = nk.tradeoffs(model.convert("onnx", check=False), "onnx", "float32")
    assert option.verdict == "unchecked"
    assert "check=False" in option.note


@pytest.mark.parametrize(
    "options",
    [{"targets": 3}, {"precisions": None}, {"max_error": "0.1"}, {"max_error": ["1"]}, {"executor": 2}],
)
def test_a_wrong_type_is_named(model, options):
    with pytest.raises(nk.ModelError, match=f"`{next(iter(options))}` takes"):
        nk.tradeoffs(model, **options)


def test_a_budget_holds_on_all_the_samples(model):
    samples = normal(60, 64) * np.float32([30] + [1] * 63)
    sweep = nk.tradeoffs(model, "onnx", "int8", samples=samples, min_agreement=[None, 1])
    expected = (samples @ WEIGHTS).argmax(1)
    for option in sweep:
        answers = [option.model.run(sample)["y"].argmax() for sample in samples]
        assert option.agreement == np.mean(answers == expected)
    assert sweep[0].agreement < sweep[1].agreement == 1
    assert sweep.best(min_agreement=1) is sweep[1].model
