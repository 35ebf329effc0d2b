"""Turns the texts of the `generate` command into token ids, and the new ids into text."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.generation import IDS, MASK
from nbconvert_kit.workers.process import Worker

if TYPE_CHECKING:
    from nbconvert_kit.cli import tokenizer_worker
else:
    tokenizer_worker = Worker("The tokenizer", "cli.tokenizer_worker").module("cli.tokenizer_worker")


class Tokenizer:
    def __init__(self, source: str, *, trust: bool) -> None:
        """`source` is a folder or an hf:// address. A mistyped path never goes to the network."""
        if not source.startswith("hf://"):
            if not os.path.isdir(os.path.expanduser(source)):
                raise ModelError(
                    f"{source} is no tokenizer's folder. Pass --tokenizer FOLDER, or hf://org/name."
                )
            source = os.path.abspath(os.path.expanduser(source))
        self._source, self._trust = source, trust

    def feeds(self, texts: Sequence[str]) -> dict[str, list[list[int]]]:
        """One row for each text. It is padded here, since many tokenizers have no token for that."""
        rows = tokenizer_worker.encode(self._source, self._trust, texts)
        longest = max(map(len, rows))
        ids, mask = [], []
        for row in rows:
            padding = [0] * (longest - len(row))
            ids.append(row + padding)
            mask.append([1] * len(row) + padding)
        return {IDS: ids, MASK: mask}

    def texts(self, rows: Sequence[list[int]]) -> list[str]:
        return tokenizer_worker.decode(self._source, self._trust, rows)
