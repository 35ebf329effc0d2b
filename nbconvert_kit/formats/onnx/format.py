"""ONNX, for the registry."""

from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.format import Format

if TYPE_CHECKING:
    from nbconvert_kit.formats.onnx import (
        edits,
        findings,
        load,
        profiling,
        quantizer,
        runtime,
        to_onnx,
        write,
    )
    from nbconvert_kit.hub.model import OnnxFile
else:
    edits, findings, load, profiling, quantizer, runtime, to_onnx, write = lazy_modules(
        __package__, "edits", "findings", "load", "profiling", "quantizer", "runtime", "to_onnx", "write"
    )

FORMAT: "Format[OnnxFile]" = Format(
    name="onnx",
    title="ONNX",
    suffixes=(".onnx",),
    companions=lambda path: load.data_files(path),
    loader=load,
    diagnoser=findings,
    editor=edits,
    translator=to_onnx,
    runtimes=runtime,
    writer=write,
    quantizer=quantizer,
    profiler=profiling,
)
