"""`nk.compare`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

from nbconvert_kit.api.lineage import Descent, descent, examples_of, runner_of, runners_of
from nbconvert_kit.api.model import Model, check_model
from nbconvert_kit.api.recorded import Recorded, compare_with_recording
from nbconvert_kit.api.samples import samples_for
from nbconvert_kit.api.scoring import Metric, Scorer
from nbconvert_kit.api.signatures import compare_signatures
from nbconvert_kit.core import progress
from nbconvert_kit.core.arguments import check_arguments
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.generation import is_generating
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.display.progress import shown
from nbconvert_kit.formats import registry
from nbconvert_kit.sources.given import is_stored
from nbconvert_kit.sources.locate import format_of
from nbconvert_kit.verify.check import Check
from nbconvert_kit.verify.coverage import branches_of
from nbconvert_kit.verify.observer import Terms
from nbconvert_kit.verify.pairing import UnpairedError, pair
from nbconvert_kit.verify.result import Comparison


@public_call()
def compare(
    reference: Model | Recorded,
    candidate: Model,
    samples: object = None,
    *,
    layers: bool = False,
    truth: object = None,
    metric: Metric | None = None,
) -> Comparison:
    """Run two models, of any formats, on the same samples and judge the difference.

    `samples` is one `{input name: array}`, an iterable of them, `nk.photos`, or a folder of images or of
    `.npy` or `.npz` files. Left out, seeded inputs are generated. `layers=True` also matches the inner
    layers, and looks for the first that differs. A reference from `nk.recorded` brings its own samples.

    `truth` has the right answer for each sample, and `.scores` then each model's own score by `metric`:
    "accuracy", "top5", "iou", "perplexity", "mae", "rmse", or a function of (truth, output).
    """
    check_arguments(compare, layers=layers)
    if isinstance(candidate, Recorded):
        raise ModelError(
            "A recording can only be the reference. Pass it first: nk.compare(recording, model)."
        )
    if isinstance(reference, Recorded):
        if samples is not None or layers:
            raise ModelError("A recording has only its own samples and outputs. Drop `samples` and `layers`.")
        check_model(candidate, "compare")
        return _compare_recorded(reference, candidate, Scorer(reference, candidate.labels, truth, metric))
    if truth is not None and samples is None:
        raise ModelError("`truth` holds the right answers for your samples. Pass those as `samples=`.")
    reference, candidate = _as_model(reference, candidate), _as_model(candidate, reference)
    is_scored = samples is not None and not is_generating(reference.file)
    if truth is not None and not is_scored:
        raise ModelError(
            "Generated text has no `truth`. For a perplexity, load the model without `cache_length`."
        )
    scorer = Scorer(reference.file, reference.labels or candidate.labels, truth, metric)
    with shown("Comparing"):
        terms = Terms(on_sample=scorer.add) if is_scored else Terms()
        comparison = _scored(compare_outputs(reference, candidate, samples, terms), scorer)
        if layers and comparison.evidence:
            return with_layers(comparison, comparison.evidence.pairing.origins)
        return comparison


def _compare_recorded(recording: Recorded, candidate: Model, scorer: Scorer) -> Comparison:
    loaded = candidate.history[0].model
    origins = (descent(loaded, candidate) or Descent()).origins
    with shown("Comparing"):
        terms = Terms(on_sample=scorer.add)
        comparison = compare_with_recording(recording, runner_of(candidate), origins, terms)
    return replace(_scored(comparison, scorer), reference=recording, candidate=candidate)


def _scored(comparison: Comparison, scorer: Scorer) -> Comparison:
    if comparison.evidence is None:
        return comparison
    return replace(comparison, scores=scorer.scores(), changed=scorer.changes())


def _as_model(source: object, other: object) -> Model:
    """A live PyTorch module stands for itself beside a Model."""
    is_live = not isinstance(source, Model) and not is_stored(source)
    if is_live and isinstance(other, Model) and format_of(source) == "torch":
        from nbconvert_kit.api.torch_reference import as_reference

        return as_reference(source, other)
    check_model(source, "compare")
    return cast(Model, source)


def compare_outputs(reference: Model, candidate: Model, samples: object, terms: Terms) -> Comparison:
    if is_generating(reference.file) and is_generating(candidate.file):
        from nbconvert_kit.api.generation_check import compare_generating

        return compare_generating(reference, candidate, samples, terms)
    if len(reference.signatures) > 1 or len(candidate.signatures) > 1:
        return compare_signatures(
            reference, candidate, samples, partial(_compare_signature, reference, terms)
        )
    for model in (reference, candidate):
        registry.runtime(model.file).start()
    progress.stage("running both models", 0.05)
    try:
        pairing = pair(*runners_of(reference, candidate))
    except UnpairedError as error:
        return replace(Comparison.not_made(f"{error}."), reference=reference, candidate=candidate)

    given = None if samples is None else samples_for(reference, samples, pairing)
    with Check([pairing.reference], [link.narrowed for link in pairing.inputs]) as check:
        if given is None:
            check.start_generated(examples=examples_of(reference))
        else:
            check.start_on(given)
        comparison = check.against(pairing, terms, branches_of(pairing.reference))
    notes = (*comparison.notes, *(given.notes if given else ()))
    comparison = replace(comparison, notes=notes, reference=reference, candidate=candidate)
    return _with_translated_ancestor(comparison, reference, candidate)


def _compare_signature(
    whole: Model, terms: Terms, reference: Model, candidate: Model, samples: object
) -> Comparison:
    """Only the default signature is scored."""
    is_default = next(iter(whole.signatures)) in reference.signatures
    return compare_outputs(
        reference, candidate, samples, terms if is_default else replace(terms, on_sample=None)
    )


def _with_translated_ancestor(comparison: Comparison, reference: Model, candidate: Model) -> Comparison:
    """A reference that was converted from a simulated candidate is our translation of it, too."""
    if registry.runtime(candidate.file).kind != "translation" or descent(candidate, reference) is None:
        return comparison
    seen = replace(comparison.observations, translated_format=registry.TITLES[candidate.format])
    return replace(comparison, observations=seen)


def with_layers(comparison: Comparison, origins: Mapping[str, Origin]) -> Comparison:
    from nbconvert_kit.explain.layers import compare_layers

    return compare_layers(comparison, origins)
