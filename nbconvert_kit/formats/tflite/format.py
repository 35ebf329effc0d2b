"""TFLite, for the registry."""

from typing import TYPE_CHECKING

from nbconvert_kit.core.devices import Device
from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.format import Format

if TYPE_CHECKING:
    from nbconvert_kit.formats.tflite import (
        combine,
        describing,
        edits,
        findings,
        load,
        quantizer,
        runtime,
        write,
    )
    from nbconvert_kit.formats.tflite.devices import tools
    from nbconvert_kit.formats.tflite.from_graph import fixed_sizes
    from nbconvert_kit.formats.tflite.model import TfliteFile
    from nbconvert_kit.formats.tflite.profiling import profiler
    from nbconvert_kit.formats.tflite.to_onnx import translate
else:
    combine, describing, edits, findings, load, quantizer, runtime, write = lazy_modules(
        __package__, "combine", "describing", "edits", "findings", "load", "quantizer", "runtime", "write"
    )
    fixed_sizes, profiler, tools, translate = lazy_modules(
        __package__, "from_graph.fixed_sizes", "profiling.profiler", "devices.tools", "to_onnx.translate"
    )

FORMAT: "Format[TfliteFile]" = Format(
    name="tflite",
    title="TFLite",
    suffixes=(".tflite",),
    loader=load,
    diagnoser=findings,
    editor=edits,
    translator=translate,
    runtimes=runtime,
    writer=write,
    describer=describing,
    quantizer=quantizer,
    profiler=profiler,
    combiner=combine,
    pins=lambda inputs, options: fixed_sizes.pins(inputs, options),  # imported only when it is called
    devices={
        "gpu": Device("GPU"),
        "npu": Device("NPU", is_integer_only=True),
        "micro": Device("microcontroller", is_integer_only=True),
    },
    device_tools=tools,
)
