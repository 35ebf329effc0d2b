"""Takes a model from the user's own Keras."""

import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.selection import shape_of
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.keras import internals, storage
from nbconvert_kit.formats.keras.aliases import KerasModel, Nest, Tensor
from nbconvert_kit.formats.keras.model import KerasFile
from nbconvert_kit.formats.tensorflow import format as tensorflow


def snapshot(model: KerasModel, generation: int, inputs: Mapping[str, object]) -> ModelFile:
    """A model of stock layers is saved. One with code of its own is traced, since a file can't hold that."""
    if generation == 3 and not model.built:
        raise ModelError("This Keras model has no weights yet. Call it once on an example, and load it then.")
    classes = {type(layer) for layer in internals.all_layers(model) if not internals.is_stock(layer)}
    custom = {kind.__name__: kind for kind in classes}
    with warnings.catch_warnings(action="ignore"):
        file = None if custom else _as_stock_file(model, generation)
        if file is not None:
            return file
        if generation == 2 or sys.modules["keras"].backend.backend() == "tensorflow":
            return _traced(model, inputs)
        if not getattr(model, "inputs", None):
            raise ModelError(
                "A subclassed model can be traced on Keras's TensorFlow back end only. Wrap it first: "
                "x = keras.Input(shape); nk.load(keras.Model(x, model(x)))."
            )
        # Only TensorFlow's back end can be traced, so the worker builds the model again on that one.
        return KerasFile.with_code(_saved(model, generation), custom, trusted=True)


def _as_stock_file(model: KerasModel, generation: int) -> KerasFile | None:
    with suppress(TypeError, ValueError, NotImplementedError):  # Keras can't write down every model
        file = KerasFile(_saved(model, generation))
        return file if file.inputs and not file.has_code else None
    return None


def _saved(model: KerasModel, generation: int) -> storage.Stored:
    if generation == 3:
        blob = Blob(".keras")
        model.save(str(blob.path))
        return storage.from_archive(blob)
    blob = Blob(".h5")
    model.save(str(blob.path), include_optimizer=False)
    return storage.from_hdf5(blob)


def _traced(model: KerasModel, inputs: Mapping[str, object]) -> ModelFile:
    from nbconvert_kit.formats.keras import watching  # imports TensorFlow

    folder = Blob()
    nest, specs = _interface(model, inputs)
    try:
        traced = watching.trace(model, watching.placeholders(specs), nest=nest)
        watching.write_trace(model, traced, folder.path, specs)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"This model can't be traced into a graph on {', '.join(map(str, specs))}: {error}\n"
            "Its `call` must work inside tf.function. If those inputs are wrong, pass inputs={name: shape}."
        ) from error
    return tensorflow.load.open_trace(folder)


def _interface(model: KerasModel, given: Mapping[str, object]) -> tuple[Nest, list[TensorSpec]]:
    """How the inputs nest, if the model doesn't know, and their specs."""
    tf = sys.modules["tensorflow"]
    if tensors := getattr(model, "inputs", None):
        names = getattr(model, "input_names", None) or [tensor.name for tensor in tensors]
        return None, [_spec(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
    nest = _seen_inputs(model)
    seen = [] if nest is None else tf.nest.flatten(nest)
    if not seen and not given:
        raise ModelError(
            "This subclassed model doesn't know its inputs. Name them in the order that it takes them, "
            "as in nk.load(model, inputs={'image': [None, 224, 224, 3]})."
        )
    if isinstance(nest, Mapping):
        return nest, [_spec(name, nest[name]) for name in sorted(nest)]
    if not seen:
        specs = [TensorSpec(name, np.dtype("float32"), shape_of(given[name], name)) for name in given]
        return (list(given) if len(given) > 1 else None), specs
    names = list(given) if len(given) == len(seen) else [f"input_{index + 1}" for index in range(len(seen))]
    return nest, [_spec(name, tensor) for name, tensor in zip(names, seen, strict=True)]


def _seen_inputs(model: KerasModel) -> Nest:
    """What a subclassed model was first called on, with the batch free. Keras 3 remembers no dtypes."""
    if hasattr(model, "save_spec"):
        saved = model.save_spec()
        if not saved:
            return None
        positional, _ = saved
        return positional[0]
    shapes = (model.get_build_config() or {}).get("input_shape")
    if not shapes:
        return None
    keras, tf = sys.modules["keras"], sys.modules["tensorflow"]
    return keras.tree.map_shape_structure(lambda shape: tf.TensorSpec([None, *shape[1:]]), shapes)


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    dtype = sys.modules["tensorflow"].as_dtype(tensor.dtype).as_numpy_dtype
    return TensorSpec(name, np.dtype(dtype), tuple(tensor.shape))
