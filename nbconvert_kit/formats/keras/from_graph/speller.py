"""Spells nodes in Keras's functional API, with the same layers and operations that a `.keras` file gets."""

from functools import partial

import numpy as np

from nbconvert_kit.codegen import constants, names, patterns
from nbconvert_kit.codegen.expressions import (
    Expression,
    Member,
    Setting,
    Variable,
    call,
    formula,
    per_axis,
    width,
)
from nbconvert_kit.codegen.spelling import Facts, Spelled, Speller
from nbconvert_kit.codegen.statements import Assignment, Statement
from nbconvert_kit.formats.keras.from_graph import layers, operators
from nbconvert_kit.formats.keras.from_graph.layers import Layer
from nbconvert_kit.formats.keras.from_graph.terms import Term
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import BOOL, FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.learned_weights import WITH_KERNELS
from nbconvert_kit.lowering.matching import match, op

LAYER_NAME = "__layer_name__"
"""Stands in a constructor for the name that the printer gives the layer."""

_POSITIONAL = (
    *("filters", "units", "input_dim", "output_dim"),
    *("kernel_size", "pool_size", "dims", "target_shape"),
)
_DEFAULTS = {
    **dict.fromkeys(("use_bias", "trainable", "scale", "center"), True),
    **dict.fromkeys(("dilation_rate", "groups", "depth_multiplier"), 1),
    "padding": "valid",
    "data_format": "channels_last",
    "dtype": "float32",
    "axis": -1,
    "epsilon": 1e-3,
    "keepdims": False,
    "max_value": None,
    "interpolation": "nearest",
}
_WIDTHS = ("filters", "units", "input_dim", "output_dim", "groups")
_PER_AXIS = ("kernel_size", "strides", "dilation_rate", "pool_size", "size")
_KINDS = {"Dense": "linear", "BatchNormalization": "bn", "LayerNormalization": "norm", "SimpleRNN": "rnn"}
_KEEPING_DTYPE = {
    *("Cast", "Reshape", "ReshapeSamples", "MoveUnitAxes"),
    *("Transpose", "Slice", "Gather", "Expand"),
}
"""After any other operation, Keras may have chosen another type than the graph's, unless that is float32."""
_TO_BATCH = op("Gather", "x", op("Min", op("Positions", "batch", name="positions"), "last"))
_SWAP_HEADS = (0, 2, 1, 3)


class KerasSpeller(Speller):
    def __init__(self, graph: Graph) -> None:
        super().__init__(Facts(graph))
        self._first_input = graph.inputs[0]

    def spell(self, node: Node) -> Expression | Spelled | Statement:
        for shortcut in (self._attention, self._activation, self._pooled, self._embedded, self._repeated):
            if spelled := shortcut(node):
                return spelled
        layer = layers.layer_for(node)
        if layer is not None and node.op == "Recurrent":
            return self._recurrent(node, layer)
        if layer is not None and node.op not in ("Add", "Sub", "Mul"):
            return self._called(node, layer)
        if node.op == "TopK":
            return self._top_k(node)
        if node.op == "Add" and not operators.may_pass_for_a_bias(node) and layer is not None:
            return formula("{} + {}", *map(self.variable, patterns.in_reading_order(node)))
        result = self._applied(node)
        is_certain = node.op in _KEEPING_DTYPE or node.output.dtype in (FLOAT, BOOL)
        return result if is_certain else call("ops.cast", self.assigned(result), node.output.dtype.name)

    def _applied(self, node: Node) -> Expression:
        tensor = partial(self.tensor, reader=node)
        operand = partial(self._operand, reader=node)
        return operators.applied(node, tensor, operand).code

    def tensor(self, value: Value, reader: Node | None = None, role: str | None = None) -> Term:
        variable = self._weight(value, reader) if value.is_constant else self.variable(value, role)
        return Term(formula("{}", variable), value.dtype.name, self.assigned, value.known_shape)

    def _operand(self, value: Value, reader: Node) -> object:
        """A tensor or, for a small constant, its numbers."""
        if value.data is None or value in self.facts.trained or not constants.is_short(value.data):
            return self.tensor(value, reader)
        if value.rank:
            return constants.without_leading_ones(value, [reader])
        is_plain = value.dtype.name in operators.PLAIN_NUMBER_TYPES
        if is_plain and operators.may_pass_for_a_bias(reader):
            return value.item()
        return constants.number_of(value) if is_plain else self.tensor(value, reader)

    def _weight(self, value: Value, reader: Node | None) -> Variable:
        """Every tensor must come from an input. One beside it serves best, which keeps a block to itself."""
        assert value.data is not None
        readers, is_trained = self.facts.readers[value], value in self.facts.trained
        fill = constants.fresh_fill(readers)
        keywords: dict[str, object] = {} if value.dtype == FLOAT else {"value_type": value.dtype.name}
        if not is_trained:
            keywords["trainable"] = False
        elif fill != "zeros":
            keywords["initializer"] = "random_normal" if fill == "normal" else fill
        shape = tuple(size if size == 1 else width("size", size) for size in value.shape)
        constructor = call("Weight", shape, **keywords, name=formula(LAYER_NAME))
        kind = constants.kind_of(value.data, fill) if is_trained else "constant"
        member = Member(
            kind, constructor, {"0": value.data}, names.weight_path(value), is_constant=not is_trained
        )
        operands = reader.inputs if reader else ()
        computed = (other for other in operands if other is not None and other.data is None)
        anchor = next(computed, self._first_input)
        layer = self.member(value, member, is_shared=len(readers) > 1)
        return self.assigned(call(layer, self.variable(anchor)), "Weight")

    def _called(self, node: Node, layer: Layer) -> Expression:
        if node.op == "Concat":
            return call(constructor_of(layer, node.output.rank), list(map(self.variable, node.inputs)))
        data = operators.with_known_channels(node, self.tensor(node.inputs[0], node))
        return call(self._layer(node, layer), data.code)

    def _layer(self, node: Node, layer: Layer) -> Expression:
        if not layer.weights:
            return constructor_of(layer, node.output.rank)
        return self.layer(node, _member(layer, names.layer_path(node), node.output.rank))

    def _recurrent(self, node: Node, layer: Layer) -> Assignment:
        """Keras has the batch before the steps."""
        x, state = node.inputs[0], node.inputs[4:]
        data = operators.with_known_channels(node, self.tensor(ops.transpose(x, (1, 0, 2)), node))
        keywords = {}
        if not all(map(patterns.is_zero, state)):
            keywords["initial_state"] = [self.tensor(value, node).code for value in state]
        sequence = Variable("sequence")
        self.define(node.output, call("ops.transpose", sequence, (1, 0, 2)))
        results = [sequence, *map(self.variable, node.outputs[1:], ("hidden", "cell"))]
        return Assignment(results, call(self._layer(node, layer), data.code, **keywords), node.op)

    def _top_k(self, node: Node) -> Assignment:
        values, indices = node.outputs
        narrow = Variable("indices")
        self.define(indices, call("ops.cast", narrow, "int64"))
        return Assignment([self.variable(values), narrow], self._applied(node), node.op)

    def _embedded(self, node: Node) -> Spelled | None:
        """Keras counts negative indices from the end by itself."""
        if node.op != "Gather" or node.inputs[1].is_constant:
            return None
        table, indices = node.inputs[0], self.variable(patterns.signed_indices(node))
        if node["axis"] or table.rank != 2 or table.data is None or table not in self.facts.trained:
            return None
        member = _member(layers.embedding(table.data, trainable=True), names.weight_path(table), 2)
        layer = self.member((table, "rows"), member, is_shared=not self.facts.is_private(table))
        return Spelled(call(layer, indices), node.op)

    def _repeated(self, node: Node) -> Spelled | None:
        """What `free_sizes` has made of a token that is expanded to the batch."""
        found = match(_TO_BATCH, node.output)
        positions = found["positions"].node if found else None
        if not found or not positions or node["axis"] or positions["axis"] or ops.number(found["last"]) != 0:
            return None
        x = found["x"]
        if not x.is_static or x.shape[0] != 1 or x.dtype != FLOAT:
            return None
        batch = self.variable(found["batch"])
        token = self._weight(x, positions) if x.is_constant else self.variable(x)
        return Spelled(call(call("RepeatForBatch"), token, batch), "Expand")

    def _activation(self, node: Node) -> Spelled | None:
        """As the `activation` of the layer before it, or else as one call."""
        silu_input = patterns.silu_input(node) if node.op == "Mul" else None
        name = "silu" if silu_input is not None else _activation_name(node)
        if name is None or node.output.dtype != FLOAT:
            return None
        x = node.inputs[0] if silu_input is None else silu_input
        maker = x.node
        own_reads = 1 if silu_input is None else 2
        is_private = len(self.facts.readers[x]) <= own_reads and x not in self.facts.measured
        if maker is not None and maker.op in WITH_KERNELS and is_private and not self.facts.is_shared(maker):
            layer = layers.layer_for(maker)
            if layer is not None:
                activated = Layer(layer.kind, layer.settings | {"activation": name}, layer.weights)
                return Spelled(self._called(maker, activated), maker.op)
        return Spelled(call(f"ops.{name}", self.tensor(x, node).code), "SiLU" if name == "silu" else node.op)

    def _pooled(self, node: Node) -> Spelled | None:
        """A global pool that drops its axes by itself."""
        pool = node.inputs[0].node if node.op == "Reshape" else None
        if pool is None or pool.op not in ("ReduceMean", "ReduceMax"):
            return None
        layer = layers.layer_for(pool)
        if layer is None or not self.facts.is_private(pool.output) or patterns.dropped_axes(node) != (1, 2):
            return None
        return Spelled(self._called(pool, Layer(layer.kind, {})), pool.op)

    def _attention(self, node: Node) -> Spelled | None:
        """Keras has the heads after the steps, where the transposes around an attention put them."""
        is_swapped_back = node.op == "Transpose" and node["perm"] == _SWAP_HEADS
        product = node.inputs[0].node if is_swapped_back else node
        found = patterns.attention(product, self.facts.is_private) if product else None
        if found is None or found.zeroes_masked_rows or not _has_equal_heads(found):
            return None
        parts = (
            self.tensor(ops.transpose(getattr(found, role), _SWAP_HEADS), node, role)
            for role in patterns.ROLES
        )
        keywords: dict[str, object] = {}
        if found.mask is not None:
            keywords["bias"] = self.tensor(found.mask, node, "mask").code
        if found.scale is not None:
            keywords["scale"] = Setting("scale", np.float32(found.scale))
        result = call("ops.dot_product_attention", *(part.code for part in parts), **keywords)
        return Spelled(result if is_swapped_back else call("ops.transpose", result, _SWAP_HEADS), "Attention")


def _has_equal_heads(found: patterns.Attention) -> bool:
    """Whether Keras takes it on every back end."""
    query, *others = (value.known_shape for value in (found.query, found.key, found.value))
    is_plain = len(query) == 4 and None not in (query[1], query[3])
    return is_plain and all((*shape[:2], shape[3]) == (*query[:2], query[3]) for shape in others)


def _activation_name(node: Node) -> str | None:
    if node.op == "Clip":
        return {(0, np.inf): "relu", (0, 6): "relu6"}.get((node["low"], node["high"]))
    is_plain = node.op in ("Sigmoid", "Tanh", "Elu", "Gelu") and not node.attributes.get("approximate")
    return node.op.lower() if is_plain else None


def _member(layer: Layer, path: names.Path, rank: int) -> Member:
    kind = "conv" if "Conv" in layer.kind else _KINDS.get(layer.kind, layer.kind.lower())
    variant = None
    if kind == "conv":
        variant = "pointwise" if max(layer.settings["kernel_size"]) == 1 else "full"
    if "Depthwise" in layer.kind:
        variant = "depthwise"
    weights = {str(index): array for index, array in enumerate(layer.weights)}
    constructor = constructor_of(layer, rank, name=formula(LAYER_NAME))
    return Member(kind, constructor, weights, path, variant, layer.settings.get("trainable") is False)


def constructor_of(layer: Layer, rank: int, **keywords: object) -> Expression:
    settings = {key: _setting(layer, key, value, rank) for key, value in layer.settings.items()}
    positional = [settings.pop(key) for key in _POSITIONAL if key in settings]
    return call(f"layers.{layer.kind}", *positional, **settings, **keywords)


def _setting(layer: Layer, key: str, value: object, rank: int) -> object:
    default = 1 if key == "strides" and "Conv" in layer.kind else _DEFAULTS.get(key, ...)
    if key in _WIDTHS and isinstance(value, int):
        return width(key, value, default)
    if key in _PER_AXIS and isinstance(value, tuple):
        return per_axis(key, value, default)
    if key == "axis" and value == rank - 1:
        value = -1
    if isinstance(value, float):
        value = float(str(np.float32(value)))
    return value if key in ("activation", "dims") else Setting(key, value, default)
