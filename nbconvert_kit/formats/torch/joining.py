"""Joins the cases of a module into one graph, which chooses among them by its inputs' sizes."""

import functools
from collections.abc import Sequence

import numpy as np
import sympy

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.torch.call import OPSET, Call
from nbconvert_kit.formats.torch.cases import Case, FreeSizeError
from nbconvert_kit.formats.torch.conditions import Condition
from nbconvert_kit.hub import topology
from nbconvert_kit.hub.builder import Builder, Operand
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.values import all_graphs

# By the class names of SymPy and of PyTorch's additions to it.
_OPERATORS = {
    "Add": "Add",
    "Mul": "Mul",
    "Max": "Max",
    "Min": "Min",
    "Mod": "Mod",
    "PythonMod": "Mod",
    "And": "And",
    "Or": "Or",
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}
_ROUNDINGS = {"FloorToInt": "Floor", "CeilToInt": "Ceil", "RoundToInt": "Round", "TruncToInt": "Identity"}


def joined(cases: Sequence[Case], call: Call) -> OnnxFile:
    """Nested Ifs, with the last case outermost. All of them read one copy of the weights."""
    if len(cases) == 1:
        return cases[0].file
    taken = [name for case in cases for name in case.file.outline.producers]
    builder = Builder(OPSET, reserved=taken)
    builder.scope = "sizes"
    for spec in call.inputs:
        builder.input(spec)
    outputs = [_common(specs) for specs in zip(*(case.file.outputs for case in cases), strict=True)]
    for result, spec in zip(_choice(builder, cases, call, outputs), outputs, strict=True):
        builder.output(result, spec)
    frame = builder.finish()
    model = frame.draft()
    weights = {
        weight.name: weight for case in reversed(cases) for weight in case.file.proto.graph.initializer
    }
    model.graph.initializer.extend(weights.values())
    return OnnxFile(model, [*frame.blobs, *(blob for case in cases for blob in case.file.blobs)])


def _common(specs: Sequence[TensorSpec]) -> TensorSpec:
    """A size is declared only if all cases declare it alike."""
    axes = zip(*(spec.shape or () for spec in specs), strict=True)
    return TensorSpec(
        specs[0].name, specs[0].dtype, tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
    )


def _choice(builder: Builder, cases: Sequence[Case], call: Call, outputs: Sequence[TensorSpec]) -> list[str]:
    *earlier, last = cases
    if not earlier:
        return _copy_nodes(builder, last, "case_0")
    tests = [
        _Arithmetic(builder, call, condition).value(condition.expression) for condition in last.conditions
    ]
    chosen, otherwise = builder.subgraph(), builder.subgraph()
    sides = [
        (chosen, _copy_nodes(chosen, last, f"case_{len(earlier)}")),
        (otherwise, _choice(otherwise, earlier, call, outputs)),
    ]
    for side, results in sides:
        for result, spec in zip(results, outputs, strict=True):
            side.output(result, TensorSpec(result, spec.dtype, spec.shape))
    holds = functools.reduce(functools.partial(builder.add, "And"), tests)
    return builder.add_many("If", holds, outputs=len(outputs), then_branch=chosen, else_branch=otherwise)


def _copy_nodes(builder: Builder, case: Case, scope: str) -> list[str]:
    graph = case.file.draft().graph
    results = {spec.name: f"{scope}/result/{spec.name}" for spec in case.file.outputs}
    topology.rename(graph, results)
    for inner in all_graphs(graph):
        inner.ClearField("value_info")  # a shape that holds in one case is no fact about the model
    builder.graph.node.extend(graph.node)
    return list(results.values())


def _with_capped_factors(comparison: sympy.Rel) -> sympy.Rel:
    """The same comparison of a product of sizes with a number, but safe in 32 bits.

    Once a factor is above the number, it doesn't matter by how much.
    """
    product, number = comparison.args
    if not (product.is_Mul and number.is_Integer and all(part.is_nonnegative for part in product.args)):
        return comparison
    capped = [sympy.Min(part, abs(number) + 1, evaluate=False) for part in product.args]
    return type(comparison)(sympy.Mul(*capped, evaluate=False), number, evaluate=False)


class _Arithmetic:
    """Computes a condition in the graph."""

    def __init__(self, builder: Builder, call: Call, condition: Condition) -> None:
        self._builder, self._condition = builder, condition
        self._places = {axis: (name, position) for name, position, axis in call.free_axes()}

    def value(self, expression: sympy.Basic) -> Operand:
        add, kind = self._builder.add, type(expression).__name__
        if expression.is_Symbol:
            name, position = self._places[self._condition.symbols.axes[expression]]
            return add("Gather", add("Shape", name), position)
        if expression.is_Number:
            return np.int64(expression) if expression.is_Integer else np.float32(expression)
        if expression.is_Relational:
            expression = _with_capped_factors(expression)
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
            base, exponent = expression.args
            return functools.reduce(functools.partial(add, "Mul"), [self.value(base)] * int(exponent))
        operands = self._operands(expression.args, as_floats=kind.endswith(("TrueDiv", "ToFloat", "ToInt")))
        if kind in _OPERATORS:
            return functools.reduce(functools.partial(add, _OPERATORS[kind]), operands)
        if kind in ("Unequality", "Not"):
            return add("Not", operands[0] if kind == "Not" else add("Equal", *operands))
        if kind in ("FloorDiv", "CleanDiv") and all(part.is_nonnegative for part in expression.args):
            return add("Div", *operands)
        if kind in ("FloorDiv", "CleanDiv"):  # ONNX's Div rounds towards zero
            return add("Div", add("Sub", operands[0], add("Mod", *operands)), operands[1])
        if kind.endswith("TrueDiv"):
            return add("Div", *operands)
        if kind in _ROUNDINGS:
            return self._builder.cast(add(_ROUNDINGS[kind], *operands), np.int64)
        if kind == "ToFloat":
            return operands[0]
        raise FreeSizeError(
            f"The module branches on {self._condition}, which can't be computed in a graph.\n"
            f"  at {self._condition.line}\nGive these axes fixed sizes.",
            self._condition.axes,
        )

    def _operands(self, parts: Sequence[sympy.Basic], *, as_floats: bool) -> list[Operand]:
        values = [self.value(part) for part in parts]
        if as_floats or any(isinstance(part, sympy.Expr) and not part.is_integer for part in parts):
            return [self._builder.cast(value, np.float32) for value in values]
        return values
