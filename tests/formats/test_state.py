"""State in each source. Once exposed and converted, it must follow the source's own runtime step by step."""

import coremltools as ct
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from support.apple import apple_convert, loaded_by_apple
from support.keras_files import keras
from support.tensorflow_models import normal, traced
from support.tflite_files import lstm_file

import nbconvert_kit as nk
from nbconvert_kit.formats import registry

STEPS = normal(7, 3)


def streamed(model, steps):
    """The first output of each call, with the state fed back as the docs say."""
    state, results = model.initial_state, []
    for step in steps:
        outputs = model.run({model.inputs[0].name: step, **state})
        state = {name: outputs[f"{name}_next"] for name in state}
        results.append(outputs[model.outputs[0].name])
    return results


def assert_streams(source, steps, expected, tolerance=1e-5):
    with pytest.raises(nk.ModelError, match=r"(?s)expose_state.*reset_state"):
        source.convert("onnx")
    converted = source.patch(nk.fixes.expose_state()).convert("onnx")
    assert converted.comparison.verdict != "differs"
    np.testing.assert_allclose(streamed(converted, steps), expected, tolerance, tolerance)
    assert converted.patch(nk.fixes.expose_state(), check=False).inputs == converted.inputs
    afresh = source.patch(nk.fixes.reset_state(), check=False)
    assert afresh.inputs == source.inputs
    np.testing.assert_allclose(streamed(afresh, steps[:1])[0], expected[0], tolerance, tolerance)


class Memory(tf.Module):
    """Each method keeps state in another way. None starts from zeros."""

    def __init__(self):
        self.recent = tf.Variable(normal(3, seed=1), name="recent")
        self.older = tf.Variable(normal(3, seed=2), name="older")
        self.rows = tf.Variable(normal(4, 3), name="rows")
        self.position = tf.Variable(1, name="position")
        self.weight = tf.Variable(normal(3, seed=3), name="weight")

    def delay(self, x):
        """The output reads `recent` only by way of `older`."""
        y = self.older * self.weight
        self.older.assign(self.recent)
        self.recent.assign(x)
        return y + x

    def twice(self, x):
        self.recent.assign_add(x)
        between = self.recent * 2
        self.recent.assign(tf.tanh(self.recent))
        return between + self.recent

    def branch(self, x):
        def forget():
            self.recent.assign(self.weight)
            return tf.constant(True)

        tf.cond(x[0] > 0, forget, lambda: tf.constant(False))
        return self.recent.assign_add(x) * 1

    def loop(self, x):
        def body(count):
            self.recent.assign(tf.tanh(self.recent * self.weight + x))
            return (count + 1,)

        tf.while_loop(lambda count: count < 2 + tf.cast(x[1] > 0, tf.int32), body, (0,))
        return self.recent * 1

    def cache(self, x):
        place = self.position % 4
        self.rows.scatter_update(tf.IndexedSlices(x[None], place[None]))
        self.rows.scatter_nd_add([[0, 1]], x[:1])
        self.rows[(place + 2) % 4, 1:].assign(x[:2])
        self.position.assign_add(1)
        return tf.reduce_sum(self.rows * tf.constant(normal(4, 1)), 0)


@pytest.mark.parametrize(
    ("method", "names"),
    [
        ("delay", {"recent", "older"}),
        ("twice", {"recent"}),
        ("branch", {"recent"}),
        ("loop", {"recent"}),
        ("cache", {"rows", "position"}),
    ],
)
def test_tensorflow_variables(method, names):
    memory = Memory()
    function = traced(getattr(memory, method), x=[3])
    source = nk.load(function)
    assert {spec.name for spec in source.file.state} == names
    assert_streams(source, STEPS, [function(tf.constant(step)) for step in STEPS])


def to_tflite(memory, path, **methods):
    signatures = {name: traced(method, x=[3]) for name, method in methods.items()}
    tf.saved_model.save(memory, str(path), signatures=signatures)
    tflite = path.with_suffix(".tflite")
    tflite.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(path)).convert())
    return tflite


@pytest.mark.parametrize("method", ["delay", "branch", "loop"])
def test_tflite_variables(tmp_path, method):
    memory = Memory()
    path = to_tflite(memory, tmp_path / "model", serving_default=getattr(memory, method))
    runner = Interpreter(str(path)).get_signature_runner()
    assert_streams(nk.load(path), STEPS, [runner(x=step)["output_0"] for step in STEPS])


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """A TFLite file beside its SavedModel, with one signature that changes what the other reads."""
    memory = Memory()
    return to_tflite(
        memory,
        tmp_path_factory.mktemp("counter") / "model",
        add=lambda x: memory.recent.assign_add(tf.sin(x)) * 1,
        peek=lambda x: memory.recent * tf.sin(x),
    )


@pytest.mark.parametrize("kind", ["live", "saved", "tflite"])
def test_signatures_share_their_state(counter, kind, tmp_path):
    source = counter if kind == "tflite" else counter.with_suffix("")
    if kind == "live":
        source = tf.saved_model.load(str(source))
    converted = nk.load(source).patch(nk.fixes.expose_state()).convert("tflite")
    add, peek = converted.signatures["add"], converted.signatures["peek"]
    [(name, first)] = add.initial_state.items()
    reloaded = nk.load(converted.save(tmp_path / "m.tflite"), signature="peek")
    np.testing.assert_array_equal(reloaded.initial_state[name], normal(3, seed=1))
    total = add.run({"x": STEPS[0], name: first})[f"{name}_next"]
    result = peek.run({"x": STEPS[1], name: total})["output_0"]
    np.testing.assert_allclose(result, (normal(3, seed=1) + np.sin(STEPS[0])) * np.sin(STEPS[1]), 1e-5)

    alone = nk.load(source, signature="peek").convert("onnx")
    assert "Other signatures change" in " ".join(alone.history[-1].notes)
    np.testing.assert_allclose(alone.run(STEPS[1])["output_0"], normal(3, seed=1) * np.sin(STEPS[1]), 1e-5)


def test_patched_tflite_signatures_still_share_their_variables(counter, tmp_path):
    model, ones = nk.load(counter), np.ones(3, np.float32)
    cut = {}
    for name, part in model.signatures.items():
        cut[name] = nk.load(part, inputs=part.find(op="SIN")[0].outputs[0].name)
    interpreter = Interpreter(str(nk.combine(**cut).save(tmp_path / "cut.tflite")))
    for name, part in cut.items():
        result = interpreter.get_signature_runner(name)(**{part.inputs[0].name: ones})
    np.testing.assert_allclose(result["output_0"], normal(3, seed=1) + 1)


@pytest.mark.parametrize("variant", [{}, {"clip": 13.0}, {"width": 2, "time_major": True}], ids=str)
def test_tflites_fused_lstm(tmp_path, variant):
    path, steps = lstm_file(tmp_path / "lstm", **variant), np.abs(normal(4, 2, 12, 3)) + 1
    interpreter, expected = Interpreter(str(path)), []
    interpreter.allocate_tensors()
    for step in steps:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], step)
        interpreter.invoke()
        expected.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    assert_streams(nk.load(path), steps, expected, 1e-4)


def test_a_variable_of_a_custom_keras_layer():
    class Smooth(keras.Layer):
        def build(self, shape):
            self.mean = self.add_weight((1, 3), "ones", trainable=False, name="mean")

        def call(self, x):
            self.mean.assign(0.5 * self.mean + x)
            return self.mean * 1

    model = keras.Sequential([keras.Input(batch_shape=(1, 3)), Smooth()])
    source = nk.load(model)
    assert_streams(source, STEPS[:, None], [model(step[None]) for step in STEPS])


@pytest.mark.parametrize(("target", "name"), [("tensorflow", "cell/total"), ("coreml", "state")])
def test_a_state_that_the_target_renames_keeps_its_pair(target, name):
    total = tf.Variable(normal(3), name=name)
    converted = nk.load(traced(lambda x: total.assign_add(x) * 1, x=[3])).patch().convert(target, check=False)
    assert converted.inputs[1].name != name
    np.testing.assert_allclose(streamed(converted, STEPS[:2]), normal(3) + STEPS[:2].cumsum(0), atol=1e-6)


def test_core_ml_states():
    specs = [mb.TensorSpec((3,), types.fp16), mb.StateTensorSpec((3,), types.fp16)]

    @mb.program(specs, opset_version=ct.target.iOS18)
    def accumulate(x, total):
        before = mb.read_state(input=total)
        after = mb.coreml_update_state(state=total, value=mb.add(x=before, y=x))
        return mb.add(x=before, y=after, name="y")

    source = nk.load(apple_convert(accumulate, minimum_deployment_target=ct.target.iOS18))
    steps = np.float16(STEPS.round())
    expected = 2 * np.cumsum(steps, 0) - steps
    simulated = registry.runtime(source.file).run_steps([{"x": step} for step in steps])
    np.testing.assert_array_equal([results["y"] for results in simulated], expected)
    assert_streams(source, steps, expected)
    for fix in (nk.fixes.expose_state(), nk.fixes.reset_state()):
        spec, _ = loaded_by_apple(source.patch(fix, check=False))
        assert not spec.description.state
