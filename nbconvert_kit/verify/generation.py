"""Runs a generating model on what its reference generated, and writes down where their tokens part.

The candidate is fed the reference's tokens, so that the logits of every step can be compared, even after
one at which it would have picked another. The cache is judged by the logits that are computed from it.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nbconvert_kit.core import generation
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.generation import Continuation, Prompt
from nbconvert_kit.core.metrics import peak
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.runtime import Call, Runtime
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.core.text import counted
from nbconvert_kit.core.token_loop import DrivesSignatures, Made, continue_prompts
from nbconvert_kit.formats import registry
from nbconvert_kit.verify import tolerances
from nbconvert_kit.verify.observations import Measurement, Observations
from nbconvert_kit.verify.result import Comparison, Figures

SHOWN_PROMPT_TOKENS = 24
KEPT_CALL_BYTES = 1 << 28
Spell = Callable[[Sequence[int]], str]


def continuations(
    file: ModelFile, prompts: Sequence[Prompt], *, keeps_logits: bool = True
) -> list[Continuation]:
    """From the saved bytes, in the stock loader."""
    if not prompts:
        return []
    whole = registry.runtime(file)
    runtimes = (
        whole
        if isinstance(whole, DrivesSignatures) and not isinstance(file, CombinedFile)
        else _runtimes(file)
    )
    interface = generation.interface_of(file.signatures)
    return continue_prompts(interface, runtimes, prompts, keeps_logits=keeps_logits)


def _runtimes(file: ModelFile) -> dict[str, Runtime]:
    return {name: registry.runtime(file.with_signature(name)) for name in file.signatures}


@dataclass(frozen=True)
class Pair:
    """What both models made of one prompt."""

    prompt: Prompt
    reference: Continuation
    following: Continuation
    """The candidate, when it is fed the reference's tokens."""
    alone: Continuation | None
    """The candidate by itself. None for a prompt whose tokens are all given."""

    @property
    def shared_tokens(self) -> int:
        """How many tokens both begin with."""
        assert self.alone
        pairs = zip(self.reference.tokens, self.alone.tokens, strict=False)
        return next(
            (step for step, (expected, actual) in enumerate(pairs) if expected != actual),
            min(len(self.reference.tokens), len(self.alone.tokens)),
        )

    @property
    def parts_at_a_tie(self) -> bool:
        """Whether the reference scores the first two tokens that differ alike, within float32's limit."""
        assert self.alone and self.reference.logits is not None
        step = self.shared_tokens
        if step in (len(self.reference.tokens), len(self.alone.tokens)):
            return False
        scores = self.reference.logits[step]
        gap = abs(scores[self.reference.tokens[step]] - scores[self.alone.tokens[step]])
        return bool(gap <= tolerances.FLOAT32 * peak(scores))


def pairs_of(file: ModelFile, prompts: Sequence[Prompt], references: Sequence[Continuation]) -> list[Pair]:
    fed = [
        prompt if prompt.forced else replace(prompt, forced=known.tokens, max_new_tokens=len(known.tokens))
        for prompt, known in zip(prompts, references, strict=True)
    ]
    pairs = []
    for prompt, reference, following in zip(prompts, references, continuations(file, fed), strict=True):
        pairs.append(Pair(prompt, reference, following, None if prompt.forced else following))
    # Where it made the reference's choices, it has run by itself already.
    parted = [index for index, pair in enumerate(pairs) if pair.alone and _has_other_choices(pair)]
    for index, alone in zip(parted, continuations(file, [prompts[index] for index in parted]), strict=True):
        pairs[index] = replace(pairs[index], alone=alone)
    return pairs


def _has_other_choices(pair: Pair) -> bool:
    return (pair.following.tokens, pair.following.end) != (pair.reference.tokens, pair.reference.end)


def compare_tokens(pairs: Sequence[Pair], *, have_logits_moved: bool) -> Comparison:
    """Every token from the first that differs counts as changed."""
    total = changed = excused = 0
    generated = [pair for pair in pairs if pair.alone]
    for pair in generated:
        assert pair.alone
        count = max(len(pair.reference.tokens), len(pair.alone.tokens))
        total += count
        if pair.parts_at_a_tie:
            excused += count - pair.shared_tokens
        else:
            changed += count - pair.shared_tokens
    measured = Measurement(
        "tokens", integers=total, changed_integers=changed, excused=excused, has_moved=have_logits_moved
    )
    note = "Excused: the tokens after a step at which the reference's best two logits are a tie."
    figures = Figures("tokens", (total,), max_difference=np.nan, cosine=np.nan)
    return Comparison(Observations((measured,), len(generated)), (figures,), notes=(note,) if excused else ())


def shared_beginnings(pairs: Sequence[Pair]) -> str:
    """A sentence for a lower precision, where one other token changes all that follows."""
    generated = [pair for pair in pairs if pair.alone]
    shared = sum(pair.shared_tokens for pair in generated)
    total = sum(len(pair.reference.tokens) for pair in generated)
    if shared == total:
        return f"Generating by itself, it gives all {total:,} of the reference's tokens."
    return f"Generating by itself, it keeps to the reference's texts for {shared:,} of {total:,} tokens."


def texts(pairs: Sequence[Pair], titles: tuple[str, str], spell: Spell) -> Iterator[str]:
    """For each pair, the prompt and both continuations."""
    for pair in pairs:
        assert pair.alone
        source = pair.prompt.source
        given = pair.prompt.tokens
        if generation.IDS in source and generation.MASK in source:
            given = tuple(source[generation.IDS][source[generation.MASK] != 0].tolist())
        if given:
            cut = "..." if len(given) > SHOWN_PROMPT_TOKENS else ""
            yield f"Prompt: {cut}{spell(given[-SHOWN_PROMPT_TOKENS:])!r}"
        for title, continuation in zip(titles, (pair.reference, pair.alone), strict=True):
            yield f"{title} ({counted(len(continuation.tokens), 'token')}): {spell(continuation.tokens)!r}"


def calls_by_signature(file: ModelFile, prompts: Sequence[Prompt]) -> dict[str, list[Feeds]]:
    """Some of what each signature is fed while the model continues these prompts."""
    runtimes = {name: _Overheard(runtime) for name, runtime in _runtimes(file).items()}
    continue_prompts(generation.interface_of(file.signatures), runtimes, prompts)
    return {name: runtime.calls for name, runtime in runtimes.items()}


class _Overheard:
    def __init__(self, runtime: Runtime) -> None:
        self.calls: list[Feeds] = []
        self._runtime = runtime

    def drive(self, driver: Callable[[Call], Made]) -> Made:
        made, calls = self._runtime.drive(partial(_with_calls, driver))
        self.calls += calls
        return made


def _with_calls(driver: Callable[[Call], Made], call: Call) -> tuple[Made, list[Feeds]]:
    """Keeps every n-th call, and doubles n whenever they take too much memory."""
    kept: list[Feeds] = []
    numbers, stride = itertools.count(), 1

    def overhear(feeds: Feeds) -> Results:
        nonlocal stride
        if next(numbers) % stride == 0:
            kept.append(feeds)
        if len(kept) > 2 and len(kept) * sum(value.nbytes for value in feeds.values()) > KEPT_CALL_BYTES:
            del kept[1::2]
            stride *= 2
        return call(feeds)

    return driver(overhear), kept
