"""Carries out `nk.fixes` on a Keras model. What a config can't express is done to the traced graph."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import InputChoice, ModelFile
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.formats.keras import findings
from nbconvert_kit.formats.keras.architecture import Call, parse
from nbconvert_kit.formats.keras.model import KerasFile
from nbconvert_kit.formats.keras.tracing import Trace, plain_trace, trace
from nbconvert_kit.formats.tensorflow import format as tensorflow
from nbconvert_kit.formats.tensorflow.model import TensorFlowGraph


def select(file: KerasFile, inputs: InputChoice, outputs: Sequence[str] | None) -> ModelFile:
    shapes = {name.removesuffix(":0"): shape for name, shape in inputs.items()}
    own_outputs = list(file.architecture.outputs)
    chosen_outputs = [name.removesuffix(":0") for name in outputs or own_outputs]

    own_inputs = {spec.name: spec for spec in file.inputs}
    for spec in file.architecture.inputs:
        shape = shapes.pop(spec.name, None)
        if shape is not None:
            own_inputs[spec.name] = _pinned(spec, shape)
    pinned = replace(file, pinned=tuple(own_inputs.values()))
    if not shapes and chosen_outputs == own_outputs:
        return pinned
    return _cut(pinned, shapes, chosen_outputs)


def _pinned(spec: TensorSpec, shape: tuple[Size, ...]) -> TensorSpec:
    """A layer's weights fit its built sizes, so only the batch and the free sizes can be chosen."""
    built = shape if spec.shape is None else spec.shape
    if len(built) != len(shape):
        raise ModelError(f"The shape {list(shape)} doesn't fit {spec}, which has {len(built)} axes.")
    if any(old not in (None, new) for old, new in zip(built[1:], shape[1:], strict=True)):
        raise ModelError(
            f"The shape {list(shape)} doesn't fit {spec}: Keras built the layers for those sizes. "
            "If the weights suit both, change it in ONNX: "
            f"model.convert('onnx').patch(nk.fixes.set_shape({spec.name!r}, {list(shape)}))."
        )
    return replace(spec, shape=shape)


def _cut(file: KerasFile, inputs: InputChoice, outputs: Sequence[str]) -> ModelFile:
    lookups = findings.lookup_layers(file.architecture.calls)
    traced = trace(file, allow_tables=True) if lookups else plain_trace(file)
    in_graph = {name: _name_in_graph(file, traced, name) for name in (*inputs, *outputs)}
    needed = _needed(file, outputs, inputs)
    shapes = {}
    for name, shape in inputs.items():
        _refuse_if_passed_on(file, traced, name, needed | inputs.keys())
        known = file.outline.tensors.get(name)  # the graph may not show what Keras knows
        shapes[in_graph[name]] = known.shape if shape is None and known else shape
    graph = tensorflow.edits.select(traced.graph, shapes, [in_graph[name] for name in outputs])
    remaining = [name for name in lookups if name in needed]
    if remaining:
        raise ModelError(f"The cut model would still look up values. {findings.cut_advice(remaining)}")

    input_names = {in_graph[name]: name for name in inputs}
    for tensor, name in input_names.items():
        graph = tensorflow.edits.rename(graph, tensor, name)
    results = {name: input_names.get(in_graph[name], in_graph[name]) for name in outputs}
    return tensorflow.edits.with_outputs(graph, results)


def _refuse_if_passed_on(file: KerasFile, traced: Trace, name: str, in_use: Collection[str]) -> None:
    """A layer such as Dropout returns its very input, so the graph can't feed its readers alone."""
    tensors = {spec.name: spec.name for spec in file.inputs} | traced.names
    for earlier in takewhile(lambda layer: layer != name, tensors):
        if earlier in in_use and tensors[earlier] == tensors.get(name):
            raise ModelError(
                f"{name!r} passes {earlier!r} on unchanged, and the cut model needs {earlier!r} as well. "
                f"Give only {earlier!r} in `inputs=`, which feeds both."
            )


def _name_in_graph(file: KerasFile, traced: Trace, name: str) -> str:
    """Besides layers, the graph's own tensors can be named, since refusals of its operators name them."""
    result = file.architecture.outputs.get(name, name)
    if result in traced.names:
        return traced.names[result]
    layers = [*(spec.name for spec in file.inputs), *file.outline.producers]
    if name in layers:
        return name
    # Those are the names in the graph that is translated, which differs within fused layers.
    for layer, tensor in trace(file, fused_layers=True, allow_tables=True).names.items():
        if tensor == name:
            return traced.names[layer]
    return name if name in traced.graph.outline.tensors else resolve(name, layers, "layer")


def _needed(file: KerasFile, outputs: Sequence[str], inputs: InputChoice) -> set[str]:
    """The other tensors that these outputs depend on, once `inputs` are fed."""
    producers = file.outline.producers
    needed = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor not in needed and tensor not in inputs:
            needed.add(tensor)
            pending += producers[tensor].inputs if tensor in producers else ()
    return needed


def use_learned_statistics(file: KerasFile) -> ModelFile:
    edited = _in_inference_mode(file, findings.uses_batch_statistics)
    return edited or tensorflow.edits.use_learned_statistics(plain_trace(file).graph)


def remove_dropout(file: KerasFile) -> ModelFile:
    edited = _in_inference_mode(file, findings.drops_at_random)
    return edited or tensorflow.edits.remove_dropout(plain_trace(file).graph)


def remove_augmentation(file: KerasFile) -> ModelFile:
    """Only custom code keeps it on under `predict`: a flag in the config is `remove_dropout`'s."""
    return tensorflow.edits.remove_augmentation(plain_trace(file).graph)


def set_dtype(file: KerasFile, name: str, dtype: np.dtype) -> ModelFile:
    return tensorflow.edits.set_dtype(plain_trace(file).graph, name, dtype)


def keep_batch_statistics(file: KerasFile) -> ModelFile:
    return tensorflow.edits.keep_batch_statistics(_in_training_mode(file))


def keep_dropout(file: KerasFile) -> ModelFile:
    return tensorflow.edits.keep_dropout(_in_training_mode(file))


def _in_training_mode(file: KerasFile) -> TensorFlowGraph:
    if overruled := findings.overruled_training_flags(file):
        raise ModelError(overruled.message)
    return plain_trace(file).graph


def _in_inference_mode(file: KerasFile, is_chosen: Callable[[Call], bool]) -> KerasFile | None:
    """With `training=False` on the chosen calls. None if that could change others, or miss custom code."""
    if file.has_code:
        return None
    config = copy.deepcopy(file.stored.config)
    for call in filter(is_chosen, parse(config).calls):
        call.keywords["training"] = False
    # The layers of a Sequential share one flag.
    before = filter(findings.is_in_training_mode, file.architecture.calls)
    should_remain = [call.name for call in before if not is_chosen(call)]
    remaining = [call.name for call in parse(config).calls if findings.is_in_training_mode(call)]
    if remaining != should_remain:
        return None
    return replace(file, stored=file.stored.with_config(config))


def expose_state(file: KerasFile) -> ModelFile:
    return tensorflow.edits.expose_state(plain_trace(file).graph)


def reset_state(file: KerasFile) -> ModelFile:
    return tensorflow.edits.reset_state(plain_trace(file).graph)
