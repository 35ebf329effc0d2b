"""Carries the source's images, labels and metadata into a Core ML package."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace

from nbconvert_kit.core.description import Description
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats.coreml.features import LABELS_KEY
from nbconvert_kit.hub import describing
from nbconvert_kit.hub.model import OnnxFile


def prepare(source: OnnxFile, keywords: Mapping[str, object], stated: Description) -> describing.Prepared:
    """Core ML's images and classifiers have a batch of 1. Only what the user asks for may pin it."""
    description = describing.settled(source, keywords, stated)
    notes = []
    if keywords.get("images") is None:
        images = dict(description.images)
        for spec in source.inputs:
            if spec.name in images and (spec.dtype != "float32" or (spec.shape or ())[0] != 1):
                del images[spec.name]
                notes.append(f"{spec} stays an array. To make it an image, pass `images=`.")
        description = replace(description, images=images)
    labels = description.labels
    if labels and keywords.get("labels") is None and not _is_classifier(source, description):
        metadata = {**description.metadata, LABELS_KEY: json.dumps(labels)}
        description = replace(description, labels=[], metadata=metadata)
        notes.append(f"The labels are in the metadata, as {LABELS_KEY!r}. For a classifier, pass `labels=`.")
    elif labels and not describing.gives_probabilities(source):
        notes.append(describing.logits_note(source))
    described = {
        "images": {name: asdict(image) for name, image in description.images.items()},
        "labels": description.labels,
        "metadata": description.metadata,
    }
    return describing.Prepared(Translation(source, notes=tuple(notes)), {**keywords, **described})


def _is_classifier(source: OnnxFile, description: Description) -> bool:
    """Whether a dictionary of probabilities by label can stand for the first output, as the model is."""
    scores, count = source.outputs[0], len(description.labels)
    has_fixed_batch = all(isinstance(size, int) for spec in source.inputs for size in (spec.shape or ())[:1])
    has_one_row = scores.element_count == count and scores.dtype == "float32"
    are_distinct = len(set(description.labels)) == count
    return has_fixed_batch and has_one_row and are_distinct and describing.gives_probabilities(source)
