"""Core ML, for the registry."""

from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.format import Format

if TYPE_CHECKING:
    from nbconvert_kit.formats.coreml import (
        combine,
        describing,
        edits,
        findings,
        load,
        quantizer,
        runtime,
        write,
    )
    from nbconvert_kit.formats.coreml.model import CoreMLPackage
    from nbconvert_kit.formats.coreml.to_onnx import translate
else:
    combine, describing, edits, findings, load, quantizer, runtime, translate, write = lazy_modules(
        __package__,
        "combine",
        "describing",
        "edits",
        "findings",
        "load",
        "quantizer",
        "runtime",
        "to_onnx.translate",
        "write",
    )

FORMAT: "Format[CoreMLPackage]" = Format(
    name="coreml",
    title="Core ML",
    suffixes=(".mlpackage", ".mlmodel"),
    main_file=lambda path: load.main_file(path),
    folder_files=(
        "Manifest.json",
        "Data/com.apple.CoreML/model.mlmodel",
        "Data/com.apple.CoreML/weights/weight.bin",
        "Data/com.apple.CoreML/*",
    ),
    loader=load,
    diagnoser=findings,
    editor=edits,
    translator=translate,
    runtimes=runtime,
    writer=write,
    pins=lambda inputs, options: write.pins(inputs, options),
    describer=describing,
    quantizer=quantizer,
    combiner=combine,
    options_for_combining={"minimum_deployment_target": "iOS18"},
)
