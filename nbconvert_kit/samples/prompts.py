"""Turns a batch of inputs, as a tokenizer or a feature extractor gives it, into prompts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike

import numpy as np

from nbconvert_kit.core.generation import DECODER_IDS, IDS, MASK, Interface, Prompt, fixed_shape
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec, as_array
from nbconvert_kit.core.text import listed
from nbconvert_kit.samples.fitting import SampleError, fit
from nbconvert_kit.samples.folders import ARRAY_FILES, files_in, local_path, read_arrays

Tokenize = Callable[[str], list[int]]
NEW_TOKENS = 20
FEWER_TOKENS = 8
"""For each made-up prompt but the first."""
LONGEST_PROMPT = 1024
"""Filling a longer cache would take minutes."""
TEXTS = (
    "The train to the coast leaves at seven, and",
    "To make a good soup, first",
    "A lighthouse stands on the northern cape. Its keeper climbs 212 steps each evening, trims the wick, and "
    "writes the weather into a book. In March a storm broke two panes, so the harbour sent glass by boat.",
)
RANDOM_LENGTHS = (9, 2, 61)
"""For each of the texts, where there is no tokenizer."""
_SPECIAL_TOKENS = 4
"""Padding is among the first tokens or is the last, and some models give it no position."""
_START_TOKENS = 4
"""The most that a decoder is known to begin with."""
_DECODER_MASK = "decoder_attention_mask"


def prompts_of(interface: Interface, feeds: object, max_new_tokens: int) -> list[Prompt]:
    """One for each row, without its padding."""
    arrays = _arrays(interface, feeds)
    counts = {len(array) for array in arrays.values()}
    if len(counts) > 1 or 0 in counts:
        sizes = listed(f"{name!r} has {len(array)}" for name, array in arrays.items())
        raise SampleError(f"Each input needs one row for each prompt, but {sizes}.")
    rows = [{name: array[index] for name, array in arrays.items()} for index in range(counts.pop())]
    return [Prompt(_tokens(interface, row), _source(interface, row), max_new_tokens) for row in rows]


def given(interface: Interface, samples: object, limit: int) -> list[Prompt]:
    """The first prompts in one batch, in several or in files, each with as many new tokens as fit."""
    if isinstance(samples, str | PathLike):
        files, _ = files_in(local_path(samples), ARRAY_FILES)
        samples = map(read_arrays, files)
    is_one_batch = (
        isinstance(samples, Mapping) or hasattr(samples, "shape") or not isinstance(samples, Iterable)
    )
    prompts: list[Prompt] = []
    for batch in [samples] if is_one_batch else samples:  # type: ignore[attr-defined]
        prompts += prompts_of(interface, batch, NEW_TOKENS)
        if len(prompts) >= limit:
            break
    if not prompts:
        raise SampleError("`samples` holds no prompt. Pass some, as `model.preprocess(texts)` makes them.")
    return [_within_cache(interface, prompt) for prompt in prompts[:limit]]


def _within_cache(interface: Interface, prompt: Prompt) -> Prompt:
    room = interface.cache_length + 1 - (len(prompt.tokens) or _START_TOKENS)
    if prompt.tokens and room < 1:
        raise SampleError(
            f"A prompt of {len(prompt.tokens):,} tokens doesn't fit the cache of {interface.cache_length:,}."
        )
    return replace(prompt, max_new_tokens=max(min(prompt.max_new_tokens, room), 1))


def _arrays(interface: Interface, feeds: object) -> dict[str, Array]:
    """Each with a batch axis."""
    if interface.encode:
        ranks = {spec.name: len(spec.shape or ()) for spec in interface.encode.inputs}
        optional = {MASK: 2, DECODER_IDS: 2, _DECODER_MASK: 2}
    else:
        ranks, optional = {IDS: 2}, {MASK: 2}
    needed = [name for name in ranks if name not in optional]
    ranks |= optional
    named = feeds if isinstance(feeds, Mapping) else {needed[0]: feeds}
    if not set(needed) <= named.keys() <= ranks.keys():
        raise SampleError(
            f"Generating takes {listed(map(repr, needed))}, and optionally {listed(map(repr, optional))}. "
            f"It was given {listed(map(repr, named)) or 'nothing'}."
        )
    return {name: _batched(name, value, ranks[name]) for name, value in named.items()}


def _batched(name: str, value: object, rank: int) -> Array:
    try:
        array = as_array(value)
    except ValueError:
        raise SampleError(f"The rows of {name!r} differ in length. Pad them, and pass their mask.") from None
    if array.dtype.kind not in "biuf":
        raise SampleError(f"{name!r} holds no numbers. For a text, pass `model.preprocess(text)`.")
    if array.ndim not in (rank - 1, rank):
        raise SampleError(f"{name!r} has shape {list(array.shape)}, and needs {rank} axes, the batch first.")
    return array[None] if array.ndim < rank else array


def _tokens(interface: Interface, row: Feeds) -> tuple[int, ...]:
    name = interface.ids
    if name not in row:
        return ()
    tokens = row[name][_is_real(row, name, _DECODER_MASK if interface.encode else MASK)]
    if not tokens.size:
        raise SampleError(f"A row of {name!r} is empty. Give it at least the tokenizer's start token.")
    if tokens.dtype.kind not in "iu" or not 0 <= tokens.min() <= tokens.max() < interface.vocabulary:
        raise SampleError(
            f"{name!r} must be integers from 0 to {interface.vocabulary - 1:,}, but has {tokens.dtype} from "
            f"{tokens.min()} to {tokens.max()}. Use this model's own tokenizer."
        )
    return tuple(tokens.tolist())


def _is_real(row: Feeds, name: str, mask_name: str) -> Array:
    mask = row.get(mask_name, np.ones(row[name].shape))
    if mask.shape != row[name].shape:
        raise SampleError(f"{name!r} has {len(row[name])} tokens a row, and {mask_name!r} has {len(mask)}.")
    return np.asarray(mask != 0)


def _source(interface: Interface, row: Feeds) -> Feeds:
    if interface.encode is None:
        return {}
    specs = {spec.name: spec for spec in interface.encode.inputs}
    if IDS in specs and MASK in specs:
        row = {**row, **_padded(row, specs[IDS])}
    elif MASK in specs and MASK not in row:
        row = {**row, MASK: np.ones(fixed_shape(specs[MASK])[1:], np.int64)}
    return fit(list(specs.values()), {name: row[name][None] for name in specs})


def _padded(row: Feeds, spec: TensorSpec) -> Feeds:
    """The encoder's text at its fixed length. Padding on the left stays, since positions count it."""
    is_real = np.trim_zeros(_is_real(row, IDS, MASK), "b")
    length, room = len(is_real), fixed_shape(spec)[1]
    if not length or row[IDS].min() < 0:
        raise SampleError(
            f"A row of {IDS!r} is empty or has a negative token. Use this model's own tokenizer."
        )
    if length > room:
        raise SampleError(
            f"A text of {length:,} tokens doesn't fit this model's encoder, which takes {room:,}. "
            f"Shorten it, or load the model with encoder_length={length}."
        )
    return {IDS: np.pad(row[IDS][:length], (0, room - length)), MASK: np.pad(is_real, (0, room - length))}


def made_up(interface: Interface, tokenize: Tokenize | None, example: Feeds) -> list[Prompt]:
    """Two prompts to continue, and one whose tokens are all given, and which reaches the end of the cache.

    They are text if there is a tokenizer. `example` holds what is known of the encoder's other inputs.
    """
    random = np.random.default_rng(0)
    if tokenize:
        texts = [tokenize(text) for text in TEXTS]
    else:
        ordinary = range(interface.vocabulary)[_SPECIAL_TOKENS:-1] or range(interface.vocabulary)
        texts = [random.choice(ordinary, count).tolist() for count in RANDOM_LENGTHS]
    length = min(interface.cache_length, LONGEST_PROMPT) + 1
    prompts = []
    for number, text in enumerate(texts[:-1]):
        tokens = () if interface.encode else tuple(text[: length // 2])
        source = _made_up_source(interface, text, example, is_varied=number > 0)
        prompts.append(
            _within_cache(interface, Prompt(tokens, source, FEWER_TOKENS if number else NEW_TOKENS))
        )

    whole = (np.resize(texts[-1], length) % interface.vocabulary).tolist()
    count = min(FEWER_TOKENS, length // 2)
    source = _made_up_source(interface, whole, example, is_varied=False)
    return [*prompts, Prompt(tuple(whole[:-count]), source, count, forced=tuple(whole[-count:]))]


def _made_up_source(interface: Interface, text: Sequence[int], example: Feeds, *, is_varied: bool) -> Feeds:
    random, row = np.random.default_rng(int(is_varied)), {}
    for spec in interface.encode.inputs if interface.encode else ():
        shape = fixed_shape(spec)[1:]
        if spec.name == IDS:
            row[IDS] = np.array(text[: shape[0]])
        elif spec.name in example and spec.name != MASK:
            value = example[spec.name][0]
            row[spec.name] = np.flip(value, -1).copy() if is_varied else value
        elif spec.name != MASK:
            row[spec.name] = random.normal(size=shape).astype(spec.dtype)
    return _source(interface, row)
