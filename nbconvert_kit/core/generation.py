"""The signatures of a generating model.

    encode    the encoder's inputs                ->  cross_key_N, cross_value_N, start_tokens
    prefill   a chunk of tokens, position, cache  ->  the next cache
    decode    one token, position, cache          ->  logits, the next cache, end_tokens

Names and shapes say all that `token_loop` needs, so it works on a saved file of any format.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.signatures import Signature
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec

ENCODE, PREFILL, DECODE = "encode", "prefill", "decode"
IDS, DECODER_IDS, MASK, POSITION, LOGITS = (
    "input_ids",
    "decoder_input_ids",
    "attention_mask",
    "position",
    "logits",
)
# These outputs are constants, and are left out where a model has none.
START_TOKENS, START_CHOICES = "start_tokens", "start_choices"
END_TOKENS, PAD_TOKEN = "end_tokens", "pad_token"
SUPPRESSED, SUPPRESSED_FIRST = "suppressed_tokens", "suppressed_first_tokens"
OPEN = -1
"""A start token that the model picks among `start_choices`, such as the language that is spoken."""


@dataclass(frozen=True)
class Prompt:
    """One sequence to continue."""

    tokens: tuple[int, ...]
    """The decoder's. With none, it begins with the model's start tokens."""
    source: Feeds = field(default_factory=dict)
    """The encoder's inputs, in the shapes that `encode` takes."""
    max_new_tokens: int = 1
    forced: tuple[int, ...] = ()
    """Fed back in place of the model's own picks, and past any end token."""


@dataclass(frozen=True)
class Continuation:
    prompt: Prompt
    """With the tokens that the decoder really began with."""
    tokens: tuple[int, ...]
    """The model's pick at each step."""
    end: int | None
    """The first step at which that is an end token."""
    logits: Array | None = None
    """A row for each step, if they were kept."""
    pad_token: int = 0


@dataclass(frozen=True)
class Interface:
    """What the signatures say of the model."""

    decode: Signature
    prefill: Signature | None
    encode: Signature | None

    @property
    def ids(self) -> str:
        """The name of the decoder's tokens."""
        return DECODER_IDS if any(spec.name == DECODER_IDS for spec in self.decode.inputs) else IDS

    @property
    def cache(self) -> tuple[TensorSpec, ...]:
        outputs = {spec.name for spec in self.decode.outputs}
        return tuple(spec for spec in self.decode.inputs if f"{spec.name}_next" in outputs)

    @property
    def cache_length(self) -> int:
        return _shape(self.decode.inputs, _first_key(self.cache))[2]

    @property
    def chunk_length(self) -> int:
        return _shape(self.prefill.inputs, self.ids)[1] if self.prefill else 1

    @property
    def vocabulary(self) -> int:
        return _shape(self.decode.outputs, LOGITS)[-1]


def is_decoder(signature: Signature) -> bool:
    inputs, outputs = {spec.name for spec in signature.inputs}, {spec.name for spec in signature.outputs}
    key = _first_key(signature.inputs)
    has_tokens = bool(inputs & {IDS, DECODER_IDS}) and POSITION in inputs
    is_fixed = all(_has_fixed_rows(spec) for spec in signature.inputs)
    return has_tokens and is_fixed and {LOGITS, f"{key}_next"} <= outputs


def _has_fixed_rows(spec: TensorSpec) -> bool:
    return spec.shape is not None and all(isinstance(size, int) for size in spec.shape[1:])


def is_generating(file: ModelFile) -> bool:
    """Whether it has the signatures of `nk.load(..., cache_length=)`, and no others."""
    signatures = file.signatures
    if signatures.keys() - {ENCODE} != {PREFILL, DECODE} or not is_decoder(signatures[DECODE]):
        return False
    return (ENCODE in signatures) == (interface_of(signatures).ids == DECODER_IDS)


def interface_of(signatures: Mapping[str, Signature]) -> Interface:
    return Interface(signatures[DECODE], signatures.get(PREFILL), signatures.get(ENCODE))


def _first_key(specs: Sequence[TensorSpec]) -> str:
    return next((spec.name for spec in specs if spec.name.startswith("key_")), "")


def fixed_shape(spec: TensorSpec) -> tuple[int, ...]:
    """A target for training frees the batch, which stays 1 here."""
    return tuple(size if isinstance(size, int) else 1 for size in spec.shape or ())


def _shape(specs: Sequence[TensorSpec], name: str) -> tuple[int, ...]:
    return next(fixed_shape(spec) for spec in specs if spec.name == name)
