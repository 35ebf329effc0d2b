"""Splits a layer whose channels are only read in slices, as one for queries, keys and values is.

Each slice would copy its part. A layer of its own writes that part in the first place.

Before:  Dense(w) -> Reshape -> Transpose -> two slices
After:   Dense(some rows of w) -> Reshape -> Transpose, and the same for the other rows
"""

from typing import NamedTuple

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Shape, Value
from nbconvert_kit.lowering.passes.affine import channel_axis
from nbconvert_kit.lowering.passes.cropping import Window, kept_by
from nbconvert_kit.lowering.passes.fold_weights import fold_weights
from nbconvert_kit.lowering.rebuild import Readers, Rewriter, build
from nbconvert_kit.lowering.sizes import are_fixed, reshape_groups
from nbconvert_kit.lowering.target import Target

_BLOCK = 32
"""Matrix kernels compute up to this many channels at once, so another count would leave some idle."""


class _Part(NamedTuple):
    """The channels of a layer that one slice keeps."""

    layer: Node
    reshape: Node | None
    transpose: Node | None
    channel_axes: list[int]
    """The axes that the reshape makes of the channels, such as those of [3, heads, width]."""
    window: Window
    """On one of those axes."""

    @property
    def channel_shape(self) -> Shape:
        reshaped = (self.reshape or self.layer).output
        return tuple(reshaped.shape[axis] for axis in self.channel_axes)

    def rows_of(self, parameter: Value) -> Value:
        """Its share of the layer's weight or bias."""
        axis, start, stop = self.window
        by_channel = ops.reshape(parameter, (*self.channel_shape, *parameter.shape[1:]))
        kept = ops.slice_axis(by_channel, self.channel_axes.index(axis), start, stop)
        return ops.flatten(kept, 0, len(self.channel_axes))

    def channel_count(self) -> int:
        axis, start, stop = self.window
        whole = self.channel_shape[self.channel_axes.index(axis)]
        return int(self.layer.inputs[1].shape[0] * (stop - start) // whole)


def split_layers(graph: Graph, target: Target) -> Graph:
    parts = {node: part for node in graph.nodes if (part := _part_kept_by(node))}
    if not parts:
        return graph
    readers = graph.readers()
    weights = {part.layer.inputs[1] for cut, part in parts.items() if _pays(cut, parts, readers)}
    if not weights:
        return graph

    def rule(node: Node) -> Value | None:
        part = _part_kept_by(node)
        return _by_own_layer(part) if part and part.layer.inputs[1] in weights else None

    return fold_weights(Rewriter(rule)(graph), target)  # the queries' layer can now take their scale


def _part_kept_by(node: Node) -> _Part | None:
    window = kept_by(node) if node.op == "Slice" else None
    if window is None:
        return None
    x, axis = node.inputs[0], window.axis
    transpose = reshape = None
    if x.op == "Transpose":
        transpose = x.node
        x, axis = transpose.inputs[0], transpose["perm"][axis]
    shape = x.shape
    if x.op == "Reshape":
        reshape = x.node
        x = reshape.inputs[0]
    layer = x.node
    if layer is None or not _can_be_split(layer):
        return None

    for layer_axes, axes in reshape_groups(x.shape, shape):
        are_channels = layer_axes == [channel_axis(layer)] and are_fixed(*(shape[index] for index in axes))
        if are_channels and axis in axes:
            return _Part(layer, reshape, transpose, axes, window._replace(axis=axis))
    return None


def _can_be_split(layer: Node) -> bool:
    is_layer = layer.op == "Dense" or (layer.op == "Conv" and layer["group"] == 1)
    return is_layer and all(value is None or value.is_constant for value in layer.inputs[1:])


def _pays(cut: Node, parts: dict[Node, _Part], readers: Readers) -> bool:
    """Only if the whole layer goes, and no weight is then stored twice."""
    layer, reshape, transpose, *_ = parts[cut]
    sliced = cut.inputs[0]
    on_the_way = {layer.inputs[1], *(node.output for node in (layer, reshape, transpose) if node)} - {sliced}
    if any(len(readers[value]) > 1 for value in on_the_way):
        return False
    counts = [parts[reader].channel_count() for reader in readers[sliced] if reader in parts]
    if len(counts) < len(readers[sliced]) or sum(counts) > layer.inputs[1].shape[0]:
        return False
    return all(count % _BLOCK == 0 for count in counts)


def _by_own_layer(part: _Part) -> Value:
    x, weight, bias = part.layer.inputs
    y = build(part.layer, [x, part.rows_of(weight), None if bias is None else part.rows_of(bias)])
    if part.reshape:
        shape = list(part.reshape["shape"])
        shape[part.window.axis] = part.window.stop - part.window.start
        y = build(part.reshape, [y], shape=shape)
    return build(part.transpose, [y]) if part.transpose else y
