"""A transformers tokenizer. Imported in a worker only."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from nbconvert_kit.core.errors import ModelError, UnavailableError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

HUB = "hf://"


def encode(source: str, trust: bool, texts: Sequence[str]) -> list[list[int]]:
    tokenizer = _tokenizer(source, trust)
    return [tokenizer.encode(text) for text in texts]


def decode(source: str, trust: bool, rows: Sequence[list[int]]) -> list[str]:
    tokenizer = _tokenizer(source, trust)
    return [tokenizer.decode(row, skip_special_tokens=True) for row in rows]


@cache
def _tokenizer(source: str, trust: bool) -> PreTrainedTokenizerBase:
    """From a folder, or from hf://org/name[@revision]."""
    if not trust:
        # Only a repository's own code can need PyTorch, on which transformers would spend seconds.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        import transformers
    except ImportError:
        raise UnavailableError('A tokenizer needs: pip install "nbconvert-kit[transformers]"') from None
    name, revision = source, ""
    if source.startswith(HUB):
        name, _, revision = source.removeprefix(HUB).rstrip("/").partition("@")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision or None, local_files_only=name == source, trust_remote_code=trust
        )
    except Exception as error:  # it raises those of several libraries
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"Can't load a tokenizer from {source}: {cause} Check --tokenizer.") from None
    # Without a vocabulary's files, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ModelError(f"{source} holds no vocabulary. Pass --tokenizer FOLDER, or hf://org/name.")
    return tokenizer
