"""What a generating model makes of some prompts, as the reference for other models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.api.lineage import descent
from nbconvert_kit.api.model import Model
from nbconvert_kit.api.recorded import Recorded, compare_recordings
from nbconvert_kit.core import generation
from nbconvert_kit.core.errors import ModelError, UnavailableError, attempt
from nbconvert_kit.core.generation import DECODE, LOGITS, Continuation, Interface
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import coarsest
from nbconvert_kit.core.specs import Results
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.torch.model import GeneratingModule, Preparation
from nbconvert_kit.samples import prompts as prompting
from nbconvert_kit.verify import generation as checking
from nbconvert_kit.verify.observations import Observations
from nbconvert_kit.verify.observer import Terms
from nbconvert_kit.verify.result import Comparison

MAX_PROMPTS = 16
"""Of the user's own. Each keeps a row of logits for every new token."""


class Reference:
    """For a model as it was loaded from PyTorch, it holds what the module's own `generate` gave."""

    def __init__(self, model: Model, samples: object) -> None:
        """`samples` are the user's prompts, or None."""
        first = model.history[0].model
        module = first.change.source if isinstance(first.change.source, GeneratingModule) else None
        preparation = module.preparation if module else Preparation()
        self._model, self._tokenizer = model, preparation.tokenizer
        self._interface = generation.interface_of(model.file.signatures)
        self._has_real_prompts = samples is not None or self._tokenizer is not None

        tokenize = None if self._tokenizer is None else self._tokenizer.encode
        self.prompts = prompting.made_up(self._interface, tokenize, preparation.example)
        self._shown = slice(2 if samples is None else 1)
        """The prompts whose texts are shown. A comparison gets shared, so the user's are not among them."""
        if samples is not None:
            self.prompts[1:-1] = prompting.given(self._interface, samples, MAX_PROMPTS)

        self.continuations: Sequence[Continuation] = ()
        self._title = registry.TITLES[model.format]
        if module and model.file is module:
            self.continuations = module.continuations(self.prompts)
        elif module and model.file is first.file and samples is None:
            self._title, self.continuations = registry.TITLES[module.format], module.recorded

    def compare(self, candidate: Model, terms: Terms) -> Comparison:
        is_simulated = _is_translated(candidate.file) or _is_translated(self._model.file)
        comparison = self._compare(candidate, terms)
        return replace(comparison, simulated=is_simulated, reference=self._model, candidate=candidate)

    def _compare(self, candidate: Model, terms: Terms) -> Comparison:
        failures: list[ModelError] = []
        with attempt(failures):
            self.continuations = self.continuations or checking.continuations(self._model.file, self.prompts)
        if failures:
            return Comparison.not_made(f"the reference doesn't generate. {failures[0]}")
        interface = generation.interface_of(candidate.file.signatures)
        if mismatch := _other_interface(self._interface, interface):
            return Comparison.not_made(mismatch)
        with attempt(failures):
            pairs = checking.pairs_of(candidate.file, self.prompts, self.continuations)
        if not failures:
            return self._measured(pairs, candidate, terms)
        reason = f"the candidate doesn't generate. {failures[0]}"
        if isinstance(failures[0], UnavailableError):
            return Comparison.not_made(reason)
        return Comparison(Observations(candidate_failure=reason))

    def _measured(self, pairs: Sequence[checking.Pair], candidate: Model, terms: Terms) -> Comparison:
        comparison = _compare_logits(pairs, terms)
        remarks = list(self._unreached_places())
        if coarsest(terms.precision) == "float32" and terms.max_error is None:
            have_moved = any(output.has_moved for output in comparison.observations.outputs)
            tokens = checking.compare_tokens(pairs, have_logits_moved=have_moved)
            comparison = comparison.including("the generated tokens", tokens)
        else:
            remarks.append(checking.shared_beginnings(pairs))
        seen = replace(
            comparison.observations,
            remarks=tuple(remarks),
            are_samples_generated=not self._has_real_prompts,
            translated_format=self._translated_format(candidate),
        )
        return replace(
            comparison, observations=seen, notes=(*comparison.notes, *self._texts(pairs, candidate))
        )

    def _translated_format(self, candidate: Model) -> str:
        """The format of which the reference is only our own translation, if it is one."""
        if _is_translated(self._model.file):
            return self._title
        is_made_from_it = _is_translated(candidate.file) and descent(candidate, self._model) is not None
        return registry.TITLES[candidate.format] if is_made_from_it else ""

    def _texts(self, pairs: Sequence[checking.Pair], candidate: Model) -> Iterator[str]:
        if self._tokenizer is not None:
            title = registry.TITLES[candidate.format]
            titles = ("Reference", "Candidate") if title == self._title else (self._title, title)
            yield from checking.texts(pairs[self._shown], titles, self._tokenizer.decode)

    def _unreached_places(self) -> Iterator[str]:
        length = self._interface.cache_length
        reached = max(len(known.prompt.tokens) + len(known.tokens) - 1 for known in self.continuations)
        if reached < length:
            yield f"The prompts filled {reached:,} of the cache's {length:,} places."


def _other_interface(reference: Interface, candidate: Interface) -> str:
    """Why the candidate can't take the reference's prompts; empty if it can."""
    if candidate.cache_length < reference.cache_length:
        return (
            f"the candidate's cache holds {candidate.cache_length:,} tokens, and the reference's "
            f"{reference.cache_length:,}. Pass the one with the shorter cache first."
        )
    first, second = (
        {spec.name: spec.shape for spec in interface.encode.inputs} if interface.encode else {}
        for interface in (reference, candidate)
    )
    return "" if first == second else "their encoders take different inputs. Load both with the same lengths."


def _compare_logits(pairs: Sequence[checking.Pair], terms: Terms) -> Comparison:
    samples = tuple({"prompt": np.array([number])} for number in range(len(pairs)))
    expected = tuple(_results(pair.reference) for pair in pairs)
    actual = tuple(_results(pair.following) for pair in pairs)
    return compare_recordings(Recorded(samples, expected), Recorded(samples, actual), terms)


def _results(continuation: Continuation) -> Results:
    assert continuation.logits is not None
    return {LOGITS: continuation.logits[None]}


def _is_translated(file: ModelFile) -> bool:
    if isinstance(file, GeneratingModule):
        return False
    return registry.runtime(file.with_signature(DECODE)).kind == "translation"
