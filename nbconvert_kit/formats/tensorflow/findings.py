"""What is wrong with a TensorFlow graph, grouped by cause, in the order in which to repair it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from nbconvert_kit.core.edits import Bind
from nbconvert_kit.core.findings import Finding, Severity
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.state import frozen_state_note, state_finding
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.core.training import augmentation_finding, batch_norm_finding, dropout_finding
from nbconvert_kit.formats.tensorflow import fixes
from nbconvert_kit.formats.tensorflow.interface import PIPELINES
from nbconvert_kit.formats.tensorflow.model import TensorFlowGraph
from nbconvert_kit.formats.tensorflow.repair import branches, exposing, pruning, variables
from nbconvert_kit.formats.tensorflow.repair.flags import Flag, steering
from nbconvert_kit.hub.tensorflow import augmentation, dropout, folding, statistics
from nbconvert_kit.hub.tensorflow.flow import Contexts
from nbconvert_kit.hub.tensorflow.graph import MERGES, SAVED_VALUE, SWITCHES, VARIABLES, Graph, Op

Findings = Iterator[Finding]


def findings(model: TensorFlowGraph, target: str | None) -> list[Finding]:
    found = list(_graph_findings(model))
    if target and not defects(model):
        found += _untranslatable(model)
        if target != "keras":  # where batch norm stays a layer, to be trained on
            found += _foldable_batch_norms(model)
    return found


def defects(model: TensorFlowGraph) -> list[Finding]:
    """What keeps the graph from running at all."""
    return [*_no_outputs(model), *_missing_nodes(model), *_missing_values(model)]


def blockers(model: TensorFlowGraph) -> list[Finding]:
    """The errors that no repair takes away without changing results."""
    errors = (finding for finding in _graph_findings(model) if finding.severity == "error")
    return [finding for finding in errors if not finding.fixes or not finding.fixes[0].keeps_results]


@cached
def _graph_findings(model: TensorFlowGraph) -> list[Finding]:
    return [finding for check in _CHECKS for finding in check(model)]


def _untranslatable(model: TensorFlowGraph) -> list[Finding]:
    from nbconvert_kit.hub.tensorflow.to_onnx.graph import untranslatable

    return untranslatable(model.inference.graph, model.inputs, model.output_names)


def _foldable_batch_norms(model: TensorFlowGraph) -> Findings:
    chains = folding.chains(model.inference.computing, model.inference.facts, model.ends)
    norms = tuple(chain.last.name for chain in chains if folding.is_scaled(chain))
    if norms:
        message = (
            f"{counted(len(norms), 'batch norm or scale', 'batch norms and scales')} can be folded into the "
            "weights of the layer before. Converting does this by itself."
        )
        yield Finding("foldable-batch-norm", "info", message, norms, (fixes.FoldBatchNorm(),))


def _names(ops: Iterable[Op]) -> tuple[str, ...]:
    return tuple(op.name for op in ops)


def _counted_by_kind(ops: Iterable[Op]) -> str:
    """For example "30 Switch nodes and 1 If node"."""
    counts = Counter(op.kind.removeprefix("Ref") for op in ops).most_common()
    return " and ".join(counted(count, f"{kind} node") for kind, count in counts)


def _no_outputs(model: TensorFlowGraph) -> Findings:
    if not model.output_names:
        yield Finding("no-outputs", "error", "The graph computes no tensor, so it has no outputs.")


def _missing_nodes(model: TensorFlowGraph) -> Findings:
    missing = model.inference.missing
    if not missing:
        return
    graph = model.inference.graph
    absent = set(missing)
    orphans = [op for op in graph.ops.values() if not absent.isdisjoint([*graph.parents(op), *op.controls])]
    stems = Counter(re.sub(r"_\d+$", "", name.rpartition("/")[2]) for name in missing)
    commonest = ", ".join(f"{count:,} named {stem}" for stem, count in stems.most_common(3))
    message = (
        f"The outputs need {counted(len(missing), 'missing node')} ({commonest}; first: {missing[0]}). "
        "They were removed without their readers being rewired, and the lost edges can only be guessed. "
        "Start again from the graph as it was before: model.patch() takes training state out safely."
    )
    yield Finding("missing-nodes", "error", message, _names(orphans))


def _missing_values(model: TensorFlowGraph) -> Findings:
    empty = _names(op for op in model.inference.graph.of_kind(VARIABLES) if SAVED_VALUE not in op.attrs)
    if not empty:
        return
    if model.source.kind == "SavedModel":
        advice = "They belong in the folder's variables/. Copy the whole folder again, or export it again."
    else:
        advice = (
            "Values lie in a checkpoint, not in the graph. Open the checkpoint's .meta with its "
            ".index and .data files beside it, or pass nk.load(graph, checkpoint='path/model.ckpt')."
        )
    message = (
        f"The weights are missing: {counted(len(empty), 'variable')} ({listed(empty, 3)}) "
        f"without a value. {advice}"
    )
    yield Finding("variables-without-values", "error", message, empty)


def _flags(model: TensorFlowGraph) -> Findings:
    if not model.inference.flags:
        return
    steered = steering(model.fed)
    for flag in model.inference.flags:
        yield _flag_finding(model.fed, flag, steered[flag.name])


def _flag_finding(graph: Graph, flag: Flag, steered: list[Op]) -> Finding:
    value = flag.value.item()
    branching = [op for op in steered if op.kind in branches.BRANCHING or op.callees]
    if branching:
        message = (
            f"{_counted_by_kind(branching)}, all fed by {flag.name}: "
            "training takes one side and inference the other."
        )
        merges = _merges(graph, branching)
        if merges:
            message += f" The sides join in {_counted_by_kind(merges)}."
    else:
        message = f"{flag.name} sets the rate of {counted(len(steered), 'dropout layer')}."
    message += f" At inference, {flag.name} is {value}."
    return Finding("training-flag", "error", message, _names(branching or steered), (Bind(flag.name, value),))


def _merges(graph: Graph, branching: list[Op]) -> list[Op]:
    """The Merge operators that end the branches which these Switch operators start."""
    contexts = Contexts(graph)
    regions = {contexts.of_tensor(op.name)[-1].name for op in branching if op.kind in SWITCHES}
    merges = []
    for op in graph.of_kind(MERGES):
        context = contexts.of_tensor(op.inputs[0]) if op.inputs else ()
        if context and context[-1].name in regions:
            merges.append(op)
    return merges


def _constant_branches(model: TensorFlowGraph) -> Findings:
    graph = model.graph.pruned(model.output_names)
    _, idle = dropout.by_effect(graph)
    nodes = (*branches.decided(graph), *(found.result.name for found in idle))
    if nodes:
        message = f"{counted(len(nodes), 'node')} (first: {nodes[0]}) branch on a constant, or drop nothing."
        yield Finding("constant-branches", "warning", message, nodes, (fixes.FoldBranches(),))


def _training_mode(model: TensorFlowGraph) -> Findings:
    norms: list[str] = []
    dropouts: list[str] = []
    for body in model.inference.computing.bodies():
        in_training = [op for op in statistics.batch_statistics(body) if dropout.KEPT not in op.attrs]
        norms += statistics.layer_names(body, in_training)
        active, _ = dropout.by_effect(body)
        dropouts += [found.result.name for found in active if dropout.KEPT not in found.result.attrs]
    if norms:
        yield batch_norm_finding(norms)
    if dropouts:
        yield dropout_finding(dropouts)
    augmenting = _names(augmentation.bypasses(model.inference.computing))
    if augmenting:
        yield augmentation_finding(augmenting)
    if dropouts or augmenting:
        return
    random = _names(op for op in model.inference.computing.all_ops() if dropout.is_random(op))
    if random:
        message = (
            f"The outputs depend on random numbers ({listed(random, 3)}), so no two runs can be compared."
        )
        yield Finding("random_outputs", "warning", message, random)


def _unlearned_statistics(model: TensorFlowGraph) -> Findings:
    graph = model.inference.computing
    learned = set(statistics.batch_statistics(graph))
    unlearned = (op for op in graph.ops.values() if statistics.is_fused_in_training(op) and op not in learned)
    # Keras's layer norm is the same operator with the channels first.
    nodes = _names(op for op in unlearned if op.attrs.get("data_format", "NHWC") == "NHWC")
    if nodes:
        message = (
            f"The file holds no learned statistics for {counted(len(nodes), 'batch norm')} in training mode "
            f"(first: {nodes[0]}), so results depend on the whole batch. A checkpoint would have them."
        )
        yield Finding("batch-norm-without-statistics", "warning", message, nodes)


def _state(model: TensorFlowGraph) -> Findings:
    if model.source.frozen_state:
        yield Finding("frozen-state", "warning", frozen_state_note(model.source.frozen_state))
    if not model.state:
        return
    graph = model.inference.graph
    names = [spec.name for spec in model.state]
    obstacle = None
    try:
        exposing.exposed(graph, [graph.ops[name] for name in names])
    except UnsupportedError as error:
        obstacle = str(error)
    updates = _names(variables.state_updates(graph, model.output_names))
    finding = state_finding(names, updates or names, obstacle)
    if not updates:
        advice = (
            " Only other signatures change it. To keep the saved values, open this one alone: "
            f"nk.load(..., signature={model.source.signature_name!r})."
        )
        finding = replace(finding, message=finding.message + advice)
    yield finding


def _pipeline(model: TensorFlowGraph) -> Findings:
    graph = model.graph
    for name in model.input_names:
        if graph.source(name).kind == "Placeholder":
            continue
        before = map(graph.source, sorted(graph.needed([name], controls=False)))
        queues = [op for op in before if op.kind in PIPELINES or "Queue" in op.kind]
        if queues:
            message = f"The input {name!r} is fed by an input pipeline ({listed(op.kind for op in queues)})."
        else:
            message = f"The input {name!r} is no placeholder."
        nodes = (*_names(queues), name)
        yield Finding("input-pipeline", "warning", message, nodes, (fixes.CutInputPipeline(),))


def _training_nodes(model: TensorFlowGraph) -> Findings:
    kept = pruning.for_inference(model.fed, model.input_names, model.output_names).ops
    spare = [op for op in model.fed.ops.values() if op.name not in kept and op.name in model.graph.ops]
    if not spare:
        return
    counts = Counter(map(pruning.purpose, spare))
    purposes = ", ".join(f"{counts[name]:,} {name}" for name in pruning.PURPOSES if name in counts)
    message = f"Inference doesn't need {counted(len(spare), 'node')}"
    message += f", among them {purposes} nodes." if purposes else "."
    severity: Severity = "warning" if purposes else "info"
    yield Finding("training-nodes", severity, message, _names(spare), (fixes.DropTrainingNodes(),))


def _variables(model: TensorFlowGraph) -> Findings:
    names = _names(variables.freezable(model.graph, model.output_names))
    if names:
        message = (
            f"The weights are still {counted(len(names), 'variable')} ({listed(names, 2)}), not constants."
        )
        yield Finding("variables", "info", message, names, (fixes.FreezeVariables(),))


def _other_outputs(model: TensorFlowGraph) -> Findings:
    others = model.source.other_outputs
    if others:
        message = (
            f"The file doesn't name its outputs. The likeliest: {listed(model.output_names)}. "
            f"Others: {listed(others)}. Choose with nk.load(..., outputs=[...])."
        )
        yield Finding("ambiguous-outputs", "info", message, _names(map(model.graph.source, others)))


_CHECKS: tuple[Callable[[TensorFlowGraph], Iterable[Finding]], ...] = (
    defects,
    _flags,
    _constant_branches,
    _pipeline,
    _training_mode,
    _unlearned_statistics,
    _state,
    _training_nodes,
    _variables,
    _other_outputs,
)
