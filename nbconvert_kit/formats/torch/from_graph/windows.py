"""Convolutions, pools and resizes, in PyTorch."""

import math
from collections.abc import Sequence

from nbconvert_kit.codegen import names
from nbconvert_kit.codegen.expressions import Expression, Member, Setting, call, per_axis, width
from nbconvert_kit.formats.torch.from_graph.layers import has_own_weights, weights_of
from nbconvert_kit.formats.torch.from_graph.speller import TorchSpeller, spells
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas.windows import ones_like_image, padded, padding_of
from nbconvert_kit.lowering.graph import Node, Value
from nbconvert_kit.lowering.rebuild import build
from nbconvert_kit.lowering.sizes import are_fixed, whole_factor

_INTERPOLATIONS: dict[tuple[str, str], dict[str, object]] = {
    ("nearest", "asymmetric"): {},
    ("nearest", "half_pixel"): {"mode": "nearest-exact"},
    ("linear", "half_pixel"): {"mode": "bilinear"},
    ("linear", "align_corners"): {"mode": "bilinear", "align_corners": True},
}


def fitted(node: Node) -> Value | None:
    """Padding that PyTorch's layer can't do by itself becomes a Pad before it."""
    if node.op == "Conv":
        is_fit = _is_even(node) or pads_as_tensorflow(node)
    else:
        is_fit = node.op not in ("MaxPool", "AveragePool") or _ceil_mode(node) is not None
    if is_fit:
        return None
    x = node.inputs[0]
    before, after = padding_of(node)
    zeros = (0,) * len(before)

    def unpadded(image: Value, fill: float = 0) -> Value:
        inputs = [padded(image, before, after, fill), *node.inputs[1:]]
        return build(node, inputs, before=zeros, after=zeros, same=False)

    if node.op == "AveragePool":
        return unpadded(x) / unpadded(ones_like_image(x))
    return unpadded(x, -math.inf if node.op == "MaxPool" else 0)


def _is_even(node: Node) -> bool:
    return not node["same"] and node["before"] == node["after"]


def pads_as_tensorflow(conv: Node) -> bool:
    """Whether the generated `SameConv2d` computes it."""
    x, weight, _ = conv.inputs
    if x.rank != 4 or not weight.is_constant or max(conv["dilations"]) > 1:
        return False
    if max(conv["strides"]) == 1 and not all(size % 2 for size in weight.shape[2:]):
        return False  # PyTorch warns of an even kernel with padding="same"
    if conv["same"]:
        return True
    is_known = are_fixed(*x.shape[2:]) or max(conv["strides"]) == 1
    padding = conv["before"], conv["after"]
    return is_known and padding == ops.same_padding(x.shape[2:], weight.shape[2:], conv["strides"])


def needs_same_conv(node: Node) -> bool:
    return node.op == "Conv" and not _is_even(node)


@spells("Conv")
def _conv(speller: TorchSpeller, node: Node) -> Expression:
    x, weight, bias = node.inputs
    rank, kernel = x.rank - 2, weight.shape[2:]
    settings = {
        "stride": per_axis("stride", node["strides"], 1),
        "padding": per_axis("padding", node["before"], 0),
        "dilation": per_axis("dilation", node["dilations"], 1),
        "groups": width("groups", node["group"], 1),
    }
    if not has_own_weights(speller, node):
        image = speller.tensor(x)
        if not _is_even(node):
            image = call("pad_same", image, kernel, node["strides"])
            del settings["padding"]
        parameters = [speller.tensor(value) for value in (weight, bias) if value is not None]
        return call(f"F.conv{rank}d", image, *parameters, **settings)

    variant = _variant(node)
    kind = f"nn.Conv{rank}d"
    # Where one layer needs it, all that pad alike get it, so that their blocks stay alike.
    is_wanted = speller.facts.has(needs_same_conv) and variant != "pointwise"
    if is_wanted and pads_as_tensorflow(node):
        kind = "SameConv2d"
        del settings["padding"]
    channels = width("in_channels", weight.shape[1] * node["group"]), width("out_channels", weight.shape[0])
    constructor = call(kind, *channels, per_axis("kernel_size", kernel), **settings, bias=_has(bias))
    return _called(
        speller, node, Member("conv", constructor, weights_of(node), names.layer_path(node), variant)
    )


def _variant(conv: Node) -> str:
    weight = conv.inputs[1]
    if conv["group"] > 1 and weight.shape[1] == 1:
        return "depthwise"
    return "pointwise" if max(weight.shape[2:]) == 1 and not needs_same_conv(conv) else "full"


def _has(bias: Value | None) -> Setting:
    return Setting("bias", bias is not None, True)


def _called(speller: TorchSpeller, node: Node, member: Member) -> Expression:
    return call(speller.layer(node, member), speller.tensor(node.inputs[0]))


@spells("ConvTranspose")
def _conv_transpose(speller: TorchSpeller, node: Node, **cropping: Setting) -> Expression:
    x, weight, bias = node.inputs
    settings = {"stride": per_axis("stride", node["strides"], 1), **cropping}
    if not has_own_weights(speller, node):
        operands = [speller.tensor(value) for value in node.inputs if value is not None]
        return call(f"F.conv_transpose{x.rank - 2}d", *operands, **settings)
    channels = width("in_channels", weight.shape[0]), width("out_channels", weight.shape[1])
    kernel = per_axis("kernel_size", weight.shape[2:])
    constructor = call(f"nn.ConvTranspose{x.rank - 2}d", *channels, kernel, **settings, bias=_has(bias))
    return _called(speller, node, Member("conv", constructor, weights_of(node), names.layer_path(node)))


def cropped_transposed(speller: TorchSpeller, crop: Node) -> Expression | None:
    """A transposed convolution with the padding that a Slice after it stands for."""
    (full,) = crop.inputs
    layer = full.node
    if layer is None or layer.op != "ConvTranspose" or not speller.facts.is_private(full):
        return None
    if full in speller.facts.measured:
        return None
    if speller.facts.is_shared(layer) or max(crop["steps"]) > 1 or not are_fixed(*crop["starts"]):
        return None
    cuts = list(map(_cut_from_end, crop["ends"], full.known_shape))
    if any(crop["starts"][:2]) or cuts[:2] != [0, 0]:
        return None
    extras = []
    for start, cut, stride in zip(crop["starts"][2:], cuts[2:], layer["strides"], strict=True):
        if cut is None or not 0 <= start - cut < stride:
            return None
        extras.append(start - cut)
    padding = per_axis("padding", crop["starts"][2:], 0)
    return _conv_transpose(
        speller, layer, padding=padding, output_padding=per_axis("output_padding", extras, 0)
    )


def _cut_from_end(end: object, size: int | None) -> int | None:
    if end is None:
        return 0
    if type(end) is not int:
        return None
    if end < 0:
        return -end
    return None if size is None else size - end


def _ceil_mode(pool: Node) -> bool | None:
    """Which `ceil_mode` gives the pool's windows from the padding before them. None if neither does."""
    sizes = pool.inputs[0].known_shape[2:]
    kernel = pool["kernel"]
    if pool["same"] or any(2 * amount > span for amount, span in zip(pool["before"], kernel, strict=True)):
        return None
    may_overhang = any((size or 1) < span for size, span in zip(sizes, kernel, strict=True))
    if pool.op == "AveragePool" and len(sizes) == 3 and may_overhang and any(pool["before"] + pool["after"]):
        return None
    if _is_even(pool):
        return False
    counts = pool.output.shape[2:]
    return next((mode for mode in (False, True) if None not in sizes and _counts(pool, mode) == counts), None)


def _counts(pool: Node, ceil_mode: bool) -> Sequence[int]:
    counts = []
    axes = zip(pool.inputs[0].shape[2:], pool["kernel"], pool["strides"], pool["before"], strict=True)
    for size, span, stride, amount in axes:
        count = (size + 2 * amount - span + (stride - 1 if ceil_mode else 0)) // stride + 1
        starts_in_padding = ceil_mode and (count - 1) * stride >= size + amount
        counts.append(count - 1 if starts_in_padding else count)
    return tuple(counts)


@spells("MaxPool", "AveragePool")
def _pool(speller: TorchSpeller, node: Node) -> Expression:
    kernel, strides = per_axis("kernel_size", node["kernel"]), per_axis("stride", node["strides"])
    keywords: dict[str, object] = {
        "stride": strides,
        "padding": per_axis("padding", node["before"], 0),
        "ceil_mode": Setting("ceil_mode", _ceil_mode(node), False),
    }
    if node.op == "AveragePool" and any(node["before"]):
        keywords["count_include_pad"] = False
    function = f"F.{'max' if node.op == 'MaxPool' else 'avg'}_pool{node.output.rank - 2}d"
    return call(function, speller.tensor(node.inputs[0]), kernel, **keywords)


def can_resize(resize: Node) -> bool:
    return (resize["mode"], resize["coordinates"]) != ("nearest", "align_corners")


@spells("Resize")
def _resize(speller: TorchSpeller, node: Node) -> Expression:
    (x,) = node.inputs
    sizes = tuple(map(speller.size, node["sizes"]))
    keywords = _INTERPOLATIONS.get((node["mode"], node["coordinates"]))
    if keywords is None:
        return call("resize_from_corners", speller.tensor(x), sizes)
    factors = [whole_factor(old, new) or 0 for old, new in zip(x.shape[2:], node["sizes"], strict=True)]
    # With another factor, PyTorch would round its inverse, and might pick other pixels.
    if all(factor and factor.bit_count() == 1 for factor in factors):
        return call("F.interpolate", speller.tensor(x), scale_factor=per_axis("factor", factors), **keywords)
    return call("F.interpolate", speller.tensor(x), size=sizes, **keywords)
