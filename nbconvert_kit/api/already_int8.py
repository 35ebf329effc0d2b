"""What `precision="int8"`, `io=` and an integer-only device mean for a model that is int8 already."""

from dataclasses import replace

from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized.port_types import with_integer_ports
from nbconvert_kit.hub.quantized.restating import is_int8


def keeping_its_scales(hub: Translation[OnnxFile], options: Options) -> tuple[Translation[OnnxFile], Options]:
    """Such a model is converted as it is, with no calibration. Any other needs samples."""
    if options.precision != "int8":
        return hub, options
    if not is_int8(hub.file):
        if options.samples is None:
            alternative = "" if options.io else " precision='int8-weights' needs none."
            raise ModelError(
                "int8 is calibrated on real inputs, so it needs `samples=`: about a hundred, as arrays or a "
                f"folder of images.{alternative}"
            )
        return hub, options
    file = with_integer_ports(hub.file, options.io) if options.io else hub.file
    notes = (*hub.notes, "The source is int8 already, so its own scales are kept and nothing is calibrated.")
    as_it_is = replace(options, precision="float32", max_error=None, min_agreement=None, keep_float32=())
    return replace(hub, file=file, notes=notes), as_it_is


def require_stated_scales(hub: OnnxFile, written: ModelFile, options: Options) -> None:
    if options.io and len(written.quantization) < len(hub.quantization):
        raise ModelError(
            f"A {options.title} file can't state this model's scales for its inputs and outputs. "
            "Leave `io` out."
        )
