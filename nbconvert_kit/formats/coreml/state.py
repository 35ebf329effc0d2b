"""Makes an ML Program's states ordinary tensors. A new state holds zeros."""

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.core.state import state_finding
from nbconvert_kit.formats.coreml import features, values
from nbconvert_kit.formats.coreml.from_graph.names import Identifiers
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.proto import Message, block_of, copied, function_of, interface_of, mil
from nbconvert_kit.hub.topology import refill

_ACCESSES = ("read_state", "write_state")


def obstacle(file: CoreMLPackage) -> str | None:
    """Why its state can't be exposed, as the end of a sentence."""
    function = function_of(file.proto)
    if function is None:
        return "it belongs to one model of a pipeline"
    for operation in block_of(function).operations:
        for block in operation.blocks:
            if any(inner.type in _ACCESSES for inner in values.all_operations(block)):
                return f"it is used inside {values.title_of(operation)}, a branch or a loop"
    return None


@cached
def exposed(file: CoreMLPackage) -> CoreMLPackage:
    """Each state is an input, and its last value the output `NAME_next`."""
    if not file.state:
        return file
    model, last_values = _without_states(file)
    interface, function = interface_of(model), _function(model)
    block = block_of(function)
    names = Identifiers()
    for operation in values.all_operations(block):
        for result in operation.outputs:
            names.claim(result.name)
    for spec in file.state:
        features.describe_array(interface.input.add(name=spec.name), spec)
        _declare(function.inputs.add(name=spec.name), spec)
        name = names.claim(f"{spec.name}_next")
        block.operations.append(_operation("identity", name, spec, x=last_values[spec.name]))
        features.describe_array(interface.output.add(name=name), spec)
        block.outputs.append(name)
    return CoreMLPackage(model, file.files)


@cached
def from_zeros(file: CoreMLPackage) -> CoreMLPackage:
    """Every call starts from a new state."""
    if not file.state:
        return file
    model, _ = _without_states(file)
    operations = block_of(_function(model)).operations
    fills = []
    for spec in file.state:
        shape, zero = _literal(np.array(spec.shape, np.int32)), _literal(np.zeros((), spec.dtype))
        fills.append(_operation("fill", spec.name, spec, shape=shape, value=zero))
    refill(operations, [*fills, *operations])
    return CoreMLPackage(model, file.files)


def _without_states(file: CoreMLPackage) -> tuple[Message, dict[str, Message]]:
    """A read gives what was last written, or else the tensor of the state's name, which is left to define.

    Also returns each state's last value, as an operand.
    """
    if reason := obstacle(file):
        raise ModelError(state_finding([spec.name for spec in file.state], (), reason).message)
    model = copied(file.proto)
    function = _function(model)
    latest = {spec.name: mil.Argument.Binding(name=spec.name) for spec in file.state}
    kept = []
    for operation in block_of(function).operations:
        if operation.type == "write_state":
            latest[_state_of(operation)] = copied(operation.inputs["data"].arguments[0])
            continue
        if operation.type == "read_state":
            operation.type = "identity"
            operation.inputs["x"].arguments.append(latest[_state_of(operation)])
            del operation.inputs["input"]
        kept.append(operation)
    refill(block_of(function).operations, kept)
    refill(function.inputs, [value for value in function.inputs if value.name not in latest])
    del interface_of(model).state[:]
    return model, latest


def _function(model: Message) -> Message:
    function = function_of(model)
    assert function is not None, "`obstacle` has ruled that out"
    return function


def _state_of(access: Message) -> str:
    return str(access.inputs["input"].arguments[0].name)


def _declare(declared: Message, like: TensorSpec) -> None:
    values.set_type(declared.type, np.dtype(like.dtype), like.shape or ())


def _literal(value: Array) -> Message:
    binding = mil.Argument.Binding()
    values.set_value(binding.value, value)
    return binding


def _operation(kind: str, name: str, like: TensorSpec, **operands: Message) -> Message:
    operation = mil.Operation(type=kind)
    values.set_value(operation.attributes["name"], np.array(name))
    for parameter, operand in operands.items():
        operation.inputs[parameter].arguments.append(operand)
    _declare(operation.outputs.add(name=name), like)
    return operation
