"""What a Model's history says about how to compare it with another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from nbconvert_kit.api.model import Model
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.specs import Array, Feeds, inverse
from nbconvert_kit.core.state import fed_back
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.verify.runner import Runner


@dataclass(frozen=True)
class Descent:
    """How one model was made from another."""

    origins: Mapping[str, Origin] = field(default_factory=dict)
    bound: Feeds = field(default_factory=dict)
    """The inputs that became constants on the way."""

    @property
    def reversed_origins(self) -> dict[str, Origin]:
        """For each tensor of the earlier model, the one that holds it in the later."""
        return {
            origin.tensor: Origin(name, origin.permutation and inverse(origin.permutation))
            for name, origin in self.origins.items()
        }


def descent(ancestor: Model, model: Model) -> Descent | None:
    found = Descent()
    for later, earlier in _steps_back(model):
        fix = later.change.fix
        bound = fix.bound_inputs(earlier.file) if fix else {}
        found = Descent(followed(found.origins, later.change.origins), {**found.bound, **bound})
        if earlier.file is ancestor.file:
            return found
    exported_from = model.history[0].model.change.source
    return found if exported_from is not None and exported_from.outline is ancestor.file.outline else None


def followed(later: Mapping[str, Origin], earlier: Mapping[str, Origin]) -> Mapping[str, Origin]:
    """The provenance of two steps in one. A tensor that a step doesn't list has kept its name."""
    traced = dict(earlier)
    for name, origin in later.items():
        traced[name] = origin.after(earlier[origin.tensor]) if origin.tensor in earlier else origin
    return traced


def runner_of(model: Model, bound: Feeds | None = None) -> Runner:
    """The model with its training flags at their inference values."""
    return Runner(model.file, model.file, {**model.file.optional_inputs, **(bound or {})})


def runners_of(reference: Model, candidate: Model) -> tuple[Runner, Runner, Mapping[str, Origin]]:
    """Both models with the inputs bound that only one of them has, and the provenance between them."""
    forward = descent(reference, candidate) or Descent()
    backward = descent(candidate, reference) or Descent()
    return (
        runner_of(reference, {**_state_hidden_in(candidate, reference), **forward.bound}),
        runner_of(candidate, {**_state_hidden_in(reference, candidate), **backward.bound}),
        forward.origins or backward.reversed_origins,
    )


def _state_hidden_in(model: Model, exposed: Model) -> Feeds:
    return initial_state(exposed) if model.file.state and not exposed.file.state else {}


def initial_state(model: Model) -> dict[str, Array]:
    """The values that the state had before it was exposed, or else zeros. A free size counts as 1."""
    known = {**next(iter(examples_of(model)), {}), **stated_state(model)}
    state_inputs = fed_back(model.file)
    state = {}
    for spec in model.inputs:
        if spec.name not in state_inputs:
            continue
        shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
        value = np.array(known.get(spec.name, np.zeros(shape)))
        if value.ndim == len(shape):  # a size that was free, and so 1, may have been pinned since
            value = np.tile(
                value, [size if own == 1 else 1 for own, size in zip(value.shape, shape, strict=True)]
            )
        quantization = model.file.quantization.get(spec.name)
        if quantization and spec.dtype and value.dtype.kind == "f":
            value = quantization.quantize(value, spec.dtype)
        state[spec.name] = np.asarray(value, spec.dtype)
    return state


def stated_state(model: Model) -> Feeds:
    """The first values that a file or module in its history states. Unlike an example, they may be saved."""
    for step in reversed(model.history):
        file = step.model.change.source or step.model.file
        if file.state or file.initial_state:
            return _moved(file.initial_state, step.model, model)
    return {}


def equivalents(model: Model) -> list[tuple[Model, Runner]]:
    """The model and those that it came from by repairs that keep results, oldest first."""
    found = [(model, Runner(model.file, model.file))]
    bound: Feeds = {}
    for later, earlier in _steps_back(model):
        fix = later.change.fix
        if fix is None or not fix.keeps_results or later.change.origins:
            break
        bound = {**bound, **fix.bound_inputs(earlier.file)}
        found.append((earlier, Runner(earlier.file, model.file, bound)))
    return found[::-1]


def examples_of(model: Model) -> tuple[Feeds, ...]:
    """The samples that it was loaded with."""
    return tuple(as_feeds_of(model, sample) for sample in model.history[0].model.change.samples)


def as_feeds_of(model: Model, feeds: Feeds) -> Feeds:
    """Feeds for the model as it was loaded, in the names and the layout that it has now."""
    return _moved(feeds, model.history[0].model, model)


def _moved(feeds: Feeds, ancestor: Model, model: Model) -> Feeds:
    return as_inputs_of(model.file, feeds, (descent(ancestor, model) or Descent()).origins)


def as_inputs_of(file: ModelFile, feeds: Feeds, origins: Mapping[str, Origin]) -> Feeds:
    """Feeds for what the file was made from, under its own names and in its own layout."""
    moved = {}
    for spec in file.inputs:
        origin = origins.get(spec.name, Origin(spec.name))
        if origin.tensor in feeds:
            value = feeds[origin.tensor]
            moved[spec.name] = value.transpose(origin.permutation) if origin.permutation else value
    return moved


def _steps_back(model: Model) -> Iterator[tuple[Model, Model]]:
    while model.change.before is not None:
        yield model, model.change.before
        model = model.change.before
