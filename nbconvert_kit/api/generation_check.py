"""The check of a generating model: both models continue the same prompts."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.api.conversion import LARGE_BYTES
from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.api.model import Change, Model
from nbconvert_kit.api.recorded import Recorded, compare_recordings
from nbconvert_kit.api.signatures import saving_notes
from nbconvert_kit.core import generation, heap, progress
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.errors import MismatchError, ModelError, UnavailableError, attempt
from nbconvert_kit.core.generation import DECODE, LOGITS, Continuation, Prompt
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import coarsest
from nbconvert_kit.core.specs import Results
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.torch.model import GeneratingModule, Preparation
from nbconvert_kit.samples import prompts as prompting
from nbconvert_kit.samples.fitting import SampleError
from nbconvert_kit.verify import generation as checking
from nbconvert_kit.verify.ancestry import Ancestry
from nbconvert_kit.verify.observations import Observations
from nbconvert_kit.verify.observer import Terms
from nbconvert_kit.verify.result import Comparison

MAX_PROMPTS = 16
"""Of the user's own. Each keeps a row of logits for every new token."""


def loaded(module: GeneratingModule, change: Change) -> Model:
    """The exports of a module, checked against its own `generate`."""
    file = CombinedFile(module.parts)
    notes = (*module.notes, *saving_notes(file))
    change = replace(change, notes=notes, preprocessor=module.preparation.preprocessor, source=module)
    reference = Reference(Model(module, change), None)
    module.release(reference.continuations)
    if file.size > LARGE_BYTES:  # a module that was loaded from files is cycles, and nobody else's
        gc.collect()
        heap.trim()
    model = Model(file, change)
    advice = "Its code may take the cache to end at the last token. Without `cache_length`, it needs none."
    return confirmed(model, reference.compare(model, Terms()), "The export differs from the module", advice)


def converted(model: Model, options: Options, convert: Callable[[Options], Model]) -> Model:
    """`convert` writes the signatures, and checks single calls of each only for a device or a recording."""
    is_for_a_device = bool(options.device) or bool(options.format.device_tools and not options.format.devices)
    checks_calls = options.check and (is_for_a_device or options.reference is not None)
    calls = options.samples if _is_by_signature(model, options.samples) else None
    reference = Reference(model, options.samples)
    if calls is None and (checks_calls or options.precision in ("float16", "int8") or options.has_budget):
        calls = checking.calls_by_signature(model.file, reference.prompts)
    result = convert(replace(options, check=checks_calls, samples=calls))
    result = replace(result, change=replace(result.change, code=options.code))
    if not options.check:
        return result
    if not generation.is_generating(result.file):
        reason = "a signature was left out, so the result can't generate as its source does."
        return with_comparison(result, Comparison.not_made(reason))

    heap.trim()
    progress.stage("generating with both models", 0.7)
    heading = f"The {options.title} model differs from its source"
    if not options.shrinks:
        comparison = reference.compare(result, Terms())
    else:  # a fault of the converter must not pass as rounding
        in_float32 = convert(Options(options.to, check=False, of_target=options.of_target))
        exact = reference.compare(in_float32, Terms())
        confirmed(in_float32, exact, f"{heading}, already in float32")
        terms = Terms(options.lower_precision, options.max_error, min_agreement=options.min_agreement)
        comparison = reference.compare(result, terms)
        seen = replace(comparison.observations, in_float32=exact.observations)
        comparison = replace(comparison, observations=seen)
    if checks_calls and result.comparison:
        comparison = comparison.including("single calls of each signature", result.comparison)
    if options.shrinks and not comparison.broken:
        return with_comparison(result, comparison)
    return confirmed(result, comparison, heading)


def compare_generating(reference: Model, candidate: Model, samples: object, terms: Terms) -> Comparison:
    """Each model's own rounding says how close they must be."""
    files = [model.file.with_signature(DECODE) for model in (reference, candidate)]
    precisions = [
        Ancestry(file).precision(LOGITS, count_storage=True) for file in files if file.format != "torch"
    ]
    terms = replace(terms, precision=coarsest(terms.precision, *precisions))
    return Reference(reference, samples).compare(candidate, terms)


def with_comparison(model: Model, comparison: Comparison) -> Model:
    """Each signature gets it too, since they were checked together."""
    parts = {name: replace(part, comparison=comparison) for name, part in model.change.parts.items()}
    result = Model(model.file, replace(model.change, parts=parts))
    return replace(result, comparison=replace(comparison, candidate=result))


def confirmed(model: Model, comparison: Comparison, heading: str, *advice: str) -> Model:
    result = with_comparison(model, comparison)
    if comparison.verdict != "differs":
        return result
    lines = [
        f"{heading}: {comparison.reason}",
        *comparison.notes,
        *advice,
        "To look closer, catch this error: `.comparison` has the plots, and `.model` the result.",
    ]
    raise MismatchError("\n".join(lines), result, comparison)


class Reference:
    """A model with its prompts and what it makes of them, to compare candidates with.

    For a model as it was loaded from PyTorch, that is what the module's own `generate` gave.
    """

    def __init__(self, model: Model, samples: object) -> None:
        self._model = model
        first = model.history[0].model
        source = first.change.source
        module = source if isinstance(source, GeneratingModule) else None
        preparation = module.preparation if module else Preparation()
        self._tokenizer, self._example = preparation.tokenizer, preparation.example
        self._is_made_up = samples is None or _is_by_signature(model, samples)
        self._interface = generation.interface_of(model.file.signatures)
        self.prompts = self._made_up_prompts() if self._is_made_up else self._given_prompts(samples)
        self.continuations: Sequence[Continuation] = ()
        self._title = registry.TITLES[model.format]
        if module and model.file is module:
            self.continuations = module.continuations(self.prompts)
        elif module and model.file is first.file and self._is_made_up:
            self._title, self.continuations = registry.TITLES[module.format], module.recorded

    def _made_up_prompts(self) -> list[Prompt]:
        tokenize = None if self._tokenizer is None else self._tokenizer.encode
        return prompting.made_up(self._interface, tokenize, self._example)

    def _given_prompts(self, samples: object) -> list[Prompt]:
        """A made-up one is added, which reaches the end of the cache."""
        prompts = prompting.given(self._interface, samples, MAX_PROMPTS)
        return [*prompts, self._made_up_prompts()[-1]]

    def compare(self, candidate: Model, terms: Terms) -> Comparison:
        failures: list[ModelError] = []
        with attempt(failures):
            self.continuations = self.continuations or checking.continuations(self._model.file, self.prompts)
        if failures:
            comparison = Comparison.not_made(f"the reference doesn't generate. {failures[0]}")
        else:
            comparison = self._against(candidate, terms)
        is_simulated = _is_translated(candidate.file) or _is_translated(self._model.file)
        return replace(comparison, simulated=is_simulated, reference=self._model, candidate=candidate)

    def _against(self, candidate: Model, terms: Terms) -> Comparison:
        failures: list[ModelError] = []
        with attempt(failures):
            pairs = checking.pairs_of(candidate.file, self.prompts, self.continuations)
        if failures:
            reason = f"the candidate doesn't generate. {failures[0]}"
            if isinstance(failures[0], UnavailableError | SampleError):
                return Comparison.not_made(reason)
            return Comparison(Observations(candidate_failure=reason))

        comparison = self._compare_logits(pairs, terms)
        seen = comparison.observations
        remarks = self._unreached_positions()
        if coarsest(terms.precision) == "float32" and terms.max_error is None:
            tokens = checking.compare_tokens(
                pairs, have_logits_moved=any(out.has_moved for out in seen.outputs)
            )
            comparison = comparison.including("the generated tokens", tokens)
        else:
            remarks.append(checking.shared_beginnings(pairs))
        seen = replace(
            comparison.observations,
            remarks=tuple(remarks),
            are_samples_generated=self._is_made_up and self._tokenizer is None,
            translated_format=self._title if _is_translated(self._model.file) else "",
        )
        notes = list(comparison.notes)
        if self._tokenizer is not None:
            titles = self._title, registry.TITLES[candidate.format]
            notes += checking.texts(
                pairs, titles if len(set(titles)) > 1 else ("Before", "After"), self._tokenizer.decode
            )
        return replace(comparison, observations=seen, notes=tuple(notes))

    def _compare_logits(self, pairs: Sequence[checking.Pair], terms: Terms) -> Comparison:
        samples = tuple({"prompt": np.array([number])} for number in range(len(pairs)))
        expected = tuple(_results(pair.reference) for pair in pairs)
        actual = tuple(_results(pair.following) for pair in pairs)
        return compare_recordings(Recorded(samples, expected), Recorded(samples, actual), terms)

    def _unreached_positions(self) -> list[str]:
        length = self._interface.cache_length
        if length <= prompting.LONGEST_PROMPT:
            return []
        reached = max(len(known.prompt.tokens) + len(known.tokens) - 1 for known in self.continuations)
        return (
            [f"The prompts filled {reached:,} of the cache's {length:,} places."] if reached < length else []
        )


def _results(continuation: Continuation) -> Results:
    assert continuation.logits is not None
    return {LOGITS: continuation.logits[None]}


def _is_translated(file: ModelFile) -> bool:
    return file.format != "torch" and registry.runtime(file.with_signature(DECODE)).kind == "translation"


def _is_by_signature(model: Model, samples: object) -> bool:
    return isinstance(samples, Mapping) and bool(samples.keys() & model.file.signatures.keys())


def _calls_by_signature(model: Model, samples: object) -> object:
    """What each signature is really fed, to calibrate or to check it by itself."""
    if _is_by_signature(model, samples):
        return samples
    return checking.calls_by_signature(model.file, Reference(model, samples).prompts)
