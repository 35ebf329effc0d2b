"""What ONNX itself offers for an operator that has no rule: its function body, or its reference code.

Imported only when needed, because `import onnx` is slow.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.hub.values import info_of
from nbconvert_kit.lowering.from_onnx.registry import Traced
from nbconvert_kit.lowering.graph import UnsupportedError, Value

Schema: TypeAlias = Any
"""An `onnx.defs.OpSchema`, whose stubs lack the methods for function bodies."""


def schema_with_body(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Schema | None:
    opset = opsets.get(node.domain, 1)
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema: Schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    has_body = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    return schema if has_body else None


def body(schema: Schema, node: onnx.NodeProto, inputs: Sequence[Traced]) -> onnx.FunctionProto:
    """The function that defines this use of an operator, with the schema's defaults as its own."""
    versions = schema.context_dependent_function_opset_versions
    if versions:
        types = [info_of(_spec(value)).type.SerializeToString() for value in inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            min(versions), node.SerializeToString(), types
        )
    else:
        content = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(content)
    if not function.node:
        raise UnsupportedError("has no definition for these inputs")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


def _spec(value: Traced) -> TensorSpec:
    if isinstance(value, Value):
        return TensorSpec("", value.dtype, value.known_shape)
    return TensorSpec("", None, None)


def evaluate(node: onnx.NodeProto, inputs: Sequence[Traced], opsets: Mapping[str, int]) -> list[Array] | None:
    """The outputs of a node whose inputs are all constants."""
    from onnx.reference import ReferenceEvaluator

    if node.op_type == "Multinomial":  # it is random, so its result is no constant
        return None
    feeds = {name: value.data for name, value in zip(node.input, inputs, strict=True) if name}
    try:
        return [np.asarray(y) for y in ReferenceEvaluator(node, opsets=dict(opsets)).run(None, feeds)]
    except Exception:  # it raises all kinds for what it lacks
        return None
