"""Names for layers, inputs and outputs that TensorFlow and every Keras back end accept."""

import re
from collections.abc import Sequence

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.lowering.graph import Node
from nbconvert_kit.lowering.learned_weights import WITH_WEIGHTS

_NUMBERED = re.compile(r"(node_\w+|[A-Z][A-Za-z]+_+\d+|\d*)")
"""What exporters call a node when they don't keep its layer's name."""
_OPERATOR_ENDING = re.compile(r"(?<=.)(/Tensordot|/einsum)?/([A-Z]\w+|convolution|depthwise|truediv)$")
_WEIGHT_ENDING = re.compile(r"([./](weight|embeddings)|/\w+/(ReadVariableOp\w*/resource|\d+))$")


def plain(name: str) -> str:
    """TensorFlow's scopes take few characters, and torch's parameters no dots."""
    return re.sub(r"[^A-Za-z0-9]*[^\w][^A-Za-z0-9]*", "_", name, flags=re.ASCII).strip("_")


def layer_name(node: Node) -> str | None:
    """For a node with weights: the source's layer, without the operator or the weight at its end."""
    if node.op not in WITH_WEIGHTS:
        return None
    weight = "" if node.inputs[1] is None else node.inputs[1].weight or ""
    if _NUMBERED.fullmatch(node.name) and "." in weight:
        name = weight.rpartition(".")[0]
    else:
        name = _OPERATOR_ENDING.sub("", node.name)
    return plain(name) or node.op.lower()


def holder_name(weight: str | None) -> str:
    """For a layer that only holds a weight or a constant."""
    return plain(_WEIGHT_ENDING.sub("", weight or "")) or "constant"


def accepted(specs: Sequence[TensorSpec], pattern: str, taken: Sequence[str] = ()) -> list[str]:
    """The names of inputs or outputs, each kept if it matches `pattern` and is still free."""
    names = Names(taken, reserved=[spec.name for spec in specs])
    kept = {spec.name for spec in specs if re.fullmatch(pattern, spec.name, re.ASCII)}

    def changed(name: str) -> str:
        name = plain(name)
        if not re.fullmatch(pattern, name, re.ASCII):
            name = f"x{name}"
        return names.fresh(name) if name in kept else names.claim(name)

    return [names.claim(spec.name) if spec.name in kept else changed(spec.name) for spec in specs]


def renamings(specs: Sequence[TensorSpec], names: Sequence[str]) -> tuple[dict[str, Origin], list[str]]:
    """The origins of the inputs and outputs that got new names, and a note for each."""
    changed = {name: spec.name for spec, name in zip(specs, names, strict=True) if name != spec.name}
    notes = [
        f"{old!r} is now called {new!r}: the format doesn't allow that name." for new, old in changed.items()
    ]
    return {new: Origin(old) for new, old in changed.items()}, notes
