"""Tells TensorFlow's files apart by content, and finds those that belong together."""

import re
from pathlib import Path
from typing import Literal

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import first_bytes

Kind = Literal["GraphDef", "MetaGraphDef", "SavedModel", "state", "index", "shard"]
"""A checkpoint is an index and its shards. The state, the text file `checkpoint`, names the latest."""

TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")

# How each message starts in protobuf's wire format. \n and \x12 are the tags of its fields 1 and 2.
_LENGTH = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_FIRST_NODE = rb"\n%b\n%b[\w./>-]+\x12%b[A-Za-z_]" % (_LENGTH, _LENGTH, _LENGTH)  # its name, and its kind
_OPERATOR_LIST = rb"\x12(\0|%b\n%b\n%b[A-Za-z_])" % (_LENGTH, _LENGTH, _LENGTH)
_META_INFO = rb"\n%b(\n%b[ -~]*)?(%b|[\x22\x2a])" % (_LENGTH, _LENGTH, _OPERATOR_LIST)
_META_GRAPH = rb"(%b|\x12%b%b)" % (_META_INFO, _LENGTH, _FIRST_NODE)
_BINARY_STARTS: dict[Kind, re.Pattern[bytes]] = {
    "SavedModel": re.compile(rb"(\x08\x01)?\x12%b%b" % (_LENGTH, _META_GRAPH)),
    "GraphDef": re.compile(_FIRST_NODE),
    "MetaGraphDef": re.compile(_META_GRAPH),
}
_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+(\w+)\s*[:{]")
_TEXT_FIELDS: dict[bytes, Kind] = {
    **dict.fromkeys((b"node", b"library", b"versions"), "GraphDef"),
    **dict.fromkeys((b"meta_info_def", b"graph_def"), "MetaGraphDef"),
    **dict.fromkeys((b"saved_model_schema_version", b"meta_graphs"), "SavedModel"),
    b"model_checkpoint_path": "state",
}
_ENDING = re.compile(r"\.(meta|index|data-\d+-of-\d+)$", re.IGNORECASE)
_HEAD_BYTES = 8192


def _kind_of_text(head: bytes) -> Kind | None:
    field = _FIRST_FIELD.match(head)
    return _TEXT_FIELDS.get(field[1]) if field else None


def is_text(path: Path) -> bool:
    return _kind_of_text(first_bytes(path, _HEAD_BYTES)) is not None


def is_table(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(TABLE_MAGIC)))
        return file.read() == TABLE_MAGIC


def kind_of(path: Path) -> Kind | None:
    ending = path.name.removeprefix(prefix_of(path)).lower()
    if ending.startswith(".data"):
        return "shard"
    head = first_bytes(path, _HEAD_BYTES)
    text_kind = _kind_of_text(head)
    if text_kind:
        return text_kind
    if is_table(path) or (ending == ".index" and shards(path)):
        return "index"
    return next((kind for kind, start in _BINARY_STARTS.items() if start.match(head)), None)


def entry(folder: Path, name: str) -> Path | None:
    """In any letter case."""
    if (folder / name).exists():
        return folder / name
    return next((path for path in folder.iterdir() if path.name.lower() == name.lower()), None)


def saved_model_file(folder: Path) -> Path | None:
    return entry(folder, "saved_model.pb") or entry(folder, "saved_model.pbtxt")


def prefix_of(path: Path) -> str:
    """What the names of a checkpoint's files have in common."""
    return _ENDING.sub("", path.name)


def _files_ending_in(folder: Path, suffix: str) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == suffix and path.is_file())


def shards(path: Path) -> list[Path]:
    start = f"{prefix_of(path)}.data-".lower()
    namesakes = (file for file in path.parent.iterdir() if file.name.lower().startswith(start))
    return [file for file in namesakes if _ENDING.search(file.name)]


def _latest_prefix(state: Path) -> str:
    """Without its folder, which is often one on another machine."""
    from google.protobuf import text_format

    from nbconvert_kit.hub.tensorflow.proto import CheckpointState

    named = text_format.Parse(state.read_text("utf-8-sig"), CheckpointState()).model_checkpoint_path
    return str(re.split(r"[/\\]", named)[-1])


def companions(path: Path) -> list[str]:
    """A checkpoint's state brings the checkpoint that it names."""
    if path.is_file() and kind_of(path) == "state":
        return [f"{_latest_prefix(path)}.index", "*.meta"]
    return []


def checkpoint_files(path: Path) -> tuple[Path | None, Path | None]:
    """The .meta and the .index that go with any file of a checkpoint."""
    folder, kind = path.parent, kind_of(path)
    prefix = _latest_prefix(path) if kind == "state" else prefix_of(path)
    meta = path if kind == "MetaGraphDef" else entry(folder, f"{prefix}.meta")
    index = path if kind == "index" else entry(folder, f"{prefix}.index")
    # A long training writes its graph once, and its weights many times under other names.
    metas = _files_ending_in(folder, ".meta")
    if meta is None and len(metas) == 1 and (index or kind != "shard"):
        meta = metas[0]
    if index is None and kind != "shard" and metas == [meta]:
        index = _latest_index(folder)
    return meta, index


def _latest_index(folder: Path) -> Path | None:
    """The one that the folder's state names, or its only one."""
    state = entry(folder, "checkpoint")
    if state and state.is_file() and kind_of(state) == "state":
        named = entry(folder, f"{_latest_prefix(state)}.index")
        if named:
            return named
    indexes = _files_ending_in(folder, ".index")
    return indexes[0] if len(indexes) == 1 else None


def main_file(path: Path) -> Path:
    """One path for all the files of a model."""
    kind = None if path.is_dir() else kind_of(path)
    if kind == "SavedModel" and path == saved_model_file(path.parent):
        return path.parent
    is_among_variables = kind in ("index", "shard") and path.parent.name.lower() == "variables"
    if is_among_variables and saved_model_file(path.parent.parent):
        return path.parent.parent
    if kind in (None, "SavedModel", "GraphDef"):
        return path
    meta, index = checkpoint_files(path)
    return index or meta or path


def index_for(checkpoint: Path) -> Path:
    """The .index that the user means by a folder, a prefix or any file of a checkpoint."""
    candidates = [checkpoint, Path(f"{checkpoint}.index"), checkpoint / "checkpoint"]
    indexes = _files_ending_in(checkpoint, ".index") if checkpoint.is_dir() else []
    if len(indexes) == 1:
        candidates += indexes
    for path in filter(Path.is_file, candidates):
        _, index = checkpoint_files(path)
        if index:
            return index
    raise ModelError(f"No single checkpoint was found at {checkpoint}. Give the path of its .index file.")
