"""Looking at a model and editing it."""

import runpy
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.display import HOSTILE, chain, dense, hostile
from support.workbench import User

import nbconvert_kit as nk
from nbconvert_kit.widgets.workbench import PANELS

NOTEBOOK = """
import numpy as np
FACTOR = 2

def halved(value):
    return float(np.divide(value, FACTOR))

def halve(model):
    slope = model.graph.node[1].attribute[0]
    slope.f = halved(slope.f)
"""


def test_an_error_shows_in_place_and_loses_nothing():
    user = User("dense.onnx")
    model = user.bench.model
    user.send("load", source="absent.onnx")
    assert "absent.onnx" in user.reads("status")
    user.edit("leaky", "Set an attribute", value="a lot")
    assert "no Python literal" in user.reads("status")
    user.edit("leaky", "Set an attribute", name="beta", value="1.0")
    assert "has no attribute 'beta'" in user.reads("status")
    assert user.bench.model is model


def test_an_edit_that_breaks_the_model_can_be_made_without_the_check():
    user = User("dense.onnx")
    user.edit("leaky", "Replace", op="Det")
    assert len(user.bench.model.history) == 1
    user.click("status", "Do it without the check")
    assert user.bench.code.endswith("check=False)")


def test_a_step_after_undo_starts_a_branch_and_keeps_the_other():
    user = User("dense.onnx")
    loaded = user.bench.model
    user.edit("leaky", "Remove")
    shorter = user.bench.model
    assert "changes results 'y' differs by" in user.reads("status")
    user.click("timeline", "Undo")
    assert user.bench.model is loaded
    user.edit("y", "Rename", new="z")
    assert [step.model for step in user.bench.model.history][:-1] == [loaded]
    assert "1 other branch" in user.reads("timeline")
    user.click("timeline", "2 Remove leaky")
    assert user.bench.model is shorter


def test_findings_and_steps_light_nodes_up():
    user = User("dense.onnx")
    user.edit("leaky", "Remove")
    user.click("tools", "Before")
    assert user.marks == {"removed": ["leaky"], "changed": ["negate"]}
    user = User(hostile())
    user.click("findings", "Show")
    assert set(user.marks["marked"]) == set(user.bench.model.diagnose()[0].nodes)


def test_search_finds_inputs_and_weights_and_looks_in_the_graph_that_is_drawn():
    user = User("dense.onnx")
    user.send("search", query="kern")
    assert "1 weight" in user.reads("edit")
    assert user.marks == {"marked": ["dense"]}
    user.send("search", query="x")
    assert "1 input or output" in user.reads("edit")
    user.edit("leaky", "Remove")
    user.send("search", query="LeakyRelu")
    assert "Nothing was found" in user.reads("edit")
    user.click("tools", "Before")
    assert "1 node of this operator" in user.reads("edit")


def test_search_tells_an_operator_from_a_scope_of_its_name():
    model = chain(["first", "Sin/a", "Sin/b"])
    model.graph.node[1].op_type = model.graph.node[2].op_type = "Cos"
    user = User(model)
    user.send("search", query="sin")
    assert user.marks == {"marked": ["first"]}
    user.click("edit", "Show 2 nodes with this in the name")
    assert user.marks == {"marked": ["Sin/a", "Sin/b"]}


def test_a_node_shows_its_attributes_and_weight_statistics():
    user, kernel = User("dense.onnx"), onnx.numpy_helper.to_array(dense().graph.initializer[0])
    user.send("inspect", name="dense")
    assert f"{kernel.min():.3g} to {kernel.max():.3g}, mean {kernel.mean():.3g}" in user.reads("edit")
    user.send("inspect", name="leaky")
    assert "alpha0.25" in user.reads("edit")


@pytest.mark.parametrize(
    ("subject", "title", "typed", "call"),
    [
        (None, "Cut", {"outputs": "['active']"}, "cut("),
        ("x", "Set the shape", {"shape": "[None, 8]"}, "set_shape("),
        ("x", "Build preprocessing in", {"scale": "0.5", "dtype": "uint8"}, "preprocess("),
        ("x", "Change the dtype", {"dtype": "float64"}, "set_dtype("),
        ("leaky", "Start the graph here", {}, "cut("),
        ("leaky", "Set an attribute", {"name": "alpha", "value": "0.5"}, "set_attribute("),
        ("kernel", "Set a weight", {"value": "0.5"}, "set_weight("),
    ],
)
def test_an_edit_is_a_button_and_shows_its_effect(subject, title, typed, call):
    user = User("dense.onnx")
    user.edit(subject, title, **typed)
    assert f"nk.fixes.{call}" in user.bench.code
    assert user.bench.model.comparison.reason in user.reads("status")
    assert user.marks


def test_the_code_defines_the_function_that_it_applies(monkeypatch):
    Path("notebook.py").write_text(NOTEBOOK)
    notebook = types.ModuleType("__main__")
    vars(notebook).update(runpy.run_path("notebook.py", run_name="__main__"))
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    user = User("dense.onnx")
    user.edit(None, "Apply a function", function="halve")
    fresh = {}
    exec(user.bench.code, fresh)
    assert fresh["model"].find("LeakyRelu")[0].attributes["alpha"] == 0.125


def test_hostile_names_stay_text_in_every_panel_and_in_the_code():
    onnx.save(hostile(), "it's.onnx")
    user = User("it's.onnx")
    for name in PANELS:
        user.bench.panel(name)
    user.click("findings", "Apply the recommended fixes")
    for name in HOSTILE:
        user.edit(name, "Replace", op="Tanh")
        user.send("inspect", name=name)
        assert name in user.page("edit").text
    assert all(user.page(panel).is_inert for panel in user.bench._panels)
    again = {}
    exec(user.bench.code, again)
    x = np.linspace(-1, 1, 8, dtype="f4")[None]
    [result] = again["model"].run({user.bench.model.inputs[0].name: x}).values()
    np.testing.assert_allclose(result, np.tanh(np.tanh(np.tanh(np.tanh(np.tanh(x))))), rtol=1e-5)


def test_a_panel_shown_alone_follows_the_workbench():
    user = User("dense.onnx")
    alone = user.bench._panels["save"]
    assert alone in user.bench.panel("save").children
    user.edit("y", "Rename", new="z")
    assert "nk.fixes.rename(" in alone.html
    with pytest.raises(nk.ModelError, match="Choose from 'open'"):
        user.bench.panel("graphs")


def test_the_recommended_fixes_include_those_for_the_target():
    user = User(nk.load(nk.examples.facenet()).patch())
    user.click("findings", "Diagnose for TFLite")
    [fix] = [finding.fixes[0] for finding in user.bench.model.diagnose("tflite") if finding.fixes]
    user.click("findings", "Apply the recommended fixes")
    assert fix.code in user.bench.code
