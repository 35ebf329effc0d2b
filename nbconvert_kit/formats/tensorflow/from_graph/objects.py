"""Wraps serving functions as a TensorFlow 2 SavedModel, which describes a model twice.

Servers read the main graph, which calls the functions and restores their variables. Python reads the
tree of objects: a root with `variables`, `trainable_variables` and `signatures`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.tensorflow.checkpoint import OBJECTS_KEY, VARIABLE_VALUE
from nbconvert_kit.formats.tensorflow.saved_model_writer import Ends, ObjectGraph, write_saved_model
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.tensorflow.attributes import write_attribute, write_shape
from nbconvert_kit.hub.tensorflow.dtypes import CODES, RESOURCE, STRING
from nbconvert_kit.hub.tensorflow.graph import Callee, Function, Graph, Op, Shape, placeholder, variable
from nbconvert_kit.hub.tensorflow.proto import Message, TrackableObjectGraph
from nbconvert_kit.hub.tensorflow.stored import Weight

OLDEST_TENSORFLOW = "2.11"
"""Every operator and attribute that is written is at least this old."""
_PRODUCER = 1286
"""The GraphDef version of that release."""
# The numbers of the objects. The functions follow, and then the variables.
_ROOT, _ALL_VARIABLES, _TRAINABLE_VARIABLES, _SIGNATURES, _FIRST_FUNCTION = range(5)


class Variable(NamedTuple):
    name: str
    data: Weight
    trainable: bool


class Serving(NamedTuple):
    """`callee` takes the inputs and then the variables. Python needs inputs and outputs sorted by name."""

    callee: Callee
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    variables: Sequence[int]
    """Their places among the module's."""


class Module(NamedTuple):
    """`names` has handed out every name in use."""

    signatures: Mapping[str, Serving]
    functions: Mapping[str, Function]
    variables: Sequence[Variable]
    names: Names

    def variable_number(self, place: int) -> int:
        """Among the objects."""
        return _FIRST_FUNCTION + len(self.signatures) + place


def write_folder(module: Module, folder: Path) -> None:
    keys = {
        weight.name: f"variables/{index}/.ATTRIBUTES/{VARIABLE_VALUE}"
        for index, weight in enumerate(module.variables)
    }
    tree = np.array(_checkpoint_tree(module, keys).SerializeToString(), STRING)
    objects = ObjectGraph(keys, {OBJECTS_KEY: tree}, describe=partial(_describe, module))
    ops = [variable(weight.name, weight.data) for weight in module.variables]
    signatures = {}
    for name in module.signatures:
        calling, inputs, outputs = _call(module, name)
        ops += calling
        signatures[name] = inputs, outputs
    graph = Graph({op.name: op for op in ops}, module.functions, _PRODUCER)
    write_saved_model(folder, graph, signatures, objects)


def _call(module: Module, signature: str) -> tuple[list[Op], Ends, Ends]:
    """The main graph's call of a signature's function, with its inputs and outputs."""
    serving = module.signatures[signature]
    inputs = {
        spec.name: replace(spec, name=module.names.claim(f"{signature}_{spec.name}"))
        for spec in serving.inputs
    }
    placeholders = [placeholder(spec.name, spec.dtype, spec.shape) for spec in inputs.values()]
    handles = [module.variables[place].name for place in serving.variables]
    attrs = {
        "f": serving.callee,
        "Tin": [spec.dtype for spec in serving.inputs] + [RESOURCE] * len(handles),
        "Tout": [spec.dtype for spec in serving.outputs],
    }
    kind = "StatefulPartitionedCall"
    call = Op(module.names.claim(kind), kind, (*(op.name for op in placeholders), *handles), attrs)
    outputs = {
        spec.name: replace(spec, name=call.output(index)) for index, spec in enumerate(serving.outputs)
    }
    return [*placeholders, call], inputs, outputs


def _containers(module: Module) -> list[tuple[str, list[dict[str, object]]]]:
    """The objects before the functions: the kind of each, and the links to its children."""
    weights = {module.variable_number(place): weight for place, weight in enumerate(module.variables)}
    trainable = [number for number, weight in weights.items() if weight.trainable]
    root = {
        "variables": _ALL_VARIABLES,
        "trainable_variables": _TRAINABLE_VARIABLES,
        "signatures": _SIGNATURES,
    }
    functions = {name: number for number, name in enumerate(module.signatures, _FIRST_FUNCTION)}
    return [
        ("_generic_user_object", _links(root)),
        ("trackable_list_wrapper", _links({str(place): number for place, number in enumerate(weights)})),
        ("trackable_list_wrapper", _links({str(place): number for place, number in enumerate(trainable)})),
        ("signature_map", _links(functions)),
    ]


def _links(children: Mapping[str, int]) -> list[dict[str, object]]:
    return [{"local_name": name, "node_id": number} for name, number in children.items()]


def _checkpoint_tree(module: Module, keys: Mapping[str, str]) -> Message:
    """The checkpoint's own list of the objects, which says where each one's value is."""
    tree = TrackableObjectGraph()
    for _, links in _containers(module):
        tree.nodes.add(children=links)
    for _ in module.signatures:
        tree.nodes.add()
    for name, key in keys.items():
        tree.nodes.add(attributes=[{"name": VARIABLE_VALUE, "full_name": name, "checkpoint_key": key}])
    return tree


def _describe(module: Module, meta: Message) -> None:
    meta.meta_info_def.tensorflow_version = f"{OLDEST_TENSORFLOW}.0"
    _describe_objects(module, meta.object_graph_def)
    function_defs = {function.signature.name: function for function in meta.graph_def.library.function}
    for name, function_def in function_defs.items():
        _describe_shapes(module.functions[name], function_def)
    for serving in module.signatures.values():
        _describe_call(module, serving, meta.object_graph_def.concrete_functions[serving.callee.name])
        _describe_arguments(module, serving, function_defs[serving.callee.name])


def _describe_objects(module: Module, objects: Message) -> None:
    """How Python makes each object."""
    version = {"producer": 1, "min_consumer": 1}
    for kind, links in _containers(module):
        objects.nodes.add(children=links, user_object={"identifier": kind, "version": version})
    for serving in module.signatures.values():
        function = {
            "concrete_function_name": serving.callee.name,
            "argument_keywords": [spec.name for spec in serving.inputs],
            "allowed_positional_arguments": 1 if len(serving.inputs) == 1 else 0,
        }
        objects.nodes.add(bare_concrete_function=function)
    for weight in module.variables:
        node = objects.nodes.add(variable={"name": weight.name, "trainable": weight.trainable})
        _write_type(node.variable, weight.data)


def _describe_call(module: Module, serving: Serving, call: Message) -> None:
    """The function takes keywords, has captured the variables, and returns a dictionary."""
    call.bound_inputs.extend(map(module.variable_number, serving.variables))
    arguments = call.canonicalized_input_signature.tuple_value.values
    positional, keywords = arguments.add(), arguments.add()
    positional.tuple_value.SetInParent()
    for structure, specs in ((keywords, serving.inputs), (call.output_signature, serving.outputs)):
        structure.dict_value.SetInParent()
        for spec in specs:
            described = structure.dict_value.fields[spec.name].tensor_spec_value
            described.name = spec.name
            _write_type(described, spec)


def _describe_shapes(function: Function, function_def: Message) -> None:
    """The shapes that a function takes can't be seen from inside it."""
    function_def.signature.is_stateful = True
    shapes = [function.ops[name].attrs["shape"] for name in function.params]
    write_attribute(function_def.attr["_input_shapes"], shapes)


def _describe_arguments(module: Module, serving: Serving, function_def: Message) -> None:
    """The inputs' names, and the variables' types."""
    for index, spec in enumerate(serving.inputs):
        write_attribute(function_def.arg_attr[index].attr["_user_specified_name"], spec.name)
    handles = function_def.signature.input_arg[len(serving.inputs) :]
    for handle, place in zip(handles, serving.variables, strict=True):
        _write_type(handle.handle_data.add(), module.variables[place].data)


def _write_type(message: Message, tensor: TensorSpec | Weight) -> None:
    message.dtype = CODES[np.dtype(tensor.dtype)]
    write_shape(message.shape, Shape.of(tensor.shape))
