"""Frees the batch size of a model that was exported for one sample.

The new graph computes the old one for each sample, whatever the old one did with its axis of size 1.
Every tensor that depends on a sample gets the batch as its first axis: in place of its own first
axis if that has size 1 and the operator leaves it alone, or else as an extra axis in front of it.

    [1, 3, 8, 8] -> [batch, 3, 8, 8]        [3, 64] -> [batch, 3, 64]
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from nbconvert_kit.core.context import assigned
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import (
    BUILDERS,
    Attribute,
    Dim,
    Graph,
    Node,
    NodeInput,
    Shape,
    UnsupportedError,
    Value,
    current_layer,
    substituted,
)
from nbconvert_kit.lowering.rebuild import as_list

NOTE = "The batch size was 1 and is now free: each sample is computed as before."
_NEUTRAL = {"starts": 0, "ends": None, "steps": 1, "before": 0, "after": 0, "repeats": 1}
"""What leaves an axis as it is, for each attribute that has an entry for every axis."""
_ALONG_AXES = {
    *("Softmax", "LayerNorm", "BatchNorm", "CumSum", "ArgMax", "ArgMin", "Reverse", "Concat", "Transpose"),
    *("Slice", "Pad", "Tile", "Expand", "Dense", "TopK", *ops.REDUCTIONS),
}

Attributes: TypeAlias = dict[str, Attribute]
Replacement: TypeAlias = NodeInput
"""What stands for an old value: a `_Batched`, or a plain Value that all samples share."""


class _Batched(NamedTuple):
    value: Value
    has_extra_axis: bool

    def view(self, *, extra_axis: bool) -> Value:
        if extra_axis == self.has_extra_axis:
            return self.value
        return ops.unsqueeze(self.value, 1) if extra_axis else ops.squeeze(self.value, 1)


def with_free_batch(graph: Graph, input_count: int | None = None) -> Graph | None:
    """None unless every input and output starts with an axis of size 1.

    Scalar inputs serve all samples, and so do any after the first `input_count`.
    """
    per_sample = [value for value in graph.inputs[:input_count] if value.rank]
    if not per_sample or not all(map(_starts_with_one, (*per_sample, *graph.outputs))):
        return None
    batch: Dim | None = None
    replacements: dict[Value, Replacement] = {}
    for old in per_sample:
        value = Value(old.dtype, (batch, *old.known_shape[1:]))
        value.origin = old.origin
        batch = value.shape[0]  # read from the first input, and shared by the others
        replacements[old] = _Batched(value, has_extra_axis=False)
    try:
        for node in graph.nodes:
            _replay(node, replacements, batch)
    except UnsupportedError:
        return None
    inputs = [replacements[old].value if old in replacements else old for old in graph.inputs]
    outputs = [_with_batch(replacements.get(old, old), batch, extra_axis=False) for old in graph.outputs]
    return Graph(inputs, outputs)


def _starts_with_one(value: Value) -> bool:
    return value.known_shape[:1] == (1,)


def _prefixed(first: Attribute, entries: Shape, extra_axis: bool) -> Shape:
    """Entries for each old axis, with one for the batch in front of them or in place of the first."""
    return (first, *entries) if extra_axis else (first, *entries[1:])


def _replay(node: Node, replacements: dict[Value, Replacement], batch: Dim) -> None:
    inputs = [replacements.get(value, value) for value in node.inputs]
    attributes = substituted(node.attributes, lambda value: _shared(replacements.get(value, value)))
    with assigned(current_layer, node.name):
        if any(isinstance(operand, _Batched) for operand in inputs):
            results = _for_each_sample(node, inputs, attributes, batch)
        else:
            results = as_list(BUILDERS[node.op](*inputs, **attributes))
    for old, result in zip(node.outputs, results, strict=True):
        replacements[old] = result
        if isinstance(result, _Batched) and not result.has_extra_axis and result.value.origin is None:
            result.value.origin = old.origin


def _shared(operand: Replacement) -> Value:
    if isinstance(operand, _Batched):
        raise UnsupportedError("needs a size or a weight that differs from sample to sample")
    return operand


def _with_batch(operand: Replacement, batch: Dim, *, extra_axis: bool) -> Value:
    """With a batch axis, even if it is the same for all samples."""
    if isinstance(operand, _Batched):
        return operand.view(extra_axis=extra_axis)
    return ops.expand(operand, _prefixed(batch, operand.shape, extra_axis))


def _for_each_sample(
    node: Node, inputs: Sequence[Replacement], attributes: Attributes, batch: Dim
) -> Sequence[Replacement]:
    if node.op == "Size":
        return [ops.scalar(inputs[0].view(extra_axis=True).shape[1 + node["axis"]])]
    if node.op == "Reshape":
        extra_axis = not _starts_with_one(node.output)
        shape = _prefixed(batch, attributes["shape"], extra_axis)
        return [_Batched(ops.reshape(inputs[0].value, shape), extra_axis)]
    if node.op in ops.ELEMENTWISE or node.op == "MatMul":
        return [_broadcast(node, inputs, attributes)]
    if node.op in _ALONG_AXES:
        return _along_axes(node, inputs, attributes, batch)
    if node.op in ops.SPATIAL:
        return [_spatial(node, inputs, attributes, batch)]
    if node.op == "Gather":
        return [_gather(node, inputs[0], inputs[1], batch)]
    if node.op == "Recurrent":
        return _recurrent(inputs, attributes, batch)
    raise UnsupportedError("can't be applied to each sample")


def _broadcast(node: Node, inputs: Sequence[Replacement], attributes: Attributes) -> _Batched:
    rank = node.output.rank
    multiplies_first_axis = node.op == "MatMul" and rank == 2
    extra_axis = multiplies_first_axis or not _starts_with_one(node.output)
    operands = []
    for old, operand in zip(node.inputs, inputs, strict=True):
        if not isinstance(operand, _Batched):
            operands.append(ops.unsqueeze(operand, 0) if extra_axis and old.rank else operand)
        elif old.rank:
            operands.append(operand.view(extra_axis=extra_axis))
        else:  # one number for each sample
            operands.append(ops.along(operand.value, 0, rank + 1 if extra_axis else rank))
    return _Batched(BUILDERS[node.op](*operands, **attributes), extra_axis)


def _along_axes(
    node: Node, inputs: Sequence[Replacement], attributes: Attributes, batch: Dim
) -> list[_Batched]:
    data_count = len(inputs) if node.op == "Concat" else 1  # any further inputs are weights or counts
    keeps_first_axis = all(map(_starts_with_one, (*node.inputs[:data_count], *node.outputs)))
    extra_axis = _acts_on_first_axis(node) or not keeps_first_axis
    data = [_with_batch(operand, batch, extra_axis=extra_axis) for operand in inputs[:data_count]]
    shifted = {key: _shifted(key, setting, batch, extra_axis) for key, setting in attributes.items()}
    results = BUILDERS[node.op](*data, *map(_shared, inputs[data_count:]), **shifted)
    return [_Batched(result, extra_axis) for result in as_list(results)]


def _acts_on_first_axis(node: Node) -> bool:
    if node.op == "TopK":
        return node.output.rank == 1
    if node.op == "Transpose":
        return bool(node["perm"][0])
    return node.attributes.get("axis") == 0 or 0 in node.attributes.get("axes", ())


def _shifted(key: str, setting: Attribute, batch: Dim, extra_axis: bool) -> Attribute:
    """An attribute, for operands that have the batch as their first axis."""
    if key == "shape":
        return _prefixed(batch, setting, extra_axis)
    if key in _NEUTRAL:
        return _prefixed(_NEUTRAL[key], setting, extra_axis)
    if not extra_axis:
        return setting
    if key == "axis":
        return setting + 1
    if key == "axes":
        return tuple(axis + 1 for axis in setting)
    if key == "perm":
        return (0, *(axis + 1 for axis in setting))
    return setting


def _spatial(node: Node, inputs: Sequence[Replacement], attributes: Attributes, batch: Dim) -> _Batched:
    """The samples join the operator's own batch axis."""
    weights = [_shared(operand) for operand in inputs[1:]]
    images = inputs[0].view(extra_axis=True)
    result = BUILDERS[node.op](ops.flatten(images, 0, 2), *weights, **attributes)
    if _starts_with_one(node.output):
        return _Batched(result, has_extra_axis=False)
    return _Batched(ops.reshape(result, (batch, images.shape[1], *result.shape[1:])), has_extra_axis=True)


def _gather(node: Node, table: Replacement, indices: Replacement, batch: Dim) -> _Batched:
    axis = node["axis"]
    if not isinstance(indices, _Batched):
        extra_axis = axis == 0 or not _starts_with_one(node.output)
        found = ops.gather(table.view(extra_axis=extra_axis), indices, axis=axis + 1 if extra_axis else axis)
        return _Batched(found, extra_axis)
    if not isinstance(table, _Batched) and axis == 0:
        return _Batched(ops.gather(table, indices.value, axis=0), indices.has_extra_axis)
    positions = indices.view(extra_axis=True)
    if isinstance(table, _Batched):
        # With the batch merged into the axis, each sample's positions start where its own part does.
        tables = ops.move_axis(table.view(extra_axis=True), 0, axis)
        starts = ops.along(ops.arange(batch) * tables.shape[axis + 1], 0, positions.rank)
        table = ops.flatten(tables, axis, axis + 2)
        positions = ops.cast(positions, starts.dtype) + starts
    return _Batched(ops.move_axis(ops.gather(table, positions, axis=axis), axis, 0), has_extra_axis=True)


def _recurrent(inputs: Sequence[Replacement], attributes: Attributes, batch: Dim) -> list[_Batched]:
    """The samples join the layer's own batch axis, which follows the steps."""
    data = _with_batch(inputs[0], batch, extra_axis=True)
    _, step_count, own_batch, _ = data.shape
    steps = ops.flatten(ops.move_axis(data, 0, 1), 1, 3)
    state = [ops.flatten(_with_batch(operand, batch, extra_axis=True), 0, 2) for operand in inputs[4:]]
    sequence, *last = ops.recurrent(steps, *map(_shared, inputs[1:4]), *state, **attributes)
    state_shape = (batch, own_batch, sequence.shape[2])
    results = [ops.move_axis(ops.reshape(sequence, (step_count, *state_shape)), 1, 0)]
    results += [ops.reshape(value, state_shape) for value in last]
    return [_Batched(value, has_extra_axis=True) for value in results]
