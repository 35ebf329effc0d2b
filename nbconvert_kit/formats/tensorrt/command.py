"""The `trtexec` line that builds an engine from the converted file."""

import shlex
from collections.abc import Mapping
from typing import NamedTuple

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.tensorrt.outcome import Profile
from nbconvert_kit.formats.tensorrt.releases import Release
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.values import all_nodes

MAX_BATCH = 8
USUAL_SIZE = 256
"""For a free size where no run showed one that works."""

ExampleShapes = Mapping[str, tuple[int, ...]]


class _SizeRange(NamedTuple):
    min: int
    opt: int
    max: int


def trtexec(file: OnnxFile, release: Release, examples: ExampleShapes, ranges: Profile | None = None) -> str:
    words = ["trtexec", "--onnx=model.onnx", "--saveEngine=model.engine"]
    # Strong typing, always on from TensorRT 11, makes version 10 take its precision from the file too.
    words += _precision_flags(file) if release.is_8 else ["--stronglyTyped"]
    words += _shape_flags(ranges or profile(file, examples))
    return shlex.join(words)


def _precision_flags(file: OnnxFile) -> list[str]:
    """With `--fp16`, version 8 may run any layer in float16, unless it is told which must not."""
    nodes = list(all_nodes(file.proto.graph))
    flags = ["--int8"] if any(node.op_type == "DequantizeLinear" for node in nodes) else []
    names_by_dtype: dict[str, list[str]] = {}
    for node in nodes:
        spec = file.tensor_specs.get(node.output[0])
        if spec and node.op_type not in ("Cast", "Constant"):
            names_by_dtype.setdefault(str(spec.dtype), []).append(node.name)
    if "float16" in names_by_dtype:
        flags.append("--fp16")
        if "float32" in names_by_dtype:
            kept = ",".join(f"{_quoted(name)}:fp32" for name in names_by_dtype["float32"])
            flags += ["--precisionConstraints=prefer", f"--layerPrecisions={kept}"]
    return flags


def profile(file: OnnxFile, examples: ExampleShapes) -> Profile:
    inputs = [spec for spec in file.inputs if not spec.is_static]
    first_size = next(iter(inputs[0].shape or ()), None) if inputs else None
    batch_name = first_size if isinstance(first_size, str) else None
    shapes = {}
    for spec in inputs:
        least, usual, greatest = zip(*_ranges(spec, examples.get(spec.name), batch_name), strict=True)
        shapes[spec.name] = least, usual, greatest
    return shapes


def _shape_flags(ranges: Profile) -> list[str]:
    flags = []
    for position, bound in enumerate(_SizeRange._fields if ranges else ()):
        shapes = [f"{_quoted(name)}:{'x'.join(map(str, sizes[position]))}" for name, sizes in ranges.items()]
        flags.append(f"--{bound}Shapes={','.join(shapes)}")
    return flags


def _ranges(spec: TensorSpec, example: tuple[int, ...] | None, batch_name: str | None) -> list[_SizeRange]:
    shape = spec.shape or ()
    batch_axis = shape.index(batch_name) if batch_name and batch_name in shape else 0
    ranges = []
    for axis, size in enumerate(shape):
        if isinstance(size, int):
            ranges.append(_SizeRange(size, size, size))
        elif axis == batch_axis:
            ranges.append(_SizeRange(1, 1, MAX_BATCH))
        else:
            tried = example[axis] if example else USUAL_SIZE
            ranges.append(_SizeRange(tried, tried, 2 * tried))
    return ranges


def _quoted(name: str) -> str:
    # trtexec splits at colons, unless the name has single quotes of its own.
    return f"'{name}'" if ":" in name else name
