"""A Keras model as ONNX, by way of its TensorFlow graph."""

from dataclasses import replace

from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats.keras.model import KerasFile
from nbconvert_kit.formats.keras.tracing import trace
from nbconvert_kit.formats.tensorflow import format as tensorflow
from nbconvert_kit.hub.model import OnnxFile


def to_onnx(file: KerasFile, *, trainable: bool) -> Translation[OnnxFile]:
    traced = trace(file, fused_layers=True)
    translation = tensorflow.to_onnx.to_onnx(traced.graph, trainable=trainable)
    # A tensor that several layers pass on is named after the first.
    keras_names = {tensor: layer for layer, tensor in reversed(traced.names.items())}
    keras_names |= {spec.name: spec.name for spec in file.inputs + file.outputs}
    origins = {
        name: replace(origin, tensor=keras_names[origin.tensor])
        for name, origin in translation.origins.items()
        if origin.tensor in keras_names
    }
    return replace(translation, origins=origins)
