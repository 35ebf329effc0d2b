"""Recurrent layers as loops over their cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas import arithmetic
from nbconvert_kit.lowering.graph import INT, Value, constant

Activation = Callable[[Value], Value]
USUAL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


def _project(x: Value, weight: Value) -> Value:
    return arithmetic.dense(x, weight) if weight.data is None else ops.dense(x, weight)


@dataclass(frozen=True)
class Cell:
    """One direction of ONNX's LSTM, GRU or RNN."""

    kind: str
    weight: Value
    recurrence: Value
    bias: Value
    activations: Sequence[Activation]
    reset_after: bool = False
    peepholes: Value | None = None
    coupled_gates: bool = False

    def run(self, x: Value, state: list[Value], lengths: Value | None, unrolled_steps: int) -> list[Value]:
        """All steps, then the last state. Past its length, a sequence gives zeros and keeps its state."""
        input_bias, recurrent_bias = ops.split(self.bias, 0, 2)
        projected = _project(x, self.weight) + input_bias  # for all steps at once

        def step(time: Value, before: list[Value], inner_steps: int) -> ops.StepResult:
            after = self._advance(ops.gather(projected, time, axis=0), recurrent_bias, *before)
            after = [ops.reshape(new, old.shape) for new, old in zip(after, before, strict=True)]
            if lengths is None:
                return constant(True), after, after[:1]
            is_running = ops.unsqueeze(time < ops.cast(lengths, INT), 1)
            kept = [ops.where(is_running, new, old) for new, old in zip(after, before, strict=True)]
            return constant(True), kept, [ops.where(is_running, after[0], 0)]

        last, (steps,) = ops.scan(step, state, x.shape[0], unrolled_steps=unrolled_steps)
        return [steps, *last]

    def _advance(self, x: Value, bias: Value, hidden: Value, memory: Value | None = None) -> list[Value]:
        """The next state. `x` is one step of the input, already multiplied by its weights."""
        if self.kind == "GRU":
            return [self._gru(x, bias, hidden)]
        total = x + (_project(hidden, self.recurrence) + bias)
        return [self.activations[0](total)] if memory is None else self._lstm(total, memory)

    def _lstm(self, total: Value, memory: Value) -> list[Value]:
        gate, candidate_activation, memory_activation = self.activations
        input_gate, output_gate, forget_gate, candidate = ops.split(total, 1, 4)
        peepholes = [] if self.peepholes is None else ops.split(self.peepholes, 0, 3)
        if peepholes:
            input_gate = input_gate + peepholes[0] * memory
            forget_gate = forget_gate + peepholes[2] * memory
        input_gate = gate(input_gate)
        forget_gate = 1 - input_gate if self.coupled_gates else gate(forget_gate)
        memory = forget_gate * memory + input_gate * candidate_activation(candidate)
        if peepholes:
            output_gate = output_gate + peepholes[1] * memory
        return [gate(output_gate) * memory_activation(memory), memory]

    def _gru(self, x: Value, bias: Value, hidden: Value) -> Value:
        gate, candidate_activation = self.activations
        gates_end = 2 * self.recurrence.shape[1]

        def project(value: Value, start: int, end: int | None) -> Value:
            weight, shift = (ops.slice_axis(part, 0, start, end) for part in (self.recurrence, bias))
            return _project(value, weight) + shift

        gates = gate(ops.slice_axis(x, 1, 0, gates_end) + project(hidden, 0, gates_end))
        update, reset = ops.split(gates, 1, 2)
        if self.reset_after:
            recalled = reset * project(hidden, gates_end, None)
        else:
            recalled = project(reset * hidden, gates_end, None)
        candidate = candidate_activation(ops.slice_axis(x, 1, gates_end) + recalled)
        return candidate + update * (hidden - candidate)


def recurrent(
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value,
    *state: Value,
    cell: str,
    reset_after: bool,
    unrolled_steps: int,
) -> list[Value]:
    activations = [ops.sigmoid if name == "Sigmoid" else ops.tanh for name in USUAL_ACTIVATIONS[cell]]
    layer = Cell(cell, weight, recurrence, bias, activations, reset_after)
    return layer.run(x, list(state), None, unrolled_steps)
