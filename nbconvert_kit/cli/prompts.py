"""Turns the texts of the `generate` command into token ids, and the new ids into text."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.generation import IDS, MASK

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(source: str, *, trust: bool) -> PreTrainedTokenizerBase:
    """From a folder, or from hf://org/name[@revision]. A mistyped path never goes to the network."""
    is_on_hub = source.startswith("hf://")
    name, revision = os.path.expanduser(source), ""
    if is_on_hub:
        name, _, revision = source.removeprefix("hf://").rstrip("/").partition("@")
    elif not os.path.isdir(name):
        raise ModelError(f"{source} is no tokenizer's folder. Pass --tokenizer FOLDER, or hf://org/name.")
    try:
        import transformers
    except ImportError:
        raise UnavailableError('A tokenizer needs: pip install "nbconvert-kit[transformers]"') from None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision or None, local_files_only=not is_on_hub, trust_remote_code=trust
        )
    except Exception as error:  # it raises those of several libraries
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"Can't load a tokenizer from {source}: {cause} Check --tokenizer.") from None
    # Without a vocabulary's files, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ModelError(f"{source} holds no vocabulary. Pass --tokenizer FOLDER, or hf://org/name.")
    return tokenizer


def feeds_for(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> dict[str, list[list[int]]]:
    """One row for each text. It is padded here, since many tokenizers have no token for that."""
    rows = [tokenizer.encode(text) for text in texts]
    longest = max(map(len, rows))
    ids, mask = [], []
    for row in rows:
        padding = [0] * (longest - len(row))
        ids.append(row + padding)
        mask.append([1] * len(row) + padding)
    return {IDS: ids, MASK: mask}
