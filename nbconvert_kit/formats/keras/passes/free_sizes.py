"""Free sizes, for operations whose shapes must be plain numbers in a Keras file.

No stock operation takes a shape that is computed, but `take` gives a result shaped like its indices.
So each use of a free size becomes a Gather over positions, and positions are counted along a tensor
that has that size. JAX can compile this too, as it knows every shape when it traces.
"""

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Attribute, Dim, Graph, Node, Shape, Value
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.sizes import dim, is_size, quotient, same, same_shape


def without_computed_shapes(graph: Graph) -> Graph:
    """The last rewrite: it leaves operators that only the Keras writer knows."""
    graph = Rewriter(_by_positions)(graph)
    for node in graph.nodes:
        if node.op == "Reshape" and _has_free_size(node):
            plain = _plain_reshape(node)
            assert plain, "the others have become gathers"
            op, attributes = plain
            node.become(op, node.inputs, attributes)
        elif node.op == "Range" and node.inputs[0].op == "Size":
            size = node.inputs[0].node
            node.become("Positions", size.inputs, size.attributes)
        elif node.op == "Resize" and whole_factors(node):
            node.become("UpSample", node.inputs, {"factors": whole_factors(node), "mode": node["mode"]})
    return Graph(graph.inputs, graph.outputs)


def whole_factors(resize: Node) -> tuple[int, ...] | None:
    """By how much a Resize enlarges each axis, if it does what Keras's UpSampling2D does."""
    repeats_pixels = resize["mode"] == "nearest" and resize["coordinates"] == "asymmetric"
    if resize["coordinates"] != "half_pixel" and not repeats_pixels:
        return None
    shape = resize.inputs[0].shape
    sizes = shape[1:3] if resize["channels_last"] else shape[2:]
    factors = []
    for before, after in zip(sizes, resize["sizes"], strict=True):
        factor = quotient([after], [before])
        if type(factor) is not int or not factor or not same(dim(before * factor), after):
            return None
        factors.append(factor)
    return tuple(factors)


def _has_free_size(node: Node) -> bool:
    size_lists = [setting for setting in node.attributes.values() if type(setting) is tuple]
    return any(Value in map(type, sizes) for sizes in size_lists)


def _by_positions(node: Node) -> Value | list[Value] | None:
    if node.op == "TopK" and node.inputs[1].data is None:
        x, count = node.inputs
        ranked = ops.top_k(x, x.shape[-1])
        return [ops.gather(result, _positions(count), axis=x.rank - 1) for result in ranked]
    if node.op == "Range":
        return _positions(node.inputs[0]) if node.inputs[0].op in ("Mul", "Add") else None
    if node.op not in _REWRITES or not _has_free_size(node):
        return None
    return _REWRITES[node.op](node, node.inputs[0])


def _positions(count: Dim) -> Value:
    """0, 1, ..., count - 1. For a sum or a product of sizes, they are made from those of its terms."""
    count = dim(count)
    if type(count) is int or count.op not in ("Mul", "Add") or not all(map(is_size, count.node.inputs)):
        return ops.arange(count)
    first, second = map(dim, count.node.inputs)
    if count.op == "Add":
        return ops.concat(_positions(first), _positions(second) + first, axis=0)
    return ops.reshape(_grid((first, second)), [count])


def _grid(shape: Shape) -> Value:
    """The row-major position of each element."""
    grid, *lines = (ops.along(_positions(size), axis, len(shape)) for axis, size in enumerate(shape))
    for size, line in zip(shape[1:], lines, strict=True):
        grid = grid * size + line
    return grid


def _unit_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)


def _plain_reshape(node: Node) -> tuple[str, dict[str, Attribute]] | None:
    """A reshape with several free sizes that Keras has an operation for."""
    before, after = node.inputs[0].shape, node.output.shape
    if same_shape([size for size in before if size != 1], [size for size in after if size != 1]):
        return "MoveUnitAxes", {"removed": _unit_axes(before), "added": _unit_axes(after)}
    rest = node.output.known_shape[1:]
    if same(before[0], after[0]) and rest.count(None) < 2:
        return "ReshapeSamples", {"shape": tuple(-1 if size is None else size for size in rest)}
    return None


def _reshape(node: Node, x: Value) -> Value | None:
    return None if _plain_reshape(node) else ops.gather(ops.flatten(x), _grid(node["shape"]), axis=0)


def _expand(node: Node, x: Value) -> Value:
    return _expanded(x, node["shape"])


def _expanded(x: Value, shape: Shape) -> Value:
    for axis, (before, after) in enumerate(zip(x.shape, shape, strict=True)):
        if not same(before, after):
            last = ops.scalar(dim(before - 1))  # 0 if the axis is broadcast
            x = ops.gather(x, ops.minimum(_positions(after), last), axis=axis)
    return x


def _slice(node: Node, x: Value) -> Value:
    for axis, (start, end, step) in enumerate(zip(node["starts"], node["ends"], node["steps"], strict=True)):
        size = x.shape[axis]
        if type(start) is int and type(end) is not Value:
            x = ops.slice_axis(x, axis, start, end, step)
        elif type(start) is int and type(size) is int and start >= 0 and is_size(end):
            x = ops.gather(x, ops.slice_axis(_positions(end), 0, start, size, step), axis=axis)
        else:
            first = _within(start, size)
            last = size if end is None else _within(end, size)
            count = ops.maximum(ops.scalar(dim((last - first + (step - 1)) // step)), 0)
            x = ops.gather(x, ops.arange(count) * step + first, axis=axis)
    return x


def _within(bound: Dim, size: Dim) -> Value:
    """A slice's bound as Python reads it: from the end if it is negative, and never outside."""
    bound, size = ops.scalar(bound), ops.scalar(size)
    return ops.minimum(ops.maximum(ops.where(bound < 0, bound + size, bound), 0), size)


def _pad(node: Node, x: Value) -> Value:
    fill = ops.full((1,) * x.rank, node["value"], x.dtype)
    for axis, amounts in enumerate(zip(node["before"], node["after"], strict=True)):
        if any(amount != 0 for amount in amounts):
            shapes = [(*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in amounts]
            low, high = (_expanded(fill, shape) for shape in shapes)
            x = ops.concat(low, x, high, axis=axis)
    return x


_REWRITES = {"Reshape": _reshape, "Expand": _expand, "Slice": _slice, "Pad": _pad}
