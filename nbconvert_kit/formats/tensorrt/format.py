"""TensorRT, for the registry."""

from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.format import Format
from nbconvert_kit.formats.onnx.format import FORMAT as ONNX

if TYPE_CHECKING:
    from nbconvert_kit.formats.tensorrt import devices, quantizer, write
    from nbconvert_kit.hub.model import OnnxFile
else:
    devices, quantizer, write = lazy_modules(__package__, "devices", "quantizer", "write")

FORMAT: "Format[OnnxFile]" = Format(
    name="tensorrt",
    title="TensorRT",
    runtimes=ONNX.runtimes,
    writer=write,
    quantizer=quantizer,
    device_tools=devices,
)
