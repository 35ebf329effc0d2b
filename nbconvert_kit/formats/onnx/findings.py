"""What is wrong with an ONNX file itself. For a healthy one this is a single pass over its nodes."""

from collections.abc import Iterator

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.formats.onnx import repairs
from nbconvert_kit.formats.onnx.graph_scan import GraphScan
from nbconvert_kit.formats.onnx.rewrites import ExpandOperator
from nbconvert_kit.hub import operators, opsets, training
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opset_conversion import OpsetError, in_opset
from nbconvert_kit.hub.proto import GraphProto, NodeProto
from nbconvert_kit.hub.topology import title
from nbconvert_kit.hub.values import attributes_of
from nbconvert_kit.hub.workers import toolchain

_VARIABLE_OPS = frozenset(
    ("VarHandleOp", "ReadVariableOp", "AssignVariableOp", "ResourceGather", "Variable", "VariableV2")
)


def findings(file: OnnxFile, target: str | None = None) -> list[Finding]:
    return list(_find(file, frozenset(operators.REWRITES)))


@cached
def _find(file: OnnxFile, rewritten: frozenset[tuple[str, str]]) -> list[Finding]:
    """`rewritten` is part of the cache's key: the findings depend on what `nk.rewrite` has defined so far."""
    scan = GraphScan(file)
    modal_nodes = [node for op in training.OPS for node in scan.by_op["", op]]
    return [
        *_without_unused(file, _graph_findings(scan)),
        *_ir_version(file),
        *_opset(file),
        *_listed_weights(file.proto.graph),
        *training.findings(file.proto, modal_nodes),
        *_rewritable(scan),
    ]


def _graph_findings(scan: GraphScan) -> list[Finding]:
    defined = {(function.domain, function.name) for function in scan.file.proto.functions}
    variables = []
    unknown = {}
    for (domain, op), nodes in scan.by_op.items():
        if (domain, op) in defined or (domain, op) in operators.REWRITES or operators.is_known(domain, op):
            continue
        if op in _VARIABLE_OPS:
            variables += nodes
        else:
            unknown[f"{domain}::{op}" if domain else op] = list(map(title, nodes))
    found = list(scan.findings())
    if variables:
        found.append(_unfrozen(variables))
    if unknown:
        found.append(_unknown_operators(unknown))
    return found


def _unknown_operators(nodes_by_op: dict[str, list[str]]) -> Finding:
    kinds = (f"{op} ({listed(names, 2)})" for op, names in nodes_by_op.items())
    message = (
        f"onnxruntime doesn't know {listed(kinds, 20)}, so the model can't be run or checked here. "
        "Use nk.fixes.replace_node, remove_node or cut, or define the operator with nk.rewrite."
    )
    nodes = tuple(name for names in nodes_by_op.values() for name in names)
    return Finding("unknown-operator", "warning", message, nodes)


def _unfrozen(nodes: list[NodeProto]) -> Finding:
    holders = [node for node in nodes if not node.input] or nodes
    names = [attributes_of(node, repr).get("shared_name") or title(node) for node in holders]
    ops = dict.fromkeys(node.op_type for node in nodes)
    message = (
        f"TensorFlow variables were left in the graph as {listed(ops)}, without their values: "
        f"{listed(names)}. The graph was exported before freezing. Pass nk.load the SavedModel or "
        "checkpoint, and convert will freeze it."
    )
    return Finding("unfrozen-variables", "error", message, tuple(map(title, nodes)))


def _without_unused(file: OnnxFile, found: list[Finding]) -> list[Finding]:
    """A fault that has no fix of its own goes away with its nodes, if no output depends on them."""
    unfixable = [finding for finding in found if not finding.fixes]
    if not unfixable or not file.proto.graph.output:
        return found
    fix = repairs.DropUnusedNodes()
    left = _graph_findings(GraphScan(fix.repair(file)))
    codes_left = {finding.code for finding in left}
    gone = [finding for finding in unfixable if finding.code not in codes_left]
    if not gone:
        return found
    nodes = tuple(name for finding in gone for name in finding.nodes)
    message = f"Nodes that no output depends on keep the model from loading: {listed(nodes)}."
    return [Finding("unused-broken-nodes", "error", message, nodes, (fix,)), *left]


def _rewritable(scan: GraphScan) -> Iterator[Finding]:
    for domain, op in operators.REWRITES:
        names = tuple(map(title, scan.by_op.get((domain, op), ())))
        if names:
            message = f"{op} has a definition from nk.rewrite, for {counted(len(names), 'node')}."
            yield Finding("rewritten-operator", "info", message, names, (ExpandOperator(op, domain),))


def _ir_version(file: OnnxFile) -> Iterator[Finding]:
    version = file.proto.ir_version
    if version > opsets.RUNTIME_IR_VERSION:
        message = f"IR version {version} is too new: onnxruntime reads up to {opsets.RUNTIME_IR_VERSION}."
        yield Finding("ir-too-new", "error", message, (), (repairs.LowerIrVersion(),))


def _opset(file: OnnxFile) -> Iterator[Finding]:
    opset = opsets.opset_of(file.proto)
    if opset <= opsets.RUNTIME_OPSET:
        return
    message = f"Opset {opset} is too new: onnxruntime runs up to {opsets.RUNTIME_OPSET}."
    newest = toolchain.newest_opset()
    if opset > newest:
        message += f" The installed onnx knows up to {newest}, so upgrade it if you can."
        yield Finding("opset-too-new", "error", message, (), (repairs.AssumeOpset(newest),))
        return
    try:
        in_opset(repairs.SortNodes().repair(repairs.MergeDuplicates().repair(file)), opsets.RUNTIME_OPSET)
    except OpsetError as error:  # lowering may still know the operator; only the check is lost
        yield Finding(
            "opset-too-new", "warning", f"{message} It can't be run or checked here, since {error}."
        )
    else:
        yield Finding("opset-too-new", "error", message, (), (repairs.SetOpset(opsets.RUNTIME_OPSET),))


def _listed_weights(graph: GraphProto) -> Iterator[Finding]:
    stored = {tensor.name for tensor in graph.initializer}
    names = [info.name for info in graph.input if info.name in stored]
    if names:
        message = (
            f"The inputs list {counted(len(names), 'weight')} ({listed(names, 3)}), which keeps runtimes "
            "from treating them as constants."
        )
        yield Finding("weights-as-inputs", "warning", message, tuple(names), (repairs.UnlistWeights(),))
