"""Caches for transformers' own interface, over tensors that are a graph's inputs and outputs."""

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, StaticLayer


class FixedLayer(StaticLayer):
    """Keys and values of [batch, heads, length, width], into which new ones are written at `position`.

    A layer with a sliding window keeps all of them too, and the model's own mask hides the old ones.
    """

    def __init__(self, keys: Tensor | None, values: Tensor | None, length: int, places: Tensor) -> None:
        """`places` are the positions of the new tokens. A layer that reads another's cache has no tensors."""
        super().__init__(max_cache_len=length)
        self.keys, self.values, self.is_initialized = keys, values, True
        self._places = places

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None, "it stored none when the module first ran"
        places = self._places.view(1, 1, -1, 1)
        self.keys = self.keys.scatter(2, places.expand(keys.shape), keys)
        self.values = self.values.scatter(2, places.expand(values.shape), values)
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        """The tokens before this call's."""
        return self._places[0]


class WholeLayer(DynamicLayer):
    """Keys and values that are written once, as those for attending to an encoder are."""

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        self.keys, self.values, self.is_initialized = keys, values, True
        return keys, values


def places_of(position: Tensor, count: int, length: int) -> Tensor:
    """`count` positions from this one, moved into the cache if they reach out of it."""
    return position.long().clamp(0, length - count) + torch.arange(count, device=position.device)
