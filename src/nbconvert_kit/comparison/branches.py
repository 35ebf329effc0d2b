"""Finds the branches that a check never entered."""

from collections.abc import Iterator, Sequence

from nbconvert_kit.comparison.runner import attempt
from nbconvert_kit.comparison.traits import kind, readers
from nbconvert_kit.core.artifact import Artifact
from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.core.text import listed


def choices(model: Artifact) -> list[Node]:
    """The main graph's If nodes whose condition depends on input values, not on sizes alone."""
    outline = model.outline
    if not any(kind(node) == "if" for node in outline.nodes):
        return []
    found = {
        node.outputs: node
        for spec in model.inputs
        for node, read in readers(outline, spec.name, lambda node: kind(node) not in ("shape", "size"))
        if kind(node) == "if" and node.inside is None and read == node.inputs[0]
    }
    return list(found.values())


def untaken(model: Artifact, samples: Sequence[Feeds]) -> Iterator[str]:
    """A note, if some If took the same side on every sample."""
    if not (nodes := choices(model)):
        return
    with attempt():
        results = model.run(samples, list({node.inputs[0]: None for node in nodes}))
        sides = [(node, {bool(result[node.inputs[0]].all()) for result in results}) for node in nodes]
        missed = [
            f"the {'else' if True in taken else 'then'} branch of {node.name or node.outputs[0]!r}"
            for node, taken in sides
            if len(taken) == 1
        ]
        if missed:
            yield f"The samples never took {listed(missed, 3)}. Pass `samples=` that do, to check it too."
