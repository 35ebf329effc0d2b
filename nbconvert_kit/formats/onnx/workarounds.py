"""Writes around what onnxruntime gets wrong: rewrites of its optimizer, and kernels of older releases.

Each was found by running a graph with the optimizer on and off, in several releases.
Every workaround is exact.
"""

from collections.abc import Callable, Iterator

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.hub.draft import Draft, become
from nbconvert_kit.hub.integer_kernels import as_unsigned, may_saturate
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opsets import opset_of
from nbconvert_kit.hub.proto import GraphProto, NodeProto, TensorProto
from nbconvert_kit.hub.quantized.folding import with_stored_integers
from nbconvert_kit.hub.topology import title
from nbconvert_kit.hub.values import all_nodes, attributes_of, drop_attributes, set_attribute

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_MOVING = ("Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""The optimizer carries quantization through these."""


class _Original:
    """What the workarounds ask of the model as it was before any of them."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.nodes = list(all_nodes(file.proto.graph))
        # A name that two branches each define is left unknown.
        producers = {node.output[0]: node for node in self.nodes if node.output}
        self._producers = {name: node for name, node in producers.items() if file.definitions[name] == 1}

    def producer(self, name: str, op: str, *, through: tuple[str, ...] = ("Identity",)) -> NodeProto | None:
        """The node that makes this tensor, looking back past the operators in `through`, if it is an `op`."""
        node = self._producers.get(name)
        while node is not None and node.op_type in through:
            node = self._producers.get(node.input[0])
        return node if node is not None and node.op_type == op and not node.domain else None

    def constant(self, name: str) -> Array | None:
        while name in self._producers and self._producers[name].op_type == "Identity":
            name = self._producers[name].input[0]
        return self.file.constant(name)

    def is_dequantized(self, name: str) -> bool:
        return self.producer(name, "DequantizeLinear", through=_MOVING) is not None


Edit = Callable[[Draft, GraphProto, NodeProto], None]
Workaround = Callable[[_Original, NodeProto], Edit | None]
"""Gives the edit that this node needs, if it needs one."""


def with_workarounds(file: OnnxFile) -> tuple[OnnxFile, list[str]]:
    """The model, and a note for each kind of change."""
    file = with_stored_integers(file)
    graph = _Original(file)
    needed = list(_needed_edits(graph))
    if not needed:
        return file, []
    draft = Draft(file)
    placed = draft.nodes()
    names_by_purpose: dict[str, list[str]] = {}
    for index, edit, purpose in needed:
        edit(draft, *placed[index])
        names_by_purpose.setdefault(purpose, []).append(title(graph.nodes[index]))
    notes = [
        f"Restated {counted(len(names), 'node')} ({listed(names, 3)}) so that {purpose}."
        for purpose, names in names_by_purpose.items()
    ]
    return draft.finish(), notes


def _needed_edits(graph: _Original) -> Iterator[tuple[int, Edit, str]]:
    for index, node in enumerate(graph.nodes):
        for ops, workaround, purpose in _WORKAROUNDS:
            edit = workaround(graph, node) if node.op_type in ops and not node.domain else None
            if edit is not None:
                yield index, edit, purpose


def _barrier(position: int) -> Edit:
    """The maximum of one tensor is a copy that the optimizer neither removes nor fuses across."""

    def edit(draft: Draft, graph: GraphProto, node: NodeProto) -> None:
        node.input[position] = draft.add(graph, "Max", node.input[position])

    return edit


def _signed_weights(graph: _Original, node: NodeProto) -> Edit | None:
    """int8 weights become uint8, with a zero point 128 higher."""
    dequantize = graph.producer(node.input[1], "DequantizeLinear", through=())
    if dequantize is None or not graph.is_dequantized(node.input[0]):
        return None
    stored = _stored_integers(graph, dequantize)
    zero_point = _zero_point(graph, dequantize)
    if stored is None or zero_point is None or not may_saturate(stored, node):
        return None

    def edit(draft: Draft, owner: GraphProto, node: NodeProto) -> None:
        inputs = as_unsigned(stored), dequantize.input[1], as_unsigned(zero_point)
        node.input[1] = draft.add(owner, "DequantizeLinear", *inputs, **attributes_of(dequantize))

    return edit


def _stored_integers(graph: _Original, dequantize: NodeProto) -> Array | None:
    """In a branch, training with quantization leaves float weights behind a QuantizeLinear."""
    quantize = graph.producer(dequantize.input[0], "QuantizeLinear")
    if quantize is None:
        return graph.constant(dequantize.input[0])
    real, scale = map(graph.constant, quantize.input[:2])
    zero_point = graph.constant(quantize.input[2]) if any(quantize.input[2:]) else None
    if real is None or scale is None or zero_point is None or zero_point.dtype != np.int8 or scale.ndim > 1:
        return None
    steps = np.rint(real / _along_axis(scale, quantize, real.ndim))
    steps = steps + _along_axis(zero_point, quantize, real.ndim)
    return steps.clip(-128, 127).astype(np.int8)


def _zero_point(graph: _Original, dequantize: NodeProto) -> Array | None:
    if any(dequantize.input[2:]):
        return graph.constant(dequantize.input[2])
    scale = graph.constant(dequantize.input[1])
    return None if scale is None else np.zeros(scale.shape, np.int8)


def _along_axis(values: Array, node: NodeProto, rank: int) -> Array:
    """A quantizing node's scale or zero point, in a shape that broadcasts."""
    if values.size == 1:
        return values.reshape(())
    axis = attributes_of(node).get("axis", 1) % rank
    return values.reshape(-1, *[1] * (rank - axis - 1))


def _weights_alone_quantized(graph: _Original, node: NodeProto) -> Edit | None:
    """Plain arithmetic, which is folded on loading, expands the weights in place of DequantizeLinear."""
    position = 0 if node.op_type == "Gather" else 1
    dequantize = graph.producer(node.input[position], "DequantizeLinear", through=())
    if dequantize is None or graph.is_dequantized(node.input[1 - position]):
        return None
    stored, scale = map(graph.constant, dequantize.input[:2])
    zero_point = _zero_point(graph, dequantize)
    if stored is None or scale is None or zero_point is None or stored.dtype not in (np.int8, np.uint8):
        return None
    if scale.ndim > 1 or attributes_of(dequantize).get("output_dtype"):
        return None

    def edit(draft: Draft, owner: GraphProto, node: NodeProto) -> None:
        steps = draft.add(owner, "Cast", dequantize.input[0], to=scale.dtype)
        if zero_point.any():
            offset = _along_axis(zero_point.astype(scale.dtype), dequantize, stored.ndim)
            steps = draft.add(owner, "Sub", steps, offset)
        node.input[position] = draft.add(owner, "Mul", steps, _along_axis(scale, dequantize, stored.ndim))

    return edit


def _table_in_blocks(graph: _Original, node: NodeProto) -> Edit | None:
    """onnxruntime's own operator expands only the rows that it looks up."""
    dequantize = graph.producer(node.input[0], "DequantizeLinear", through=())
    if dequantize is None or attributes_of(node).get("axis") or dequantize.input[0] not in graph.file.stored:
        return None
    table, settings = graph.file.stored[dequantize.input[0]], attributes_of(dequantize)
    block = settings.get("block_size", 0)
    is_in_rows = len(table.dims) == 2 and settings.get("axis", 1) == 1
    if table.data_type != TensorProto.INT4 or not is_in_rows or block not in (16, 32, 64, 128, 256):
        return None

    def edit(draft: Draft, owner: GraphProto, node: NodeProto) -> None:
        become(node, "GatherBlockQuantized", dequantize.input[0], node.input[1], *dequantize.input[1:])
        node.domain = "com.microsoft"
        set_attribute(node, "block_size", block)

    return edit


def _float_layer_among_integers(graph: _Original, node: NodeProto) -> Edit | None:
    is_between = graph.is_dequantized(node.input[0]) and not graph.is_dequantized(node.input[1])
    return _barrier(0) if is_between else None


def _requantization(graph: _Original, node: NodeProto) -> Edit | None:
    """Two pairs of QuantizeLinear and DequantizeLinear in a row are merged into one with other steps."""
    dequantize = graph.producer(node.input[0], "DequantizeLinear")
    if dequantize is None or graph.producer(dequantize.input[0], "QuantizeLinear") is None:
        return None
    earlier, later = (graph.constant(pair.input[1]) for pair in (dequantize, node))
    has_same_scale = earlier is not None and later is not None and np.array_equal(earlier, later)
    return None if has_same_scale else _barrier(0)


def _padded_pool(graph: _Original, node: NodeProto) -> Edit | None:
    """Some releases merge zeros from a Pad into the pool's own padding, which a maximum ignores."""
    pad = graph.producer(node.input[0], "Pad", through=("Identity", "Cast", "Transpose"))
    if pad is None or attributes_of(pad).get("mode", "constant") != "constant":
        return None
    filling = graph.constant(pad.input[2]) if any(pad.input[2:]) else None
    if filling is not None and filling.any():
        return None
    is_harmless = node.op_type == "AveragePool" or graph.producer(pad.input[0], "Relu", through=_MOVING)
    if is_harmless and not attributes_of(node).get("ceil_mode"):
        return None
    spec = graph.file.tensor_specs.get(node.input[0])
    has_max_kernel = spec is None or spec.dtype not in (np.int8, np.uint8)
    return _barrier(0) if has_max_kernel else None


def _overhanging_average(graph: _Original, node: NodeProto) -> Edit | None:
    """Older releases count as padding the part of a window that `ceil_mode` lets hang over the end."""
    attributes = attributes_of(node)
    if not attributes.get("ceil_mode") or not attributes.get("count_include_pad"):
        return None
    kernel = attributes["kernel_shape"]
    pads = attributes.get("pads", [0] * 2 * len(kernel))
    before, after = pads[: len(kernel)], pads[len(kernel) :]
    strides = attributes.get("strides", [1] * len(kernel))
    # A window that starts in the pool's own padding is dropped, and one that starts in a Pad's is not.
    may_start_in_padding = any(
        pad and pad + stride > size for pad, stride, size in zip(after, strides, kernel, strict=False)
    )
    is_same = attributes.get("auto_pad", "").startswith("SAME")
    if is_same or may_start_in_padding or opset_of(graph.file.proto) < 11:  # when Pad came to take inputs
        return None

    def edit(draft: Draft, owner: GraphProto, node: NodeProto) -> None:
        drop_attributes(node, "count_include_pad", "pads")
        if any(pads):
            node.input[0] = draft.add(
                owner, "Pad", node.input[0], np.array([0, 0, *before, 0, 0, *after], np.int64)
            )
            _barrier(0)(draft, owner, node)

    return edit


def _integer_reciprocal(graph: _Original, node: NodeProto) -> Edit | None:
    """`1 / a * b` becomes `b / a`, also for integers."""
    for position, name in enumerate(node.input):
        divide = graph.producer(name, "Div")
        dividend = graph.constant(divide.input[0]) if divide else None
        if dividend is None or dividend.dtype not in (np.int32, np.int64):
            continue
        if (dividend == 1).all() and opset_of(graph.file.proto) >= 12:  # when Max came to take integers
            return _barrier(position)
    return None


def _other_power(graph: _Original, node: NodeProto) -> Edit | None:
    """The mean of any power is taken for the variance in a layer normalization."""
    power = graph.producer(node.input[0], "Pow")
    exponent = graph.constant(power.input[1]) if power else None
    return _barrier(0) if exponent is not None and (exponent != 2).any() else None


_WORKAROUNDS: tuple[tuple[tuple[str, ...], Workaround, str], ...] = (
    (_PRODUCTS, _signed_weights, "int8 sums don't saturate on x86 processors without VNNI"),
    (("Gemm", "MatMul"), _weights_alone_quantized, "onnxruntime doesn't quantize their float inputs"),
    (("Gather",), _weights_alone_quantized, "onnxruntime expands their tables once, and not on every call"),
    (("Gather",), _table_in_blocks, "onnxruntime doesn't expand their whole tables on every call"),
    (
        ("Conv", "ConvTranspose", "Gemm"),
        _float_layer_among_integers,
        "onnxruntime leaves their weights float",
    ),
    (("QuantizeLinear",), _requantization, "onnxruntime keeps both of two roundings in a row"),
    (("MaxPool", "AveragePool"), _padded_pool, "onnxruntime keeps the zeros that are padded before a pool"),
    (("AveragePool",), _overhanging_average, "older onnxruntime divides a last window's sum rightly"),
    (("Mul",), _integer_reciprocal, "onnxruntime keeps an integer division where it is"),
    (("ReduceMean",), _other_power, "onnxruntime doesn't take another power for a square"),
)
