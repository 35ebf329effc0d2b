"""Makes one multifunction package of several ML Programs, with equal weights stored once."""

import functools
import re
from collections.abc import Mapping

import numpy as np

from nbconvert_kit.core.equal_weights import EqualWeights
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.formats.coreml import features, storage, values
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.proto import Message, Model, function_of, interface_of

MULTIFUNCTION_VERSION = 9
"""iOS 18 and macOS 15."""
_FUNCTION_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")


def combine(files: Mapping[str, CoreMLPackage]) -> CoreMLPackage:
    """Of each package, only its default function is taken."""
    versions = [file.proto.specificationVersion for file in files.values()]
    model = Model(specificationVersion=max(MULTIFUNCTION_VERSION, *versions))
    model.mlProgram.version = 1
    model.description.defaultFunctionName = next(iter(files))
    weights, offsets = storage.WeightFile(), EqualWeights[int]()
    for name, file in files.items():
        _check(name, file)
        function = model.mlProgram.functions[name]
        function.CopyFrom(function_of(file.proto))
        _move_weights(function, file, weights, offsets)
        _describe(model, name, file.proto)
    return CoreMLPackage(model, {storage.FILE_NAME: weights.blob})


def _check(name: str, file: CoreMLPackage) -> None:
    if function_of(file.proto) is None:
        raise ModelError(
            f"Only ML Programs can share a package, and {name!r} is an older kind of Core ML model. "
            'Make it one first, with model.convert("coreml").'
        )
    if not _FUNCTION_NAME.fullmatch(name):
        raise ModelError(
            f"A Core ML function can't be named {name!r}. Give the signatures names of letters, digits "
            "and underscores: nk.combine(new_name=model.signatures[...], ...)."
        )


def _describe(model: Message, name: str, source: Message) -> None:
    """Where two sources' metadata differ, the earlier one's stands. Ours is kept for each function."""
    interface = interface_of(source)
    model.description.functions.add(
        name=name,
        input=interface.input,
        output=interface.output,
        state=interface.state,
        predictedFeatureName=interface.predictedFeatureName,
        predictedProbabilitiesName=interface.predictedProbabilitiesName,
    )
    metadata, given = model.description.metadata, source.description.metadata
    for field in features.METADATA_FIELDS.values():
        setattr(metadata, field, getattr(metadata, field) or getattr(given, field))
    for key, text in given.userDefined.items():
        if not key.startswith(features.OWN_KEYS) and key not in metadata.userDefined:
            metadata.userDefined[key] = text
    for key in features.OWN_KEYS:
        source_key = features.function_key(source, key)
        if source_key in given.userDefined:
            metadata.userDefined[f"{key}.{name}"] = given.userDefined[source_key]


def _move_weights(
    function: Message, source: CoreMLPackage, weights: storage.WeightFile, offsets: EqualWeights[int]
) -> None:
    """Point the constants of `function`, a copy of the source's, to `weights`."""
    views = {name: blob.view() for name, blob in source.files.items()}
    for constant in values.stored_constants(function):
        place = constant.blobFileValue
        view = views[place.fileName]
        content = np.frombuffer(storage.locate(view, place.offset), np.uint8)
        store = functools.partial(weights.append_copy, view, place.offset)
        place.offset = offsets.place_of(content, constant.type.SerializeToString(), store)
        place.fileName = storage.FILE_NAME
