"""The names of a network's inputs and outputs in its code, and the text that describes them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.codegen.names import Namespace, identifier
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.lowering.graph import Dim, Graph

Specs = tuple[TensorSpec, ...]

_PLAIN_NAME = re.compile(r"[A-Za-z]\w{,39}", re.ASCII)
_STATED = re.compile(r"(\w+): (bool|(?:float|u?int)(?:16|32|64)|u?int8)\[(.*)\]")


def identifiers(specs: Sequence[TensorSpec], fallback: str, reserved: Collection[str]) -> list[str]:
    """A name that is an identifier already stays as it is."""
    namespace = Namespace(reserved)
    names = (spec.name.removesuffix(":0") for spec in specs)
    return [
        namespace.claim(name if _PLAIN_NAME.fullmatch(name) else identifier(name, fallback)) for name in names
    ]


def specs_of(graph: Graph, source: ModelFile) -> tuple[Specs, Specs]:
    """The lowered graph's inputs and outputs, under the source's names for tensors and for free sizes."""
    size_names: dict[Dim, Size] = {}
    specs: list[TensorSpec] = []
    for value, spec in zip((*graph.inputs, *graph.outputs), (*source.inputs, *source.outputs), strict=True):
        stated = spec.shape if spec.shape and len(spec.shape) == value.rank else (None,) * value.rank
        is_input = len(specs) < len(graph.inputs)
        for size, name in zip(value.shape, stated, strict=True):
            if is_input and name == 1:
                name = "batch"  # if it has been freed
            size_names.setdefault(size, name if isinstance(name, str) else None)
        shape = tuple(size if type(size) is int else size_names[size] for size in value.shape)
        specs.append(TensorSpec(spec.name, value.dtype, shape))
    return tuple(specs[: len(graph.inputs)]), tuple(specs[len(graph.inputs) :])


def docstring(
    framework: str,
    inputs: Sequence[TensorSpec],
    input_names: Sequence[str],
    outputs: Sequence[TensorSpec],
    output_names: Sequence[str],
) -> str:
    sections = [_described("Inputs", inputs, input_names), _described("Outputs", outputs, output_names)]
    return "\n\n".join([f'"""A network in {framework}.', *map("\n".join, sections)]) + '\n"""'


def stated(docstring: str, heading: str) -> list[TensorSpec]:
    """The inputs or the outputs that a docstring lists, as it was written or has been edited."""
    section = re.search(rf"^{heading}:\n((?: +.*\n?)*)", docstring, re.MULTILINE)
    specs = []
    for name, dtype, sizes in _STATED.findall(section[1] if section else ""):
        shape = tuple(map(_stated_size, re.findall(r"[\w?]+", sizes)))
        specs.append(TensorSpec(name, np.dtype(dtype), shape))
    return specs


def _stated_size(text: str) -> Size:
    if text.isdecimal():
        return int(text)
    return None if text == "?" else text


def _described(heading: str, specs: Sequence[TensorSpec], names: Sequence[str]) -> list[str]:
    lines = [f"{heading}:"]
    for spec, name in zip(specs, names, strict=True):
        sizes = (
            size if not isinstance(size, str) or _PLAIN_NAME.fullmatch(size) else None
            for size in spec.shape or ()
        )
        lines.append(f"    {replace(spec, name=name, shape=tuple(sizes))}")
    return lines
