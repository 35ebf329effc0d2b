"""An example for a transformers model, and the sizes in it that the model leaves free."""

import math

import numpy as np
import torch
from transformers import PreTrainedModel

from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.generation import DECODER_IDS
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.torch import calling, preprocessing
from nbconvert_kit.formats.torch.arguments import calls_for, signature_of
from nbconvert_kit.formats.torch.call import Call, Sizes
from nbconvert_kit.formats.torch.preprocessing import Modality, Processor
from nbconvert_kit.formats.torch.source import Example

EXAMPLE_TEXT = "The train to the coast leaves at seven, and it is seldom late."
EXAMPLE_TOKENS, EXAMPLE_DECODER_TOKENS = 12, 5
EXAMPLE_SAMPLES = 16000
EXAMPLE_SIDE = 224
SIZE_STEP = 32
"""The stride of most image models."""
LARGEST_FREE_SIDE = 512
"""Where an image's size is free, a larger example would only make every check slow."""
_MAIN_INPUTS: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_values": "audio",
    "input_features": "audio",
}


def modalities_of(model: PreTrainedModel) -> list[Modality]:
    """What the model takes, its main input first."""
    parameters = signature_of(model).parameters
    names = [name for name in (model.main_input_name, *_MAIN_INPUTS) if name in parameters]
    return list(dict.fromkeys(_MAIN_INPUTS[name] for name in names if name in _MAIN_INPUTS))


def start_token_of(model: PreTrainedModel) -> int:
    configs = (getattr(model, "generation_config", None), model.config)
    keys = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
    tokens = (getattr(config, key, None) for key in keys for config in configs)
    return next((token for token in tokens if isinstance(token, int)), 0)


def example_for(model: PreTrainedModel, processors: dict[Modality, Processor]) -> Example:
    parameters = signature_of(model).parameters
    modalities = modalities_of(model)
    if not modalities:
        raise ModelError(
            f"{type(model).__name__} takes {model.main_input_name}, which is no text, image or audio. "
            "Give an example: nk.load(model, inputs={name: tensor}, free={name: axes})."
        )
    inputs: dict[str, object] = {}
    free: dict[str, dict[int, str]] = {}
    for modality in modalities:
        processor = processors.get(modality)
        arrays = _made_up(model, modality) if processor is None else _processed(modality, processor)
        arrays = {name: array for name, array in arrays.items() if name in parameters and name not in inputs}
        prefix = "" if modality == modalities[0] else f"{modality}_"
        for name, array in arrays.items():
            axes = {0: "batch", **_sized_axes(modality, array, processor)}
            inputs[name], free[name] = array, {axis: prefix + label for axis, label in axes.items()}
    if DECODER_IDS in parameters and model.config.is_encoder_decoder:
        ids = np.arange(EXAMPLE_DECODER_TOKENS, dtype=np.int64)[None]
        ids[:, 0] = start_token_of(model)
        inputs[DECODER_IDS], free[DECODER_IDS] = ids, {0: "batch", 1: "decoder_length"}
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if "use_cache" in parameters or (takes_any and getattr(model.config, "use_cache", False)):
        inputs["use_cache"] = False
    return _as_free_as_it_runs(model, inputs, free)


def _processed(modality: Modality, processor: Processor) -> dict[str, Array]:
    random = np.random.default_rng(0)
    if modality == "text":
        return preprocessing.process(modality, processor, EXAMPLE_TEXT)
    if modality == "audio":
        return preprocessing.process(
            modality, processor, random.normal(0, 0.1, EXAMPLE_SAMPLES).astype(np.float32)
        )
    patches = random.integers(0, 256, (15, 20, 3), np.uint8)
    return preprocessing.process(modality, processor, patches.repeat(16, 0).repeat(16, 1))


def _made_up(model: PreTrainedModel, modality: Modality) -> dict[str, Array]:
    """For a model without its processor, from the sizes that its config states."""
    random, config = np.random.default_rng(0), model.config
    if modality == "text":
        ids = random.integers(0, config.get_text_config().vocab_size, (1, EXAMPLE_TOKENS))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if modality == "images":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        sides = np.broadcast_to(getattr(vision, "image_size", EXAMPLE_SIDE), 2)
        return {"pixel_values": random.normal(size=(1, getattr(vision, "num_channels", 3), *sides))}
    if model.main_input_name == "input_values":
        return {"input_values": random.normal(size=(1, EXAMPLE_SAMPLES))}
    bins, positions = (getattr(config, name, None) for name in ("num_mel_bins", "max_source_positions"))
    if bins and positions:
        convolutions = [part for part in model.modules() if isinstance(part, torch.nn.Conv1d)]
        frames = positions * math.prod(convolution.stride[0] for convolution in convolutions)
        return {"input_features": random.normal(size=(1, bins, frames))}
    raise ModelError(
        f"{type(model).__name__} came without its feature extractor, so the shape of its input is unknown. "
        "Give an example: nk.load(model, inputs=extractor(audio, return_tensors='pt'))."
    )


def _sized_axes(modality: Modality, array: Array, processor: Processor | None) -> dict[int, str]:
    """The axes after the batch whose size comes from the data."""
    if modality == "images":
        return {array.ndim - 2: "height", array.ndim - 1: "width"} if array.ndim > 2 else {}
    has_features_first = array.ndim == 3 and array.shape[1] == getattr(processor, "feature_size", None)
    return {2 if has_features_first else 1: "length"} if array.ndim > 1 else {}


def _as_free_as_it_runs(
    model: PreTrainedModel, inputs: dict[str, object], free: dict[str, dict[int, str]]
) -> Example:
    """A ViT takes one size of image and Whisper one length of audio, which only running them tells."""
    [call] = calls_for(model, inputs, free)
    sizes = call.sizes
    groups = [[axis] for axis in sizes if axis.endswith("length")]
    groups.append([axis for axis in sizes if axis.endswith(("height", "width"))])
    for axes in filter(None, groups):
        is_large_image = len(axes) == 2 and max(sizes[axis] for axis in axes) > LARGEST_FREE_SIDE
        if is_large_image:
            trial = dict(zip(axes, (EXAMPLE_SIDE, EXAMPLE_SIDE + SIZE_STEP), strict=True))
        else:
            trial = {axis: sizes[axis] + min(SIZE_STEP, sizes[axis]) for axis in axes}
        if not _runs(model, call, {**sizes, **trial}):
            free = {name: _without(own, axes) for name, own in free.items()}
        elif is_large_image:
            sizes.update(trial)
    return Example({**inputs, **call.resized(sizes)}, free, is_guessed=True)


def _runs(model: PreTrainedModel, call: Call, sizes: Sizes) -> bool:
    with attempt():
        calling.run(model, call, call.resized(sizes))
        return True
    return False


def _without(free: dict[int, str], axes: list[str]) -> dict[int, str]:
    return {position: axis for position, axis in free.items() if axis not in axes}
