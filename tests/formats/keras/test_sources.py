"""Keras files and live models as sources. Expected values come from Keras itself."""

import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace

import h5py
import numpy as np
import pytest
from support.keras_files import GENERATIONS, chain, convnet, keras, normal, seeded, tf_keras

import nbconvert_kit as nk
from nbconvert_kit.core.errors import InternalError, UnavailableError, reading
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.keras import findings, opening, versions
from nbconvert_kit.formats.keras.model import KerasFile
from nbconvert_kit.formats.keras.tracing import trace

IMAGES, FEATURES = normal(2, 8, 8, 3), normal(2, 4)
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module", params=[(2, "h5"), (2, "keras"), (3, "h5"), (3, "keras")], ids=str)
def saved(request, tmp_path_factory):
    generation, suffix = request.param
    model, path = convnet(GENERATIONS[generation]), tmp_path_factory.mktemp("keras") / f"model.{suffix}"
    model.save(path)
    return model, path.rename(path.with_name("no suffix"))


def test_converts_with_the_keras_that_wrote_it(saved):
    model, path = saved
    converted = nk.load(path).convert("onnx")
    assert converted.comparison.verdict == "agrees"
    assert [spec.name for spec in converted.inputs + converted.outputs] == ["image", "scores", "pooled"]
    assert not isinstance(converted.inputs[0].shape[0], int)
    assert_close(converted.run({"image": IMAGES})["scores"], model(IMAGES)[0])
    layers = nk.compare(converted.history[0].model, converted, layers=True).layers
    assert {"backbone/norm", "shared@1"} & {layer.name for layer in layers}


def test_outline_names_shapes_and_weights(saved):
    model, path = saved
    loaded = nk.load(path)
    assert loaded.summary().parameters == model.count_params()
    assert loaded.summary().op_counts["Dense"] == 3
    outline = loaded.file.outline
    assert outline.tensors["backbone/conv"].shape == (None, 4, 4, 4)
    assert outline.producers["backbone/conv"].multiply_adds == 16 * 4 * 27
    assert outline.producers["shared@1"].inputs[0] == "shared"
    weights = [loaded.file.weight(name) for name in outline.producers["backbone/conv"].inputs[1:]]
    assert_close(max(weights, key=np.size), model.get_layer("backbone").get_layer("conv").get_weights()[0])
    [inner] = registry.runtime(pickle.loads(pickle.dumps(loaded)).file).run(
        [{"image": IMAGES}], ["backbone/norm"]
    )
    assert_close(inner["backbone/norm"], model.get_layer("backbone")(IMAGES))


def test_looking_imports_no_framework(tmp_path):
    convnet(tf_keras, training=True).save(tmp_path / "model.h5")
    script = (
        "import sys, nbconvert_kit as nk; from nbconvert_kit.formats.keras.workers import KERAS\n"
        "KERAS.call = None; model = nk.load(sys.argv[1]); print(model.summary(), model.diagnose())\n"
        "assert not {'tensorflow', 'keras', 'tf_keras', 'h5py'} & set(sys.modules)"
    )
    shown = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.h5"], text=True)
    assert "training mode (backbone/norm)" in shown


@pytest.mark.parametrize("generation", GENERATIONS)
def test_layers_called_in_training_mode_need_a_choice(generation, tmp_path):
    api = GENERATIONS[generation]
    stuck = nk.load(convnet(api, training=True))
    if generation == 3 and versions.installed() < versions.KEEPS_TRAINING_FLAGS:
        assert [finding.code for finding in stuck.diagnose()] == ["training-flag-overruled"]
        predicted = stuck.native.predict_on_batch(IMAGES)[1]
        assert_close(predicted, convnet(api)(IMAGES)[1])
        assert_close(stuck.convert("onnx").run({"image": IMAGES})["pooled"], predicted)
        with pytest.raises(nk.ModelError, match="pip install"):
            stuck.patch(nk.fixes.keep_dropout())
        return
    with pytest.raises(nk.ModelError, match=r"(?s)keep_batch_statistics.*keep_dropout"):
        stuck.convert("onnx")
    fixed = nk.load(stuck.patch().save(tmp_path / "fixed"))
    assert fixed.format == "keras" and not fixed.diagnose()
    assert_close(fixed.run({"image": IMAGES})["pooled"], convnet(api)(IMAGES)[1])
    kept = stuck.patch(nk.fixes.remove_dropout(), nk.fixes.keep_batch_statistics()).convert("onnx")
    expected = stuck.patch(nk.fixes.remove_dropout()).native(IMAGES)[1]
    assert_close(kept.run({"image": IMAGES})["pooled"], expected)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_architecture_with_its_weights(generation, tmp_path):
    model, weights = (
        chain(GENERATIONS[generation]),
        tmp_path / ("best.h5" if generation == 2 else "best.weights.h5"),
    )
    model.save_weights(weights)
    with pytest.raises(nk.ModelError, match="weights without an architecture"):
        nk.load(weights)
    reordered = json.loads(model.to_json(), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    (tmp_path / "model.json").write_text(json.dumps(reordered, indent=1), "utf-8-sig")
    for source in (tmp_path, weights, tmp_path / "model.json"):
        assert_close(nk.load(source).run({"features": FEATURES})["out"], model(FEATURES))
    (tmp_path / "last.h5").write_bytes(weights.read_bytes())
    with pytest.raises(nk.ModelError, match="several could be"):
        nk.load(tmp_path / "model.json")
    assert nk.load(tmp_path / "model.json", weights=weights).summary().parameters == model.count_params()


def test_unzipped_archive(tmp_path):
    (model := chain(keras)).save(tmp_path / "model.keras")
    zipfile.ZipFile(tmp_path / "model.keras").extractall(tmp_path / "folder")
    assert_close(nk.load(tmp_path / "folder/config.json").run({"features": FEATURES})["out"], model(FEATURES))


def test_pins_and_cuts():
    model = chain(keras)
    assert nk.load(model, inputs={"features": [2, 4]}).convert("onnx").inputs[0].shape == (2, 4)
    hidden = nk.load(model, outputs=["hidden"]).run({"features": FEATURES})["hidden"]
    assert_close(hidden, model.layers[0](FEATURES))
    assert_close(nk.load(model, inputs=["hidden"]).run({"hidden": hidden})["out"], model(FEATURES))
    with pytest.raises(nk.ModelError, match="doesn't fit"):
        nk.load(model, inputs={"features": [2, 5]})


def test_cuts_at_layers_that_pass_their_input_on():
    x, layers = keras.Input((4,), name="features"), keras.layers
    hidden = layers.Dense(4, name="hidden")(layers.Dropout(0.5, name="first")(x))
    branch = layers.Dense(4, name="branch")(layers.Dropout(0.5, name="drop")(hidden))
    model = seeded(keras.Model(x, layers.Add(name="out")([hidden, branch])))
    values = model.get_layer("hidden")(FEATURES).numpy()

    results = nk.load(model, outputs=["first", "hidden", "drop"]).run([FEATURES])
    assert list(results) == ["first", "hidden", "drop"]
    assert_close(list(results.values()), [FEATURES, values, values])
    results = nk.load(model, inputs=["hidden"], outputs=["drop", "out"]).run({"hidden": values})
    assert_close([results["drop"], results["out"]], [values, model(FEATURES)])
    results = nk.load(model, inputs=["drop"], outputs=["branch"]).run({"drop": values})
    assert_close(results["branch"], model.get_layer("branch")(values))
    assert_close(nk.load(model, inputs=["first"]).run({"first": FEATURES})["out"], model(FEATURES))
    with pytest.raises(nk.ModelError, match="Give only 'hidden'"):
        nk.load(model, inputs=["drop"])


def test_an_output_can_be_the_input_of_a_cut():
    model = convnet(keras)
    scores, pooled = map(np.asarray, model(IMAGES))
    head = nk.load(model, inputs=["pooled"], outputs=["scores"])
    assert_close(head.run({"pooled": pooled})["scores"], scores)


def doubling(api):
    class Double(api.layers.Layer):
        def call(self, x):
            return 2 * x

    x = api.Input((4,), name="features")
    return api.Model(x, Double(name="out")(x)), Double


@pytest.mark.parametrize("generation", GENERATIONS)
def test_custom_layers(generation, tmp_path):
    (model, kind), path = (
        doubling(GENERATIONS[generation]),
        tmp_path / ("m.h5" if generation == 2 else "m.keras"),
    )
    model.save(path)
    assert nk.load(path).summary().op_counts == {"Double": 1}
    with pytest.raises(nk.ModelError, match=r"Double.*custom_objects"):
        nk.load(path).convert("onnx")
    for source in (nk.load(path, custom_objects={"Double": kind}), nk.load(model)):
        assert_close(source.convert("onnx").run({"features": FEATURES})["out"], 2 * FEATURES)
    assert "call" not in vars(model.layers[1])


@pytest.mark.parametrize("generation", GENERATIONS)
def test_subclassed_model_that_ignores_the_training_flag(generation):
    api = GENERATIONS[generation]

    class Stuck(api.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = api.layers.Conv2D(2, 1), api.layers.BatchNormalization()

        def call(self, x, training=None):
            return {"maps": self.norm(self.conv(x), training=True)}

    (model := Stuck())(IMAGES)
    before = seeded(model).get_weights()
    loaded = nk.load(model, inputs={"image": [None, 8, 8, 3]})
    assert "training mode" in str(loaded.diagnose())
    converted = loaded.patch().convert("onnx")
    assert all(map(np.array_equal, before, model.get_weights()))
    assert_close(converted.run({"image": IMAGES})["maps"], model.norm(model.conv(IMAGES), training=False))


@pytest.mark.parametrize(("generation", "suffix"), [(2, "h5"), (3, "keras")])
def test_lambda_runs_only_when_trusted(generation, suffix, tmp_path):
    api, mark = GENERATIONS[generation], tmp_path / "ran"
    x = api.Input((4,), name="features")
    function = eval(f"lambda x: (open({str(mark)!r}, 'w').close(), x + 1)[1]")
    api.Model(x, api.layers.Lambda(function, name="out")(x)).save(tmp_path / f"model.{suffix}")
    mark.unlink()
    with pytest.raises(nk.ModelError, match="trust=True"):
        nk.load(tmp_path / f"model.{suffix}").convert("onnx")
    with pytest.raises(UnavailableError, match="trust=True"):
        _ = nk.load(tmp_path / f"model.{suffix}").native
    with pytest.raises(UnavailableError, match="trust=True"):
        nk.load(tmp_path / f"model.{suffix}").run({"features": FEATURES})
    with pytest.raises(nk.ModelError, match="trust"):
        nk.load(tmp_path / f"model.{suffix}", trust="False").run({"features": FEATURES})
    assert not mark.exists()
    trusted = nk.load(tmp_path / f"model.{suffix}", trust=True).convert("onnx")
    assert_close(trusted.run({"features": FEATURES})["out"], FEATURES + 1)


def test_a_file_can_not_reach_other_files(tmp_path):
    path = tmp_path / "model.h5"
    convnet(tf_keras).save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"math.subtract"', '"io.write_file"')
    assert [finding.code for finding in nk.load(path).diagnose()] == ["runs-code"]
    with h5py.File(path, "r+") as file:
        file["model_weights/other"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with pytest.raises(nk.ModelError, match="lies elsewhere"):
        nk.load(path)


def test_damaged_files_give_a_model_or_an_error(saved, tmp_path):
    content, random = saved[1].read_bytes(), np.random.default_rng(0)
    (path := tmp_path / "damaged").write_bytes(content[: len(content) // 2])
    with pytest.raises(nk.ModelError, match="cut short"):
        nk.load(path)
    for _ in range(15):
        changed = np.frombuffer(content, np.uint8).copy()
        changed[random.integers(len(content), size=3)] = random.integers(256, size=3)
        path.write_bytes(changed)
        try:
            assert nk.load(path).summary().node_count
        except nk.ModelError as error:
            assert str(error)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_stateful_layers_start_afresh_and_can_expose_their_state(generation):
    api = GENERATIONS[generation]
    x = api.Input(batch_shape=(2, 1, 4), name="steps")
    y = api.layers.LSTM(3, stateful=True, return_sequences=True, name="lstm")(x)
    y = api.layers.Bidirectional(api.layers.GRU(2, stateful=True), name="out")(y)
    model = seeded(api.Model(x, y))
    loaded = nk.load(model)
    shapes = {"lstm_state_0": (2, 3), "lstm_state_1": (2, 3), "out_state_0": (2, 2), "out_state_1": (2, 2)}
    assert {spec.name: spec.shape for spec in loaded.file.state} == shapes
    runtime, steps = registry.runtime(loaded.file), normal(3, 2, 1, 4)
    for run in (runtime.run, runtime.run_saved):
        first, second = run([{"steps": steps[0]}] * 2)
        np.testing.assert_array_equal(first["out"], second["out"])
    with pytest.raises(nk.ModelError, match=r"expose_state\(\)"):
        loaded.convert("onnx")

    converted = loaded.patch(nk.fixes.expose_state()).convert("onnx")
    state = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for step in steps:
        results = converted.run({"steps": step, **state})
        state = {name: results[f"{name}_next"] for name in state}
        assert_close(results["out"], model(step))


@pytest.mark.parametrize("generation", GENERATIONS)
def test_norms_stay_layers(generation):
    layers, x = GENERATIONS[generation].layers, GENERATIONS[generation].Input((5, 4), name="steps")
    y = layers.BatchNormalization(name="batch", scale=False)(layers.Dense(3, use_bias=False, name="dense")(x))
    y = layers.ReLU()(layers.LayerNormalization(name="layer")(y))
    model = seeded(GENERATIONS[generation].Model(x, y))
    converted = nk.load(model).convert("keras").native
    kinds = {layer.name: type(layer).__name__ for layer in converted.layers if layer.weights}
    assert kinds == {"dense": "Dense", "batch": "BatchNormalization", "layer": "LayerNormalization"}
    assert_close(converted(normal(2, 5, 4)), model(normal(2, 5, 4)))


@pytest.mark.parametrize("generation", GENERATIONS)
def test_recurrent_layers_stay_whole(generation):
    layers, x = GENERATIONS[generation].layers, GENERATIONS[generation].Input((None, 4), name="steps")
    y = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)
    y, state = layers.GRU(3, return_sequences=True, return_state=True)(y)
    y = layers.SimpleRNN(3, name="out")(y, initial_state=state)
    model = GENERATIONS[generation].Model(x, y)
    model.set_weights([normal(*w.shape, seed=n) / 2 for n, w in enumerate(model.get_weights())])
    converted = nk.load(model).convert("onnx")
    counts = converted.summary().op_counts
    assert (counts["LSTM"], counts["GRU"], counts["RNN"]) == (2, 1, 1)
    assert_close(converted.run({"steps": normal(3, 5, 4)})["out"], model(normal(3, 5, 4)))


@pytest.mark.parametrize("generation", GENERATIONS)
def test_image_layers_on_integers_compute_as_in_predict(generation):
    api = GENERATIONS[generation]
    x = api.Input((9, 7, 3), dtype="uint8", name="image")
    resized = {
        "linear": api.layers.Resizing(5, 5, name="linear")(x),
        "nearest": api.layers.Resizing(13, 4, interpolation="nearest", name="nearest")(x),
        "cropped": api.layers.Resizing(4, 6, crop_to_aspect_ratio=True, name="cropped")(x),
    }
    model = api.Model(x, resized)
    pixels = np.random.default_rng(0).integers(256, size=(2, 9, 7, 3), dtype=np.uint8)
    source = nk.load(model)
    for candidate in (source, source.convert("onnx")):
        results = candidate.run({"image": pixels})
        for name, expected in model.predict_on_batch(pixels).items():
            np.testing.assert_allclose(results[name], expected, atol=1e-3)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_outputs_have_the_types_that_keras_gives(generation):
    api = GENERATIONS[generation]
    ids, times = api.Input((4,), dtype="int32", name="ids"), api.Input((4,), dtype="float64", name="times")
    outputs = [
        api.layers.Subtract()([ids, ids]),
        api.layers.Embedding(5, 2)(ids),
        api.layers.Reshape((2, 2))(times),
        api.layers.Reshape((2, 2), dtype="float64")(times),
    ]
    model = api.Model([ids, times], outputs)
    results = model.predict_on_batch([np.ones((1, 4), np.int32), np.ones((1, 4))])
    assert [spec.dtype for spec in nk.load(model).outputs] == [result.dtype for result in results]


def test_what_is_saved_opens_in_stock_keras(saved, tmp_path):
    """Also where Keras 3 itself can't read the operations in the .h5 file that it wrote."""
    model, path = saved
    loaded = nk.load(path)
    [results] = registry.runtime(loaded.file).run_saved([{"image": IMAGES}])
    assert_close(results["scores"], model(IMAGES)[0])
    api = GENERATIONS[loaded.file.stored.generation]
    for name in ("copy.h5", "copy.keras"):
        assert_close(api.models.load_model(str(loaded.save(tmp_path / name)))(IMAGES)[0], model(IMAGES)[0])


def test_the_cut_that_a_lookup_layer_asks_for_works():
    text, extra = keras.Input((1,), dtype="string", name="text"), keras.Input((1, 1), name="extra")
    vectorizer = keras.layers.TextVectorization(
        output_sequence_length=4, vocabulary=["red", "blue"], name="ids"
    )
    embedded = keras.layers.Embedding(4, 3, name="embedded")(vectorizer(text))
    model = seeded(keras.Model([text, extra], keras.layers.Add(name="out")([embedded, extra])))
    with pytest.raises(nk.ModelError, match=r"inputs=\['ids'\]"):
        nk.load(model).convert("onnx")
    with pytest.raises(nk.ModelError, match=r"inputs=\['ids'\]"):
        nk.load(model, outputs=["embedded"])
    words, shift = keras.ops.convert_to_tensor([["blue red"]]), normal(1, 1, 1)
    converted = nk.load(model, inputs=["ids"]).convert("onnx")
    assert_close(
        converted.run({"ids": vectorizer(words).numpy(), "extra": shift})["out"],
        model([words, keras.ops.array(shift)]),
    )


def test_a_sequential_knows_the_shape_of_its_tokens():
    vectorizer = keras.layers.TextVectorization(output_sequence_length=4, vocabulary=["red"], name="ids")
    model = keras.Sequential([keras.Input((1,), dtype="string"), vectorizer, keras.layers.Embedding(3, 2)])
    assert nk.load(model, inputs=["ids"]).inputs == (nk.TensorSpec("ids", np.dtype("int64"), (None, 4)),)


def test_a_cut_at_a_tensor_of_the_translated_graph_works():
    """Refusals of TensorFlow's operators advise such cuts."""
    x = keras.Input((4, 4), name="matrix")
    normalized = keras.layers.LayerNormalization(name="norm")(x)
    model = seeded(keras.Model(x, keras.ops.linalg.inv(normalized)))
    name = trace(nk.load(model).file, fused_layers=True).names["norm"]
    results = nk.load(model, outputs=[name]).convert("onnx").run({"matrix": normal(2, 4, 4)})
    assert_close(results[name], model.get_layer("norm")(normal(2, 4, 4)))


def test_a_keras_2_file_without_its_package_shows_and_says_what_to_install(tmp_path, monkeypatch):
    chain(tf_keras).save(tmp_path / "model.h5")
    monkeypatch.setitem(opening.PACKAGES, 2, "a_package_that_is_not_installed")
    loaded = nk.load(tmp_path / "model.h5")
    assert loaded.summary().op_counts == {"Dense": 2}
    matching = tf_keras.__version__.rpartition(".")[0]
    with pytest.raises(UnavailableError, match=rf'pip install "tf-keras=={matching}\.\*"'):
        loaded.run({"features": FEATURES})


def places_in(item):
    """Each container within a config, with each of its keys."""
    for key in item if isinstance(item, dict) else range(len(item)):
        yield item, key
        if isinstance(item[key], dict | list):
            yield from places_in(item[key])


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_config_with_a_value_of_the_wrong_type_is_no_bug_of_ours(generation, tmp_path):
    api = GENERATIONS[generation]
    x = api.Input(batch_shape=(1, 3, 4))
    y = api.layers.Bidirectional(api.layers.GRU(2, stateful=True))(x)
    api.Model(x, chain(api)(y - 1.0)).save(tmp_path / "model.keras")
    file = nk.load(tmp_path / "model.keras").file
    config = json.loads(json.dumps(file.stored.config))
    refused = 0
    for container, key in list(places_in(config))[generation % 2 :: 2]:
        original = container[key]
        for container[key] in (None, 3, ["text"], {}):
            try:
                with reading("it"):
                    changed = KerasFile(replace(file.stored, config=config))
                    _ = (
                        changed.outputs,
                        changed.state,
                        changed.obstacles,
                        list(findings._config_findings(changed)),
                    )
            except InternalError:
                raise
            except nk.ModelError:
                refused += 1
        container[key] = original
    assert refused
