import io
import zipfile
from pathlib import Path

import pytest
from support.display import Page, dense
from support.workbench import User

import nbconvert_kit as nk


def downloaded(user, path):
    user.send("download", id="one", product="model", path=path)
    user.send("download_piece", id="one")
    (header, _), (_, [content]) = user.replies[-2:]
    assert header["size"] == len(content)
    assert "Sent" in user.reads("status")
    return header["name"], content


@pytest.mark.parametrize("spelling", ["out.onnx", "out.onnx/", "new/../out.onnx"])
def test_a_file_is_replaced_only_by_the_button_that_names_it(spelling):
    Path("out.onnx").write_text("precious")
    user = User("dense.onnx")
    user.click("save", "Save the model", path=spelling)
    assert Path("out.onnx").read_text() == "precious"
    user.click("status", "Replace")
    assert nk.load("out.onnx").summary().node_count == 3
    user.click("save", "Save the model", path=spelling)
    assert "nothing was saved" in user.reads("status")


def test_replace_is_gone_once_another_stage_shows():
    Path("out.onnx").write_text("precious")
    user = User("dense.onnx")
    user.click("save", "Save the model", path="out.onnx")
    user.edit("y", "Rename", new="z")
    user.send("take_next_step", label="Replace out.onnx")
    assert Path("out.onnx").read_text() == "precious"


def test_an_opened_file_is_never_replaced():
    user = User("dense.onnx")
    user.send("load", source=dense(4))
    user.click("save", "Save the model", path="dense.onnx")
    assert "never replaced" in user.reads("status")
    assert user.controls("status") == []


def test_a_download_is_the_saved_file_or_a_zip_of_several():
    user = User("dense.onnx")
    name, content = downloaded(user, "some/where/copy.onnx")
    assert (name, content) == ("copy.onnx", user.bench.model.save("copy.onnx").read_bytes())
    user = User(nk.combine(narrow=nk.load(dense(4)), wide=nk.load(dense(16))))
    name, content = downloaded(user, "both.onnx")
    assert name == "both.onnx.zip"
    assert sorted(zipfile.ZipFile(io.BytesIO(content)).namelist()) == ["both.onnx", "both.wide.onnx"]


def test_a_file_beside_the_main_one_is_not_replaced_unasked_either():
    Path("both.wide.onnx").write_text("precious")
    user = User(nk.combine(narrow=nk.load(dense(4)), wide=nk.load(dense(16))))
    user.click("save", "Save the model", path="both.onnx")
    assert "both.wide.onnx exists" in user.reads("status")
    assert Path("both.wide.onnx").read_text() == "precious"
    assert not Path("both.onnx").exists()


def test_generated_code_shows_as_it_is_saved():
    user = User("dense.onnx")
    user.convert("torch", check="False")
    user.click("code", "Save the code")
    saved, _, _ = Path("dense.py").read_text().rpartition("#")  # the last line holds checksums
    assert "class " in saved
    for page in (user.page("code"), Page(user.bench.model._repr_html_())):
        assert saved.strip() in page.text
