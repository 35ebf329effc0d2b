"""`Model.convert`: repair, translate through ONNX, write, and check against the source."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NoReturn

from nbconvert_kit import formats
from nbconvert_kit.comparing import equivalents, followed, layouts_of, with_layers
from nbconvert_kit.comparison import branches
from nbconvert_kit.comparison.check import Check
from nbconvert_kit.comparison.fitting import matches
from nbconvert_kit.comparison.pairing import Pairing, UnpairedError, pair_converted
from nbconvert_kit.comparison.result import Comparison
from nbconvert_kit.comparison.runner import Runner, attempt
from nbconvert_kit.comparison.samples import Samples
from nbconvert_kit.core import progress
from nbconvert_kit.core.artifact import Artifact, Request, Translation
from nbconvert_kit.core.code import call
from nbconvert_kit.core.errors import MismatchError, ModelError
from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.specs import Feeds, Size, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.display.progress import shown
from nbconvert_kit.model import Change, Model
from nbconvert_kit.patching import repair

LARGE_BYTES = 25_000_000
"""A larger model with fixed sizes and no branches is checked on one generated sample, not two."""
BUDGET_SAMPLES = 8
CALIBRATION_SAMPLES = 500


@dataclass(frozen=True)
class Order:
    """What the user asked for."""

    to: str
    precision: str
    samples: Any
    layout: str | Mapping[str, str] | None
    check: bool
    inputs: Mapping[str, Sequence[Size]] | None
    max_error: float | None
    keep_float32: Sequence[str]
    options: Mapping[str, Any]
    """Those of one target alone."""

    @property
    def shrinks(self) -> bool:
        return self.precision != "float32" or self.max_error is not None

    @property
    def code(self) -> str:
        given = {
            name: value
            for name, default in (convert.__kwdefaults__ or {}).items()
            if not (isinstance(value := getattr(self, name), type(default)) and value == default)
        }
        return f"model = {call('model.convert', self.to, **given, **self.options)}"


def convert(
    model: Model,
    to: str,
    *,
    precision: str = "float32",
    samples: Any = None,
    layout: str | Mapping[str, str] | None = None,
    check: bool = True,
    inputs: Mapping[str, Sequence[Size]] | None = None,
    max_error: float | None = None,
    keep_float32: Sequence[str] = (),
    **options: Any,
) -> Model:
    order = Order(to, precision, samples, layout, check, inputs, max_error, keep_float32, options)
    if check:
        model.artifact.warm_up()
    writer = formats.writer(to)
    _validate(order, writer)
    if check:
        writer.WORKER.start()
    with shown(f"Converting to {formats.TITLES[to]}"):
        progress.stage("repairing", 0.0)
        source = repair(model, may_change_results=False)
        findings = source.artifact.findings(to)
        if errors := [finding for finding in findings if finding.severity == "error"]:
            _refuse(source, to, errors)
        with Check([runner for _, runner in equivalents(source)]) as checker:
            try:
                return _Conversion(source, order, checker, findings).run()
            except BlockedError as error:
                raise BlockedError(error.findings, _refusal(to)) from None


def _validate(order: Order, writer: Any) -> None:
    parameters = inspect.signature(writer.write).parameters.values()
    known = [*(convert.__kwdefaults__ or {}), *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)]
    if unknown := [name for name in order.options if name not in known]:
        raise ModelError(
            f"Converting to {formats.TITLES[order.to]} has no option {listed(map(repr, unknown))}. "
            f"It takes {listed(known, len(known))}."
        )
    if order.precision == "int8" and order.samples is None:
        raise ModelError(
            "int8 is calibrated on real inputs, so it needs `samples=`: about a hundred, as arrays or a "
            "folder of images. precision='int8-weights' needs none."
        )


def _refusal(to: str) -> str:
    return f"Can't convert to {formats.TITLES[to]} yet"


def _refuse(source: Model, to: str, errors: list[Finding]) -> NoReturn:
    """Look past the known blockers for those that the user would meet next."""
    failures: list[ModelError] = []
    if all(finding.fixes for finding in errors):
        with attempt(failures):
            mended = repair(source, may_change_results=True).artifact
            errors += formats.writer(to).blockers(mended.to_onnx().artifact)
    errors += [finding for error in failures if isinstance(error, BlockedError) for finding in error.findings]
    unique = {finding.message: finding for finding in errors if finding.severity == "error"}
    raise BlockedError(unique.values(), _refusal(to))


def _pinned(specs: Sequence[TensorSpec], inputs: Mapping[str, Sequence[Size]] | None) -> list[TensorSpec]:
    if inputs is None:
        return list(specs)
    named = {spec.name: spec for spec in specs}
    if not isinstance(inputs, Mapping):
        raise ModelError(f"`inputs` gives shapes by input name. The model takes {listed(specs)}.")
    for given, shape in inputs.items():
        spec = named.get(given) or named.get(str(given).removesuffix(":0"))
        if spec is None:
            raise ModelError(f"The model has no input named {given!r}. It takes {listed(specs)}.")
        if not isinstance(shape, tuple | list) or not matches(spec.shape, tuple(shape)):
            raise ModelError(f"{shape!r} is no shape for the input {spec}. Only free sizes can be pinned.")
        own = spec.shape or (None,) * len(shape)
        named[spec.name] = replace(
            spec, shape=tuple(a if b is None else b for a, b in zip(own, shape, strict=True))
        )
    return list(named.values())


def _then(first: Translation[Any], second: Translation[Any]) -> Translation[Any]:
    return Translation(second.artifact, followed(second.origins, first.origins), first.notes + second.notes)


class _Conversion:
    """The work on a source that nothing of its own blocks."""

    def __init__(self, source: Model, order: Order, checker: Check, findings: Sequence[Finding]) -> None:
        self._source, self._order, self._checker, self._findings = source, order, checker, findings
        self._specs = _pinned(source.inputs, order.inputs)
        if pins := getattr(formats.writer(order.to), "pins", None):  # options that fix sizes too
            self._specs = _pinned(self._specs, pins(self._specs, **order.options))
        self._given: Samples | None = None

    def run(self) -> Model:
        order = self._order
        if order.samples is None and (order.check or order.shrinks):
            self._checker.start_generated(self._specs, 2 if order.max_error is None else BUDGET_SAMPLES)
        progress.stage("reading the graph", 0.1)
        hub = self._hub()
        to_hub = self._pair(hub)
        if order.samples is not None:
            layouts = layouts_of(to_hub)
            self._given = Samples(order.samples, layouts[::-1] if order.layout else layouts)
        progress.stage(f"writing {formats.TITLES[order.to]}", 0.35)
        written = _then(hub, self._shrink(to_hub) if order.shrinks else self._write(to_hub))
        title = f"Convert to {formats.TITLES[order.to]}"
        change = Change(title, order.code, written.notes, self._source, None, written.origins)
        if not order.check:
            return Model(written.artifact, change, Comparison("unchecked", "`check=False` was given."))
        progress.stage("checking against the source", 0.7)
        return self._checked(Model(written.artifact, change), written, to_hub)

    def _hub(self) -> Translation[Any]:
        artifact, order = self._source.artifact, self._order
        shapes = {spec.name: spec.shape for spec in self._specs}
        is_pinned = tuple(self._specs) != artifact.inputs
        if is_pinned:
            with attempt():  # a format that can't be resized is pinned as ONNX
                artifact = artifact.select(shapes, [spec.name for spec in artifact.outputs])
        hub = artifact.to_trainable_onnx() if order.to == "keras" else artifact.to_onnx()
        if is_pinned and artifact is self._source.artifact:
            pins = dict(zip((spec.name for spec in hub.artifact.inputs), shapes.values(), strict=True))
            hub = replace(hub, artifact=hub.artifact.select(pins, None))
        if order.layout is None:
            return hub
        from nbconvert_kit.formats.onnx.layout import with_layout

        return _then(hub, with_layout(hub.artifact, order.layout))

    def _pair(self, translation: Translation[Any]) -> Pairing:
        source, made = self._source.artifact, translation.artifact
        return pair_converted(Runner(source, source), Runner(made, made), translation.origins)

    def _write(self, to_hub: Pairing) -> Translation[Any]:
        if self._given and self._order.check:
            self._checker.start_on(self._given)
        request = Request(example_shapes=lambda: self._example_shapes(to_hub))
        return formats.writer(self._order.to).write(to_hub.candidate.artifact, request, **self._order.options)  # type: ignore[no-any-return]

    def _example_shapes(self, to_hub: Pairing) -> dict[str, tuple[int, ...]]:
        if self._order.check:
            with attempt():
                return {
                    name: value.shape for name, value in to_hub.feeds(self._checker.first.samples[0]).items()
                }
        return {}

    def _shrink(self, to_hub: Pairing) -> Translation[Any]:
        from nbconvert_kit import shrinking

        order, samples = self._order, list[Feeds]()
        if self._given:
            samples = list(islice(self._given, CALIBRATION_SAMPLES + 1))
            if len(samples) > CALIBRATION_SAMPLES:
                self._given.notes[f"Only the first {CALIBRATION_SAMPLES} samples were used."] = None
                del samples[CALIBRATION_SAMPLES:]
        else:
            with attempt():
                samples = list(self._checker.first.samples)
        shrunk = shrinking.shrink(
            to_hub.candidate.artifact,
            order.to,
            order.precision,
            [to_hub.feeds(sample) for sample in samples],
            max_error=order.max_error,
            keep_float32=order.keep_float32,
            **order.options,
        )
        if order.check and samples and (self._given or order.max_error is not None):
            self._checker.start_on([samples[index] for index in shrunk.held_out] or samples)
        return shrunk.translation

    def _checked(self, result: Model, written: Translation[Artifact], to_hub: Pairing) -> Model:
        comparison = self._compare(written, to_hub)
        reference = comparison.evidence.pairing.reference.artifact if comparison.evidence else None
        models = (model for model, _ in equivalents(self._source) if model.artifact is reference)
        comparison = replace(comparison, reference=next(models, self._source), candidate=result)
        if comparison.verdict != "differs" or (self._order.shrinks and not comparison.broken):
            return replace(result, comparison=comparison)
        progress.stage("looking for the layer that differs", 0.8)
        comparison = with_layers(comparison, written.origins)
        raise MismatchError(
            _mismatch(self._order, comparison), replace(result, comparison=comparison), comparison
        )

    def _compare(self, written: Translation[Artifact], to_hub: Pairing) -> Comparison:
        try:
            pairing = self._pair(written)
        except UnpairedError as error:
            return Comparison("differs", f"{error}.")
        hub, order = to_hub.candidate.artifact, self._order
        is_plain = not order.shrinks and all(spec.is_static for spec in self._specs)
        brief = is_plain and written.artifact.size > LARGE_BYTES and not _has_branches(hub)
        precision = "int8" if order.shrinks and order.precision == "float32" else order.precision
        comparison = self._checker.against(pairing, precision, brief=brief)
        notes = [*comparison.notes, *(self._given.notes if self._given else ())]
        if comparison.verdict == "agrees" and _has_branches(hub):
            first = self._checker.first.samples
            if comparison.samples <= len(first):
                notes += branches.untaken(hub, [to_hub.feeds(sample) for sample in first])
        chance = next((finding for finding in self._findings if finding.code == "random_outputs"), None)
        if chance and not comparison.broken:
            comparison = replace(comparison, verdict="unchecked", reason=chance.message)
        return replace(comparison, notes=tuple(notes))


def _has_branches(hub: Any) -> bool:
    return any(node.op_type == "If" for node in hub.proto.graph.node)


def _mismatch(order: Order, comparison: Comparison) -> str:
    label = " (simulated)" if comparison.simulated else ""
    lines = [f"The {formats.TITLES[order.to]} model differs from its source{label}: {comparison.reason}"]
    if comparison.first_divergence:
        lines.append(repr(comparison.first_divergence))
    if order.shrinks:
        lines.append(
            "Pass `max_error=` to keep the sensitive layers in float32, or choose a higher precision."
        )
    lines.append("To look closer, catch this error: `.comparison` has the plots, and `.model` the result.")
    return "\n".join(lines)
