import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import nbconvert_kit as nk

WEIGHT = np.random.default_rng(0).standard_normal((4, 4)).astype("float32")
X = np.random.default_rng(1).standard_normal((1, 4)).astype("float32")


def loaded(text, weight=WEIGHT):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return nk.load(proto)


def encoder(weight=WEIGHT):
    return loaded("g (float[1,4] x) => (float[1,4] z) { z = MatMul(x, w) }", weight)


def decoder(weight=WEIGHT):
    return loaded("g (float[n,4] z) => (float[n,4] y) { m = MatMul(z, w) y = Tanh(m) }", weight)


def streaming(gain="1.0"):
    return loaded(
        f"""g (float[1,4] x, float[1,4] h) => (float[1,4] y, float[1,4] h_next) {{
            gain = Constant<value_float = {gain}>()
            m = MatMul(x, w)
            kept = Mul(h, gain)
            h_next = Add(m, kept)
            y = Tanh(h_next)
        }}"""
    )


def test_signatures_of_a_format_that_holds_one_are_saved_side_by_side(tmp_path):
    both = nk.combine(**{"encode": encoder(), "../de code": decoder()}).convert("onnx")
    assert both.comparison.verdict == "agrees"
    assert list(both.comparison.further) == ["signature '../de code'"]
    both.save(tmp_path / "net.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.___de_code.onnx", "net.onnx"]
    [y] = onnxruntime.InferenceSession(tmp_path / "net.___de_code.onnx").run(None, {"z": X})
    np.testing.assert_allclose(y, np.tanh(X @ WEIGHT), atol=1e-6)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(both)).run({"x": X})["z"], X @ WEIGHT, atol=1e-6)


def test_a_fault_in_the_second_signature_differs():
    right = nk.combine(encode=encoder(), decode=decoder())
    wrong = nk.combine(encode=encoder(), decode=decoder(WEIGHT * 1.01))
    comparison = nk.compare(right, wrong)
    assert comparison.verdict == "differs"
    assert "signature 'decode'" in comparison.reason
    assert nk.compare(right, encoder()).verdict == "unchecked"
    assert nk.compare(decoder(), right).verdict == "agrees"


def test_options_by_name_and_samples_go_to_their_signature():
    both = nk.combine(encode=encoder(), decode=decoder())
    result = both.convert("onnx", inputs={"z": (3, 4)}, samples={"encode": [X, -X]})
    assert result.signatures["decode"].inputs[0].shape == (3, 4)
    assert not result.signatures["encode"].comparison.observations.are_samples_generated
    with pytest.raises(nk.ModelError, match="'decode' has none"):
        both.convert("onnx", precision="int8", samples=[X])


def test_a_signature_that_cant_be_converted_is_named_before_and_after():
    text = loaded("g (string[4] v) => (string[?] u) { u = StringNormalizer(v) }")
    both = nk.combine(encode=encoder(), clean=text)
    [finding] = [finding for finding in both.diagnose("tflite") if finding.code == "signature-left-out"]
    assert "'clean'" in finding.message
    result = both.convert("tflite")
    assert any("'clean' can't be converted" in note for note in result.history[-1].notes)
    assert result.comparison.verdict == "unchecked"


def test_the_history_of_a_combined_model_makes_it_again(tmp_path):
    parts = {"encode": encoder(), "decode": decoder()}
    both = nk.combine(**{name: nk.load(part.save(tmp_path / f"{name}.onnx")) for name, part in parts.items()})
    variables = {}
    exec(both.history.code, variables)
    assert nk.compare(both, variables["model"]).verdict == "agrees"
    with pytest.raises(nk.ModelError, match="never replaced"):
        both.save(tmp_path / "decode.onnx")


def test_an_error_that_only_adds_up_over_steps_differs():
    result = streaming().convert("tflite")
    assert result.comparison.verdict == "agrees"
    assert "steps with the state carried over" in result.comparison.reason
    assert result.initial_state["h"].tolist() == [[0, 0, 0, 0]]
    samples = [{"x": X, "h": 0 * X}, {"x": X / 2, "h": 0 * X}]
    comparison = nk.compare(streaming(), streaming("1.0001"), samples)
    assert comparison.verdict == "differs"
    assert "steps" in comparison.reason


@pytest.mark.parametrize("target", ["onnx", "tensorflow"])
def test_a_fix_reaches_the_signatures_that_it_applies_to(target, tmp_path):
    both = nk.combine(encode=encoder(), decode=decoder()).convert(target)
    assert both.comparison.verdict == "agrees"
    if target != "onnx":
        both = nk.load(both.save(tmp_path / "net"))
    renamed = both.patch(nk.fixes.rename("y", "decoded"))
    assert set(renamed.signatures) == {"encode", "decode"}
    result = renamed.convert("tflite")
    assert result.comparison.verdict == "agrees"
    found = result.signatures["decode"].run({"z": X})["decoded"]
    np.testing.assert_allclose(found, np.tanh(X @ WEIGHT), atol=1e-6)


def test_a_lone_signature_keeps_the_name_that_it_was_given():
    assert list(nk.combine(encode=encoder()).convert("tflite").signatures) == ["encode"]


def test_a_patch_keeps_the_name_of_a_lone_signature():
    patched = nk.combine(encode=encoder()).patch(nk.fixes.rename("z", "code"))
    assert list(patched.signatures) == ["encode"]
    assert list(patched.convert("tflite").signatures) == ["encode"]
    np.testing.assert_allclose(patched.run({"x": X})["code"], X @ WEIGHT, atol=1e-6)
