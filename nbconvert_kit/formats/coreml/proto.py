"""Core ML's protobuf classes, without the seconds that `import coremltools` takes.

They are the very classes that coremltools exports, because protobuf makes one class for each message.
They are plain Python, so they work where coremltools has no compiled parts, as on Windows.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.text import listed

Message = Any
"""An instance of any of these classes, which have no type stubs."""

NETWORKS = ("neuralNetwork", "neuralNetworkClassifier", "neuralNetworkRegressor")


def coremltools_folder() -> Path:
    installed = find_spec("coremltools")
    if installed is None or installed.origin is None:
        raise UnavailableError(
            "Core ML models need the package coremltools, which is not installed. "
            "Run `pip install coremltools`. It reads and writes models on any system."
        )
    return Path(installed.origin).parent


def _generated(name: str) -> ModuleType:
    # The generated files import each other relatively, so their folder can be a package under any name.
    alias = f"{__name__}_generated"
    if alias not in sys.modules:
        package = ModuleType(alias)
        package.__path__ = [str(coremltools_folder() / "proto")]
        sys.modules[alias] = package
    return import_module(f"{alias}.{name}_pb2")


Model = _generated("Model").Model
mil = _generated("MIL")
ArrayType = _generated("FeatureTypes").ArrayFeatureType
ImageType = _generated("FeatureTypes").ImageFeatureType


def copied(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def enum_name(message: Message, field: str) -> str:
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


def network_of(model: Message) -> Message | None:
    kind = model.WhichOneof("Type")
    return getattr(model, kind) if kind in NETWORKS else None


def stages_of(model: Message) -> list[Message]:
    """The models that a pipeline runs in turn, at any depth; or else the model itself."""
    kind = model.WhichOneof("Type")
    if kind == "pipeline":
        parts = model.pipeline.models
    elif kind in ("pipelineClassifier", "pipelineRegressor"):
        parts = getattr(model, kind).pipeline.models
    else:
        return [model]
    return [stage for part in parts for stage in stages_of(part)]


def default_function_name(model: Message) -> str:
    return str(model.description.defaultFunctionName or "main")


def function_of(model: Message) -> Message | None:
    """The function of an ML Program that runs by default."""
    return model.mlProgram.functions.get(default_function_name(model))


def keep_function(model: Message, name: str) -> None:
    """Delete all other functions."""
    described = model.description.functions
    names = [function.name for function in described] or [DEFAULT_SIGNATURE]
    if name not in names:
        raise ModelError(f"This model has no function {name!r}. Choose from {listed(map(repr, names))}.")
    for index in reversed(range(len(described))):
        if names[index] != name:
            del described[index]
            model.mlProgram.functions.pop(names[index], None)
    if described:
        model.description.defaultFunctionName = name


def block_of(function: Message) -> Message:
    return function.block_specializations[function.opset]


def interface_of(model: Message) -> Message:
    """What holds `.input`, `.output`, `.state` and a classifier's names for the default function."""
    for function in model.description.functions:
        if function.name == model.description.defaultFunctionName:
            return function
    return model.description
