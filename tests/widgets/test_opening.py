import shutil
import threading
from pathlib import Path

import onnx
from support.display import dense, hostile
from support.file_server import serving
from support.workbench import User

import nbconvert_kit as nk


def test_a_file_is_chosen_by_browsing():
    Path("models").mkdir()
    onnx.save(hostile(), "models/other.onnx")
    user = User()
    assert user.bench.model is None
    user.click("open", "models/")
    user.click("open", "other.onnx")
    assert user.bench.code.endswith("nk.load('models/other.onnx')")
    assert "1 Load other.onnx" in user.reads("timeline")


def test_every_entry_of_a_large_folder_can_be_reached_and_a_vanished_folder_is_left():
    Path("many").mkdir()
    for index in range(350):
        Path(f"many/{index:03}.onnx").touch()
    user = User()
    user.click("open", "many/")
    for _ in range(3):
        user.click("open", "Next")
    assert "349.onnx 0 bytes 301 to 350 of 350" in user.reads("open")
    user.send("browse", folder="many", part="333")
    assert user.reads("open").count(".onnx") == 1
    user.send("browse", folder="many")
    shutil.rmtree("many")
    user.click("open", "dense.onnx")
    assert user.bench.model


def test_a_folder_of_several_models_offers_each():
    Path("two").mkdir()
    onnx.save(dense(4), "two/narrow.onnx")
    onnx.save(dense(16), "two/wide.onnx")
    user = User("two")
    user.click("status", "wide.onnx (ONNX)")
    assert user.bench.model.inputs[0].shape == (1, 16)
    assert "1 Load wide.onnx" in user.reads("timeline")


def test_options_go_to_load():
    user = User()
    user.click("open", "Open", source="dense.onnx", outputs="active")
    assert [spec.name for spec in user.bench.model.outputs] == ["active"]


def test_trust_and_the_hub_each_take_a_click(monkeypatch):
    calls, load = [], nk.load

    def guarded(source, **options):
        calls.append((source, options))
        if source.startswith("hf://") and not options:
            raise nk.ModelError("If you trust that code, pass trust=True.")
        return load("dense.onnx" if options else source)

    monkeypatch.setattr(nk, "load", guarded)
    user = User("acme/tiny-net")
    assert len(calls) == 1
    user.click("status", "Download acme/tiny-net from Hugging Face")
    user.click("status", "Trust its code")
    assert calls[1:] == [("hf://acme/tiny-net", {}), ("hf://acme/tiny-net", {"trust": True})]
    assert user.bench.model


def test_a_signed_url_stays_out_of_the_page():
    with serving(Path.cwd()) as address:
        user = User(f"{address}/dense.onnx?signature=SECRET")
        assert "dense.onnx" in user.reads("timeline")
        user.send("load", source=f"{address}/absent.onnx?signature=SECRET")
    assert "absent.onnx" in user.reads("status")
    assert not any("SECRET" in panel.html for panel in user.bench._panels.values())
    assert "SECRET" not in user.bench.code


def test_overlapping_uploads_arrive_whole_replace_nothing_and_both_open(monkeypatch):
    content, user = Path("dense.onnx").read_bytes(), User()
    may_load, load = threading.Event(), nk.load
    monkeypatch.setattr(nk, "load", lambda source: may_load.wait(30) and load(source))
    user.waits = False
    for upload in ("first", "second"):
        user.send("begin_upload", id=upload, names=["a.onnx"], size=len(content))
    for offset in range(0, len(content), 200):
        for upload in ("first", "second"):
            user.send("upload_piece", [content[offset : offset + 200]], id=upload, index=0)
    for upload in ("first", "second"):
        user.send("finish_upload", id=upload, purpose="model", fields={})
    may_load.set()
    user.waits = True
    user.wait()
    uploaded = {path.name: path.read_bytes() for path in Path("uploads").iterdir()}
    assert uploaded == {"a.onnx": content, "a-2.onnx": content}
    assert "2 Load a-2.onnx" in user.reads("timeline")


def test_a_cancelled_upload_leaves_nothing_and_gets_no_reply():
    user = User()
    user.send("begin_upload", id="one", names=["a.onnx"], size=1000)
    user.send("upload_piece", [bytes(250)], id="one", index=0)
    assert "Uploading a.onnx 250 bytes of 1 kB" in user.reads("status")
    user.click("status", "Cancel")
    user.send("upload_piece", [bytes(250)], id="one", index=0)
    assert len(user.replies) == 2
    assert list(Path("uploads").iterdir()) == []


def test_the_files_of_one_model_are_uploaded_together():
    onnx.save(dense(32), "net.onnx", save_as_external_data=True, location="net.data")
    contents = {name: Path(name).read_bytes() for name in ("net.data", "net.onnx")}
    user = User()
    user.send("begin_upload", id="one", names=list(contents), size=sum(map(len, contents.values())))
    for index, content in enumerate(contents.values()):
        user.send("upload_piece", [content], id="one", index=index)
    user.send("finish_upload", id="one", purpose="model", fields={})
    assert user.bench.model.summary().parameters == 32 * 32
