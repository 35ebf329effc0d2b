"""PyTorch, for the registry."""

from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.format import Format

if TYPE_CHECKING:
    from nbconvert_kit.formats.torch import dispatch, load, write
    from nbconvert_kit.formats.torch.code_file import TorchCode
    from nbconvert_kit.formats.torch.model import TorchModule
else:
    dispatch, load, write = lazy_modules(__package__, "dispatch", "load", "write")

FORMAT: "Format[TorchModule | TorchCode]" = Format(
    name="torch",
    title="PyTorch",
    loader=load,
    translator=dispatch,
    runtimes=dispatch,
    writer=write,
    is_trainable=True,
)
