"""Turns the float32 file of a quantized source into one with the source's own scales and integers.

Before:  FAKE_QUANT -> CONV_2D(float weights) -> FAKE_QUANT
After:   CONV_2D(int8 weights), from int8 to int8

An operator with no kernel for its scales stays in float32 between its roundings, so results never change by
more than a rounding step.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.quantization import Quantization, Rounded, range_of
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.core.translation import Request
from nbconvert_kit.formats.tflite.draft import Draft, SubgraphDraft
from nbconvert_kit.formats.tflite.from_graph.rounding import BLOCK_MULTIPLE, steps_by_bounds
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.quantized import kernels
from nbconvert_kit.formats.tflite.quantized.kernels import activations, floats
from nbconvert_kit.formats.tflite.quantized.tensor_forms import TensorForms
from nbconvert_kit.formats.tflite.schema import SchemaObject
from nbconvert_kit.hub.quantized.weights import WeightFinder, has_four_bits
from nbconvert_kit.lowering.graph import Graph
from nbconvert_kit.lowering.quantized_weights import finder_for
from nbconvert_kit.quantize.ports import IntegerPort
from nbconvert_kit.quantize.weight import FEWEST_WEIGHTS, finest_scales

_MOVING = kernels.MOVING | kernels.RARELY_KEEPING_SCALE
_ORDER_KEEPING = _MOVING | kernels.JOINING | {"RELU", "RELU6", "RELU_N1_TO_1"}
"""Rounding their inputs gives the same as rounding their result."""


@dataclass
class _Job:
    """What the copies of a file's subgraphs share."""

    weights: WeightFinder
    steps_by_bounds: Mapping[tuple[float, float], Quantization]
    is_dynamic: bool
    """Whether the source's layers quantize their inputs as they run."""
    device: str | None
    stored: dict[FileTensor, Rounded | None] = field(default_factory=dict)
    in_float: list[str] = field(default_factory=list)
    """The operators between roundings that found no integer kernel."""
    expanded: list[str] = field(default_factory=list)
    """The layers whose weights have no integer form in TFLite."""

    @property
    def is_integer_only(self) -> bool:
        return self.device in kernels.INTEGER_ONLY_DEVICES

    def weight(self, tensor: FileTensor | None, axis: int = 0) -> Rounded | None:
        if tensor is None or tensor.content is None or tensor.spec.dtype != np.float32:
            return None
        if tensor not in self.stored:
            self.stored[tensor] = self.weights.find(tensor.stored(), axis)
        return self.stored[tensor]


def in_integers(
    marked: TfliteFile, graph: Graph, source: ModelFile, request: Request
) -> tuple[SchemaObject, list[Finding]]:
    """A new `fb.ModelT`, and what it can't hold. `marked` comes from `graph`, and that from `source`."""
    is_dynamic = any(node.op == "RoundedAsItRuns" for node in graph.walk())
    job = _Job(finder_for(graph), steps_by_bounds(graph), is_dynamic, request.device)
    draft, dtype = Draft(marked), _kernel_type(marked, job)
    for subgraph in draft.subgraphs:
        ports = _ports(source, marked) if subgraph.source is marked.main else {}
        _IntegerCopy(subgraph, job, TensorForms(subgraph, ports, dtype)).write()
    return draft.finish(), _warnings(job) + job.weights.warnings()


def _kernel_type(file: TfliteFile, job: _Job) -> np.dtype:
    """Only the older kernels, for uint8, take weights with a zero point, and only one scale for all."""
    layers = [operator for operator in file.operators if operator.op in kernels.WEIGHTED]
    found = (job.weight(layer.inputs[1], kernels.CHANNEL_AXES[layer.op, 1]) for layer in layers)
    steps = [weight.steps for weight in found if weight]
    have_one_scale = all(each.scale.size == 1 for each in steps)
    have_zero_points = any(each.zero_point.any() for each in steps)
    rounds_activations = bool(job.steps_by_bounds)
    return np.dtype(np.uint8 if have_one_scale and have_zero_points and rounds_activations else np.int8)


def _ports(source: ModelFile, marked: TfliteFile) -> dict[str, IntegerPort]:
    """Those that are integers in the source."""
    ports = {}
    tensors = marked.main.inputs + marked.main.outputs
    for spec, tensor in zip(source.inputs + source.outputs, tensors, strict=True):
        steps = source.quantization.get(spec.name)
        if steps:
            signed = replace(steps, zero_point=steps.zero_point - 128) if spec.dtype == np.uint8 else steps
            ports[tensor.name] = IntegerPort(np.dtype(spec.dtype), signed)
    return ports


def _warnings(job: _Job) -> list[Finding]:
    messages = []
    if job.in_float:
        messages.append(
            f"TFLite has no integer kernel for the scales of {counted(len(job.in_float), 'operator')} "
            f"({listed(job.in_float, 3)}). Each computes in float32, and rounds as the source does."
        )
    if job.expanded:
        messages.append(
            f"TFLite holds blocks of weights only in 4 bits and multiples of {BLOCK_MULTIPLE}, so those of "
            f"{counted(len(job.expanded), 'layer')} ({listed(job.expanded, 3)}) become float32. "
            'To make them small again, pass precision="int8-weights".'
        )
    return [Finding("quantization-lost", "warning", message) for message in messages]


class _IntegerCopy:
    def __init__(self, graph: SubgraphDraft, job: _Job, forms: TensorForms) -> None:
        self._graph = graph
        self._job = job
        self._forms = forms
        self._rounded_to = self._later_steps()

    def _marked_steps(self, operator: Operator) -> Quantization:
        """The steps that a FAKE_QUANT rounds to."""
        return self._job.steps_by_bounds[operator.options["min"], operator.options["max"]]

    def _later_steps(self) -> dict[FileTensor, Quantization]:
        """The tensors that all readers round to the same steps, at once or after merely moving them."""
        asked: dict[FileTensor | None, list[Quantization | None]] = defaultdict(list)
        for tensor in self._graph.source.outputs:
            asked[tensor].append(None)
        for operator in reversed(self._graph.source.operators):
            steps = None
            if operator.op == "FAKE_QUANT":
                steps = self._marked_steps(operator)
            elif operator.op in _ORDER_KEEPING and len(operator.outputs) == 1:
                steps = _common(asked[operator.outputs[0]])
            for tensor in floats(operator.inputs) if operator.op != "SHAPE" else ():
                asked[tensor].append(steps)
        common = {tensor: _common(each) for tensor, each in asked.items()}
        return {tensor: steps for tensor, steps in common.items() if tensor and steps}

    def write(self) -> None:
        for operator in self._graph.source.operators:
            if operator.op == "FAKE_QUANT":
                [source], steps = floats(operator.inputs), self._marked_steps(operator)
                self._forms.hold(operator.outputs[0], self._forms.integers(source, steps), steps)
            elif not self._write_integer(operator):
                self._write_float(operator)
        self._forms.finish()

    # Integer kernels

    def _steps(self, tensor: FileTensor) -> Quantization | None:
        """None unless the tensor lies on one set of steps."""
        weight = self._job.weight(tensor)
        if weight and weight.steps.scale.size == 1:
            return replace(weight.steps, block=0)
        if tensor.content is not None and self._job.is_integer_only:
            return Quantization.spanning(range_of(tensor.stored()))
        return self._forms.steps(tensor)

    def _write_integer(self, operator: Operator) -> bool:
        """Returns whether there was a kernel for it."""
        operands = floats(operator.inputs)
        if not operands or not operator.outputs:
            return False
        if operator.op in kernels.WEIGHTED:
            return self._write_weighted(operator)
        result_steps = self._rounded_to.get(operator.outputs[0])
        if operator.op in kernels.JOINING and result_steps:
            self._forms.write_integer(operator, dict.fromkeys(operands, result_steps), result_steps)
            return True
        steps = {tensor: each for tensor in operands if (each := self._steps(tensor))}
        if len(steps) < len(set(operands)):
            return False
        result_steps = self._kernel_steps(operator.op, [steps[tensor] for tensor in operands], result_steps)
        if not result_steps and operator.op not in ("SHAPE", "ARG_MAX", "ARG_MIN"):
            return False
        self._forms.write_integer(operator, steps, result_steps)
        return True

    def _kernel_steps(
        self, op: str, inputs: list[Quantization], wanted: Quantization | None
    ) -> Quantization | None:
        """Those in which the operator's kernel gives its result; None if none would do."""
        if op in _MOVING or op in kernels.JOINING:
            return _common(inputs)
        imposed = inputs[0] if op in kernels.KEEPING_SCALE else kernels.FIXED_STEPS.get(op)
        if imposed:
            return imposed if self._job.is_integer_only or (wanted and wanted.is_same(imposed)) else None
        if op in kernels.avoided_on(self._job.device):
            return None
        if wanted and op in kernels.RESCALING:
            return wanted if kernels.can_rescale(op, inputs, wanted) else None
        has_rare_kernel = op in kernels.RARELY_RESCALING and self._forms.dtype == np.int8
        return wanted if has_rare_kernel else None

    def _write_weighted(self, operator: Operator) -> bool:
        if not kernels.has_constant_weights(operator):
            return False
        [data], axis = activations(operator), kernels.CHANNEL_AXES[operator.op, 1]
        data_steps, result_steps = self._forms.steps(data), self._rounded_to.get(operator.outputs[0])
        kernel = self._job.weight(operator.inputs[1], axis)
        if not (data_steps and result_steps and kernel and _is_by_channel(kernel, axis)):
            return False
        if self._forms.dtype == np.int8 and kernel.steps.zero_point.any():
            return False
        for bias in kernels.biases(operator):
            if (kernel.steps.scale < finest_scales(bias.stored(), data_steps)).any():
                return False
        if data_steps.for_bias(kernel.steps).scale.max() > kernels.LARGEST_GAIN * result_steps.scale.item():
            return False
        self._forms.write_weighted(operator, kernel, data_steps, result_steps)
        return True

    # Float kernels

    def _write_float(self, operator: Operator) -> None:
        is_embedding = kernels.is_embedding(operator)
        position = 0 if is_embedding else 1
        weight = self._job.weight(operator.inputs[position]) if len(operator.inputs) > position else None
        if weight and is_embedding and _has_row_kernel(weight):
            self._forms.write_lookup(operator, weight)
        elif weight and self._quantizes_its_input(operator, weight):
            self._forms.write_dynamic(operator, weight)
        else:
            inputs = [self._in_float(operator, tensor) for tensor in operator.inputs]
            self._forms.write_unquantized(operator, inputs)
            if self._is_between_roundings(operator):
                self._job.in_float.append(operator.name)

    def _is_between_roundings(self, operator: Operator) -> bool:
        operands = activations(operator)
        is_rounded_before = bool(operands) and all(map(self._forms.steps, operands))
        return is_rounded_before and any(tensor in self._rounded_to for tensor in operator.outputs)

    def _quantizes_its_input(self, operator: Operator, weight: Rounded) -> bool:
        """TFLite's only kernel for weights in blocks does."""
        if not kernels.can_quantize_its_input(operator) or not _has_row_kernel(weight):
            return False
        return operator.op == "FULLY_CONNECTED" if weight.steps.block else self._job.is_dynamic

    def _in_float(self, operator: Operator, tensor: FileTensor | None) -> int:
        weight = self._job.weight(tensor)
        if tensor is None or weight is None or weight.integers.size < FEWEST_WEIGHTS:
            return self._forms.own(tensor)
        if weight.steps.block:
            self._job.expanded.append(operator.name)
            return self._forms.own(tensor)
        return self._forms.dequantized(tensor, self._forms.weight(tensor, weight))


def _common(steps: Sequence[Quantization | None]) -> Quantization | None:
    """None unless all are the same."""
    first = next(iter(steps), None)
    return first if first and all(each and each.is_same(first) for each in steps) else None


def _is_by_channel(weight: Rounded, axis: int) -> bool:
    """Whether it has one scale, or one for each index along `axis`."""
    steps = weight.steps
    return not steps.block and (steps.scale.size == 1 or steps.axis == axis)


def _has_row_kernel(weight: Rounded) -> bool:
    """Whether it is symmetric, with a scale for each row or each block in a row."""
    steps = weight.steps
    if steps.zero_point.any():
        return False
    if not steps.block:
        return _is_by_channel(weight, 0)
    are_blocks_whole = steps.block % BLOCK_MULTIPLE == 0 and weight.integers.shape[1] % steps.block == 0
    return steps.axis == 1 and are_blocks_whole and has_four_bits(weight)
