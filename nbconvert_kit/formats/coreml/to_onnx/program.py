"""Walks an ML Program, one operation at a time."""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml import constants, values
from nbconvert_kit.formats.coreml.proto import Message
from nbconvert_kit.formats.coreml.to_onnx import (
    elementwise,  # noqa: F401
    indexing,  # noqa: F401
    norms,  # noqa: F401
    products,  # noqa: F401
    recurrent,  # noqa: F401
    resizing,  # noqa: F401
    spatial,  # noqa: F401
    tensors,  # noqa: F401
)
from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value, widened_spec
from nbconvert_kit.formats.coreml.to_onnx.table import OPERATORS

VARIADIC_PARAMETERS = {"values", "loop_vars", "elem_shape", "ref_tensors", "begins", "ends", "end_masks"}
IGNORED_PARAMETERS = {"validate_indices", "output_indices_dtype", "output_dtype"}
"""They only choose a narrower type for indices, or a check of them."""
NEVER_ROUNDING = {
    *("reshape", "transpose", "expand_dims", "squeeze", "slice_by_index", "split", "concat"),
    *("relu", "max_pool"),
}
"""Common operators whose results are already float16 numbers."""

Rule = Callable[..., Value | list[Value]]


@dataclass(frozen=True)
class _Schema:
    """The parameters of a rule that take tensors, and those that take constants."""

    tensors: frozenset[str]
    settings: frozenset[str]


@functools.cache
def _schema(rule: Rule) -> _Schema:
    kinds = {name: parameter.kind for name, parameter in inspect.signature(rule).parameters.items()}
    settings = frozenset(name for name, kind in kinds.items() if kind == inspect.Parameter.KEYWORD_ONLY)
    return _Schema(frozenset(kinds) - settings, settings)


@dataclass(frozen=True)
class ProgramReader:
    builder: Builder
    files: Mapping[str, memoryview]
    rounding: bool
    """Whether each float16 result is rounded to float16, as Core ML does."""
    outputs: frozenset[str]
    """The names that no inner tensor may take."""
    known: MutableMapping[str, Value]
    """What each of the program's tensors has become."""

    def read(self, block: Message, inputs: Sequence[Value] = ()) -> list[Value]:
        self.known.update(zip((value.name for value in block.inputs), inputs, strict=True))
        for operation in block.operations:
            with self.builder.layer(values.title_of(operation), operation.type):
                self._read_operation(operation)
            for declared in operation.outputs:
                if declared.name not in self.known:  # it was refused; a stand-in lets the walk go on
                    self.known[declared.name] = declared.name
                    self._declare(declared.name, declared)
        return [self.known[name] for name in block.outputs]

    def _read_operation(self, operation: Message) -> None:
        if operation.type in constants.CONSTANT_OPERATORS:
            arrays = constants.evaluate(operation, self._constant, self.files, widen=not self.rounding)
            for declared, array in zip(operation.outputs, arrays, strict=True):
                self.builder.store(array, None if declared.name in self.outputs else declared.name)
                self.known[declared.name] = array
            return
        first_node = self.builder.node_count
        for declared, result in zip(operation.outputs, self._results(operation), strict=True):
            self.known[declared.name] = self._as_declared(operation.type, declared, result, first_node)

    def _constant(self, name: str) -> Array:
        value = self.known[name]
        if isinstance(value, str):
            raise UnsupportedError("of a computed tensor can't be read")
        return value

    def _results(self, operation: Message) -> Sequence[Value]:
        if operation.type == "cond":
            return self._cond(operation)
        if operation.type == "while_loop":
            return self._while_loop(operation)
        if operation.type not in OPERATORS:
            raise UnsupportedError("can't be read")
        rule = OPERATORS[operation.type]
        results = rule(self.builder, **self._arguments(operation, _schema(rule)))
        return results if isinstance(results, list) else [results]

    def _arguments(self, operation: Message, schema: _Schema) -> dict[str, object]:
        arguments: dict[str, object] = {}
        for key in operation.inputs:
            given = self._bound(operation, key)
            if key in schema.tensors:
                arguments[key] = given if key in VARIADIC_PARAMETERS else given[0]
            elif key in schema.settings:
                if isinstance(given[0], str):
                    raise UnsupportedError(f"with a computed {key} can't be read")
                arguments[key] = given[0].tolist()
            elif key not in IGNORED_PARAMETERS:
                raise UnsupportedError(f"with the parameter {key} can't be read")
        return arguments

    def _bound(self, operation: Message, key: str) -> list[Value]:
        """What the operation is given for one parameter."""
        return [
            self.known[binding.name] if binding.name else values.array_of(binding.value, self.files)
            for binding in operation.inputs[key].arguments
        ]

    def _as_declared(self, kind: str, declared: Message, result: Value, first_node: int) -> Value:
        """A result with the rounding, the name and the type that the program gives it."""
        builder = self.builder
        is_half = values.spec_of(declared.name, declared.type).dtype == np.float16
        if self.rounding and is_half and kind not in NEVER_ROUNDING:
            result = builder.cast(builder.cast(result, np.float16), np.float32)
        if not isinstance(result, str):
            if kind != "classify":
                builder.folded.add(declared.name)
            return result
        if builder.node_count > first_node:  # otherwise it is an input, passed on as it is
            if declared.name not in self.outputs:
                result = builder.rename(result, declared.name, since=first_node, node_name=builder.scope)
            self._declare(result, declared)
        return result

    def _declare(self, name: str, declared: Message) -> None:
        self.builder.declare(name, widened_spec(values.spec_of(name, declared.type)))

    def _within(self, builder: Builder) -> ProgramReader:
        return replace(self, builder=builder, known=ChainMap({}, self.known))

    def _cond(self, operation: Message) -> Sequence[Value]:
        branches = {"then_branch": self.builder.subgraph(), "else_branch": self.builder.subgraph()}
        for branch, block in zip(branches.values(), operation.blocks, strict=True):
            for result in self._within(branch).read(block):
                branch.output(result)
        (condition,) = self._bound(operation, "pred")
        return self.builder.add_many("If", condition, outputs=len(operation.outputs), name=None, **branches)

    def _while_loop(self, operation: Message) -> Sequence[Value]:
        """Core ML tests before each step. ONNX takes the first test's result, and has the body test again."""
        test, step = operation.blocks
        initial = self._bound(operation, "loop_vars")
        (first_test,) = self._within(self.builder).read(test, initial)
        state = []
        for declared in step.inputs:
            spec = widened_spec(values.spec_of(declared.name, declared.type))
            if declared.type.HasField("listType"):  # its elements' sizes are learned at the first write
                spec = replace(spec, shape=(None,) * len(spec.shape or ()))
            state.append(spec)
        body, carried = self.builder.loop_body(state)
        results = self._within(body).read(step, carried)
        (next_test,) = self._within(body).read(test, results)
        for result in (body.reshape(next_test, []), *results):
            body.output(result)
        condition = self.builder.reshape(first_test, [])
        return self.builder.add_many("Loop", None, condition, *initial, outputs=len(carried), body=body)
