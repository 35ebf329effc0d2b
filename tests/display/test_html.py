from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.display import HOSTILE, Page, dense, hostile
from support.onnx_text import parsed
from support.tflite_files import lstm_file

import nbconvert_kit as nk


def text_of(result):
    return " ".join(Page(result._repr_html_()).text.split())


def test_the_card_gives_format_interface_size_and_operators():
    text = text_of(nk.load(dense()))
    for part in ("ONNX model", "3 nodes", "64 parameters", "x float32[1, 8]", "y float32[1, 8]", "MatMul 1"):
        assert part in text


def test_the_card_says_what_is_wrong_and_how_to_fix_it():
    assert "model.patch(nk.fixes.sort_nodes())" in text_of(nk.load(hostile()))


def test_an_unchecked_conversion_says_so_also_after_later_steps():
    model = nk.load(dense()).convert("onnx", check=False).patch(nk.fixes.rename("y", "z"))
    assert "unchecked" in text_of(model).partition("steps")[0]  # not only in the folded history


def test_a_simulated_check_says_so_wherever_it_shows():
    model = nk.load(dense()).convert("onnx")
    model = replace(model, comparison=replace(model.comparison, simulated=True))
    for result in (model, model.comparison, model.history, model.history[-1], model.view()):
        assert "agrees simulated" in text_of(result)


def test_a_divergence_shows_the_layer_on_both_sides():
    model = nk.load(dense())
    wrong = model.patch(nk.fixes.set_attribute("leaky", "alpha", 0.5))
    text = text_of(nk.compare(model, wrong, layers=True))
    for part in ("differs", "leaky (LeakyRelu)", "alpha0.25", "alpha0.5"):
        assert part in text


def test_names_stay_text_in_every_result():
    broken = nk.load(hostile())
    model = broken.patch().patch(nk.fixes.replace_node(HOSTILE[0], "Cos"))
    comparison = nk.compare(broken.patch(), model, layers=True)
    for result in (broken, model, model.summary(), model.find(), model.history, comparison, model.view()):
        page = Page(result._repr_html_())
        assert page.is_inert
        assert HOSTILE[0] in page.text


def test_a_report_is_one_inert_file_with_steps_findings_plots_and_versions(tmp_path):
    model = nk.load(hostile()).convert("onnx")
    path = nk.report(model, tmp_path / "new" / "report.html")
    page = Page(path.read_text("utf-8"))
    assert list(path.parent.iterdir()) == [path]
    assert page.is_inert
    assert {"img", "iframe"} <= {tag for tag, _ in page.tags}
    for part in (model.history.code, model.history[0].model.diagnose()[0].message, "agrees", "onnxruntime"):
        assert part in page.text


def test_a_report_never_replaces_a_model(tmp_path):
    path = nk.load(dense()).save(tmp_path / "model.onnx")
    with pytest.raises(nk.ModelError, match=r"end in \.html"):
        nk.report(nk.load(path), path)
    assert nk.load(path).summary().node_count == 3


def test_a_report_needs_no_plot_of_an_output_of_text(tmp_path):
    model = nk.load(parsed("g (string[2] x) => (string[2] y) { y = Identity (x) }")).convert("onnx")
    assert "agrees" in Page(nk.report(model, tmp_path / "report.html").read_text("utf-8")).text


def test_a_verdict_names_both_models(tmp_path):
    model = nk.load(nk.load(dense()).save(tmp_path / "net.onnx")).convert("onnx")
    sides = "the ONNX model after “Convert to ONNX”, against the ONNX model from net.onnx"
    assert sides in text_of(model)
    assert sides in text_of(model.comparison)


def test_an_intended_change_stands_on_its_own_step_and_is_no_failure():
    broken = nk.load(hostile())
    model = broken.patch().patch(nk.fixes.replace_node(HOSTILE[0], "Cos"), nk.fixes.sort_nodes())
    _, _, replaced, harmless = model.history._repr_html_().split("<tr>")[2:]
    assert "changes results" in replaced
    assert "nk-badge" not in harmless
    assert "nk-note nk-differs" not in model._repr_html_()


def test_state_and_the_scales_of_integers_show_wherever_inputs_do(tmp_path):
    lstm_file(tmp_path / "lstm.tflite")
    samples = [{"x": np.linspace(-1, 1, 8, dtype="f4")[None] * gain} for gain in (1, -1)]
    small = nk.load(dense()).convert("tflite", precision="int8", io="int8", samples=samples)
    [stored] = Interpreter(str(small.save(tmp_path / "small.tflite"))).get_input_details()
    scale, zero_point = stored["quantization"]
    both = nk.combine(stream=nk.load(tmp_path / "lstm.tflite"), small=small)
    for text in (text_of(both), text_of(both.summary()), text_of(both.view()), repr(both.summary())):
        assert f"scale {np.float32(scale)!s}, zero point {zero_point}" in text
        assert "float32[2, 4]" in text.lower().partition("state")[2]


def test_a_series_of_inputs_takes_one_line():
    names = [f"{kind}_{layer}" for layer in range(6) for kind in ("key", "value")]
    inputs = ", ".join(f"float[2] {name}" for name in ["x", *names])
    model = nk.load(parsed(f"g ({inputs}) => (float[2] y) {{ y = Sum (x, {', '.join(names)}) }}"))
    assert "x float32[2] key_0 … key_5 (6) float32[2] value_0 … value_5 (6) float32[2]" in text_of(model)
    assert repr(model.summary()).count("input") == 3
