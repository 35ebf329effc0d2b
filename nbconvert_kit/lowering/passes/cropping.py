"""Computes only the part of a tensor that is kept, such as a classifier's first token in its last block.

Before:  x -> Dense -> Gelu -> Dense -> Slice
After:   x -> Slice -> Dense -> Gelu -> Dense
"""

from collections.abc import Sequence
from typing import NamedTuple

from nbconvert_kit.core.context import assigned
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import INT, Graph, Node, Value, constant, current_layer
from nbconvert_kit.lowering.passes.axes import axis_before
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.sizes import are_fixed, same
from nbconvert_kit.lowering.target import Target


class Window(NamedTuple):
    """The positions from `start` up to `stop` on one axis. None, in its place, is the whole tensor."""

    axis: int
    start: int
    stop: int


_Windows = Sequence[Window | None]
"""One for each of a node's inputs."""


def crop_early(graph: Graph, target: Target) -> Graph:
    windows, input_windows = _plan(graph)
    if not windows:
        return graph
    rewriter, replaced = Rewriter(), dict[Value, Value]()

    def read(value: Value, window: Window | None) -> Value:
        current, computed = replaced.get(value, value), windows.get(value)
        if window is None or window == computed:
            return current
        offset = computed.start if computed else 0
        return _cut(current, window.axis, window.start - offset, window.stop - offset)

    for node in graph.nodes:
        if node.output not in windows and not (node in input_windows and node.inputs[0] in windows):
            rewriter.replay([node], (), replaced, {})
            continue
        with assigned(current_layer, node.name):
            inputs = list(map(read, node.inputs, input_windows[node]))
            window = windows.get(node.output)
            replaced[node.output] = (
                _cropped(node, inputs, window, replaced) if window else _kept(node, inputs[0])
            )
    return Graph(graph.inputs, [replaced.get(value, value) for value in graph.outputs])


def _plan(graph: Graph) -> tuple[dict[Value, Window], dict[Node, _Windows]]:
    """The values of which only a window is to be computed, and the windows that nodes read."""
    wanted: dict[Value, Window | None] = dict.fromkeys(graph.outputs)
    windows: dict[Value, Window] = {}
    input_windows: dict[Node, _Windows] = {}
    for node in reversed(graph.nodes):
        window = wanted.get(node.output)
        if window and _is_small(window, node.output) and (needed := _needed_for(node, window)):
            windows[node.output], input_windows[node] = window, needed
        elif kept := kept_by(node):
            input_windows[node] = [kept, None][: len(node.inputs)]

        partly_read = list(zip(node.inputs, input_windows.get(node, ()), strict=False))
        wholly_read = [(value, None) for value in node.reads() if not partly_read or value not in node.inputs]
        for value, part in partly_read + wholly_read:
            wanted[value] = _around_both(wanted.get(value, part), part)
    return windows, input_windows


def _is_small(window: Window, x: Value) -> bool:
    size = x.shape[window.axis]
    return not are_fixed(size) or 2 * (window.stop - window.start) <= size


def _around_both(first: Window | None, second: Window | None) -> Window | None:
    if first is None or second is None or first.axis != second.axis:
        return None
    return Window(first.axis, min(first.start, second.start), max(first.stop, second.stop))


def kept_by(node: Node) -> Window | None:
    """What a slice of one fixed axis keeps, or a gather of one position."""
    if node.op == "Gather":
        position = ops.number(node.inputs[1])
        return None if position is None else Window(node["axis"], position, position + 1)
    if node.op != "Slice" or max(node["steps"]) > 1:
        return None
    before, after = node.inputs[0].shape, node.output.shape
    axis, *other_axes = (axis for axis in range(len(before)) if not same(before[axis], after[axis]))
    start = node["starts"][axis]
    if other_axes or not are_fixed(before[axis], after[axis], start) or not after[axis]:
        return None
    return Window(axis, start, start + after[axis])


def _needed_for(node: Node, window: Window) -> _Windows | None:
    """What a node must read to give a window of its result; None if it can't give only that."""
    last_axis = node.output.rank - 1
    match node.op:
        case "Reshape" | "Transpose":
            axis = axis_before(node, window.axis)
            return None if axis is None else [window._replace(axis=axis)]
        case "Dense" if window.axis != last_axis:
            return [window, None, None]
        case "Softmax" if window.axis != node["axis"]:
            return [window]
        case "MatMul" if window.axis == last_axis - 1:
            return [window, None]
        case "MatMul" if window.axis == last_axis:
            return [None, window._replace(axis=last_axis - node["transpose_b"])]
        case op if op in ops.REDUCTIONS and window.axis not in node["axes"]:
            return [window]
        case op if op in ops.ELEMENTWISE and op != "RoundedAsItRuns":  # whose steps depend on all elements
            return _broadcast_windows(node, window)
    return None


def _broadcast_windows(node: Node, window: Window) -> _Windows | None:
    found: list[Window | None] = []
    for operand in node.inputs:
        if not operand.rank or operand.shape[window.axis] == 1:
            found.append(None)
        elif same(operand.shape[window.axis], node.output.shape[window.axis]):
            found.append(window)
        else:  # only a run can tell whether it is broadcast
            return None
    return found


def _cut(x: Value, axis: int, start: int, stop: int) -> Value:
    if are_fixed(x.shape[axis]):
        return ops.slice_axis(x, axis, start, stop)
    return ops.gather(x, constant(range(start, stop), INT), axis=axis)  # a slice's size would be free


def _cropped(node: Node, inputs: Sequence[Value], window: Window, replaced: dict[Value, Value]) -> Value:
    if node.op != "Reshape":
        return build(node, inputs)
    shape = [replaced.get(size, size) for size in node["shape"]]
    shape[window.axis] = window.stop - window.start
    return ops.reshape(inputs[0], shape)


def _kept(node: Node, part: Value) -> Value:
    """The result of a slice or a gather, from just the part that it keeps."""
    if node.op == "Gather":
        axis = node["axis"]
        part = ops.reshape(part, (*part.shape[:axis], *node.inputs[1].shape, *part.shape[axis + 1 :]))
    part.origin = node.output.origin
    return part
