"""What the Edit panel shows of the node, input, output or weight that was picked."""

from dataclasses import dataclass

import nbconvert_kit as nk
from nbconvert_kit.api.model import Model
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.display.scene import constants, drawn_outline
from nbconvert_kit.inspect.offers import Offer
from nbconvert_kit.widgets.session import Session

WEIGHTS_SHOWN = 12


@dataclass(frozen=True)
class Picked:
    outline: Outline
    node: Node | None
    end: TensorSpec | None
    """The model's input or output of that name."""
    computed: list[str]
    """The node's inputs that are no weights."""
    weights: dict[str, Array]
    offers: list[Offer]
    """With nothing picked, those for the whole model."""


def details(session: Session) -> Picked:
    model, name = session.drawn, session.focus.picked
    outline = drawn_outline(model.file)
    node = next((node for node in outline.nodes if node.name == name), None)
    end = next((spec for spec in model.inputs + model.outputs if spec.name == name), None)
    weight_behind = constants(outline)
    tensors = [name] if name else []
    computed = []
    if node:
        tensors = [*node.inputs, *node.outputs]
        computed = [tensor for tensor in node.inputs if tensor and tensor not in weight_behind]
    stored = [weight_behind.get(tensor, tensor) for tensor in tensors]
    weights = _weights(model, [weight for weight in stored if weight in outline.weights])
    offers = nk.fixes.offers(model, name) if model is session.model else []
    return Picked(outline, node, end, computed, weights, offers)


def _weights(model: Model, names: list[str]) -> dict[str, Array]:
    try:
        return {name: model.file.weight(name) for name in names[:WEIGHTS_SHOWN]}
    except nk.ModelError:  # a graph without its checkpoint
        return {}
