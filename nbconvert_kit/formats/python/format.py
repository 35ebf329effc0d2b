"""Python source, for the registry. It only loads: the model that it gives is PyTorch's or Keras's."""

from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.formats.format import Format

if TYPE_CHECKING:
    from nbconvert_kit.formats.python import load
else:
    [load] = lazy_modules(__package__, "load")


def _weights_beside(script: Path) -> list[str]:
    candidates = (script.with_suffix(suffix) for suffix in (".safetensors", ".npz"))
    return [path.name for path in candidates if path.is_file()]


FORMAT: Format[ModelFile] = Format(
    name="python",
    title="Python source",
    companions=_weights_beside,
    loader=load,
)
