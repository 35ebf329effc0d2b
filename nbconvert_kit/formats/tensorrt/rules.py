"""What TensorRT's ONNX parser refuses in the use of an operator that it has.

The sources are onnx-tensorrt's table of operators, and trials with the parser of TensorRT for RTX.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.formats.tensorrt.releases import Release
from nbconvert_kit.hub import operators
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opsets import STANDARD_DOMAINS
from nbconvert_kit.hub.proto import NodeProto
from nbconvert_kit.hub.topology import reads, subgraphs
from nbconvert_kit.hub.values import AttributeValue, all_nodes, attributes_of

MAX_RANK = 8
MAX_TOP_K = 3839
MAX_WINDOW = 99_999
ABSENT_DTYPES = frozenset(("int16", "uint16", "uint32", "uint64", "complex64", "complex128", "object"))

Attributes = Mapping[str, AttributeValue]
Shape = tuple[Size, ...]

_REDUCTIONS = [op for op in operators.STANDARD if op.startswith("Reduce")]
# Inputs, by position, that must be weights; and those that may also be computed from weights and shapes.
_STORED_INPUTS = {**{op: {1: "axes"} for op in _REDUCTIONS}, "STFT": {1: "frame_step", 2: "window"}}
_FOLDED_INPUTS = {
    "Squeeze": {1: "axes"},
    "Unsqueeze": {1: "axes"},
    "CumSum": {1: "axis"},
    "OneHot": {1: "depth"},
}
_STORED_INPUTS_IN_8 = {
    **_STORED_INPUTS,
    "CumSum": {1: "axis"},
    "InstanceNormalization": {1: "scale", 2: "bias"},
    "Slice": {3: "axes"},
    "Squeeze": {1: "axes"},
    "Unsqueeze": {1: "axes"},
}
_RESIZE_MODES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_ALLOWED_VALUES: Mapping[str, Mapping[str, tuple[object, ...]]] = {
    "LSTM": {"input_forget": (0,), "layout": (0,)},
    "Resize": {
        "coordinate_transformation_mode": _RESIZE_MODES,
        "mode": ("nearest", "linear"),
        "keep_aspect_ratio_policy": ("stretch",),
        "antialias": (0,),
    },
    "ScatterND": {"reduction": ("none",)},
    "TopK": {"sorted": (1,)},
}
_ONE_OUTPUT = ("LayerNormalization", "MaxPool")
_RANKS = {"GridSample": (4,), "DeformConv": (3, 4)}
_FLOATS_ONLY = {"Einsum", "Gemm", "MatMul", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"}
_FLOATS_ONLY_IN_8 = {*_FLOATS_ONLY, "Clip", "CumSum", "Pow", "Relu"}
_FLOATS_ONLY_IN_8_5 = {*_FLOATS_ONLY_IN_8, "ArgMax", "ArgMin", "TopK"}


@dataclass(frozen=True)
class Subject:
    """A model and the release that it is held against, with what the rules need to know of it."""

    file: OnnxFile
    release: Release

    @cached_property
    def nodes(self) -> list[NodeProto]:
        return list(all_nodes(self.file.proto.graph))

    def spec(self, name: str) -> TensorSpec:
        return self.file.tensor_specs.get(name) or TensorSpec(name, None, None)

    @cached_property
    def weights(self) -> set[str]:
        return {*self.file.stored, *(node.output[0] for node in self.nodes if node.op_type == "Constant")}

    @cached_property
    def known_when_built(self) -> set[str]:
        """The tensors that are made from weights and shapes alone."""
        found = set(self.weights)
        for node in self.nodes:
            is_random = node.op_type.startswith(("Random", "Dropout"))
            if node.op_type in ("Shape", "Size") or (not is_random and found.issuperset(reads(node))):
                found.update(node.output)
        return found

    def lacks_operator(self, node: NodeProto) -> bool:
        is_standard = node.domain in STANDARD_DOMAINS and node.op_type in self.release.operators
        return not is_standard and not is_plugin(node)


def is_plugin(node: NodeProto) -> bool:
    return node.op_type.endswith("_TRT") or node.domain == "trt.plugins"


def restrictions(node: NodeProto, subject: Subject) -> Iterator[str]:
    """The restrictions that a supported operator breaks, each completing "TensorRT has no ..."."""
    attributes = attributes_of(node, repr)
    for rule in (_attribute_values, _computed_inputs, _operands, *_OWN_RULES.get(node.op_type, ())):
        yield from rule(node, attributes, subject)


def branch_shapes(node: NodeProto, subject: Subject) -> list[tuple[Shape, Shape]]:
    """The known shapes of both branches' outputs, unless the choice is made when the engine is built."""
    if node.input[0] in subject.known_when_built:
        return []
    then_branch, else_branch = subgraphs(node)
    pairs = []
    for outputs in zip(then_branch.output, else_branch.output, strict=False):
        first, second = (subject.spec(info.name).shape for info in outputs)
        if first is not None and second is not None:
            pairs.append((first, second))
    return pairs


def _input(node: NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""


def _attribute_values(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    for name, allowed in _ALLOWED_VALUES.get(node.op_type, {}).items():
        if name in attributes and attributes[name] not in allowed:
            yield f"{node.op_type} with {name}={attributes[name]!r}"


def _computed_inputs(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    stored = _STORED_INPUTS_IN_8 if subject.release.is_8 else _STORED_INPUTS
    if node.op_type in stored:
        roles, known = stored[node.op_type], subject.weights
    elif node.op_type in _FOLDED_INPUTS:
        roles, known = _FOLDED_INPUTS[node.op_type], subject.known_when_built
    else:
        return
    for position, role in roles.items():
        name = _input(node, position)
        if name and name not in known:
            yield f"{node.op_type} whose {role} is computed"


def _operands(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    op = node.op_type
    first = subject.spec(_input(node, 0))
    if op in _ONE_OUTPUT and any(node.output[1:]):
        yield f"{op} with more than its first output"
    if op in _RANKS and first.shape and len(first.shape) not in _RANKS[op]:
        yield f"{op} of rank {len(first.shape)}"
    if first.dtype is not None and first.dtype.kind in "iu" and op in floats_only(subject.release):
        yield f"{op} of integers"
    reads_int8 = any(subject.spec(name).dtype == "int8" for name in node.input)
    if reads_int8 and op not in ("QuantizeLinear", "DequantizeLinear") and not is_plugin(node):
        yield f"{op} of int8"
    if first.dtype == "bool" and op in _REDUCTIONS:
        yield f"{op} of bools"


def floats_only(release: Release) -> set[str]:
    """The operators that take no integers."""
    return {"8.5": _FLOATS_ONLY_IN_8_5, "8.6": _FLOATS_ONLY_IN_8}.get(release.version, _FLOATS_ONLY)


def _branches(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    if any(len(first) != len(second) for first, second in branch_shapes(node, subject)):
        yield "If whose branches give different ranks"
    first_names, second_names = ({info.name for info in graph.output} for graph in subgraphs(node))
    if first_names & second_names:
        yield "If whose branches give their outputs the same names"


def _dropout(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    if _may_be_nonzero(_input(node, 2), subject):
        yield "Dropout in training mode"


def _einsum(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    equation = attributes.get("equation", "").replace(" ", "")
    operands = equation.partition("->")[0].split(",")
    has_diagonal = any(len(set(letters)) < len(letters) for letters in operands)
    if subject.release.is_8 and ("." in equation or has_diagonal):
        yield "Einsum with an ellipsis or a diagonal"


def _pool(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    if any(step != 1 for step in attributes.get("dilations", ())):
        yield f"dilated {node.op_type}"
    if len(attributes.get("kernel_shape", ())) not in (2, 3):
        yield f"{node.op_type} over other than two or three axes"
    if math.prod(attributes.get("kernel_shape", ())) > MAX_WINDOW:
        yield f"{node.op_type} over more than {MAX_WINDOW:,} elements"


def _power_of_norm(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    if attributes.get("p", 2) not in (1, 2):
        yield f"{node.op_type} with p={attributes['p']}"


def _quantization(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    if _may_be_nonzero(_input(node, 2), subject):
        yield f"{node.op_type} with a zero point other than 0"
    dtype = subject.spec(node.input[0]).dtype
    if node.op_type == "DequantizeLinear" and dtype in ("uint8", "int32"):
        yield f"DequantizeLinear from {dtype}"


def _may_be_nonzero(name: str, subject: Subject) -> bool:
    value = subject.file.constant(name)
    return bool(name) and (value is None or bool(value.any()))


def _recurrence(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    activations = attributes.get("activations", [])
    half = len(activations) // 2
    if attributes.get("direction") == "bidirectional" and activations[:half] != activations[half:]:
        yield f"bidirectional {node.op_type} with other activations in each direction"


def _reverse_sequence(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    if subject.release.version == "8.5" and not subject.spec(node.input[0]).is_static:
        yield "ReverseSequence with free sizes"


def _scatter_elements(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    if subject.release.is_8 and attributes.get("reduction", "none") != "none":
        yield "ScatterElements with a reduction"


def _spectrum(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    shape = subject.spec(node.input[0]).shape or ()
    if len(shape) == 3 and shape[-1] == 2:
        yield "STFT of a complex signal"


def _top_k(node: NodeProto, attributes: Attributes, subject: Subject) -> Iterator[str]:
    stored = subject.file.constant(_input(node, 1))
    count = attributes.get("k") if stored is None else stored.max()
    if count is None and subject.release.version == "8.5":
        yield "TopK whose k is computed"
    if count is not None and count > MAX_TOP_K:
        yield f"TopK with k over {MAX_TOP_K:,}"


Rule = Callable[[NodeProto, Attributes, Subject], Iterator[str]]
_OWN_RULES: dict[str, tuple[Rule, ...]] = {
    "Dropout": (_dropout,),
    "Einsum": (_einsum,),
    "If": (_branches,),
    "LpPool": (_pool, _power_of_norm),
    "ReverseSequence": (_reverse_sequence,),
    "ScatterElements": (_scatter_elements,),
    "STFT": (_spectrum,),
    "TopK": (_top_k,),
    **dict.fromkeys(("AveragePool", "MaxPool"), (_pool,)),
    **dict.fromkeys(("GlobalLpPool", "LpNormalization"), (_power_of_norm,)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (_quantization,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (_recurrence,)),
}
