"""Opens an MXNet model from either of its two files."""

import os
import re
from os import PathLike
from pathlib import Path

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import first_bytes
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.mxnet import params

_SYMBOL = re.compile(rb'\s*\{.*("arg_nodes"\s*:|"nodes"\s*:.*"op"\s*:\s*"null")', re.DOTALL)


def recognises(source: object) -> bool:
    return isinstance(source, Path) and (_is_symbol(source) or _is_params(source))


def main_file(path: Path) -> Path:
    """The symbol, if there is just one that can be meant."""
    symbols = _partners(path) if _is_params(path) else []
    return symbols[0] if len(symbols) == 1 else path


def companions(path: Path) -> list[str]:
    partners = [partner.name for partner in _partners(path)]
    return partners or [f"{params.prefix_of(path)}-symbol.json"]


def read(source: Path, *, weights: str | PathLike[str] | None = None) -> ModelFile:
    """`weights` chooses the .params file, such as one epoch's of several."""
    from nbconvert_kit.formats.mxnet.model import MxnetFile  # every file is offered to this module

    symbol = main_file(source)
    if not _is_symbol(symbol):
        raise ModelError(
            f"{source.name} holds MXNet weights without their graph. Put its -symbol.json beside it, or use "
            f"nk.load('model-symbol.json', weights={source.name!r}). In Gluon, `net.export` writes both."
        )
    if weights is not None:
        chosen = Path(weights).expanduser()
    else:
        chosen = _weights_for(symbol) if source == symbol else source
    if not _is_params(chosen):
        raise ModelError(f"{chosen} is no MXNet .params file. Check the path, or download it again.")
    return MxnetFile(symbol.read_bytes(), Blob.copy_of(chosen))


def _weights_for(symbol: Path) -> Path:
    candidates = _partners(symbol)
    if len(candidates) == 1:
        return candidates[0]
    found, example = "none lies beside it", "model-0000.params"
    if candidates:
        found = f"several could be its own: {listed(path.name for path in candidates)}"
        example = candidates[-1].name
    raise ModelError(
        f"{symbol.name} is an MXNet graph that needs its .params file, and {found}. "
        f"Name the file, as in nk.load({symbol.name!r}, weights={example!r})."
    )


def _partners(path: Path) -> list[Path]:
    """The other kind's files with this one's prefix. Failing that, the one that is alone with it."""
    beside = sorted(path.parent.iterdir())
    symbols, weights = list(filter(_is_symbol, beside)), list(filter(_is_params, beside))
    others = weights if path in symbols else symbols
    namesakes = [other for other in others if params.prefix_of(other) == params.prefix_of(path)]
    return namesakes or (others if len(symbols) == len(weights) == 1 else [])


def _is_symbol(path: Path) -> bool:
    return bool(_SYMBOL.match(_head(path)))


def _is_params(path: Path) -> bool:
    return _head(path).startswith(params.HEADER)


def _head(path: Path) -> bytes:
    """An unreadable file beside the model is no part of it."""
    return first_bytes(path, 2048) if os.access(path, os.R_OK) else b""
