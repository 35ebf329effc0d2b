"""TensorFlow, for the registry."""

from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.format import Format

if TYPE_CHECKING:
    from nbconvert_kit.formats.tensorflow import combine, edits, findings, load, runtime, to_onnx, write
    from nbconvert_kit.formats.tensorflow.model import TensorFlowGraph
else:
    combine, edits, findings, load, runtime, to_onnx, write = lazy_modules(
        __package__, "combine", "edits", "findings", "load", "runtime", "to_onnx", "write"
    )

FORMAT: "Format[TensorFlowGraph]" = Format(
    name="tensorflow",
    title="TensorFlow",
    suffixes=(".pb", ".pbtxt", ".meta", ".index"),
    main_file=lambda path: load.main_file(path),
    companions=lambda path: load.companions(path),
    folder_files=(
        *("saved_model.pb", "saved_model.pbtxt", "fingerprint.pb", "keras_metadata.pb"),
        *(
            "variables/variables.index",
            "variables/variables.data-00000-of-00001",
            "variables/variables.data-*",
        ),
        *("debug/saved_model_debug_info.pb", "assets/", "assets.extra/"),
    ),
    endings=(".index", ".meta", ".data-00000-of-00001", ".data-*-of-*"),
    loader=load,
    diagnoser=findings,
    editor=edits,
    translator=to_onnx,
    runtimes=runtime,
    writer=write,
    combiner=combine,
)
