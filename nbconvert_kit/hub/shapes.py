"""The types and shapes of an ONNX model's inner tensors."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.hub.opsets import allow_unlisted_weights
from nbconvert_kit.hub.proto import GraphProto, ModelProto, TensorProto
from nbconvert_kit.hub.topology import refill, sort
from nbconvert_kit.hub.values import all_graphs, copy_of, info_of, own_tensors, spec_of, spec_of_tensor
from nbconvert_kit.hub.workers import WORKER, onnxruntime_worker, toolchain


def declared(graph: GraphProto) -> dict[str, TensorSpec]:
    """What the graph and its subgraphs say of their tensors. The main graph wins where a name recurs."""
    specs = {}
    for part in reversed(list(all_graphs(graph))):
        for info in (*part.value_info, *part.output, *part.input):
            specs[info.name] = spec_of(info)
        for tensor in part.initializer:
            specs[tensor.name] = spec_of_tensor(tensor, tensor.name)
    return specs


def inferred(model: ModelProto) -> dict[str, TensorSpec]:
    """All that can be worked out, however broken the graph is."""
    annotated = copy_of(model)
    sort(annotated.graph)
    with attempt():
        annotated = ModelProto.FromString(toolchain.infer_shapes(annotated.SerializeToString()))
    return _specs_in(annotated, model)


def strictly_inferred(model: ModelProto) -> dict[str, TensorSpec]:
    """The tensors of a sorted graph. Raises ValueError with the cause if its shapes or types can't work."""
    annotated, failure = toolchain.infer_shapes_strictly(model.SerializeToString())
    if failure:
        raise ValueError(_tidied(failure))
    return _specs_in(ModelProto.FromString(annotated), model)


def contradiction(model: ModelProto) -> str | None:
    """Why the graph's shapes or types can't work, where inference can tell."""
    _, failure = toolchain.infer_shapes_strictly(model.SerializeToString())
    return _tidied(failure) if failure else None


def _tidied(failure: str) -> str:
    return re.sub(r".*error\(s\): |\[\w+Error\] ", "", failure.splitlines()[0])


def are_stale(model: ModelProto) -> bool:
    """Whether a declared type or shape is not what follows from the inputs."""
    bare = copy_of(model)
    _forget_declarations(bare.graph)
    for info in bare.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not dim.WhichOneof("value") or dim.dim_value < 0:
                dim.dim_param = f"{info.name}[{axis}]"  # so that inference follows it
    actual = inferred(bare)
    claims = map(spec_of, (*model.graph.value_info, *model.graph.output))
    return any(_contradicts(claim, actual[claim.name]) for claim in claims if claim.name in actual)


def _contradicts(claim: TensorSpec, actual: TensorSpec) -> bool:
    if claim.dtype is not None and actual.dtype is not None and claim.dtype != actual.dtype:
        return True
    if claim.shape is None or actual.shape is None:
        return False
    if len(claim.shape) != len(actual.shape):
        return True
    sizes = zip(claim.shape, actual.shape, strict=True)
    return any(isinstance(claimed, int) and size not in (claimed, None) for claimed, size in sizes)


def completed(model: ModelProto, specs: Mapping[str, TensorSpec]) -> Mapping[str, TensorSpec]:
    """`specs` with the sizes that ONNX's inference misses because the graph computes them."""
    unclear = {}
    for node in model.graph.node:
        for name in filter(None, node.output):
            spec = specs.get(name) or TensorSpec(name, None, None)
            if spec.shape is None or None in spec.shape:
                unclear[name] = spec
    folded: dict[str, list[Size]] = {}
    if unclear:
        with attempt():
            folded = onnxruntime_worker.folded_shapes(_without_weights(model, unclear))
    symbols = _symbols(model.graph)
    result = dict(specs)
    for name, shape in folded.items():
        # onnxruntime gives no sizes both for a scalar and for an unknown rank.
        found = _without_made_up_names(TensorSpec(name, None, tuple(shape) or None), symbols)
        result[name] = _merged(unclear[name], found, keep_sizes=True)
    return result


def _without_weights(original: ModelProto, outputs: Iterable[str]) -> bytes:
    """A copy with these outputs, whose large weights are inputs, so that none is read."""
    model = copy_of(original)
    weight_inputs = []
    for graph in all_graphs(model.graph):
        stored = own_tensors(graph)
        large = {name for name, tensor in stored.items() if tensor.data_location == TensorProto.EXTERNAL}
        weight_inputs += [info_of(spec_of_tensor(stored[name], name)) for name in large]
        refill(graph.input, [info for info in graph.input if info.name not in stored])
        refill(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in large])
        refill(graph.node, [node for node in graph.node if large.isdisjoint(node.output)])
    model.graph.input.extend(weight_inputs)
    refill(model.graph.output, [info_of(TensorSpec(name, None, None)) for name in outputs])
    allow_unlisted_weights(model)
    return model.SerializeToString()


def refresh(model: ModelProto, *, keep_sizes: bool, find_computed: bool = False) -> None:
    """Work the outputs' shapes out again after an edit.

    `keep_sizes` trusts the declared sizes. `find_computed` also has onnxruntime fold the graph's
    shape arithmetic, for the sizes that ONNX's inference misses.
    """
    before = [spec_of(info) for info in model.graph.output]
    if find_computed and not all(spec.is_static for spec in before):
        WORKER.start()  # onnxruntime starts up while inference runs
    if not keep_sizes:
        _forget_declarations(model.graph)
    specs = inferred(model)
    free = [spec.name for spec in before if not specs[spec.name].is_static] if find_computed else []
    if free:
        # A declared name would hide a size that the graph computes.
        found = completed(model, specs | {name: replace(specs[name], shape=None) for name in free})
        specs |= {name: _merged(specs[name], found[name], keep_sizes=True) for name in free}
    for old, info in zip(before, model.graph.output, strict=True):
        spec = _merged(old, specs[old.name], keep_sizes=keep_sizes)
        if spec.dtype is not None:
            info.type.CopyFrom(info_of(spec).type)


def _forget_declarations(main: GraphProto) -> None:
    for graph in all_graphs(main):
        del graph.value_info[:]
        for info in graph.output:
            if info.type.HasField("tensor_type"):
                info.ClearField("type")
        if graph is not main:
            for info in graph.input:
                for dim in info.type.tensor_type.shape.dim:
                    dim.Clear()


def _merged(old: TensorSpec, new: TensorSpec, *, keep_sizes: bool) -> TensorSpec:
    """`new`, with its gaps filled from `old`. Without `keep_sizes`, only by its names for free sizes."""
    dtype = old.dtype if new.dtype is None else new.dtype
    if old.shape is None:
        return TensorSpec(old.name, dtype, new.shape)
    kept = tuple(size if keep_sizes or isinstance(size, str) else None for size in old.shape)
    if new.shape is None:
        return TensorSpec(old.name, dtype, kept)
    if len(kept) != len(new.shape):
        return TensorSpec(old.name, dtype, new.shape)
    sizes = (earlier if size is None else size for earlier, size in zip(kept, new.shape, strict=True))
    return TensorSpec(old.name, dtype, tuple(sizes))


def _specs_in(annotated: ModelProto, original: ModelProto) -> dict[str, TensorSpec]:
    symbols = _symbols(original.graph)
    return {name: _without_made_up_names(spec, symbols) for name, spec in declared(annotated.graph).items()}


def _symbols(graph: GraphProto) -> set[str]:
    """The names that the model gives to free sizes."""
    symbols: set[str] = set()
    for part in all_graphs(graph):
        for info in (*part.input, *part.output, *part.value_info):
            symbols.update(dim.dim_param for dim in info.type.tensor_type.shape.dim)
    return symbols


def _without_made_up_names(spec: TensorSpec, symbols: set[str]) -> TensorSpec:
    """Inference invents names, such as "unk__3", for the sizes that it can't work out."""
    if spec.shape is None or spec.is_static:
        return spec
    sizes = (size if isinstance(size, int) or size in symbols else None for size in spec.shape)
    return replace(spec, shape=tuple(sizes))
