import threading
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from onnx import helper
from PIL import Image
from support.display import Page, dense, onnx_model
from support.onnx_text import parsed
from support.workbench import User

import nbconvert_kit as nk
from nbconvert_kit.core import progress
from nbconvert_kit.formats import registry
from nbconvert_kit.widgets import forms


def test_a_second_conversion_starts_where_the_first_did():
    user = User("dense.onnx")
    loaded = user.bench.model
    user.convert("onnx", precision="float16")
    assert "2 Convert to ONNX, float16" in user.reads("timeline")
    user.convert("tflite")
    assert user.bench.model.change.before is loaded
    assert "Against 1. Load dense.onnx: ✓ agrees" in user.reads("status")
    user.convert("onnx", source="3")
    assert len(user.bench.model.history) == 3


@pytest.mark.parametrize("budget", ["max_error", "min_agreement"])
def test_a_budget_does_not_lower_the_float32_that_the_form_shows(budget):
    user = User("dense.onnx")
    user.convert("onnx", **{budget: "0.5"})
    assert "for a lower precision" in user.reads("status")
    assert len(user.bench.model.history) == 1


def test_an_edit_after_a_conversion_is_unchecked_wherever_the_model_shows():
    user = User("dense.onnx")
    user.convert("onnx")
    user.edit("leaky", "Remove")
    edited = user.bench.model
    assert user.reads("timeline").count("unchecked") == 2  # in the header and on the stage
    user.click("save", "Save the model", path="edited.onnx")
    assert "Saved edited.onnx. ? unchecked" in user.reads("status")
    for result in (edited.history[-1], edited.view()):
        assert "agrees" not in Page(result._repr_html_()).text
    user.convert("tflite")
    assert user.bench.model.change.before is edited


def test_every_option_of_every_writer_has_a_field():
    user = User("dense.onnx")
    user.convert("onnx", opset="18")
    assert user.bench.code.endswith("model.convert('onnx', opset=18)")
    for target in registry.TARGETS:
        user.choose("convert", "target", target)
        names = [control["name"] for control in user.controls("convert") if "name" in control]
        assert len(set(names)) == len(names)
        with pytest.raises(nk.ModelError, match="It takes") as refusal:
            user.bench.model.convert(target, unheard_of=1)
        options = str(refusal.value).partition("It takes ")[2].rstrip(".").split(", ")
        assert set(options) - set(names) <= {"samples", "device", "reference"}


def test_labels_are_typed_and_a_softmax_is_a_click():
    user = User(dense(2))
    user.edit("y", "Add a softmax")
    user.convert("tflite", labels="['cat', 'dog']")
    user.click("save", "Save the model", path="pets.tflite")
    saved = nk.load("pets.tflite")
    assert saved.labels == ("cat", "dog")
    assert saved.find("SOFTMAX")


def test_a_field_is_read_as_its_annotation_says(monkeypatch):
    def write(
        source,
        request,
        *,
        fast: bool = True,
        mode: Literal[1, 2] = 1,
        version: str | float = "",
        size: int = 0,
    ):
        pass

    monkeypatch.setattr(registry.writer("onnx"), "write", write)
    texts = {"fast": "False", "mode": "2", "version": "10.10", "size": "3"}
    options = forms.read(forms.of_target.__wrapped__("onnx"), texts)
    assert options == {"fast": False, "mode": 2, "version": "10.10", "size": 3}


def test_blockers_are_listed_under_findings():
    model = onnx_model([helper.make_node("Odd", ["x"], ["y"], "strange", domain="custom")])
    model.opset_import.append(helper.make_opsetid("custom", 1))
    user = User(model)
    user.convert("tflite")
    assert "listed under Findings" in user.reads("status")
    assert "Odd" in user.reads("findings")
    assert user.bench.model.format == "onnx"


def test_a_long_step_shows_progress_and_can_be_cancelled(monkeypatch):
    started = threading.Event()

    def endless(*args, **options):
        progress.stage("Lowering", 0.25)
        started.set()
        assert progress.current.get().cancelled.wait(30)
        progress.checkpoint()

    monkeypatch.setattr(nk.Model, "convert", endless)
    user = User("dense.onnx")
    user.waits = False
    user.convert("tflite")
    assert started.wait(30)
    assert "Converting to TFLite Lowering" in user.reads("status")
    user.waits = True
    user.click("status", "Cancel")
    assert "Cancelled" in user.reads("status")
    assert len(user.bench.model.history) == 1


@pytest.mark.parametrize("target", ["tflite", "onnx", "coreml"])
def test_a_weight_shows_the_type_that_is_stored(target):
    small = nk.load(dense(64)).convert(target, precision="int8-weights", check=False)
    user = User(small)
    [stored] = [
        spec for spec in small.file.outline.specs(small.file.outline.weights) if spec.shape == (64, 64)
    ]
    user.send("inspect", name=stored.name)
    assert "int8[64, 64]" in user.reads("edit")


def test_photos_are_previewed_calibrated_on_and_named_in_the_code():
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)):
        pixels[0, :2] = [[0], [255]]
        Image.fromarray(pixels).save(f"photos/{index}.png")
    nk.load(parsed("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Add (x, x) }")).save("net.onnx")
    user = User("net.onnx")
    user.convert("tflite", precision="int8")
    user.click("status", "Choose samples")
    user.click("samples", "Use these samples", path="photos", mean="0.5", std="0.5")
    assert "-1 to 1" in user.reads("samples")
    assert [tag for tag, _ in user.page("samples").tags].count("img") == 6

    user.convert("tflite", precision="int8", io="int8")
    quantization = user.bench.model.file.quantization["x"]
    assert quantization.scale == pytest.approx(2 / 255, 0.05)
    assert f"scale {quantization.scale[0]!s}, zero point {quantization.zero_point[0]}" in user.reads("model")
    again = {}
    exec(user.bench.code, again)
    assert again["model"].inputs == user.bench.model.inputs


def test_a_point_of_a_sweep_becomes_a_stage():
    user = User(dense(64))
    user.click("tradeoffs", "Convert and measure", float16=False)
    lefts = [control["style"] for control in user.controls("tradeoffs") if "style" in control]
    assert float(lefts[0][5:].partition("%")[0]) > 2 * float(lefts[1][5:].partition("%")[0])
    user.click("tradeoffs", "TFLite int8-weights")
    assert user.bench.model.change.title == "Convert to TFLite, int8-weights"
    user.click("tradeoffs", "TFLite float32")
    assert [step.title for step in user.bench.model.history] == ["Load", "Convert to TFLite"]


def test_signatures_convert_together_or_by_themselves():
    narrow, wide = (nk.load(dense(width)).convert("tflite") for width in (4, 16))
    user = User(nk.combine(narrow=narrow, wide=wide))
    assert "wideShow by itself Inputs x float32[1, 16]" in user.reads("model")
    assert "16 parameters in 'narrow'" in user.reads("model")
    user.convert("onnx")
    assert list(user.bench.model.signatures) == ["narrow", "wide"]
    user.click("timeline", "Undo")
    user.click("model", "Show wide")
    user.convert("onnx")
    assert user.bench.model.inputs[0].shape == (1, 16)


def test_the_graph_shows_what_a_device_leaves_to_the_cpu():
    user = User(parsed("g (float[1, 8] x) => (float[1, 8] y) { [wave] t = Sin (x) [scale] y = Add (t, x) }"))
    user.choose("findings", "device", "npu")
    user.click("findings", "Diagnose for TFLite on")
    assert user.marks == {"falls to the CPU": ["wave"]}
    assert "int8, as this device needs" in user.reads("convert")
    user.choose("findings", "target", "onnx")
    assert user.marks == {}


def test_a_profile_colours_the_graph():
    user = User(dense(1024))
    user.click("profile", "Time each layer")
    assert "dense" in user.marks["time over 20%"]
    assert "MatMul" in user.reads("profile")


def test_a_comparison_scores_both_models_and_lists_the_samples_that_changed():
    Path("rows").mkdir()
    for index, row in enumerate([[1, 2, 3], [3, 2, 1], [-1, -3, -2]]):
        np.save(f"rows/{index}.npy", np.float32([row]))
    Path("truth.txt").write_text("2\n0\n0\n")
    text = "g (float[1, 3] x) => (float[1, 3] y) { [first] t = Identity (x) y = Softmax (t) }"
    user = User(parsed(text))
    user.edit("first", "Replace", op="Abs")
    user.click("samples", "Use these samples", path="rows")
    user.click("compare", "Compare", truth="truth.txt")
    assert "reference 1 candidate 0.6667" in user.reads("compare")
    assert "The answer changed on 1 sample" in user.reads("compare")


def test_a_later_comparison_that_differs_takes_agrees_away(monkeypatch):
    user = User("dense.onnx")
    user.convert("onnx")
    other = nk.load(dense()).patch(nk.fixes.remove_node("leaky"))
    monkeypatch.setattr(nk, "compare", lambda *models, **options: other.comparison)
    user.click("compare", "Compare")
    user.click("save", "Save the model")
    assert "agrees" not in user.reads("timeline") + user.reads("save") + user.reads("status")


def test_a_verdict_is_shown_before_its_plot_is_drawn():
    user, pages = User("dense.onnx"), []
    user.bench._panels["compare"].observe(lambda change: pages.append(change.new), "html")
    user.convert("onnx")
    assert "agrees" in pages[0] and "<img" not in pages[0]
    assert "<img" in pages[-1]
