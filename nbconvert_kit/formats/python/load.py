"""Opens a script by calling its `load()`, which needs trust."""

import re
import tokenize
from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.formats.keras.format import FORMAT as KERAS
from nbconvert_kit.formats.torch.format import FORMAT as PYTORCH

if TYPE_CHECKING:
    from nbconvert_kit.codegen import interface, running
else:
    interface, running = lazy_modules("nbconvert_kit.codegen", "interface", "running")

_SIGNS = (rb"^def load\(", rb"^(import|from) (torch|keras)\b")


def recognises(source: object) -> bool:
    if not isinstance(source, Path) or source.suffix != ".py" or not source.is_file():
        return False
    content = source.read_bytes()
    return all(re.search(sign, content, re.MULTILINE) for sign in _SIGNS)


def read(
    source: Path, *, inputs: object = None, outputs: object = None, free: object = None, trust: bool = False
) -> ModelFile:
    """Unless `inputs` and `outputs` are given, a module's are those that the script's docstring lists."""
    if not trust:
        raise UnavailableError(
            f"{source.name} is Python code, and opening it runs it. If you trust it, pass trust=True."
        )
    try:
        with tokenize.open(source) as file:
            script = running.as_module(file.read(), source.resolve())
        network = script.load()
    except Exception as error:
        raise ModelError(f"load() in {source.name} failed with {type(error).__name__}: {error}") from error

    assert KERAS.loader and PYTORCH.loader
    if KERAS.loader.recognises(network):
        return KERAS.loader.read(network, inputs=inputs)
    if not PYTORCH.loader.recognises(network):
        raise ModelError(
            f"load() in {source.name} gives a {type(network).__name__}, which is no PyTorch or Keras model."
        )
    docstring = script.__doc__ or ""
    inputs = interface.stated(docstring, "Inputs") if inputs is None else inputs
    outputs = outputs or [spec.name for spec in interface.stated(docstring, "Outputs")] or None
    return PYTORCH.loader.read(network, inputs=inputs, outputs=outputs, free=free)
