"""Walks a symbol through the rules. That also gives every tensor's shape, and all that is wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.refusals import Refusal, Refusals, UnsupportedError, advise_cutting
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.mxnet import layers, recurrent, tensors  # noqa: F401  (they fill the table)
from nbconvert_kit.formats.mxnet.symbol import VARIABLE, Symbol
from nbconvert_kit.formats.mxnet.table import RULES, NetBuilder, apply
from nbconvert_kit.hub.layered.refusals import WeightsError


@dataclass(frozen=True)
class Walk:
    builder: NetBuilder
    """With its inputs and outputs, ready to finish."""
    specs: dict[str, TensorSpec]
    """Of each tensor that could be translated."""


def walk(symbol: Symbol, weights: Mapping[str, Array], inputs: Sequence[TensorSpec]) -> Walk:
    builder = NetBuilder(symbol.places, Refusals(advise=_advice, noun="layer"))
    values = {spec.name: builder.input(spec) for spec in inputs}
    values |= {name: builder.constant(value, name) for name, value in weights.items() if name not in values}
    specs = {name: builder.spec(value) for name, value in values.items()}
    for node in symbol.needed(symbol.outputs):
        if node.op == VARIABLE:
            continue
        with builder.layer(node.name, node.op):
            _check(node, symbol, values)
            if not all(name in specs and specs[name].shape is not None for name in node.inputs):
                continue  # the cause is reported further up
            first_node = builder.node_count
            results = apply(builder, node, [values[name] for name in node.inputs])
            if len(results) < len(node.outputs):
                raise UnsupportedError("has a side output that is read, and only training gives that")
            for name, result in zip(node.outputs, results, strict=False):
                specs[name] = replace(builder.spec(result), name=name)
                values[name] = builder.rename(result, name, since=first_node)
    for name in symbol.outputs:
        if name in specs:
            builder.output(values[name], specs[name])
        elif not builder.refusals and all(spec.shape is not None for spec in inputs):
            builder.refusals.add(symbol.producer(name).op, name, "reads a tensor of unknown rank")
    return Walk(builder, specs)


def _check(node: Node, symbol: Symbol, values: Mapping[str, str]) -> None:
    if node.op not in RULES:
        raise UnsupportedError("is not among the MXNet operators that are translated")
    for name in node.inputs:
        is_variable = name not in symbol.places or symbol.producer(name).op == VARIABLE
        if is_variable and name not in values:
            raise WeightsError("has weights that the .params file lacks")


def _advice(refusal: Refusal) -> str:
    if refusal.code != WeightsError.code:
        return advise_cutting(refusal)
    return (
        "Check the input's shape, and that both files come from one `save_checkpoint` or `net.export`. "
        "Choose them with nk.load(..., inputs={name: shape}, weights=path)."
    )
