"""TensorFlow's files as people keep them."""

import pickle
import random
import shutil
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from support.tensorflow_models import TrainingGraph, assert_close, codes, normal, tf1_session, traced, v1

import nbconvert_kit as nk
from nbconvert_kit.core.errors import attempt
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.tensorflow import job, serializing

WEIGHTS = normal(3, 2000)  # large enough to stay in the file


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    with tf1_session() as session:
        net = TrainingGraph(session)
        net.checkpoint(folder / "run" / "model.ckpt")
        (folder / "unfrozen.pb").write_bytes(session.graph_def.SerializeToString())
        (folder / "frozen.pb").write_bytes(net.frozen().SerializeToString())
        (folder / "frozen.pbtxt").write_text(text_format.MessageToString(net.frozen()))
        ends = {"the images": net.input, "training": net.flag}, {"net/kernel": net.output}
        v1.saved_model.simple_save(session, str(folder / "tf1"), *ends)
    root = tf.Module()
    root.weights = tf.Variable(WEIGHTS)
    signatures = {
        "serving_default": traced(lambda x: {"scores": x @ root.weights}, x=[None, 3]),
        "twice": traced(lambda x: {"x": x * 2}, x=[None]),
    }
    tf.saved_model.save(root, str(folder / "tf2"), signatures)
    return folder, net


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "my modèles")


@pytest.fixture
def gives_the_embedding(originals):
    def check(model):
        [result] = model.run({next(s.name for s in model.inputs if s.shape): originals[1].sample}).values()
        assert_close(result, originals[1].expected)

    return check


@pytest.mark.parametrize(
    "name",
    ["", "checkpoint", "model.ckpt", "model.ckpt.meta", "model.ckpt.index", "model.ckpt.data-00000-of-00001"],
)
def test_any_file_of_a_checkpoint_opens_it(folder, name, gives_the_embedding):
    (folder / "run/checkpoint").write_text('model_checkpoint_path: "C:\\\\Users\\\\me\\\\model.ckpt"\r\n')
    gives_the_embedding(nk.load(folder / "run" / name))


def test_a_graph_and_its_weights_may_have_different_names_and_any_case(folder, gives_the_embedding):
    (folder / "run/model.ckpt.meta").rename(folder / "run/model-2018.META")
    (folder / "run/model.ckpt.index").rename(folder / "run/model.ckpt.INDEX")
    for name in ("", "model-2018.META", "model.ckpt.INDEX"):
        gives_the_embedding(nk.load(folder / "run" / name))


def test_graphs_are_known_by_content(folder, gives_the_embedding):
    text = (folder / "frozen.pbtxt").read_text()
    (folder / "windows.txt").write_text(f"# exported\n{text}", encoding="utf-8-sig", newline="\r\n")
    for source in (
        folder / "windows.txt",
        (folder / "frozen.pb").rename(folder / "graph.meta"),
        (folder / "graph.meta").read_bytes(),
    ):
        gives_the_embedding(nk.load(source))


def test_a_graph_without_weights_can_be_seen_and_says_what_is_missing(folder, gives_the_embedding):
    for path in (folder / "unfrozen.pb", shutil.copy(folder / "run/model.ckpt.meta", folder / "alone.meta")):
        model = nk.load(path)
        assert model.summary().op_counts["Conv2D"] == 1
        with pytest.raises(nk.ModelError, match=r"weights are missing: 5 variables \(net/kernel.*checkpoint"):
            model.convert("onnx")
        gives_the_embedding(nk.load(path, checkpoint=folder / "run"))


@pytest.mark.parametrize(
    ("removed", "opened", "message"),
    [
        ("run/model.ckpt.data-00000-of-00001", "run", "shard model.ckpt.data-00000-of-00001 is missing"),
        ("run/model.ckpt.index", "run/model.ckpt.meta", "model.ckpt.index is missing"),
        ("run/model.ckpt.meta", "run", "weights but no architecture"),
        (
            "tf2/variables/variables.data-00000-of-00001",
            "tf2",
            "shard variables.data-00000-of-00001 is missing",
        ),
    ],
)
def test_a_missing_part_is_named(folder, removed, opened, message):
    (folder / removed).unlink()
    with pytest.raises(nk.ModelError, match=message):
        nk.load(folder / opened)


def change_byte(shard):
    content = shard.read_bytes()
    shard.write_bytes(content[:100] + bytes([content[100] ^ 1]) + content[101:])


def test_damaged_weights_can_be_summarised_and_not_used(folder):
    change_byte(shard := folder / "tf2/variables/variables.data-00000-of-00001")
    for model in (nk.load(folder / "tf2"), nk.load(folder / "tf2").patch()):
        assert model.summary().parameters == WEIGHTS.size
        for use in (
            lambda model: model.run({"x": normal(2, 3)}),
            lambda model: model.convert("onnx"),
            lambda model: model.convert("onnx", check=False),
            lambda model: model.save(folder / "damaged.pb"),
            lambda model: model.patch(nk.fixes.fold_batch_norm()),
        ):
            with pytest.raises(nk.ModelError, match=r"damaged.*hecksum"):
                use(model)
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(nk.ModelError, match="cut short"):
        nk.load(folder / "tf2")


def test_partitioned_variables_are_read_and_verified(tmp_path):
    with tf1_session() as session:
        table = v1.get_variable(
            "table", [300, 2], partitioner=v1.fixed_size_partitioner(3), use_resource=False
        )
        y = tf.add(v1.placeholder(tf.float32, [2], "x"), table, "y")
        session.run(v1.global_variables_initializer())
        expected = session.run(y, {"x:0": [0, 0]})
        v1.train.Saver(sharded=True).save(session, str(tmp_path / "m"))
    assert_close(nk.load(tmp_path).run({"x": np.zeros(2, np.float32)})["y"], expected)
    change_byte(tmp_path / "m.data-00000-of-00001")
    with pytest.raises(nk.ModelError, match="checksum"):
        nk.load(tmp_path).run({"x": np.zeros(2, np.float32)})


def test_a_checkpoint_that_is_given_is_used_or_refused(folder, gives_the_embedding):
    graph = v1.GraphDef.FromString((folder / "unfrozen.pb").read_bytes())
    gives_the_embedding(nk.load(graph, checkpoint=folder / "run"))
    for source in (folder / "tf1", traced(lambda x: -x, x=[1])):
        with pytest.raises(nk.ModelError, match="weights of its own"):
            nk.load(source, checkpoint=folder / "run")


def test_weights_too_large_for_a_graph_are_saved_as_variables(folder, monkeypatch):
    monkeypatch.setattr(serializing, "LARGEST_PROTO", WEIGHTS.nbytes - 1)
    monkeypatch.setattr(job, "_OPTIMIZED_BYTES", 0)
    frozen, x = nk.load(folder / "tf2").patch(), normal(2, 3)
    [name] = frozen.file.outline.weights
    with pytest.raises(nk.ModelError, match=r"at most 2 GB.*SavedModel"):
        frozen.save(folder / "large.pb")
    models = {1: frozen, 2: frozen.patch(nk.fixes.set_weight(name, WEIGHTS * 2))}
    paths = {factor: str(model.save(folder / f"large{factor}")) for factor, model in models.items()}
    loaded = {factor: tf.saved_model.load(path) for factor, path in paths.items()}
    for factor, path in paths.items():
        expected = x @ WEIGHTS * factor
        assert_close(
            loaded[factor].signatures["serving_default"](x=tf.constant(x))["scores"].numpy(), expected
        )
        assert_close(nk.load(path).run({"x": x})["scores"], expected)
        with tf1_session() as session:
            ends = v1.saved_model.loader.load(session, ["serve"], path).signature_def["serving_default"]
            assert_close(session.run(ends.outputs["scores"].name, {ends.inputs["x"].name: x}), expected)


def test_a_repaired_graph_is_saved_only_if_the_optimizer_keeps_its_results(tmp_path):
    with tf1_session() as session:  # TensorFlow has been seen to take this for a leaky ReLU
        y = tf.nn.conv2d(
            v1.placeholder(tf.float32, [1, 8, 8, 4], "x"), v1.Variable(normal(3, 3, 4, 8)), 1, "SAME"
        )
        tf.identity(tf.maximum(y * 1.5, y), "y")
        session.run(v1.global_variables_initializer())
        model, x = nk.load(session).patch(), normal(1, 8, 8, 4)
        expected = session.run("y:0", {"x:0": x})
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(model.native, name="")
        is_kept = np.allclose(session.run("y:0", {"x:0": x}), expected, atol=1e-4)
    with nullcontext() if is_kept else pytest.raises(nk.MismatchError, match="optimizer"):
        model.save(tmp_path / "model.pb")
    assert (tmp_path / "model.pb").exists() == is_kept


def test_a_saved_model_goes_by_its_signatures(folder, gives_the_embedding):
    model = nk.load(folder / "tf1")
    assert [spec.name for spec in model.inputs + model.outputs] == ["the images", "training", "net/kernel"]
    gives_the_embedding(model)
    gives_the_embedding(nk.load(model.patch().save(folder / "again")))
    for name in ("", "saved_model.pb", "variables/variables.index"):
        assert_close(
            nk.load(folder / "tf2" / name).run({"x": normal(2, 3)})["scores"], normal(2, 3) @ WEIGHTS
        )
    assert nk.load(folder / "tf2", signature="twice").run({"x": np.float32([1])}) == {"x_out": 2}
    with pytest.raises(nk.ModelError, match="'serving_default', 'twice'"):
        nk.load(folder / "tf2", signature="other")


def test_a_graph_saved_as_text_keeps_its_weights(folder):
    path = nk.load(folder / "tf2").save(folder / "graph.pbtxt")
    with tf1_session() as session:
        tf.import_graph_def(text_format.Parse(path.read_text(), v1.GraphDef()), name="")
        assert_close(session.run("scores:0", {"x:0": np.eye(3, dtype=np.float32)}), WEIGHTS)


def test_an_unchanged_saved_model_is_saved_whole(folder):
    copy = nk.load(folder / "tf2").save(folder / "copy")
    assert set(tf.saved_model.load(str(copy)).signatures) == {"serving_default", "twice"}


def test_a_model_pickles_and_outlives_its_files(folder):
    model = nk.load(nk.load(folder / "tf2").save(folder / "large.pb"))
    content = pickle.dumps([model, nk.load(folder / "tf2")])
    del model
    shutil.rmtree(folder)
    for model in pickle.loads(content):
        assert model.summary().parameters == WEIGHTS.size
        assert_close(model.run({"x": normal(2, 3)})["scores"], normal(2, 3) @ WEIGHTS)


def test_lookup_tables_and_strings_run(tmp_path):
    root = tf.Module()
    root.table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(["a", "b"], ["one", "two" * 20]), "?"
    )
    function = tf.function(root.table.lookup, autograph=False).get_concrete_function(
        tf.TensorSpec([None], tf.string, "key")
    )
    tf.saved_model.save(root, str(tmp_path / "m"), function)
    fixed = nk.load(tmp_path / "m").patch()
    for model in (fixed, nk.load(fixed.patch(nk.fixes.rename("output_0", "word")).save(tmp_path / "again"))):
        [words] = registry.runtime(model.file).run([{"key": np.array(["b", "z"])}])[0].values()
        assert words.tolist() == [b"two" * 20, b"?"]


def test_live_functions_and_loaded_models_open(folder):
    assert nk.load(tf.saved_model.load(str(folder / "tf2"))).outputs[0].shape == (None, 2000)
    typed = tf.function(lambda x: {"b": x, "a": -x}, [tf.TensorSpec([1], name="x")], autograph=False)
    assert nk.load(typed).run({"x": np.float32([1])}) == {"a": -1, "b": 1}
    with pytest.raises(nk.ModelError, match="get_concrete_function"):
        nk.load(tf.function(lambda x: x))


def test_a_graph_touches_files_only_when_trusted(tmp_path):
    with tf1_session() as session:
        x = v1.placeholder(tf.float32, [1], "x")
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "note"), "written")]):
            tf.negative(x, "y")
        tf.identity(v1.py_func(np.negative, [x], tf.float32), "python")
        (path := tmp_path / "graph.pb").write_bytes(session.graph_def.SerializeToString())
    for output, kind in (("y", "WriteFile"), ("python", "PyFunc")):
        with pytest.raises(nk.ModelError, match=f"{kind}.*trust=True"):
            nk.load(path, outputs=[output]).run({"x": np.float32([1])})
    assert not (tmp_path / "note").exists()
    nk.load(path, outputs=["y"], trust=True).run({"x": np.float32([1])})
    assert (tmp_path / "note").read_text() == "written"


def test_different_nodes_of_one_name_are_refused(folder):
    graph = v1.GraphDef.FromString((folder / "frozen.pb").read_bytes())
    graph.node.add(name="vectors", op="NoOp")
    with pytest.raises(nk.ModelError, match="share the name vectors"):
        nk.load(graph)


def test_an_old_placeholder_gets_the_rank_of_its_first_layer():
    with tf1_session() as session:
        tf.nn.conv2d(v1.placeholder(tf.float32, name="x") - 0.5, normal(1, 1, 3, 2), 1, "SAME")
        assert nk.load(session).inputs[0].shape == (None, None, None, 3)
        tf.nn.relu(v1.placeholder(tf.float32, name="free"), "y")
        assert codes(nk.load(session, outputs=["y"]), "onnx") == ["unsupported-operator"]


def test_summary_counts_multiply_adds(folder):
    layers = {layer.op: layer for layer in nk.load(folder / "frozen.pb").summary().layers}
    assert layers["Conv2D"].outputs[0].shape == (None, 6, 6, 4)
    assert layers["Conv2D"].multiply_adds == 6 * 6 * 4 * 3 * 3 * 3


def test_tensorflow_stays_out_of_the_users_process(folder):
    code = "import sys, nbconvert_kit as nk; m = nk.load(sys.argv[1]); repr(m); m.convert('onnx')\n"
    code += "assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, folder / "run"], check=True)


@pytest.mark.parametrize(
    "name", ["frozen.pb", "run/model.ckpt.meta", "run/model.ckpt.index", "tf2/saved_model.pb"]
)
def test_damage_gives_a_model_or_a_model_error(folder, name):
    path, dice = folder / name, random.Random(name)
    original, opened = path.read_bytes(), 0
    for _ in range(40):
        content = bytearray(
            original[: dice.choice([None, None, None, dice.randrange(len(original))])] or b"\0"
        )
        for _ in range(2):
            content[dice.randrange(len(content))] = dice.randrange(128)
        path.write_bytes(content)
        with attempt():  # which lets an InternalError through
            model = nk.load(path)
            opened += model.summary().node_count > 0
            model.diagnose("onnx"), model.find(op="Conv2D"), model.patch(check=False)
    assert opened
