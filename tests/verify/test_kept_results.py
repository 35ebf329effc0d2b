"""The reference runs once on each sample, whatever is compared with it later."""

import numpy as np
import pytest
from support.compared import unary, weights

import nbconvert_kit as nk
from nbconvert_kit.verify.kept_results import fingerprint
from nbconvert_kit.verify.runner import Runner


def classifier(gain=1.0):
    return unary(lambda g, x: g.add("Softmax", g.add("MatMul", x, weights(64, 64) * gain), axis=1))


@pytest.fixture
def runs(monkeypatch):
    """The file of each call that runs a graph as it is written."""
    files, run = [], Runner.run

    def counting(runner, samples, tensors=None):
        files.append(runner.file)
        return run(runner, samples, tensors)

    monkeypatch.setattr(Runner, "run", counting)
    return files


@pytest.mark.parametrize("samples", [None, list(weights(20, 1, 64))])
def test_a_second_check_runs_only_the_candidate(samples, runs):
    source = classifier()
    for gain, verdict in ((1, "agrees"), (1.01, "differs")):
        assert nk.compare(source, classifier(gain), samples).verdict == verdict
        runs.clear()
        assert nk.compare(source, classifier(gain), samples).verdict == verdict
        assert source.file not in runs


def test_a_model_of_fixed_sizes_is_opened_once(runs):
    source = unary(lambda g, x: g.add("Neg", x))
    assert source.convert("tflite").comparison.samples > 4
    assert runs == [source.file]


def test_what_is_kept_is_beyond_the_users_reach():
    source, samples = classifier(), weights(4, 64)
    for value in nk.compare(source, source, samples).values():
        value[...] = 7
    assert nk.compare(source, source, samples).verdict == "agrees"


def test_a_generated_sample_may_be_changed_after_its_check():
    source = unary(lambda g, x: g.add("MatMul", x, weights(64, 64)))
    source.convert("tflite").comparison.evidence.sample["x"][...] = 7
    assert source.convert("onnx").comparison.verdict == "agrees"


def test_samples_are_told_apart_by_their_values():
    zeros = np.zeros(4, np.float32)
    values = [zeros, zeros.reshape(2, 2), zeros.view(np.int32), *np.array([["a"], ["b"]], object)]
    assert len({fingerprint({"x": value}) for value in values + [value.copy() for value in values]}) == 5
