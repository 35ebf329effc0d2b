"""Converts one signature: translate through ONNX, write, and check against the source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

from nbconvert_kit.api import float32_conversions
from nbconvert_kit.api.already_int8 import keeping_its_scales, require_stated_scales
from nbconvert_kit.api.compare import with_layers
from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.api.float32_conversions import Float32Conversion
from nbconvert_kit.api.lineage import Descent, as_inputs_of, descent, examples_of, followed, stated_state
from nbconvert_kit.api.mismatch import explained, is_a_fault
from nbconvert_kit.api.model import Change, Model
from nbconvert_kit.api.recorded import Recorded, compare_with_recording
from nbconvert_kit.api.samples import samples_for
from nbconvert_kit.api.to_hub import chained, hub_for
from nbconvert_kit.core import heap, progress
from nbconvert_kit.core.errors import MismatchError, attempt
from nbconvert_kit.core.findings import BlockedError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import coarsest
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.hub.describing import Prepared
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.samples.given import Samples
from nbconvert_kit.verify.ancestry import Ancestry
from nbconvert_kit.verify.check import Check
from nbconvert_kit.verify.coverage import Branches
from nbconvert_kit.verify.observations import Observations
from nbconvert_kit.verify.observer import Terms
from nbconvert_kit.verify.pairing import Pairing, UnpairedError, pair_converted
from nbconvert_kit.verify.recording import shapes_of
from nbconvert_kit.verify.result import Comparison
from nbconvert_kit.verify.runner import Runner

BUDGET_SAMPLES = 8
CALIBRATION_SAMPLES = 500


class Conversion:
    """The work on a source that nothing of its own blocks. It is the last of `lineage`."""

    def __init__(self, lineage: Sequence[Model], options: Options, check: Check) -> None:
        self._lineage = lineage
        self._source = lineage[-1]
        self._options = options
        self._check = check
        self._given: Samples | None = None
        self._written: Translation[ModelFile]
        self._finish: Callable[[Translation[ModelFile]], Translation[ModelFile]]
        self._to_hub: Pairing
        self._in_float32: Translation[ModelFile] | None = None
        """Where the result is in a lower precision: the same conversion in float32, for the check."""
        self._kept: Float32Conversion | None = None

    def write(self) -> ModelFile:
        options = self._options
        if options.samples is None and self._runs_the_source:
            count = BUDGET_SAMPLES if options.has_budget else 2
            self._check.start_generated(count, examples_of(self._source))
        progress.stage("reading the graph", 0.1)
        hub, options = keeping_its_scales(hub_for(self._source.file, options), options)
        self._options = options
        prepared = self._prepared(hub)
        hub = chained(hub, prepared.source)
        self._to_hub = self._pair(hub)
        if options.samples is not None:
            self._given = samples_for(
                self._source,
                options.samples,
                self._to_hub,
                calibrates=options.calibrates,
                prefers_candidate=bool(options.layout),
                images=options.of_target.get("images"),
            )

        progress.stage(f"writing {options.title}", 0.35)
        if options.shrinks:
            self._written, self._in_float32 = self._shrink(hub, prepared.keywords)
        else:
            written = self._write(hub.file, prepared.keywords)
            require_stated_scales(hub.file, written.file, options)
            self._written = chained(hub, written)
            if written.exact and options.check:
                self._in_float32 = chained(hub, written.exact())
        self._finish = prepared.finish
        self._written = self._finish(self._written)
        heap.release_after(self._written.file.size, of_this_call=True)
        return self._written.file

    def checked(self, file: ModelFile) -> Model:
        """`file` is what `write` gave, or that signature within a file of several."""
        options = self._options
        written = replace(self._written, file=file)
        if not options.check:
            return Model(file, self._change(written), Comparison.not_made("`check=False` was given."))

        progress.stage("checking against the source", 0.7)
        if self._in_float32 is None:
            comparison = self._compare(written, self._terms)
            self._keep(comparison)
        else:
            in_float32 = self._observed_in_float32(self._in_float32)
            comparison = self._compare(written, self._terms)
            seen = replace(comparison.observations, in_float32=in_float32)
            comparison = replace(comparison, observations=seen)
        return self._confirmed(*self._surveyed(written, comparison))

    def _observed_in_float32(self, written: Translation[ModelFile]) -> Observations:
        """Raises if it differs: a fault of the converter must not pass as rounding."""
        if self._kept and self._kept.on_generated_samples and self._has_the_usual_samples:
            return self._kept.on_generated_samples
        written = self._finish(written)
        comparison = self._compare(written, Terms(), briefly=True)
        self._confirmed(written, comparison)
        self._keep(comparison)
        return comparison.observations

    def _keep(self, in_float32: Comparison) -> None:
        if self._kept and self._has_the_usual_samples and in_float32.verdict == "agrees":
            self._kept.on_generated_samples = in_float32.observations

    @property
    def _has_the_usual_samples(self) -> bool:
        """Only generated ones, and not the greater number that a budget gets."""
        options = self._options
        return options.samples is None and options.reference is None and not options.has_budget

    @property
    def _runs_the_source(self) -> bool:
        """Without samples, weights are rounded by themselves."""
        options = self._options
        return options.check or options.has_budget or options.precision == "float16"

    @property
    def _terms(self) -> Terms:
        options = self._options
        if options.shrinks:
            return Terms(options.lower_precision, options.max_error, min_agreement=options.min_agreement)
        keeps_integers = self._in_float32 is not None
        return Terms(rounds_otherwise=keeps_integers or options.format.is_trainable)

    def _surveyed(
        self, written: Translation[ModelFile], comparison: Comparison
    ) -> tuple[Translation[ModelFile], Comparison]:
        """With what the device's own software makes of the file."""
        tools = self._options.format.device_tools
        if tools is None or is_a_fault(comparison, self._options):
            return written, comparison
        survey = tools.survey(written.file, replace(self._request(), precision=self._terms.precision))
        errors = [finding for finding in survey.findings if finding.severity == "error"]
        if errors:
            raise BlockedError(errors)
        for run in survey.runs if comparison.evidence else ():
            progress.stage(f"checking on {run.label}", 0.9)
            on_device = self._check.on_device(comparison, self._pair(written), self._terms, run)
            comparison = comparison.including(run.label, on_device)
        remarks = (*comparison.observations.remarks, *filter(None, [survey.remark]))
        comparison = replace(comparison, observations=replace(comparison.observations, remarks=remarks))
        notes = (*(finding.message for finding in survey.findings), *written.notes)
        return replace(written, notes=notes), comparison

    def _prepared(self, hub: Translation[OnnxFile]) -> Prepared:
        """With the images, labels and metadata that were asked for, or else the source's own."""
        describer, keywords = self._options.format.describer, self._options.of_target
        if describer is None:
            return Prepared(Translation(hub.file), keywords)
        stated = self._lineage[0].file.app_description
        labels = stated.labels or list(self._source.labels)
        state = as_inputs_of(hub.file, stated_state(self._source), hub.origins)
        return describer.prepare(hub.file, keywords, replace(stated, labels=labels, initial_state=state))

    def _pair(self, translation: Translation[ModelFile]) -> Pairing:
        source, made = self._source.file, translation.file
        return pair_converted(Runner(source, source), Runner(made, made), translation.origins)

    def _request(self) -> Request:
        return Request(example_shapes=self._example_shapes, io=self._options.io, device=self._options.device)

    def _example_shapes(self) -> dict[str, tuple[int, ...]]:
        if self._options.check:
            with attempt():
                return shapes_of(self._to_hub.feeds(self._check.first.samples[0]))
        return {}

    def _settings(self, hub: OnnxFile, keywords: Mapping[str, object]) -> str:
        is_static = all(spec.is_static for spec in hub.inputs)
        return repr((self._options.device, dict(keywords), None if is_static else self._example_shapes()))

    def _write(self, hub: OnnxFile, keywords: Mapping[str, object]) -> Translation[ModelFile]:
        options = self._options
        if self._given and options.check:
            self._check.start_on(self._given)
        written = options.writer.write(hub, self._request(), **keywords)
        if options.check and options.format.quantizer and not written.exact:
            self._kept = Float32Conversion(written, self._settings(hub, keywords))
            float32_conversions.remember(hub, options.to, self._kept)
        return written

    def _shrink(
        self, hub: Translation[OnnxFile], keywords: Mapping[str, object]
    ) -> tuple[Translation[ModelFile], Translation[ModelFile] | None]:
        """The result, and for the check the same conversion in float32."""
        from nbconvert_kit.api.shrink import shrink

        options = replace(self._options, of_target=keywords)
        samples = [self._to_hub.feeds(sample) for sample in self._calibration()]
        if not options.check:
            return chained(hub, shrink(hub.file, options, samples).translation), None

        settings = self._settings(hub.file, keywords)
        earlier = float32_conversions.recall(hub.file, options.to, settings)
        shrunk = shrink(hub.file, options, samples, earlier.written if earlier else None)
        in_float32 = shrunk.in_float32()
        if earlier and earlier.written.file is in_float32.file:
            self._kept = earlier
        else:
            self._kept = Float32Conversion(in_float32, settings)
            float32_conversions.remember(hub.file, options.to, self._kept)
        return chained(hub, shrunk.translation), chained(hub, in_float32)

    def _calibration(self) -> Sequence[Feeds]:
        if self._given is None:
            with attempt():
                return self._check.first.samples if self._runs_the_source else []
            return []
        # The check runs all the samples, so a budget has to be held on all of them.
        remaining = iter(self._given)
        samples = list(islice(remaining, None if self._options.has_budget else CALIBRATION_SAMPLES))
        if self._options.check:
            self._check.start_on(chain(samples, remaining))
        return samples

    def _compare(self, written: Translation[ModelFile], terms: Terms, *, briefly: bool = False) -> Comparison:
        try:
            pairing = self._pair(written)
        except UnpairedError as error:
            return Comparison(Observations(candidate_failure=f"{error}."))
        comparison = self._check.against(pairing, terms, Branches(self._to_hub), briefly=briefly)
        if self._options.reference and comparison.verdict != "differs":
            comparison = self._compare_recorded(self._options.reference, written, terms)
        return replace(comparison, notes=(*comparison.notes, *(self._given.notes if self._given else ())))

    def _compare_recorded(
        self, recording: Recorded, written: Translation[ModelFile], terms: Terms
    ) -> Comparison:
        """What was recorded is the source, so its own rounding and state count too."""
        source = self._source.file
        earlier = descent(self._source.history[0].model, self._source) or Descent()
        origins = followed(written.origins, earlier.origins)
        ancestry = Ancestry(source)
        rounding = [ancestry.precision(spec.name, count_storage=False) for spec in source.outputs]
        if coarsest(terms.precision, *rounding) != coarsest(terms.precision):
            terms = replace(terms, precision=coarsest(*rounding))
        comparison = compare_with_recording(recording, Runner(written.file, written.file), origins, terms)
        seen = replace(
            comparison.observations,
            state=comparison.observations.state or tuple(spec.name for spec in source.state),
        )
        return replace(comparison, observations=seen, reference=recording)

    def _change(self, written: Translation[ModelFile]) -> Change:
        title = f"Convert to {self._options.title}"
        if self._options.shrinks:
            title += f", {self._options.lower_precision}"
        return Change(title, self._options.code, written.notes, self._source, None, written.origins)

    def _confirmed(self, written: Translation[ModelFile], comparison: Comparison) -> Model:
        """The result with its check. Raises if it differs by more than a lower precision accounts for."""
        result = Model(written.file, self._change(written))
        ran = comparison.evidence.pairing.reference.file if comparison.evidence else None
        reference = next((model for model in self._lineage if model.file is ran), self._source)
        is_recorded = isinstance(comparison.reference, Recorded)
        comparison = replace(comparison, reference=comparison.reference or reference, candidate=result)
        if comparison.evidence and not is_recorded and reference is not self._lineage[0]:
            note = (
                f"The check starts after {reference.change.title!r}, since the model before it doesn't run."
            )
            comparison = replace(comparison, notes=(*comparison.notes, note))

        if not is_a_fault(comparison, self._options):
            return replace(result, comparison=comparison)
        if not is_recorded:
            comparison = with_layers(comparison, written.origins)
        message = explained(comparison, self._source, self._options)
        raise MismatchError(message, replace(result, comparison=comparison), comparison)
