"""A Keras model is a file, or code that we wrote. This hands each to what runs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.formats.keras import runtime
from nbconvert_kit.formats.keras.model import KerasFile

if TYPE_CHECKING:
    from nbconvert_kit.formats.keras.code_file import KerasCode

start = runtime.start


def runtime_for(file: KerasFile | KerasCode) -> Runtime:
    return runtime.runtime_for(file) if isinstance(file, KerasFile) else file.runtime
