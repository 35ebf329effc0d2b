"""Carries out each of `nk.fixes` on a TensorFlow model, under the fix's own name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import InputChoice
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array, Size
from nbconvert_kit.core.state import state_finding
from nbconvert_kit.formats.tensorflow import outline, parsing
from nbconvert_kit.formats.tensorflow.checkpoint import with_values
from nbconvert_kit.formats.tensorflow.inlining import inline_calls
from nbconvert_kit.formats.tensorflow.interface import inputs_for, ranked_outputs
from nbconvert_kit.formats.tensorflow.model import SIZE_NAMES, TensorFlowGraph
from nbconvert_kit.formats.tensorflow.repair import exposing, flags, pruning, variables
from nbconvert_kit.formats.tensorflow.rewiring import detached, named, redirected, replacing, trimmed
from nbconvert_kit.formats.tensorflow.saving import valued_variables
from nbconvert_kit.hub.tensorflow import augmentation, dropout, folding, statistics
from nbconvert_kit.hub.tensorflow.analysis.infer import infer
from nbconvert_kit.hub.tensorflow.dtypes import CODES, DType
from nbconvert_kit.hub.tensorflow.graph import (
    SAVED_VALUE,
    Attributes,
    Graph,
    Op,
    Shape,
    constant,
    fresh,
    identity,
    placeholder,
)
from nbconvert_kit.hub.tensorflow.op_signatures import attribute_names, dtype_of, is_known, output_types
from nbconvert_kit.hub.tensorflow.proto import GraphDef, Message


def select(model: TensorFlowGraph, inputs: InputChoice, outputs: Sequence[str] | None) -> TensorFlowGraph:
    tensors = model.outline.tensors
    shapes = {resolve(name, tensors, "tensor"): shape for name, shape in inputs.items()}
    chosen = [resolve(name, tensors, "tensor") for name in outputs or ()]
    for name in (*shapes, *chosen):
        if not model.graph.has(name):
            raise ModelError(
                f"{name} lies inside a function. Cut the graph before or after its loop or branch."
            )
    new_inputs = [name for name in shapes if name not in model.input_names]
    graph = _with_inputs(model, shapes, new_inputs)

    results = chosen or model.output_names
    feedable = {*shapes, *model.input_names}
    needed = graph.needed(results, stop=lambda op: op.name in feedable)
    for name in new_inputs:
        if name not in needed:
            raise ModelError(f"The outputs don't depend on {name}, so it can't be an input.")
    is_cut = bool(chosen or new_inputs)
    kept = [name for name in model.input_names if name in needed or name in shapes or not is_cut]
    # Naming only some of the inputs says nothing about their order.
    order = kept if shapes.keys() < set(kept) else [*shapes, *kept]
    input_names = inputs_for(graph, results, order)
    if is_cut:
        graph = trimmed(graph, [*input_names, *results])
    selected = model.edited(graph, input_names, chosen or None)
    if _only_pins(model, selected):
        return replace(selected, source=replace(model.source, size=None))
    return selected


def _with_inputs(model: TensorFlowGraph, shapes: InputChoice, new_inputs: Sequence[str]) -> Graph:
    graph = model.graph
    if new_inputs:  # an assert must not keep the part that is cut off
        graph = pruning.without_waiting(graph)
    pinned = [name for name, shape in shapes.items() if shape is not None]
    placeholders = [_input(model, name, shapes[name]) for name in dict.fromkeys([*pinned, *new_inputs])]
    graph = replacing(graph, placeholders)
    return graph.everywhere(_without_recorded_shapes) if pinned else graph


def _input(model: TensorFlowGraph, name: str, shape: tuple[Size, ...] | None) -> Op:
    known = (model.outline if name in model.input_names else model.detailed_outline).tensors[name]
    if shape is None:
        return placeholder(name, dtype_of(model.graph, name), known.shape)
    if known.shape and len(shape) != len(known.shape):
        raise ModelError(f"The shape {list(shape)} doesn't fit {known}, which has {len(known.shape)} axes.")
    op = placeholder(name, dtype_of(model.graph, name), shape)
    size_names = [size if isinstance(size, str) else "" for size in shape]
    return op.with_attrs(**{SIZE_NAMES: size_names}) if any(size_names) else op


def _only_pins(model: TensorFlowGraph, selected: TensorFlowGraph) -> bool:
    """Whether `model` takes every call that `selected` does, and gives the same outputs."""
    if {*selected.input_names} != {*model.input_names} or {*selected.output_names} != {*model.output_names}:
        return False
    old_shapes = {spec.name: spec.shape or () for spec in model.inputs}
    for spec in selected.inputs:
        for old, new in zip(old_shapes[spec.name], spec.shape or (), strict=False):
            if isinstance(old, int) and old != new:
                return False
    return True


def _without_recorded_shapes(graph: Graph) -> Graph:
    recorded = (op for op in graph.ops.values() if "_output_shapes" in op.attrs or op.callees)
    return graph.changed(op.with_attrs(_output_shapes=None, output_shapes=None) for op in recorded)


def bind(model: TensorFlowGraph, name: str, value: Array) -> TensorFlowGraph:
    graph = flags.bound(model.graph, name, value, model.ends)
    return model.edited(graph, [other for other in model.input_names if other != name])


def fold_branches(model: TensorFlowGraph) -> TensorFlowGraph:
    return model.edited(flags.settled(model.graph, model.ends))


def cut_input_pipeline(model: TensorFlowGraph) -> TensorFlowGraph:
    return model.edited(model.fed)


def drop_training_nodes(model: TensorFlowGraph) -> TensorFlowGraph:
    return _pruned(model, model.fed)


def _pruned(model: TensorFlowGraph, graph: Graph) -> TensorFlowGraph:
    """A model of just what inference needs of `graph`."""
    graph = pruning.for_inference(graph, model.input_names, model.output_names)
    return model.edited(pruning.without_copies(graph, model.ends))


def freeze_variables(model: TensorFlowGraph) -> TensorFlowGraph:
    graph = trimmed(model.fed, model.ends)
    graph = variables.frozen(graph, variables.freezable(graph, model.output_names))
    return _pruned(model, flags.settled(graph, model.ends))


def fold_batch_norm(model: TensorFlowGraph) -> TensorFlowGraph:
    model = freeze_variables(model)
    model.graph.verify_weights()
    facts = infer(model.graph)
    chains = [chain for chain in folding.chains(model.graph, facts, model.ends) if folding.is_scaled(chain)]
    return _pruned(model, folding.folded(model.graph, facts, chains))


def expose_state(model: TensorFlowGraph) -> TensorFlowGraph:
    graph = trimmed(model.fed, model.ends)
    try:
        graph, next_values = exposing.exposed(graph, [graph.ops[spec.name] for spec in model.state])
    except UnsupportedError as obstacle:
        finding = state_finding([spec.name for spec in model.state], (), str(obstacle))
        raise ModelError(finding.message) from None
    inputs = [*model.input_names, *next_values]
    outputs = [*model.output_names, *next_values.values()]
    return _pruned(model.edited(graph, inputs, outputs), graph)


def reset_state(model: TensorFlowGraph) -> TensorFlowGraph:
    graph = expose_state(model).graph
    graph = graph.changed(constant(name, value) for name, value in model.initial_state.items())
    return _pruned(model, graph)


def use_learned_statistics(model: TensorFlowGraph) -> TensorFlowGraph:
    def rewrite(graph: Graph) -> Graph:
        norms = statistics.batch_statistics(graph)
        return statistics.using_learned(pruning.without_moving_averages(graph), norms)

    return _pruned(model, model.fed.everywhere(rewrite))


def remove_dropout(model: TensorFlowGraph) -> TensorFlowGraph:
    return _pruned(model, model.fed.everywhere(lambda graph: dropout.without(graph, dropout.dropouts(graph))))


def remove_augmentation(model: TensorFlowGraph) -> TensorFlowGraph:
    return _pruned(model, model.fed.changed(augmentation.bypasses(model.inference.computing)))


def keep_batch_statistics(model: TensorFlowGraph) -> TensorFlowGraph:
    return _marked(model, statistics.batch_statistics)


def keep_dropout(model: TensorFlowGraph) -> TensorFlowGraph:
    return _marked(model, lambda graph: [found.result for found in dropout.dropouts(graph)])


def _marked(model: TensorFlowGraph, find: Callable[[Graph], list[Op]]) -> TensorFlowGraph:
    def mark(graph: Graph) -> Graph:
        return graph.changed(op.with_attrs(**{dropout.KEPT: True}) for op in find(graph))

    return model.edited(model.graph.everywhere(mark))


def rename(model: TensorFlowGraph, old: str, new: str) -> TensorFlowGraph:
    if old in model.input_names:
        graph = named(model.graph, inputs={new: old}, outputs={})
    else:
        graph = named(model.graph, inputs={}, outputs={new: old})
    inputs = [new if name == old else name for name in model.input_names]
    outputs = [new if name == old else name for name in model.output_names]
    return model.edited(graph, inputs, outputs)


def with_outputs(model: TensorFlowGraph, outputs: Mapping[str, str]) -> TensorFlowGraph:
    """`outputs` gives the tensor for each name. One tensor may have several."""
    return model.edited(named(model.graph, inputs={}, outputs=outputs), outputs=list(outputs))


def reorder(model: TensorFlowGraph, inputs: Sequence[str], outputs: Sequence[str]) -> TensorFlowGraph:
    return model.edited(model.graph, inputs, outputs)


def set_dtype(model: TensorFlowGraph, name: str, dtype: DType) -> TensorFlowGraph:
    if name in model.input_names:
        return preprocess(model, name, dtype, np.array(0), np.array(1), None)
    graph, inner = detached(model.graph, name)
    # Only the output changes: other readers go on with the old type.
    readers = redirected(graph.ops.values(), {name: inner})
    return model.edited(graph.changed([*readers, _cast(name, inner, dtype_of(graph, inner), dtype)]))


def _cast(name: str, tensor: str, source: DType | None, target: DType | None) -> Op:
    return Op(name, "Cast", (tensor,), {"SrcT": source, "DstT": target})


def preprocess(
    model: TensorFlowGraph, name: str, dtype: DType, mean: Array, scale: Array, reverse_axis: int | None
) -> TensorFlowGraph:
    graph = model.fed
    inner_dtype = graph.ops[name].attrs["dtype"]
    ops = [graph.ops[name].with_attrs(dtype=dtype)]

    def append_step(kind: str, operand: Array) -> None:
        step = fresh(f"{name}_{kind}", graph.ops)
        stored = constant(fresh(f"{step}/operand", graph.ops), operand)
        ops.extend([stored, Op(step, kind, (ops[-1].name, stored.name), {"T": inner_dtype})])

    if dtype != inner_dtype:
        ops.append(_cast(fresh(f"{name}_cast", graph.ops), name, dtype, inner_dtype))
    if reverse_axis is not None:
        append_step("ReverseV2", np.array([reverse_axis], np.int32))
    if mean.any():
        append_step("Sub", mean.astype(inner_dtype))
    if (scale != 1).any():
        append_step("Mul", scale.astype(inner_dtype))
    readers = redirected(graph.ops.values(), {name: ops[-1].name})
    return model.edited(graph.changed([*readers, *ops]))


def _with_op(model: TensorFlowGraph, name: str, change: Callable[[Graph, Op], Op]) -> TensorFlowGraph:
    """With one operator changed, in the main graph or in a function."""
    graph = model.graph
    function, op = outline.find_op(graph, name)
    if function is None:
        graph = graph.changed([change(graph, op)])
    else:
        body = graph.body(graph.functions[function])
        changed = replace(graph.functions[function], ops=body.changed([change(body, op)]).ops)
        graph = Graph(graph.ops, {**graph.functions, function: changed}, graph.producer)
    return model.edited(graph.everywhere(_without_recorded_shapes))


def remove_node(model: TensorFlowGraph, node: str) -> TensorFlowGraph:
    def bypass(graph: Graph, op: Op) -> Op:
        computed = [tensor for tensor in op.inputs if graph.source(graph.behind(tensor)).weight is None]
        further_outputs = map(op.output, range(1, len(output_types(op))))
        if not op.inputs or any(tensor in graph.readers for tensor in further_outputs):
            raise ModelError(
                f"{node} has no input to stand in for each of its outputs, so it can't be removed."
            )
        tensor = (computed or op.inputs)[0]
        return identity(op.name, tensor, dtype_of(graph, tensor), op.controls)

    return _with_op(model, node, bypass)


def replace_node(model: TensorFlowGraph, node: str, kind: str, attributes: Attributes) -> TensorFlowGraph:
    if not is_known(kind):
        raise ModelError(f"TensorFlow has no operator {kind!r}. Use a name from tf.raw_ops, such as 'Relu'.")

    def change(_: Graph, op: Op) -> Op:
        kept = {key: op.attrs[key] for key in attribute_names(kind) if key in op.attrs}
        return _with_attributes(replace(op, kind=kind, attrs=kept), attributes)

    return _with_op(model, node, change)


def set_attribute(model: TensorFlowGraph, node: str, name: str, value: object) -> TensorFlowGraph:
    return _with_op(model, node, lambda _, op: _with_attributes(op, {name: value}))


def _with_attributes(op: Op, attributes: Attributes) -> Op:
    known = attribute_names(op.kind) or list(op.attrs)
    changed = {}
    for given, value in attributes.items():
        name = resolve(given, known, "attribute")
        changed[name] = _attribute(value, op.attrs.get(name))
    return op.with_attrs(**changed)


def _attribute(value: object, old: object) -> object:
    """The user's value in the type of the one that it replaces."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(old, np.dtype) or isinstance(value, type | np.dtype):
        for dtype in CODES:
            if isinstance(value, str | type | np.dtype) and dtype == _as_dtype(value):
                return dtype
    elif isinstance(value, list | tuple):
        if isinstance(old, Shape):
            return Shape(tuple(value))
        old_item = old[0] if isinstance(old, list) and old else None
        return [_attribute(item, old_item) for item in value]
    elif isinstance(value, bool | int | float) and isinstance(old, float):
        return float(value)
    elif isinstance(value, bool | int | float | str) and not isinstance(old, float | Shape):
        return value
    raise ModelError(
        f"{value!r} can't be this attribute's value. Give a number, text, a dtype or a list of them."
    )


def _as_dtype(value: str | type | DType) -> DType:
    try:
        return np.dtype(value)
    except TypeError:
        raise ModelError(f"{value!r} is no type of NumPy's. Give one such as 'float32'.") from None


def set_weight(model: TensorFlowGraph, name: str, value: Array) -> TensorFlowGraph:
    def change(_: Graph, op: Op) -> Op:
        return op.with_attrs(**{"value" if op.kind == "Const" else SAVED_VALUE: value})

    return _with_op(model, name, change)


def apply(model: TensorFlowGraph, function: Callable[[Message], object]) -> TensorFlowGraph:
    graph_def = model.native()
    returned = function(graph_def)
    edited = graph_def if returned is None else returned
    if not isinstance(edited, GraphDef):
        raise ModelError(f"The function must edit the GraphDef or return one, not a {type(edited).__name__}.")
    # A GraphDef holds no values of variables, so they are put back by name.
    values = {op.name: op.weight for op in valued_variables(model.graph)}
    graph = with_values(inline_calls(parsing.graph_from(edited)), values)
    outputs = [name for name in model.output_names if graph.has(name)]
    if not outputs:
        outputs = list(ranked_outputs(graph)[0])
    kept_inputs = [name for name in model.input_names if name in graph.ops]
    return model.edited(graph, inputs_for(graph, outputs, kept_inputs), outputs)
