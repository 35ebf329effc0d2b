"""Images, labels and metadata in TFLite and Core ML files, and on the way from one to the other."""

import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.onnx_text import convnet, normal, run

import nbconvert_kit as nk
from nbconvert_kit.core.images import Image
from nbconvert_kit.formats.tflite import metadata_tables

LABELS = [f"class é{number}" for number in range(10)]
METADATA = {"author": "Nobody", "version": "2", "trained on": "noise"}
OPTIONS = {
    "images": {"image": {"scale": 1 / 50, "bias": [-1, -2, -3]}},
    "labels": LABELS,
    "metadata": METADATA,
}
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3)).astype(np.float32)
NORMALIZED = PIXELS / 50 - np.float32([1, 2, 3])


def expected_scores():
    return run(convnet(1), image=NORMALIZED.transpose(0, 3, 1, 2))[0]


def notes_of(model):
    return " ".join(model.history[-1].notes)


@pytest.mark.parametrize("precision", ["float32", "int8-weights"])
def test_a_tflite_file_states_them(tmp_path, precision):
    converted = nk.load(convnet()).convert("tflite", precision=precision, **OPTIONS)
    assert converted.comparison.verdict == "agrees"
    path = converted.save(tmp_path / "model.tflite")
    scores = Interpreter(str(path)).get_signature_runner()(image=PIXELS)["scores"]
    np.testing.assert_allclose(scores, expected_scores(), atol=1e-5 if precision == "float32" else 0.02)
    assert zipfile.ZipFile(path).read("labels.txt").decode().splitlines() == LABELS
    for model in (nk.load(path), nk.load(path, inputs={"image": (1, 8, 8, 3)})):
        stated = model.file.app_description
        assert (model.labels, stated.metadata) == (tuple(LABELS), METADATA)
        assert stated.images == {"image": Image([1, 1, 1], [0, 0, 0], "RGB", channels_last=True)}


def test_one_scale_for_all_channels_is_left_to_the_app():
    converted = nk.load(convnet(1)).convert("tflite", images={"image": {"scale": 1 / 128, "bias": -1}})
    assert converted.file.app_description.images["image"] == Image([1 / 128] * 3, [-1] * 3, "RGB", True)
    np.testing.assert_allclose(converted.run(NORMALIZED)["scores"], expected_scores(), atol=1e-5)
    package = converted.convert("coreml")
    scores = package.run(PIXELS.transpose(0, 3, 1, 2))["scores"]
    np.testing.assert_allclose(scores, converted.run(PIXELS / 128 - 1)["scores"], atol=1e-5)


def test_the_tables_are_read_as_mediapipe_writes_them():
    """These bytes come from the classes that MediaPipe generates from the schema."""
    content = bytes.fromhex(
        "180000004d30303110000c0000000000000008000000040010000000080000000c000000030000004d49540001000000"
        "100000000c000c0000000000080004000c00000008000000500000000100000018000000000012000800000000000000"
        "00000000000004001200000004000000010000001000000000000a000c000800000007000a0000000000000204000000"
        "010000006c000000010000001400000000000e000c00000000000000080004000e000000080000006800000002000000"
        "400000000c00000008000c000b00040008000000100000000000000108000c000800040008000000080000000c000000"
        "0100000000000040010000000000803fe8ffffff0c0000000003060008000400060000000000003f08000a0009000400"
        "080000000c00000000020600080007000600000000000002"
    )
    [graph] = metadata_tables.read(content)["subgraphs"]
    assert graph["inputs"][0]["steps"] == [{"kind": 3}, {"kind": 1, "options": {"mean": [1.0], "std": [2.0]}}]
    assert graph["inputs"][0]["content"] == {"kind": 2, "properties": {"color": 2}}
    assert graph["outputs"] == [{"files": [{"name": "l", "kind": 2}]}]
    assert metadata_tables.read(content)["license"] == "MIT"
    assert metadata_tables.read(metadata_tables.written({"subgraphs": [graph]}))["subgraphs"] == [graph]


def test_they_survive_the_way_to_core_ml_and_back(tmp_path):
    tflite = nk.load(nk.load(convnet(1)).convert("tflite", **OPTIONS).save(tmp_path / "a.tflite"))
    package = nk.load(tflite.convert("coreml").save(tmp_path / "b.mlpackage"))
    interface = package.file.proto.description
    assert (interface.predictedFeatureName, interface.metadata.author) == ("classLabel", "Nobody")
    assert interface.input[0].type.HasField("imageType")
    back = package.convert("tflite", layout="channels_last")
    stated = back.file.app_description
    assert (stated.labels, stated.metadata, stated.images["image"].scale) == (LABELS, METADATA, [1, 1, 1])
    np.testing.assert_allclose(back.run(PIXELS)["scores"].ravel(), expected_scores().ravel(), atol=1e-5)
    assert not package.convert("tflite", images={}, labels=[], metadata={}).file.app_description


def test_labels_on_logits_offer_a_softmax():
    logits = nk.load(convnet(1), outputs=["logits"])
    labelled = logits.convert("tflite", labels=LABELS)
    assert "patch(nk.fixes.add_softmax('logits'))" in notes_of(labelled)
    plain = labelled.convert("coreml")
    assert (plain.file.app_description.labels, plain.file.proto.description.predictedFeatureName) == (
        LABELS,
        "",
    )
    fixed = labelled.convert("onnx").patch(nk.fixes.add_softmax("logits")).convert("coreml")
    assert "softmax" not in notes_of(fixed)
    assert fixed.file.proto.description.predictedFeatureName == "classLabel"
    image = normal(1, 3, 8, 8)
    np.testing.assert_allclose(
        fixed.run(image)["logits"].ravel(), run(convnet(1), image=image)[0][0], atol=1e-6
    )


@pytest.mark.parametrize("target", ["tflite", "coreml"])
def test_arrays_as_options(target):
    model = nk.load(convnet(1))
    assert model.convert(target, labels=np.array(LABELS), check=False).labels == tuple(LABELS)
    with pytest.raises(nk.ModelError, match="Pictures go in `samples=`"):
        model.convert(target, images=PIXELS)
    with pytest.raises(nk.ModelError, match="list of strings or of integers"):
        model.convert(target, labels=np.zeros((10, 2)))
    with pytest.raises(nk.ModelError, match="3 labels need a first output"):
        model.convert(target, labels=LABELS[:3])
