"""The inputs, outputs and state of each of a model's signatures, as they are shown."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import listed

SHORTEST_SERIES = 5


@dataclass(frozen=True)
class Interface:
    """One signature, with the scales of the inputs and outputs that hold quantized integers."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: tuple[TensorSpec, ...]
    scalings: Mapping[str, Quantization]


def interfaces(file: ModelFile) -> dict[str, Interface]:
    """By the name of the signature, the default one first."""
    found: dict[str, Interface] = {}
    for name, signature in file.signatures.items():
        is_default = not found
        alone = file if is_default else file.with_signature(name)
        found[name] = Interface(signature.inputs, signature.outputs, signature.state, alone.quantization)
    return found


def abridged(specs: Sequence[TensorSpec], kept_apart: Container[str] = ()) -> list[TensorSpec]:
    """Many tensors of one type whose names differ only in a number, as a cache's do, make one entry."""
    series: dict[object, list[TensorSpec]] = {}
    for spec in specs:
        pattern = spec.name if spec.name in kept_apart else re.sub(r"\d+", "#", spec.name)
        series.setdefault((pattern, spec.dtype, spec.shape), []).append(spec)
    position = {spec.name: index for index, spec in enumerate(specs)}
    entries = {}
    for members in series.values():
        first, last = members[0], members[-1]
        if len(members) < SHORTEST_SERIES:
            entries.update({position[spec.name]: spec for spec in members})
        else:
            name = f"{first.name} … {last.name} ({len(members)})"
            entries[position[first.name]] = replace(first, name=name)
    return [entries[index] for index in sorted(entries)]


def interface_rows(signatures: Mapping[str, Interface]) -> list[tuple[str, str]]:
    """The signatures as rows of a table of text."""
    rows = []
    for name, interface in signatures.items():
        if len(signatures) > 1:
            rows.append(("signature", name))
        for role, specs in (("input", interface.inputs), ("output", interface.outputs)):
            for spec in abridged(specs, interface.scalings):
                scaling = interface.scalings.get(spec.name)
                rows.append((role, f"{spec}, {scaling_text(scaling)}" if scaling else str(spec)))
        if interface.state:
            rows.append(("state", listed(abridged(interface.state), 4)))
    return rows


def scaling_text(quantization: Quantization) -> str:
    """With enough digits to give the stored float32 back, since people copy it into their app."""
    if quantization.scale.size > 1:
        return f"a scale and a zero point for each index along axis {quantization.axis}"
    scale = str(quantization.scale.astype("float32").flat[0])
    return f"scale {scale}, zero point {quantization.zero_point.flat[0]}"
