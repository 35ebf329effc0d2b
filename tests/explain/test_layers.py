import numpy as np
import pytest
from support.compared import unary, weights
from support.planted import FAULTS, TunableNetwork, eager_tuning, planted, reloaded

import nbconvert_kit as nk
from nbconvert_kit.explain import tracing


@pytest.mark.parametrize("target", ["onnx", "tflite", "coreml"])
@pytest.mark.parametrize("seed", range(2 * len(FAULTS)))
def test_a_planted_fault_is_named_in_a_reloaded_file(seed, target):
    clean, faulty, kind, layer = planted(seed)
    divergence = nk.compare(clean, reloaded(faulty, target), layers=True).first_divergence
    assert divergence.name == layer
    assert kind in divergence.cause


@pytest.mark.parametrize("target", ["tflite", "coreml"])
@pytest.mark.parametrize("seed", range(3))
def test_no_layer_is_named_in_a_clean_conversion(seed, target):
    clean = planted(seed)[0]
    comparison = nk.compare(clean, reloaded(clean, target), layers=True)
    assert (comparison.verdict, comparison.first_divergence) == ("agrees", None)
    assert f"{len(comparison.layers)} layers compared" in repr(comparison)
    assert len(comparison.layers) > comparison.layer_count / 2


@pytest.mark.parametrize(
    ("seed", "kind", "layer"),
    [
        (0, "weights", "first_query"),
        (1, "weights", "second_key"),
        (0, "epsilon", "first_norm"),
        (2, "activation", "first_act"),
        (0, "weights", "stem"),
        (0, "padding", "wide"),
        (1, "weights", "depthwise"),
        (0, "activation", "depthwise_act"),
        (0, "weights", "upsample"),
    ],
)
def test_a_fault_is_named_across_tuning(seed, kind, layer):
    clean, faulty = TunableNetwork(seed).model, TunableNetwork(seed, (kind, layer)).model
    with eager_tuning():
        tuned = reloaded(faulty, "tflite")
    operators = tuned.summary().op_counts
    assert operators["SOFTMAX"] == 12 and operators["DEPTHWISE_CONV_2D"] >= 11
    found = nk.compare(clean, tuned, layers=True).first_divergence
    assert found.name == layer
    assert kind in found.cause
    if kind == "weights":
        assert found.layer.rms_error == pytest.approx(0.01, rel=0.5)


def network(before=lambda g, x: x, between=lambda g, x: x, kernel=None, prefix=""):
    def body(g, x):
        g.scope = prefix
        first = weights(6, 3, 3, 3) if kernel is None else kernel
        x = g.add("Conv", before(g, x), first, weights(6), name=f"{prefix}first", pads=[1] * 4)
        x = between(g, g.add("Relu", x, name=f"{prefix}relu"))
        return g.add("Conv", x, weights(4, 6, 1, 1), name=f"{prefix}last")

    return unary(body, (1, 3, 8, 8), (1, 4, 8, 8))


def divergence(reference, candidate):
    return nk.compare(reference, candidate, layers=True).first_divergence


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda g, x: g.add("Mul", x, 1 / 255), "input scale"),
        (lambda g, x: g.add("Sub", g.add("Mul", x, 2.0), 1.0), "input scale"),
        (lambda g, x: g.add("Gather", x, [2, 1, 0], axis=1), "swapped channels"),
        (lambda g, x: g.add("Transpose", x, perm=[0, 1, 3, 2]), "transposed axes"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "other_"])
def test_mistakes_of_preprocessing(mistake, cause, prefix):
    found = divergence(network(), network(before=mistake, prefix=prefix))
    assert found.name == "first"
    assert cause in found.cause


def test_a_wrong_permutation():
    def turning(perm):
        return network(between=lambda g, x: g.add("Transpose", x, perm=perm, name="turn"))

    found = divergence(turning([0, 1, 3, 2]), turning([0, 1, 2, 3]))
    assert found.name == "turn"
    assert "transposed axes" in found.cause
    assert (found.reference.attributes, found.candidate.attributes) == (
        {"perm": [0, 1, 3, 2]},
        {"perm": [0, 1, 2, 3]},
    )


def test_saturation():
    def clipping(limit):
        return network(between=lambda g, x: g.add("Clip", x, 0.0, limit, name="clip"))

    assert "saturation" in divergence(clipping(100.0), clipping(1.0)).cause


def test_both_sides_weights_are_shown():
    kernel = weights(6, 3, 3, 3).swapaxes(2, 3).copy()
    found = divergence(network(), network(kernel=kernel))
    assert "transposed" in found.cause
    np.testing.assert_array_equal(next(iter(found.reference.weights.values())), weights(6, 3, 3, 3))
    np.testing.assert_array_equal(next(iter(found.candidate.weights.values())), kernel)


def test_overflow():
    def squaring(dtype):
        def body(g, x):
            large = g.add("Mul", x, 900.0)
            narrow = g.add("Cast", g.add("Mul", large, large), to=dtype, name="narrow")
            return g.add("Sqrt", g.add("Cast", narrow, to=np.float32))

        return unary(body)

    found = divergence(squaring(np.float32), squaring(np.float16))
    assert found.name == "narrow"
    assert "overflow" in found.cause


def test_the_layer_that_makes_an_error_is_named_and_not_the_one_that_amplifies_it():
    def cancelling(rounding, fault):
        def body(g, x):
            large = g.add("Add", g.add("Mul", x, rounding), 1000.0, name="raise")
            small = g.add("Sub", large, 1000.0, name="cancel")
            return g.add("MatMul", small, weights(64, 64) * fault, name="dense")

        return unary(body)

    assert divergence(cancelling(1.0, 1.0), cancelling(1.00001, 1.0)) is None
    assert divergence(cancelling(1.0, 1.0), cancelling(1.00001, 1.01)).name == "dense"


@pytest.mark.parametrize("target", ["onnx", "tflite"])
def test_the_channels_that_a_saved_int8_file_has_rescaled_are_scaled_back(target, tmp_path):
    sizes = np.geomspace(0.1, 5, 6, dtype=np.float32)[:, None, None]

    def uneven(order):
        def body(g, x):
            x = g.add("Relu", g.add("Conv", x, weights(6, 3, 3, 3) * sizes[:, None], name="first"))
            x = g.add("Relu", g.add("Conv", x, weights(6, 6, 1, 1) / sizes, name="second"))
            return g.add("Conv", x, weights(3, 6, 1, 1)[:, order], name="last")

        return unary(body, (1, 3, 10, 10), (1, 3, 8, 8))

    source, samples = uneven([0, 1, 2, 3, 4, 5]), weights(4, 3, 10, 10)
    small = uneven([1, 0, 3, 2, 5, 4]).convert(target, precision="int8", samples=samples)
    comparison = nk.compare(source, nk.load(small.save(tmp_path / "small")), samples, layers=True)
    assert comparison.first_divergence.name == "last"
    assert len(comparison.layers) >= 4 and all(layer.rms_error < 0.05 for layer in comparison.layers[:-2])
    expected, actual = comparison.values(comparison.layers[0].name)
    assert np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()


def test_the_layers_of_four_bits_can_be_compared():
    source = unary(lambda g, x: g.add("MatMul", x, weights(64, 64), name="dense"))
    assert nk.compare(source, source.convert("onnx", precision="int4-weights"), layers=True).layers


def test_a_large_model_is_traced_in_parts(monkeypatch):
    clean, faulty, _, layer = planted(0)
    monkeypatch.setattr(tracing, "BATCH_BYTES", (40_000, 40_000))
    assert divergence(clean, faulty).name == layer


def test_values_and_tables_of_layers():
    clean = planted(0)[0]
    comparison = nk.compare(clean, clean.convert("tflite"), layers=True)
    expected, actual = comparison.values("up")
    assert expected.shape[2:] == (16, 16)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert comparison.to_pandas().set_index("name").loc["up", "matched_by"] == "provenance"
    with pytest.raises(nk.ModelError, match="to_pandas"):
        comparison.values("nothing")


def test_a_fault_in_scores_is_traced_past_the_boxes_that_dwarf_them():
    def detector(fault):
        def body(g, x):
            logits = g.add("MatMul", x, weights(4, 2) * fault, name="classes")
            scores = g.add("Sigmoid", g.add("Sub", logits, 8.0))
            return g.add("Identity", g.add("Concat", g.add("Mul", x, 3e3), scores, axis=2))

        return unary(body, (1, 100, 4), (1, 100, 6))

    assert divergence(detector(1.0), detector(1.01)).name == "classes"


def test_comparing_layers_leaves_both_models_as_they_were(tmp_path):
    source = network()
    lite = source.convert("tflite")
    before = lite.save(tmp_path / "before.tflite").read_bytes()
    nk.compare(source, lite, layers=True)
    assert lite.save(tmp_path / "after.tflite").read_bytes() == before
