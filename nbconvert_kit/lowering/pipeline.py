"""From an ONNX model to a graph that a target's writer can write node by node."""

import functools
from collections.abc import Iterator, Sequence

from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.refusals import Refusals
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized.port_types import with_real_ports
from nbconvert_kit.hub.quantized.restating import restated
from nbconvert_kit.lowering.from_onnx.trace import layer_of, nested_nodes, trace
from nbconvert_kit.lowering.graph import INT, FreeSizeError, Graph, Node, UnsupportedError
from nbconvert_kit.lowering.int32_limit import ORDINARY, int32_limit
from nbconvert_kit.lowering.next_steps import NextSteps
from nbconvert_kit.lowering.passes.decompose import decompose, decompose_operators
from nbconvert_kit.lowering.passes.duplicates import merge_duplicates
from nbconvert_kit.lowering.passes.float_products import multiply_in_float
from nbconvert_kit.lowering.passes.fold_weights import fold_weights
from nbconvert_kit.lowering.passes.layout import assign_layouts
from nbconvert_kit.lowering.passes.patterns import fuse_patterns
from nbconvert_kit.lowering.passes.ranks import is_too_high, reduce_ranks
from nbconvert_kit.lowering.passes.rounding import fit_rounding, unstated_scales
from nbconvert_kit.lowering.passes.transposes import merge_transposes
from nbconvert_kit.lowering.passes.wrap_integers import wrap_integers
from nbconvert_kit.lowering.rebuild import RewriteError
from nbconvert_kit.lowering.target import Pass, Target

SIMPLIFYING: tuple[Pass, ...] = (
    merge_duplicates,
    fuse_patterns,
    wrap_integers,
    decompose_operators,
    fold_weights,
)
"""After these, windows are still channels-first with their own padding, which suits a target's tuning."""
FITTING: tuple[Pass, ...] = (
    decompose,
    assign_layouts,
    merge_transposes,
    reduce_ranks,
    decompose,  # a target may object to a node only in the layout or rank that it ended with
)
PASSES = SIMPLIFYING + FITTING


class LoweredGraph(Graph):
    """Its inputs and outputs are those of the source, in order."""

    def __init__(self, graph: Graph, warnings: Sequence[Finding]) -> None:
        self.inputs, self.outputs, self.nodes = graph.inputs, graph.outputs, graph.nodes
        self.warnings = tuple(warnings)
        """Where it holds numbers in a narrower type than the source."""

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings, for the Step."""
        return tuple(warning.message for warning in self.warnings)


class _RankError(UnsupportedError):
    code = "too-many-axes"


class _OverflowError(UnsupportedError):
    code = "integer-overflow"


def lower(source: OnnxFile, target: Target, inputs: Sequence[TensorSpec] = ()) -> LoweredGraph:
    """Raises a BlockedError with every reason. `inputs`, if given, pin free sizes of the source's."""
    source = restated(with_real_ports(source) if target.trainable else source)

    def retry(inputs: Sequence[TensorSpec]) -> Refusals:
        found = Refusals()
        _lowered(source, inputs, target, found)
        return found

    @functools.cache
    def next_steps() -> NextSteps:
        return NextSteps(source, target, refusals, retry)

    refusals = Refusals(
        f"Can't convert to {target.title} yet", advise=lambda refusal: next_steps().advise(refusal)
    )
    graph = _lowered(source, inputs or source.inputs, target, refusals)
    refusals.raise_if_any()
    return graph


def blockers(source: OnnxFile, target: Target) -> list[Finding]:
    """The errors that stop the conversion or, if there are none, its warnings."""
    try:
        return list(lower(source, target).warnings)
    except BlockedError as error:
        return list(error.findings)


def _lowered(
    source: OnnxFile, inputs: Sequence[TensorSpec], target: Target, refusals: Refusals
) -> LoweredGraph:
    graph, warnings = trace(source, inputs, target, refusals)
    graph, lost = fit_rounding(graph, target)
    warnings += lost + unstated_scales(source, target)
    unsupported: list[tuple[Node, UnsupportedError]] = []
    if target.integer_types is not None and INT not in target.integer_types:
        graph = multiply_in_float(graph)
        found = int32_limit(graph)
        if found.is_too_low:
            reason = f"can overflow {target.title}'s 32-bit integers on inputs under {ORDINARY:,}"
            unsupported += [(node, _OverflowError(reason)) for node in found.overflowing]
        elif found.limit is not None:
            warnings.append(found.warning(target.title))
    try:
        for apply_pass in target.passes:
            graph = apply_pass(graph, target)
        unsupported += _unsupported_nodes(graph, target.fallback or target)
    except RewriteError as failure:
        unsupported.append((failure.node, failure.reason))
    if unsupported:  # users know a layer by the source's operator
        op_types = {layer_of(node): node.op_type for node in nested_nodes(source.proto.graph.node)}
        for node, error in unsupported:
            refusals.add(op_types.get(node.name, node.op), node.name, error)
    return LoweredGraph(graph, warnings)


def _unsupported_nodes(graph: Graph, target: Target) -> Iterator[tuple[Node, UnsupportedError]]:
    """The nodes that the passes have left and the writer can't take."""
    for node in graph.walk():
        reason = target.objection_to(node)
        if not reason and not is_too_high(node, target):
            continue
        values = [*node.reads(), *node.outputs]
        if not reason or any(value.rank > target.max_rank for value in values):
            yield node, _RankError(reason or f"has a rank over {target.title}'s {target.rank_limit(node.op)}")
        elif all(value.is_static for value in values):
            yield node, UnsupportedError(reason)
        else:
            yield node, FreeSizeError(reason)
