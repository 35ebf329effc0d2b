"""What the last step did to a model's graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.display.marks import Mark
from nbconvert_kit.display.scene import constants

if TYPE_CHECKING:
    from nbconvert_kit.api.model import Model

Side = Literal["before", "after"]
Pair = tuple[Node, Node]
"""A node before the step, and the same one after it."""


@dataclass(frozen=True)
class Changes:
    """The model on one side of a step. `unpaired` names the nodes that only this side has."""

    model: Model
    unpaired: frozenset[str]
    marks: tuple[Mark, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for mark in self.marks for name in mark.names)


def last_step(model: Model, side: Side) -> Changes:
    before = model.change.before
    if before is None:
        raise ModelError(
            "This model was just loaded, so there is no step to show. Patch or convert it first."
        )
    position = 0 if side == "before" else 1
    shown, other = (before, model) if side == "before" else (model, before)
    pairs = _counterparts(before, model)
    kept = {pair[position].name for pair in pairs}
    unpaired = [node.name for node in shown.file.outline.nodes if node.name not in kept]

    changed: list[str] = []
    if before.format == model.format:  # or every operator is another one, and a mark would say nothing
        changed_pairs = _changed_nodes(before.file, model.file, pairs)
        changed = [pair[position].name for pair in changed_pairs]
        if not changed:
            changed = _changed_ends(shown.file, other.file)
    if not changed and not unpaired:
        changed = _with_other_readers(shown.file.outline, other.file.outline)

    label, fill = ("removed", "#c4391d") if side == "before" else ("added", "#0072b2")
    marks = Mark(label, fill, "#fff", tuple(unpaired)), Mark("changed", "#f2c14e", "#000", tuple(changed))
    return Changes(shown, frozenset(unpaired), marks)


def _counterparts(before: Model, after: Model) -> list[Pair]:
    """A patch keeps the names of nodes; a conversion records where each tensor came from."""
    old, new = before.file.outline, after.file.outline
    if after.change.fix is not None:
        named = {node.name: node for node in old.nodes}
        return [(named[node.name], node) for node in new.nodes if node.name in named]
    origins = after.change.origins
    pairs = []
    for tensor, node in new.producers.items():
        source = origins[tensor].tensor if tensor in origins else tensor
        if source in old.producers:
            pairs.append((old.producers[source], node))
    return pairs


def _changed_nodes(before: ModelFile, after: ModelFile, pairs: list[Pair]) -> list[Pair]:
    """A node that now reads a weight directly, and no longer through an Identity, is unchanged."""
    old_weights, new_weights = constants(before.outline), constants(after.outline)
    changed = []
    for old, new in pairs:
        if _definition(old, old_weights) != _definition(new, new_weights):
            changed.append((old, new))
    if changed or len(before.outline.nodes) != len(after.outline.nodes):
        return changed
    # The graph is the same, so only now is it worth reading the weights.
    common = before.outline.weights & after.outline.weights
    edited = {name for name in common if not np.array_equal(before.weight(name), after.weight(name))}
    return [(old, new) for old, new in pairs if edited.intersection(_inputs(new, new_weights))]


def _definition(node: Node, weights: dict[str, str]) -> tuple[object, ...]:
    return node.op, _inputs(node, weights), node.outputs, repr(sorted(node.attributes.items()))


def _inputs(node: Node, weights: dict[str, str]) -> list[str]:
    return [weights.get(name, name) for name in node.inputs]


def _changed_ends(shown: ModelFile, other: ModelFile) -> list[str]:
    """The inputs and outputs that only one side has, or that have another type or place."""
    names = []
    for specs, others in ((shown.inputs, other.inputs), (shown.outputs, other.outputs)):
        names += [spec.name for spec in set(specs) ^ set(others)]
        if set(specs) == set(others):
            names += [spec.name for spec, there in zip(specs, others, strict=False) if spec != there]
    return names


def _with_other_readers(shown: Outline, other: Outline) -> list[str]:
    """The tensors at which something was cut off or joined on."""
    tensors = (shown.consumers.keys() | shown.producers.keys()) - constants(shown).keys()
    return [
        name for name in tensors if len(shown.consumers.get(name, ())) != len(other.consumers.get(name, ()))
    ]
