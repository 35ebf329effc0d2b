"""The shape of every value in a graph with free sizes, at one example of its inputs' shapes.

A TFLite file stores a number for each free size. Android's interpreter allocates with those as it opens the
file, and microcontrollers and compilers never work them out again. So they must fit each other.
"""

from collections.abc import Sequence

from nbconvert_kit.lowering.graph import BUILDERS, Graph, Node, UnsupportedError, Value, substituted
from nbconvert_kit.lowering.rebuild import as_list

Shape = tuple[int, ...]

_TRIAL_SIZES = (1, 32, 64, 224, 256)
"""For inputs without an example. Few image networks run at a size of 1."""
_LONGEST_VECTOR_OF_SIZES = 64


def example_shapes(graph: Graph, inputs: Sequence[Shape | None]) -> dict[Value, Shape]:
    """For each value with a free size, in branches and loops too. An input's shape is None if unknown."""
    is_settled = all(shape or value.is_static for value, shape in zip(graph.inputs, inputs, strict=True))
    trials = []
    for size in _TRIAL_SIZES:
        shapes = [shape or _at_size(value, size) for value, shape in zip(graph.inputs, inputs, strict=True)]
        trial = _Trial(graph, shapes)
        trials.append(trial)
        if is_settled or not trial.failures:
            break
    return min(trials, key=lambda trial: trial.failures).shapes


def _at_size(value: Value, size: int) -> Shape:
    """A free first axis is taken to be the batch."""
    defaults = (1, *[size] * value.rank)
    return tuple(defaults[axis] if known is None else known for axis, known in enumerate(value.known_shape))


class _Trial:
    """Builds each node that depends on a free size again on fixed sizes, to see the shapes that result."""

    def __init__(self, graph: Graph, inputs: Sequence[Shape]) -> None:
        self.shapes: dict[Value, Shape] = {}
        self.failures = 0
        """How many nodes can't run at these sizes."""
        pairs = zip(graph.inputs, inputs, strict=True)
        self._follow(graph, [Value(value.dtype, shape) for value, shape in pairs])

    def _follow(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        pinned: dict[Value, Value] = {}
        self._pin(graph.inputs, inputs, pinned)
        for node in graph.nodes:
            is_affected = not pinned.keys().isdisjoint(node.reads())
            has_free_sizes = not all(value.is_static for value in node.outputs)
            if is_affected or has_free_sizes or node.op in ("If", "While"):
                self._pin(node.outputs, self._results(node, pinned), pinned)
        return [pinned.get(value, value) for value in graph.outputs]

    def _pin(self, values: Sequence[Value], results: Sequence[Value], pinned: dict[Value, Value]) -> None:
        for value, result in zip(values, results, strict=True):
            if result.data is not None and result.data.size <= _LONGEST_VECTOR_OF_SIZES:
                pinned[value] = result
            elif not value.is_static:
                # A size that depends on the data, such as the number of boxes found, is stored as 1.
                sizes = [1 if size is None else size for size in result.known_shape]
                pinned[value] = Value(value.dtype, sizes)
            if not value.is_static:
                self.shapes[value] = pinned[value].shape

    def _results(self, node: Node, pinned: dict[Value, Value]) -> Sequence[Value]:
        def current(value: Value) -> Value:
            return pinned.get(value, value)

        inputs = [*map(current, node.inputs)]
        if node.op == "If":
            self._follow(node["else_branch"], inputs[1:])
            return [_without_data(value) for value in self._follow(node["then_branch"], inputs[1:])]
        if node.op == "While":
            state = [_without_data(value) for value in inputs[: len(node.outputs)]]
            self._follow(node["body"], state + inputs[len(state) :])
            return state
        attributes = substituted(node.attributes, current)
        try:
            results = as_list(BUILDERS[node.op](*inputs, **attributes))
        except (UnsupportedError, ValueError):  # the second is NumPy's, from folding constants
            self.failures += 1
            return node.outputs
        if any(size is not None and size < 0 for value in results for size in value.known_shape):
            self.failures += 1
            return node.outputs
        return results


def _without_data(value: Value) -> Value:
    return Value(value.dtype, value.known_shape)
