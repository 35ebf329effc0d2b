"""Chooses a converted file's images, labels and metadata: the user's, or else the source's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

from nbconvert_kit.core.description import Description, Labels, labels_of, metadata_of
from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.images import Image, images_of
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.softmax import AddSoftmax
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.hub.model import OnnxFile

_PROBABILITIES = {"Softmax", "Sigmoid"}
_KEEPING_VALUES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast"),
    *("QuantizeLinear", "DequantizeLinear"),
}


def _unchanged(written: Translation[ModelFile]) -> Translation[ModelFile]:
    return written


@dataclass(frozen=True)
class Prepared:
    """What a format's `describing.prepare` gives."""

    source: Translation[OnnxFile]
    """The model to write, whose images may have another layout now."""
    keywords: Mapping[str, object]
    """For the writer."""
    finish: Callable[[Translation[ModelFile]], Translation[ModelFile]] = _unchanged
    """What is left to do on the written file, in whatever precision."""


def settled(source: OnnxFile, keywords: Mapping[str, object], stated: Description) -> Description:
    """What `keywords` give, or else what the source `stated` and still fits: it may have been cut since."""
    labels = labels_of(keywords.get("labels"))
    if labels is None:
        labels = stated.labels if fits(stated.labels, source.outputs[0]) else []
    images, metadata = keywords.get("images"), keywords.get("metadata")
    return Description(
        _fitting(stated.images, source.inputs) if images is None else images_of(images, source.inputs),
        labels,
        stated.metadata if metadata is None else metadata_of(metadata),
    )


def fits(labels: Labels, scores: TensorSpec) -> bool:
    """Whether there is a label for each place on the last axis, not counting axes of size 1."""
    sizes = [size for size in scores.shape or () if size != 1] or [1]
    return scores.shape is not None and sizes[-1] == len(labels)


def _fitting(images: Mapping[str, Image], inputs: Sequence[TensorSpec]) -> dict[str, Image]:
    """Each in the layout that its input has now."""
    fitting: dict[str, Image] = {}
    for name, image in images.items():
        for channels_last in (not image.channels_last, image.channels_last):
            with attempt():
                fitting |= images_of({name: {**asdict(image), "channels_last": channels_last}}, inputs)
    return fitting


def gives_probabilities(source: OnnxFile) -> bool:
    """Whether the first output comes from a softmax or a sigmoid."""
    producers = source.outline.producers
    node = producers.get(source.outputs[0].name)
    while node and node.op in _KEEPING_VALUES:
        node = producers.get(node.inputs[0])
    return node is not None and node.op in _PROBABILITIES


def logits_note(source: OnnxFile) -> str:
    name = source.outputs[0].name
    return (
        f"No softmax ends {name!r}, so the labels' scores are logits, which apps will show as probabilities. "
        f'To add one, convert this instead: model.convert("onnx").patch({AddSoftmax(name).code})'
    )
