"""Finds the tensors that LiteRT's GPU accelerator would lose by merging two operators.

It merges a scale or a shift into a layer beside it, and a pad into what follows, if no other operator on the
GPU reads the tensor between them. It overlooks that the tensor is an output, or is read on the CPU. So such
readers are given a copy, which is a second reader on the GPU.
"""

from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.rebuild import Readers

_LAYERS = ("Conv", "ConvTranspose", "Dense")
_ABSORBING_PADS = ("Add", "AveragePool", "Conv", "Dense", "MaxPool")


def merged_readers(graph: Graph, readers: Readers) -> dict[Value, Node]:
    """For each tensor at risk, the reader that would be merged with its maker."""
    found = {}
    for node in graph.nodes:
        its_readers = list(dict.fromkeys(readers.get(node.output, ())))
        if len(its_readers) < 2 or node.output.dtype != FLOAT:
            continue
        merged = [reader for reader in its_readers if reader and _are_merged(node, reader, readers)]
        if len(merged) == 1:  # several stay on the GPU together
            found[node.output] = merged[0]
    return found


def _are_merged(first: Node, second: Node, readers: Readers) -> bool:
    """Also across a reshape, which the accelerator may drop."""
    if first.op == "Reshape":
        first = first.inputs[0].node or first
    if second.op == "Reshape":
        second = readers[second.output][0] or second
    if first.op == "Pad":
        return second.op in _ABSORBING_PADS
    return (first.op in _LAYERS and _is_affine(second)) or (_is_affine(first) and second.op in _LAYERS)


def _is_affine(node: Node) -> bool:
    return node.op in ("Add", "Mul") and node.inputs[1].is_constant
