"""MXNet models, against the files and results that `support/record_mxnet.py` got from MXNet 1.9."""

import json
import pickle
import random
import shutil
import struct
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import damaging

import nbconvert_kit as nk

TRIALS = 40
NETS = ("convolutions", "pools", "norms", "activations", "arithmetic", "movement", "recurrent", "gluon")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxnet")
    with zipfile.ZipFile(Path(__file__).with_name("recorded.zip")) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def folder(recordings, tmp_path):
    """Holds the classifier alone."""
    for name in ("classifier-symbol.json", "classifier-0000.params"):
        shutil.copy(recordings / name, tmp_path)
    return tmp_path


def calls_of(recordings, net):
    calls = []
    for path in sorted(recordings.glob(f"{net}.*.npz")):
        with np.load(path) as arrays:
            calls.append((arrays["data"], [arrays[f"arr_{number}"] for number in range(len(arrays) - 1)]))
    assert calls
    return calls


def assert_gives(model, data, expected):
    for (name, actual), wanted in zip(model.run(data).items(), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), name
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, err_msg=name)


def edit_symbol(folder, edit):
    path = folder / "classifier-symbol.json"
    graph = json.loads(path.read_text())
    edit({node["name"]: node for node in graph["nodes"]})
    path.write_text(json.dumps(graph))


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("net", NETS)
def test_operators_give_what_mxnet_gave(recordings, net, is_pinned):
    calls = calls_of(recordings, net)
    first = calls[0][0].shape
    free = [None, None, 4] if net == "recurrent" else [None, 4, None, None]
    model = nk.load(recordings / f"{net}-symbol.json", inputs={"data": first if is_pinned else free})
    for data, expected in calls[:1] if is_pinned else calls:
        assert_gives(model, data, expected)
        for spec, wanted in zip(model.outputs, expected, strict=True):
            sizes = zip(spec.shape, wanted.shape, strict=True)
            assert all(size == real for size, real in sizes if isinstance(size, int)), spec


@pytest.mark.parametrize("name", ["classifier-symbol.json", "classifier-0000.params", "classifier", ""])
def test_either_file_opens_and_the_input_size_is_worked_out(recordings, folder, name):
    model = nk.load(folder / name)
    assert [str(spec) for spec in model.inputs] == ["data: float32[batch, 3, 16, 16]"]
    assert "15 to 18 fit" in model.diagnose()[0].message
    assert_gives(model, *calls_of(recordings, "classifier")[0])


def test_the_files_are_recognised_under_other_names(folder):
    (folder / "classifier-symbol.json").rename(folder / "graph.txt")
    (folder / "classifier-0000.params").rename(folder / "weights.bin")
    model = nk.load(folder / "weights.bin")
    assert model.format == "mxnet"
    assert "Convolution" in repr(model.summary()) and "Pooling" in repr(model.view())


def test_a_conversion_is_unchecked_until_it_is_given_a_recording(recordings):
    model = nk.load(recordings / "gluon-symbol.json")
    assert [str(spec) for spec in model.inputs] == ["data: float32[batch, 4, ?, ?]"]
    converted = model.convert("onnx")
    assert converted.comparison.verdict == "unchecked"
    assert "`nk.compare(nk.recorded(inputs, outputs), model)`" in converted.comparison.reason
    calls = calls_of(recordings, "gluon")
    recording = nk.recorded([data for data, _ in calls], [output for _, [output] in calls])
    assert nk.compare(recording, converted).verdict == "agrees"
    assert model.convert("onnx", reference=recording).comparison.verdict == "agrees"


def test_a_shape_that_nothing_tells_is_asked_for(recordings):
    with pytest.raises(nk.ModelError, match=r"shape of the input 'data'.*inputs=\{'data'"):
        nk.load(recordings / "activations-symbol.json").convert("onnx")


def test_a_cut_model_is_saved_and_pickled_as_cut(recordings, folder):
    [(data, [scores])] = calls_of(recordings, "classifier")
    front = nk.load(folder, outputs=["pool_output"])
    back = nk.load(folder, inputs=["pool"])
    back.save(folder / "back")
    assert_gives(pickle.loads(pickle.dumps(nk.load(folder / "back"))), front.run(data)["pool"], [scores])
    with pytest.raises(nk.ModelError, match="never replaced"):
        back.save(folder / "classifier")


def test_files_of_mxnet_0_7_open(recordings, folder):
    """Batch norm's statistics have no nodes, attributes are `param`, and arrays have no version."""
    weights = nk.load(folder).file.weights
    path = folder / "classifier-symbol.json"
    graph = json.loads(path.read_text())
    for node in graph["nodes"]:
        node["param"] = node.pop("attrs", {})
        node["inputs"] = [link[:2] for link in node["inputs"][:3]]
    path.write_text(json.dumps(graph))
    content = struct.pack("<3Q", 0x112, 0, len(weights))
    for value in weights.values():
        content += struct.pack(f"<{value.ndim + 4}I", value.ndim, *value.shape, 1, 0, 0) + value.tobytes()
    content += struct.pack("<Q", len(weights))
    for name in weights:
        content += struct.pack("<Q", len(name)) + name.encode()
    (folder / "classifier-0000.params").write_bytes(content)
    assert_gives(nk.load(folder), *calls_of(recordings, "classifier")[0])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda nodes: nodes["conv"]["attrs"].update(num_filter="5"),
            r"'conv_weight' in the shape \[5.*: conv\)",
        ),
        (lambda nodes: nodes["fc_bias"].update(name="other"), r"\.params file lacks \(1 layer: fc\)"),
        (lambda nodes: nodes["pool"]["attrs"].update(novelty="1"), r"attribute novelty.*: pool\)"),
        (lambda nodes: nodes["pool"].update(op="ROIPooling"), r"ROIPooling is not among.*: pool\)"),
    ],
)
def test_what_does_not_fit_is_refused_by_layer(folder, edit, message):
    edit_symbol(folder, edit)
    model = nk.load(folder)
    assert [spec.name for spec in model.inputs] == ["data"]
    with pytest.raises(nk.ModelError, match=message):
        model.convert("onnx")


def test_an_epoch_is_chosen_and_never_guessed(folder):
    shutil.copy(folder / "classifier-0000.params", folder / "classifier-0007.params")
    with pytest.raises(nk.ModelError, match=r"weights='classifier-0007\.params'"):
        nk.load(folder / "classifier-symbol.json")
    assert nk.load(folder / "classifier-symbol.json", weights=folder / "classifier-0007.params").inputs
    (folder / "classifier-symbol.json").unlink()
    with pytest.raises(nk.ModelError, match="without their graph"):
        nk.load(folder / "classifier-0007.params")


def test_damaged_files_give_a_model_or_a_model_error(folder):
    outcomes = Counter()
    for seed in range(TRIALS):
        dice = random.Random(seed)
        file = dice.choice(sorted(folder.iterdir()))
        content = file.read_bytes()
        file.write_bytes(damaging.damaged(content, dice))
        outcomes[damaging.look_at(folder)] += 1
        file.write_bytes(content)
    assert min(outcomes["opened"], outcomes["refused"]) > TRIALS / 10
