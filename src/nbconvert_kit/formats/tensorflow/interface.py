"""Works out the inputs and outputs of a graph that has no signature."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nbconvert_kit.formats.tensorflow.analysis.infer import DEQUEUES, infer
from nbconvert_kit.formats.tensorflow.dtypes import plain
from nbconvert_kit.formats.tensorflow.flow import EXITS, Contexts
from nbconvert_kit.formats.tensorflow.graph import MERGES, SWITCHES, Graph, Op, Shape
from nbconvert_kit.formats.tensorflow.repair.dropout import dropouts
from nbconvert_kit.formats.tensorflow.repair.folding import LINEAR
from nbconvert_kit.formats.tensorflow.repair.pruning import purpose
from nbconvert_kit.formats.tensorflow.repair.statistics import FUSED
from nbconvert_kit.formats.tensorflow.signatures import outputs_of

PIPELINES = DEQUEUES | {"IteratorGetNext", "IteratorGetNextSync", "Unstage", "InfeedDequeueTuple"}
_MEASURING = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike"})
_LAYERS = LINEAR | {"BatchMatMul", "BatchMatMulV2", "Einsum"}
_SCALARS_HAVE_SHAPES_SINCE = 22
_KEEPING_SHAPE = frozenset({"Identity", "Cast"})
_BROADCASTING = frozenset({"Add", "AddV2", "Sub", "Mul", "RealDiv"})


def inputs_for(graph: Graph, outputs: Iterable[str], chosen: Sequence[str] = ()) -> tuple[str, ...]:
    """`chosen`, then whatever else must be fed: placeholders, and the tensors that leave a pipeline."""
    outputs, ends = list(outputs), set(chosen)
    needed = graph.needed(outputs, stop=lambda op: op.name in ends or op.kind in PIPELINES)
    found = list(chosen)
    for op in graph.ops.values():
        if op.name in needed and op.kind == "Placeholder":
            found.append(op.name)
        elif op.name in needed and op.kind in PIPELINES:
            for tensor in _tensors(op):
                readers = [
                    r for r in graph.readers.get(tensor, ()) if r.name in needed and r.name not in ends
                ]
                if tensor not in ends and (readers or tensor in outputs):
                    found.append(_last_copy(graph, tensor, needed - ends))
    return tuple(dict.fromkeys(found))


def _last_copy(graph: Graph, tensor: str, needed: set[str]) -> str:
    """People name a pipeline's result with tf.identity, and feed that name."""
    while len(readers := [op for op in graph.readers.get(tensor, ()) if op.name in needed]) == 1:
        if readers[0].kind != "Identity":
            break
        tensor = readers[0].name
    return tensor


def _tensors(op: Op) -> list[str]:
    count = 1 if op.kind in FUSED | MERGES else None
    return [
        op.output(i) for i, (_, _, dtype) in enumerate(outputs_of(op)[:count]) if plain(dtype) is not None
    ]


def _is_named(op: Op) -> bool:
    """Whether someone chose its name. TensorFlow's own are the kind, in one spelling or another."""
    word = re.sub(r"[\d_]", "", op.name.rpartition("/")[2]).lower()
    return word not in re.sub(r"\d", "", op.kind).lower() + " truediv stridedslice stack"


class _Flow:
    """Which sources, each a bit, the values of every operator come from."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        starts = graph.of_kind(PIPELINES | {"Placeholder"})
        self.bits = {tensor: 1 << i for i, tensor in enumerate(t for op in starts for t in _tensors(op))}
        self.values: dict[str, int] = {}
        self.touched: dict[str, int] = {}
        """The same, counting a dependence on shapes too."""
        self.training: set[str] = set()
        for op in graph.order:
            parents = graph.parents[op.name]
            if purpose(op) or not self.training.isdisjoint(parents):
                self.training.add(op.name)
            values = touched = 0
            for tensor, parent in zip(op.inputs, parents, strict=True) if op.kind not in PIPELINES else ():
                values |= self.bits.get(tensor) or self.values.get(parent, 0)
                touched |= self.bits.get(tensor) or self.touched.get(parent, 0)
            self.values[op.name], self.touched[op.name] = 0 if op.kind in _MEASURING else values, touched

    def reaching(self, ops: Iterable[Op]) -> int:
        bits = 0
        for op in ops:
            bits |= 0 if op.name in self.training else self.values[op.name]
        return bits

    def labels(self) -> int:
        """The sources that pass through no layer, settings aside."""
        graph = self.graph
        data = self.reaching(graph.of_kind(_LAYERS)) or self.reaching(
            graph.of_kind({"GatherV2", "ResourceGather"})
        )
        settings = graph.needed([found.scale for found in dropouts(graph)], controls=False)
        others = (
            bit
            for tensor, bit in self.bits.items()
            if tensor not in settings
            and (attrs := graph.source(tensor).attrs).get("shape") != Shape(())
            and attrs.get("dtype") != np.bool_
        )
        return sum(others) & ~data if data else 0


def ranked_outputs(graph: Graph) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The likely outputs, and the next best candidates."""
    flow, contexts = _Flow(graph), Contexts(graph)
    trains = any(purpose(graph.ops[name]) in ("optimizer", "gradient", "loss") for name in flow.training)
    labels = flow.labels() if trains else 0
    awaited = {name for op in graph.ops.values() for name in op.controls}
    sinks, before_loss, leftovers = [], [], []
    for op in graph.ops.values():
        if op.name in flow.training or flow.touched[op.name] & labels or contexts.of_op(op.name):
            continue
        readers = [r for tensor in _tensors(op) for r in graph.readers.get(tensor, ())]
        users = [r for r in readers if r.kind not in _MEASURING and purpose(r) not in ("gradient", "summary")]
        if not users and _tensors(op) and op.name not in awaited and op.kind not in SWITCHES:
            is_result = flow.values[op.name] or (
                flow.touched[op.name] and "/" not in op.name and _is_named(op)
            )
            is_label = graph.source(graph.behind(op.name)).kind in PIPELINES
            (sinks if is_result and not is_label and op.kind not in EXITS else leftovers).append(op)
        elif flow.values[op.name] and any(
            purpose(r) == "loss" or flow.values[r.name] & labels for r in users
        ):
            before_loss.append(op)
    tiers = [sinks, before_loss, [op for op in leftovers if flow.touched[op.name]], leftovers]
    if trains or any(not flow.touched[op.name] and op.kind != "Placeholder" for op in leftovers):
        # The graph was never pruned, so an end is no sign of an output, and a name is.
        tiers[:0] = [list(filter(_is_named, sinks)), list(filter(_is_named, before_loss))]
    best = [tensor for op in next(filter(None, tiers), []) for tensor in _tensors(op)]
    ranked = dict.fromkeys(tensor for tier in tiers[:-1] for op in tier for tensor in _tensors(op))
    return tuple(best), tuple(tensor for tensor in ranked if tensor not in best)


def with_input_ranks(graph: Graph) -> Graph:
    """Give a placeholder of unknown rank the one that its first layer needs."""
    is_old = (graph.producer or 0) < _SCALARS_HAVE_SHAPES_SINCE
    ops = []
    for op in graph.of_kind({"Placeholder"}):
        sizes = op.attrs.get("shape", Shape(None)).sizes
        if sizes is None or (is_old and not sizes):
            passing = _KEEPING_SHAPE | _BROADCASTING if sizes is None else _KEEPING_SHAPE
            ops.append(op.with_attrs(shape=Shape(_needed_shape(graph, op.name, passing) or sizes)))
    return graph.changed(ops) if ops else graph


def _needed_shape(graph: Graph, tensor: str, passing: frozenset[str]) -> tuple[Any, ...] | None:
    def shape_of(name: str) -> Any:
        return getattr(infer(graph.pruned([name])).get(name), "shape", None)

    for _ in range(8):
        readers = [op for op in graph.readers.get(tensor, ()) if op.inputs[0] == tensor]
        for op in readers:
            if op.kind in _LAYERS - {"Conv2DBackpropInput"} and (weights := shape_of(op.inputs[1])):
                if op.kind == "MatMul" and not op.attrs.get("transpose_a"):
                    return (None, weights[bool(op.attrs.get("transpose_b"))])
                if "Conv" in op.kind and op.attrs.get("data_format", "NHWC")[1] != "C":
                    return (*[None] * (len(weights) - 1), weights[-2])
        constant_only = (op for op in readers if all(graph.source(t).kind == "Const" for t in op.inputs[1:]))
        if (step := next((op for op in constant_only if op.kind in passing), None)) is None:
            break
        tensor = step.name
    return None
