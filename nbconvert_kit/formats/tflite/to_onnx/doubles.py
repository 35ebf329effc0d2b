"""Finds float64 numbers that travel as int64.

Most of TFLite's kernels that only move elements lack float64, so our writer puts a BITCAST on each side.
ONNX has no such cast before opset 26, and doesn't need one: it moves the numbers as they are.
"""

from collections.abc import Mapping

import numpy as np

from nbconvert_kit.formats.tflite.graph import FileTensor, Operator, Subgraph

_FIRST_ONLY = """
BROADCAST_TO EXPAND_DIMS GATHER GATHER_ND MIRROR_PAD PAD RESHAPE REVERSE_V2 SLICE SPLIT_V SQUEEZE
STRIDED_SLICE TILE TRANSPOSE UNPACK
"""
_MOVED_INPUTS = {
    **dict.fromkeys(_FIRST_ONLY.split(), slice(1)),
    **dict.fromkeys(("CONCATENATION", "PACK"), slice(None)),
    **dict.fromkeys(("SELECT", "SELECT_V2"), slice(1, 3)),
    "DYNAMIC_UPDATE_SLICE": slice(2),
    "PADV2": slice(0, 3, 2),
}


def hidden_doubles(graph: Subgraph) -> set[FileTensor]:
    """The int64 tensors that are only moved on their way from float64, or from a constant, to float64."""
    casts = [op for op in graph.operators if op.op == "BITCAST" and _is_double(op.outputs[0])]
    producers = {tensor: op for op in graph.operators for tensor in op.outputs} if casts else {}
    return set().union(*(_way_to(op.inputs[0], producers) for op in casts))


def _way_to(last: FileTensor | None, producers: Mapping[FileTensor, Operator]) -> set[FileTensor]:
    """Empty if anything is computed on the way."""
    found: set[FileTensor] = set()
    pending = [last]
    while pending:
        tensor = pending.pop()
        if tensor is None or tensor in found:
            continue
        found.add(tensor)
        producer = producers.get(tensor)
        is_start = producer is not None and producer.op == "BITCAST" and _is_double(producer.inputs[0])
        if producer and producer.op in _MOVED_INPUTS:
            pending += producer.inputs[_MOVED_INPUTS[producer.op]]
        elif tensor.content is None and not is_start:
            return set()
    return found


def _is_double(tensor: FileTensor | None) -> bool:
    return tensor is not None and tensor.spec.dtype == np.float64
