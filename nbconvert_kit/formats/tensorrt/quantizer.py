"""Lower precisions for the TensorRT target."""

from collections.abc import Mapping
from functools import partial

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.translation import Request
from nbconvert_kit.formats.tensorrt.releases import NEWEST, release_for
from nbconvert_kit.formats.tensorrt.write import finished, prepared
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.quantize.onnx.quantizer import OnnxShrinker


def shrinker_for(source: OnnxFile, request: Request, options: Mapping[str, object]) -> OnnxShrinker:
    release = release_for(options.get("version", NEWEST.version))
    if release.is_8 and "-weights" in request.precision:
        raise ModelError(
            f"TensorRT {release.version} can't read integer weights beside float arithmetic. "
            "Pass precision='float16', or precision='int8' with `samples=`."
        )
    if request.io == "uint8":
        raise ModelError("TensorRT's quantized tensors are int8, with a zero point of 0. Pass io='int8'.")
    finish = partial(finished, release=release, request=request)
    return OnnxShrinker(prepared(source, release), request, finish, for_tensorrt=True)
