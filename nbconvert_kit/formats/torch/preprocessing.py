"""Turns texts, images and audio into a model's inputs, with its own transformers processors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.generation import DECODER_IDS, MASK
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.core.text import listed

Modality = Literal["text", "images", "audio"]
Processor = Any
"""A tokenizer, an image processor or a feature extractor."""
Specs = Sequence[TensorSpec]


def process(modality: Modality, processor: Processor, *data: object, **options: object) -> dict[str, Array]:
    defaults: dict[str, object] = {"return_tensors": "np"}
    if modality == "text":
        defaults["padding"] = processor.pad_token is not None
    elif modality == "audio":
        defaults["sampling_rate"] = processor.sampling_rate
    try:
        return {name: np.asarray(value) for name, value in processor(*data, **defaults | options).items()}
    except (ValueError, TypeError, OSError) as error:
        raise ModelError(f"{type(processor).__name__} can't prepare this {modality}: {error}") from error


@dataclass(frozen=True)
class Preprocessor:
    processors: Mapping[Modality, Processor]
    """That of the main input first."""
    inputs: Specs
    decoder_start_token: int

    def __call__(self, *data: object, **named: object) -> Feeds:
        """`data` and options go to the main processor, and `text=`, `images=` or `audio=` to their own."""
        main = next(iter(self.processors))
        given: dict[Modality, tuple[object, ...]] = {
            modality: (named.pop(modality),) for modality in self.processors if modality in named
        }
        if data:
            given[main] = data
        if missing := [f"{modality}=" for modality in self.processors if modality not in given]:
            raise ModelError(f"This model's preprocessing also needs {listed(missing)}.")
        arrays: dict[str, Array] = {}
        for modality, processor in self.processors.items():
            options = {**self._fixed_length(modality), **(named if modality == main else {})}
            arrays = process(modality, processor, *given[modality], **options) | arrays
        rows = len(next(iter(arrays.values())))
        arrays[DECODER_IDS] = np.full((rows, 1), self.decoder_start_token)
        return {
            spec.name: arrays[spec.name].astype(spec.dtype) for spec in self.inputs if spec.name in arrays
        }

    def _fixed_length(self, modality: Modality) -> dict[str, object]:
        """Texts are padded to the model's length if it has a fixed one, and a mask to hide the padding."""
        shapes = {spec.name: spec.shape or (None,) for spec in self.inputs}
        length = shapes.get(MASK, (None,))[-1]
        if modality == "text" and isinstance(length, int) and self.processors["text"].pad_token is not None:
            return {"padding": "max_length", "max_length": length}
        return {}
