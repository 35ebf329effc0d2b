import gzip
import io
import os
import pickle
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
from support.file_server import serving
from support.onnx_text import convnet

import nbconvert_kit as nk
from nbconvert_kit.core import limits

CONTENT = convnet().SerializeToString()
LITTER = {"__MACOSX/._model.onnx": b"\0\5\x16\7", "export/._model.onnx": CONTENT, ".DS_Store": b"\0"}


def is_the_model(source, **options):
    return nk.load(source, **options).native == convnet()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(members):
    """A member that is text is a link to that name."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["model", "MODEL.ONNX", "modèle final (2).onnx.txt", "model.pb", "m.tflite"])
def test_a_file_is_known_by_its_content(tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(CONTENT)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert is_the_model(tmp_path / name) and is_the_model(f"~/{name}") and is_the_model(tmp_path)


def test_bytes_and_file_objects(tmp_path):
    (buffer := io.BytesIO()).write(CONTENT)
    assert is_the_model(CONTENT) and is_the_model(memoryview(CONTENT)) and is_the_model(buffer)
    assert buffer.tell() == len(CONTENT)
    reading, writing = os.pipe()
    os.write(writing, CONTENT), os.close(writing)
    with open(reading, "rb") as stream:
        assert is_the_model(stream)
    with pytest.raises(nk.ModelError, match='"rb"'):
        nk.load(io.StringIO("text"))


@pytest.mark.parametrize("pack", [zipped, tarred, lambda members: zipped({"model.tar.gz": tarred(members)})])
def test_archives_with_a_wrapping_folder_and_litter(pack):
    assert is_the_model(pack({**LITTER, "export/model.onnx": CONTENT, "export/code/run.py": b"pass"}))


def test_a_compressed_file():
    assert is_the_model(gzip.compress(CONTENT))


def test_several_models_are_listed_and_one_can_be_chosen(tmp_path):
    members = {"a/model.onnx": convnet(1).SerializeToString(), "b.onnx": CONTENT}
    zipfile.ZipFile(io.BytesIO(zipped(members))).extractall(tmp_path)
    for source in (tmp_path, zipped(members)):
        with pytest.raises(nk.ModelError, match=r"(?s)2 models.*b\.onnx.*a/model\.onnx"):
            nk.load(source)
        assert is_the_model(source, member="b.onnx")


def test_a_serving_folder_gives_its_newest_version(tmp_path):
    for version, model in (("9", convnet(1)), ("10", convnet())):
        (tmp_path / version).mkdir()
        onnx.save(model, tmp_path / version / "model.onnx")
    assert is_the_model(tmp_path)


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_members_cannot_leave_their_folder(tmp_path, pack):
    for name in ("../escaped.onnx", str(tmp_path / "escaped.onnx")):
        with pytest.raises(nk.ModelError, match="outside its folder"):
            nk.load(pack({name: CONTENT}))
    assert not any(tmp_path.iterdir())


def test_a_link_in_an_archive_cannot_reach_the_disk(tmp_path):
    (tmp_path / "private.onnx").write_bytes(CONTENT)
    with pytest.raises(nk.ModelError, match="outside the archive"):
        nk.load(tarred({"model.onnx": str(tmp_path / "private.onnx")}))


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_UNPACKED_BYTES", 5000, "over 5 kB"),
        ("MAX_FILES", 1, "over 1 files"),
        ("MAX_NODES", 4, "5 nodes"),
    ],
)
def test_stated_limits(monkeypatch, limit, value, words):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(nk.ModelError, match=words):
        nk.load(zipped({"model.onnx": CONTENT, "notes.txt": b"notes"}))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle was run",)


WRONG_FILES = {
    "Git LFS pointer.*104 MB.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\nsize 104000000",
    "web page": b"\xef\xbb\xbf\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "empty": b"",
    "truncated": CONTENT[:2000],
    "opset.*truncated": CONTENT[:-6],
    "cut short": zipped({"model.onnx": CONTENT})[:2000],
    "PyTorch pickle": zipped({"archive/data.pkl": pickle.dumps(Trap())}),
    "Python pickle": pickle.dumps(Trap()),
    "safetensors.*without an architecture": (2).to_bytes(8, "little") + b'{"w": 1}',
    "GGUF": b"GGUF\3\0\0\0",
    "holds no model": zipped({"a.txt": b"a", "b.txt": b"b"}),
    "named like": np.random.default_rng(0).bytes(500),
}


@pytest.mark.parametrize("words", WRONG_FILES)
def test_a_wrong_file_is_refused_by_cause(tmp_path, words):
    (tmp_path / "model.onnx").write_bytes(WRONG_FILES[words])
    with pytest.raises(nk.ModelError, match=words):
        nk.load(tmp_path / "model.onnx")


def test_other_mistakes(tmp_path):
    (tmp_path / "facenet.uff").write_bytes(b"\x08\x01\x10\x01\x1a\x00")
    for source, options, words in (
        (tmp_path / "facenet.uff", {}, r'convert\("tensorrt"\)'),
        (tmp_path / "facenet.uf", {}, "does not exist. Did you mean 'facenet.uff'"),
        (42, {}, "no model"),
        (CONTENT, {"signature": "x"}, "signature= is no option"),
        (CONTENT, {"inputs": {"image": "1,3"}}, "no shape"),
        (CONTENT, {"outputs": ["score"]}, "Did you mean 'scores'"),
    ):
        with pytest.raises(nk.ModelError, match=words):
            nk.load(source, **options)


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    onnx.save(convnet(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    with serving(tmp_path) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        yield address


def test_http(address):
    assert is_the_model(f"{address}/model.onnx") and is_the_model(f"{address}/")
    with pytest.raises(nk.ModelError, match="not found"):
        nk.load(f"{address}/other.onnx")


def test_a_signed_url_stays_out_of_messages_and_code(address):
    assert "SECRET" not in nk.load(f"{address}/model.onnx?signature=SECRET").history.code
    with pytest.raises(nk.ModelError, match="access was denied") as caught:
        nk.load(f"{address}/private.onnx?signature=SECRET")
    assert "SECRET" not in str(caught.value)


def test_s3(address):
    pytest.importorskip("s3fs")
    options = {"anon": True, "endpoint_url": address}
    assert is_the_model("s3://bucket/model.onnx", storage_options=options)
    assert is_the_model("s3://bucket", storage_options=options)


def test_hugging_face(address):
    pytest.importorskip("huggingface_hub")
    assert is_the_model("hf://owner/name/model.onnx", storage_options={"endpoint": address, "token": False})
