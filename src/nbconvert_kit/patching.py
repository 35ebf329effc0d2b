"""Applies fixes, one Step each."""

from collections.abc import Sequence

from nbconvert_kit.core.findings import Fix
from nbconvert_kit.model import Change, Model


def patch(model: Model, fixes: Sequence[Fix]) -> Model:
    if not fixes:
        return repair(model, may_change_results=True)
    for fix in fixes:
        change = Change(fix.description, f"model = model.patch({fix.code})", before=model, fix=fix)
        model = Model(fix.apply(model.artifact), change)
    return model


def repair(model: Model, *, may_change_results: bool) -> Model:
    """Apply recommended fixes one at a time, looking again after each, since one can reveal another."""
    applied: list[Fix] = []
    while True:
        offers = (finding.fixes[0] for finding in model.artifact.findings() if finding.fixes)
        fix = next((f for f in offers if f not in applied and (f.keeps_results or may_change_results)), None)
        if fix is None:
            return model
        applied.append(fix)
        model = patch(model, [fix])
