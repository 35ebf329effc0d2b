"""`nk.generate`."""

from numbers import Integral

import numpy as np

from nbconvert_kit.api.model import Model, check_model
from nbconvert_kit.core import generation
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.generation import DECODE, DECODER_IDS, ENCODE, PREFILL
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.specs import Array
from nbconvert_kit.samples.prompts import prompts_of
from nbconvert_kit.verify.generation import continuations

_HOW_TO_COMBINE = (
    "If its signatures were saved to several files, put them together: "
    "nk.combine(decode=nk.load(...), prefill=nk.load(...)), with encode= if there is one."
)


@public_call()
def generate(model: Model, feeds: object, *, max_new_tokens: int = 20) -> Array:
    """The token ids that follow each row of the prompt, picked greedily, as int64 [batch, new tokens].

    `model` comes from `nk.load(..., cache_length=)`, and may have been converted, saved and loaded since.
    `feeds` are `{input name: array}`, as its tokenizer or `model.preprocess` gives them. A row stops after
    an end token, and is filled up with the padding token if another goes on.
    """
    check_model(model, "generate")
    if not isinstance(max_new_tokens, Integral) or isinstance(max_new_tokens, bool) or max_new_tokens < 1:
        raise ModelError(f"`max_new_tokens` must be a whole number of at least 1, not {max_new_tokens!r}.")
    file = _with_named_signatures(model.file)
    interface = generation.interface_of(file.signatures)
    if interface.ids == DECODER_IDS and not interface.encode:
        raise ModelError(f"This model has a decoder, and lacks the signature 'encode'. {_HOW_TO_COMBINE}")
    rows = continuations(file, prompts_of(interface, feeds, int(max_new_tokens)), keeps_logits=False)
    tokens = np.full((len(rows), max(len(row.tokens) for row in rows)), rows[0].pad_token, np.int64)
    for index, row in enumerate(rows):
        tokens[index, : len(row.tokens)] = row.tokens
    return tokens


def _with_named_signatures(file: ModelFile) -> ModelFile:
    """`decode` is known by its inputs and outputs, since a file that holds it alone doesn't name it."""
    decoders = [name for name, signature in file.signatures.items() if generation.is_decoder(signature)]
    if not decoders:
        raise ModelError(
            "This model has no `decode` signature to generate with. Load a transformers model with "
            f"nk.load(source, cache_length=256). {_HOW_TO_COMBINE}"
        )
    parts = {name: file.with_signature(name) for name in (ENCODE, PREFILL) if name in file.signatures}
    parts[DECODE] = file.with_signature(decoders[0])
    if any(part.quantization for part in parts.values()):
        raise ModelError("Generating needs a cache and logits in floats. Convert the model without `io=`.")
    return file if decoders[0] == DECODE else CombinedFile(parts)
