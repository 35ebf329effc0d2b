"""A Pad between two int8 convolutions would run in float32, so the second takes it over."""

from typing import NamedTuple

from nbconvert_kit.core.model_file import cached
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import NodeProto
from nbconvert_kit.hub.quantized.folding import constant_values
from nbconvert_kit.hub.values import attributes_of, drop_attributes, set_attribute


class Padding(NamedTuple):
    source: str
    amounts: list[int]
    """Before and then after each spatial axis, as a Conv states them."""


@cached
def zero_paddings(file: OnnxFile) -> dict[str, Padding]:
    """By their results, the main graph's Pads that put a fixed number of zeros around the spatial axes."""
    pads = [node for node in file.proto.graph.node if node.op_type == "Pad" and not node.domain]
    pads = [node for node in pads if 1 < len(node.input) < 4]  # without a list of axes
    values = constant_values(file, [name for node in pads for name in node.input[1:] if name])
    found = {}
    for node in pads:
        settings = [values.get(name) for name in node.input[1:] if name]
        known = [value for value in settings if value is not None]
        if len(known) < len(settings) or attributes_of(node).get("mode", "constant") != "constant":
            continue
        amounts, *filling = known
        sides = amounts.reshape(2, -1)
        if not any(value.any() for value in filling) and not sides[:, :2].any() and sides.min() >= 0:
            found[node.output[0]] = Padding(node.input[0], sides[:, 2:].ravel().tolist())
    return found


def take_padding(conv: NodeProto, padding: Padding) -> None:
    attributes = attributes_of(conv)
    if attributes.get("auto_pad", "NOTSET").startswith("SAME"):
        return
    own = attributes.get("pads", [0] * len(padding.amounts))
    drop_attributes(conv, "auto_pad")
    set_attribute(conv, "pads", [inner + outer for inner, outer in zip(own, padding.amounts, strict=True)])
    conv.input[0] = padding.source
