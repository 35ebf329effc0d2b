"""Runs, traces and saves Keras files. Imported in a worker only."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import h5py
import keras
import numpy as np
import tensorflow as tf

from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import ExhaustedError, ModelError
from nbconvert_kit.core.profiling import median_seconds
from nbconvert_kit.core.specs import Array, Results, Size, TensorSpec
from nbconvert_kit.formats.keras import encoding_tracing, fused_layer_tracing, watching
from nbconvert_kit.formats.keras.aliases import KerasModel
from nbconvert_kit.formats.keras.defaults import without_unset_keys
from nbconvert_kit.formats.keras.opening import Recipe, open_model
from nbconvert_kit.formats.keras.watching import Traced
from nbconvert_kit.hub.tensorflow.loading import KEPT_MODEL_BYTES, one_variable_label
from nbconvert_kit.hub.tensorflow.tracing import arguments_of

Names = tuple[str, ...]


@lru_cache(maxsize=2)
def _cached_model(recipe: Recipe) -> KerasModel:
    # Keras 2 saves its weights under these labels, and custom code's state is listed by them.
    needs_labels = recipe.generation == 2 or recipe.has_code
    with nullcontext() if needs_labels else one_variable_label():
        return open_model(recipe)


@contextmanager
def _opened(recipe: Recipe) -> Iterator[KerasModel]:
    try:
        yield _cached_model(recipe)
    except tf.errors.ResourceExhaustedError as error:
        raise ExhaustedError("Keras ran out of memory. Try smaller inputs, or a larger machine.") from error
    except tf.errors.OpError as error:
        reason = error.message.strip().rpartition("\n\n")[2]  # before that stands a whole traceback
        raise ModelError(f"Keras failed on this model: {' '.join(reason.split())}") from error
    finally:
        if recipe.path.stat().st_size > KEPT_MODEL_BYTES:
            _cached_model.cache_clear()
            _cached_trace.cache_clear()
            gc.collect()


@contextmanager
def _state_restored(model: KerasModel) -> Iterator[None]:
    """Layers in training mode and stateful ones write to their variables when they run."""
    variables = [*model.non_trainable_variables, *watching.state_variables(model).values()]
    before = [tf.convert_to_tensor(variable) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)


@contextmanager
def _optimizer_off() -> Iterator[None]:
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def predict(recipe: Recipe, calls: Sequence[Sequence[Array]], *, resets: bool = True) -> list[list[Array]]:
    """What `model.predict` computes. That itself would cut every input into batches along its first axis.

    With `resets`, each call starts from the initial state.
    """
    rows = []
    with _opened(recipe) as model, _state_restored(model):
        for arrays in progress.each(calls):
            with _state_restored(model) if resets else nullcontext():
                results = model.predict_on_batch(watching.as_argument(model, arrays))
            rows.append([np.asarray(result) for result in tf.nest.flatten(results)])
    return rows


def run(
    recipe: Recipe,
    inputs: Sequence[TensorSpec],
    calls: Sequence[Sequence[Array]],
    outputs: Names,
    wanted: Names,
) -> list[Results]:
    """In a graph, as under `predict`: called eagerly, Keras 3's image layers round results for integers."""
    rows: list[Results] = []
    with _opened(recipe) as model, _optimizer_off():
        for arrays in progress.each(calls):
            specs = _specs_to_trace(recipe, inputs, arrays, calls[0])
            traced = _cached_trace(recipe, watching.placeholders(specs), outputs, wanted)
            with _state_restored(model):
                tensors = traced.function(*map(tf.constant, arrays))
            rows.append(dict(zip(traced.fetched, map(np.asarray, tensors), strict=True)))
    return rows


def _specs_to_trace(
    recipe: Recipe, inputs: Sequence[TensorSpec], arrays: Sequence[Array], first_call: Sequence[Array]
) -> tuple[TensorSpec, ...]:
    """Layers may act on the sizes that they know, and each trace costs time.

    So custom code is told every size. Stock layers are, as under `predict`, told those of the first call,
    and all other calls share one trace. They never act on the batch size.
    """
    has_first_sizes = [array.shape[1:] for array in arrays] == [array.shape[1:] for array in first_call]
    specs = []
    for declared, array in zip(inputs, arrays, strict=True):
        shape: tuple[Size, ...] = array.shape
        if declared.shape and not recipe.has_code:
            is_batch_free = not isinstance(declared.shape[0], int)
            if not has_first_sizes:
                shape = declared.shape
            elif is_batch_free:
                shape = (None, *array.shape[1:])
        specs.append(TensorSpec(declared.name, array.dtype, shape))
    return tuple(specs)


def _trace(recipe: Recipe, inputs: tuple[tf.TensorSpec, ...], outputs: Names, wanted: Names) -> Traced:
    return watching.trace(_cached_model(recipe), inputs, outputs, wanted, autograph=recipe.has_code)


_cached_trace = lru_cache(maxsize=4)(_trace)


def latency(recipe: Recipe, arrays: Sequence[Array], outputs: Names) -> float:
    tensors = [tf.constant(array) for array in arrays]
    inputs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)
    with _opened(recipe) as model, _state_restored(model):
        function = _trace(recipe, inputs, outputs, outputs).function
        return median_seconds(lambda: function(*tensors))


def write_trace(
    recipe: Recipe,
    folder: Path,
    inputs: Sequence[TensorSpec],
    outputs: Names,
    *,
    fused_layers: bool,
    allow_tables: bool,
) -> dict[str, str]:
    """Returns the name in the graph of each layer's result."""
    with _opened(recipe) as model:
        replacements = []
        if fused_layers:
            replacements = fused_layer_tracing.for_layers_of(model) + encoding_tracing.for_layers_of(model)
        # With no layer replaced, it is the graph that `run` needs too.
        trace = _trace if replacements else _cached_trace
        with watching.replaced_calls(replacements):
            traced = trace(recipe, watching.placeholders(inputs), outputs, outputs)
        watching.write_trace(model, traced, folder, inputs, allow_tables=allow_tables)
    # A layer may pass an input on, whose placeholder the trace names after that input.
    input_names = dict(zip(arguments_of(traced.function), (spec.name for spec in inputs), strict=True))
    return {layer: input_names.get(tensor, tensor) for layer, tensor in traced.names.items()}


def save_as(recipe: Recipe, path: Path) -> None:
    """Save in the kind of file that `path` names, and only if stock Keras reads that back."""
    with _opened(recipe) as model:
        model.save(str(path))
        if path.suffix == ".h5" and recipe.generation == 3:
            _write_full_config(model, path)
        advice = f"Save it as {recipe.path.suffix if recipe.path.suffix != path.suffix else '.keras'}."
        try:
            reopened = open_model(replace(recipe, path=path, lacks_modules=False))
        except ModelError as error:
            reason = str(error).rpartition("\n")[0]
            raise ModelError(f"This model can't be saved as {path.suffix}. {reason}\n{advice}") from error
        if not _has_same_weights(model, reopened):
            raise ModelError(f"Keras reads other weights back from a {path.suffix} file. {advice}")


def _write_full_config(model: KerasModel, path: Path) -> None:
    """The short config that Keras 3 puts into HDF5 files loses its operations. It reads the full one too."""
    text = json.dumps(keras.saving.serialize_keras_object(model))
    config = json.loads(text, object_hook=without_unset_keys)
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = json.dumps({key: config[key] for key in ("class_name", "config")})


def _has_same_weights(model: KerasModel, other: KerasModel) -> bool:
    if len(model.weights) != len(other.weights):
        return False
    pairs = zip(model.weights, other.weights, strict=True)
    return all(np.asarray(first).tobytes() == np.asarray(second).tobytes() for first, second in pairs)
