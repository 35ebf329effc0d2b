"""The check of a generating model: both models continue the same prompts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.api.generation_reference import Reference
from nbconvert_kit.api.model import Change, Model
from nbconvert_kit.api.signatures import is_by_signature, saving_notes
from nbconvert_kit.core import generation, heap, progress
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.errors import MismatchError
from nbconvert_kit.core.generation import DECODE, LOGITS
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import coarsest
from nbconvert_kit.formats.torch.model import GeneratingModule
from nbconvert_kit.verify import generation as checking
from nbconvert_kit.verify.ancestry import Ancestry
from nbconvert_kit.verify.observer import Terms
from nbconvert_kit.verify.result import Comparison
from nbconvert_kit.workers.background import Background
from nbconvert_kit.workers.process import wait

Convert = Callable[[Options], Model]


def loaded(module: GeneratingModule, change: Change) -> Model:
    """The exports of a module, checked against its own `generate`."""
    file = CombinedFile(module.parts)
    notes = (*module.notes, *saving_notes(file))
    change = replace(change, notes=notes, preprocessor=module.preparation.preprocessor, source=module)
    reference = Reference(Model(module, change), None)
    module.release(reference.continuations)
    heap.release_after(file.size)
    model = Model(file, change)
    advice = "Its code may take the cache to end at the last token. Without `cache_length`, it needs none."
    return _confirmed(model, reference.compare(model, Terms()), "The export differs from the module", advice)


def converted(model: Model, options: Options, convert: Convert) -> Model:
    """`convert` writes the signatures, and puts them together."""
    checks_calls = options.check and _needs_single_calls(options)
    calls = options.samples if is_by_signature(model, options.samples) else None
    reference = Reference(model, None if calls else options.samples)
    if calls is None and (checks_calls or _is_calibrated(options)):
        calls = checking.calls_by_signature(model.file, reference.prompts)
    result = convert(replace(_for_each_signature(options), check=checks_calls, samples=calls))
    result = replace(result, change=replace(result.change, code=options.code))
    if not options.check:
        return result
    if not generation.is_generating(result.file):
        reason = "a signature was left out, so the result can't generate as its source does."
        return _with_comparison(result, Comparison.not_made(reason))

    heap.trim()
    progress.stage("generating with both models", 0.7)
    if options.shrinks:
        comparison = _compare_shrunk(reference, result, options, convert)
    else:
        comparison = reference.compare(result, Terms(_arithmetic(model.file, result.file)))
    if checks_calls and result.comparison:
        comparison = comparison.including("single calls of each signature", result.comparison)
    if options.shrinks and not options.has_budget and not comparison.broken:
        return _with_comparison(result, comparison)
    advice = ["Choose a higher precision, or name layers in `keep_float32=`."] if options.shrinks else []
    return _confirmed(result, comparison, f"The {options.title} model differs from its source", *advice)


def _needs_single_calls(options: Options) -> bool:
    """Generating shows nothing of a device's own software, of a freed batch or of a recording."""
    format = options.format
    is_for_a_device = options.device or (format.device_tools and not format.devices)
    return bool(is_for_a_device or format.is_trainable or options.reference)


def _is_calibrated(options: Options) -> bool:
    rounds_by_prompts = options.precision == "int4-weights" and options.samples is not None
    return options.precision in ("float16", "int8") or options.max_error is not None or rounds_by_prompts


def _for_each_signature(options: Options) -> Options:
    """The errors of `prefill` and `decode` add up, and only both together give tokens to agree on."""
    if not options.has_budget:
        return options
    max_error = options.max_error and options.max_error / 2
    return replace(options, precision=options.lower_precision, max_error=max_error, min_agreement=None)


def _compare_shrunk(reference: Reference, result: Model, options: Options, convert: Convert) -> Comparison:
    """The conversion is checked in float32 too, so that a fault of the converter can't pass as rounding."""
    terms = Terms(options.lower_precision, options.max_error, min_agreement=options.min_agreement)
    with Background() as background:
        running = background.submit(partial(reference.compare, result, terms))
        in_float32 = convert(Options(options.to, check=False, of_target=options.of_target))
        comparison = wait(running)
    exact = reference.compare(in_float32, Terms(_arithmetic(comparison.reference.file, in_float32.file)))
    _confirmed(in_float32, exact, f"The {options.title} model differs from its source, already in float32")
    return replace(comparison, observations=replace(comparison.observations, in_float32=exact.observations))


def compare_generating(reference: Model, candidate: Model, samples: object, terms: Terms) -> Comparison:
    """Each model's own rounding says how close they must be."""
    precisions = [_precision(model.file, count_storage=True) for model in (reference, candidate)]
    prompts = None if is_by_signature(reference, samples) else samples
    terms = replace(terms, precision=coarsest(terms.precision, *precisions))
    return Reference(reference, prompts).compare(candidate, terms)


def _arithmetic(source: ModelFile, result: ModelFile) -> str:
    """Rounded weights convert exactly, unless one of the runtimes also computes in their precision."""
    stored = _precision(source, count_storage=True)
    if stored == "float32":
        return stored
    are_exact = all(_precision(file, count_storage=False) == "float32" for file in (source, result))
    return "float32" if are_exact else stored


def _precision(file: ModelFile, *, count_storage: bool) -> str:
    if isinstance(file, GeneratingModule):
        return "float32"
    return Ancestry(file.with_signature(DECODE)).precision(LOGITS, count_storage=count_storage)


def _with_comparison(model: Model, comparison: Comparison) -> Model:
    """Each signature gets it too, since they were checked together."""
    parts = {name: replace(part, comparison=comparison) for name, part in model.change.parts.items()}
    result = Model(model.file, replace(model.change, parts=parts))
    return replace(result, comparison=replace(comparison, candidate=result))


def _confirmed(model: Model, comparison: Comparison, heading: str, *advice: str) -> Model:
    result = _with_comparison(model, comparison)
    if comparison.verdict != "differs":
        return result
    lines = [f"{heading}: {comparison.reason}", *comparison.notes, *advice, MismatchError.LOOK_CLOSER]
    raise MismatchError("\n".join(lines), result, comparison)
