"""Runs a transformers model's own `generate` greedily, and reads its start, end and suppressed tokens."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel

from nbconvert_kit.core import generation
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.generation import DECODER_IDS, IDS, MASK, Continuation, Prompt
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.torch import causes
from nbconvert_kit.formats.torch.arguments import signature_of
from nbconvert_kit.formats.torch.calling import Tensors
from nbconvert_kit.formats.torch.isolation import isolated
from nbconvert_kit.formats.torch.quiet import quietly

_PLAIN_SETTINGS = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": None,
    "forced_eos_token_id": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "guidance_scale": None,
    "penalty_alpha": None,
    "stop_strings": None,
    "return_timestamps": False,
}
"""With these, each token is the best one that isn't suppressed."""


def unapplied_settings(model: PreTrainedModel) -> list[str]:
    """What the model's generation config asks for beyond that."""
    own = {name: getattr(model.generation_config, name, None) for name in _PLAIN_SETTINGS}
    return [name for name, value in own.items() if value not in (None, _PLAIN_SETTINGS[name])]


def continuations(model: PreTrainedModel, prompts: Sequence[Prompt]) -> list[Continuation]:
    """Forced tokens are run in one call without any cache, and other prompts by `generate`."""
    with isolated(model), quietly():
        model.generation_config = _plain(model.generation_config)
        try:
            return [
                _forced(model, prompt) if prompt.forced else _generated(model, prompt) for prompt in prompts
            ]
        except Exception as error:
            raise ModelError(f"The module doesn't generate in PyTorch: {causes.of(error, model)}") from error


def _plain(config: GenerationConfig) -> GenerationConfig:
    plain = copy.deepcopy(config)
    for name, value in _PLAIN_SETTINGS.items():
        if hasattr(plain, name):
            setattr(plain, name, value)
    plain.forced_bos_token_id = plain.cache_implementation = None  # the first is among the start tokens
    plain._from_model_config = False  # or it would be made anew from the model's config
    return plain


def inputs_of(model: PreTrainedModel, prompt: Prompt) -> Tensors:
    arrays = dict(prompt.source)
    if prompt.tokens:
        arrays[DECODER_IDS if prompt.source else IDS] = np.array([prompt.tokens])
    if not prompt.source:
        arrays[MASK] = np.ones_like(arrays[IDS])
    inputs = {name: torch.tensor(array, device=model.device) for name, array in arrays.items()}
    return {name: value if value.is_floating_point() else value.long() for name, value in inputs.items()}


def _generated(model: PreTrainedModel, prompt: Prompt) -> Continuation:
    result = model.generate(
        **inputs_of(model, replace(prompt, tokens=prompt.tokens or _forced_start(model))),
        max_new_tokens=prompt.max_new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
    )
    [sequence], count = result["sequences"].tolist(), len(result["logits"])
    end = count - 1 if sequence[-1] in _tokens(model.generation_config.eos_token_id) else None
    logits = torch.cat(list(result["logits"])).numpy(force=True)
    return Continuation(
        replace(prompt, tokens=tuple(sequence[:-count])), tuple(sequence[-count:]), end, logits
    )


def _forced(model: PreTrainedModel, prompt: Prompt) -> Continuation:
    count = len(prompt.forced)
    inputs = inputs_of(model, replace(prompt, tokens=prompt.tokens + prompt.forced[:-1]))
    options = {"logits_to_keep": count} if "logits_to_keep" in signature_of(model).parameters else {}
    logits = model(**inputs, **options, use_cache=False, return_dict=True).logits[0, -count:]
    return Continuation(prompt, tuple(logits.argmax(-1).tolist()), None, logits.numpy(force=True).copy())


def _forced_start(model: PreTrainedModel) -> tuple[int, ...]:
    """The decoder's first tokens if the config forces one to follow its start token, and else none."""
    config = model.generation_config
    forced = _tokens(config.forced_bos_token_id) if model.config.is_encoder_decoder else []
    return (*_tokens(config.decoder_start_token_id), *forced) if forced else ()


def start_constants(model: PreTrainedModel, begun: Sequence[int]) -> dict[str, Array]:
    """`begun` is what `generate` put before its first new token. A language that it detected stays open."""
    config = model.generation_config
    languages = sorted((getattr(config, "lang_to_id", None) or {}).values())
    forced = [token for _, token in getattr(config, "forced_decoder_ids", None) or ()]
    choices = [] if getattr(config, "language", None) or set(forced) & set(languages) else languages
    start = [generation.OPEN if token in choices else token for token in begun]
    return _arrays({generation.START_TOKENS: start, generation.START_CHOICES: choices})


def decode_constants(model: PreTrainedModel, vocabulary: int) -> dict[str, Array]:
    config = model.generation_config
    ends = _tokens(config.eos_token_id)
    lists = {
        generation.END_TOKENS: ends,
        generation.SUPPRESSED: _tokens(config.suppress_tokens),
        generation.SUPPRESSED_FIRST: _tokens(config.begin_suppress_tokens),
    }
    possible = {
        name: [token for token in tokens if 0 <= token < vocabulary] for name, tokens in lists.items()
    }
    return _arrays({**possible, generation.PAD_TOKEN: (_tokens(config.pad_token_id) or ends)[:1]})


def _tokens(setting: int | Sequence[int] | None) -> list[int]:
    return [] if setting is None else np.ravel(setting).tolist()


def _arrays(lists: dict[str, list[int]]) -> dict[str, Array]:
    return {name: np.array(tokens, np.int32) for name, tokens in lists.items() if tokens}
