"""Copies a float32 TFLite subgraph with each layer at the level that a plan gives it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nbconvert_kit.core.quantization import Quantization, Range, Rounded
from nbconvert_kit.formats.tflite.draft import SubgraphDraft
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator
from nbconvert_kit.formats.tflite.quantized import kernels
from nbconvert_kit.formats.tflite.quantized.kernels import activations, floats
from nbconvert_kit.formats.tflite.quantized.tensor_forms import TensorForms
from nbconvert_kit.quantize.choices import Choices, Operand
from nbconvert_kit.quantize.plans import Level, Plan, are_alike, is_moderate
from nbconvert_kit.quantize.ports import IntegerPort
from nbconvert_kit.quantize.weight import Weight

FEWEST_STEPS_TO_ALIGN = 8
_KEEPING_SCALE = kernels.KEEPING_SCALE | kernels.RARELY_KEEPING_SCALE
_OTHER_INT8 = kernels.RESCALING | kernels.RARELY_RESCALING | kernels.JOINING | kernels.DECIDING


@dataclass(frozen=True)
class Job:
    """What the copies of a file's subgraphs share."""

    plan: Plan
    choices: Choices
    weights: Mapping[FileTensor, Weight]
    tune: bool
    device: str | None
    replaced_weights: dict[int, Weight] = field(default_factory=dict)
    """For each array among `choices.values`, by its identity."""

    @property
    def is_integer_only(self) -> bool:
        """Every operator that has an int8 kernel takes it, whatever that costs on a CPU."""
        return self.device in kernels.INTEGER_ONLY_DEVICES


class PlannedCopy:
    def __init__(self, graph: SubgraphDraft, job: Job, ports: Mapping[str, IntegerPort]) -> None:
        self._graph = graph
        self._source = graph.source
        self._job = job
        self._weights = dict(job.weights)
        self._operators = [self._with_chosen_values(operator) for operator in self._source.operators]
        self._imposed_ranges = self._ranges_of_readers()
        self._forms = TensorForms(graph, ports)

    def write(self) -> None:
        for operator in self._operators:
            self._write(operator, self._job.plan[operator.name])
        self._forms.finish()

    def _write(self, operator: Operator, level: Level) -> None:
        if operator.op == "SHAPE" and any(map(self._forms.steps, floats(operator.inputs))):
            self._write_int8(operator)
        elif level is not Level.INT8 or not self._suits_int8(operator):
            self._write_float(operator, level)
        elif operator.op in kernels.WEIGHTED:
            self._write_weighted_int8(operator)
        elif operator.op in kernels.FLOAT_IN_XNNPACK and self._job.tune and not self._job.is_integer_only:
            self._write_float_between_int8(operator)
        else:
            self._write_int8(operator)

    # What was chosen

    def _with_chosen_values(self, operator: Operator) -> Operator:
        inputs, choices = list(operator.inputs), self._job.choices
        for position, tensor in enumerate(inputs):
            operand = Operand(operator.name, position)
            # Only the integers of such a weight are written. Its new values would be a copy of the model.
            if operand in choices.rounded and self._weight(operator, position).is_large:
                continue
            values = choices.values.get(operand)
            if tensor and values is not None:
                chosen = replace(tensor, content=np.ascontiguousarray(values))
                self._weights[chosen] = self._job.replaced_weights.setdefault(id(values), Weight(values))
                inputs[position] = chosen
        return replace(operator, inputs=tuple(inputs))

    def _weight(self, operator: Operator, position: int) -> Weight:
        tensor = operator.inputs[position]
        assert tensor
        return self._weights[tensor]

    def _rounded(self, operator: Operator, position: int, level: Level) -> Rounded:
        """A learned matrix in four bits where the level and its shape allow, or else in eight."""
        weight = self._weight(operator, position)
        looks_up_int4 = kernels.is_embedding(operator) and self._job.device != "gpu"  # which crashes on it
        has_int4_kernel = operator.op == "FULLY_CONNECTED" or looks_up_int4
        in_int4 = level is Level.DYNAMIC_INT4 and has_int4_kernel and weight.suits_int4(1)
        axis = kernels.CHANNEL_AXES[operator.op, position]
        return self._job.choices.integers(Operand(operator.name, position), weight, axis, in_int4=in_int4)

    def _ranges_of_readers(self) -> dict[FileTensor, Range]:
        """The tensors that are best made with the range of the operator that reads them.

        The parts of a concatenation then need no rescaling, and a transposed convolution, whose ReLU is not
        fused, spends no steps on what that cuts off.
        """
        readers: Counter[FileTensor | None] = Counter(self._source.outputs)
        for operator in self._operators:
            readers.update(operator.inputs)
        upsampled = {operator.outputs[0] for operator in self._operators if operator.op == "TRANSPOSE_CONV"}
        imposed: dict[FileTensor, Range] = {}
        for operator in reversed(self._operators):
            if operator.op not in ("CONCATENATION", "RELU", "RELU6") or not self._is_measured(operator):
                continue
            parts = floats(operator.inputs)
            span = imposed.get(operator.outputs[0], self._range(operator.outputs[0]))
            if operator.op == "CONCATENATION":
                takes_range = are_alike([span, *map(self._range, parts)])
            else:
                takes_range = parts[0] in upsampled and readers[parts[0]] == 1
            if takes_range:
                imposed.update(dict.fromkeys(parts, span))
        return imposed

    def _range(self, tensor: FileTensor) -> Range:
        if tensor in self._weights:
            return self._weights[tensor].range
        return self._job.choices.ranges[tensor.name]

    def _steps(self, tensor: FileTensor) -> Quantization:
        made_with = self._forms.steps(tensor)
        return made_with or Quantization.spanning(self._imposed_ranges.get(tensor) or self._range(tensor))

    # What each operator can take

    def _is_measured(self, operator: Operator) -> bool:
        """Whether it has floats, all of known and moderate range. Those in branches and loops don't."""
        tensors = floats(operator.inputs + operator.outputs)
        ranges = self._job.choices.ranges
        if not any(tensor.name in ranges for tensor in tensors):
            return False
        are_known = all(tensor in self._weights or tensor.name in ranges for tensor in tensors)
        return are_known and all(is_moderate(self._range(tensor)) for tensor in tensors)

    def _suits_int8(self, operator: Operator) -> bool:
        if not self._is_measured(operator) or not floats(operator.inputs):
            return False
        if operator.op in kernels.WEIGHTED:
            return kernels.has_constant_weights(operator)
        if self._job.is_integer_only:
            return operator.op in (_KEEPING_SCALE | _OTHER_INT8) - kernels.avoided_on(self._job.device)
        return self._gains_by_int8(operator)

    def _gains_by_int8(self, operator: Operator) -> bool:
        """On a CPU, for a layer without weights."""
        if operator.op == "CONCATENATION" and not are_alike([*map(self._range, floats(operator.inputs))]):
            return False
        if operator.op == "SOFTMAX" and operator.outputs[0] not in self._source.outputs:
            return False  # steps of 1/256 erase attention over many tokens
        if operator.op == "MUL" and operator.inputs[0] is operator.inputs[1]:
            return False  # a square has too wide a range
        # Only a layer with weights gains enough to pay for quantizing an inner tensor.
        operands = activations(operator)
        are_int8 = all(self._forms.steps(tensor) or tensor in self._source.inputs for tensor in operands)
        if not operands or not are_int8:
            return False
        if operator.op in kernels.KEEPING_SCALE or operator.op in kernels.FIXED_STEPS:
            return True
        if operator.op not in kernels.RESCALING:
            return False
        input_steps = [self._steps(tensor) for tensor in floats(operator.inputs)]
        return kernels.can_rescale(operator.op, input_steps, self._steps(operator.outputs[0]))

    def _gains_by_quantizing_its_input(self, operator: Operator) -> bool:
        if operator.op == "CONV_2D" and self._job.tune:
            data = operator.inputs[0]
            if data and data.stored_shape[-1] < kernels.FEWEST_INT8_CHANNELS:
                return False
        return kernels.can_quantize_its_input(operator)

    def _has_integer_weight(self, operator: Operator, position: int, level: Level) -> bool:
        axis = kernels.CHANNEL_AXES.get((operator.op, position))
        is_weight = operator.inputs[position] in self._weights
        return is_weight and self._weight(operator, position).stored_bytes(level, axis) <= 1

    def _is_half_table(self, operator: Operator, level: Level) -> bool:
        return kernels.is_embedding(operator) and self._weight(operator, 0).stored_bytes(level, None) == 2

    # Operators

    def _write_float(self, operator: Operator, level: Level) -> None:
        is_dynamic = level.quantizes_inputs and self._gains_by_quantizing_its_input(operator)
        if is_dynamic and self._has_integer_weight(operator, 1, level):
            self._forms.write_dynamic(operator, self._rounded(operator, 1, level))
        elif kernels.is_embedding(operator) and self._has_integer_weight(operator, 0, level):
            self._forms.write_lookup(operator, self._rounded(operator, 0, level))
        elif self._job.device == "gpu" and self._is_half_table(operator, level):
            self._write_half_lookup(operator)
        else:
            inputs = [self._in_float(operator, position, level) for position in range(len(operator.inputs))]
            self._forms.write_unquantized(operator, inputs)

    def _write_half_lookup(self, operator: Operator) -> None:
        """A GPU looks up only in a table that is stored, and not in the result of a DEQUANTIZE."""
        table, ids = operator.inputs
        [result] = operator.outputs
        assert table
        halves = self._forms.constant(table, None, self._weights[table].float16)
        rows = self._graph.retyped(result, f"{result.name}/float16", np.float16)
        self._graph.repeat(operator, [halves, self._forms.own(ids)], [rows])
        self._graph.add("CAST", [rows], self._forms.own(result))

    def _write_int8(self, operator: Operator) -> None:
        result_steps = self._result_steps(operator) if floats(operator.outputs) else None
        joint_steps = result_steps if operator.op in kernels.JOINING else None
        steps = {tensor: joint_steps or self._steps(tensor) for tensor in floats(operator.inputs)}
        self._forms.write_integer(operator, steps, result_steps)

    def _result_steps(self, operator: Operator) -> Quantization:
        input_steps = [self._steps(tensor) for tensor in floats(operator.inputs)]
        if operator.op in _KEEPING_SCALE:
            return input_steps[0]
        steps = kernels.FIXED_STEPS.get(operator.op) or self._steps(operator.outputs[0])
        return _for_unbiased_mean(input_steps[0], steps) if operator.op == "MEAN" else steps

    def _write_float_between_int8(self, operator: Operator) -> None:
        """The result is quantized again, so that what follows stays in int8."""
        [result] = operator.outputs
        unrounded = self._graph.retyped(result, f"{result.name}/unrounded", np.float32)
        self._graph.repeat(operator, [*map(self._forms.own, operator.inputs)], [unrounded])
        self._graph.add("QUANTIZE", [unrounded], self._forms.integer_result(result, self._steps(result)))

    def _write_weighted_int8(self, operator: Operator) -> None:
        [data], biases = activations(operator), kernels.biases(operator)
        data_steps, axis = self._steps(data), kernels.CHANNEL_AXES[operator.op, 1]
        if biases and Operand(operator.name, 1) not in self._job.choices.rounded:
            kernel = self._weight(operator, 1).int8_beside(biases[0].stored(), data_steps, axis)
        else:
            kernel = self._rounded(operator, 1, Level.INT8)
        result_steps = self._steps(operator.outputs[0])
        finest_scale = data_steps.for_bias(kernel.steps).scale.max() / kernels.LARGEST_GAIN
        if result_steps.scale.item() < finest_scale:
            result_steps = Quantization.of(finest_scale, result_steps.zero_point.item())
        self._forms.write_weighted(operator, kernel, data_steps, result_steps)

    def _in_float(self, operator: Operator, position: int, level: Level) -> int:
        """For a float32 kernel. A weight is stored as small as the level allows."""
        tensor = operator.inputs[position]
        if tensor is None or tensor not in self._weights:
            return self._forms.own(tensor)
        if self._has_integer_weight(operator, position, level):
            rounded = self._rounded(operator, position, Level.STORED_INT8)
            return self._forms.dequantized(tensor, self._forms.weight(tensor, rounded))
        weight = self._weights[tensor]
        is_bias_of_integer_kernel = level.has_integer_weights and weight.values.ndim == 1
        if weight.stored_bytes(level, None) == 4 or is_bias_of_integer_kernel:
            return self._forms.own(tensor)
        return self._forms.dequantized(tensor, self._forms.constant(tensor, None, weight.float16))


def _for_unbiased_mean(input_steps: Quantization, steps: Quantization) -> Quantization:
    """Slightly coarser steps, a whole number of which make the input's zero point.

    Older runtimes cut off the fraction of that number, which shifts every mean the same way.
    """
    offset = abs(input_steps.zero_point.item()) * input_steps.scale.item()
    count = math.floor(offset / steps.scale.item())
    if count < FEWEST_STEPS_TO_ALIGN:
        return steps
    return Quantization.of(offset / (count + 0.01), steps.zero_point.item())
