"""A TensorFlow model as ONNX."""

from dataclasses import replace

from nbconvert_kit.core.findings import BlockedError
from nbconvert_kit.core.state import frozen_state_note
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats.tensorflow.findings import blockers
from nbconvert_kit.formats.tensorflow.model import TensorFlowGraph
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.tensorflow.to_onnx.graph import translate


def to_onnx(file: TensorFlowGraph, *, trainable: bool) -> Translation[OnnxFile]:
    found = blockers(file)
    if found:
        raise BlockedError(found)
    # A flag that is still an input must stay one.
    graph = file.fed if file.optional_inputs else file.inference.graph
    translation = translate(graph, file.inputs, file.outputs, fold_batch_norm=not trainable)
    if not file.source.frozen_state:
        return translation
    return replace(translation, notes=(*translation.notes, frozen_state_note(file.source.frozen_state)))
