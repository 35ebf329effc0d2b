"""Keras and SavedModel as targets. `convert` itself compares each result with onnxruntime's."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.compared import model_of, spec, weights
from support.keras_files import keras, normal

import nbconvert_kit as nk
from nbconvert_kit.formats.keras import versions

TARGETS = ("keras", "tensorflow")


def agreeing(source, target, **options):
    converted = source.convert(target, **options)
    assert converted.comparison.verdict == "agrees", converted.comparison.reason
    return converted


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    source = nk.load(nk.examples.hybrid(tmp_path_factory.mktemp("hybrid")))
    return source, agreeing(source, "keras")


def free_sizes():
    """Every way in which a size that is known only at run time can shape a tensor."""

    def body(graph, x):
        add, shape = graph.add, graph.add("Shape", x)
        width = add("Slice", shape, [3], [4])
        flat = add("Reshape", add("Conv", x, weights(2, 2, 3, 3), pads=[1] * 4), [0, 2, -1])
        y = add("Reshape", add("Softmax", flat), shape)
        y = add("Add", y, add("Slice", weights(200), [0], width))
        y = add("Concat", y, add("Expand", graph.constant(weights(1, 2, 1, 1), "token"), shape), axis=1)
        y = add("Resize", y, None, [1.0, 1.0, 2.0, 2.0])
        return add("Pad", y, add("Concat", width, [0], axis=0), None, [3])

    return model_of(body, [spec("x", ("n", 2, "h", "w"))], [spec("y", ("n", 4, None, None))])


def overhanging_pool():
    def body(graph, x):
        return graph.add("AveragePool", x, kernel_shape=[3, 3, 3], pads=[1] * 6)

    return model_of(body, [spec("x", (1, 2, 2, 4, 4))], [spec("y", (1, 2, 2, 4, 4))])


def test_layers_are_stock_named_and_trainable(hybrid):
    source, converted = hybrid
    native = converted.native
    kinds = {layer.name: type(layer).__name__ for layer in native.layers}
    expected = {"stem": "Conv2D", "stem_norm": "BatchNormalization", "depthwise": "DepthwiseConv2D"}
    assert (expected | {"head": "Dense", "tokens": "Embedding"}).items() <= kinds.items()
    assert "LayerNormalization" in kinds.values()
    statistics = 3 * 2 * 16
    stored = [source.file.weight(name) for name in source.file.outline.weights]
    learned = sum(w.size for w in stored if w.dtype == np.float32 and w.size > 1) - statistics
    assert sum(np.prod(w.shape) for w in native.trainable_weights) == learned
    images, labels = normal(4, 1, 16, 16), np.arange(4)
    native.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), run_eagerly=True)
    losses = [native.train_on_batch(images, labels) for _ in range(3)]
    assert losses[-1] < losses[0]


def test_true_constants_do_not_train():
    def body(graph, x):
        x = graph.add("Sub", x, graph.constant(weights(3), "mean"))
        x = graph.add("Tanh", graph.add("MatMul", x, graph.constant(weights(3, 400), "projection")))
        x = graph.add("Add", x, graph.constant(np.arange(400, dtype="f4") + 0.5, "anchors"))
        return graph.add("Mul", x, graph.constant(weights(400), "gain"))

    native = agreeing(model_of(body, [spec("x", (1, 3))], [spec("y", (1, 400))]), "keras").native
    assert sorted(np.prod(w.shape) for w in native.trainable_weights) == [400, 1200]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_opens_on_other_back_ends_without_this_package(backend, hybrid, tmp_path):
    pytest.importorskip(backend)
    for name, source, x in [
        ("hybrid", hybrid[0], normal(3, 1, 16, 16)),
        ("free", free_sizes(), normal(3, 2, 5, 7)),
        ("pool", overhanging_pool(), normal(3, 2, 2, 4, 4)),
    ]:
        source.convert("keras").save(tmp_path / f"{name}.keras")
        rows = [next(iter(source.run({source.inputs[0].name: row[None]}).values())) for row in x]
        np.savez(tmp_path / name, x=x, y=np.concatenate(rows))
    script = (
        "import sys; sys.modules['nbconvert_kit'] = None\n"
        "import keras, numpy as np\n"
        "for name in ('hybrid', 'free', 'pool'):\n"
        "    io = np.load(name + '.npz')\n"
        "    y = keras.saving.load_model(name + '.keras').predict_on_batch(io['x'])\n"
        "    np.testing.assert_allclose(y, io['y'], 1e-4, 1e-5)"
    )
    environment = os.environ | {"KERAS_BACKEND": backend}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_saves_as_h5_that_plain_keras_reads(hybrid, tmp_path):
    source, converted = hybrid
    image = normal(1, 1, 16, 16)
    path = converted.save(tmp_path / "hybrid.h5")
    assert_close(keras.saving.load_model(path)(image), source.run({"image": image})["logits"])
    assert nk.compare(source, nk.load(path)).verdict == "agrees"


def test_goes_on_to_tflite_with_its_weights_as_constants(hybrid):
    assert "GATHER" not in agreeing(nk.load(hybrid[1].native), "tflite").summary().op_counts
    agreeing(free_sizes().convert("keras"), "tflite")


def test_layers_are_compared_by_provenance(hybrid):
    source, converted = hybrid
    for candidate in (converted, agreeing(source, "tensorflow")):
        comparison = nk.compare(source, candidate, layers=True)
        assert comparison.first_divergence is None
        assert sum(layer.matched_by == "provenance" for layer in comparison.layers) > 8


def test_a_deep_graph_with_a_shared_weight_opens_in_plain_keras():
    def body(graph, x):
        y, matrix = x, graph.constant(weights(3, 3, scale=0.2), "step.weight")
        for _ in range(350):
            y = graph.add("Add", graph.add("Sin", graph.add("MatMul", y, matrix)), x)
        return y

    source, x = model_of(body, [spec("x", (2, 3))], [spec("y", (2, 3))]), normal(2, 3)
    converted = source.convert("keras", check=False)
    assert converted.summary().node_count > 1050
    assert_close(converted.native(x), source.run({"x": x})["y"])


def test_skip_connections_pass_by_the_parts_of_a_deep_graph():
    def body(graph, x, late, unused):
        y, skips = x, []
        for _ in range(10):
            y = graph.add("Sin", y)
            skips.append(y)
        for _ in range(1210):
            y = graph.add("Sin", y)
        return [graph.add("Sum", y, late, *skips), skips[0]]

    inputs = [spec(name, (2, 3)) for name in ("x", "late", "unused")]
    source = model_of(body, inputs, [spec(name, (2, 3)) for name in ("y", "early")])
    converted = source.convert("keras", check=False)
    parts = [layer for layer in converted.native.layers if isinstance(layer, keras.Model)]
    assert [(len(part.inputs), len(part.outputs)) for part in parts] == [(1, 11), (1, 1), (12, 1)]
    feeds = {spec.name: normal(2, 3) + index for index, spec in enumerate(inputs)}
    results = converted.native(list(feeds.values()))
    for actual, expected in zip(results, source.run(feeds).values(), strict=True):
        assert_close(actual, expected)


def test_layers_of_one_class_keep_their_own_weights_in_any_order():
    """A file finds a layer's weights by its place in Keras's order, which is not the order of making."""

    def body(graph, x):
        def dense(x, seed):
            return graph.add("Tanh", graph.add("MatMul", x, weights(3, 3, seed=seed)))

        short, long = dense(x, 0), dense(dense(dense(x, 1), 2), 3)
        return [short, graph.add("Add", dense(x, 4), long)]

    agreeing(model_of(body, [spec("x", (2, 3))], [spec("a", (2, 3)), spec("b", (2, 3))]), "keras")


@pytest.mark.parametrize("target", TARGETS)
def test_free_sizes_survive(target):
    source, x = free_sizes(), normal(3, 2, 5, 7)
    assert_close(agreeing(source, target).run({"x": x})["y"], source.run({"x": x})["y"])


@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1}), ("GRU", 3, {}), ("RNN", 1, {})],
)
def test_recurrent_layers(op, gates, settings):
    def body(graph, x):
        stored = weights(1, gates * 3, 2), weights(1, gates * 3, 3, seed=1), weights(1, gates * 6, seed=2)
        return graph.add(op, x, *stored, hidden_size=3, **settings)

    source = model_of(body, [spec("x", ("steps", 2, 2))], [spec("y", ("steps", 1, 2, 3))])
    assert op.replace("RNN", "SimpleRNN") in agreeing(source, "keras").summary().op_counts
    agreeing(source, "tensorflow")


@pytest.mark.parametrize("target", TARGETS)
def test_a_free_channel_axis_that_the_weights_fix(target):
    def body(graph, x):
        return graph.add("Conv", x, weights(3, 1, 2, 2), group=3)

    source, x = model_of(body, [spec("x", "nchw")], [spec("y", ("n", 3, None, None))]), normal(2, 3, 4, 5)
    assert_close(agreeing(source, target, samples={"x": x}).run({"x": x})["y"], source.run({"x": x})["y"])


@pytest.mark.parametrize("target", TARGETS)
def test_branches_with_results_of_different_sizes(target):
    def body(graph, x):
        longer, negated = graph.subgraph(), graph.subgraph()
        longer.output(longer.add("Concat", x, x, axis=0), spec("a", (4,)))
        negated.output(negated.add("Neg", x), spec("b", (2,)))
        positive = graph.add("Greater", graph.add("ReduceSum", x), 0.0)
        return graph.add("If", positive, then_branch=longer, else_branch=negated)

    converted = agreeing(model_of(body, [spec("x", (2,))], [spec("y", (None,))]), target)
    assert_close(converted.run({"x": np.float32([1, 2])})["y"], [1, 2, 1, 2])
    assert_close(converted.run({"x": np.float32([1, -2])})["y"], [-1, 2])


def test_a_loop_on_data_is_tensorflows_own_and_keras_refuses_it():
    def body(graph, x):
        step = graph.subgraph()
        _, _, value = (
            step.input(s) for s in (spec("i", (), "int64"), spec("c", (), "bool"), spec("v", (1,)))
        )
        grown = step.add("Add", step.add("Abs", value), 1.5)
        step.output(step.add("Less", step.add("Squeeze", grown), 10.0), spec("again", (), "bool"))
        step.output(grown, spec("next", (1,)))
        return graph.add("Loop", None, np.array(True), x, body=step, name="grow")

    source = model_of(body, [spec("x", (1,))], [spec("y", (1,))])
    assert_close(source.convert("tensorflow").run({"x": np.float32([1])})["y"], [10])
    with pytest.raises(nk.ModelError, match="grow"):
        source.convert("keras")


def test_survives_tensorflows_optimizer(tmp_path):
    def body(graph, x):
        return graph.add(
            "Mul", graph.add("HardSwish", graph.add("Conv", x, weights(4, 4, 1, 1), weights(4))), 0.95
        )

    source, x = model_of(body, [spec("x", (2, 4, 5, 5))], [spec("y", (2, 4, 5, 5))]), normal(2, 4, 5, 5)
    expected = source.run({"x": x})["y"]
    assert_close(source.convert("keras").native.predict_on_batch(x), expected)
    served = tf.saved_model.load(str(source.convert("tensorflow").save(tmp_path / "saved")))
    assert_close(served.signatures["serving_default"](x=tf.constant(x))["y"], expected)


def test_names_order_and_dtypes_survive(tmp_path):
    def body(graph, ids, x):
        return [graph.add("Neg", x), graph.add("Add", ids, 2**40)]

    inputs = [spec("TokenIds", (2,), "int64"), spec("a/b.1", (2,), "float64")]
    source = model_of(body, inputs, [spec("Z", (2,), "float64"), spec("ids.out", (2,), "int64")])
    for target in TARGETS:
        converted = agreeing(source, target)
        assert [(s.name, s.dtype.name) for s in converted.inputs + converted.outputs] == [
            *(("TokenIds", "int64"), ("a_b_1", "float64"), ("Z", "float64"), ("ids.out", "int64"))
        ]
        assert "a_b_1" in " ".join(converted.history[-1].notes)
    loaded = tf.saved_model.load(str(converted.save(tmp_path / "saved")))
    results = loaded.signatures["serving_default"](
        TokenIds=tf.constant([1, 2], tf.int64), a_b_1=tf.ones(2, tf.float64)
    )
    assert results["ids.out"].numpy().tolist() == [2**40 + 1, 2**40 + 2]


@pytest.mark.parametrize("target", TARGETS)
def test_other_precisions_are_refused(target, hybrid):
    with pytest.raises(nk.ModelError, match="float32"):
        hybrid[0].convert(target, precision="float16")


def stock_results(converted, feeds, tmp_path):
    model = keras.saving.load_model(converted.save(tmp_path / "model.keras"))
    return keras.tree.flatten(model.predict_on_batch(list(feeds) if len(feeds) > 1 else feeds[0]))


@pytest.mark.filterwarnings("ignore:.*not confirmed")
def test_numbers_that_float32_would_round_stay_exact(tmp_path):
    times, counts = np.array([1.7e9 + 0.5, 1.7e9 + 1]), np.uint32([2**32 - 1, 0])
    rows = np.int32([[4097, 4099], [-4097, 1]])

    def body(graph, times, counts, rows):
        wide = graph.add("Mul", graph.add("Cast", rows, to=7), 2**14 + 1)
        return [
            graph.add("Less", times, np.float64(1.7e9 + 0.75)),
            graph.add("Sub", times, np.float64(1.7e9 + 0.25)),
            graph.add("Less", np.uint32(1), counts),
            graph.add("MatMul", rows, rows),
            graph.add("MatMul", wide, wide),
        ]

    wide = rows.astype(np.int64) * (2**14 + 1)
    expected = [times < 1.7e9 + 0.75, times - (1.7e9 + 0.25), counts > 1, rows @ rows, wide @ wide]
    feeds = {"times": times, "counts": counts, "rows": rows}
    source = model_of(
        body,
        [spec(name, array.shape, array.dtype) for name, array in feeds.items()],
        [spec(f"y{index}", array.shape, array.dtype) for index, array in enumerate(expected)],
    )
    converted = source.convert("keras", check=False)
    results = stock_results(converted, list(feeds.values()), tmp_path)
    for output, result, array in zip(converted.outputs, results, expected, strict=True):
        assert output.dtype == array.dtype
        np.testing.assert_array_equal(result, array, strict=True)


def test_the_branch_that_is_not_taken_reads_nothing_out_of_range():
    def body(graph, x):
        found = graph.add("Reshape", graph.add("NonZero", graph.add("Greater", x, 0.0)), [-1])
        count = graph.add("Shape", found)
        highest, lowest = graph.subgraph(), graph.subgraph()
        last = highest.add("Div", highest.add("Sub", highest.add("Mul", count, count), count), count)
        highest.output(highest.add("Gather", x, highest.add("Gather", found, last)), spec("a", (1,)))
        lowest.output(lowest.add("ReduceMin", x), spec("b", (1,)))
        is_found = graph.add("Greater", graph.add("Size", found), 0)
        return graph.add("If", is_found, then_branch=highest, else_branch=lowest)

    converted = model_of(body, [spec("x", (3,))], [spec("y", (1,))]).convert("keras", check=False)
    assert converted.run({"x": np.float32([-1, 2, 3])})["y"].tolist() == [3]
    assert converted.run({"x": np.float32([-1, -2, -3])})["y"].tolist() == [-3]


def scattering(reduction):
    def body(graph, x):
        return graph.add("ScatterND", x, np.array([[0], [0], [2]]), graph.add("Neg", x), reduction=reduction)

    return model_of(body, [spec("x", (3,))], [spec("y", (3,))])


def test_the_step_and_the_card_name_the_oldest_keras(tmp_path):
    converted = agreeing(scattering("add"), "keras")
    assert "It opens in Keras 3.12 or later." in converted.history[-1].notes
    reopened = nk.load(converted.save(tmp_path / "model.keras"))
    assert reopened.file.outline.facts["needs"] == "Keras 3.12"
    needs = "Keras 3.14" if versions.installed() >= (3, 14) else "Keras 3.12"  # which builds it from others
    assert agreeing(scattering("max"), "keras").file.outline.facts["needs"] == needs


@pytest.mark.parametrize("shape", [(1, 6, 1), (6, 1), (6, 1, 1), (6,)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_vector_is_added_along_its_own_axis(shape, is_constant):
    def body(g, x, y=None):
        return g.add("Add", x, weights(*shape) if is_constant else y)

    inputs = [spec("x", (6, 6, 6)), *([] if is_constant else [spec("y", shape)])]
    agreeing(model_of(body, inputs, [spec("z", (6, 6, 6))]), "keras")
