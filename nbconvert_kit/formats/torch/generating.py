"""A transformers model that generates, as the signatures that `core/generation.py` describes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from nbconvert_kit.core import generation
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.generation import DECODER_IDS, IDS, LOGITS, MASK, POSITION
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.formats.torch.arguments import signature_of
from nbconvert_kit.formats.torch.call import Call, Slot
from nbconvert_kit.formats.torch.calling import Tensors
from nbconvert_kit.formats.torch.fixed_cache import FixedLayer, WholeLayer, places_of

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    """What a model's own cache held after one call."""

    layers: int
    own: Shapes
    """`key_N` and `value_N`, for each layer that stores any."""
    cross: Shapes
    """`cross_key_N` and `cross_value_N`."""
    encoded: tuple[int, ...]
    """The shape of the encoder's result."""


def cache_name(model: PreTrainedModel) -> str:
    """Of the argument and of the result, which transformers renamed in its fifth version."""
    parameters = signature_of(model).parameters
    for name in ("cache", "past_key_values"):
        if name in parameters:
            return name
    raise _other_state(model, "takes no cache")


def layout_of(model: PreTrainedModel, inputs: Tensors) -> Layout:
    name = cache_name(model)
    result = model(**inputs, use_cache=True, return_dict=True)
    cache = result.get(name)
    if not isinstance(cache, EncoderDecoderCache):
        return Layout(len(getattr(cache, "layers", ())), _shapes(model, cache, ""), {}, ())
    own, cross = cache.self_attention_cache, cache.cross_attention_cache
    encoded = tuple(result.encoder_last_hidden_state.shape)
    return Layout(len(own.layers), _shapes(model, own, ""), _shapes(model, cross, "cross_"), encoded)


def _shapes(model: PreTrainedModel, cache: object, prefix: str) -> Shapes:
    shapes = {}
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if not any(isinstance(value, Tensor | list | dict) for value in vars(layer).values()):
            continue
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise _other_state(model, f"keeps the state of layer {index} in a {type(layer).__name__}")
        if layer.keys is not None and layer.keys.dim() == 4:
            shapes[f"{prefix}key_{index}"] = tuple(layer.keys.shape)
            shapes[f"{prefix}value_{index}"] = tuple(layer.values.shape)
    if not shapes:
        raise _other_state(model, "returns no cache of keys and values")
    return shapes


def _other_state(model: PreTrainedModel, reason: str) -> ModelError:
    return ModelError(
        f"{type(model).__name__} {reason}, and `cache_length` is for attention's keys and values. "
        "Without that option, it loads as one call over the whole sequence."
    )


@dataclass(frozen=True)
class Signatures:
    """Says how the model is called for each of them."""

    model: PreTrainedModel
    layout: Layout
    source: Feeds
    """An example of the encoder's inputs, if there is an encoder."""
    constants: Mapping[str, Mapping[str, Array]]
    """Further outputs, by signature."""
    cache_length: int
    chunk_length: int

    def calls(self) -> dict[str, Call]:
        """Each example is at the end of the cache, where a table of positions would run out."""
        states = [f"{name}_next" for name in self.layout.own]
        decode = self._decoder_example(1)
        prefill = self._decoder_example(self.chunk_length)
        calls = {
            generation.DECODE: self._call(generation.DECODE, self._decode, decode, [LOGITS, *states]),
            generation.PREFILL: self._call(generation.PREFILL, self._decode, prefill, states),
        }
        if self.source:
            cross = list(self.layout.cross)
            calls[generation.ENCODE] = self._call(generation.ENCODE, self._encode, self.source, cross)
        return calls

    @property
    def _ids(self) -> str:
        return DECODER_IDS if self.source else IDS

    @cached_property
    def _parameters(self) -> set[str]:
        return set(signature_of(self.model).parameters)

    def _call(self, name: str, run: Callable[[Tensors], Tensors], example: Feeds, outputs: list[str]) -> Call:
        constants = self.constants.get(name, {})

        def entry(module: torch.nn.Module, /, **inputs: Tensor) -> Tensors:
            return run(inputs) | {key: torch.from_numpy(value) for key, value in constants.items()}

        return Call(
            args=(),
            kwargs={key: Slot(key) for key in example},
            inputs=tuple(TensorSpec(key, value.dtype, value.shape) for key, value in example.items()),
            example=example,
            outputs={key: key for key in (*outputs, *constants)},
            entry=entry,
        )

    def _decoder_example(self, count: int) -> Feeds:
        example = {
            self._ids: np.zeros((1, count), np.int32),
            POSITION: np.array([self.cache_length - count], np.int32),
        }
        if MASK in self.source:
            example[MASK] = self.source[MASK]
        for name, (batch, heads, _, width) in self.layout.own.items():
            example[name] = np.zeros((batch, heads, self.cache_length, width), np.float32)
        return example | {name: np.zeros(shape, np.float32) for name, shape in self.layout.cross.items()}

    def _encode(self, inputs: Tensors) -> Tensors:
        """The decoder runs as well, since its layers make the keys and values. The rest of it is dropped."""
        own, cross = (Cache(layers=[WholeLayer() for _ in range(self.layout.layers)]) for _ in range(2))
        start = torch.zeros((1, 1), dtype=torch.long, device=self.model.device)
        cache = {cache_name(self.model): EncoderDecoderCache(own, cross)}
        self.model(**inputs, **cache, decoder_input_ids=start, use_cache=True)
        return _contents(cross, "cross_{}")

    def _decode(self, inputs: Tensors) -> Tensors:
        ids = inputs[self._ids].long()
        places = places_of(inputs[POSITION], ids.shape[1], self.cache_length)
        layers = [
            FixedLayer(inputs.get(f"key_{index}"), inputs.get(f"value_{index}"), self.cache_length, places)
            for index in range(self.layout.layers)
        ]
        own = Cache(layers=layers)
        arguments = {self._ids: ids, cache_name(self.model): own, **self._positions(places)}
        if self.source:
            arguments |= self._encoded(own, inputs)
        result = self.model(**arguments, use_cache=True, return_dict=True)
        return {LOGITS: result.logits, **_contents(own, "{}_next")}

    def _positions(self, places: Tensor) -> dict[str, object]:
        """Given these, a model doesn't build them from a length that is only known as it runs."""
        prefix = "decoder_" if self.source else ""
        offered = {
            f"{prefix}position_ids": places[None],
            # The causal mask hides what is not yet written.
            f"{prefix}{MASK}": torch.ones((1, self.cache_length), dtype=torch.long, device=places.device),
            "cache_position": places,
            "logits_to_keep": 1,
        }
        return {name: value for name, value in offered.items() if name in self._parameters}

    def _encoded(self, own: Cache, inputs: Tensors) -> dict[str, object]:
        """With their keys and values at hand, the layers read only the shape of the encoder's result."""
        layers = [WholeLayer() for _ in range(self.layout.layers)]
        for index, layer in enumerate(layers):
            if f"cross_key_{index}" in inputs:
                layer.update(inputs[f"cross_key_{index}"], inputs[f"cross_value_{index}"])
        encoded = BaseModelOutput(torch.zeros(self.layout.encoded, device=self.model.device))
        arguments = {cache_name(self.model): EncoderDecoderCache(own, Cache(layers=layers))}
        return arguments | {"encoder_outputs": encoded} | ({MASK: inputs[MASK]} if MASK in inputs else {})


def _contents(cache: Cache, pattern: str) -> Tensors:
    tensors = {}
    for index, layer in enumerate(cache.layers):
        if layer.keys is not None:
            tensors[pattern.format(f"key_{index}")] = layer.keys
            tensors[pattern.format(f"value_{index}")] = layer.values
    return tensors
