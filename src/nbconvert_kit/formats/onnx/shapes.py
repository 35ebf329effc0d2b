"""The types and shapes of an ONNX model's inner tensors."""

import re
from dataclasses import replace
from typing import Any

from nbconvert_kit.core.errors import CancelledError, ModelError
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.formats.onnx.proto import GraphProto, ModelProto
from nbconvert_kit.formats.onnx.topology import sort
from nbconvert_kit.formats.onnx.values import all_graphs, dtype_of, info_of, spec_of
from nbconvert_kit.worker import Worker

_WORKER = Worker("ONNX", "formats.onnx.toolchain")


def toolchain(function: str, *args: Any) -> Any:
    return _WORKER.call(f"formats.onnx.toolchain:{function}", *args)


def declared(graph: GraphProto) -> dict[str, TensorSpec]:
    """What the graph and its subgraphs say of their tensors. The main graph wins where a name recurs."""
    specs = {}
    for part in reversed(list(all_graphs(graph))):
        specs.update({info.name: spec_of(info) for info in (*part.value_info, *part.output, *part.input)})
        specs.update({t.name: TensorSpec(t.name, dtype_of(t.data_type), tuple(t.dims)) for t in part.initializer})
    return specs


def inferred(model: ModelProto) -> dict[str, TensorSpec]:
    """All that can be worked out, however broken the graph is."""
    ordered = ModelProto.FromString(model.SerializeToString())
    sort(ordered.graph)
    stated = declared(model.graph)
    try:
        found = ModelProto.FromString(toolchain("infer_shapes", ordered.SerializeToString(), False))
    except CancelledError:
        raise
    except ModelError:
        return stated
    symbols = {size for spec in stated.values() for size in spec.shape or ()}
    return {name: _without_made_up_names(spec, symbols) for name, spec in declared(found.graph).items()}


def contradiction(model: ModelProto) -> str | None:
    """Why the graph's shapes or types can't work, where inference can tell."""
    try:
        toolchain("infer_shapes", model.SerializeToString(), True)
    except CancelledError:
        raise
    except ModelError as error:
        return re.sub(r".*error\(s\): |\[\w+Error\] ", "", str(error).splitlines()[0])
    return None


def refresh(model: ModelProto, *, still_true: bool) -> None:
    """Work the outputs' shapes out again after an edit. `still_true` keeps the sizes that were declared."""
    before = [spec_of(info) for info in model.graph.output]
    if not still_true:
        for depth, graph in enumerate(all_graphs(model.graph)):
            del graph.value_info[:]
            for info in graph.output:
                if info.type.HasField("tensor_type"):
                    info.ClearField("type")
            for info in graph.input if depth else ():
                for dim in info.type.tensor_type.shape.dim:
                    dim.Clear()
    specs = inferred(model)
    for old, info in zip(before, model.graph.output, strict=True):
        if (spec := _merged(old, specs[old.name], still_true)).dtype is not None:
            info.type.CopyFrom(info_of(spec).type)


def _merged(old: TensorSpec, new: TensorSpec, still_true: bool) -> TensorSpec:
    dtype = old.dtype if new.dtype is None else new.dtype
    kept = old.shape and tuple(size if still_true or isinstance(size, str) else None for size in old.shape)
    if new.shape is None or kept is None or len(kept) != len(new.shape):
        return TensorSpec(old.name, dtype, kept if new.shape is None else new.shape)
    sizes = (earlier if size is None else size for earlier, size in zip(kept, new.shape, strict=True))
    return TensorSpec(old.name, dtype, tuple(sizes))


def _without_made_up_names(spec: TensorSpec, symbols: set[Size]) -> TensorSpec:
    if spec.shape is None or spec.is_static:
        return spec
    return replace(spec, shape=tuple(s if isinstance(s, int) or s in symbols else None for s in spec.shape))
