"""A Core ML model as an ONNX model with the same interface."""

from collections.abc import Iterator

from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.translation import Origin, Translation
from nbconvert_kit.formats.coreml.constants import Constants
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.proto import block_of, function_of, interface_of, stages_of
from nbconvert_kit.formats.coreml.to_onnx.reading import read
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized.storing import as_read
from nbconvert_kit.hub.quantized.weights import KnownWeight, WeightFinder


def to_onnx(file: CoreMLPackage, *, trainable: bool = False) -> Translation[OnnxFile]:
    """Nothing is ever folded, so `trainable` changes nothing. Float16 arithmetic becomes float32."""
    return _translation(file)


@cached
def _translation(file: CoreMLPackage) -> Translation[OnnxFile]:
    """Kept here too, since diagnosis and simulation can't ask the registry, which imports them."""
    reading = read(file.proto, file.files, file.inputs, frozenset(spec.name for spec in file.outputs))
    origins = {spec.name: Origin(spec.name) for spec in file.inputs + file.outputs}
    for name, value in reading.known.items():
        if isinstance(value, str):
            origins.setdefault(value, Origin(name))
    notes = []
    label = interface_of(file.proto).predictedFeatureName
    if label:
        notes.append(f"The probabilities are kept, in the order of the labels; {label!r} is left out.")
    result = Translation(reading.finish(file.outputs), origins, tuple(notes))
    return as_read(result, WeightFinder(_quantized_weights(file)))


def _quantized_weights(file: CoreMLPackage) -> Iterator[KnownWeight]:
    views = {name: blob.view() for name, blob in file.files.items()}
    for function in filter(None, map(function_of, stages_of(file.proto))):
        yield from Constants(block_of(function), views).quantized()
