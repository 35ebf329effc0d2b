"""Traces the events of LiteRT's profiler to a file's operators.

LiteRT names the operator behind each kernel of its own. XNNPACK, which runs most of a model, gives only
the kind of each of its kernels, in the order of the operators, after fusing some and adding others.
So the two sequences are aligned.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.op_categories import activates, kind
from nbconvert_kit.core.outline import Node

_PRODUCT = "product"
_SAME_WORK = {
    _PRODUCT: (
        "conv2d depthwiseconv2d transposeconv fullyconnected batchmatmul convolution2dtransposebias "
        "convolution deconvolution dynamicfullyconnected batchmatrixmultiply"
    ),
    "copy": "reshape expanddims squeeze concatenation split splitv staticreshape staticexpanddims fusedims",
    "clamp": "relu relu6 relun1to1 relu0to1",
    "convert": "quantize dequantize",
    "slice": "stridedslice",
    "pad": "constantpad",
    "mean": "meansquared",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negate",
    "pow": "power",
    "sqrt": "squareroot",
    "rsqrt": "reciprocalsquareroot",
    "logistic": "sigmoid",
    "gelu": "approxgelu",
    "sin": "sine",
    "cos": "cosine",
    "ceil": "ceiling",
    "maxpool2d": "maxpooling",
    "averagepool2d": "averagepooling",
}
"""TFLite's and XNNPACK's names, where they differ."""
_WORK = {name: work for work, names in _SAME_WORK.items() for name in names.split()}
_MATCH_SCORES = {_PRODUCT: 8, "copy": 1, "convert": 1}
"""What a match counts for, if not 2. XNNPACK adds and drops copies and conversions freely, but no product."""


class Event(NamedTuple):
    tag: str
    position: int
    """Among the file's operators or, for the delegate's, among the kernels of one partition."""
    seconds: float
    is_delegated: bool


def operators_behind(events: Sequence[Event], nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    """For each event of one run, the operators whose result it gives."""
    own = {event.position for event in events if not event.is_delegated}
    waiting = [node for position, node in enumerate(nodes) if position not in own]
    unknown = {tensor for node in nodes for tensor in node.outputs}
    found: list[tuple[Node, ...]] = []
    for step in _steps(events):
        if not step[0].is_delegated:
            found.append((nodes[step[0].position],))
            unknown.difference_update(nodes[step[0].position].outputs)
            continue
        # A partition takes every delegated operator that can run by then.
        partition, later = [], []
        for node in waiting:
            if unknown.isdisjoint(node.inputs):
                partition.append(node)
                unknown.difference_update(node.outputs)
            else:
                later.append(node)
        waiting = later
        found += _aligned(step, partition)
    return found


def _steps(events: Sequence[Event]) -> Iterator[list[Event]]:
    """Each of LiteRT's own kernels alone, and those of a partition together."""
    step: list[Event] = []
    for event in events:
        if step and not (event.is_delegated and step[-1].is_delegated and event.position > step[-1].position):
            yield step
            step = []
        step.append(event)
    if step:
        yield step


def _work_of_node(node: Node) -> str:
    return _WORK.get(kind(node), kind(node))


def _work_of_event(event: Event) -> str:
    name = event.tag.partition(" (")[0].replace(" ", "").lower()
    return _WORK.get(name, name)


def _aligned(events: Sequence[Event], nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    """For one partition. An event that matches no operator goes to those between its neighbours' matches."""
    works = list(map(_work_of_event, events))
    matches = _common_subsequence(works, list(map(_work_of_node, nodes)))
    found: list[tuple[Node, ...]] = [() for _ in events]
    for event, node in matches:
        found[event] = (nodes[node],)

    bounds = [(-1, -1), *matches, (len(events), len(nodes))]
    for (event, node), (next_event, next_node) in pairwise(bounds):
        between = [other for other in nodes[node + 1 : next_node] if other.op != "DEQUANTIZE"]
        for extra in range(event + 1, next_event):
            prepares_an_input = works[extra] == "convert" or (event < 0 and not between)
            if prepares_an_input and next_event < len(events):
                found[extra] = found[next_event]
            elif between:
                found[extra] = tuple(between)
            elif event >= 0:  # a split is several copies
                found[extra] = found[event]
        if between and event >= 0 and next_event == event + 1 and _is_fused_into(between[0], nodes[node]):
            found[event] += (between[0],)
    return found


def _is_fused_into(node: Node, producer: Node) -> bool:
    is_clamp = activates(node) or node.op in ("MINIMUM", "MAXIMUM")
    return is_clamp and _work_of_node(node) != _PRODUCT and node.inputs[0] in producer.outputs


def _common_subsequence(first: Sequence[str], second: Sequence[str]) -> list[tuple[int, int]]:
    """The positions of the equal items, in order, that together count for the most."""
    others = np.array(second, str)
    best = np.zeros((len(first) + 1, len(second) + 1), np.int32)
    for row, item in enumerate(first):
        matched = best[row, :-1] + (others == item) * _MATCH_SCORES.get(item, 2)
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(matched, best[row, 1:]))

    matches = []
    row, column = len(first), len(second)
    while row and column:
        if best[row, column] == best[row, column - 1]:
            column -= 1
        elif best[row, column] == best[row - 1, column]:
            row -= 1
        else:
            row, column = row - 1, column - 1
            matches.append((row, column))
    return matches[::-1]
