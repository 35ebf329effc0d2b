"""At a lower precision, the verdict is about the task: classes, tokens and masks."""

import re

import numpy as np
import onnxruntime
import pytest
from support.onnx_text import parsed

import nbconvert_kit as nk
from nbconvert_kit.api.compare import compare_outputs
from nbconvert_kit.verify.observations import Answers, Measurement, Observations
from nbconvert_kit.verify.observer import Terms
from nbconvert_kit.verify.verdict import decide


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def pair_of(text, weight, noise, **others):
    """A model, and the same with a disturbed weight `w` that is stored in 8 bits."""
    scale = np.float32(np.abs(weight).max() / 100)
    disturbed = np.clip(np.rint((weight + noise) / scale), -127, 127).astype(np.int8)
    rounded = text.replace("{", "{ w = DequantizeLinear (q, step) ", 1)
    return parsed(text, w=weight, **others), parsed(rounded, q=disturbed, step=scale, **others)


def run(proto, value):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: value})[0]


def compared(protos, *arguments, **options):
    return nk.compare(*map(nk.load, protos), *arguments, **options)


def classifier(noise, last_step="Identity (z)", output="float[n, 10] y"):
    text = f"g (float[n, 16] x) => ({output}) {{ m = MatMul (x, w)  z = Add (m, offset)  y = {last_step} }}"
    return pair_of(text, random(16, 10) / 4, noise * random(16, 10, seed=1) / 4, offset=np.float32(-6))


ROWS = random(200, 16, seed=2)


@pytest.mark.parametrize(
    ("last_step", "output"),
    [
        ("Identity (z)", "float[n, 10] y"),
        ("Softmax (z)", "float[n, 10] y"),
        ("LogSoftmax (z)", "float[n, 10] y"),
        ("ArgMax <axis = 1> (z)", "int64[n, 1] y"),
    ],
)
def test_a_classifier_is_judged_by_its_classes(last_step, output):
    for noise, verdict in ((0.02, "agrees"), (0.3, "differs")):
        reference, candidate = (run(proto, ROWS).argmax(1) for proto in classifier(noise))
        comparison = compared(classifier(noise, last_step, output), ROWS)
        assert comparison.verdict == verdict, comparison.reason
        assert f"the same class on {(reference == candidate).sum()} of 200 samples" in comparison.reason
        assert comparison.agreement == (reference == candidate).mean()
        assert [change.index for change in comparison.changed] == list(np.flatnonzero(reference != candidate))


def test_generated_samples_claim_nothing_about_the_task():
    comparison = compared(classifier(0.02))
    assert "class" not in comparison.reason and "say nothing about the task" in comparison.reason
    assert comparison.agreement is None and comparison.outputs[0].top1 is None
    assert "same answer" not in comparison._repr_html_()


@pytest.mark.parametrize(
    ("last_step", "name"), [("Tanh (m)", "y"), ("LpNormalization (m)", "y"), ("Identity (m)", "embedding")]
)
def test_an_embedding_has_no_class(last_step, name):
    text = f"g (float[n, 16] x) => (float[n, 10] {name}) {{ m = MatMul (x, w)  {name} = {last_step} }}"
    comparison = compared(pair_of(text, random(16, 10) / 4, 0), ROWS)
    assert (comparison.verdict, comparison.agreement) == ("agrees", None)


def test_a_list_in_which_nothing_stands_out_may_be_an_embedding():
    text = "g (float[n, 16] x) => (float[n, 256] y) { y = MatMul (x, w) }"
    source, rounded = map(nk.load, pair_of(text, random(16, 256), 0.12 * random(16, 256, seed=1)))
    comparison = nk.compare(source, rounded, ROWS)
    assert comparison.verdict == "unchecked" and "nk.fixes.rename('y', 'embedding')" in comparison.reason
    for name, verdict in (("embedding", "agrees"), ("logits", "differs")):
        assert nk.compare(source.patch(nk.fixes.rename("y", name)), rounded, ROWS).verdict == verdict
    assert compared(pair_of(text, random(16, 256), 0.3 * random(16, 256, seed=1)), ROWS).verdict == "differs"


@pytest.mark.parametrize(
    ("features", "has_classes"),
    [
        ("f = LayerNormalization (m, gain)", False),
        ("s = Add (m, x)  f = Relu (s)", False),
        ("f = Relu (m)", True),
    ],
)
def test_pooled_features_have_no_class(features, has_classes):
    text = f"""g (float[n, 2, 16] x) => (float[n, 16] y) {{
        m = MatMul (x, w)  {features}  y = ReduceMean <keepdims = 0, axes = [1]> (f) }}"""
    protos = pair_of(text, random(16, 16), 0, gain=np.ones(16, np.float32))
    assert (compared(protos, ROWS[:16].reshape(8, 2, 16)).agreement is not None) == has_classes


def test_a_yes_or_no_is_a_class():
    text = "g (float[n, 16] x) => (float[n, 1] y) { m = MatMul (x, w)  y = Sigmoid (m) }"
    protos = pair_of(text, random(16, 1), 0.1 * random(16, 1, seed=1))
    reference, candidate = (run(proto, ROWS) > 0.5 for proto in protos)
    assert compared(protos, ROWS).agreement == (reference == candidate).mean() < 1


def test_a_language_model_is_judged_by_its_tokens():
    text = "g (int64[n, t] ids) => (float[n, t, 50] y) { e = Gather (table, ids)  y = MatMul (e, w) }"
    protos = pair_of(text, random(8, 50), 0.05 * random(8, 50, seed=1), table=random(50, 8, seed=2))
    ids, following = np.random.default_rng(0).integers(0, 50, (2, 6, 20))
    reference, candidate = (run(proto, ids) for proto in protos)
    comparison = compared(protos, ids, truth=following, metric="perplexity")
    same = (reference.argmax(-1) == candidate.argmax(-1)).sum()
    assert f"the same token at {same} of 120 positions" in comparison.reason

    probabilities = np.exp(candidate) / np.exp(candidate).sum(-1, keepdims=True)
    expected = np.exp(-np.log(np.take_along_axis(probabilities, following[..., None], -1)).mean())
    assert comparison.scores.candidate == pytest.approx(expected, rel=1e-4)


def test_a_small_mask_may_not_vanish_into_its_background():
    text = (
        "g (float[n, 1, 16, 16] x) => (float[n, 1, 16, 16] mask) { m = Conv (x, w)  mask = Sub (m, level) }"
    )
    images = np.zeros((4, 1, 16, 16), np.float32)
    images[range(4), 0, range(4), :3] = 1
    weight = np.full((1, 1, 1, 1), 11, np.float32)
    sound, faded = (pair_of(text, weight, noise, level=np.float32(10)) for noise in (0.1, -2))
    assert "the same mask on 1,024 of 1,024 pixels" in compared(sound, images).headline

    comparison = compared(faded, images, truth=images[:, 0] > 0)
    assert re.match("differs.* 1,012 of 1,024 pixels, but 100% of the foreground", comparison.headline)
    scores = comparison.scores
    assert (scores.metric, scores.reference) == ("iou", 1)
    assert scores.candidate == pytest.approx((1012 / 1024 + 0) / 2)
    assert len(comparison.changed.plot().axes) == 16


@pytest.mark.parametrize("units", [[640] * 4 + [1] * 4, [640, 640, 100, 100, 20, 20, 4, 1]])
def test_scores_may_not_collapse_beside_large_values_even_within_a_budget(units):
    text = (
        "g (float[1, 20, 32] x) => (float[1, 20, 8] y) { a = MatMul (x, w)  s = Sigmoid (a)  y = Mul (s, k) }"
    )
    proto = parsed(text, w=random(32, 8) / 2, k=np.float32(units))
    samples = random(12, 20, 32, seed=1) / 2
    for budget in (None, 0.05):
        small = nk.load(proto).convert("tflite", precision="int8", samples=samples, max_error=budget)
        error = np.abs(small.run(samples[0])["y"] - run(proto, samples[:1]))[..., -1].max()
        assert (small.comparison.verdict == "agrees") == (error < 0.3), small.comparison.reason
    assert small.comparison.verdict == "agrees"


@pytest.mark.parametrize(
    ("changed", "clearly", "budget", "verdict"),
    [
        (5, 5, None, "agrees"),
        (6, 6, None, "differs"),
        (12, 2, None, "agrees"),
        (73, 0, None, "unchecked"),
        (2, 0, 0.99, "differs"),
        (10, 10, 0.9, "agrees"),
    ],
)
def test_the_limits_on_changed_answers(changed, clearly, budget, verdict):
    output = Measurement("y", "int8", answers=Answers("class", 100, changed, clearly), has_moved=True)
    decision = decide(Observations((output,), 100, min_agreement=budget))
    assert decision.verdict == verdict
    assert f"{100 - changed} of 100 samples" in decision.reason


def test_four_bits_have_a_limit_of_their_own():
    for precision, verdict in (("int8", "differs"), ("int4", "agrees")):
        output = Measurement("y", precision, rms_error=0.25, has_moved=True)
        assert decide(Observations((output,), 10)).verdict == verdict


def test_both_models_are_scored_against_the_truth(tmp_path):
    protos = classifier(0.3)
    reference, candidate = (run(proto, ROWS) for proto in protos)
    truth = np.where(np.arange(200) % 4, reference.argmax(1), 0)

    def hits(truth, output):
        return (output.argmax(-1) == truth).mean()

    np.savetxt(tmp_path / "truth.txt", truth, "%d")
    for labels, metric in (
        (tmp_path / "truth.txt", None),
        (list(np.eye(10)[truth]), "accuracy"),
        ({"y": truth}, hits),
    ):
        comparison = compared(protos, ROWS, truth=labels, metric=metric)
        scores = comparison.scores
        assert (scores.reference, scores.candidate) == (hits(truth, reference), hits(truth, candidate))
        first = comparison.changed[0]
        row = truth[first.index], reference[first.index].argmax(), candidate[first.index].argmax()
        assert (first.truth, first.reference, first.candidate) == row
    top5 = (np.argsort(-candidate)[:, :5] == truth[:, None]).any(1).mean()
    assert compared(protos, ROWS, truth=truth, metric="top5").scores.candidate == top5
    rmse = np.sqrt(np.square(candidate - reference).mean())
    assert compared(protos, ROWS, truth=reference).scores.candidate == pytest.approx(rmse, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"truth": [1, 2]}, "2 items, for 4 samples"),
        ({"truth": [1, 2, 3, 4, 5]}, "5 items, for 4 samples"),
        ({"truth": [1, 2, 3, 10]}, "from 0 to 9"),
        ({"truth": list("abcd")}, "has no labels"),
        ({"truth": {"z": [1] * 4}}, "outputs are 'y'"),
        ({"truth": 3}, "for each sample"),
        ({"truth": [1] * 4, "samples": None}, "as `samples=`"),
        ({"metric": "accuracy"}, "as `truth=`"),
        ({"truth": [1] * 4, "metric": "f1"}, "one of 'accuracy'"),
        ({"truth": [1] * 4, "metric": lambda truth, output: truth == output}, r"\[4\] and \[4, 10\]"),
    ],
)
def test_a_truth_that_does_not_fit_is_refused(options, words):
    with pytest.raises(nk.ModelError, match=words):
        compared(classifier(0.02), **{"samples": ROWS[:4], **options})


def test_changed_samples_are_shown_only_when_asked_for(tmp_path):
    text = "g (float[n, 1, 4, 4] x) => (float[n, 10] y) { f = Flatten (x)  y = MatMul (f, w) }"
    images = np.where(ROWS > 0, np.float32(0.4375), ROWS).reshape(-1, 1, 4, 4)
    comparison = compared(pair_of(text, random(16, 10), 0.3 * random(16, 10, seed=1)), images)
    first = comparison.changed[0]
    report = nk.report(comparison.candidate, tmp_path / "report.html", comparison).read_text("utf-8")
    assert f"<td>#{first.index}</td>" in comparison._repr_html_()
    assert "<img" not in comparison._repr_html_() and "The answer changed" not in report
    assert not any("0.4375" in text for text in (report, comparison._repr_html_(), repr(comparison)))
    drawn = comparison.changed.plot().axes[0].images[0].get_array()
    in_grey = np.repeat(images[first.index].ravel(), 3)
    assert np.corrcoef(drawn.ravel(), in_grey)[0, 1] > 0.999


def test_a_devices_own_tolerance_is_the_limit_that_is_named():
    text = "g (float[1, 16] x) => (float[1, 10] y) { y = MatMul (x, w) }"
    models = [nk.load(parsed(text, w=random(16, 10) * gain)) for gain in (1, 1.0005)]
    assert "differs" in compare_outputs(*models, None, Terms()).headline
    assert re.match("agrees.* limit 0.1%", compare_outputs(*models, None, Terms(tolerance=1e-3)).headline)


def test_a_detector_may_not_lose_its_few_detections():
    text = """g (float[1, 500, 2] x) => (float[1, 500, 2] y, float[1, 500, 2] z) {
        m = MatMul (x, w)  y = Softmax (m)  z = Neg (x) }"""
    features = np.zeros((4, 500, 2), np.float32) + np.float32([8, 0])
    features[range(4), range(4)] = 8, 9
    weight = np.eye(2, dtype=np.float32)
    assert "agrees: 'y' gives the same class at 2,000 of 2,000 anchors" in (
        compared(pair_of(text, weight, 0), features).headline
    )
    blind = compared(pair_of(text, weight, np.diag([0, -0.3])), features)
    assert blind.verdict == "differs" and blind.outputs[0].rms_error < 0.15


def test_min_agreement_is_a_budget_on_every_sample_that_was_given():
    text = "g (float[1, 16] x) => (float[1, 10] y) { y = MatMul (x, w) }"
    proto = parsed(text, w=random(16, 10))
    model = nk.load(proto)
    plain = model.convert("onnx", precision="int8", samples=ROWS)
    answers = np.array([plain.run(row)["y"].argmax() for row in ROWS])
    is_same = answers == (ROWS @ random(16, 10)).argmax(1)
    assert not is_same.all()

    # The hard samples come last, beyond those that calibration takes.
    samples = np.concatenate([*[ROWS[is_same]] * 3, ROWS[~is_same]])
    held = model.convert("onnx", precision="int8", samples=samples, min_agreement=1)
    assert f"same class on {len(samples)} of {len(samples)} samples" in held.comparison.reason
    assert all(held.run(row)["y"].argmax() == run(proto, row[None]).argmax() for row in ROWS[~is_same])

    exact = model.convert("onnx", precision="float32", samples=ROWS[:4], min_agreement=0.5, max_error=0.5)
    assert exact.comparison.precision == "float32"


def test_min_agreement_needs_an_output_that_answers():
    model = nk.load(parsed("g (float[1, 16] x) => (float[1, 1] y) { y = MatMul (x, w) }", w=random(16, 1)))
    with pytest.raises(nk.ModelError, match="Use `max_error=`"):
        model.convert("onnx", samples=ROWS[:4], min_agreement=0.9)


def test_a_list_may_have_one_value_on_a_later_sample():
    source = nk.load(parsed("g (float[1, n] x) => (float[1, n] y) { y = Neg (x) }"))
    assert nk.compare(source, source, [random(1, 5), random(1, 1)]).verdict == "agrees"
