"""Recognises PyTorch's objects and files, without importing PyTorch."""

import sys
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.core.errors import ModelError, UnavailableError, as_model_errors
from nbconvert_kit.core.files import first_bytes
from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.formats.torch import repositories
from nbconvert_kit.formats.torch.call import Free, Lengths
from nbconvert_kit.formats.torch.nesting import Nested
from nbconvert_kit.formats.torch.requirements import require_packages

if TYPE_CHECKING:
    from nbconvert_kit.formats.torch import generating_export, opening, reading
else:
    generating_export, opening, reading = lazy_modules(__package__, "generating_export", "opening", "reading")

_PROGRAM_PARTS = {"archive_format", "serialized_exported_program.json"}
_SCRIPT_PART = "constants.pkl"


def recognises(source: object) -> bool:
    if isinstance(source, Path):
        return repositories.holds_model(source) or bool(_parts(source) & {*_PROGRAM_PARTS, _SCRIPT_PART})
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def read(
    source: object,
    *,
    inputs: Nested = None,
    outputs: object = None,
    free: Free | None = None,
    trust: bool = False,
    cache_length: int | None = None,
    prefill_length: int | None = None,
    encoder_length: int | None = None,
) -> ModelFile:
    lengths = None if cache_length is None else Lengths(cache_length, prefill_length, encoder_length)
    if lengths is None and (prefill_length, encoder_length) != (None, None):
        raise ModelError("`prefill_length` and `encoder_length` are for generating. Pass `cache_length` too.")
    if lengths and (outputs, free) != (None, None):
        raise ModelError("With `cache_length`, all sizes and outputs are fixed. Drop `free=` and `outputs=`.")
    is_folder = isinstance(source, Path) and source.is_dir()
    if isinstance(source, Path) and not is_folder and not trust:
        raise UnavailableError(
            f"{source.name} is a saved PyTorch program, and opening it can run code from it. "
            "If you trust it, pass trust=True."
        )
    extra = "transformers" if is_folder or lengths else "torch"
    require_packages("Loading this model", ("torch", "onnxscript", extra), extra)
    if not isinstance(source, Path):
        opened = opening.live(source)
    elif is_folder:
        opened = opening.folder(source, trust=trust)
    elif _SCRIPT_PART in _parts(source):
        opened = opening.script_file(source)
    else:
        opened = opening.program_file(source)
    with as_model_errors():  # nothing that fails from here on is a damaged file
        if lengths:
            return generating_export.exported(opened, inputs, lengths)
        return reading.exported(opened, inputs, outputs, free)


def _parts(path: Path) -> set[str]:
    """The files in a zip archive's one top folder, as PyTorch writes them."""
    if first_bytes(path, 2) != b"PK":
        return set()
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.split("/", 1)[-1] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return set()
