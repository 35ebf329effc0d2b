"""A saved TFLite file keeps the first values of its exposed state."""

import numpy as np
import pytest
from support.onnx_text import normal, parsed
from support.tflite_files import in_litert

import nbconvert_kit as nk
from nbconvert_kit.formats.tflite import initial_state
from nbconvert_kit.formats.tflite.byte_edits import with_entry
from nbconvert_kit.formats.tflite.model import TfliteFile

FIRST = normal(1, 2, 3, 4, seed=1)
X = normal(1, 2, 3, 4, seed=2)
TEXT = """net (float[1, 2, 3, 4] x, float[1, 2, 3, 4] h) => (float[1, 2, 3, 4] y, float[1, 2, 3, 4] h_next) {
    y = Add (x, h) h_next = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (y)
}"""


def stating(content, path, text=TEXT):
    file = nk.load(parsed(text)).convert("tflite", check=False).file
    TfliteFile(with_entry(file.blob, initial_state.ENTRY, content)).save(path)
    return nk.load(path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    content = initial_state.written({"serving_default": {"h": FIRST}})
    return stating(content, tmp_path_factory.mktemp("state") / "m.tflite")


@pytest.mark.parametrize("options", [{}, {"precision": "float16", "metadata": {"kind": "filter"}}])
def test_it_survives_a_conversion_and_saving(source, tmp_path, options):
    path = source.convert("onnx").convert("tflite", **options).save(tmp_path / "m.tflite")
    state = nk.load(path).initial_state
    np.testing.assert_array_equal(state["h"], FIRST, strict=True)
    np.testing.assert_allclose(in_litert(path, x=X, **state)["y"], X + FIRST)


def test_it_follows_the_layout(source, tmp_path):
    moved = source.convert("tflite", layout="channels_last")
    reloaded = nk.load(moved.save(tmp_path / "m.tflite"))
    np.testing.assert_array_equal(reloaded.initial_state["h"], FIRST.transpose(0, 2, 3, 1))


def test_each_signature_has_its_own(source, tmp_path):
    plain = nk.load(parsed(TEXT)).convert("tflite")
    path = nk.combine(plain=plain, primed=source).save(tmp_path / "m.tflite")
    assert not nk.load(path).initial_state["h"].any()
    np.testing.assert_array_equal(nk.load(path).signatures["primed"].initial_state["h"], FIRST)
    alone = nk.load(path, signature="primed").save(tmp_path / "alone.tflite")
    np.testing.assert_array_equal(nk.load(alone).initial_state["h"], FIRST)


def test_it_is_repeated_along_a_size_that_is_pinned_later(tmp_path):
    content = initial_state.written({"serving_default": {"h": FIRST}})
    free = stating(content, tmp_path / "m.tflite", TEXT.replace("[1, 2, 3, 4]", "[n, 2, 3, 4]"))
    pinned = free.convert("tflite", inputs={"x": [3, 2, 3, 4], "h": [3, 2, 3, 4]})
    np.testing.assert_array_equal(pinned.initial_state["h"], FIRST.repeat(3, 0))


@pytest.mark.parametrize("state", ["[1]", '{"h": "text"}', '{"h": null}'])
def test_a_damaged_entry_is_reported(state, tmp_path):
    content = f'{{"serving_default": {state}}}'.encode()
    with pytest.raises(nk.ModelError, match="damaged"):
        _ = stating(content, tmp_path / "m.tflite").initial_state
