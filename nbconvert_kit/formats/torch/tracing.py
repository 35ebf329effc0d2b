"""Traces a module with torch.export, at one set of sizes."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx.experimental import _config as shape_config

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.formats.torch import calling, causes
from nbconvert_kit.formats.torch.call import Call, Sizes
from nbconvert_kit.formats.torch.conditions import Condition, Formula, Symbols, conditions_of, symbols_of
from nbconvert_kit.formats.torch.graph_modules import node_by_node
from nbconvert_kit.formats.torch.isolation import isolated
from nbconvert_kit.formats.torch.quiet import quietly
from nbconvert_kit.formats.torch.substitutes import free_len, substituted
from nbconvert_kit.formats.torch.substitutes.fake_quantization import settled_quantizers


class Flat(torch.nn.Module):
    """The module, taking and returning flat tuples of tensors."""

    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.add_module(causes.WRAPPER, module)
        self.training = False
        self._call = call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = calling.results_of(self.get_submodule(causes.WRAPPER), self._call, tensors)
        return tuple(results.values())


class _FlatForExport(Flat):
    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        by_name = dict(zip((spec.name for spec in self._call.inputs), tensors, strict=True))
        sizes: dict[str, int] = {}
        for name, position, axis in self._call.free_axes():  # axes of one name are equal
            size = by_name[name].shape[position]
            torch._check(sizes.setdefault(axis, size) == size)
        module = self.get_submodule(causes.WRAPPER)
        with substituted(), free_len(module), node_by_node(module):
            return super().forward(*tensors)


@dataclass(frozen=True)
class Trace:
    """The graph that the module's Python code made at these sizes."""

    program: torch.export.ExportedProgram
    sizes: Sizes
    symbols: Symbols

    @property
    def conditions(self) -> list[Condition]:
        """What the trace took for granted, in the order in which it did. Translating to ONNX adds more."""
        return conditions_of(self.symbols, self.sizes)

    @cached_property
    def branches(self) -> list[Condition]:
        """The conditions that the module's own code tested."""
        return [condition for condition in self.conditions if condition.is_branch]

    @property
    def code(self) -> str:
        return str(self.program.graph_module.code)

    @property
    def fixed_axes(self) -> set[str]:
        """The free axes that the graph has one size for."""
        return {axis for axis, size in self.symbols.sizes.items() if size.node.expr.is_number}

    def largest_tensor(self, sizes: Sizes) -> int:
        """How many values the graph would hold at once at these sizes."""
        counts = []
        for node in self.program.graph.nodes:
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                counts.append(value.numel())
            if "scaled_dot_product" in str(node.target):  # the scores are no node of their own
                query, key = (operand.meta["val"] for operand in node.args[:2])
                counts.append(query.numel() // query.shape[-1] * key.shape[-2])
        expressions = {count.node.expr for count in counts if isinstance(count, torch.SymInt)}
        known = [expression for expression in expressions if self.symbols.covers(expression)]
        return max((int(Formula(expression, self.symbols)(sizes)) for expression in known), default=0)


def trace(module: torch.nn.Module, call: Call, feeds: Feeds) -> Trace:
    """Free axes that have size 1 in `feeds` are traced as fixed, since PyTorch treats 1 apart."""
    sizes = {axis: feeds[name].shape[position] for name, position, axis in call.free_axes()}
    free: dict[str, dict[int, object]] = {spec.name: {} for spec in call.inputs}
    for name, position, axis in call.free_axes():
        if sizes[axis] > 1:
            free[name][position] = torch.export.Dim.AUTO
    # Without this setting, PyTorch answers `if size == 1` with no, and records nothing.
    no_assumptions = shape_config.patch(backed_size_oblivious=True)
    with isolated(module), quietly(), settled_quantizers(module), no_assumptions:
        try:
            program = torch.export.export(
                _FlatForExport(module, call),
                calling.tensors_of(module, call, feeds),
                dynamic_shapes=(tuple(free.values()),) if sizes else None,
                strict=False,
            )
        except Exception as error:
            raise ModelError(f"PyTorch can't export this module: {causes.of(error, module)}") from error
    _refuse_training(program)
    return Trace(program, sizes, symbols_of(program, call))


def _refuse_training(program: torch.export.ExportedProgram) -> None:
    """`eval()` reaches neither a function that ignores it nor a program that was exported before it."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default):
        _, rate, is_training = node.args
        if is_training and rate:
            raise _still_training("A dropout", node)
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default):
        running_mean, _, is_training = node.args[3:6]
        if is_training and running_mean is not None:
            raise _still_training("A batch norm", node)


def _still_training(layer: str, node: torch.fx.Node) -> ModelError:
    return ModelError(
        f"{layer} still trains in eval mode.\n  {causes.place_of_node(node)}\n"
        "Pass its function `training=self.training`. Export a program after calling `module.eval()`."
    )
