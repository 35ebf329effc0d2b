import pickle
import tracemalloc

import numpy as np
import pytest
from support.compared import model_of, spec, unary, weights

import nbconvert_kit as nk
from nbconvert_kit.verify import kept_results


def scaled(factor, **options):
    return unary(lambda g, x: g.add("Mul", x, factor), **options)


def test_rounding_agrees_and_a_small_fault_differs():
    assert nk.compare(scaled(3.0), scaled(3.00001)).verdict == "agrees"
    comparison = nk.compare(scaled(3.0), scaled(3.003))
    assert comparison.verdict == "differs"
    assert comparison.error == pytest.approx(1e-3, rel=0.01)
    assert "'y' differs by 0.1% of its largest value, limit 0.02%" in repr(
        pickle.loads(pickle.dumps(comparison))
    )


def test_tiny_outputs_are_judged_on_their_own_scale():
    assert nk.compare(scaled(1e-9), scaled(2e-9)).verdict == "differs"


@pytest.mark.parametrize("shape", [(1, 200, 5), (1, 5)])
def test_a_fault_in_scores_beside_boxes_is_caught(shape):
    def detector(score_gain):
        gains = np.array([600, 600, 600, 600, score_gain], np.float32)
        return unary(lambda g, x: g.add("Mul", g.add("Sigmoid", x), gains), shape)

    comparison = nk.compare(detector(1.0), detector(0.93))
    assert comparison.error < 2e-4
    assert comparison.verdict == "differs"
    assert "small values" in comparison.reason


def test_nan_never_agrees():
    root = unary(lambda g, x: g.add("Sqrt", x))
    safe = unary(lambda g, x: g.add("Sqrt", g.add("Relu", x)))
    negative = {"x": -np.ones((1, 64))}
    assert "NaN" in nk.compare(safe, root, negative).reason
    assert nk.compare(safe, root, negative).broken
    assert nk.compare(root, safe, negative).verdict == "differs"
    assert nk.compare(root, root, negative).verdict == "unchecked"


def test_generated_samples_avoid_nan():
    root = unary(lambda g, x: g.add("Log", x))
    assert nk.compare(root, root).verdict == "agrees"


def test_equal_infinities_agree():
    masked = unary(lambda g, x: g.add("Where", np.arange(64) < 60, x, -np.inf))
    assert nk.compare(masked, masked).verdict == "agrees"


def test_outputs_that_ignore_the_input_are_unchecked():
    dead = unary(lambda g, x: g.add("Add", g.add("Mul", x, 0.0), weights(1, 64)))
    for samples in (None, {"x": weights(1, 64)}):
        comparison = nk.compare(dead, dead, samples)
        assert comparison.verdict == "unchecked"
        assert "was the same for every sample" in comparison.reason


def test_one_sample_is_enough_for_a_live_model():
    assert nk.compare(scaled(2.0), scaled(2.0), {"x": np.zeros((1, 64))}).verdict == "agrees"


def test_ties_in_argmax_raise_no_alarm_but_another_winner_does():
    def best(op, **attributes):
        def body(g, x):
            return g.add(op, g.add("Concat", x, x, axis=1), axis=1, keepdims=0, **attributes)

        return unary(body, (20, 8), (20,), "int64")

    tied = nk.compare(best("ArgMax"), best("ArgMax", select_last_index=1))
    assert tied.verdict == "agrees"
    assert "ties" in tied.notes[0]
    assert nk.compare(best("ArgMax"), best("ArgMin")).verdict == "differs"


def test_detections_of_equal_score_may_swap():
    def top(nudge):
        def body(g, x):
            _, order = g.add_many("TopK", g.add("Add", x, nudge), [40], outputs=2)
            return g.add("Gather", weights(50, 4), order)

        return unary(body, (50,), (40, 4))

    scores, nudge = np.linspace(1, 0, 50, dtype=np.float32), np.zeros(50, np.float32)
    scores[8], nudge[8] = scores[7], 2e-7
    assert nk.compare(top(nudge * 0), top(nudge), {"x": scores}).verdict == "agrees"


def test_rounding_that_the_model_amplifies_is_no_fault():
    def touchy(gain, fault=1.0):
        def body(g, x):
            return g.add("Mul", g.add("Sin", g.add("Mul", g.add("Mul", x, gain), 1000.0)), fault)

        return unary(body)

    comparison = nk.compare(touchy(1.0), touchy(1.0000003))
    assert comparison.error > 2e-4
    assert comparison.verdict == "agrees"
    assert "sensitive to rounding" in comparison.notes[0]
    assert nk.compare(touchy(1.0), touchy(1.0, fault=1.1)).verdict == "differs"


def test_a_random_model_is_unchecked():
    def noisy(seed):
        return unary(lambda g, x: g.add("Add", x, g.add("RandomNormalLike", x, seed=seed)))

    assert nk.compare(noisy(1.0), noisy(2.0)).verdict == "unchecked"


def test_float16_is_judged_as_float16():
    def half(gain):
        return unary(
            lambda g, x: g.add("Cast", g.add("Cast", g.add("Mul", x, gain), to=np.float16), to=np.float32)
        )

    def annotated(gain):
        return unary(
            lambda g, x: g.add("Mul", x, g.add("Cast", np.full((1, 64), gain, np.float16), to=np.float32))
        )

    for lower in (half, annotated):
        comparison = nk.compare(scaled(1.1), lower(1.1))
        assert (comparison.verdict, comparison.precision) == ("agrees", "float16")
        assert nk.compare(scaled(1.1), lower(1.2)).verdict == "differs"
    assert "collapsed" in nk.compare(scaled(1.1), annotated(1e-9)).reason


def test_another_converters_names_order_and_layout_are_followed():
    ours = model_of(
        lambda g, x: [g.add("Relu", x), g.add("Neg", x)],
        [spec("image", (1, 3, 4, 5))],
        [spec("a", (1, 3, 4, 5)), spec("b", (1, 3, 4, 5))],
    )
    theirs = model_of(
        lambda g, x: [g.add("Neg", x), g.add("Relu", x)],
        [spec("serving_default_input", (1, 4, 5, 3))],
        [spec("Identity", (1, 4, 5, 3)), spec("Identity_1", (1, 4, 5, 3))],
    )
    for samples in (None, weights(1, 3, 4, 5), {"serving_default_input": weights(1, 4, 5, 3)}):
        comparison = nk.compare(ours, theirs, samples)
        assert comparison.verdict == "agrees"
        assert [output.candidate_name for output in comparison.outputs] == ["Identity_1", "Identity"]


def test_models_that_take_other_inputs_are_unchecked():
    comparison = nk.compare(scaled(1.0), scaled(1.0, shape=(1, 7)))
    assert comparison.verdict == "unchecked"
    assert "float32[1, 7]" in comparison.reason


def test_another_output_shape_differs():
    assert nk.compare(scaled(1.0), unary(lambda g, x: g.add("Transpose", x), out=(64, 1))).broken


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    monkeypatch.setattr(kept_results, "KEPT_BYTES", 1 << 20)
    model = scaled(2.0, shape=(1, 50_000))

    def peak(count):
        tracemalloc.start()
        samples = (weights(1, 50_000, seed=seed) for seed in range(count))
        assert nk.compare(model, model, samples).samples == count
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(192) < 1.2 * peak(48)


def test_tables():
    table = nk.compare(scaled(1.0), scaled(1.5)).to_pandas()
    assert table.loc[0, "name"] == "y"
    assert table.loc[0, "error"] == pytest.approx(0.5)
    assert table.loc[0, "top1"] == 1


def test_rounding_that_reaches_a_nearly_dead_channel_is_no_fault():
    def heatmaps(noise):
        offsets = np.array([0, 0, -1.9999], np.float32)
        return unary(lambda g, x: g.add("Relu", g.add("Add", g.add("Add", x, noise), offsets)), (1, 400, 3))

    sample = np.linspace(-2, 2, 1200).reshape(1, 400, 3)
    noise = np.full((1, 400, 3), 2e-5, np.float32)
    assert nk.compare(heatmaps(noise * 0), heatmaps(noise), sample).verdict == "agrees"


def test_slightly_wrong_scores_are_caught_even_when_the_boxes_round_more():
    def detector(box_gain, score_gain):
        gains = np.array([600 * box_gain] * 4 + [0.01 * score_gain], np.float32)
        return unary(lambda g, x: g.add("Mul", g.add("Sigmoid", x), gains), (1, 200, 5))

    assert nk.compare(detector(1, 1), detector(1.000002, 1)).verdict == "agrees"
    assert nk.compare(detector(1, 1), detector(1.000002, 1.01)).verdict == "differs"


def test_rounding_that_builds_up_in_a_text_model_is_no_fault():
    def deep(rounding, fault=1.0):
        def body(g, ids):
            x = g.add("Gather", weights(50, 16) * np.float32(rounding), ids)
            for depth in range(12):
                x = g.add("Sin", g.add("Mul", x, 2.2 * (fault if depth == 11 else 1)))
            return x

        return model_of(body, [spec("ids", (1, 20), "int64")], [spec("y", (1, 20, 16))])

    comparison = nk.compare(deep(1), deep(1.000001))
    assert comparison.error > 2e-4
    assert comparison.verdict == "agrees"
    assert nk.compare(deep(1), deep(1, fault=1.0004)).verdict == "differs"


@pytest.mark.parametrize(
    ("body", "shape", "dtype"),
    [
        (lambda g, x: g.add("ReduceSum", x, keepdims=0), (), "float32"),
        (lambda g, x: g.add("Greater", x, 0.5), (1, 64), "bool"),
        (lambda g, x: g.add("NonZero", g.add("Relu", x)), (2, None), "int64"),
        (lambda g, x: g.add("Cast", x, to=8), (1, 64), "object"),
    ],
)
def test_outputs_of_every_kind(body, shape, dtype):
    def model(offset):
        return model_of(
            lambda g, x: body(g, g.add("Add", x, offset)), [spec("x", (1, 64))], [spec("y", shape, dtype)]
        )

    assert nk.compare(model(0.0), model(0.0), layers=True).verdict == "agrees"
    assert nk.compare(model(0.0), model(0.4), layers=True).verdict == "differs"


def test_the_reason_quotes_the_error_over_all_samples():
    clipped = unary(lambda g, x: g.add("Min", x, 1.0))
    comparison = nk.compare(scaled(1.0), clipped, [np.full(64, 1.01), np.full(64, 2.0)])
    assert "differs by 50%" in comparison.reason


def test_an_output_without_its_batch_axis_is_followed_across_formats():
    ours = unary(lambda g, x: g.add("Relu", x), (1, 4, 4, 3))
    squeezed = unary(
        lambda g, x: g.add("Transpose", g.add("Squeeze", g.add("Relu", x)), perm=[2, 0, 1]),
        (1, 4, 4, 3),
        (3, 4, 4),
    )
    assert nk.compare(ours, squeezed.convert("tflite")).verdict == "agrees"
