"""TensorFlow.js models, against the files and results that `support/record_tfjs.js` got from version 4."""

import base64
import json
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import damaging

import nbconvert_kit as nk

SHARD_BYTES = 61  # so that shards end inside numbers


def recording(kind):
    found = json.loads(Path(__file__).with_name("recorded.json").read_text())[kind]
    return {**found, "weights": base64.b64decode(found["weights"])}


def write(folder, recorded):
    content, group = recorded["weights"], recorded["model"]["weightsManifest"][0]
    for number, start in enumerate(range(0, len(content), SHARD_BYTES)):
        group["paths"].append(f"shard{number}")
        (folder / f"shard{number}").write_bytes(content[start : start + SHARD_BYTES])
    (folder / "model.json").write_text(json.dumps(recorded["model"]))
    return folder / "model.json"


def entries_of(recorded):
    return recorded["model"]["weightsManifest"][0]["weights"]


def with_weights(recorded, choose):
    """`choose` makes a new list from that of the float32 weights, each an entry with its bytes."""
    rest, weights = recorded["weights"], []
    for entry in entries_of(recorded):
        size = 4 * math.prod(entry["shape"])
        weights.append((entry, rest[:size]))
        rest = rest[size:]
    entries_of(recorded)[:], contents = zip(*choose(weights), strict=True)
    return {**recorded, "weights": b"".join(contents)}


def assert_gives(model, recorded):
    results = model.run(np.float32(recorded["input"]))
    for (name, actual), expected in zip(results.items(), recorded["outputs"], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_graph_model_with_fused_operators_and_quantized_weights(tmp_path):
    recorded = recording("graph")
    model = nk.load(write(tmp_path, recorded))
    assert [spec.name for spec in model.outputs][:3] == ["scores", "Relu", "Relu6"]
    assert "TensorFlow.js" in repr(model.summary())
    converted = model.convert("onnx")
    assert (converted.comparison.verdict, converted.comparison.simulated) == ("agrees", False)
    assert_gives(converted, recorded)


def test_a_layers_model_takes_its_weights_by_name(tmp_path):
    recorded = with_weights(recording("layers"), reversed)
    model = nk.load(write(tmp_path, recorded))
    assert model.format == "keras"
    assert_gives(model, recorded)
    assert model.convert("onnx").comparison.verdict == "agrees"


def test_convolutions_compute_as_in_tensorflow_js(tmp_path):
    recorded = recording("convolutions")
    assert_gives(nk.load(write(tmp_path, recorded)), recorded)


def test_bilinear_upsampling_is_refused_until_keras_is_said_to_have_trained_it(tmp_path):
    path = write(tmp_path, recording("convolutions"))
    model = json.loads(path.read_text().replace('"nearest"', '"bilinear"'))
    path.write_text(json.dumps(model))
    with pytest.raises(nk.ModelError, match=r'"keras_version" in the JSON file to "2\.15\.0"'):
        nk.load(path)
    model["modelTopology"]["keras_version"] = "2.15.0"
    path.write_text(json.dumps(model))
    assert nk.load(path).format == "keras"


@pytest.mark.parametrize("name", ["shard1", ""])
def test_a_shard_or_the_folder_opens_the_model(tmp_path, name):
    write(tmp_path, recording("graph"))
    model = nk.load(tmp_path / name)
    assert [str(spec) for spec in model.inputs] == ["image: float32[?, 5, 4, 2]"]
    with pytest.raises(nk.ModelError, match="never replaced"):
        model.save(tmp_path / "shard0")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_a_shard_cannot_lie_outside_the_folder(tmp_path, way):
    folder, outside = tmp_path / "model", tmp_path / "outside"
    folder.mkdir()
    path = write(folder, recording("graph"))
    (folder / "shard0").rename(outside)
    (folder / "shard0").symlink_to(outside)
    name = {"parent": "../outside", "absolute": str(outside), "link": "shard0"}[way]
    path.write_text(path.read_text().replace('"shard0"', json.dumps(name)))
    with pytest.raises(nk.ModelError, match="outside its own folder"):
        nk.load(path)


def test_a_graph_that_touches_files_needs_trust(tmp_path):
    recorded = recording("graph")
    text = {"dtype": "DT_STRING", "stringVal": [base64.b64encode(str(tmp_path / "note").encode()).decode()]}
    recorded["model"]["modelTopology"]["node"] += [
        {"name": "path", "op": "Const", "attr": {"dtype": {"type": "DT_STRING"}, "value": {"tensor": text}}},
        {"name": "note", "op": "ReadFile", "input": ["path"]},
    ]
    model = nk.load(write(tmp_path, recorded), outputs=["scores"])
    assert not model.file.source.is_trusted
    recorded["model"]["signature"]["outputs"]["note"] = {"name": "note:0"}
    (tmp_path / "model.json").write_text(json.dumps(recorded["model"]))
    with pytest.raises(nk.ModelError, match="trust=True"):
        nk.load(tmp_path).run(np.float32(recorded["input"]))


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("graph", lambda entries: entries[0].update(shape=[3, 2, 2, 2]), "'kernel' has the shape"),
        ("graph", lambda entries: entries[1].update(name="other"), "lack 'bias'"),
        ("graph", lambda entries: entries[-1].update(shape=[4, 6]), "before the end of 'dense'"),
        ("graph", lambda entries: entries.pop(), "72 bytes belong to no weight"),
        (
            "layers",
            lambda entries: entries[0].update(name="other/kernel"),
            "'other/kernel' belongs to no layer",
        ),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(tmp_path, kind, edit, message):
    recorded = recording(kind)
    edit(entries_of(recorded))
    with pytest.raises(nk.ModelError, match=message):
        nk.load(write(tmp_path, recorded))


def test_a_layer_without_its_weights_is_refused(tmp_path):
    def all_but_norm(weights):
        return [(entry, content) for entry, content in weights if not entry["name"].startswith("norm/")]

    with pytest.raises(nk.ModelError, match="layer 'norm'"):
        nk.load(write(tmp_path, with_weights(recording("layers"), all_but_norm)))


def test_a_missing_shard_is_named(tmp_path):
    path = write(tmp_path, recording("graph"))
    (tmp_path / "shard1").unlink()
    with pytest.raises(nk.ModelError, match="'shard1' is missing"):
        nk.load(path)


@pytest.mark.parametrize("kind", ["graph", "layers"])
def test_damaged_files_give_a_model_or_a_model_error(tmp_path, kind):
    path, outcomes = write(tmp_path, recording(kind)), Counter()
    for seed in range(40):
        dice = random.Random(seed)
        file = dice.choice([path, path, tmp_path / "shard0"])
        content = file.read_bytes()
        file.write_bytes(damaging.damaged(content, dice))
        outcomes[damaging.look_at(path)] += 1
        file.write_bytes(content)
    assert min(outcomes["opened"], outcomes["refused"]) >= 4
