"""Rebuilds a model that breaks TensorRT's rules, from operators that keep them."""

from dataclasses import replace
from functools import partial

import numpy as np

from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats.tensorrt import rules
from nbconvert_kit.formats.tensorrt.releases import Release
from nbconvert_kit.hub.builder import Builder
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import NodeProto
from nbconvert_kit.hub.quantized.storing import BLOCKS_OPSET
from nbconvert_kit.hub.values import all_nodes
from nbconvert_kit.lowering.graph import FLOAT, INT, Dtype, Node
from nbconvert_kit.lowering.to_onnx import operators, write

OPSET = 17
"""The newest that every release reads."""


def rebuilt(source: OnnxFile, release: Release) -> Translation[OnnxFile]:
    has_blocks = any(map(_reads_blocks, all_nodes(source.proto.graph)))
    opset = BLOCKS_OPSET if has_blocks and not release.is_8 else OPSET
    general = write.target_for(opset)
    absent = () if "LayerNormalization" in release.operators else ("LayerNorm",)
    target = replace(
        general,
        title="TensorRT",
        operators=set(general.operators).difference(absent),
        objection=partial(_objection, release),
        max_rank=rules.MAX_RANK,
        integer_types={np.dtype("int32")} if release.is_8 else {np.dtype("int32"), INT},
        float64_operators=(),
    )
    return write.rebuilt(source, target, opset, _cast)


def _reads_blocks(node: NodeProto) -> bool:
    return any(attribute.name == "block_size" and attribute.i for attribute in node.attribute)


def _objection(release: Release, node: Node) -> str | None:
    if node.op in ("MaxPool", "AveragePool") and node.output.rank not in (4, 5):
        return "is not two- or three-dimensional"
    if node.op == "Rounded" and node["low"] != -128:
        return "has a zero point"
    # The writer has its own way with MatMul.
    takes_floats_only = node.op in rules.floats_only(release) and node.op != "MatMul"
    if takes_floats_only and node.inputs[0].dtype.kind != "f":
        return "is on integers"
    return operators.objection(node)


def _cast(builder: Builder, x: str, old: Dtype, new: Dtype) -> str:
    """int8 can only be quantized to or from, and uint8 only cast to or from a float."""
    if old == np.int8:
        x = builder.add("DequantizeLinear", x, 1.0, np.int8(0))
        old = FLOAT
    if old != FLOAT and (old == np.uint8 or new in (np.int8, np.uint8)):
        x = builder.cast(x, FLOAT)
        old = FLOAT
    if new == np.int8:
        return builder.add("QuantizeLinear", x, 1.0, np.int8(0))
    return x if old == new else builder.cast(x, new)
