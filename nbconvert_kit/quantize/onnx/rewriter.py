"""Rewrites a float32 ONNX graph with each layer at the level that a plan gives it."""

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.hub.integer_kernels import as_unsigned, may_saturate
from nbconvert_kit.hub.proto import GraphProto, NodeProto
from nbconvert_kit.hub.topology import rename, subgraphs
from nbconvert_kit.hub.values import element_type
from nbconvert_kit.quantize.choices import Operand
from nbconvert_kit.quantize.onnx.emitter import Emitter, Job
from nbconvert_kit.quantize.onnx.facts import layer_name
from nbconvert_kit.quantize.onnx.padding import take_padding, zero_paddings
from nbconvert_kit.quantize.onnx.small_weights import SmallWeights, channel_axis
from nbconvert_kit.quantize.plans import Level, are_alike, is_moderate

WEIGHTED = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
MOVING = frozenset({"MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Split", "Slice"})
RESCALING = frozenset({"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"})
IN_FLOAT16 = (
    WEIGHTED
    | MOVING
    | RESCALING
    | frozenset(
        {
            *("Sub", "Div", "Neg", "Abs", "Pow", "Sqrt", "Erf", "Exp", "Tanh", "Min", "Max", "Sum", "Where"),
            *("Relu", "Clip", "PRelu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Softplus", "Softmax"),
            *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GlobalMaxPool", "Einsum"),
            *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "LSTM", "GRU", "RNN", "Identity", "Shape"),
            *("Gather", "Pad", "Expand", "Tile", "Resize", "DepthToSpace", "SpaceToDepth"),
        }
    )
)


class Rewriter:
    """Rewrites one graph in place. Every tensor keeps its name and type; what is left unused is pruned."""

    def __init__(self, graph: GraphProto, job: Job, outer: Emitter | None = None) -> None:
        self._graph = graph
        self._job = job
        self._emitter = Emitter(graph, job, outer)
        self._add = self._emitter.add
        self._small_weights = SmallWeights(self._emitter)
        self._ports = {} if outer else job.ports
        self._activation_type = np.dtype(np.int8 if job.for_tensorrt else np.uint8)
        """onnxruntime's fast kernels take unsigned activations."""
        self._inputs = {info.name for info in graph.input}
        self._float16_forms: dict[str, str] = {}
        self._rounded_with: dict[str, Quantization] = {}
        """The results that hold only whole steps of int8."""
        self._integer_forms: dict[str, str] = {}
        """What each of those is dequantized from."""
        self._awaiting_clamp: set[str] = set()
        """Results that are rounded after their activation, where their range is narrower."""

    def rewrite(self) -> None:
        integer_ports = {name: self._integer_input(name) for name in self._ports if name in self._inputs}
        for node in self._graph.node:
            for inner in subgraphs(node):
                Rewriter(inner, self._job, self._emitter).rewrite()
            self._emitter.take_chosen_values(node)
            self._rewrite_node(node, self._job.plan.get(layer_name(node), Level.FLOAT32))
        for name in self._ports:
            if name not in self._inputs:
                integer_ports[name] = self._integer_output(name)
        for info in (*self._graph.input, *self._graph.output):
            if info.name in integer_ports:
                info.type.tensor_type.elem_type = element_type(self._ports[info.name].dtype)
                info.name = integer_ports[info.name]
        self._emitter.finish()
        self._name_ports(integer_ports)

    def _rewrite_node(self, node: NodeProto, level: Level) -> None:
        if level is Level.INT8 and node.op_type == "Conv" and not node.domain:
            padding = zero_paddings(self._job.facts.file).get(node.input[0])
            if padding and padding.source in self._job.choices.ranges:
                take_padding(node, padding)
        is_unchanged = level is Level.FLOAT32 or node.domain or self._emitter.is_weight(node.output[0])
        if self._awaiting_clamp.intersection(node.input[:1]):
            self._with_rounded_outputs(node)
        elif is_unchanged:
            self._small_weights.write_deferred(node)
            self._emitter.nodes.append(node)
        elif level is Level.FLOAT16 and self._suits_float16(node):
            self._small_weights.write_deferred(node)
            self._in_float16(node)
        elif level is Level.INT8 and self._suits_int8(node):
            self._in_int8(node)
        elif not self._small_weights.defers(node, level):
            self._small_weights.write(node, level)

    def _activations(self, node: NodeProto) -> list[str]:
        floats = filter(self._emitter.is_float, node.input)
        return [name for name in floats if not self._emitter.is_weight(name)]

    # Integer inputs and outputs

    def _integer_input(self, name: str) -> str:
        port, integers = self._ports[name], self._job.names.fresh(name)
        self._add("DequantizeLinear", integers, *self._parameters(port.steps, port.dtype), outputs=[name])
        if port.dtype == self._activation_type:
            self._rounded_with[name] = port.steps
        return integers

    def _integer_output(self, name: str) -> str:
        port = self._ports[name]
        steps = port.steps if port.is_fixed else self._rounded_with.get(name, port.steps)
        if name in self._integer_forms and port.dtype == self._activation_type and not port.is_fixed:
            return self._integer_forms[name]
        return self._add("QuantizeLinear", name, *self._parameters(steps, port.dtype))

    def _name_ports(self, integer_ports: dict[str, str]) -> None:
        """The integers take over the names that users know."""
        real_names = {name: self._job.names.claim(f"{name}/float32") for name in integer_ports}
        self._job.held_tensors.update({real: name for name, real in real_names.items()})
        if integer_ports:
            rename(self._graph, real_names | {integers: name for name, integers in integer_ports.items()})

    # float16

    def _suits_float16(self, node: NodeProto) -> bool:
        is_typed = all(map(self._job.facts.is_typed, (*node.input, *node.output)))
        if node.op_type not in IN_FLOAT16 or not is_typed:
            return False
        weights = [self._emitter.weight(name) for name in node.input if self._emitter.is_weight(name)]
        # Floats that come from integers are sizes or positions, which float16 would round.
        reads_signal = any(
            name in self._float16_forms or name in self._inputs for name in self._activations(node)
        )
        has_weights = any(weight.is_large for weight in weights)
        return (reads_signal or has_weights) and all(weight.is_moderate for weight in weights)

    def _in_float16(self, node: NodeProto) -> None:
        operands = node.input[:1] if node.op_type == "Resize" else node.input  # its scales stay float32
        for position, name in enumerate(operands):
            if self._emitter.is_float(name):
                node.input[position] = self._float16(name)
        self._emitter.nodes.append(node)
        for position, name in enumerate(node.output):
            if self._job.facts.is_float(name):
                half = self._job.names.claim(f"{name}/float16")
                node.output[position] = half
                self._float16_forms[name] = half
                self._job.held_tensors[half] = name
                self._add("Cast", half, outputs=[name], to=np.float32)

    def _float16(self, name: str) -> str:
        if name in self._float16_forms:
            return self._float16_forms[name]
        if self._emitter.is_weight(name):
            return self._emitter.stored_form(name, self._emitter.weight(name).float16)
        return self._emitter.once((name, "float16"), lambda: self._add("Cast", name, to=np.float16))

    # int8

    def _suits_int8(self, node: NodeProto) -> bool:
        emitter, ranges = self._emitter, self._job.choices.ranges
        activations = self._activations(node)
        are_measured = all(
            name in ranges and is_moderate(ranges[name]) for name in (*activations, *node.output)
        )
        if not activations or not are_measured:
            return False
        if node.op_type in WEIGHTED:
            source, kernel = node.input[:2]
            return activations == [source] and emitter.is_weight(kernel) and emitter.weight(kernel).suits_int8
        # A layer without weights is only worth it between int8 neighbours.
        are_inputs_rounded = all(name in self._rounded_with for name in node.input if emitter.is_float(name))
        if self._job.for_tensorrt or not are_inputs_rounded:
            return False
        if node.op_type == "Concat":
            return are_alike([ranges[name] for name in activations])
        return node.op_type in MOVING | RESCALING and len(set(activations)) == len(activations)

    def _in_int8(self, node: NodeProto) -> None:
        """Pairs of QuantizeLinear and DequantizeLinear round the node, which the runtime fuses with it."""
        input_steps = self._steps(node.input[0])
        activations = self._activations(node)
        if node.op_type in WEIGHTED:
            self._quantize_weights(node, input_steps)
        node.input[:] = [self._rounded(name) if name in activations else name for name in node.input]
        if self._job.for_tensorrt:
            self._emitter.nodes.append(node)
        elif node.op_type in MOVING:
            self._with_rounded_outputs(node, input_steps)
        elif self._job.facts.is_only_clamped(node.output[0]):
            self._emitter.nodes.append(node)
            self._awaiting_clamp.add(node.output[0])
        else:
            self._with_rounded_outputs(node)

    def _with_rounded_outputs(self, node: NodeProto, steps: Quantization | None = None) -> None:
        self._emitter.nodes.append(node)
        for position, name in enumerate(node.output):
            self._rounded_with[name] = steps or self._steps(name)
            node.output[position] = self._job.names.claim(f"{name}/unrounded")
            self._round(node.output[position], self._rounded_with[name], outputs=[name])

    def _quantize_weights(self, node: NodeProto, input_steps: Quantization) -> None:
        name, operand, axis = node.input[1], Operand(layer_name(node), 1), channel_axis(node, 1)
        assert axis is not None
        kernel = self._emitter.weight(name)
        bias = self._emitter.weight(node.input[2]).values if any(node.input[2:]) else None
        if self._job.for_tensorrt or (bias is not None and bias.shape != (kernel.values.shape[axis],)):
            bias = None  # it stays float
        if bias is None or operand in self._job.choices.rounded:
            steps, content = self._small_weights.rounded(name, operand, axis)
        else:
            steps, content = kernel.int8_beside(bias, input_steps, axis)
        if bias is not None:
            sums = input_steps.for_bias(steps)
            node.input[2] = self._add("DequantizeLinear", sums.quantize(bias, np.int32), sums.scale, axis=0)
        unsigned = not self._job.for_tensorrt and may_saturate(content, node)
        zero_points = steps.zero_point.astype(np.int8)
        node.input[1] = self._add(
            "DequantizeLinear",
            self._emitter.stored_form(name, content, as_unsigned if unsigned else None),
            steps.scale,
            as_unsigned(zero_points) if unsigned else zero_points,
            axis=steps.axis,
        )

    def _steps(self, name: str) -> Quantization:
        if name in self._rounded_with:
            return self._rounded_with[name]
        if name in self._ports:
            return self._ports[name].steps
        steps_for = Quantization.symmetric if self._job.for_tensorrt else Quantization.spanning
        return steps_for(self._job.choices.ranges[name])

    def _rounded(self, name: str) -> str:
        if name in self._rounded_with:
            return name
        return self._emitter.once((name, "rounded"), lambda: self._round(name, self._steps(name)))

    def _round(self, name: str, steps: Quantization, outputs: Sequence[str] = ()) -> str:
        parameters = self._parameters(steps, self._activation_type)
        integers = self._add("QuantizeLinear", name, *parameters)
        rounded = self._add("DequantizeLinear", integers, *parameters, outputs=outputs)
        self._integer_forms[rounded] = integers
        return rounded

    def _parameters(self, steps: Quantization, dtype: np.dtype) -> tuple[str, str]:
        """The scale and the zero point of QuantizeLinear and DequantizeLinear."""
        zero_point = steps.stored_as(dtype).zero_point.astype(dtype).reshape(())
        return self._emitter.constant(steps.scale.reshape(())), self._emitter.constant(zero_point)
