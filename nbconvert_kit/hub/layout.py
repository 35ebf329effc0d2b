"""`layout=`: moves the channel axis of a model's inputs and outputs, for every target.

The axis is found by following each tensor to the nearest layer that says where its channels are,
such as a convolution. Sizes can't tell, since any axis may have 3 elements.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Size, TensorSpec, inverse
from nbconvert_kit.core.state import fed_back
from nbconvert_kit.core.translation import Origin, Translation
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto, NodeProto
from nbconvert_kit.hub.topology import reads, refill
from nbconvert_kit.hub.values import all_nodes, attribute_of, info_of

LAYOUTS = ("channels_first", "channels_last")
_CHANNELS_SECOND = {
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv", "GridSample", "RoiAlign", "LRN"),
    *("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool", "MaxUnpool"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "DepthToSpace", "SpaceToDepth"),
}
_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_MIX_AXES = {
    *("MatMul", "Gemm", "Einsum", "GatherND", "LSTM", "GRU", "RNN", "Attention", "If", "Loop", "Scan"),
    *("Shape", "Size", "NonZero", "NonMaxSuppression", "ConstantOfShape"),
}

Axes = tuple[int | None, ...]
"""For each axis of a tensor, the axis of the input or output that it is."""
Permutation = tuple[int, ...]


def with_layout(hub: OnnxFile, layout: str | Mapping[str, str]) -> Translation[OnnxFile]:
    specs = {spec.name: spec for spec in hub.inputs + hub.outputs}
    choices = _choices(layout, specs)
    moves = {}
    notes = []
    for group in _moving_together(hub):
        choice = _common_choice(group, choices)
        if choice is None:
            continue
        found = [
            _permutation(hub.detailed_outline, spec, choice, forwards=spec in hub.inputs) for spec in group
        ]
        permutation = next(filter(None, found), None)
        for spec in group:
            if permutation is None and isinstance(layout, Mapping):
                raise ModelError(
                    f"No convolution, pool or norm shows which axis of {spec} holds the channels, "
                    "so its layout can't be chosen. Leave it out of `layout=`."
                )
            if permutation is None and len(spec.shape or ()) > 2:
                reason = "no convolution, pool or norm shows a channel axis in it"
                notes.append(f"{spec.name} keeps its layout: {reason}.")
            elif permutation and permutation != tuple(sorted(permutation)):
                moves[spec.name] = permutation
                notes.append(f"{spec.name} is now {choice}: {_permuted(spec, permutation).type_text}.")
    origins = {name: Origin(name, permutation) for name, permutation in moves.items()}
    return Translation(transposed(hub, moves) if moves else hub, origins, tuple(notes))


def _moving_together(hub: OnnxFile) -> list[list[TensorSpec]]:
    """Each input or output alone, but exposed state with its next value, which is fed back into it."""
    groups = {spec.name: [spec] for spec in hub.inputs + hub.outputs}
    ranks = {spec.name: len(spec.shape or ()) for spec in hub.inputs + hub.outputs}
    for state, next_value in fed_back(hub).items():
        if ranks[state] == ranks[next_value] and groups.keys() >= {state, next_value}:
            groups[state] += groups.pop(next_value)
    return list(groups.values())


def _common_choice(group: Sequence[TensorSpec], choices: Mapping[str, str]) -> str | None:
    chosen = {choices[spec.name] for spec in group if spec.name in choices}
    if len(chosen) > 1:
        state, next_value = group[:2]
        raise ModelError(f"{next_value.name} is fed back as {state.name}, so give both the same layout.")
    return next(iter(chosen), None)


def _choices(layout: str | Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    if isinstance(layout, Mapping):
        choices = {resolve(name, names, "input or output"): choice for name, choice in layout.items()}
    else:
        choices = dict.fromkeys(names, layout)
    for choice in choices.values():
        if not isinstance(choice, str) or choice not in LAYOUTS:
            raise ModelError(
                f"{choice!r} is no layout. Use 'channels_first' (NCHW) or 'channels_last' (NHWC)."
            )
    return choices


def _permutation(outline: Outline, spec: TensorSpec, layout: str, *, forwards: bool) -> Permutation | None:
    rank = len(spec.shape or ())
    axes = _as_a_layer_sees_it(outline, spec.name, rank, forwards) if rank > 1 else None
    if axes is None:
        return None
    # An axis of size 1 can't be followed through a reshape, but is known once all the others are.
    unplaced = [axis for axis in range(rank) if axis not in axes]
    has_batch = axes[0] == 0 or (rank == len(axes) and 0 in unplaced)
    channels = axes[1]
    if channels is None:
        candidates = [axis for axis in unplaced if axis != 0 or not has_batch]
        if len(candidates) != 1:
            return None
        [channels] = candidates
    order = [axis for axis in range(rank) if axis != channels]
    order.insert(rank if layout == "channels_last" else int(has_batch), channels)
    return tuple(order)


def _as_a_layer_sees_it(outline: Outline, start: str, rank: int, forwards: bool) -> Axes | None:
    """The axes of the nearest tensor whose channels are on axis 1."""
    pending: deque[tuple[str, Axes]] = deque([(start, tuple(range(rank)))])
    seen = {start}
    while pending:
        name, axes = pending.popleft()
        for node in _next_nodes(outline, name, forwards):
            if node.op in _CHANNELS_SECOND:
                if name in (node.inputs[0], node.outputs[0]) and len(axes) > 2:
                    return axes
                continue
            for other, moved in _across(outline, node, name, axes, forwards):
                if other not in seen and sum(axis is not None for axis in moved) > 1:
                    seen.add(other)
                    pending.append((other, moved))
    return None


def _next_nodes(outline: Outline, name: str, forwards: bool) -> Sequence[Node]:
    if forwards:
        return outline.consumers.get(name, ())
    return [outline.producers[name]] if name in outline.producers else []


def _across(
    outline: Outline, node: Node, name: str, axes: Axes, forwards: bool
) -> Iterator[tuple[str, Axes]]:
    """The tensors on the node's other side that still have these axes."""
    moves_first_only = node.op in ("Transpose", "Gather", *_RESHAPES)
    if node.op in _MIX_AXES or (forwards and moves_first_only and name != node.inputs[0]):
        return
    sources = node.inputs[:1] if moves_first_only else node.inputs
    for other in node.outputs if forwards else sources:
        here, there = _shape_of(outline, name), _shape_of(outline, other)
        if node.op == "Transpose":
            order = node.attributes.get("perm") or range(len(axes))[::-1]
            yield other, tuple(axes[axis] for axis in (order if forwards else inverse(order)))
        elif node.op in _RESHAPES:
            if here and there and _sizes_over_one(here) == _sizes_over_one(there):
                long_axes = (axis for axis, size in zip(axes, here, strict=False) if size != 1)
                yield other, tuple(None if size == 1 else next(long_axes) for size in there)
        elif there is None or len(there) == len(axes):
            yield other, axes
        elif node.op == "Gather" and len(there) == len(axes) - 1 and forwards:
            gone = node.attributes.get("axis", 0) % len(axes)
            yield other, axes[:gone] + axes[gone + 1 :]


def _shape_of(outline: Outline, name: str) -> Sequence[Size] | None:
    return outline.tensors[name].shape if name in outline.tensors else None


def _sizes_over_one(shape: Sequence[object]) -> list[object]:
    return [size if isinstance(size, int) else None for size in shape if size != 1]


def _permuted(spec: TensorSpec, permutation: Permutation) -> TensorSpec:
    return replace(spec, shape=tuple((spec.shape or ())[axis] for axis in permutation))


def transposed(hub: OnnxFile, moves: Mapping[str, Permutation]) -> OnnxFile:
    """Each tensor gives its name to its transpose, and takes a new one inside the graph."""
    model = hub.draft()
    graph = model.graph
    nodes = list(all_nodes(graph))
    names = Names(hub.outline.tensors.keys() | {name for node in nodes for name in (node.name, *node.output)})
    inner = {name: names.fresh(name) for name in moves}
    for node in nodes:
        for field in (node.input, node.output):
            field[:] = [inner.get(name, name) for name in field]
    specs = {spec.name: spec for spec in hub.inputs + hub.outputs}
    fed = {spec.name for spec in hub.inputs}
    for info in (*graph.input, *graph.output):
        if info.name in moves:
            info.CopyFrom(info_of(_permuted(specs[info.name], moves[info.name])))
    refill(graph.value_info, [info for info in graph.value_info if info.name not in moves])
    before = [_transpose(name, inner[name], inverse(moves[name]), names) for name in moves if name in fed]
    after = [_transpose(inner[name], name, moves[name], names) for name in moves if name not in fed]
    refill(graph.node, [*before, *graph.node, *after])
    _merge_transposes(graph, set(inner.values()))
    return OnnxFile(model, hub.blobs)


def _transpose(source: str, result: str, permutation: Permutation, names: Names) -> NodeProto:
    order = attribute_of("perm", list(permutation))
    return NodeProto(
        op_type="Transpose", name=names.fresh("layout"), input=[source], output=[result], attribute=[order]
    )


def _merge_transposes(graph: GraphProto, between: set[str]) -> None:
    """A model from a channels-last framework already transposes its ends, and the two cancel."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in between.intersection(reads(node)):
            readers[name].append(node)
    merged = set()
    for first in graph.node:
        pair = [first, *readers.get(first.output[0], ())]
        if len(pair) == 2 and all(node.op_type == "Transpose" and node.attribute for node in pair):
            second = pair[1]
            order = [first.attribute[0].ints[axis] for axis in second.attribute[0].ints]
            second.input[0] = first.input[0]
            second.attribute[0].ints[:] = order
            if order == sorted(order):
                second.op_type = "Identity"
                del second.attribute[:]
            merged.add(first.output[0])
    refill(graph.node, [node for node in graph.node if node.output[0] not in merged])
