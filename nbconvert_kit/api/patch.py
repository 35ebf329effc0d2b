"""Applies fixes, one Step each."""

from collections.abc import Mapping, Sequence

from nbconvert_kit.api.model import Change, Model, has_parts
from nbconvert_kit.api.signatures import combined_file, merged, saving_notes
from nbconvert_kit.core import progress
from nbconvert_kit.core.edits import Edit
from nbconvert_kit.core.errors import ModelError, attempt, reading
from nbconvert_kit.core.findings import BlockedError, Fix
from nbconvert_kit.core.model_file import ModelFile, cached
from nbconvert_kit.formats import registry


def patch(model: Model, fixes: Sequence[Fix], *, check: bool = True) -> Model:
    if has_parts(model):
        return _patch_signatures(model, fixes, check=check)
    if not fixes:
        patched = repair(model, may_change_results=True)
    else:
        patched = model
        for index, fix in enumerate(fixes):
            progress.stage(_checked(fix).description, index / (len(fixes) + 1))
            # One edit may only make sense together with the next, so the last one is checked for all.
            patched = _apply(patched, fix, check=check and index == len(fixes) - 1)
    applied = [step.model.change.fix for step in patched.history[len(model.history) :]]
    changes_results = any(fix and not fix.keeps_results for fix in applied)
    if check and (changes_results or any(map(_is_measured, fixes))):
        from nbconvert_kit.api.patch_check import measured

        return measured(model, patched)
    return patched


def _patch_signatures(model: Model, fixes: Sequence[Fix], *, check: bool) -> Model:
    """Each signature gets the fixes that apply to it: one may name a node or a weight that another lacks."""
    parts = dict(model.signatures)
    if not fixes:
        parts = {name: patch(part, (), check=check) for name, part in parts.items()}
    for index, fix in enumerate(fixes):
        parts = _apply_where_possible(parts, _checked(fix), check=check and index == len(fixes) - 1)

    applied = []
    for name, part in parts.items():
        applied += [step.model.change for step in part.history[len(model.signatures[name].history) :]]
    if not applied:
        return model
    file = combined_file({name: part.file for name, part in parts.items()})
    arguments = [fix.code for fix in fixes] + ([] if check else ["check=False"])
    notes = dict.fromkeys(note for change in applied for note in change.notes)
    change = Change(
        "; ".join(dict.fromkeys(change.title for change in applied)),
        f"model = model.patch({', '.join(arguments)})",
        (*notes, *saving_notes(file)),
        before=model,
        fix=applied[0].fix,
        parts=parts,
    )
    effects = {name: part.comparison for name, part in parts.items() if part.change.fix and part.comparison}
    return Model(file, change, merged(effects) if effects else None)


def _apply_where_possible(parts: Mapping[str, Model], fix: Fix, *, check: bool) -> dict[str, Model]:
    patched = dict(parts)
    failures: list[ModelError] = []
    for name, part in parts.items():
        with attempt(failures):
            patched[name] = _apply(part, fix, check=check)
    is_blocked = any(isinstance(failure, BlockedError) for failure in failures)  # as by damaged weights
    if is_blocked or len(failures) == len(parts) or len({part.format for part in patched.values()}) > 1:
        unchanged = [name for name in parts if patched[name] is parts[name]]
        raise ModelError(
            "\n".join(f"In {name!r}: {why}" for name, why in zip(unchanged, failures, strict=True))
        )
    if not check or not _is_measured(fix):
        return patched
    from nbconvert_kit.api.patch_check import measured

    changed = [name for name in parts if patched[name] is not parts[name]]
    return patched | {name: measured(parts[name], patched[name]) for name in changed}


def repair(model: Model, *, may_change_results: bool) -> Model:
    """Apply recommended fixes one at a time, looking again after each, since one can reveal another."""
    applied: list[Fix] = []
    while True:
        with reading("this model"):
            offers = [finding.fixes[0] for finding in registry.findings(model.file) if finding.fixes]
        offers = [fix for fix in offers if fix not in applied and (fix.keeps_results or may_change_results)]
        if not offers:
            return model
        progress.checkpoint()
        fix = offers[0]
        applied.append(fix)
        file = _repaired(model.file, fix) if fix.is_repeatable else registry.apply(fix, model.file)
        model = _after(model, fix, file, check=True)


@cached
def _repaired(file: ModelFile, fix: Fix) -> ModelFile:
    """The same file each time, so that what one conversion has worked out about it serves the next."""
    return registry.apply(fix, file)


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
    return _after(model, fix, registry.apply(fix, model.file), check=check)


def _after(model: Model, fix: Fix, file: ModelFile, *, check: bool) -> Model:
    option = ", check=False" if _is_measured(fix) and not check else ""
    code = f"model = model.patch({fix.code}{option})"
    title = fix.description[:1].upper() + fix.description[1:]
    return Model(file, Change(title, code, fix.notes, model, fix, fix.origins(model.file)))
