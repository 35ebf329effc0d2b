"""What a call of a TFLite file leaves changed for the next: resource variables, and a fused LSTM's memory."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator, Subgraph
from nbconvert_kit.formats.tflite.interface import unused_name


def may_keep_state(op: str) -> bool:
    """Whether this builtin writes to a resource variable or to a variable tensor."""
    return op in ("ASSIGN_VARIABLE", "SVDF") or op.endswith(("LSTM", "RNN"))


def callees(operator: Operator) -> list[int]:
    """Not that of CALL_ONCE, which only sets the initial state."""
    if operator.op == "CALL_ONCE":
        return []
    return [number for option, number in operator.options.items() if option.endswith("_subgraph_index")]


def reached(subgraphs: Sequence[Subgraph], numbers: Iterable[int]) -> list[int]:
    """These subgraphs, and their branches and loops at any depth. A caller comes before its callees."""
    found = [number for number in dict.fromkeys(numbers) if 0 <= number < len(subgraphs)]
    for number in found:
        for operator in subgraphs[number].operators:
            found += [new for new in callees(operator) if new not in found and 0 <= new < len(subgraphs)]
    return found


class Variables:
    """Those of the subgraph `main`. `signatures` are the subgraphs whose calls may change them.

    `ports` are the names of inputs and outputs, which state must not take once it is exposed.
    """

    def __init__(
        self, subgraphs: Sequence[Subgraph], main: int, signatures: Collection[int], ports: Collection[str]
    ) -> None:
        self._subgraphs = subgraphs
        self.main = main
        self.names: dict[FileTensor, str] = {}
        """The variable behind each handle, and behind each variable tensor."""
        self._name_variables(ports)
        changed = dict(self._writes(signatures))
        changed.update(self._writes([main]))
        used = dict.fromkeys(self.used_by([main]))
        self.state = {name: _state_spec(name, changed[name]) for name in used if name in changed}
        """Those that it uses and that some call changes. Quantized ones are real numbers."""
        self._first_values = self._read_first_values()

    def _name_variables(self, ports: Collection[str]) -> None:
        taken = set(ports)
        by_key: dict[object, str] = {}
        layer_names = _layer_names(self._subgraphs)

        def name_of(key: object, wanted: str) -> str:
            if key not in by_key:
                is_taken = wanted in ports or f"{wanted}_next" in ports
                by_key[key] = unused_name(f"{wanted}_state" if is_taken else wanted, taken)
            return by_key[key]

        for graph in self._subgraphs:
            for operator in graph.operators:
                for index, tensor in enumerate(_memories(operator)):
                    self.names[tensor] = name_of(tensor, f"{layer_names[operator]}_state_{index}")
                if operator.op == "VAR_HANDLE":
                    shared_name = operator.options.get("shared_name")
                    key = (operator.options.get("container"), shared_name)
                    self.names[operator.outputs[0]] = name_of(key, shared_name or "variable")
        for operator in self._operators(range(len(self._subgraphs))):
            self._name_arguments(operator)

    def _name_arguments(self, operator: Operator) -> None:
        """A branch or a loop may be handed a handle, which a loop also hands back."""
        called = callees(operator)
        if not called:
            return
        arguments = operator.inputs[1:] if operator.op == "IF" else operator.inputs
        receivers = [graph.inputs for number, graph in enumerate(self._subgraphs) if number in called]
        if operator.op == "WHILE":
            receivers.append(operator.outputs)
        for tensors in receivers:
            for argument, tensor in zip(arguments, tensors, strict=False):
                if argument in self.names and not argument.table.isVariable:
                    self.names[tensor] = self.names[argument]

    def _operators(self, numbers: Iterable[int]) -> Iterator[Operator]:
        for number in reached(self._subgraphs, numbers):
            yield from self._subgraphs[number].operators

    def _writes(self, numbers: Iterable[int]) -> Iterator[tuple[str, FileTensor]]:
        """Each variable that these subgraphs change, with a tensor of its type and shape."""
        for operator in self._operators(numbers):
            tensors = [tensor for tensor in operator.inputs if tensor]
            if operator.op == "ASSIGN_VARIABLE" and len(tensors) == 2:
                handle, value = tensors
                yield self.names.setdefault(handle, handle.name), value
            yield from ((self.names[tensor], tensor) for tensor in _memories(operator))

    def used_by(self, numbers: Iterable[int]) -> Iterator[str]:
        for operator in self._operators(numbers):
            yield from (self.names[tensor] for tensor in operator.inputs if tensor in self.names)

    def _read_first_values(self) -> dict[str, FileTensor]:
        """The constants that CALL_ONCE assigns, which may be stored in a narrower type."""
        starts = []
        for operator in self._operators(range(len(self._subgraphs))):
            if operator.op == "CALL_ONCE":
                starts.append(operator.options["init_subgraph_index"])
        widenings = (operator for operator in self._operators(starts) if operator.op == "DEQUANTIZE")
        widened = {operator.outputs[0]: operator.inputs[0] for operator in widenings}
        values = {name: widened.get(value) or value for name, value in self._writes(starts)}
        return {name: value for name, value in values.items() if value.content is not None}

    def constant(self, name: str) -> Array | None:
        """What CALL_ONCE puts into the variable, unless that is computed."""
        return self._first_values[name].value() if name in self._first_values else None

    def initial_state(self, name: str) -> Array:
        spec, value = self.state[name], self.constant(name)
        if value is None:
            value = np.zeros([size if isinstance(size, int) else 1 for size in spec.shape or ()])
        return value.astype(spec.dtype, copy=False)


def _memories(operator: Operator) -> list[FileTensor]:
    """The variable tensors in which it keeps state, as a fused LSTM does."""
    return [tensor for tensor in operator.inputs if tensor and tensor.table.isVariable]


def _layer_names(subgraphs: Sequence[Subgraph]) -> dict[Operator, str]:
    """Keras's names, lstm and lstm_1, for the operators with memory. The file's own are unhelpful."""
    counts, names = Counter[str](), {}
    for graph in subgraphs:
        for operator in filter(_memories, graph.operators):
            kind = operator.op.rpartition("_")[2].lower()
            names[operator] = f"{kind}_{counts[kind]}" if counts[kind] else kind
            counts[kind] += 1
    return names


def _state_spec(name: str, like: FileTensor) -> TensorSpec:
    """A variable tensor keeps the size that it is allocated with."""
    dtype = np.dtype(np.float32) if like.quantization else like.spec.dtype
    shape = like.stored_shape if like.table.isVariable else like.spec.shape
    return replace(like.spec, name=name, dtype=dtype, shape=shape)
