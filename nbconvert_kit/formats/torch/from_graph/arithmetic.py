"""Operators on elements, reductions and products, in PyTorch."""

import math

import numpy as np

from nbconvert_kit.codegen import patterns
from nbconvert_kit.codegen.expressions import Expression, Setting, call, formula, method
from nbconvert_kit.codegen.spelling import Spelled
from nbconvert_kit.formats.torch.from_graph import norms
from nbconvert_kit.formats.torch.from_graph.speller import (
    ON_NUMBERS,
    Operand,
    TorchSpeller,
    spells,
    torch_dtype,
)
from nbconvert_kit.lowering.graph import BOOL, INT, Node, Value

_FUNCTIONS = {
    **{op: f"torch.{op.lower()}" for op in ("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Rsqrt", "Exp")},
    **{op: f"torch.{op.lower()}" for op in ("Log", "Sin", "Cos", "Atan", "Tanh", "Erf", "Sigmoid")},
    **{op: f"F.{op.lower()}" for op in ("Softplus", "Elu", "HardSwish")},
}
_OPERATORS = {
    **{op: ON_NUMBERS[op] for op in ("Add", "Sub", "Mul", "FloorDiv", "Mod", "Equal", "Less", "LessOrEqual")},
    "Div": "{} / {}",
    "And": "{} & {}",
    "Or": "{} | {}",
}
_MIRRORED = {"Less": "{} > {}", "LessOrEqual": "{} >= {}"}
_LITERAL_NAMES = {"Add": "offset", "Sub": "offset", "Mul": "scale", "Div": "divisor", "Pow": "exponent"}
_CASTS = {
    "float32": "float",
    "float64": "double",
    "float16": "half",
    "int64": "long",
    "int32": "int",
    "bool": "bool",
}
_REDUCTIONS = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "amax",
    "ReduceMin": "amin",
    "ArgMax": "argmax",
    "ArgMin": "argmin",
}


def _operands(speller: TorchSpeller, node: Node, values: tuple[Value, ...]) -> list[Operand]:
    """At least one is a tensor, which gives the result its dtype."""
    operands = [speller.operand(value, _LITERAL_NAMES.get(node.op, "constant")) for value in values]
    if all(map(speller.is_scalar, values)):
        operands[0] = speller.tensor(values[0])
    return operands


@spells(*_FUNCTIONS)
def _function(speller: TorchSpeller, node: Node) -> Expression:
    return call(_FUNCTIONS[node.op], speller.tensor(node.inputs[0]))


@spells(*_OPERATORS)
def _operator(speller: TorchSpeller, node: Node) -> Expression | Spelled:
    if gated := _silu(speller, node):
        return gated
    if norm := norms.spelled(speller, node):
        return norm
    if node.op == "Mul" and node.inputs[0] is node.inputs[1] and node.output.dtype.kind == "f":
        return method(speller.tensor(node.inputs[0]), "square")
    left, right = _operands(speller, node, patterns.in_reading_order(node))
    if node.op in _MIRRORED and isinstance(left, Setting):
        return formula(_MIRRORED[node.op], right, left)
    return formula(_OPERATORS[node.op], left, right)


def _silu(speller: TorchSpeller, node: Node) -> Spelled | None:
    x = patterns.silu_input(node)
    return None if x is None else Spelled(call("F.silu", speller.tensor(x)), "SiLU")


@spells("Neg", "Not")
def _negation(speller: TorchSpeller, node: Node) -> Expression:
    (x,) = node.inputs
    if node.op == "Not" and x.node and x.op == "Equal" and not speller.is_number(x):
        return formula("{} != {}", *_operands(speller, x.node, x.node.inputs))
    return formula("-{}" if node.op == "Neg" else "~{}", speller.tensor(x))


@spells("Pow")
def _power(speller: TorchSpeller, node: Node) -> Expression:
    return call("torch.pow", *_operands(speller, node, node.inputs))


@spells("Max", "Min")
def _extremum(speller: TorchSpeller, node: Node) -> Expression:
    x, other = sorted(node.inputs, key=speller.is_scalar)
    if speller.is_scalar(other) and x.dtype != BOOL:
        bound = {"min" if node.op == "Max" else "max": speller.operand(other, "bound")}
        return method(speller.tensor(x), "clamp", **bound)
    return call(f"torch.{node.op.lower()}imum", speller.tensor(x), speller.tensor(other))


@spells("Clip")
def _clip(speller: TorchSpeller, node: Node) -> Expression | Spelled:
    if (ramped := patterns.hard_sigmoid_input(node)) is not None:
        return Spelled(call("F.hardsigmoid", speller.tensor(ramped)), "Sigmoid")
    x, low, high = speller.tensor(node.inputs[0]), node["low"], node["high"]
    if low == 0 and high in (6, math.inf):
        return call("F.relu6" if high == 6 else "F.relu", x)
    as_number = node.output.dtype.type
    bounds = {}
    if low > -math.inf:
        bounds["min"] = as_number(low)
    if high < math.inf or not bounds:  # `clamp` needs at least one
        bounds["max"] = as_number(high)
    return method(x, "clamp", **bounds)


@spells("LeakyRelu")
def _leaky_relu(speller: TorchSpeller, node: Node) -> Expression:
    return call("F.leaky_relu", speller.tensor(node.inputs[0]), np.float32(node["alpha"]))


@spells("Gelu")
def _gelu(speller: TorchSpeller, node: Node) -> Expression:
    keywords = {"approximate": "tanh"} if node["approximate"] else {}
    return call("F.gelu", speller.tensor(node.inputs[0]), **keywords)


@spells("Cast")
def _cast(speller: TorchSpeller, node: Node) -> Expression:
    x, dtype = speller.tensor(node.inputs[0]), node["to"]
    return method(x, _CASTS[dtype.name]) if dtype.name in _CASTS else method(x, "to", torch_dtype(dtype))


@spells("Where")
def _where(speller: TorchSpeller, node: Node) -> Expression:
    condition, *choices = node.inputs
    if node.output.dtype.name in ("float32", "int64"):  # the types that PyTorch gives two plain numbers
        return call("torch.where", speller.tensor(condition), *map(speller.operand, choices))
    return call("torch.where", speller.tensor(condition), *_operands(speller, node, tuple(choices)))


@spells(*_REDUCTIONS)
def reduction(speller: TorchSpeller, node: Node, *, keepdim: bool = True) -> Expression:
    (value,) = node.inputs
    x = speller.tensor(value)
    axes = node.attributes.get("axes") or (node["axis"],)
    dim = from_end(axes[0], value.rank) if len(axes) == 1 else axes
    keywords: dict[str, object] = {"keepdim": True} if keepdim else {}
    if node.op == "ReduceMean" and value.dtype.kind != "f":
        mean = method(method(x, "double"), "mean", dim, **keywords)
        return method(mean, "to", torch_dtype(value.dtype))
    if node.op == "ReduceSum" and value.dtype.kind != "f" and value.dtype != INT:
        keywords["dtype"] = torch_dtype(value.dtype)
    if node.op.startswith("Arg") and value.dtype == BOOL:
        x = method(x, "int")
    return method(x, _REDUCTIONS[node.op], dim, **keywords)


def is_reduction(value: Value) -> bool:
    return value.op in _REDUCTIONS


def from_end(axis: int, rank: int) -> int:
    """People call the last axis -1."""
    return -1 if axis == rank - 1 and rank > 2 else axis


@spells("ReduceProd")
def _product(speller: TorchSpeller, node: Node) -> Operand:
    x = speller.tensor(node.inputs[0])
    for axis in node["axes"]:
        x = method(x, "prod", axis, keepdim=True, **_unpromoted(node))
    return x


def _unpromoted(node: Node) -> dict[str, Expression]:
    dtype = node.output.dtype
    return {} if dtype.kind == "f" or dtype == INT else {"dtype": torch_dtype(dtype)}


@spells("CumSum", "Softmax")
def _along_axis(speller: TorchSpeller, node: Node) -> Expression:
    axis = from_end(node["axis"], node.output.rank)
    return method(speller.tensor(node.inputs[0]), node.op.lower(), axis, **_unpromoted(node))


@spells("TopK")
def _top_k(speller: TorchSpeller, node: Node) -> Expression:
    return call("top_k", speller.tensor(node.inputs[0]), speller.number(node.inputs[1]))


@spells("MatMul")
def _matmul(speller: TorchSpeller, node: Node) -> Expression | Spelled:
    found = patterns.attention(node, speller.facts.is_private)
    if found is None:
        left, right = node.inputs
        return formula(
            "{} @ {}.mT" if node["transpose_b"] else "{} @ {}", speller.tensor(left), speller.tensor(right)
        )
    parts = [speller.tensor(getattr(found, role), role) for role in patterns.ROLES]
    if found.mask is not None:
        parts.append(speller.tensor(found.mask, "mask"))
    keywords = {} if found.scale is None else {"scale": Setting("scale", np.float32(found.scale))}
    return Spelled(call("F.scaled_dot_product_attention", *parts, **keywords), "Attention")


@spells("Random")
def _random(speller: TorchSpeller, node: Node) -> Expression:
    shape = tuple(map(speller.size, node["shape"]))
    return call("torch.randn" if node["normal"] else "torch.rand", shape, **speller.device(node["shape"]))
