"""ONNX's own schemas, shape inference, inliner and opset converter. Imported in a worker only.

They are C++ and can crash on a broken graph. The extension is loaded without the Python package around
it, which takes half a second to import. Models come and go serialized.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

from nbconvert_kit.hub.schemas import Revision, Schema


def _extension() -> ModuleType:
    package = find_spec("onnx")
    assert package is not None, "onnx is a dependency"
    spec = PathFinder.find_spec("onnx.onnx_cpp2py_export", package.submodule_search_locations)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_ONNX = _extension()


def infer_shapes(model: bytes, *, strict: bool = False) -> bytes:
    try:
        return _ONNX.shape_inference.infer_shapes(
            model, check_type=strict, strict_mode=strict, data_prop=True
        )
    except _ONNX.shape_inference.InferenceError:
        # Following the values of small tensors fails on some valid broadcasts.
        return _ONNX.shape_inference.infer_shapes(
            model, check_type=strict, strict_mode=strict, data_prop=False
        )


def infer_shapes_strictly(model: bytes) -> tuple[bytes, str]:
    """The annotated model, or else why its shapes or types can't work."""
    try:
        return infer_shapes(model, strict=True), ""
    except (_ONNX.shape_inference.InferenceError, _ONNX.checker.ValidationError, ValueError) as error:
        return b"", str(error)


def convert_version(model: bytes, opset: int) -> bytes:
    return _ONNX.version_converter.convert_version(model, opset)


def inline_functions(model: bytes) -> bytes:
    return _ONNX.inliner.inline_local_functions(model, True)


def newest_opset() -> int:
    return _ONNX.defs.schema_version_map()[""][1]


def schema(op: str, opset: int) -> Schema | None:
    if not _ONNX.defs.has_schema(op, opset, ""):
        return None
    found = _ONNX.defs.get_schema(op, opset, "")
    types = {name: attribute.type.value for name, attribute in found.attributes.items()}
    required = [name for name, attribute in found.attributes.items() if attribute.required]
    return Schema(found.min_input, found.max_input, found.max_output, types, required)


def schemas(ops: list[str], opset: int) -> dict[str, Schema | None]:
    return {op: schema(op, opset) for op in ops}


def revisions(ops: list[str], older: int, newer: int) -> dict[str, list[Revision]]:
    """For each operator, its changes after the older opset and up to the newer one, the latest first."""
    return {op: _revisions(op, older, newer) for op in ops}


def _revisions(op: str, older: int, newer: int) -> list[Revision]:
    found: list[Revision] = []
    while _ONNX.defs.has_schema(op, newer, ""):
        later = _ONNX.defs.get_schema(op, newer, "")
        if later.since_version <= older:
            break
        newer = later.since_version - 1
        if not _ONNX.defs.has_schema(op, newer, ""):
            return [*found, Revision(later.since_version, True, {}, 0)]
        earlier = _ONNX.defs.get_schema(op, newer, "")
        added = later.attributes.keys() - earlier.attributes.keys()
        defaults = {name: later.attributes[name]._default_value for name in added}
        found.append(Revision(later.since_version, False, defaults, earlier.max_input))
    return found
