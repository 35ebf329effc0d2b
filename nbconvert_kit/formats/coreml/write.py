"""Core ML as a target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from os import PathLike

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats.coreml import storage
from nbconvert_kit.formats.coreml.from_graph import quantized
from nbconvert_kit.formats.coreml.from_graph.interface import (
    LARGEST_BATCH,
    LARGEST_SIZE,
    Interface,
    outer_type,
)
from nbconvert_kit.formats.coreml.from_graph.names import Identifiers
from nbconvert_kit.formats.coreml.from_graph.options import FIRST_PROGRAM_VERSION, Options
from nbconvert_kit.formats.coreml.from_graph.precision import NONE_KEPT, Kept, needing_float32, nodes_of
from nbconvert_kit.formats.coreml.from_graph.program import Program
from nbconvert_kit.formats.coreml.from_graph.walk import TARGET, Walk
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.systems import OLDEST_SYSTEMS
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.selecting import select
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.graph import Value
from nbconvert_kit.quantize.choices import Choices
from nbconvert_kit.quantize.weight import Weight

_WITHOUT_ROUNDING = replace(
    TARGET,
    title="Core ML before iOS 17",
    objection=lambda node: "needs iOS 17" if node.op == "Rounded" else TARGET.objection(node),
)
_NO_CHOICES = Choices()


def blockers(source: OnnxFile) -> list[Finding]:
    """What stops the conversion, and how the interface will have to change."""
    specs = source.inputs + source.outputs
    names = Identifiers().claim_interface([spec.name for spec in specs])
    renamed, retyped = [], []
    for spec, name in zip(specs, names, strict=True):
        if name != spec.name:
            renamed.append(f"{spec.name!r} becomes {name!r}")
        if spec.dtype is not None and outer_type(spec.dtype) != spec.dtype:
            retyped.append(f"{spec} becomes {outer_type(spec.dtype)}")
    free = [str(spec) for spec in source.inputs if not spec.is_static]
    bounds = f"a batch to {LARGEST_BATCH} and others to {LARGEST_SIZE:,}, unless `shapes=` says otherwise"
    changes = [
        ("renamed", "Core ML's names are letters, digits and underscores, and no reserved words", renamed),
        ("retyped", "Core ML takes and gives only float32 and int32", retyped),
        ("unbounded_sizes", f"Core ML bounds every free size: {bounds}", free),
    ]
    findings = pipeline.blockers(source, TARGET)
    for code, rule, tensors in changes:
        if tensors:
            findings.append(Finding(code, "warning", f"{rule}: {listed(tensors)}."))
    return findings


def pins(inputs: Sequence[TensorSpec], keywords: Mapping[str, object]) -> dict[str, tuple[Size, ...]]:
    """The free sizes that these keywords of `write` fix."""
    return Options.parse(inputs, keywords).pins()


def write(
    source: OnnxFile,
    request: Request,
    *,
    minimum_deployment_target: str | Enum | None = None,
    images: str | Sequence[str] | Mapping[str, Mapping[str, object]] | None = None,
    shapes: Mapping[str, Sequence[object]] | None = None,
    labels: Sequence[str] | Sequence[int] | Mapping[int, str] | str | PathLike[str] | None = None,
    metadata: Mapping[str, object] | None = None,
) -> Translation[CoreMLPackage]:
    keywords = {
        "minimum_deployment_target": minimum_deployment_target,
        "images": images,
        "shapes": shapes,
        "labels": labels,
        "metadata": metadata,
    }
    return Writer(source, request, keywords).write(request.precision)


class Writer:
    """Writes one model at many mixes of precision, lowering and calibrating it once."""

    def __init__(self, source: OnnxFile, request: Request, keywords: Mapping[str, object]) -> None:
        self._request = request
        self._options = Options.parse(source.inputs, keywords)
        self._options.version_for(request.precision)  # refuses before the slow work
        pinned = self._options.pins()
        self._source = select(source, pinned, None) if pinned else source
        target_version = self._options.target_version
        is_too_old = target_version is not None and target_version < quantized.ACTIVATIONS_VERSION
        self.graph = pipeline.lower(self._source, _WITHOUT_ROUNDING if is_too_old else TARGET)
        self._weights: dict[Value, Weight] = {}

    def write(
        self, precision: str, kept: Kept = NONE_KEPT, choices: Choices = _NO_CHOICES
    ) -> Translation[CoreMLPackage]:
        for_source = quantized.version_for(self.graph)
        version = self._options.version_for(precision)
        program = Program(self._options.target_version or max(version, for_source))
        is_flexible = not all(value.is_static for value in self.graph.inputs)
        interface = Interface(program, self._options, self._request.example_shapes() if is_flexible else {})
        walk = self._planned_walk(program, precision, kept, choices)
        package = self._package(walk, interface)
        notes = [f"It needs {OLDEST_SYSTEMS[program.version]}.", *interface.notes, *self.graph.notes]
        notes += [finding.message for finding in walk.operands.source_weights.warnings()]
        if program.version < for_source:
            notes.append(
                f"The source's quantized weights become floats: to keep them, it would need "
                f"{OLDEST_SYSTEMS[for_source]}. Raise minimum_deployment_target, or leave it out."
            )
        searches = dict.fromkeys(node.name for node in self.graph.walk() if node.op == "NonZero")
        if searches:
            notes.append(
                f"If {listed(searches, 3)} finds nothing, its result has no elements. The simulation allows "
                "that, but Core ML can fail on it: try such an input on a device."
            )
        origins = dict(walk.origins)
        for value, var in walk.written.items():
            gains = choices.rescaled.get(quantized.name_of(value))
            if gains is not None and var.name in origins:
                origins[var.name] = replace(origins[var.name], gains=gains)
        return Translation(package, origins | interface.origins, tuple(notes))

    def _planned_walk(self, program: Program, precision: str, kept: Kept, choices: Choices) -> Walk:
        graph = self.graph
        shrinking = quantized.Shrinking(choices, weights=self._weights)
        weighted = {node for node in graph.walk() if node.op in quantized.WEIGHTS}
        if precision not in ("float32", "float16"):
            shrinking.int8_weights = weighted - nodes_of(graph, kept.weights)
        if precision == "int4-weights":
            shrinking.int4_weights = weighted - nodes_of(graph, kept.eight_bits)
        if precision == "int8":
            layers = set(filter(quantized.has_int8_input, shrinking.int8_weights))
            shrinking.int8_inputs = layers - nodes_of(graph, kept.activations)
        walk = Walk(program, quantized.Operands(program, graph, shrinking))
        if precision in ("float16", "int8"):
            walk.float32_nodes = needing_float32(graph, nodes_of(graph, kept.arithmetic))
        return walk

    def plain_program(self) -> tuple[CoreMLPackage, dict[Value, str]]:
        """In float32 and with the source's own interface, to measure on; and the name of each value in it."""
        program = Program(max(FIRST_PROGRAM_VERSION, quantized.version_for(self.graph)))
        walk = Walk(program, quantized.Operands(program, self.graph, quantized.Shrinking()))
        package = self._package(walk, Interface(program, Options(self._source.inputs), {}))
        return package, {value: var.name for value, var in walk.written.items()}

    def _package(self, walk: Walk, interface: Interface) -> CoreMLPackage:
        source, program, labels = self._source, walk.program, interface.options.labels
        names = interface.claim(source.inputs + source.outputs)
        input_names, output_names = names[: len(source.inputs)], names[len(source.inputs) :]
        inputs = list(map(interface.add_input, source.inputs, self.graph.inputs, input_names))
        # A classifier's first name is for its dictionary, not for the tensor behind that.
        results = walk.graph(self.graph, inputs, ["", *output_names[1:]] if labels else output_names)
        program.read_unused_inputs()
        outputs = list(zip(source.outputs, results, output_names, strict=True))
        for spec, result, name in outputs[1:] if labels else outputs:
            interface.add_output(spec, result, name)
        if labels:  # Apple's converter always makes this the last operation
            interface.add_classifier(results[0], output_names[0], labels)
        interface.finish()
        return CoreMLPackage(program.model, {storage.FILE_NAME: program.weights.blob})
