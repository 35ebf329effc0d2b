"""The part of the format that `diagnose` and the check ask about devices."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Protocol, cast

from nbconvert_kit.core.devices import Survey
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.core.translation import Request
from nbconvert_kit.formats.tflite import write
from nbconvert_kit.formats.tflite.devices.rules import DeviceRules, Violation, as_findings
from nbconvert_kit.formats.tflite.from_graph.targets import TARGET
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering.from_onnx.trace import layer_of, nested_nodes
from nbconvert_kit.lowering.next_steps import cut_leaving_out


class _Device(Protocol):
    """The module of this package that has a device's name."""

    RULES: DeviceRules

    def survey(self, file: TfliteFile, /) -> Survey: ...


def _module_of(device: str) -> _Device:
    """Imported on first use, since most conversions name no device."""
    return cast(_Device, import_module(f"{__package__}.{device}"))


def findings(source: OnnxFile, device: str | None) -> list[Finding]:
    """By rules alone, on the file that `convert` would write before it quantizes."""
    if device is None:
        return write.blockers(source)
    rules = _module_of(device).RULES
    graph = write.lower_for_device(source, device)
    inputs, outputs = ([spec.name for spec in specs] for specs in (source.inputs, source.outputs))
    built = write.build_file(graph, inputs, outputs, {}, device)
    file = TfliteFile(pack(built.model))
    violations = _in_terms_of(source, rules.violations(file), built.layers)
    found = [*graph.warnings, *_interface_changes(source, file)]
    if not violations:
        count = counted(len(file.main.operators), "operator")
        message = f"By its rules, {rules.title} takes all {count} of convert('tflite', device={device!r})."
        return [*found, Finding("no-blocker", "info", message)]
    cut = cut_leaving_out(source, TARGET, {violation.layer for violation in violations})
    return [*found, *as_findings(violations, rules, cut or "Replace it with nk.rewrite.")]


def _in_terms_of(
    source: OnnxFile, violations: Iterable[Violation], layers: Mapping[str, str]
) -> list[Violation]:
    """Users know a layer by the source's name and operator."""
    op_types = {layer_of(node): node.op_type for node in nested_nodes(source.proto.graph.node)}
    renamed = [replace(violation, layer=layers[violation.layer]) for violation in violations]
    return [replace(violation, op=op_types.get(violation.layer, violation.op)) for violation in renamed]


def _interface_changes(source: OnnxFile, file: TfliteFile) -> list[Finding]:
    pairs = zip(source.inputs + source.outputs, file.inputs + file.outputs, strict=True)
    changed = [
        new
        for old, new in pairs
        if (old.dtype is not None and old.dtype != new.dtype) or (old in source.inputs and not old.is_static)
    ]
    message = f"A device needs fixed sizes and 32-bit numbers, so the file has {listed(changed)}."
    return [Finding("device-interface", "info", message)] if changed else []


def survey(file: TfliteFile, request: Request) -> Survey:
    if request.device is None:
        return Survey()
    # Device software takes a whole file, and some runs only its first graph.
    found = _module_of(request.device).survey(file.alone() if file.hides_signatures else file)
    sizes = Finding("device-interface", "info", f"For the device, its inputs are {listed(file.inputs)}.")
    return replace(found, findings=(sizes, *found.findings))
