import dataclasses
import pickle

import numpy as np
import onnx
import pytest
from support.onnx_text import convnet, normal, parsed, run

import nbconvert_kit as nk
from nbconvert_kit.cli import main


@pytest.fixture(scope="module")
def model():
    return nk.load(convnet())


def test_summary(model):
    summary = model.summary()
    assert summary.op_counts == {"Conv": 1, "LeakyRelu": 1, "Reshape": 1, "MatMul": 1, "Softmax": 1}
    assert summary.parameters == 4 * 27 + 4 + 2560
    assert summary.multiply_adds == 4 * 64 * 27 + 2560
    table = summary.to_pandas().set_index("name")
    assert table.loc["conv"].tolist()[2:] == ["float32[batch, 4, 8, 8]", 112, 6912]
    assert "2,672 parameters" in repr(summary) and "image: float32[batch, 3, 8, 8]" in repr(model)


def test_shapes_that_the_graph_computes_are_known():
    text = """g (float[2, 4] x) => (y) {
        pads = Where (flags, ones, ones)
        wide = Pad (x, pads)
        y = MatMul (wide, w)
    }"""
    model = nk.load(parsed(text, flags=np.array(True), ones=np.ones(4, np.int64), w=normal(6, 500)))
    assert model.summary().multiply_adds == 4 * 6 * 500


def test_multiply_adds_are_left_open_by_free_sizes(model):
    assert nk.load(convnet(), inputs={"image": [1, 3, None, None]}).summary().multiply_adds is None


def test_find(model):
    [match] = model.find("leakyrelu")
    assert ([n.name for n in match.fed_by], [n.name for n in match.feeds]) == (["conv"], ["flatten"])
    assert match.attributes == {"alpha": pytest.approx(0.1)}
    assert [m.name for m in model.find(name="*s:0")] == ["conv", "dense", "softmax"]
    assert model.find(["Conv", "MatMul"], "DEN").to_pandas().name.tolist() == ["dense"]
    assert not model.find("Switch")


def test_run_takes_what_people_have_and_names_what_it_expected(model):
    image = normal(1, 3, 8, 8)
    for feeds in ({"image:0": image.astype(float)}, image[0]):
        np.testing.assert_allclose(model.run(feeds)["scores"], run(convnet(), image=image)[0], 1e-5)
    for feeds in ({"input": image}, {"image": normal(1, 8, 8, 3)}):
        with pytest.raises(nk.ModelError, match=r"float32\[batch, 3, 8, 8\]"):
            model.run(feeds)


def test_a_model_is_immutable_and_pickles_with_its_history(model):
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.artifact = None
    model.native.graph.ClearField("node")
    copy = pickle.loads(pickle.dumps(model.patch(nk.fixes.rename("image", "x")).convert("onnx")))
    assert [step.title for step in copy.history] == ["Load", "Rename image to x", "Convert to ONNX"]
    assert copy.history[0].model.native == convnet()


def test_a_diagnosis_looks_past_repairs_to_the_target():
    broken = parsed("g (float[2, 2] x) => (float y) { [warp] y = acme.Warp (a) a = Neg (x) }")
    findings = nk.load(broken).diagnose("tensorrt")
    assert [finding.code for finding in findings] == [
        "unsorted-nodes",
        "unsupported-operator",
        "unknown-operator",
    ]
    with pytest.raises(nk.ModelError, match="'tflite'"):
        nk.load(broken).diagnose("android")


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(convnet(), "m.onnx")
    for line, status, words in (
        ("summary m.onnx --layers --output flat", 0, "flatten"),
        ("diagnose m.onnx --to tensorrt", 0, "no documented blocker"),
        ("convert m.onnx m.tflite --input image=1,3,8,8", 0, "agrees"),
        ("compare m.onnx m.tflite", 0, "agrees"),
        ("convert m.onnx out", 1, "Pass --to"),
        ("summary missing.onnx", 1, "does not exist"),
    ):
        assert main(line.split()) == status
        assert words in "".join(capsys.readouterr())
