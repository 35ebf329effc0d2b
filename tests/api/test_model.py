import dataclasses
import io
import pickle
import subprocess
import sys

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
        model.file = None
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


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.find(3), "takes text"),
        (lambda model: model.save(io.BytesIO()), "takes a string or a path"),
        (lambda model: nk.report("model.onnx", "report.html"), "takes a Model"),
        (lambda model: model.patch(nk.fixes.preprocess("image", mean=None)), "None is no value"),
        (lambda model: model.convert("tflite", samples=normal(0, 3, 8, 8)), "hold no sample"),
        (lambda model: model.convert("onnx", check=False).comparison.view(), "Nothing was measured"),
    ],
)
def test_a_wrong_call_says_what_is_expected(model, call, words):
    with pytest.raises(nk.ModelError, match=words):
        call(model)


def test_the_command_ends_quietly_when_its_reader_has_gone(tmp_path):
    onnx.save(convnet(), tmp_path / "m.onnx")
    program = "import sys, nbconvert_kit.cli as cli; sys.exit(cli.main(['summary', 'm.onnx']))"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as command:
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 0)


def test_the_command_fails_for_a_result_that_differs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight = normal(64, 64)
    weight[0] = 100  # sets the int8 step of every column, and meets only zeros
    body = "g (float[1, 64] x) => (float[1, 64] y) { y = MatMul (x, weight) }"
    onnx.save(parsed(body, weight=weight), "m.onnx")
    np.save("x.npy", normal(4, 64) * (np.arange(64) > 0))
    assert main(["convert", "m.onnx", "m.tflite", "--precision", "int8-weights", "--samples", "x.npy"]) == 1
    assert "differs" in capsys.readouterr().out


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(convnet(), "m.onnx")
    np.save("x.npy", normal(8, 3, 8, 8))
    np.save("truth.npy", np.arange(8))
    for line, status, words in (
        ("summary m.onnx --layers --output flat", 0, "flatten"),
        ("diagnose m.onnx --to tensorrt", 0, "info: TensorRT"),
        ("convert m.onnx m.tflite --input image=1,3,8,8", 0, "agrees"),
        ("compare m.onnx m.tflite", 0, "agrees"),
        ("convert m.onnx new.onnx --set opset=17", 0, "Opset 17"),
        ("convert m.onnx new.onnx --set to=3", 1, "doesn't suit"),
        ("convert m.onnx io.tflite --io int8 --samples x.npy", 0, "zero point"),
        ("diagnose m.onnx --to tflite --device tpu", 1, "'gpu'"),
        ("combine a=m.tflite b=m.tflite both.tflite", 0, "Saved"),
        ("summary both.tflite --signature b", 0, "image"),
        ("compare m.onnx m.tflite --samples x.npy --truth truth.npy", 0, "accuracy"),
        ("tradeoffs m.onnx --to onnx --precision float16", 0, "float16"),
        ("convert m.onnx out", 1, "Pass --to"),
        ("summary missing.onnx", 1, "does not exist"),
    ):
        assert main(line.split()) == status, line
        assert words in "".join(capsys.readouterr())


def test_a_fix_keeps_its_own_copy_of_the_users_values():
    source = nk.load(parsed("g (float[3] x, float[3] shift) => (float[3] y) { y = Add (x, shift) }"))
    shift = np.ones(3, np.float32)
    bound = source.patch(nk.fixes.bind("shift", shift))
    shift[:] = 7
    assert nk.compare(source, bound).verdict == "agrees"
    assert "[1.0, 1.0, 1.0]" in repr(bound.change.fix)


def test_a_live_model_is_neither_changed_nor_shared():
    live = convnet()
    model = nk.load(live)
    model.patch(nk.fixes.rename("image", "x")).convert("onnx")
    assert live == convnet()
    for copy in (live, model.native):
        copy.graph.node[0].op_type = "Changed"
        copy.graph.initializer[0].raw_data = b""
    assert model.native == convnet()
