"""Finds the model at a path, and the format that reads it."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nbconvert_kit.core import limits, urls
from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.text import counted, did_you_mean, listed, printable
from nbconvert_kit.formats import registry
from nbconvert_kit.sources import parts, unsupported_files
from nbconvert_kit.sources.unsupported_files import ARCHIVE_SUFFIXES, MODEL_SUFFIXES

FOLDER_DEPTH = 6
ARCHIVE_DEPTH = 3
MODELS_SHOWN = 20
_HUB_ID = re.compile(r"(https://huggingface\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*)/?")


class SeveralModelsError(ModelError):
    """A folder or an archive that needs `member=`. `members` has the kind of each."""

    def __init__(self, headline: str, members: dict[str, str]) -> None:
        super().__init__(headline, members)
        self.headline = headline
        self.members = members

    def __str__(self) -> str:
        lines = [f"  member={member!r}  ({kind})" for member, kind in self.members.items()]
        return "\n".join([f"{self.headline}. Choose one with nk.load(..., member=):", *lines[:MODELS_SHOWN]])


@dataclass(frozen=True)
class Found:
    format: str
    path: Path
    unpacked: tuple[Blob, ...] = ()
    """The temporary folders that `path` lies in."""


def locate(path: Path, label: str, member: str | None = None, depth: int = 0) -> Found:
    """`label` is what messages call `path`. `member` chooses among the models of a folder or an archive."""
    path = _beside_its_parts(_existing(path, label))
    if path.is_file():
        unsupported_files.refuse_placeholder(path, label)
    name = format_of(path) if member is None else None
    if name:
        _check_parts(name, path)
        return Found(name, path)
    if path.is_dir():
        return _in_folder(path, label, member, depth)
    if member is not None and format_of(path):
        raise ModelError(f"{label} is one model, and no folder or archive of several. Leave out `member`.")
    unsupported_files.refuse_known(path, label)
    return _in_archive(path, label, member, depth)


def format_of(source: object) -> str | None:
    """By content. The suffix only decides who is asked first, which spares importing the other readers."""
    likely = registry.SUFFIXES.get(source.suffix.lower()) if isinstance(source, Path) else None
    for format in sorted(registry.FORMATS.values(), key=lambda format: format.name != likely):
        if format.loader and format.loader.recognises(source):
            return format.name
    return None


def main_file(name: str, path: Path) -> Path:
    """The one path that stands for all the files of a model."""
    return registry.FORMATS[name].main_file(path)


def hub_id_of(source: object) -> str | None:
    """The Hugging Face id that `org/name` may mean, unless a folder `org` is here, or that of a page."""
    match = _HUB_ID.fullmatch(source.strip()) if isinstance(source, str) else None
    if match is None or os.path.lexists(match[0].partition("/")[0]):
        return None
    return match["id"]


def _in_archive(path: Path, label: str, member: str | None, depth: int) -> Found:
    from nbconvert_kit.sources.archives import unpack

    folder = unpack(path, label)
    if folder is None:
        raise unsupported_files.unknown(path, label)
    if depth >= ARCHIVE_DEPTH:
        raise ModelError(f"{label} is packed over {ARCHIVE_DEPTH} archives deep. Unpack it first.")
    found = locate(folder.path, label, member, depth + 1)
    return Found(found.format, found.path, (folder, *found.unpacked))


def _in_folder(folder: Path, label: str, member: str | None, depth: int) -> Found:
    def inner(path: Path, member: str | None = None, depth: int = depth) -> Found:
        relative = Path(os.path.relpath(path, folder)).as_posix()
        return locate(path, f"{printable(relative)} in {label}", member, depth)

    if member and _intended_path(folder / member):
        return inner(folder / member)
    models, others = _models(folder, label)
    if models:
        return inner(folder / member if member else _only_model(folder, models, label))
    if depth >= ARCHIVE_DEPTH:  # linked folders may lead round in a circle
        others = [path for path in others if path.is_file()]
    chosen = _next_to_try(folder, others, label)
    return inner(chosen, member, depth + 1 if chosen.is_dir() else depth)


def _check_parts(name: str, path: Path) -> None:
    """A clone without Git LFS has a model's small files, and pointers in place of the large ones."""
    format = registry.FORMATS[name]
    main = format.main_file(path)
    stem = parts.stem_of(format, main.name)
    files: list[Path] = []
    if main.is_dir():
        files = parts.files_in_folder(format, main)
    elif stem is not None:
        for shard_ending in filter(parts.is_pattern, format.endings):
            files += main.parent.glob(glob.escape(stem) + shard_ending)
    for file in filter(Path.is_file, files):
        unsupported_files.refuse_pointer(file, file.name)


def _intended_path(path: Path) -> Path | None:
    """A pasted path may bring quotes and spaces, and a checkpoint is named by the stem of its files."""
    for form in (path, Path(urls.as_pasted(str(path)) or path)):
        if os.path.isfile(form) or os.path.isdir(form):
            return form
    for format in registry.FORMATS.values():
        for ending in format.endings:
            part = Path(f"{path}{ending}")
            if os.path.isfile(part) and format_of(part) == format.name:
                return part
    return None


def _existing(path: Path, label: str) -> Path:
    meant = _intended_path(path)
    if meant is not None:
        return meant
    if os.path.exists(path):
        raise ModelError(f"{label} is no regular file. Pass its bytes, or an open file object.")
    if os.path.islink(path):
        raise ModelError(f"{label} is a link to {printable(os.readlink(path))}, which does not exist.")
    nearby = sorted(os.listdir(path.parent)) if os.path.isdir(path.parent) else []
    otherwise = "Check the path." if path.is_absolute() else f"Paths are taken from {Path.cwd()}."
    if hub_id := hub_id_of(label):
        otherwise += f" For a model on Hugging Face, write hf://{hub_id}."
    raise ModelError(f"{label} does not exist. {did_you_mean(path.name, nearby) or otherwise}")


def _beside_its_parts(path: Path) -> Path:
    """A model's other files lie beside a link in a download cache, but beside its target for a shortcut."""
    for format in registry.FORMATS.values():
        if path.name in format.folder_files and format_of(path.parent) == format.name:
            return path.parent
    is_shortcut = path.is_symlink() and path.is_file() and not _has_files_of_same_stem(path)
    if is_shortcut and _has_files_of_same_stem(path.resolve()):
        return path.resolve()
    return path


def _has_files_of_same_stem(file: Path) -> bool:
    stem = glob.escape(file.name.partition(".")[0])
    return any(other != file for other in file.parent.glob(f"{stem}.*"))


def _models(folder: Path, label: str) -> tuple[dict[Path, str], list[Path]]:
    """One path for each model, with its format, and the paths that are no model."""
    models: dict[Path, tuple[Path, str]] = {}
    others = []
    for path, name in _contents(folder, label):
        if name:
            models.setdefault(main_file(name, path), (path, name))
        else:
            others.append(path)
    return dict(models.values()), others


def _only_model(folder: Path, models: dict[Path, str], label: str) -> Path:
    """The one that is there or, in a serving folder of numbered versions, the newest."""
    if len(models) == 1:
        return next(iter(models))
    by_version = {path if path.name.isdecimal() else path.parent: path for path in models}
    are_numbered = all(version.name.isdecimal() and version.is_dir() for version in by_version)
    are_siblings = len({version.parent for version in by_version}) == 1
    if are_numbered and are_siblings and len(by_version) == len(models):
        return by_version[max(by_version, key=lambda version: int(version.name))]
    titles = {path: registry.TITLES[name] for path, name in models.items()}
    raise _several_models_error(folder, titles, "models", label)


def _several_models_error(folder: Path, kinds: dict[Path, str], noun: str, label: str) -> ModelError:
    members = {path.relative_to(folder).as_posix(): kind for path, kind in kinds.items()}
    return SeveralModelsError(f"{label} holds {len(members):,} {noun}", members)


def _next_to_try(folder: Path, entries: list[Path], label: str) -> Path:
    """The archive or the linked folder to open, or the file to explain, where no entry is a model."""
    archives = [path for path in entries if path.suffix.lower() in ARCHIVE_SUFFIXES]
    model_archives = [path for path in archives if path.name.lower().startswith("model")]  # as SageMaker's
    for candidates in (entries, archives, model_archives):
        if len(candidates) == 1:
            return candidates[0]
    for path in entries:
        if path.suffix.lower() in MODEL_SUFFIXES:
            return path
    if archives:
        raise _several_models_error(folder, dict.fromkeys(archives, "archive"), "archives", label)
    linked_folders = [path for path in entries if path.is_dir()]
    if len(linked_folders) == 1:
        return linked_folders[0]
    names = listed(printable(path.relative_to(folder).as_posix()) for path in entries)
    content = f"only {counted(len(entries), 'other file')}: {names}" if entries else "nor any other file"
    raise ModelError(f"{label} holds no model, {content}. {unsupported_files.WHAT_IS_READ}")


def _contents(root: Path, label: str) -> Iterator[tuple[Path, str | None]]:
    """Every file, every link to a folder and every folder that is a model, with its format if it has one."""
    resolved_root = root.resolve()
    paths = []
    for parent, folders, files in os.walk(root):
        here = Path(parent)
        searched = []
        for name in sorted(folders):
            folder = here / name
            if not _is_searched(folder, resolved_root):
                continue
            format = format_of(folder)
            if format or folder.is_symlink():
                yield folder, format
            else:
                searched.append(name)
        folders[:] = searched if len(here.relative_to(root).parts) < FOLDER_DEPTH else []
        paths += [here / name for name in sorted(files) if _is_searched(here / name, resolved_root)]
        if len(paths) > limits.MAX_FILES:
            raise ModelError(f"{label} holds over {limits.MAX_FILES:,} files. Give the model's own path.")
    for path in filter(Path.is_file, paths):
        yield path, format_of(path) if path.stat().st_size else None


def _is_searched(path: Path, root: Path) -> bool:
    if parts.is_litter(path.name) or parts.is_cache_store(path):
        return False
    if not os.access(path, os.R_OK):  # such as lost+found
        return path.suffix.lower() in MODEL_SUFFIXES
    if not path.is_symlink():
        return True
    target = Path(os.path.realpath(path))
    is_alias = target.is_relative_to(root)  # of something that the search meets anyway
    return not is_alias or parts.is_cache_store(target.parent)
