"""Generated code as ONNX: the model that it was written from, with a free batch and without quantization."""

from dataclasses import replace

from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats.torch.code_file import TorchCode
from nbconvert_kit.hub.builder import OPSET
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.free_batch import with_free_batch
from nbconvert_kit.lowering.to_onnx.write import target_for, written


def to_onnx(file: TorchCode) -> Translation[OnnxFile]:
    graph = pipeline.lower(file.source, replace(target_for(OPSET), trainable=True))
    return Translation(written(with_free_batch(graph) or graph, file.inputs, file.outputs, OPSET).file)
