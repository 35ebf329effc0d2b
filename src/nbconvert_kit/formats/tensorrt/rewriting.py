"""Rewrites an ONNX graph around the rules that it breaks, where the same results can be had."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import counted
from nbconvert_kit.formats.onnx import opsets
from nbconvert_kit.formats.onnx.draft import Draft, become
from nbconvert_kit.formats.onnx.file import OnnxFile
from nbconvert_kit.formats.onnx.proto import GraphProto, NodeProto
from nbconvert_kit.formats.onnx.values import attribute_of, attributes_of
from nbconvert_kit.formats.tensorrt import rules
from nbconvert_kit.formats.tensorrt.rules import Facts

UPGRADE_OPSET = 13


def rewritten(file: OnnxFile) -> tuple[OnnxFile, list[str]]:
    """The model, and a note on each kind of change."""
    notes = []
    old = opsets.opset_of(file.proto)
    quantizes = any(node.op_type == "QuantizeLinear" for node in file.proto.graph.node)
    if old not in rules.OPSETS or (quantizes and old < UPGRADE_OPSET):
        new = min(max(old, UPGRADE_OPSET), rules.OPSETS[-1])
        file = OnnxFile(opsets.converted(file.proto, new), file.blobs)
        notes.append(f"Converted from opset {old} to {new}.")
    elif file.proto.functions:
        file = OnnxFile(opsets.inlined(file.proto), file.blobs)
    facts = Facts(_with_constants_folded(file))
    rewriter = _Rewriter(facts)
    for graph, node in rewriter.draft.nodes():
        if node.domain in opsets.STANDARD_DOMAINS and (rewrite := _REWRITES.get(node.op_type)):
            rewrite(rewriter, graph, node)
    if rewriter.asymmetric:
        notes.append(
            f"Wrote {counted(rewriter.asymmetric, 'quantization node')} as float arithmetic, since "
            "TensorRT has no zero points. For int8 speed, convert the float model with precision='int8'."
        )
    return rewriter.draft.finish(), notes


def _with_constants_folded(file: OnnxFile) -> OnnxFile:
    """Work out the constants that TensorRT would refuse to, or wants as initializers."""
    facts, wanted = Facts(file), list[str]()
    nodes = file.proto.graph.node
    for node in nodes:
        if (
            rules.is_absent(node)
            and node.domain in opsets.STANDARD_DOMAINS
            and "Sequence" not in node.op_type
        ):
            wanted += node.output
        wanted += (
            name for index in rules.CONSTANT_INPUTS.get(node.op_type, ()) for name in node.input[index:][:1]
        )
    computed = {name for node in nodes if node.op_type != "Constant" for name in node.output}
    names = [name for name in dict.fromkeys(wanted) if name and name in computed and name in facts.constants]
    if not names or any(finding.code == "unknown-operator" for finding in file.findings()):
        return file
    [values] = file.select(None, names).run([{}])
    draft = Draft(file)
    for node in draft.graph.node:
        node.output[:] = [draft.names.fresh(name) if name in values else name for name in node.output]
    for name, value in values.items():
        draft.constant(value, name)
    return draft.finish()


class _Rewriter:
    def __init__(self, facts: Facts) -> None:
        self._facts, self.draft = facts, Draft(facts.file)
        self._codes: dict[str, str] = {}
        """For each rewritten integer tensor, the float tensor that holds the same numbers."""
        self.asymmetric = 0

    def pool(self, graph: GraphProto, node: NodeProto) -> None:
        """TensorRT pools over two or three axes, so a single one gets a neighbour of size 1."""
        attributes, op = attributes_of(node), node.op_type
        if len(attributes.get("kernel_shape", ())) != 1 or any(node.output[1:]):
            return
        for name in {"kernel_shape", "strides", "dilations"} & attributes.keys():
            attributes[name] = [*attributes[name], 1]
        if "pads" in attributes:
            attributes["pads"] = [attributes["pads"][0], 0, attributes["pads"][1], 0]
        axes = np.array([3])
        operands = [self.draft.constant(axes)] if self.draft.opset >= 13 else []
        axes_attribute: dict[str, Any] = {} if operands else {"axes": axes}
        wide = self.draft.add(graph, "Unsqueeze", node.input[0], *operands, **axes_attribute)
        become(node, "Squeeze", self.draft.add(graph, op, wide, **attributes), *operands)
        node.attribute.extend(attribute_of(*item) for item in axes_attribute.items())

    def branches(self, graph: GraphProto, node: NodeProto) -> None:
        """The two branches' outputs must have different names."""
        first, second = (attribute.g for attribute in node.attribute)
        taken = {info.name for info in first.output}
        for info in second.output:
            if info.name in taken:
                info.name = self.draft.add(second, "Identity", info.name)

    def swish(self, graph: GraphProto, node: NodeProto) -> None:
        x, alpha = node.input[0], attributes_of(node).get("alpha", 1.0)
        scaled = self.draft.add(graph, "Mul", x, np.array(alpha, self._facts.spec(x).dtype or np.float32))
        become(node, "Mul", x, self.draft.add(graph, "Sigmoid", scaled))

    def quantize(self, graph: GraphProto, node: NodeProto) -> None:
        if (parts := self._asymmetric(node, node.output[0])) is None:
            return
        (scale, zero, dtype), add = parts, self.draft.add
        bounds = (np.array(bound, scale.dtype) for bound in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        steps = add(graph, "Round", add(graph, "Div", node.input[0], scale))
        codes = self._codes[node.output[0]] = add(graph, "Clip", add(graph, "Add", steps, zero), *bounds)
        if dtype == np.int8:  # which TensorRT can't Cast to
            become(node, "QuantizeLinear", codes, *self._unit(scale))
        else:
            become(node, "Cast", codes)
            node.attribute.append(attribute_of("to", dtype))

    def dequantize(self, graph: GraphProto, node: NodeProto) -> None:
        source = node.input[0]
        if (parts := self._asymmetric(node, source)) is None:
            return
        (scale, zero, dtype), add = parts, self.draft.add
        if (stored := self._facts.value(node, 0)) is not None:
            become(
                node, "Identity", self.draft.constant(np.asarray((stored.astype(scale.dtype) - zero) * scale))
            )
            return
        if source in self._codes:
            codes = self._codes[source]
        elif dtype == np.int8:
            codes = add(graph, "DequantizeLinear", source, *self._unit(scale))
        else:
            codes = add(graph, "Cast", source, to=scale.dtype)
        become(node, "Mul", add(graph, "Sub", codes, zero), self.draft.constant(scale))

    def _unit(self, scale: Array) -> tuple[str, str]:
        return self.draft.constant(np.ones((), scale.dtype)), self.draft.constant(np.zeros((), np.int8))

    def _asymmetric(self, node: NodeProto, integers: str) -> tuple[Array, Array, np.dtype] | None:
        """The scale and zero point ready to broadcast, and the integer type, unless TensorRT takes them."""
        scale, spec, attributes = self._facts.value(node, 1), self._facts.spec(integers), attributes_of(node)
        zero = self._facts.value(node, 2) if any(node.input[2:]) else np.zeros((), int)
        if scale is None or zero is None or spec.dtype is None or attributes.get("block_size"):
            return None
        if spec.dtype.kind not in "iu" or (spec.dtype == np.int8 and not zero.any()):
            return None
        shape: tuple[int, ...] = ()
        if scale.size > 1:
            if spec.shape is None:
                return None
            shape = (-1, *[1] * (len(spec.shape) - attributes.get("axis", 1) % len(spec.shape) - 1))
        self.asymmetric += 1
        return (
            scale.reshape(shape),
            zero.astype(scale.dtype).reshape(shape if zero.size > 1 else ()),
            spec.dtype,
        )


_REWRITES: dict[str, Callable[[_Rewriter, GraphProto, NodeProto], None]] = {
    "AveragePool": _Rewriter.pool,
    "DequantizeLinear": _Rewriter.dequantize,
    "If": _Rewriter.branches,
    "MaxPool": _Rewriter.pool,
    "QuantizeLinear": _Rewriter.quantize,
    "Swish": _Rewriter.swish,
}
