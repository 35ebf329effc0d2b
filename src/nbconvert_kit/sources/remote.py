"""Downloads a model through fsspec."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import inside
from nbconvert_kit.sources.intake import Intake
from nbconvert_kit.sources.locate import format_of, is_litter

_CHECKPOINT_FILE = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub", "az": "adlfs", "abfs": "adlfs"}


def is_url(source: object) -> bool:
    return isinstance(source, str) and re.match(r"[A-Za-z][\w+.-]+://", source) is not None


def without_secrets(url: str) -> str:
    """A password or a signature must not end up in messages, histories and reports."""
    if not url.lower().startswith(("http", "ftp", "sftp", "ssh")):
        return url
    return re.sub(r"://[^/]*@", "://", url.partition("?")[0])


def download(url: str, options: Mapping[str, Any], intake: Intake) -> Path:
    import fsspec

    label, scheme = without_secrets(url), url.partition(":")[0]
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except ImportError:
        package = _PACKAGES.get(scheme, f"fsspec[{scheme}]")
        raise ModelError(f"Reading {scheme}:// needs a package: pip install {package}") from None
    except (ValueError, TypeError) as error:
        raise ModelError(f"Can't open {label}: {error}") from None
    try:
        return _Download(system, intake, on_web=scheme in ("http", "https")).model(path)
    except ModelError:
        raise
    except Exception as error:  # every file system has errors of its own, and their text holds the URL
        raise ModelError(f"Can't download {label}: {_cause(error)}") from None


class _Download:
    def __init__(self, system: Any, intake: Intake, on_web: bool) -> None:
        self._system, self._intake, self._on_web = system, intake, on_web

    def model(self, path: str) -> Path:
        # Any web page with links passes for a folder, so only a slash makes it one.
        if path.endswith("/") if self._on_web else self._system.isdir(path):
            return self._folder(path.rstrip("/"))
        parent, name = posixpath.split(path.partition("?")[0] if self._on_web else path)
        if name == "saved_model.pb":
            return self._folder(parent)
        if _CHECKPOINT_FILE.search(name) or (not self._on_web and not self._system.exists(path)):
            return self._checkpoint(parent, name)
        local = self._file(path, name or "model")
        if format_of(local) == "onnx":
            from nbconvert_kit.formats.onnx.read import data_files

            for relative in data_files(local):
                inside(local.parent, relative)
                self._file(f"{parent}/{relative}", relative)
        return local

    def _folder(self, path: str) -> Path:
        for file in self._system.find(f"{path}/"):
            relative = file.removeprefix(path).lstrip("/")
            if relative and not relative.endswith("/") and not any(map(is_litter, relative.split("/"))):
                self._file(file, relative)
        return self._intake.folder.path

    def _checkpoint(self, parent: str, name: str) -> Path:
        prefix = _CHECKPOINT_FILE.sub("", name)
        names = (posixpath.basename(file) for file in self._system.ls(f"{parent}/", detail=False))
        parts = [part for part in names if _CHECKPOINT_FILE.sub("", part) == prefix]
        if not parts:
            raise FileNotFoundError(name)
        return [self._file(f"{parent}/{part}", part) for part in sorted(parts)][-1]

    def _file(self, path: str, name: str) -> Path:
        streaming = {"block_size": 0} if self._on_web else {}
        with self._system.open(path, "rb", **streaming) as content:
            return self._intake.add(unquote(name) if self._on_web else name, content)


def _cause(error: BaseException) -> str:
    reason = error.__cause__ or error
    if (status := getattr(reason, "status", None)) in (401, 403) or isinstance(error, PermissionError):
        return "access was denied. Pass credentials in storage_options={...}."
    if status == 404 or (isinstance(reason, FileNotFoundError) and not status):
        return "it, or a file that belongs to it, was not found. Check the address."
    what = f"the server answered {status}" if status else getattr(reason, "strerror", None)
    return f"{what or type(reason).__name__}. Check the address and the connection, and try again."
