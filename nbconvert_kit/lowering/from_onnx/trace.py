"""Walks an ONNX graph once, applying each node's rule, and collects everything that has none."""

import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.context import assigned
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.refusals import MALFORMED, Refusals
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.operators import plain
from nbconvert_kit.hub.proto import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
)
from nbconvert_kit.hub.topology import needed, subgraphs
from nbconvert_kit.hub.values import attribute_value, spec_of
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.from_onnx import float64
from nbconvert_kit.lowering.from_onnx.registry import RULES, Setting, Traced
from nbconvert_kit.lowering.graph import (
    DOUBLE,
    FLOAT,
    Dtype,
    Graph,
    UnsupportedError,
    Value,
    constant,
    current_layer,
)
from nbconvert_kit.lowering.target import Target

if TYPE_CHECKING:
    from onnx import FunctionProto

DEEPEST_NESTING = 32
_BLOCKED: Traced = object()
"""Stands for a tensor whose maker was refused."""
_BREAKS_SCHEMA = (*MALFORMED, AttributeError, StopIteration)
"""What a rule raises when a node lacks an input, or gives a sequence for a tensor."""


class _AlreadyRefusedError(Exception):
    """A node can't be built, and the reason has been recorded."""


@dataclass(frozen=True)
class _Scope:
    tensors: ChainMap[str, Traced]
    opsets: Mapping[str, int]
    unrolled_steps: int
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Those of the function call that is being inlined."""
    layer: str = ""
    """Set inside a function, whose nodes all stand for the node that called it."""
    depth: int = 0


def trace(
    source: OnnxFile, inputs: Sequence[TensorSpec], target: Target, refusals: Refusals
) -> tuple[Graph, list[Finding]]:
    """The model in core operators, and a warning if its float64 had to become float32.

    If anything was refused, the graph holds only what could be built, for further checks.
    """
    with contextlib.suppress(float64.Float64Error):
        graph = _Tracer(source, target, refusals, keeps_float64=True).trace(inputs)
        if float64.is_held_by(target, graph):
            return graph, []
    graph = _Tracer(source, target, refusals, keeps_float64=False).trace(inputs)
    retyped = [
        spec.name for spec in (*inputs, *source.outputs) if spec.dtype is not None and spec.dtype == DOUBLE
    ]
    return graph, [float64.narrowing_warning(target, retyped)]


def layer_of(node: NodeProto) -> str:
    """The name that the core nodes made from this one get."""
    return node.name or next(iter(node.output), node.op_type)


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those in their branches and bodies."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def is_plain_type(dtype: Dtype | None) -> bool:
    """Whether it is one of NumPy's own types of real numbers or bools."""
    return dtype is not None and dtype.kind in "fiub" and dtype.isbuiltin == 1


class _Tracer:
    def __init__(self, source: OnnxFile, target: Target, refusals: Refusals, *, keeps_float64: bool) -> None:
        self.source, self.target, self.refusals = source, target, refusals
        self.keeps_float64 = keeps_float64
        self.functions = {
            (function.domain, function.name, function.overload): function
            for function in source.proto.functions
        }
        self.stranded: list[Traced] = []
        """What refused nodes of the main graph read."""

    def trace(self, specs: Sequence[TensorSpec]) -> Graph:
        inputs = [self._input(spec) for spec in specs]
        scope = _Scope(ChainMap(), _opsets(self.source.proto), self.target.unrolling_limit)
        for spec, value in zip(specs, inputs, strict=True):
            is_half = value is not _BLOCKED and value.dtype == np.float16
            scope.tensors[spec.name] = ops.cast(value, FLOAT) if is_half else value
        results = self._graph(self.source.proto.graph, scope)
        outputs = [
            self._output(spec, value) for spec, value in zip(self.source.outputs, results, strict=True)
        ]
        stranded = [_harmless_as_output(value) for value in _tensors_among(self.stranded)]
        return Graph(_tensors_among(inputs), _tensors_among(outputs) + (stranded if self.refusals else []))

    def _input(self, spec: TensorSpec) -> Traced:
        if spec.dtype is None or not is_plain_type(spec.dtype):
            self.refusals.add("Input", spec.name, _type_error(spec))
            return _BLOCKED
        if spec.shape is None:
            message = (
                f"The input {spec.name} has no stated shape. "
                f"Give it one, with None for a free size: inputs={{{spec.name!r}: (1, None, 3)}}."
            )
            self.refusals.add_finding(Finding("unknown-rank", "error", message))
            return _BLOCKED
        value = Value(
            self._held(spec.dtype), [size if isinstance(size, int) else None for size in spec.shape]
        )
        value.origin = Origin(spec.name)
        return value

    def _output(self, spec: TensorSpec, value: Traced) -> Traced:
        if value is _BLOCKED:
            return value
        if type(value) is not Value or not (spec.dtype is None or is_plain_type(spec.dtype)):
            self.refusals.add("Output", spec.name, _type_error(spec))
            return _BLOCKED
        return ops.cast(value, self._held(spec.dtype or value.dtype))

    def _held(self, dtype: Dtype) -> Dtype:
        return FLOAT if dtype == DOUBLE and not self.keeps_float64 else dtype

    def _graph(self, graph: GraphProto, scope: _Scope) -> list[Traced]:
        nodes, used = needed(graph)
        for tensor in graph.initializer:
            if tensor.name in used and tensor.name not in scope.tensors.maps[0]:
                scope.tensors[tensor.name] = self._initializer(tensor)
        stated = {info.name: info for info in graph.value_info}
        for node in nodes:
            for name, value in zip(node.output, self._node(node, scope), strict=False):
                if value is _BLOCKED and name in stated:
                    value = _stand_in(spec_of(stated[name]))
                elif name and not scope.depth and type(value) is Value and not value.is_constant:
                    value.origin = value.origin or Origin(name)
                scope.tensors[name] = value
        return [scope.tensors[info.name] for info in graph.output]

    def _constant(self, tensor: TensorProto, name: str) -> Value:
        value = _as_constant(self.source.array(tensor), name)
        return ops.cast(value, self._held(value.dtype))

    def _initializer(self, tensor: TensorProto) -> Traced:
        try:
            return self._constant(tensor, tensor.name)
        except UnsupportedError as error:
            self.refusals.add("Weight", tensor.name, error)
            return _BLOCKED

    def _node(self, node: NodeProto, scope: _Scope) -> list[Traced]:
        progress.checkpoint()
        layer = scope.layer or layer_of(node)
        try:
            with assigned(current_layer, layer):
                results = self._apply(node, scope, layer)
                return [ops.cast(y, self._held(y.dtype)) if type(y) is Value else y for y in results]
        except _AlreadyRefusedError:
            pass
        except UnsupportedError as error:
            self.refusals.add(node.op_type, layer, error)
        except _BREAKS_SCHEMA as error:
            self.refusals.add(node.op_type, layer, f"has inputs or attributes that don't fit ({error!r})")
        if not scope.depth:
            self.stranded += map(scope.tensors.get, node.input)
        return [_BLOCKED] * len(node.output)

    def _apply(self, node: NodeProto, scope: _Scope, layer: str) -> list[Traced]:
        if scope.depth > DEEPEST_NESTING:
            raise UnsupportedError(f"is nested in more than {DEEPEST_NESTING} branches, loops or functions")
        node = _with_own_attributes(node, scope)
        inputs = [scope.tensors[name] if name else None for name in node.input]
        function = self.functions.get((node.domain, node.op_type, node.overload))
        rule = RULES.get(f"{node.domain}:{node.op_type}" if plain(node.domain) else node.op_type)
        if function is not None:
            results = self._inline(function, node, inputs, scope, layer)
        elif rule is not None:
            results = self._by_rule(rule, node, float64.operands_for(node.op_type, inputs), scope)
        else:
            results = self._without_rule(node, float64.operands_for(node.op_type, inputs), scope, layer)
        if any(node.output[len(results) :]):
            raise UnsupportedError("has optional outputs that can't be computed")
        return results

    def _by_rule(
        self, rule: Callable[..., Traced], node: NodeProto, inputs: list[Traced], scope: _Scope
    ) -> list[Traced]:
        settings = {attribute.name: self._setting(attribute, node, scope) for attribute in node.attribute}
        settings.pop("consumed_inputs", None)  # a hint of opset 1
        if _any_blocked(inputs):
            for graph in subgraphs(node):  # what it holds may be unsupported too
                self._body(graph, scope, *[_BLOCKED] * len(graph.input))
            raise _AlreadyRefusedError
        context = {
            "opset": scope.opsets.get("", 1),
            "outputs": max(index + 1 for index, name in enumerate(node.output) if name),
            "unrolled_steps": scope.unrolled_steps,
        }
        for key in context.keys() & _keywords(rule):
            settings[key] = context[key]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = rule(*inputs, **settings)
        return results if isinstance(results, list) else [results]

    def _setting(self, attribute: AttributeProto, node: NodeProto, scope: _Scope) -> Setting:
        if attribute.type == AttributeProto.GRAPH:
            return functools.partial(self._body, attribute.g, scope)
        return attribute_value(attribute, lambda tensor: self._constant(tensor, node.output[0]))

    def _body(
        self, graph: GraphProto, outer: _Scope, *inputs: Traced, unrolled_steps: int | None = None
    ) -> list[Traced]:
        given = {info.name: value for info, value in zip(graph.input, inputs, strict=False)}
        scope = replace(outer, tensors=outer.tensors.new_child(given), depth=outer.depth + 1)
        if unrolled_steps is not None:
            scope = replace(scope, unrolled_steps=unrolled_steps)
        results = self._graph(graph, scope)
        if _any_blocked(results):
            raise _AlreadyRefusedError
        return float64.operands_for("If", results)  # both branches, and every step, must give one type

    def _inline(
        self, function: "FunctionProto", node: NodeProto, inputs: Sequence[Traced], outer: _Scope, layer: str
    ) -> list[Traced]:
        given = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        scope = replace(
            outer,
            tensors=ChainMap(given),
            opsets={**outer.opsets, **_opsets(function)},
            attributes={
                attribute.name: attribute for attribute in [*function.attribute_proto, *node.attribute]
            },
            layer=layer,
            depth=outer.depth + 1,
        )
        for inner in function.node:
            scope.tensors.update(zip(inner.output, self._node(inner, scope), strict=False))
        return [scope.tensors.get(name) for name in function.output]

    def _without_rule(self, node: NodeProto, inputs: list[Traced], scope: _Scope, layer: str) -> list[Traced]:
        from nbconvert_kit.lowering.from_onnx import functions

        schema = functions.schema_with_body(node, scope.opsets)
        if schema is not None:
            if _any_blocked(inputs):
                raise _AlreadyRefusedError
            return self._inline(functions.body(schema, node, inputs), node, inputs, scope, layer)
        are_constant = all(value is None or (type(value) is Value and value.is_constant) for value in inputs)
        arrays = functions.evaluate(node, inputs, scope.opsets) if are_constant else None
        if arrays is not None:
            return [_as_constant(array, "") for array in arrays]
        domain = f"of the domain {node.domain} " if node.domain else ""
        raise UnsupportedError(f"{domain}is not supported")


class _UnsupportedTypeError(UnsupportedError):
    code = "unsupported-type"


def _type_error(spec: TensorSpec) -> UnsupportedError:
    kind = "a sequence, map or optional" if spec.dtype is None else f"of type {spec.dtype}"
    return _UnsupportedTypeError(f"is {kind}, and only tensors of numbers or bools convert")


def _opsets(holder: "ModelProto | FunctionProto") -> dict[str, int]:
    return {plain(entry.domain): entry.version for entry in holder.opset_import}


def _any_blocked(values: Iterable[Traced]) -> bool:
    return any(value is _BLOCKED for value in values)


def _tensors_among(values: Iterable[Traced]) -> list[Value]:
    return [value for value in values if type(value) is Value]


def _harmless_as_output(value: Value) -> Value:
    """Keeps a value's makers in the graph, in a rank and a type that every target's outputs may have."""
    return ops.cast(ops.flatten(value), np.int32)


def _as_constant(array: Array, name: str) -> Value:
    if array.dtype.name in ("int4", "uint4", "int2", "uint2"):
        array = array.astype(np.int8)
    elif array.dtype != DOUBLE and array.dtype.name.startswith(("float", "bfloat")):
        array = array.astype(FLOAT, copy=False)
    if not is_plain_type(array.dtype):
        raise UnsupportedError("holds strings or complex numbers")
    value = constant(array, array.dtype)
    value.weight = name if array.dtype.kind == "f" and array.ndim else None
    return value


@functools.cache
def _keywords(rule: Callable[..., Traced]) -> set[str]:
    parameters = inspect.signature(rule).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def _with_own_attributes(node: NodeProto, scope: _Scope) -> NodeProto:
    """Inside a function, an attribute may refer to one of the call's."""
    if not scope.layer or not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for attribute in node.attribute:
        given = scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound


def _stand_in(spec: TensorSpec) -> Traced:
    """Lets the nodes after a refused one be checked too, where the file states the type."""
    is_float = spec.dtype is not None and is_plain_type(spec.dtype) and spec.dtype.kind == "f"
    return Value(FLOAT, spec.shape or ()) if is_float and spec.is_static else _BLOCKED
