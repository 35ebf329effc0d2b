"""Keras, for the registry."""

from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.format import Format

if TYPE_CHECKING:
    from nbconvert_kit.formats.keras import edits, findings, load, runtime, to_onnx, write
    from nbconvert_kit.formats.keras.model import KerasFile
else:
    edits, findings, load, runtime, to_onnx, write = lazy_modules(
        __package__, "edits", "findings", "load", "runtime", "to_onnx", "write"
    )

FORMAT: "Format[KerasFile]" = Format(
    name="keras",
    title="Keras",
    suffixes=(".keras", ".h5", ".hdf5"),
    main_file=lambda path: load.main_file(path),
    folder_files=("config.json", "metadata.json", "model.weights.h5", "assets/"),
    endings=(".json", ".weights.h5", "_weights.h5", ".h5", ".hdf5"),
    loader=load,
    diagnoser=findings,
    editor=edits,
    translator=to_onnx,
    runtimes=runtime,
    writer=write,
    is_trainable=True,
)
