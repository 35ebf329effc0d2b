"""`max_error` and `nk.tradeoffs`."""

import numpy as np
import pytest
from support.onnx_text import normal, parsed, run

import nbconvert_kit as nk

SAMPLES = [{"x": normal(4, 96, seed=seed) * (np.arange(96) > 0)} for seed in range(8)]
SAMPLES = [{"x": sample["x"].astype(np.float32)} for sample in SAMPLES]


def chain(fragile=None, depth=12):
    """The fragile layer has huge weights for an input that is always zero, so 8 bits erase its others."""
    weights = {f"w{n}": np.linalg.qr(normal(96, 96, seed=n))[0] for n in range(depth)}
    for weight in weights.values():
        weight[:, 0] = 0
    if fragile is not None:
        weights[f"w{fragile}"][0] = 30
    names = ["x", *(f"t{n}" for n in range(depth - 1)), "y"]
    layers = (
        f"m{n} = MatMul ({names[n]}, w{n}) {names[n + 1]} = LeakyRelu <alpha = 0.9> (m{n})"
        for n in range(depth)
    )
    return parsed(f"net (float[4, 96] x) => (float[4, 96] y) {{ {' '.join(layers)} }}", **weights)


@pytest.mark.parametrize(
    ("target", "precision", "fragile"),
    [("tflite", "int8", 3), ("onnx", "int8-weights", 0), ("coreml", "int8-weights", 0)],
)
def test_just_the_fragile_layer_is_kept(target, precision, fragile):
    source = chain(fragile)
    small = nk.load(source).convert(target, precision=precision, samples=SAMPLES, max_error=0.1)
    [note] = [note for note in small.history[-1].notes if "float16 weights" in note or "at float32" in note]
    assert "kept 1 of 12 layers" in note and note.endswith(f": m{fragile}.")
    assert small.comparison.error <= 0.1
    assert source.ByteSize() / small.file.size > 2.6
    expected = run(source, **SAMPLES[1])[0]
    assert abs(small.run(SAMPLES[1])["y"] - expected).max() < 0.15 * abs(expected).max()


def test_the_budget_holds_on_samples_that_calibration_never_saw():
    louder = [{"x": sample["x"] * (10 if number % 2 else 1)} for number, sample in enumerate(SAMPLES)]
    small = nk.load(chain(depth=3)).convert("tflite", precision="int8", samples=louder, max_error=0.05)
    assert small.comparison.samples == 8 and small.comparison.error <= 0.05
    assert "QUANTIZE" not in small.summary().op_counts  # ranges from the quiet half would clip the rest


def test_the_budget_holds_on_one_rare_sample_among_many():
    samples = [{"x": SAMPLES[0]["x"] * np.float32(1 - number / 100)} for number in range(40)]
    samples[19] = {"x": SAMPLES[1]["x"] * 10}  # neither calibrated on nor among those tried first
    small = nk.load(chain(depth=3)).convert("onnx", precision="int8", samples=samples, max_error=0.05)
    expected = run(chain(depth=3), **samples[19])[0]
    assert abs(run(small.native, **samples[19])[0] - expected).max() <= 0.05 * abs(expected).max()


def test_a_budget_that_nothing_holds_leaves_float32():
    small = nk.load(chain(depth=3)).convert("onnx", max_error=1e-7)
    assert small.comparison.error == 0


def test_sweep():
    model = nk.load(chain(depth=3))
    sweep = nk.tradeoffs(model, "tflite")
    table = sweep.to_pandas()
    assert table["precision"].tolist() == ["float32", "float16", "int8-weights", "int8"]
    assert table["size"][:3].is_monotonic_decreasing and table["error"][:3].is_monotonic_increasing
    assert (table["latency"][:3] > 0).all()
    assert (sweep[3].verdict, sweep[3].model) == ("refused", None) and "samples=" in sweep[3].note
    assert sweep.best(5e-3) is sweep[1].model and sweep[1].model.history[0].model is model
    assert len(sweep.plot().axes[0].patches) == 3
    assert "int8-weights" in repr(sweep) and "int8-weights" in sweep._repr_html_()
    with pytest.raises(nk.ModelError, match="within 1e-12"):
        type(sweep)(sweep[1:]).best(1e-12)


def test_sweep_on_a_dask_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    source = chain(depth=3)
    cluster = distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        order = {"samples": iter(SAMPLES), "max_error": [None, 0.01], "executor": client.get_executor()}
        sweep = nk.tradeoffs(nk.load(source), ["tflite", "onnx"], "int8", **order)
    assert [(option.target, option.max_error) for option in sweep] == [
        (target, budget) for target in ("tflite", "onnx") for budget in (None, 0.01)
    ]
    reloaded = nk.load(
        sweep[3].model.save(tmp_path / "model.onnx")
    )  # after the cluster and its files are gone
    np.testing.assert_allclose(reloaded.run(SAMPLES[0])["y"], run(source, **SAMPLES[0])[0], atol=0.05)


def test_core_ml_keeps_int8_weights_where_only_activations_do_harm():
    louder = [{"x": sample["x"] * (10 if number % 2 else 1)} for number, sample in enumerate(SAMPLES)]
    source = chain(depth=3)
    small = nk.load(source).convert("coreml", precision="int8", samples=louder, max_error=0.05)
    assert small.comparison.error <= 0.05 and "quantize" not in small.summary().op_counts
    assert source.ByteSize() / small.file.size > 3


def test_core_ml_int8_keeps_overflowing_layers_in_float32():
    text = "net (float[4, 96] x) => (float[4, 96] y) { a = MatMul (x, w) b = Mul (a, a) y = Sqrt (b) }"
    model = nk.load(parsed(text, w=100 * normal(96, 96)))
    assert model.convert("coreml", precision="int8", samples=SAMPLES).comparison.error < 0.05


def test_core_ml_keeps_a_layer_whose_result_is_fused_away():
    text = "net (float[4, 96] x) => (float[4, 96] y) { [dense] a = MatMul (x, w) y = Add (a, b) }"
    model = nk.load(parsed(text, w=normal(96, 96), b=normal(96)))
    assert model.convert("coreml", precision="int8-weights", keep_float32=["dense"]).comparison.error < 1e-5
