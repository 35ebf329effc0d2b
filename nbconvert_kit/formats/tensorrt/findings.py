"""Holds a whole model against TensorRT's rules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.formats.tensorrt import rules
from nbconvert_kit.formats.tensorrt.rules import Shape, Subject
from nbconvert_kit.hub.opsets import opset_of
from nbconvert_kit.hub.topology import title

_ADVICE = {
    "unsupported-operator": "Use nk.fixes.replace_node or cut, or supply a TensorRT plugin.",
    "tensorrt-restriction": "Use nk.fixes.set_attribute, replace_node or cut.",
    "tensorrt-tensor": "Use nk.fixes.set_dtype, set_shape or cut.",
}


@dataclass(frozen=True)
class Violation:
    """Something that the model uses, and TensorRT lacks. `what` completes "TensorRT has no ..."."""

    code: str
    what: str
    nodes: tuple[str, ...]

    def finding(self, version: str) -> Finding:
        message = f"TensorRT {version} has no {self.what}: {listed(self.nodes, 3)}. {_ADVICE[self.code]}"
        return Finding(self.code, "error", message, self.nodes)


def violations(subject: Subject) -> list[Violation]:
    found = defaultdict(list)
    for node in subject.nodes:
        if subject.lacks_operator(node):
            found["unsupported-operator", node.op_type].append(title(node))
        else:
            for restriction in rules.restrictions(node, subject):
                found["tensorrt-restriction", restriction].append(title(node))
    model = subject.file.proto
    if opset_of(model) not in subject.release.opsets:
        found["tensorrt-restriction", f"opset {opset_of(model)}"].append(model.graph.name)
    for what, owner in _unfit_tensors(subject):
        found["tensorrt-tensor", what].append(owner)
    return [Violation(code, what, tuple(nodes)) for (code, what), nodes in found.items()]


def _unfit_tensors(subject: Subject) -> Iterator[tuple[str, str]]:
    """Each with the input that it is, or the node that makes it."""
    file = subject.file
    ends = {spec.name for spec in file.inputs + file.outputs}
    owners = {spec.name: spec.name for spec in file.inputs}
    for node in subject.nodes:
        if not subject.lacks_operator(node):
            owners.update((name, title(node)) for name in node.output if name)
    for name, owner in owners.items():
        spec = subject.spec(name)
        if len(spec.shape or ()) > rules.MAX_RANK:
            yield f"tensors of rank over {rules.MAX_RANK}", owner
        if spec.dtype is not None and spec.dtype.name in rules.ABSENT_DTYPES:
            yield f"{'string' if spec.dtype.kind == 'O' else spec.dtype} tensors", owner
        if spec.dtype == "uint8" and name not in ends:
            yield "uint8 tensors but for inputs and outputs", owner
    for spec in file.inputs:
        if spec.shape is None:
            yield "inputs of unknown rank", spec.name


def warnings(subject: Subject) -> list[Finding]:
    return [*_float64(subject), *_int64(subject), *_uneven_branches(subject)]


def float64_nodes(subject: Subject) -> list[str]:
    def is_double(names: Sequence[str]) -> bool:
        return any(subject.spec(name).dtype == "float64" for name in names)

    return [title(node) for node in subject.nodes if is_double(node.input) or is_double(node.output)]


def _float64(subject: Subject) -> Iterator[Finding]:
    names = float64_nodes(subject)
    if names:
        message = f"TensorRT computes {counted(len(names), 'float64 node')} in float32 (first: {names[0]})."
        yield Finding("tensorrt-float64", "warning", message, tuple(names))


def _int64(subject: Subject) -> Iterator[Finding]:
    names = [spec.name for spec in subject.file.inputs + subject.file.outputs if spec.dtype == "int64"]
    if names and subject.release.is_8:
        message = f"TensorRT 8 holds int64 in 32 bits, so its engine binds {listed(names)} as int32."
        yield Finding("tensorrt-int64", "warning", message, tuple(names))


def _uneven_branches(subject: Subject) -> Iterator[Finding]:
    names = []
    for node in subject.nodes:
        if node.op_type == "If" and any(_differ(*pair) for pair in rules.branch_shapes(node, subject)):
            names.append(title(node))
    if names:
        message = f"The branches of {listed(names, 3)} differ in shape, which TensorRT 8 and 10.10 refuse."
        yield Finding("tensorrt-branch-shapes", "warning", message, tuple(names))


def _differ(first: Shape, second: Shape) -> bool:
    """In a fixed size. Different ranks are an error of their own."""
    if len(first) != len(second):
        return False
    for size, other in zip(first, second, strict=True):
        if isinstance(size, int) and isinstance(other, int) and size != other:
            return True
    return False
