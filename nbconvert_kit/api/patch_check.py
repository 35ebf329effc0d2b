"""Measures what a patch did to a model's outputs."""

from dataclasses import replace

from nbconvert_kit.api.compare import compare_outputs
from nbconvert_kit.api.lineage import runner_of
from nbconvert_kit.api.model import Model
from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import MismatchError, ModelError, attempt
from nbconvert_kit.core.specs import Feeds, Size, TensorSpec
from nbconvert_kit.core.state import ExposeState
from nbconvert_kit.verify.observer import Terms
from nbconvert_kit.verify.result import Comparison
from nbconvert_kit.verify.sampler import Sampler


def measured(before: Model, after: Model) -> Model:
    """`after`, with how far its outputs moved. Refuses a change that stops a working model from running."""
    progress.stage("measuring the effect on the outputs", 0.7)
    comparison = _effect(before, after)
    if isinstance(after.change.fix, ExposeState) and comparison.verdict == "differs":
        message = f"With its state exposed, the model computes something else: {comparison.reason}"
        raise MismatchError(message, replace(after, comparison=comparison), comparison)
    # A comparison feeds only what both models take, so it doesn't try a size that was just freed.
    has_other_shapes = [spec.shape for spec in after.inputs] != [spec.shape for spec in before.inputs]
    if not comparison.outputs or has_other_shapes:
        failures: list[ModelError] = []
        with attempt(failures):
            _accepted_samples(after, before)
        if failures and _runs(before):
            raise ModelError(
                f"The model no longer runs after this change, so it was not made. {failures[0]}\n"
                "To go on regardless, pass check=False."
            )
    return replace(after, comparison=comparison)


def _effect(before: Model, after: Model) -> Comparison:
    traceable = {spec.name for spec in before.outputs}
    for step in after.history[len(before.history) :]:
        traceable.update(step.model.change.origins)
    if traceable.isdisjoint(spec.name for spec in after.outputs):
        return Comparison.not_made("the outputs are other tensors now, so there is nothing to compare.")
    new_types = {spec.dtype for spec in after.inputs} - {spec.dtype for spec in before.inputs}
    if new_types and not before.file.state:
        with attempt():  # an input that became uint8 can't hold what suits a float
            return compare_outputs(before, after, _accepted_samples(after, after), Terms(is_edit=True))
    return compare_outputs(before, after, None, Terms(is_edit=True))


def _runs(model: Model) -> bool:
    with attempt():
        return bool(_accepted_samples(model, model))
    return False


def _accepted_samples(model: Model, earlier: Model) -> list[Feeds]:
    """Generated samples that the model runs on. A free size that `earlier` had fixed is doubled."""
    runner, shapes = runner_of(model), {spec.name: spec.shape for spec in earlier.inputs}
    specs = [_doubled(spec, shapes.get(spec.name)) for spec in runner.inputs]
    return Sampler([runner], specs).ordinary().samples


def _doubled(spec: TensorSpec, earlier: tuple[Size, ...] | None) -> TensorSpec:
    if spec.shape is None or earlier is None or len(earlier) != len(spec.shape):
        return spec
    pairs = zip(spec.shape, earlier, strict=True)
    sizes = (2 * old if isinstance(old, int) and not isinstance(new, int) else new for new, old in pairs)
    return replace(spec, shape=tuple(sizes))
