"""Applies fixes, one Step each."""

from collections.abc import Sequence
from dataclasses import replace

from nbconvert_kit.core import progress
from nbconvert_kit.core.edits import Edit
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Fix
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.model import Change, Model


def patch(model: Model, fixes: Sequence[Fix], *, check: bool = True) -> Model:
    if not fixes:
        patched = repair(model, may_change_results=True)
    else:
        patched = model
        for index, fix in enumerate(fixes):
            progress.stage(_checked(fix).description, index / (len(fixes) + 1))
            # One edit may only make sense together with the next, so the last one is checked for all.
            patched = _apply(patched, fix, check=check and index == len(fixes) - 1)
    applied = [step.model.change.fix for step in patched.history[len(model.history) :]]
    if check and (any(map(_is_measured, fixes)) or any(fix and not fix.keeps_results for fix in applied)):
        return _measured(model, patched)
    return patched


def repair(model: Model, *, may_change_results: bool) -> Model:
    """Apply recommended fixes one at a time, looking again after each, since one can reveal another."""
    applied: list[Fix] = []
    while True:
        offers = (finding.fixes[0] for finding in model.artifact.findings() if finding.fixes)
        fix = next((f for f in offers if f not in applied and (f.keeps_results or may_change_results)), None)
        if fix is None:
            return model
        progress.checkpoint()
        applied.append(fix)
        model = _apply(model, fix, check=True)


def _is_measured(fix: Fix) -> bool:
    return isinstance(fix, Edit) or not fix.keeps_results


def _checked(fix: object) -> Fix:
    if isinstance(fix, Fix):
        return fix
    hint = (
        "Call it to make one." if isinstance(fix, type) else "Take them from nk.fixes or a finding's `fixes`."
    )
    raise ModelError(f"patch() takes fixes, and {fix!r} is none. {hint}")


def _apply(model: Model, fix: Fix, *, check: bool) -> Model:
    code = f"model = model.patch({fix.code}{'' if check or not _is_measured(fix) else ', check=False'})"
    title = fix.description[:1].upper() + fix.description[1:]
    artifact = fix.apply(model.artifact)
    return Model(artifact, Change(title, code, fix.notes, model, fix, fix.origins(model.artifact)))


def _measured(before: Model, after: Model) -> Model:
    """`after`, with how far its outputs moved. Refuses a change that stops a working model from running."""
    from nbconvert_kit.comparing import compare
    from nbconvert_kit.comparison.result import Comparison

    progress.stage("measuring the effect on the outputs", 0.7)
    renames = {name for step in after.history[len(before.history) :] for name in step.model.change.origins}
    kept = {spec.name for spec in before.outputs} | renames
    if all(spec.name not in kept for spec in after.outputs):
        comparison = Comparison(
            "unchecked", "the outputs are other tensors now, so there is nothing to compare."
        )
    else:
        comparison = compare(before, after)
    # A comparison only feeds what both models take, so it doesn't try a size that was just freed.
    is_proven = comparison.outputs and [s.shape for s in after.inputs] == [s.shape for s in before.inputs]
    if not is_proven and (failure := _failure(after, before)) and not _failure(before, before):
        raise ModelError(
            f"The model no longer runs after this change, so it was not made. {failure}\n"
            "To go on regardless, pass check=False."
        )
    return replace(after, comparison=comparison)


def _failure(model: Model, earlier: Model) -> ModelError | None:
    """Why the model doesn't run on generated samples. A size that `earlier` fixed is tried doubled."""
    from nbconvert_kit.comparing import runner_of
    from nbconvert_kit.comparison.recording import record_generated
    from nbconvert_kit.comparison.runner import attempt

    runner, failures = runner_of(model), list[ModelError]()
    fixed = {spec.name: spec.shape for spec in earlier.inputs}
    with attempt(failures):
        record_generated([runner], [_doubled(spec, fixed.get(spec.name)) for spec in runner.inputs], {})
    return failures[0] if failures else None


def _doubled(spec: TensorSpec, earlier: tuple[Size, ...] | None) -> TensorSpec:
    if spec.shape is None or earlier is None or len(earlier) != len(spec.shape):
        return spec
    pairs = zip(spec.shape, earlier, strict=True)
    sizes = (2 * old if isinstance(old, int) and not isinstance(new, int) else new for new, old in pairs)
    return replace(spec, shape=tuple(sizes))
