"""Gives each tensor the layout that makes transposes move the fewest elements.

The source's own transposes become changes of label. Layouts first flow forwards; then each
transpose that is left is pushed up and down the graph, and stays wherever the total cost is lowest.

Before:  x -> Conv -> Relu -> Conv -> Transpose(0, 2, 3, 1)       with channels first
After:   x -> Transpose(0, 2, 3, 1) -> Conv -> Relu -> Conv       with channels last
"""

import math
from collections import Counter, deque
from collections.abc import Iterable
from functools import partial

from nbconvert_kit.core import progress
from nbconvert_kit.core.context import assigned
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value, current_layer, substituted
from nbconvert_kit.lowering.passes.layout_plans import (
    OUTPUT,
    Layout,
    Plan,
    adapted,
    build_as_planned,
    first_plan,
    natural,
)
from nbconvert_kit.lowering.rebuild import as_list
from nbconvert_kit.lowering.target import Target

_ASSUMED_FREE_SIZE = 32
_CALL_COST = 512
"""What starting any transpose costs, in elements. A reshape that only moves axes of size 1 costs 1."""
_REACH = 64
"""How many nodes one push may change, which keeps the whole search linear."""
_SWEEPS = 3


def assign_layouts(graph: Graph, target: Target) -> Graph:
    solver = _Solver(graph, target)
    solver.flow_forwards()
    for _ in range(_SWEEPS):
        if not solver.sweep():
            break
    return _Rebuilder(solver.plans, target).rebuild(graph)


def _ports(node: Node) -> list[tuple[int, Value]]:
    """The inputs whose layout matters, by position. A constant is stored in any layout for free."""
    if node.op == "Size":
        return []
    return [
        (port, value)
        for port, value in enumerate(node.inputs)
        if value is not None and not value.is_constant and value.rank > 1
    ]


def _planned_maker(value: Value) -> Node | None:
    """The node whose plan gives a value its layout. Only a first output has one."""
    return value.node if value.node and value is value.node.output else None


class _Solver:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.plans = {node: first_plan(node, target) for node in graph.nodes}
        self.ports = {node: _ports(node) for node in graph.nodes}
        self.readers: dict[Value, list[tuple[Node, int]]] = {}
        self.wanted = {value: Counter([natural(value)]) for value in graph.outputs if value.rank > 1}
        """For each value, how many of its readers want each layout."""
        for node, plan in self.plans.items():
            for port, value in self.ports[node]:
                self.readers.setdefault(value, []).append((node, port))
                self.wanted.setdefault(value, Counter())[plan.inputs[port]] += 1

    def stored(self, value: Value) -> Layout:
        maker = _planned_maker(value)
        return natural(value) if maker is None else self.plans[maker].output

    def wanted_layouts(self, value: Value) -> list[Layout]:
        return [layout for layout, readers in self.wanted.get(value, {}).items() if readers > 0]

    def cost(self, value: Value) -> int:
        """What it costs to give each of a value's readers the layout that it wants."""
        return self.cost_of_copies(value, self.wanted_layouts(value))

    def cost_of_copies(self, value: Value, layouts: Iterable[Layout]) -> int:
        stored = self.stored(value)
        copies = [layout for layout in layouts if layout != stored]
        if not copies:
            return 0
        orders = {tuple(axis for axis in layout if value.shape[axis] != 1) for layout in (stored, *copies)}
        transposes = len(orders) - 1
        elements = math.prod(size if type(size) is int else _ASSUMED_FREE_SIZE for size in value.shape)
        return transposes * (elements + _CALL_COST) + len(copies)

    def cost_of_inputs(self, node: Node, plan: Plan) -> int:
        return sum(self.cost_of_copies(value, [plan.inputs[port]]) for port, value in self.ports[node])

    def assign(self, node: Node, plan: Plan) -> None:
        for port, value in self.ports[node]:
            self.wanted[value][self.plans[node].inputs[port]] -= 1
            self.wanted[value][plan.inputs[port]] += 1
        self.plans[node] = plan

    def flow_forwards(self) -> None:
        """Let each node take its inputs as they are stored, as far as it can."""
        for node, ports in self.ports.items():
            best = self.plans[node]
            for port, value in ports:
                if best.inputs[port] != self.stored(value):
                    plan = adapted(node, best, port, self.stored(value), self.target)
                    best = min(best, plan, key=partial(self.cost_of_inputs, node))
            self.assign(node, best)

    def sweep(self) -> bool:
        """Try to push each transpose away, the most costly first. Returns whether any got cheaper."""
        improved = False
        for value in sorted(filter(self.cost, self.wanted), key=self.cost, reverse=True):
            progress.checkpoint()
            for layout in [self.stored(value), *self.wanted_layouts(value)]:
                if self.cost(value):
                    improved |= self.push(value, layout)
        return improved

    def neighbours(self, value: Value) -> list[tuple[Node, int]]:
        maker = _planned_maker(value)
        readers = self.readers.get(value, [])[:_REACH]
        return readers if maker is None else [(maker, OUTPUT), *readers]

    def push(self, start: Value, layout: Layout) -> bool:
        """Spread a layout outwards from one tensor, then undo the steps that followed the lowest cost."""
        pending = deque([(start, layout)])
        old_plans: dict[Node, Plan] = {}
        change = best_change = best_count = 0
        while pending and len(old_plans) < _REACH:
            value, layout = pending.popleft()
            for node, port in self.neighbours(value):
                old = self.plans[node]
                if node in old_plans or old.at(port) == layout:
                    continue
                plan = adapted(node, old, port, layout, self.target)
                if plan == old:
                    continue
                touched = {node.output: plan.output}
                touched.update((operand, plan.inputs[index]) for index, operand in self.ports[node])
                change -= sum(map(self.cost, touched))
                old_plans[node] = old
                self.assign(node, plan)
                change += sum(map(self.cost, touched))
                if change < best_change:
                    best_change, best_count = change, len(old_plans)
                pending += [
                    (other, new) for other, new in touched.items() if other is not value and self.cost(other)
                ]
        for node, old in list(old_plans.items())[best_count:]:
            self.assign(node, old)
        return best_count > 0


class _Rebuilder:
    """Builds each node as its plan says, with a transpose wherever a reader wants another layout."""

    def __init__(self, plans: dict[Node, Plan], target: Target) -> None:
        self.plans, self.target = plans, target
        self._stored: dict[Value, tuple[Value, Layout]] = {}
        self._copies: dict[tuple[Value, Layout], Value] = {}

    def rebuild(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            with assigned(current_layer, node.name):
                results = self._build(node)
            for value, tensor in zip(node.outputs, results, strict=True):
                layout = self.plans[node].output if value is node.output else natural(value)
                self._stored[value] = _with_origin(tensor, value, layout), layout
        outputs = []
        for value in graph.outputs:
            with assigned(current_layer, value.node.name if value.node else ""):
                outputs.append(self._read(value, natural(value)))
        return Graph(graph.inputs, outputs)

    def _build(self, node: Node) -> list[Value]:
        if node.op == "Size":
            tensor, stored = self._as_stored(node.inputs[0])
            return [ops.size_of(tensor, axis=stored.index(node["axis"]))]
        plan = self.plans[node]
        inputs = [
            None if value is None else self._read(value, layout)
            for value, layout in zip(node.inputs, plan.inputs, strict=True)
        ]
        attributes = substituted(node.attributes, self._read)
        attributes |= {key: assign_layouts(body, self.target) for key, body in node.bodies.items()}
        return as_list(build_as_planned(node, plan, inputs, attributes, self.target))

    def _as_stored(self, value: Value) -> tuple[Value, Layout]:
        return self._stored.get(value) or (value, natural(value))

    def _read(self, value: Value, layout: Layout = ()) -> Value:
        if (value, layout) not in self._copies:
            tensor, stored = self._as_stored(value)
            copy = ops.transpose(tensor, [stored.index(axis) for axis in layout])
            self._copies[value, layout] = _with_origin(copy, value, layout)
        return self._copies[value, layout]


def _with_origin(tensor: Value, value: Value, layout: Layout) -> Value:
    """Note that `tensor` holds the source's `value` in this layout."""
    if tensor.origin is None and value.origin is not None:
        tensor.origin = Origin(value.origin.tensor, None if layout == natural(value) else layout)
    return tensor
