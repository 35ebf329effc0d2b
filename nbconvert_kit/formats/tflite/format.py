"""TFLite, for the registry."""

from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.format import Format

if TYPE_CHECKING:
    from nbconvert_kit.formats.tflite import combine, edits, load, quantizer, runtime, write
    from nbconvert_kit.formats.tflite.model import TfliteFile
    from nbconvert_kit.formats.tflite.to_onnx import translate
else:
    combine, edits, load, quantizer, runtime, translate, write = lazy_modules(
        __package__, "combine", "edits", "load", "quantizer", "runtime", "to_onnx.translate", "write"
    )

FORMAT: "Format[TfliteFile]" = Format(
    name="tflite",
    title="TFLite",
    suffixes=(".tflite",),
    loader=load,
    editor=edits,
    translator=translate,
    runtimes=runtime,
    writer=write,
    quantizer=quantizer,
    combiner=combine,
)
