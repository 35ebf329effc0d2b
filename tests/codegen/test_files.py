"""Saving code, loading it again, and what a model's names can't do to it."""

import ast
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compared import model_of, spec, weights
from support.source_code import assert_passes_ruff, assert_same_results, run_module

import nbconvert_kit as nk
from nbconvert_kit.formats.keras.code_file import as_code, text_of
from nbconvert_kit.formats.torch.from_graph.script import MODULE_ATTRIBUTES

torch = pytest.importorskip("torch")
X = weights(2, 3)


def two_layers(names=("x", "y", "batch", "body", "head"), seed=0):
    source, result, size, *layers = names

    def body(graph, x):
        for index, layer in enumerate(layers):
            kernel = graph.constant(weights(3, 3, seed=seed + index), f"{layer}.weight")
            x = graph.add("Tanh", graph.add("MatMul", x, kernel, name=layer))
        return x

    return model_of(body, [spec(source, (size, 3))], [spec(result, (size, 3))])


@pytest.fixture(scope="module")
def converted():
    return two_layers().convert("torch")


def test_the_saved_code_runs_without_the_toolkit(converted, tmp_path):
    converted.save(tmp_path / "my net.v2.py")
    assert {path.name for path in tmp_path.iterdir()} == {"my net.v2.py", "my net.v2.safetensors"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "nbconvert_kit", None)
        module = runpy.run_path(str(tmp_path / "my net.v2.py"))["load"]()
    assert_same_results(run_module(module, X), two_layers().run({"x": X}).values())


def test_writing_code_imports_no_framework(tmp_path):
    code = (
        "import sys, nbconvert_kit as nk; nk.load(sys.argv[1]).convert('torch', check=False).file.code.text;"
        "assert not {'torch', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, two_layers().save(tmp_path / "two.onnx")], check=True)


def test_only_untouched_files_are_replaced(converted, tmp_path):
    script, stored = tmp_path / "net.py", tmp_path / "net.safetensors"
    other = two_layers(seed=5).convert("torch")
    converted.save(script)
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))  # as git does on Windows
    other.save(script)
    text, numbers = script.read_text(), stored.read_bytes()

    for edited in (text.replace("tanh", "relu"), text + "# mine\n", "print('mine')\n"):
        script.write_text(edited)
        with pytest.raises(nk.ModelError, match="has been edited"):
            converted.save(script)
        assert (script.read_text(), stored.read_bytes()) == (edited, numbers)

    script.write_text(text)
    stored.write_bytes(numbers[:-4] + bytes(4))  # as after more training
    with pytest.raises(nk.ModelError, match="holds other weights"):
        converted.save(script)
    script.unlink()
    with pytest.raises(nk.ModelError, match="holds other weights"):
        converted.save(script)
    assert not script.exists()


def test_other_names_get_a_next_step(converted, tmp_path):
    with pytest.raises(nk.ModelError, match=r"Save it as 'net\.py'"):
        converted.save(tmp_path / "net.pt")
    with pytest.raises(nk.ModelError, match=r"convert\('torch'\)"):
        two_layers().save(tmp_path / "net.py")


def test_an_edited_script_loads_with_trust_and_converts_on(converted, tmp_path):
    script = converted.save(tmp_path / "net.py")
    ran = tmp_path / "ran"
    script.write_text(script.read_text().replace("tanh", "sin") + f"\nPath({str(ran)!r}).touch()\n")
    with pytest.raises(nk.ModelError, match="trust=True"):
        nk.load(script)
    assert not ran.exists()

    lite = nk.load(script, trust=True).convert("tflite")
    assert [(each.name, each.shape[1]) for each in lite.inputs + lite.outputs] == [("x", 3), ("y", 3)]
    expected = np.sin(np.sin(X @ weights(3, 3)) @ weights(3, 3, seed=1))
    assert_same_results(lite.run({"x": X}).values(), [expected])


def test_keras_code_is_saved_and_loads_again(tmp_path):
    script = two_layers().convert("keras").save(tmp_path / "net.py")
    again = nk.load(script, trust=True)
    assert again.format == "keras"
    assert_same_results(again.run({"x": X}).values(), two_layers().run({"x": X}).values())


def test_keras_code_that_differs_is_not_saved(tmp_path, monkeypatch):
    model = two_layers().convert("keras")
    monkeypatch.setattr("nbconvert_kit.formats.keras.from_graph.speller._activation_name", lambda node: "elu")
    with pytest.raises(nk.MismatchError, match="Not saved"):
        model.save(tmp_path / "net.py")
    assert not list(tmp_path.iterdir())


def test_the_result_is_a_model_like_any_other(tmp_path):
    source = nk.load(nk.examples.hybrid(tmp_path))
    model = pickle.loads(pickle.dumps(source.convert("torch")))
    assert model.format == "torch" and model.inputs[0].shape[0] == "batch"
    assert model.summary().op_counts["Conv"] == source.summary().op_counts["Conv"]
    assert nk.compare(source, model, layers=True).first_divergence is None
    onward = model.convert("onnx")
    assert (onward.comparison.verdict, onward.inputs) == ("agrees", model.inputs)


AWKWARD = ["forward", "training", "class", "torch", "F", "self", "x", "x1", "layers", "name", "max", "0", "é"]
SNEAKY = [
    '"""\nimport os\n"""',
    "a'); import os; ('",
    "{__import__('os')}",
    "a\\",
    "__layer_name__",
    "ﬁ\u202e",
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(AWKWARD + SNEAKY) | st.text(min_size=1), min_size=5, max_size=5, unique=True))
def test_names_stay_names(names):
    def shape_of(code):
        return [type(node) for node in ast.walk(ast.parse(code))]

    source, plain = two_layers(names), two_layers()
    result = source.convert("torch", check=False)
    assert shape_of(result.file.code.text) == shape_of(plain.convert("torch", check=False).file.code.text)
    assert shape_of(text_of(source.file)) == shape_of(text_of(plain.file))
    assert (result.inputs, result.outputs) == (source.inputs, source.outputs)
    assert_same_results(run_module(result.native, X), plain.run({"x": X}).values())


def test_no_layer_is_named_as_an_attribute_of_every_module():
    public = {name for name in dir(torch.nn.Module()) if name.islower() and not name.startswith("_")}
    owners = {name: getattr(getattr(torch.nn.Module, name, None), "__module__", "torch") for name in public}
    # Other packages add methods of their own, as transformers does.
    assert {name for name, owner in owners.items() if owner.startswith("torch")} <= MODULE_ATTRIBUTES


def test_a_name_may_be_one_that_keras_gives_its_operations(tmp_path):
    def body(graph, x):
        return graph.add("Sin", graph.add("Sin", graph.add("Mul", x, graph.constant(weights(3), "multiply"))))

    file = as_code(model_of(body, [spec("sin", ("batch", 3))], [spec("sin_1", ("batch", 3))]).file)
    (results,) = file.runtime.run([{"sin": X}])
    assert_same_results(results.values(), [np.sin(np.sin(X * weights(3)))])
    file.save(tmp_path / "net.py")
    assert_passes_ruff(tmp_path / "net.py")
