"""The oldest software that opens an ONNX model."""

from typing import NamedTuple

from nbconvert_kit.core.text import listed
from nbconvert_kit.hub.opsets import STANDARD_DOMAINS, ir_version_for, opset_of
from nbconvert_kit.hub.proto import ModelProto, NodeProto
from nbconvert_kit.hub.values import all_graphs, all_nodes, attributes_of

TENSORRT_KEY = "nbconvert_kit.tensorrt"
"""The metadata entry with the version of TensorRT that a file was written for."""
ML_DOMAIN = "ai.onnx.ml"
_IR_VERSION_BY_ML_OPSET = {2: 6, 3: 8, 4: 9, 5: 10}


class _Release(NamedTuple):
    """A release of onnxruntime, with the newest version of each kind that it was seen to open."""

    name: str
    opset: int
    ir_version: int
    ml_opset: int


_RELEASES = (
    _Release("1.8", 14, 7, 2),
    _Release("1.9", 15, 8, 2),
    _Release("1.11", 16, 8, 3),
    _Release("1.12", 17, 8, 3),
    _Release("1.15", 18, 9, 3),
    _Release("1.16", 19, 9, 3),
    _Release("1.17", 20, 9, 4),
    _Release("1.18", 21, 10, 5),
    _Release("1.21", 22, 10, 5),
    _Release("1.23", 23, 11, 5),
    _Release("1.25", 26, 13, 5),
    _Release("1.32", 28, 14, 5),
)
"""Left out are releases that open an opset but failed on many of its operators, or crashed."""
_LATE_KERNELS = {
    "DeformConv": "1.25",
    "TreeEnsemble": "1.21",
    "MatMulNBits": "1.17",
    "GatherBlockQuantized": "1.23",
}


def lowest_ir_version(model: ModelProto) -> int:
    """Element types need no look: each came with an opset."""
    versions = [ir_version_for(opset_of(model)), _IR_VERSION_BY_ML_OPSET.get(_ml_opset(model), 0)]
    if any(graph.sparse_initializer for graph in all_graphs(model.graph)):
        versions.append(6)
    for function in model.functions:
        versions.append(9 if function.attribute_proto else 8)
        if function.overload or function.value_info:
            versions.append(10)
    return max(versions)


def tensorrt_version(model: ModelProto) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == TENSORRT_KEY), None)


def needs(model: ModelProto) -> str:
    """For example "onnxruntime 1.12 or later"."""
    version = tensorrt_version(model)
    if version:
        return f"TensorRT {version}"
    late = set(map(_first_release_for, all_nodes(model.graph)))
    first = max(index for index, release in enumerate(_RELEASES) if index == 0 or release.name in late)
    release = next((release for release in _RELEASES[first:] if _opens(release, model)), None)
    text = (
        f"onnxruntime {release.name} or later" if release else f"onnxruntime newer than {_RELEASES[-1].name}"
    )
    domains = _other_domains(model)
    if domains:
        text += f", with the operators of {listed(domains)}"
    return text


def _first_release_for(node: NodeProto) -> str | None:
    """If a right kernel came later than the operator's opset."""
    if node.op_type == "ConvTranspose" and attributes_of(node, repr).get("auto_pad") in (
        "SAME_UPPER",
        "SAME_LOWER",
    ):
        return "1.15"  # earlier ones pad the other side
    return _LATE_KERNELS.get(node.op_type)


def _opens(release: _Release, model: ModelProto) -> bool:
    return (
        opset_of(model) <= release.opset
        and model.ir_version <= release.ir_version
        and _ml_opset(model) <= release.ml_opset
    )


def _ml_opset(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain == ML_DOMAIN), 0)


def _other_domains(model: ModelProto) -> list[str]:
    """Those whose operators come and go with no version to tell by."""
    defined = {*STANDARD_DOMAINS, ML_DOMAIN, *(function.domain for function in model.functions)}
    if all(entry.domain in defined for entry in model.opset_import):
        return []
    return sorted({node.domain for node in all_nodes(model.graph)} - defined)
