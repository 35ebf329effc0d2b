"""Makes any net a deploy net in the new syntax: its inputs, and the layers that run at inference."""

from dataclasses import dataclass, field

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.formats.caffe.layers import RULES
from nbconvert_kit.formats.caffe.prototxt import Message
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.layered.layer import Shape

# Kinds are compared in lower case and without underscores, since the old syntax writes INNER_PRODUCT.
_KINDS = {kind.lower(): kind for kind in RULES}
_KINDS |= dict.fromkeys(("convolutiondepthwise", "depthwiseconvolution"), "Convolution")
_SOURCES = {
    "input",
    *(f"{kind}data" for kind in ("", "image", "hdf5", "memory", "dummy", "window", "annotated")),
}
_SINKS = {"accuracy", "silence", "hdf5output", "detectionevaluate"}
_SOFTMAX_LOSSES = {"softmaxwithloss", "softmaxloss"}
_FOR_TRAINING = {"include", "exclude", "phase", "param", "blobs_lr", "weight_decay", "loss_weight"}
_FOR_TRAINING |= {"propagate_down", "blob_share_mode", "loss_param"}


@dataclass
class DeployNet:
    input_shapes: dict[str, Shape | None] = field(default_factory=dict)
    cropped_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The height and width of each input that a data layer made, which doesn't state its channels."""
    preprocessing: list[str] = field(default_factory=list)
    """What the data layers did to their images, as `key: value`."""
    layers: list[Message] = field(default_factory=list)
    """Each has a name of its own."""
    is_for_training: bool = False


def deployed(net: Message) -> DeployNet:
    deploy = DeployNet(_declared_inputs(net))
    names = Names()
    for layer in [*net.messages("layers"), *net.messages("layer")]:
        if layer.messages("layer"):
            raise ModelError(
                "This .prototxt has Caffe's first syntax, from before 2014. "
                "Upgrade both files with Caffe's upgrade_net_proto_text and upgrade_net_proto_binary."
            )
        kind = layer.text("type").replace("_", "").lower()
        if kind in _SOURCES:
            _add_inputs(deploy, layer)
            deploy.is_for_training |= kind != "input"
        elif kind in _SOFTMAX_LOSSES and _runs_at_inference(layer):
            deploy.layers.append(_softmax_of(layer, names))
        elif kind in _SINKS or kind.endswith("loss") or not _runs_at_inference(layer):
            continue
        else:
            deploy.layers.append(_in_new_syntax(layer, _KINDS.get(kind), names))
    return deploy


def _declared_inputs(net: Message) -> dict[str, Shape | None]:
    shapes = [_shape(shape.texts("dim")) for shape in net.messages("input_shape")]
    sizes = net.texts("input_dim")
    shapes += [_shape(sizes[start : start + 4]) for start in range(0, len(sizes), 4)]
    names = net.texts("input")
    return dict.fromkeys(names) | dict(zip(names, shapes, strict=False))


def _shape(sizes: list[str]) -> Shape | None:
    shape = tuple(map(int, sizes))
    return shape if min(shape, default=0) > 0 else None


def _add_inputs(deploy: DeployNet, layer: Message) -> None:
    """A net may have a data layer for each phase, and that of the test phase then decides."""
    tops = [top for top in layer.texts("top") if top not in deploy.input_shapes or _runs_at_inference(layer)]
    if not tops:
        return
    stated = []
    for parameters in ("input_param", "dummy_data_param"):
        stated += layer.message(parameters).messages("shape")
    shapes = [_shape(shape.texts("dim")) for shape in stated]
    if len(shapes) == 1:
        shapes *= len(tops)
    for memory in layer.messages("memory_data_param"):
        shapes = [_shape(["1", *(memory.text(key, "0") for key in ("channels", "height", "width"))])]
    deploy.input_shapes |= dict.fromkeys(tops) | dict(zip(tops, shapes, strict=False))

    transform = layer.message("transform_param")
    resize, images = transform.message("resize_param"), layer.message("image_data_param")
    for height, width in (
        (images.text("new_height"), images.text("new_width")),
        (resize.text("height"), resize.text("width")),
        (transform.text("crop_size"), transform.text("crop_size")),
    ):
        if height and width and int(height) > 0 and int(width) > 0:
            deploy.cropped_sizes[tops[0]] = int(height), int(width)
    applied = [key for key in ("mean_file", "mean_value", "scale") if key in transform.values]
    deploy.preprocessing = [f"{key}: {', '.join(transform.texts(key))}" for key in applied]


def _runs_at_inference(layer: Message) -> bool:
    if layer.messages("include"):
        return any(map(_holds_at_inference, layer.messages("include")))
    return not any(map(_holds_at_inference, layer.messages("exclude")))


def _holds_at_inference(rule: Message) -> bool:
    """In the test phase, at level 0 and with no stage."""
    is_in_levels = int(rule.text("min_level", "0")) <= 0 <= int(rule.text("max_level", "0"))
    return rule.text("phase", "TEST") == "TEST" and is_in_levels and not rule.texts("stage")


def _softmax_of(loss: Message, names: Names) -> Message:
    logits = loss.texts("bottom")[0]
    name = names.claim(f"{logits}_prob")
    softmax = Message.of(name=name, type="Softmax", bottom=logits, top=name)
    softmax.children["softmax_param"] = loss.messages("softmax_param")
    return softmax


def _in_new_syntax(layer: Message, kind: str | None, names: Names) -> Message:
    values = {key: value for key, value in layer.values.items() if key not in _FOR_TRAINING}
    children = {key: child for key, child in layer.children.items() if key not in _FOR_TRAINING}
    upgraded = Message(values, children)
    upgraded.set_texts("type", kind or layer.text("type"))
    upgraded.set_texts("name", names.claim(layer.text("name") or layer.text("top", "layer")))
    return upgraded
