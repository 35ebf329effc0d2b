"""Pins the sizes of a TFLite model's inputs, and cuts it at inner tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import InputChoice, ModelFile
from nbconvert_kit.core.names import spelling
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.specs import Size
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.tflite import metadata
from nbconvert_kit.formats.tflite.draft import Draft, SubgraphDraft
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator, Subgraph
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.schema import SchemaObject, fb, reporting_damage, text_of
from nbconvert_kit.formats.tflite.state import Variables
from nbconvert_kit.formats.tflite.to_onnx import translate
from nbconvert_kit.formats.tflite.to_onnx.shapes import Shape, inferred_shapes

_LARGEST_SIZE = 2**31 - 1


def select(file: TfliteFile, inputs: InputChoice, outputs: Sequence[str] | None) -> TfliteFile:
    shapes = {file.tensor(name): shape for name, shape in inputs.items()}
    pins = {tensor: _pinned(tensor, shape) for tensor, shape in shapes.items() if shape is not None}
    pins = {tensor: shape for tensor, shape in pins.items() if shape != tensor.spec.shape}
    results = _named_outputs(file, outputs)
    main = _cut(file.main, list(shapes), list(dict.fromkeys(results.values())))
    keeps_names = list(results) == [spec.name for spec in file.outputs]
    if not pins and keeps_names and main.inputs == file.main.inputs:
        return file
    subgraphs = [main if graph is file.main else graph for graph in file.subgraphs]
    number = file.interface.subgraph
    draft = Draft(file)
    all_indices = list(map(_copy, subgraphs, draft.subgraphs))
    indices = all_indices[number]
    if pins:
        tables = {tensor: draft.subgraphs[number].table.tensors[index] for tensor, index in indices.items()}
        _resize(subgraphs, file.variables, pins, tables)
    signature = fb.SignatureDefT(
        signatureKey=file.interface.signature or DEFAULT_SIGNATURE,
        subgraphIndex=number,
        inputs=[fb.TensorMapT(name=tensor.name, tensorIndex=indices[tensor]) for tensor in main.inputs],
        outputs=[fb.TensorMapT(name=name, tensorIndex=indices[tensor]) for name, tensor in results.items()],
    )
    model = draft.finish(signature)
    if (main.inputs, main.outputs) != (file.main.inputs, file.main.outputs):  # it describes the old ones
        model.metadata = [entry for entry in model.metadata or () if text_of(entry.name) != metadata.ENTRY]
    edited = TfliteFile(metadata.repacked(model, file.blob), file.chosen_signature, origin=file.origin)
    return edited.alone() if file.hides_signatures else edited


def expose_state(file: TfliteFile) -> ModelFile:
    """As ONNX, since no TFLite operator takes and gives a fused LSTM's state."""
    return translate.with_exposed_state(file).file


def reset_state(file: TfliteFile) -> ModelFile:
    return translate.to_onnx(file, trainable=False).file


def _named_outputs(file: TfliteFile, names: Sequence[str] | None) -> dict[str, FileTensor]:
    declared = {port.spec.name: file.main.tensors[port.index] for port in file.interface.outputs}
    chosen = {}
    for name in names or declared:
        output_name = spelling(name, declared)
        if output_name:
            chosen[output_name] = declared[output_name]
        else:
            chosen[file.tensor(name).name] = file.tensor(name)
    return chosen


def _pinned(tensor: FileTensor, wanted: Sequence[Size]) -> Shape:
    declared = tensor.spec.shape or ()
    pairs = list(zip(declared, wanted, strict=False))
    contradicts = any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in pairs)
    if contradicts or len(declared) != len(wanted):
        raise ModelError(f"{list(wanted)} is no shape for {tensor.spec}. Only free sizes can be pinned.")
    sizes = [old if isinstance(old, int) else new for old, new in pairs]
    if any(isinstance(size, int) and size > _LARGEST_SIZE for size in sizes):
        raise ModelError(f"{list(wanted)} is too large for {tensor.name}: TFLite's sizes have 32 bits.")
    return tuple(size if isinstance(size, int) else None for size in sizes)


def _cut(graph: Subgraph, given: Sequence[FileTensor], outputs: Sequence[FileTensor]) -> Subgraph:
    """The part of the graph between these tensors. Inputs that it still reads follow the `given` ones."""
    if set(given) <= set(graph.inputs) and set(outputs) == set(graph.outputs):
        inputs = given if len(given) == len(graph.inputs) else graph.inputs
        return replace(graph, inputs=tuple(inputs), outputs=tuple(outputs))
    operators = _needed_operators(graph, outputs, given)
    read = {*outputs, *(tensor for operator in operators for tensor in operator.inputs)}
    others = [tensor for tensor in graph.inputs if tensor in read and tensor not in given]
    return replace(graph, operators=tuple(operators), inputs=(*given, *others), outputs=tuple(outputs))


def _needed_operators(
    graph: Subgraph, outputs: Sequence[FileTensor], given: Collection[FileTensor]
) -> list[Operator]:
    wanted = set[FileTensor | None](outputs).difference(given)
    kept = []
    for operator in reversed(graph.operators):
        sets_variable = not operator.outputs
        if not sets_variable and wanted.isdisjoint(operator.outputs):
            continue
        also_given = [tensor.name for tensor in operator.outputs if tensor in given]
        if also_given:
            raise ModelError(
                f"{listed(also_given)} can't be an input unless the other results of its layer are too."
            )
        kept.append(operator)
        wanted.update(tensor for tensor in operator.inputs if tensor not in given)
    return kept[::-1]


def _copy(graph: Subgraph, draft: SubgraphDraft) -> dict[FileTensor, int]:
    """Returns the new index of each tensor."""
    indices = {tensor: draft.copy(tensor, as_input=True) for tensor in graph.inputs}

    def index(tensor: FileTensor | None) -> int:
        if tensor is None:
            return -1
        if tensor not in indices:
            indices[tensor] = draft.copy(tensor)
        return indices[tensor]

    for operator in graph.operators:
        draft.repeat(operator, [*map(index, operator.inputs)], [*map(index, operator.outputs)])
    draft.table.inputs = [*map(index, graph.inputs)]
    draft.table.outputs = [*map(index, graph.outputs)]
    return indices


def _resize(
    subgraphs: Sequence[Subgraph],
    variables: Variables,
    pins: Mapping[FileTensor, Shape],
    tables: Mapping[FileTensor, SchemaObject],
) -> None:
    """Carry the pinned sizes to every tensor, since some runtimes trust the shapes that a file stores."""
    inputs = subgraphs[variables.main].inputs
    allocated = {tensor: _filled(pins.get(tensor, ()), tensor.stored_shape) for tensor in inputs}
    with reporting_damage():
        declared_shapes = inferred_shapes(subgraphs, variables, pins)
        allocated_shapes = inferred_shapes(subgraphs, variables, allocated)
    for tensor, table in tables.items():
        if tensor.spec.is_static:
            continue
        declared = _filled(declared_shapes.get(tensor, ()), tensor.spec.shape or ())
        table.shapeSignature = np.array([-1 if size is None else size for size in declared], np.int32)
        table.shape = np.array(_filled(allocated_shapes.get(tensor, ()), tensor.stored_shape), np.int32)


def _filled(shape: Shape, defaults: Sequence[Size]) -> Shape:
    """`defaults`, with each size that `shape` knows."""
    if len(shape) != len(defaults):
        shape = (None,) * len(defaults)
    sizes = [
        default if size is None or not 0 <= size <= _LARGEST_SIZE else size
        for size, default in zip(shape, defaults, strict=True)
    ]
    return tuple(size if isinstance(size, int) else None for size in sizes)
