"""Patterns of several TensorFlow operators that are one in ONNX."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from nbconvert_kit.formats.tensorflow.analysis.facts import UNKNOWN, Fact
from nbconvert_kit.formats.tensorflow.analysis.geometry import channel_axis
from nbconvert_kit.formats.tensorflow.graph import Graph, Op, constant, fresh
from nbconvert_kit.formats.tensorflow.repair.folding import LINEAR


def _sole_source(graph: Graph, op: Op, kept: Collection[str]) -> Op:
    """What makes the operator's first input, if nothing else needs that."""
    tensor = op.inputs[0]
    return (
        graph.source(tensor) if len(graph.readers[tensor]) == 1 and tensor not in kept else Op("", "Shared")
    )


def with_biases(graph: Graph, kept: Collection[str]) -> Graph:
    """Each layer with the BiasAdd after it as one more input."""
    ops = []
    for op in graph.of_kind({"BiasAdd"}):
        layer = _sole_source(graph, op, kept)
        same_axis = len({channel_axis(4, part.attrs.get("data_format", "NHWC")) for part in (layer, op)}) == 1
        is_unbiased = len(layer.inputs) == 2 + layer.kind.endswith("Input")
        if (
            layer.kind in LINEAR
            and same_axis
            and is_unbiased
            and op.attrs.get("T", np.dtype("f")).kind == "f"
        ):
            ops.append(replace(layer, name=op.name, inputs=(*layer.inputs, op.inputs[1])))
    return graph.changed(ops)


def with_dilations(graph: Graph, facts: Mapping[str, Fact], kept: Collection[str]) -> Graph:
    """SpaceToBatchND -> Conv2D -> BatchToSpaceND is how TensorFlow writes a dilated convolution."""
    return graph.changed(
        new for op in graph.of_kind({"BatchToSpaceND"}) for new in _dilated(graph, op, facts, kept)
    )


def _dilated(graph: Graph, op: Op, facts: Mapping[str, Fact], kept: Collection[str]) -> Iterator[Op]:
    layer = _sole_source(graph, op, kept)
    if layer.kind not in ("Conv2D", "DepthwiseConv2dNative") or layer.attrs["padding"] != "VALID":
        return
    spread = _sole_source(graph, layer, kept)
    if spread.kind != "SpaceToBatchND" or layer.attrs.get("data_format", "NHWC") != "NHWC":
        return
    given = [facts.get(tensor, UNKNOWN) for tensor in (*spread.inputs[1:], *op.inputs[1:])]
    if not all(fact.is_constant for fact in given) or {
        *layer.attrs["strides"],
        *layer.attrs.get("dilations", ()),
    } != {1}:
        return
    block, paddings, same_block, crops = (np.asarray(fact.value) for fact in given)
    if block.shape == (2,) and np.array_equal(block, same_block) and (paddings >= crops).all():
        pads = [0, 0, *(paddings - crops).ravel().tolist(), 0, 0]
        layer = layer.with_attrs(
            padding="EXPLICIT", explicit_paddings=pads, dilations=[1, *block.tolist(), 1], _output_shapes=None
        )
        yield replace(layer, name=op.name, inputs=(spread.inputs[0], layer.inputs[1]))


def with_usual_gelu(graph: Graph) -> Graph:
    """erfc(-x * c) as 1 + erf(x * c), the form of GELU that runtimes know and fuse."""
    ops = []
    for op in graph.of_kind({"Erfc"}):
        product = graph.source(op.inputs[0])
        if product.kind == "Mul" and (negation := graph.source(product.inputs[0])).kind == "Neg":
            scaled = replace(
                product,
                name=fresh(f"{op.name}/scaled", graph.ops),
                inputs=(*negation.inputs, product.inputs[1]),
            )
            erf = replace(op, name=fresh(f"{op.name}/erf", graph.ops), kind="Erf", inputs=(scaled.name,))
            one = constant(fresh(f"{op.name}/one", graph.ops), np.ones((), op.attrs["T"]))
            ops += [scaled, erf, one, replace(op, kind="AddV2", inputs=(erf.name, one.name))]
    return graph.changed(ops)
