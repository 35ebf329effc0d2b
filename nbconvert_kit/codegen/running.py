"""Runs generated code as a module of its own."""

import linecache
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nbconvert_kit.core.errors import PACKAGE


def as_module(text: str, path: Path) -> ModuleType:
    """As if imported from `path`, but with no cached bytecode, and under a name of its own.

    It stays in `sys.modules`, where pickle and `torch.compile` look for its classes.
    """
    module = ModuleType(f"network_{uuid.uuid4().hex[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module


@dataclass(frozen=True)
class Script:
    """What a worker needs to run generated code."""

    text: str
    weights: Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def load(self) -> Any:
        """The framework's model, made while this package can't be imported. For workers only."""
        own = sys.modules[PACKAGE]
        sys.modules[PACKAGE] = None  # type: ignore[assignment]
        try:
            return as_module(self.text, self.weights.with_suffix(".py")).load()
        finally:
            sys.modules[PACKAGE] = own
