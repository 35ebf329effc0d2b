"""Reads the user's samples with all that a Model says of them: its preprocessing, and what its batch is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.api.lineage import Descent, descent, runner_of
from nbconvert_kit.api.model import Model
from nbconvert_kit.core.edits import Preprocess
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.images import Image, images_of
from nbconvert_kit.core.metrics import errors
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.samples.fitting import SampleError
from nbconvert_kit.samples.given import Layout, Samples
from nbconvert_kit.samples.scaling import UNIT_RANGE, Scaling, Statement
from nbconvert_kit.samples.stacks import Stacking
from nbconvert_kit.verify.pairing import Pairing
from nbconvert_kit.verify.runner import Runner

if TYPE_CHECKING:
    from PIL.Image import Image as Photo

SAME_ROW_ERROR = 1e-3
"""The RMS error up to which a row's result counts as the same, alone and beside another row."""


def samples_for(
    model: Model,
    source: object,
    pairing: Pairing | None = None,
    *,
    calibrates: bool = False,
    prefers_candidate: bool = False,
    images: object = None,
) -> Samples:
    """Feeds for `model`. Given a `pairing`, they may come in its candidate's names and layout too.

    A shape that fits both is taken for the reference's, unless `prefers_candidate`.
    `images` is that option of a conversion.
    """
    runner = pairing.reference if pairing else runner_of(model)
    layouts = _layouts(pairing) if pairing else [(runner.inputs, dict)]
    stacking = Stacking(layouts[0][0], runner.outputs, partial(_are_rows_independent, runner))
    statement = _stated_by(model) or _stated_for_candidate(model, pairing, images) or Statement()
    return Samples(
        source,
        layouts[::-1] if prefers_candidate else layouts,
        stacking,
        replace(statement, quantization=model.file.quantization),
        may_guess=not calibrates,
    )


def _layouts(pairing: Pairing) -> list[Layout]:
    def to_reference(sample: Feeds) -> Feeds:
        return {
            link.reference.name: np.ascontiguousarray(link.backward(sample[link.candidate.name]))
            for link in pairing.inputs
        }

    for_reference: Layout = [link.narrowed for link in pairing.inputs], dict
    if all(not link.permutation and link.reference.name == link.candidate.name for link in pairing.inputs):
        return [for_reference]
    candidate_specs = [replace(link.candidate, dtype=link.reference.dtype) for link in pairing.inputs]
    return [for_reference, (candidate_specs, to_reference)]


def _are_rows_independent(runner: Runner, together: Feeds, alone: Sequence[Feeds]) -> bool:
    """A free first size may also be time, or the points of a cloud, and then the rows are one sample."""
    with attempt():
        joint, *singles = runner.run([together, *alone])
        for name, value in joint.items():
            if not value.ndim or any(single[name].shape != (1, *value.shape[1:]) for single in singles):
                return False
            stacked = np.concatenate([single[name] for single in singles])
            if not np.array_equal(value, stacked) and errors(value, stacked)[1] > SAME_ROW_ERROR:
                return False
        return True
    return False


def _stated_by(model: Model) -> Statement | None:
    """The latest step counts, since each puts its work in front of the one before."""
    for image in model.file.app_description.images.values():
        return _of_image("its image input", image)
    for step in reversed(model.history):
        fix = step.model.change.fix
        if isinstance(fix, Preprocess) and _is_still_an_input(fix.name, step.model, model):
            scaling = _expected_by(fix)
            return Statement("`fixes.preprocess`", scaling) if scaling else None
    if model.history[0].model.change.preprocessor:
        return Statement("the model's own processor", processor=partial(_processed, model))
    return None


def _is_still_an_input(name: str, earlier: Model, model: Model) -> bool:
    origins = (descent(earlier, model) or Descent()).origins
    names = [origins.get(spec.name, Origin(spec.name)).tensor for spec in model.inputs]
    return name.removesuffix(":0") in [own.removesuffix(":0") for own in names]


def _expected_by(fix: Preprocess) -> Scaling | None:
    """Its numbers tell whether it was written for pixels up to 255, or up to 1; a swap of colours doesn't."""
    mean, scale = np.asarray(fix.mean), np.asarray(fix.scale)
    if fix.dtype is not None and np.dtype(fix.dtype).kind != "f":
        return Scaling()
    if mean.min() < 0:
        return None
    if mean.max() > 1 or scale.max() < 0.1:
        return Scaling()
    return UNIT_RANGE if mean.any() or scale.min() > 1 else None


def _processed(model: Model, photo: "Photo") -> Feeds:
    try:
        return model.preprocess(images=photo)
    except ModelError as error:
        raise SampleError(f"Photos alone can't feed this model. {error} Pass arrays.") from error


def _stated_for_candidate(model: Model, pairing: Pairing | None, images: object) -> Statement | None:
    candidate = pairing.candidate.file if pairing else model.file
    for image in images_of(images, candidate.inputs).values():
        return _of_image("`images=`", image)
    for scale, bias in candidate.pixel_scaling.values():
        scaling = Scaling(scale.ravel().tolist(), (-bias).ravel().tolist())
        return Statement("the candidate's image input", scaling)
    return None


def _of_image(origin: str, image: Image) -> Statement:
    scaling = Scaling(image.scale, [-bias for bias in image.bias])
    return Statement(origin, scaling, "bgr" if image.color == "BGR" else None)
