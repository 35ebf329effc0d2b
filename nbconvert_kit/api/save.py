"""`Model.save`: the whole model or nothing, and never in place of anything but an earlier model."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.api import staging
from nbconvert_kit.api.model import Model
from nbconvert_kit.core.errors import MismatchError, ModelError
from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats import registry
from nbconvert_kit.sources import parts
from nbconvert_kit.sources.locate import format_of, main_file
from nbconvert_kit.sources.unsupported_files import ARCHIVE_SUFFIXES, MODEL_SUFFIXES

if TYPE_CHECKING:
    from nbconvert_kit.api import source_code
else:
    [source_code] = lazy_modules(__package__, "source_code")

_CODE_SUFFIX = ".py"
_NOT_CONFIRMED = ".* is not confirmed"


@public_call()
def save(
    model: Model, path: str | os.PathLike[str], check_place: Callable[[Path], None] = lambda place: None
) -> Path:
    """`check_place` may refuse any file that is about to be written."""
    sources = model.history[0].model.change.files
    given = check_destination(path, model.format, sources)
    is_code = given.suffix == _CODE_SUFFIX
    place = staging.resolved(given)

    def write(staged: Path) -> None:
        if is_code:
            source_code.save_code(model, staged)
        else:
            model.file.save(staged)
        if model.file.is_checked_on_saving:
            _check_as_served(model)
        for made in staged.parent.iterdir():
            replaced = place.with_name(made.name)
            check_is_no_source(replaced, sources)
            _check_nothing_is_lost(replaced, made)
            if is_code:
                source_code.check_nothing_was_changed(replaced, made)
            check_place(replaced)

    staging.write_whole(given, write)
    return given


@contextmanager
def noting_doubts() -> Iterator[list[str]]:
    """Collects, and doesn't show, the warnings of the check that `save` makes of Keras code."""
    doubts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NOT_CONFIRMED)
        yield doubts
    texts = [str(warning.message) for warning in caught]
    doubts += [text for text in texts if re.match(_NOT_CONFIRMED, text)]


def check_destination(path: str | os.PathLike[str], format: str, sources: Sequence[Path]) -> Path:
    """Refuse a path that no model of this format may be saved to. `sources` are the loaded files."""
    given = staging.destination(path, "model")
    _check_suffix(given, format)
    place = staging.resolved(given)
    check_is_no_source(place, sources)
    if given.suffix != _CODE_SUFFIX:
        _check_is_a_model(place, format)
    return given


def _check_suffix(path: Path, format: str) -> None:
    if format == "torch" and path.suffix != _CODE_SUFFIX:
        better = path.with_suffix(_CODE_SUFFIX).name
        raise ModelError(
            f"A PyTorch model is saved as code, with its weights beside it. Save it as {better!r}."
        )
    if path.suffix == _CODE_SUFFIX and format not in ("torch", "keras"):
        raise ModelError(
            f"{path.name} is a name for source code, but this model is {registry.TITLES[format]}. "
            "Call convert('torch') or convert('keras') first, or choose another name."
        )
    suffix = path.suffix.lower()
    own = registry.FORMATS[format].suffixes
    if suffix in own or suffix not in (*MODEL_SUFFIXES, *ARCHIVE_SUFFIXES):
        return
    this = f"this model is {registry.TITLES[format]}"
    other = registry.SUFFIXES.get(suffix)
    if other in registry.TARGETS:
        raise ModelError(
            f"{path.name} is a name for {registry.TITLES[other]}, but {this}. "
            f"Call convert({other!r}) first, or choose another name."
        )
    better = path.with_suffix(own[0] if own else "").name
    raise ModelError(f"{path.name} is a name for another kind of file, but {this}. Save it as {better!r}.")


def _check_as_served(model: Model) -> None:
    from nbconvert_kit.api.compare import compare

    comparison = compare(model, model)
    if comparison.verdict == "differs":
        raise MismatchError(
            f"Not saved: {registry.TITLES[model.format]}'s graph optimizer, which is on by default, changes "
            f"this model's results: {comparison.reason}\n"
            "Convert it to another format, or take `model.native` and run it with the optimizer off.",
            model,
            comparison,
        )


def check_is_no_source(place: Path, sources: Sequence[Path]) -> None:
    if os.path.exists(place) and any(_is_part_of(place, source) for source in sources if source.exists()):
        raise ModelError(
            f"{place} is where a model was loaded from, and is never replaced. Choose a new name."
        )


def _is_part_of(place: Path, source: Path) -> bool:
    place = place.resolve()
    if place.samefile(source) or source.is_relative_to(place) or place.is_relative_to(source):
        return True
    name = format_of(source) if place.is_relative_to(source.parent) else None
    if name is None:
        return False
    companions = registry.FORMATS[name].companions(source)
    if any(place == (source.parent / relative).resolve() for relative in companions):
        return True
    return format_of(place) == name and main_file(name, place) == main_file(name, source)


def _check_is_a_model(place: Path, format: str) -> None:
    """A file that is named as one of this format's is replaced whatever it holds, since it may be damaged."""
    if not os.path.exists(place):
        return
    if place.is_dir():
        entries = _files_below(place, limit=4)
        if entries and format_of(place) is None:
            raise _holds_more(place, entries)
        if not os.access(place, os.W_OK):
            raise ModelError(f"{place} is read-only. Choose a new name.")
    elif not place.is_file():
        raise ModelError(f"{place} is no regular file. Choose a new name.")
    elif place.suffix.lower() in registry.FORMATS[format].suffixes:
        return
    elif place.stat().st_size and format_of(place) is None:
        raise ModelError(f"{place} is no model, so it is left alone. Choose a new name.")


def _check_nothing_is_lost(place: Path, made: Path) -> None:
    """Every file of an earlier folder must be its framework's own, or have a successor in the new one."""
    if not place.exists():
        return
    if place.is_dir() != made.is_dir():
        existing, wanted = ("folder", "file") if place.is_dir() else ("file", "folder")
        raise ModelError(
            f"{place} is a {existing}, and this model is saved as a {wanted}. Choose a new name."
        )
    if not place.is_dir():
        return
    earlier = registry.FORMATS.get(format_of(place) or "")
    lost = [name for name in _files_below(place) if not (made / name).exists()]
    foreign = [name for name in lost if earlier is None or not parts.is_own_file(earlier, name)]
    if foreign:
        raise _holds_more(place, foreign)


def _files_below(folder: Path, limit: int | None = None) -> list[str]:
    """Links count as files. What macOS leaves in every folder doesn't."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    kept = (path for path in paths if path.name != ".DS_Store" and not path.name.startswith("._"))
    return sorted(path.relative_to(folder).as_posix() for path in islice(kept, limit))


def _holds_more(folder: Path, names: Sequence[str]) -> ModelError:
    return ModelError(
        f"{folder} is a folder that holds more than a model, such as {listed(names[:3])}, so it is left "
        "alone. Choose a new name."
    )
