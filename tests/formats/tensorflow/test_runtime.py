"""Models run through TensorFlow's own loaders, and go by the names and signatures of their files."""

from contextlib import ExitStack
from dataclasses import replace

import keras
import numpy as np
import onnx.parser
import pytest
import tensorflow as tf
from support.tensorflow_models import TrainingGraph, assert_close, normal, tf1_session, traced, v1

import nbconvert_kit as nk
from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.tensorflow import job, runtime
from nbconvert_kit.formats.tensorflow.plan import Plan
from nbconvert_kit.formats.tensorflow.worker import c_library, sessions
from nbconvert_kit.formats.tensorflow.worker import signatures as signature_worker
from nbconvert_kit.formats.tensorflow.worker.python_package import PackageSession
from nbconvert_kit.hub.tensorflow.proto import SavedModel

X, W = normal(2, 3), normal(3, 5000)


def saved(folder, signatures, **attributes):
    root = tf.Module()
    for name, value in attributes.items():
        setattr(root, name, value)
    tf.saved_model.save(root, str(folder), signatures)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    weights = tf.Variable(W)
    scores = traced(lambda x: {"scores": x @ weights}, x=[None, 3])
    signatures = {
        "serving_default": scores,
        "alias": scores,
        "negated": traced(lambda x: {"scores": -(x @ weights)}, x=[None, 3]),
    }
    return saved(tmp_path_factory.mktemp("dense"), signatures, weights=weights)


def from_onnx(text):
    return nk.load(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]>{text}'))


def test_the_saved_model_runs_with_the_optimizer_and_the_graph_without(tmp_path):
    def network(x):  # TensorFlow's optimizer has been seen to drop the last factor
        y = tf.nn.bias_add(tf.nn.conv2d(x, normal(3, 3, 4, 8), 1, "SAME"), normal(8))
        return {"y": y * (tf.nn.relu6(y + 3) * (1 / 6)) * 0.9}

    x = normal(1, 8, 8, 4)
    saved(tmp_path, traced(network, x=x.shape))
    served = tf.saved_model.load(str(tmp_path)).signatures["serving_default"](x=tf.constant(x))
    runner = registry.runtime(nk.load(tmp_path).file)
    assert_close(runner.run_saved([{"x": x}])[0]["y"], served["y"])
    assert_close(runner.run([{"x": x}])[0]["y"], network(x)["y"])


def test_a_saved_model_that_only_our_parser_reads_does_not_run(dense, tmp_path):
    nk.load(dense).save(tmp_path / "model")
    file = tmp_path / "model/saved_model.pb"
    proto = SavedModel.FromString(file.read_bytes())
    for function in proto.meta_graphs[0].object_graph_def.concrete_functions.values():
        del function.bound_inputs[:]
    file.write_bytes(proto.SerializeToString())
    runner = registry.runtime(nk.load(file).file)
    assert_close(runner.run([{"x": X}])[0]["scores"], X @ W)
    with pytest.raises(nk.ModelError, match="TensorFlow can't"):
        runner.run_saved([{"x": X}])


def test_the_signature_is_called_with_its_own_types(dense):
    with pytest.raises(nk.ModelError, match=r"float64|double"):
        registry.runtime(nk.load(dense).file).run_saved([{"x": X.astype(np.float64)}])


@pytest.mark.parametrize("inputs", [None, {"x": [2, 3]}])
def test_a_source_s_outputs_do_not_rest_on_our_reading(dense, inputs):
    file = nk.load(dense, inputs=inputs).file
    [weights] = [op for op in file.graph.ops.values() if op.kind == "VarHandleOp"]
    misread = replace(file, graph=file.graph.changed([weights.with_attrs(_saved_value=W * 2)]))
    assert_close(registry.runtime(misread).run([{"x": X}])[0]["scores"], X @ W)


def test_loaded_and_patched_models_run_as_they_are_saved(dense):
    with tf1_session() as session:
        net = TrainingGraph(session)
        live, frozen = nk.load(session), nk.load(net.frozen())
    with pytest.raises(
        nk.ModelError, match="incompatible with expected float_ref"
    ):  # as freeze_graph left it
        registry.runtime(frozen.file).run_saved([{"faces": net.sample}])
    for model in (live, frozen.patch()):
        [result] = registry.runtime(model.file).run_saved([{"faces": net.sample}])
        assert_close(result["vectors"], net.expected)
    renamed = nk.load(dense).patch(nk.fixes.rename("x", "the input"))
    assert_close(registry.runtime(renamed.file).run_saved([{"the input": X}])[0]["scores"], X @ W)


def test_state_is_listed_saved_and_reset_for_each_call(tmp_path):
    total = tf.Variable(np.float32([1]), name="total")
    model = nk.load(saved(tmp_path / "a", traced(lambda x: {"y": total.assign_add(x)}, x=[1]), total=total))
    assert [str(spec) for spec in model.file.state] == ["total: float32[1]"]
    renamed = model.patch(nk.fixes.rename("x", "step"))
    runner, calls = registry.runtime(model.file), [{"x": np.float32([2])}] * 2
    assert runner.run(calls) == runner.run_saved(calls) == [{"y": 3}] * 2
    with pytest.raises(nk.ModelError, match="as a SavedModel"):
        renamed.save(tmp_path / "b.pb")
    loaded = tf.saved_model.load(str(renamed.save(tmp_path / "b")))
    assert [loaded.signatures["serving_default"](step=tf.constant([2.0]))["y"] for _ in range(2)] == [3, 5]


def test_other_signatures_are_listed_once_and_outlast_a_patch(dense, tmp_path):
    for source in (dense, tf.saved_model.load(str(dense))):
        assert list(nk.load(source).file.signatures) == ["serving_default", "negated"]
    model = nk.load(dense)
    model.save(tmp_path / "frozen.pb")
    assert_close(nk.load(tmp_path / "frozen.negated.pb").run({"x": X})["scores"], -X @ W)
    repaired = model.patch()
    assert repaired.file.outline.weights == repaired.signatures["serving_default"].file.outline.weights
    [results] = registry.runtime(repaired.file.with_signature("negated")).run_saved([{"x": X}])
    assert_close(results["scores"], -X @ W)
    patched = tf.saved_model.load(str(model.patch(nk.fixes.rename("x", "z")).save(tmp_path / "patched")))
    assert_close(patched.signatures["serving_default"](z=tf.constant(X))["scores"].numpy(), X @ W)
    assert_close(patched.signatures["negated"](z=tf.constant(X))["scores"].numpy(), -X @ W)
    chosen = nk.load(dense, signature="negated")
    assert list(chosen.file.signatures) == ["negated"]
    assert_close(chosen.run({"x": X})["scores"], -X @ W)


def test_signatures_that_differ_only_in_their_updates_or_keys_are_no_aliases(tmp_path):
    total = tf.Variable([1.0], name="total")

    def peek(x):
        return {"sum": x + total, "negated": -x}

    def add_after(x):
        results = peek(x)
        total.assign_add(x)
        return results

    def add_before(x):
        total.assign_add(x)
        return peek(x)

    def swapped(x):
        return {"sum": -x, "negated": x + total}

    functions = {"serving_default": peek, "after": add_after, "before": add_before, "swapped": swapped}
    signatures = {name: traced(function, x=[1]) for name, function in functions.items()}
    saved(tmp_path, signatures | {"after_again": signatures["after"]}, total=total)
    for source in (tmp_path, tf.saved_model.load(str(tmp_path))):
        assert set(nk.load(source).signatures) == set(functions)


def test_a_keras_3_model_that_tensorflow_saved_has_its_weights(tmp_path):
    net = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(2, bias_initializer="ones")])
    tf.saved_model.save(net, str(tmp_path))
    converted = nk.load(tmp_path).convert("onnx")
    assert converted.comparison.verdict == "agrees"
    assert_close(*converted.run([X]).values(), X @ net.get_weights()[0] + 1)


def test_a_converted_model_has_its_file_s_names_and_says_what_opens_it(tmp_path):
    source = from_onnx("""g (float[2] x) => (float[2] "out:0", float[2] "out:1", float[2] x) {
        "out:0" = Relu(x)  "out:1" = Neg(x) }""")
    model = source.convert("tensorflow")
    loaded = tf.saved_model.load(str(model.save(tmp_path / "model")))
    results = loaded.signatures["serving_default"](x=tf.constant([1.0, -1.0]))
    assert [results[spec.name].numpy().tolist() for spec in model.outputs] == [[1, 0], [-1, 1], [1, -1]]
    assert [spec.name for spec in model.outputs[:2]] == ["out:0", "out:1"]
    assert model.summary().facts["needs"] in model.history[-1].notes[-1]


def test_a_converted_model_stays_open_between_batches(monkeypatch):
    source = from_onnx("""g (float[1, 2] x) => (float[1, 2] y) <float[2, 2] mixing = {1, 2, 3, 4}> {
        y = MatMul(x, mixing) }""")
    converted = source.convert("tensorflow", check=False)
    opened, load = [], tf.saved_model.load
    monkeypatch.setattr(runtime, "signatures", signature_worker)  # in this process
    monkeypatch.setattr(tf.saved_model, "load", lambda *args, **kwargs: opened.append(args) or load(*args))
    runner = registry.runtime(converted.file)
    for x, expected in (([1, 0], [1, 2]), ([0, 1], [3, 4])):
        assert_close(runner.run_saved([{"x": np.float32([x])}])[0]["y"], np.float32([expected]))
    assert len(opened) == 1


def test_what_a_loader_would_run_needs_trust_too(tmp_path):
    note = tmp_path / "note"
    with tf1_session() as session:
        x = v1.placeholder(tf.float32, [1], "x")
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": -x})
        setup = tf.io.write_file(str(note), "written")
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, main_op=setup
        )
        builder.save()
    model, feeds = nk.load(tmp_path / "model"), {"x": np.float32([1])}
    assert model.run(feeds) == {"y": -1}
    with pytest.raises(UnavailableError, match=r"WriteFile.*trust=True"):
        registry.runtime(model.file).run_saved([feeds])
    assert not note.exists()
    assert nk.load(tmp_path / "model", trust=True).run(feeds) == {"y": -1}
    assert note.exists()


def test_everything_runs_without_the_c_library(dense, monkeypatch):
    monkeypatch.setattr(c_library, "library", lambda: None)
    for module in (job, runtime):
        monkeypatch.setattr(module, "sessions", sessions)  # in this process, where the library is gone
    model = nk.load(dense)
    for form in (model, model.patch(check=False), model.patch(nk.fixes.rename("x", "x2"), check=False)):
        assert_close(form.run([X])["scores"], X @ W)
    with pytest.raises(nk.ModelError, match="can't open this SavedModel"), ExitStack() as cleanup:
        PackageSession(Plan(dense, optimizes=False, tags=["train"]), 1, cleanup)


def test_a_text_graph_in_utf16_is_refused_for_its_encoding(tmp_path):
    path = tmp_path / "graph.pbtxt"
    path.write_text(
        'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }', "utf-16"
    )
    with pytest.raises(nk.ModelError, match="UTF-16"):
        nk.load(path)
    path.write_text(path.read_text("utf-16"), "utf-8")
    assert nk.load(path).inputs[0].name == "x"


@pytest.mark.parametrize(
    ("kind", "data", "updates", "expected"),
    [("bool", [0, 1, 0], [1, 1], [1, 1, 0]), ("uint8", [200, 1, 0], [50, 10], [4, 1, 0])],
)
def test_a_scatter_adds_in_types_that_tensorflow_lacks_it_for(kind, data, updates, expected):
    source = from_onnx(f"""g ({kind}[3] x, {kind}[2] u) => ({kind}[3] y) {{
        at = Constant<value = int64[2, 1] {{0, 0}}>()
        y = ScatterND<reduction = "add">(x, at, u) }}""")
    runner = registry.runtime(source.convert("tensorflow", check=False).file)
    [results] = runner.run_saved([{"x": np.array(data, kind), "u": np.array(updates, kind)}])
    assert_close(results["y"], np.array(expected, kind))


class Methods(tf.Module):
    def __init__(self):
        self.first, self.second = tf.Variable(W[:, :3]), tf.Variable(W[:, 3:6])
        self.shift = tf.constant(W[0, :3])

    @tf.function(autograph=False)
    def __call__(self, x, extra):
        return {"y": (x @ self.second) @ self.first + self.shift, "also": extra["b"] - extra["a"]}

    @tf.function(autograph=False)
    def doubled(self, x):
        return x * 2


def test_a_saved_model_without_a_signature_goes_by_its_methods(tmp_path):
    net, extra = Methods(), {"b": tf.constant([5.0]), "a": tf.constant([2.0, 1.0])}
    expected = net(tf.constant(X), extra)
    net.doubled(tf.constant(X))
    tf.saved_model.save(net, str(tmp_path / "once"))
    model = nk.load(tmp_path / "once")
    results = model.convert("onnx").run([X, extra["a"].numpy(), extra["b"].numpy()])
    assert list(results) == ["also", "y"]
    for name, result in results.items():
        assert_close(result, expected[name])
    assert_close(nk.load(tmp_path / "once", signature="doubled").run({"x": X})["output_0"], X * 2)
    with pytest.raises(nk.ModelError, match="'__call__', 'doubled'"):
        nk.load(tmp_path / "once", signature="tripled")

    net.doubled(tf.constant(X[0]))
    tf.saved_model.save(net, str(tmp_path / "twice"))
    with pytest.raises(nk.ModelError, match=r"2 traces.*tf.function\(getattr\(loaded, 'doubled'\)\)"):
        nk.load(tmp_path / "twice", signature="doubled")
    loaded = tf.saved_model.load(str(tmp_path / "twice"))
    model = nk.load(tf.function(loaded.doubled).get_concrete_function(tf.TensorSpec(X.shape, name="x")))
    assert_close(model.run({"x": X})["output_0"], X * 2)


def test_a_saved_model_whose_loader_leaves_a_table_empty_still_runs_as_a_graph(tmp_path):
    with tf1_session() as session:
        key = v1.placeholder(tf.int64, [1], "key")
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([7]), [0.5]), 0.0)
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"key": key}, {"y": table.lookup(key)})
    assert nk.load(tmp_path / "model").run({"key": np.int64([7])}) == {"y": 0.5}


def test_a_signature_may_hand_its_input_back(tmp_path):
    with tf1_session() as session:
        x = v1.placeholder(tf.float32, [1], "x")
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"echo": x, "y": -x})
    runner, calls = registry.runtime(nk.load(tmp_path / "model").file), [{"x": np.float32([2])}]
    assert runner.run(calls) == runner.run_saved(calls) == [{"echo": 2, "y": -2}]


def test_the_two_signatures_of_a_keras_export_count_once(tmp_path):
    net = keras.Sequential([keras.Input((4, 3), name="x"), keras.layers.SimpleRNN(2)])
    net.export(str(tmp_path), verbose=False)
    assert len(tf.saved_model.load(str(tmp_path)).signatures) == 2
    assert list(nk.load(tmp_path).file.signatures) == ["serving_default"]
