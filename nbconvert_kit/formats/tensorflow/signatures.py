"""Chooses one of a SavedModel's signatures, and tells which of the others compute something else."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE, Signature
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.tensorflow.inlining import inline_calls
from nbconvert_kit.formats.tensorflow.parsing import graph_from
from nbconvert_kit.formats.tensorflow.repair.variables import written_inputs
from nbconvert_kit.hub.tensorflow.attributes import read_shape
from nbconvert_kit.hub.tensorflow.dtypes import DTYPES, plain
from nbconvert_kit.hub.tensorflow.graph import VARIABLES, Graph, Op, tensor_name
from nbconvert_kit.hub.tensorflow.proto import Message
from nbconvert_kit.hub.tensorflow.stored import Shard, Stored
from nbconvert_kit.hub.tensorflow.tracing import LiveObject, arguments_of

_LONGEST_NUMBER = 18
_NAMES_OFFERED = 20


def names_in(meta: Message) -> list[str]:
    """The signatures of a MetaGraphDef, without those that only its loader calls.

    Only the saved objects give them an order. Without those, it is by name.
    """
    names = sorted(name for name in meta.signature_def if not name.startswith("__saved_model"))
    in_order = []
    for node in meta.object_graph_def.nodes if len(names) > 1 else ():
        if node.user_object.identifier == "signature_map":
            in_order += [child.local_name for child in node.children if child.local_name in names]
    return list(dict.fromkeys(in_order + names))


def chosen_name(names: Sequence[str], wanted: str | None) -> str | None:
    """The one that the user wants, the default one, or the first. None if there is none to choose."""
    if wanted is None and DEFAULT_SIGNATURE not in names:
        return names[0] if names else None
    name = wanted or DEFAULT_SIGNATURE
    if name in names:
        return name
    problem = f"no signature {wanted!r}"
    if not names:
        raise ModelError(f"This model has {problem}. It has none at all, so leave signature= out.")
    offer = listed(map(repr, names), _NAMES_OFFERED)
    raise ModelError(f"This model has {problem}. Choose one with nk.load(..., signature=...): {offer}.")


def tensors_of(infos: Mapping[str, Message]) -> dict[str, str]:
    """The tensor behind each key of a signature's inputs or outputs. The file gives them no order."""
    composite = [key for key in infos if not infos[key].name]
    if composite:
        raise ModelError(
            f"{listed(composite)} is a sparse or ragged tensor. Export the model with dense ones."
        )
    return {key: tensor_name(infos[key].name) for key in sorted(infos, key=_natural_order)}


def _natural_order(name: str) -> tuple[str, int]:
    """Puts output_10 after output_9."""
    stem = name.rstrip("0123456789")
    number = name[len(stem) :][:_LONGEST_NUMBER]
    return stem, int(number or -1)


def other_signatures(meta: Message, shard: Shard, loaded: str) -> dict[str, Signature]:
    """Those of a MetaGraphDef that differ from the loaded one, and from each other."""
    definitions = {name: meta.signature_def[name] for name in names_in(meta)}
    interfaces = {
        name: Signature(_specs(definition.inputs), _specs(definition.outputs))
        for name, definition in definitions.items()
    }

    def computation(name: str, numbering: _Numbering) -> Hashable:
        inputs, outputs = definitions[name].inputs, definitions[name].outputs
        sources = {tensor_name(inputs[key].name): place for place, key in enumerate(sorted(inputs))}
        results = [tensor_name(outputs[key].name) for key in sorted(outputs)]
        return numbering.of(inline_calls(graph_from(meta.graph_def, shard, results)), sources, results)

    return _distinct(interfaces, loaded, computation)


def _specs(infos: Mapping[str, Message]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(key, plain(DTYPES.get(infos[key].dtype)), read_shape(infos[key].tensor_shape).sizes)
        for key in sorted(infos, key=_natural_order)
    )


def other_live_signatures(functions: Mapping[str, LiveObject], loaded: str) -> dict[str, Signature]:
    """The same for the ConcreteFunctions of a SavedModel that TensorFlow has opened."""
    interfaces = {}
    for name, function in functions.items():
        inputs = dict(zip(arguments_of(function), function.inputs, strict=False))
        interfaces[name] = Signature(_live_specs(inputs), _live_specs(function.structured_outputs))

    def computation(name: str, numbering: _Numbering) -> Hashable:
        function = functions[name]
        labels = [*range(len(arguments_of(function))), *map(id, function.captured_inputs)]
        sources = {tensor_name(x.name): label for x, label in zip(function.inputs, labels, strict=True)}
        results = [tensor_name(tensor.name) for tensor in function.outputs]
        return numbering.of(inline_calls(graph_from(function.graph.as_graph_def())), sources, results)

    return _distinct(interfaces, loaded, computation)


def _live_specs(tensors: Mapping[str, LiveObject]) -> tuple[TensorSpec, ...]:
    specs = []
    for key in sorted(tensors, key=_natural_order):
        tensor = tensors[key]
        shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
        specs.append(TensorSpec(key, plain(DTYPES.get(tensor.dtype.as_datatype_enum)), shape))
    return tuple(specs)


def _distinct(
    interfaces: Mapping[str, Signature], loaded: str, computation: Callable[[str, "_Numbering"], Hashable]
) -> dict[str, Signature]:
    """Only signatures of the same types and shapes can be aliases, so only their graphs are read."""
    types = {name: _types(interface) for name, interface in interfaces.items()}
    all_types = list(types.values())
    numbering = _Numbering()
    first_names: dict[Hashable, str] = {}
    for name in dict.fromkeys([loaded, *interfaces]):
        has_rival = all_types.count(types[name]) > 1
        computed = computation(name, numbering) if has_rival else None
        first_names.setdefault((types[name], computed), name)
    return {name: interfaces[name] for name in first_names.values() if name != loaded}


def _types(interface: Signature) -> Hashable:
    inputs = tuple(spec.type_text for spec in interface.inputs)
    outputs = tuple(spec.type_text for spec in interface.outputs)
    return inputs, outputs


class _Numbering:
    """Gives tensors one number if they are computed in the same way, whatever their names."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, graph: Graph, sources: Mapping[str, Hashable], results: Iterable[str]) -> Hashable:
        """The numbers of the results, and of the updates to variables.

        `sources` labels the placeholders that stand for the same thing.
        """
        numbers: dict[str, int] = {}
        # For each operator, the updates that have run once it has. A read depends on them, through no input.
        updates: dict[str, frozenset[int]] = {}

        def number(tensor: str) -> tuple[int, int]:
            name, index = graph.locate(graph.behind(tensor, {"Identity"}))
            return numbers.get(name, -1), index

        for op in graph.order:
            before = (*graph.parents(op), *op.controls)
            awaited = frozenset[int]().union(*(updates.get(name, ()) for name in before))
            if op.name in sources:
                description: Hashable = ("source", sources[op.name])
            elif op.kind in VARIABLES or op.kind == "Placeholder":
                description = (op.kind, op.name)
            else:
                description = (op.kind, _settings(op), tuple(map(number, op.inputs)), awaited)
            numbers[op.name] = self._numbers.setdefault(description, len(self._numbers))
            updates[op.name] = awaited | {numbers[op.name]} if written_inputs(graph, op) else awaited
        return tuple(map(number, results)), frozenset[int]().union(*updates.values())


def _settings(op: Op) -> Hashable:
    return tuple((key, _hashable(value)) for key, value in sorted(op.attrs.items()) if key[:1] != "_")


def _hashable(value: object) -> Hashable:
    if isinstance(value, Stored):
        return value.offset
    if isinstance(value, np.ndarray):
        stored = value[tuple(slice(None if stride else 1) for stride in value.strides)]  # a splat's one value
        content = tuple(np.ravel(stored)) if value.dtype == object else np.asarray(stored).tobytes()
        return value.shape, content
    return repr(value)
