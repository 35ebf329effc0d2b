"""The greedy loop over a generating model's signatures."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.generation import (
    DECODE,
    ENCODE,
    END_TOKENS,
    LOGITS,
    OPEN,
    PAD_TOKEN,
    POSITION,
    PREFILL,
    START_CHOICES,
    START_TOKENS,
    SUPPRESSED,
    SUPPRESSED_FIRST,
    Continuation,
    Interface,
    Prompt,
    fixed_shape,
)
from nbconvert_kit.core.runtime import Call
from nbconvert_kit.core.signatures import Signature
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.core.text import counted

Made = TypeVar("Made")

GROUP_BYTES = 1 << 28
"""Prompts go through each signature together, as long as their caches take no more."""


class Drivable(Protocol):
    """The part of a Runtime that the loop needs."""

    def drive(self, driver: Callable[[Call], Made], /) -> Made: ...


@runtime_checkable
class DrivesSignatures(Protocol):
    """A Runtime whose loader opens all signatures of a file together."""

    def drive_signatures(self, driver: Callable[[Mapping[str, Call]], Made], /) -> Made: ...


@dataclass(frozen=True)
class _Sequence:
    """A prompt on its way through the signatures."""

    prompt: Prompt
    tensors: Feeds
    """The encoder's inputs and results, and the cache."""
    position: int = 0
    """How many tokens the cache holds."""


def continue_prompts(
    interface: Interface,
    runtimes: Mapping[str, Drivable] | DrivesSignatures,
    prompts: Sequence[Prompt],
    *,
    keeps_logits: bool = False,
) -> list[Continuation]:
    """The loops run beside the model, which is opened as seldom as memory allows."""
    if isinstance(runtimes, DrivesSignatures):
        return runtimes.drive_signatures(partial(_one_by_one, interface, prompts, keeps_logits))
    cache_bytes = sum(4 * math.prod(fixed_shape(spec)) for spec in interface.decode.inputs)
    size = max(GROUP_BYTES // cache_bytes, 1)
    continuations = []
    for start in range(0, len(prompts), size):
        continuations += _together(interface, runtimes, prompts[start : start + size], keeps_logits)
    return continuations


@dataclass(frozen=True)
class _Opened:
    call: Call

    def drive(self, driver: Callable[[Call], Made], /) -> Made:
        return driver(self.call)


def _one_by_one(
    interface: Interface, prompts: Sequence[Prompt], keeps_logits: bool, calls: Mapping[str, Call]
) -> list[Continuation]:
    opened = {name: _Opened(call) for name, call in calls.items()}
    return [_together(interface, opened, [prompt], keeps_logits)[0] for prompt in prompts]


def _together(
    interface: Interface, runtimes: Mapping[str, Drivable], prompts: Sequence[Prompt], keeps_logits: bool
) -> list[Continuation]:
    sequences = [_Sequence(prompt, prompt.source) for prompt in prompts]
    if interface.encode:
        sequences = runtimes[ENCODE].drive(partial(_each, _encode, interface, sequences))
    for sequence in sequences:
        _refuse_overflow(sequence.prompt, interface.cache_length)
    if interface.prefill and any(_prefilled_length(sequence.prompt) for sequence in sequences):
        sequences = runtimes[PREFILL].drive(partial(_each, _prefill, interface, sequences))
    decode = partial(_decode, keeps_logits=keeps_logits)
    return runtimes[DECODE].drive(partial(_each, decode, interface, sequences))


def _each(
    step: Callable[[Interface, _Sequence, Call], Made],
    interface: Interface,
    sequences: Sequence[_Sequence],
    call: Call,
) -> list[Made]:
    return [step(interface, sequence, call) for sequence in sequences]


def _refuse_overflow(prompt: Prompt, cache_length: int) -> None:
    """The last new token is never fed, so it needs no place."""
    needed = len(prompt.tokens) + prompt.max_new_tokens - 1
    if needed <= cache_length:
        return
    room = cache_length + 1 - len(prompt.tokens)
    shorter = f"Pass max_new_tokens={room}" if room > 0 else "Shorten the prompt"
    raise ModelError(
        f"A prompt of {counted(len(prompt.tokens), 'token')} and {prompt.max_new_tokens:,} new ones "
        f"don't fit this model's cache of {cache_length:,}. {shorter}, "
        f"or load the model with cache_length={needed}."
    )


def _encode(interface: Interface, sequence: _Sequence, call: Call) -> _Sequence:
    assert interface.encode
    results = call(_feeds(interface.encode, sequence.tensors))
    tokens = sequence.prompt.tokens or tuple(results[START_TOKENS].tolist())
    return _Sequence(replace(sequence.prompt, tokens=tokens), {**sequence.tensors, **results})


def _prefilled_length(prompt: Prompt) -> int:
    """`decode` takes each token whose logits are needed."""
    known = prompt.tokens.index(OPEN) if OPEN in prompt.tokens else len(prompt.tokens)
    return known - 1


def _prefill(interface: Interface, sequence: _Sequence, call: Call) -> _Sequence:
    """The last chunk overlaps the one before it, so that none reaches past the end of the cache.

    A prompt that is shorter than a chunk is padded. No token sees later ones, and `decode` overwrites them.
    """
    assert interface.prefill
    length, chunk_length = _prefilled_length(sequence.prompt), interface.chunk_length
    tokens = np.zeros(max(length, chunk_length), np.int64)
    tokens[:length] = sequence.prompt.tokens[:length]
    tensors = dict(sequence.tensors)
    for start in range(0, length, chunk_length):
        position = min(start, len(tokens) - chunk_length)
        _step(interface, interface.prefill, call, tensors, tokens[position:][:chunk_length], position)
    return _Sequence(sequence.prompt, tensors, length)


def _decode(interface: Interface, sequence: _Sequence, call: Call, *, keeps_logits: bool) -> Continuation:
    prompt, tensors = sequence.prompt, dict(sequence.tensors)
    begun = list(prompt.tokens)
    for position in range(sequence.position, len(begun) - 1):
        results = _step(interface, interface.decode, call, tensors, [begun[position]], position)
        if begun[position + 1] == OPEN:
            choices = tensors[START_CHOICES]
            begun[position + 1] = int(choices[results[LOGITS].ravel()[choices].argmax()])

    picks: list[int] = []
    rows, token, end = [], begun[-1], None
    for step in range(prompt.max_new_tokens):
        results = _step(interface, interface.decode, call, tensors, [token], len(begun) - 1 + step)
        picks.append(_pick(results, is_first=step == 0))
        if keeps_logits:
            rows.append(results[LOGITS].ravel())
        if end is None and picks[-1] in results.get(END_TOKENS, ()):
            end = step
            if not prompt.forced:
                break
        token = prompt.forced[step] if prompt.forced else picks[-1]
    pad_token = int(results[PAD_TOKEN][0]) if PAD_TOKEN in results else 0
    logits = np.stack(rows) if rows else None
    return Continuation(replace(prompt, tokens=tuple(begun)), tuple(picks), end, logits, pad_token)


def _step(
    interface: Interface,
    signature: Signature,
    call: Call,
    tensors: dict[str, Array],
    tokens: Sequence[int] | Array,
    position: int,
) -> Results:
    """One call, which moves the cache in `tensors` on."""
    for spec in interface.cache:
        if spec.name not in tensors:
            tensors[spec.name] = np.zeros(fixed_shape(spec), spec.dtype)
    given = {interface.ids: np.array([tokens]), POSITION: np.array([position])}
    results = call(_feeds(signature, {**tensors, **given}))
    tensors.update({spec.name: results[f"{spec.name}_next"] for spec in interface.cache})
    return results


def _feeds(signature: Signature, tensors: Feeds) -> Feeds:
    return {spec.name: np.asarray(tensors[spec.name], spec.dtype) for spec in signature.inputs}


def _pick(results: Results, *, is_first: bool) -> int:
    scores = results[LOGITS].ravel().copy()
    if np.isnan(scores).any():
        raise ModelError("The model's logits are NaN. If its precision was lowered, choose a higher one.")
    for name in (SUPPRESSED, SUPPRESSED_FIRST) if is_first else (SUPPRESSED,):
        if name in results:
            scores[results[name]] = -np.inf
    return int(scores.argmax())
