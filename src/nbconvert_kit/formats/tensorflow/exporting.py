"""Writes a lowered graph as a SavedModel. Imported in a worker only.

Most operators are Keras's. Those here take sizes that are computed, or are control flow.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from nbconvert_kit.core.artifact import Origin
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.formats.keras.building import operators
from nbconvert_kit.formats.keras.building.operators import Ints, Table, Tensor
from nbconvert_kit.formats.keras.fitting.naming import layer_name, plain
from nbconvert_kit.formats.keras.fitting.weights import is_learned
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.rebuild import as_list, interpret

VARIABLE_BYTES = 2**20
"""Even a true constant is a variable from this size on, since the graph can't exceed 2 GB."""


def _vector(sizes: Sequence[Any]) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return tf.constant(sizes, tf.int64)
    return tf.stack([tf.cast(size, tf.int64) for size in sizes])


def _slice(x: Tensor, *, starts: Ints, ends: Sequence[Any], steps: Ints) -> Tensor:
    open_ends = sum(2**axis for axis, end in enumerate(ends) if end is None)
    bounds = starts, [0 if end is None else end for end in ends], steps
    return tf.strided_slice(x, *map(_vector, bounds), end_mask=open_ends)


def _pad(x: Tensor, *, before: Ints, after: Ints, mode: str, value: Any) -> Tensor:
    # oneDNN fuses a Pad into the convolution after it, and aborts the process on int64 widths.
    widths = tf.cast(tf.stack([_vector(before), _vector(after)], 1), tf.int32)
    return tf.pad(x, widths, mode.upper(), tf.constant(value, x.dtype) if value else 0)


def _resize(x: Tensor, *, sizes: Ints, mode: str, coordinates: str, **_: Any) -> Tensor:
    resize = tf.raw_ops.ResizeNearestNeighbor if mode == "nearest" else tf.raw_ops.ResizeBilinear
    flags = {
        "align_corners": coordinates == "align_corners",
        "half_pixel_centers": coordinates == "half_pixel",
    }
    return resize(images=x, size=tf.cast(_vector(sizes), tf.int32), **flags)


def _suppress(boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, threshold: Tensor) -> Tensor:
    count = tf.cast(tf.minimum(limit, tf.size(scores, limit.dtype)), tf.int32)
    return tf.image.non_max_suppression(boxes, scores, count, overlap, threshold)


def _grouped_conv(x: Tensor, kernel: Tensor, strides: Ints, padding: str, _: str, dilations: Ints) -> Tensor:
    """Keras would compile this with XLA, which not every server has."""
    return tf.nn.convolution(x, kernel, strides, padding.upper(), dilations=dilations)


TABLE: Table = operators.OPERATORS | {
    "Size": lambda x, *, axis: tf.shape(x, tf.int64)[axis],
    "Range": lambda count: tf.range(count, dtype=tf.int64),
    "Reshape": lambda x, *, shape: tf.reshape(x, _vector(shape)),
    "Expand": lambda x, *, shape: tf.broadcast_to(x, _vector(shape)),
    "Tile": lambda x, *, repeats: tf.tile(x, _vector(repeats)),
    "Random": lambda *, shape, normal: (tf.random.normal if normal else tf.random.uniform)(_vector(shape)),
    "Gather": tf.gather,
    "Slice": _slice,
    "Pad": _pad,
    "Resize": _resize,
    "TopK": lambda x, k: tf.math.top_k(x, tf.cast(k, tf.int32)),
    "NonMaxSuppression": _suppress,
}


def export(graph: Graph, inputs: Sequence[str], outputs: Sequence[str], folder: Path) -> dict[str, Origin]:
    """Save the model, and return where its tensors come from."""
    writer = _Writer(graph)

    def serve(*tensors: Tensor) -> dict[str, Tensor]:
        writer.main = tf.compat.v1.get_default_graph()
        return dict(zip(outputs, writer.run(graph, tensors), strict=True))

    specs = [
        tf.TensorSpec(x.known_shape, x.dtype, name) for x, name in zip(graph.inputs, inputs, strict=True)
    ]
    signature = tf.function(serve, autograph=False).get_concrete_function(*specs)
    root = tf.train.Checkpoint()
    root.variables = list(writer.variables.values())
    root.trainable_variables = [variable for variable in root.variables if variable.trainable]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), {"serving_default": signature}, options)
    return writer.origins


class _Writer:
    """Makes the variables first: tf.function traces twice if they appear on the way."""

    def __init__(self, graph: Graph) -> None:
        self.origins: dict[str, Origin] = {}
        self.main: Any = None
        self._kernels: dict[object, Value] = {}
        self.variables: dict[Value, Any] = {}
        for node in graph.walk():
            for position, value in enumerate(node.inputs):
                if value is not None and value.data is not None:
                    is_kernel = position == 1 and node.op in operators.WITH_KERNELS
                    self._store(self._kernel(node) if is_kernel else value)

    def _kernel(self, node: Node) -> Value:
        key = node.inputs[1], node.op == "Conv" and operators.is_depthwise(node) and node["group"]
        if key not in self._kernels:
            self._kernels[key] = operators.as_kernel(node, node.inputs[1], ops)
        return self._kernels[key]

    def _store(self, value: Value) -> None:
        data = np.asarray(value.data)
        if value not in self.variables and ((learned := is_learned(value)) or data.nbytes >= VARIABLE_BYTES):
            self.variables[value] = tf.Variable(data, learned, name=plain(value.weight or "") or "constant")

    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Constants stay as they are until they are read, as a kernel is rearranged first.
        return [self._tensor(y) for y in interpret(graph, inputs, lambda constant: constant, self._emit)]

    def _tensor(self, operand: Any) -> Tensor:
        if type(operand) is not Value:
            return operand
        if operand in self.variables:
            return self.variables[operand].read_value()
        return tf.constant(operand.data, operand.dtype)

    def _emit(self, node: Node, *inputs: Any, **attributes: Any) -> list[Tensor]:
        try:
            with tf.name_scope(layer_name(node) or plain(node.name) or node.op):
                results = as_list(self._apply(node, inputs, attributes))
                results = [tf.cast(y, value.dtype) for y, value in zip(results, node.outputs, strict=True)]
            for value, result in zip(node.outputs, results, strict=True):
                result.set_shape(value.known_shape)
                if value.origin and result.graph is self.main:
                    self.origins[result.name.removesuffix(":0")] = value.origin
        except ModelError:
            raise
        except Exception as error:
            raise operators.refusal(node, "TensorFlow", error) from error
        return results

    def _apply(self, node: Node, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        if node.op in operators.WITH_KERNELS:
            x, weight, bias = inputs
            is_stored = type(weight) is Value
            kernel = self._tensor(self._kernel(node)) if is_stored else operators.as_kernel(node, weight)
            return operators.with_kernel(node, self._tensor(x), kernel, self._tensor(bias), _grouped_conv)
        tensors = [self._tensor(operand) for operand in inputs]
        if node.op == "If":
            branches = [
                lambda body=node[key]: self.run(body, tensors[1:]) for key in ("then_branch", "else_branch")
            ]
            return tf.cond(tensors[0], *branches)
        if node.op == "While":
            return self._loop(node["body"], tensors)
        return TABLE[node.op](*tensors, **attributes)

    def _loop(self, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        count = len(body.outputs)
        shapes = [tf.TensorShape(value.known_shape) for value in body.inputs[:count]]

        def step(*state: Tensor) -> list[Tensor]:
            return list(map(tf.ensure_shape, self.run(body, [*state, *inputs[count:]]), shapes))

        start = list(map(tf.ensure_shape, inputs[:count], shapes))
        return tf.while_loop(lambda go_on, *_: go_on, step, start, shapes)
