"""Computes in a wider type where ONNX, or onnxruntime, lacks an operator for TensorFlow's own.

x: int8 -> Sum -> y: int8        becomes        x -> Cast(int32) -> ReduceSum -> Cast(int8) -> y
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.hub.tensorflow.analysis.facts import Fact
from nbconvert_kit.hub.tensorflow.dtypes import DType
from nbconvert_kit.hub.tensorflow.graph import Op
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import Laid, Result, Tensor, kernel

_WIDER = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32"),
    "uint32": "int64",
    "uint64": "int64",  # the same bits, so only for operators that don't compare
    "float16": "float32",
}
_8_BITS, _16_BITS = "int8 uint8", "int16 uint16"
# The operators, and the types that they lack.
_LACKING = {
    "Sum Prod Cumsum": f"{_8_BITS} {_16_BITS} uint32 uint64",
    "Mean": f"{_8_BITS} {_16_BITS} uint32",
    "Max Min TopKV2": f"{_16_BITS} uint32",
    "ArgMax ArgMin": f"bool {_16_BITS} uint32",
    "Maximum Minimum ClipByValue Relu Relu6 Pad PadV2 MirrorPad": _16_BITS,
    "Select SelectV2": f"{_16_BITS} uint64",
    "MatrixBandPart MatrixDiag MatrixDiagV2 MatrixDiagV3 Unique": f"bool {_8_BITS} {_16_BITS} uint32 uint64",
    "Pow": f"{_8_BITS} {_16_BITS}",
    "TensorScatterSub": "uint8 uint16 uint32 uint64 float16",
    "TensorScatterAdd TensorScatterMax TensorScatterMin ScatterNd UnsortedSegmentSum": "float16",
    "UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin": "float16",
    "IsInf IsFinite Softplus": "float16",
}
_WIDENED: Mapping[str, Mapping[DType, DType]] = {
    kind: {np.dtype(name): np.dtype(_WIDER[name]) for name in names.split()}
    for kinds, names in _LACKING.items()
    for kind in kinds.split()
}


def apply_kernel(builder: Emitter, op: Op, inputs: Sequence[Tensor]) -> list[Result]:
    """The kernel's result for each of the operator's outputs, in that output's own type."""
    wider = _WIDENED.get(op.kind, {})
    if not any(x.fact.dtype in wider for x in inputs):
        return _as_list(kernel.apply(op.kind, [builder, *inputs], op.attrs))
    facts = builder.results
    builder.results = [_widened_fact(fact, wider) for fact in facts]
    operands = [_widened(builder, x, wider) for x in inputs]
    results = _as_list(kernel.apply(op.kind, [builder, *operands], op.attrs))
    builder.results = facts
    return [
        _converted(builder, result, fact.dtype) if fact.dtype is not None and fact.dtype in wider else result
        for result, fact in zip(results, facts, strict=False)
    ]


def _as_list(results: Result | list[Result]) -> list[Result]:
    return results if isinstance(results, list) else [results]


def _widened_fact(fact: Fact, wider: Mapping[DType, DType]) -> Fact:
    if fact.dtype is None or fact.dtype not in wider:
        return fact
    dtype = wider[fact.dtype]
    return Fact(dtype, fact.shape, None if fact.value is None else fact.value.astype(dtype))


def _widened(builder: Emitter, x: Tensor, wider: Mapping[DType, DType]) -> Tensor:
    fact = _widened_fact(x.fact, wider)
    if fact is x.fact or fact.is_constant:
        return replace(x, fact=fact)
    return replace(x, fact=fact, name=builder.cast(x.name, fact.dtype))


def _converted(builder: Emitter, result: Result, dtype: DType) -> Laid:
    if isinstance(result, Tensor):
        result = Laid(builder.held(result), result.permutation)
    elif isinstance(result, str):
        result = Laid(result, None)
    name = result.name
    if builder.kind in ("Max", "Min"):  # the extreme of nothing is the end of the type's own range
        limits, wider = np.iinfo(dtype), _WIDER[dtype.name]
        name = builder.add("Clip", name, np.array(limits.min, wider), np.array(limits.max, wider))
    return Laid(builder.cast(name, dtype), result.permutation)
